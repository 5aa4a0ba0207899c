"""Which rank sends which layers, heads and tokens to which. Pure Python.

The law: every element that a receiver needs is in exactly one piece.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from altkv.core.groups import AnySpec, Section, Sections, sections_of
from altkv.core.spec import INLINE_BYTES, CacheSpec, Shard
from altkv.core.tokens import Stripes, common_stripes, live_tokens
from altkv.core.validate import check_tokens
from altkv.errors import AltKVError

SAME_MODEL = "both must serve the same model"


@dataclass(frozen=True)
class Piece:
    """Some of what one sender rank sends to one receiver rank. Heads are numbered as in the model.

    For recurrent state, layers are named as in "7:conv0" and "7:ssm", and `tokens` counts rows.
    """

    sender: int
    receiver: int
    layers: tuple[str, ...]
    heads: range
    tokens: Sequence[int]
    nbytes: int


@dataclass(frozen=True)
class Plan:
    pieces: tuple[Piece, ...]

    @property
    def nbytes(self) -> int:
        """The payload, over all receivers."""
        return sum(piece.nbytes for piece in self.pieces)


class Match(NamedTuple):
    """A section of each side, with layers in common, and their places in their engines' lists."""

    src: Section
    dst: Section
    source: int
    target: int

    @property
    def wire_spec(self) -> CacheSpec:
        """The spec whose dtype goes on the wire."""
        src, dst = self.src.spec, self.dst.spec
        return dst if dst.itemsize < src.itemsize else src


@dataclass(frozen=True)
class Overlap:
    """What a section of one rank has in common with a section of another, in any request."""

    match: Match
    shard: Shard
    stripes: Stripes

    def span(self, tokens: range) -> range:
        """The part of a request that moves, as ordinals among `stripes`."""
        src, dst = live_tokens(self.match.src, tokens), live_tokens(self.match.dst, tokens)
        return self.stripes.ordinals(range(max(src.start, dst.start), dst.stop))


def plan_transfer(src: AnySpec, dst: AnySpec, tokens: range) -> Plan:
    """Plan the move of `tokens` from the engine `src` describes to the one `dst` describes."""
    check_tokens(tokens)
    sent, needed = sections_of(src), sections_of(dst)
    matches = match_sections(sent, needed)
    check_layers(sent, needed)
    check_layers(needed, sent)
    return Plan(
        tuple(
            Piece(
                sender,
                receiver,
                overlap.shard.layers,
                overlap.shard.heads,
                overlap.stripes.positions(span),
                overlap.match.wire_spec.token_bytes(overlap.shard) * len(span),
            )
            for receiver, sender in itertools.product(range(dst.ranks), range(src.ranks))
            for overlap in overlaps(
                [m for m in matches if sends(m, sender, receiver)], sender, receiver
            )
            if (span := overlap.span(tokens))
        )
    )


def match_sections(src: Sections, dst: Sections) -> list[Match]:
    """Pair up sections by their layers' names, and refuse a pair that cannot be moved exactly."""
    sources = {name: number for number, section in enumerate(src) for name in section.spec.names}
    matches = []
    for target, section in enumerate(dst):
        layers = {sources[name]: name for name in reversed(section.spec.names) if name in sources}
        for source, name in sorted(layers.items()):
            try:
                _check_pair(src[source], section)
            except AltKVError as error:
                raise (
                    error.blaming(f"layer {name!r}") if len(src) + len(dst) > 2 else error
                ) from None
            matches.append(Match(src[source], section, source, target))
    return matches


def overlaps(matches: Iterable[Match], sender: int, receiver: int) -> list[Overlap]:
    """Everything of `matches` that both ranks hold."""
    return [
        Overlap(match, shard, stripes)
        for match in matches
        if (stripes := common_stripes(match.src.spec, sender, match.dst.spec, receiver))
        and (shard := match.dst.spec.holding(receiver) & match.src.spec.holding(sender))
    ]


def sends(match: Match, sender: int, receiver: int) -> bool:
    """Whether `sender` is the one to send its heads to `receiver`, of the ranks that have them.

    The receivers of a head are dealt evenly among its replicas. A formula lets each pair of ranks
    decide this alone.
    """
    src, dst = match.src.spec, match.dst.spec
    sent, needed = src.heads(sender), dst.heads(receiver)
    if max(sent.start, needed.start) >= min(sent.stop, needed.stop):
        return False
    copies = max(1, src.tp // src.dcp // src.kv_heads)
    wanting = max(dst.dcp, dst.tp // dst.kv_heads)  # neighbouring ranks of one stage
    chosen = (receiver % wanting * copies // wanting + receiver // dst.tp) % copies
    return sender % src.tp // src.dcp % copies == chosen


def check_compatible(src: AnySpec, dst: AnySpec) -> None:
    """Refuse two caches whose elements do not mean the same thing."""
    match_sections(sections_of(src), sections_of(dst))


def check_layers(ours: Sections, theirs: Sections) -> None:
    """Refuse a layer of `ours` that `theirs` lacks, unless it is a draft layer."""
    known = {name for section in theirs for name in section.spec.names}
    for spec in (section.spec for section in ours):
        if unmatched := sorted(set(spec.names) - known - set(spec.draft_layers)):
            raise AltKVError(f"layer {unmatched[0]!r} is on one side only: {SAME_MODEL}")


def check_covered(dst: Sections, receiver: int, arriving: Iterable[Overlap]) -> None:
    """Hold a receiver to the law. Its senders' stages may each have told of their layers only."""
    covered: Counter[str] = Counter()  # in heads of every token
    for overlap in arriving:
        part = Fraction(len(overlap.stripes.offsets), overlap.stripes.period) * len(
            overlap.shard.heads
        )
        covered.update(dict.fromkeys(overlap.shard.layers, part))
    for spec in (section.spec for section in dst):
        needed = spec.holding(receiver)
        for name in needed.layers:
            if not covered[name] and name not in spec.draft_layers:
                raise AltKVError(f"layer {name!r} is on the receiver only: {SAME_MODEL}")
            if covered[name] not in (0, Fraction(len(needed.heads), spec.dcp)):
                raise AltKVError(
                    f"the senders do not hold layer {name!r} exactly once between them: "
                    "give the address of every rank of one engine"
                )


def _check_pair(source: Section, target: Section) -> None:
    src, dst = source.spec, target.spec
    values = [spec.head_dim if spec.v_head_dim is None else spec.v_head_dim for spec in (src, dst)]
    kinds = ["state" if section.state else "attention" for section in (source, target)]
    facts: list[tuple[str, object, object, str]] = [
        ("the kind of layer", kinds[0], kinds[1], SAME_MODEL),
        ("kv_heads", src.kv_heads, dst.kv_heads, SAME_MODEL),
        ("head_dim", src.head_dim, dst.head_dim, SAME_MODEL),
        ("v_head_dim", values[0], values[1], SAME_MODEL),
    ]
    if source.state:
        remedy = f"{SAME_MODEL}, with the same number of speculative tokens"
        facts.append(("the number of rows of state", src.block_size, dst.block_size, remedy))
    if INLINE_BYTES.keys() & {src.dtype, dst.dtype}:
        remedy = "a format with inline scales moves only to its like, so give both the same dtype"
        facts.append(("dtype", src.dtype, dst.dtype, remedy))
    if src.window and not (dst.window and dst.window <= src.window):
        remedy = "the source has dropped tokens that the destination needs, so give both the same"
        facts.append(("window", src.window, dst.window, remedy))
    for field, ours, theirs, remedy in facts:
        if ours != theirs:
            raise AltKVError(
                f"{field} is {ours} at the source and {theirs} at the destination: {remedy}"
            )
