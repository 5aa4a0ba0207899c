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
from altkv.core.retention import SAME_MODEL, PairingFact
from altkv.core.spec import CacheSpec, Shard
from altkv.core.tokens import Stripes, common_stripes
from altkv.core.validate import check_tokens
from altkv.errors import AltKVError

_OPAQUE_FIELDS = ("tp", "layout", "block_size", "kernel_block", "window", "attention_chunk")


@dataclass(frozen=True)
class Piece:
    """Some of what one sender rank sends to one receiver rank. Heads are numbered as in the model.

    For recurrent state, layers are named as in "7:conv0" and "7:ssm", and `tokens` counts rows.
    It counts rows of opaque pages too, and slots of a compressed cache.
    """

    sender: int
    receiver: int
    layers: tuple[str, ...]
    heads: range
    tokens: Sequence[int]
    nbytes: int


@dataclass(frozen=True)
class Plan:
    """Everything that moves in one request."""

    pieces: tuple[Piece, ...]

    @property
    def nbytes(self) -> int:
        """The payload, over all receivers."""
        return sum(piece.nbytes for piece in self.pieces)


class Match(NamedTuple):
    """A section of the source and one of the destination that have layers in common.

    `source` and `target` are their numbers among their engines' sections.
    """

    src: Section
    dst: Section
    source: int
    target: int

    @property
    def wire_spec(self) -> CacheSpec:
        """The spec whose dtype goes on the wire: the narrower one, or else the source's."""
        src, dst = self.src.spec, self.dst.spec
        return dst if dst.itemsize < src.itemsize else src


@dataclass(frozen=True)
class Overlap:
    """What a section of one rank has in common with a section of another, in any request.

    It is some layers and a run of heads (`shard`), for a periodic set of tokens (`stripes`). One
    kernel launch copies one overlap.
    """

    match: Match
    shard: Shard
    stripes: Stripes

    def span(self, tokens: range) -> range:
        """Return the part of a request's `tokens` that moves, as ordinals among `stripes`."""
        kept = self.match.src.retention.live(tokens)
        needed = self.match.dst.retention.live(tokens)
        return self.stripes.ordinals(range(max(kept.start, needed.start), needed.stop))


class Turn(NamedTuple):
    """When a sender rank is the one to send some heads that `replicas` ranks all hold.

    Each request has a rotation, which is any whole number. Exactly one replica is due in it.
    """

    replicas: int
    first_rotation: int

    def is_due(self, rotation: int) -> bool:
        return rotation % self.replicas == self.first_rotation


def plan_transfer(src: AnySpec, dst: AnySpec, tokens: range) -> Plan:
    """Plan the move of `tokens` from the engine `src` describes to the one `dst` describes.

    Where several sender ranks hold the same heads, the plan names one of them. A transfer moves on
    to other replicas from request to request, with pieces of the same sizes.

    Raises:
        AltKVError: The cache cannot be moved exactly.
    """
    check_tokens(tokens)
    sent, needed = sections_of(src), sections_of(dst)
    matches = match_sections(sent, needed)
    check_layers(sent, needed)
    check_layers(needed, sent)
    pieces = []
    for receiver, sender in itertools.product(range(dst.ranks), range(src.ranks)):
        chosen = [match for match in matches if sends(match, sender, receiver)]
        for overlap in overlaps(chosen, sender, receiver):
            span = overlap.span(tokens)
            if span:
                shard = overlap.shard
                positions = overlap.stripes.positions(span)
                nbytes = overlap.match.wire_spec.token_bytes(shard) * len(span)
                pieces.append(Piece(sender, receiver, shard.layers, shard.heads, positions, nbytes))
    return Plan(tuple(pieces))


def match_sections(src: Sections, dst: Sections) -> list[Match]:
    """Pair up sections by their layers' names.

    Raises:
        AltKVError: A pair cannot be moved exactly.
    """
    source_of = {name: number for number, section in enumerate(src) for name in section.spec.names}
    matches = []
    for target, section in enumerate(dst):
        first_common_layer: dict[int, str] = {}
        for name in section.spec.names:
            if name in source_of:
                first_common_layer.setdefault(source_of[name], name)
        for source, name in sorted(first_common_layer.items()):
            try:
                _check_pair(src[source], section)
            except AltKVError as error:
                if len(src) == len(dst) == 1:
                    raise
                raise error.blaming(f"layer {name!r}") from None
            matches.append(Match(src[source], section, source, target))
    return matches


def overlaps(matches: Iterable[Match], sender: int, receiver: int) -> list[Overlap]:
    """Return everything of `matches` that both ranks hold."""
    common = []
    for match in matches:
        stripes = common_stripes(match.src.spec, sender, match.dst.spec, receiver)
        if stripes is None:
            continue
        shard = match.dst.spec.holding(receiver) & match.src.spec.holding(sender)
        if shard:
            common.append(Overlap(match, shard, stripes))
    return common


def turn_of(match: Match, sender: int, receiver: int) -> Turn | None:
    """Return when `sender` sends its heads to `receiver`, or None if they have none in common.

    In any rotation, the receivers of a head are dealt evenly among its replicas. A formula lets
    each pair of ranks decide this alone.
    """
    src, dst = match.src.spec, match.dst.spec
    sent, needed = src.heads(sender), dst.heads(receiver)
    if max(sent.start, needed.start) >= min(sent.stop, needed.stop):
        return None
    replicas = max(1, src.tp // src.dcp // src.kv_heads)
    senders_replica = sender % src.tp // src.dcp % replicas
    # Neighbouring ranks of a stage want the same heads. They spread over the replicas, and each
    # later stage starts one replica further on.
    neighbours = max(dst.dcp, dst.tp // dst.kv_heads)
    stage = receiver // dst.tp
    chosen_replica = receiver % neighbours * replicas // neighbours + stage
    return Turn(replicas, (senders_replica - chosen_replica) % replicas)


def sends(match: Match, sender: int, receiver: int, rotation: int = 0) -> bool:
    """Return whether `sender` is the one to send its heads to `receiver` in this rotation."""
    turn = turn_of(match, sender, receiver)
    return turn is not None and turn.is_due(rotation)


def check_compatible(src: AnySpec, dst: AnySpec) -> None:
    """Refuse two caches whose elements do not mean the same thing."""
    match_sections(sections_of(src), sections_of(dst))


def check_layers(sections: Sections, other_side: Sections) -> None:
    """Refuse a layer of `sections` that the other side lacks, unless it is a draft layer."""
    known = {name for section in other_side for name in section.spec.names}
    for section in sections:
        unmatched = set(section.spec.names) - known - set(section.spec.draft_layers)
        if unmatched:
            raise AltKVError(f"layer {min(unmatched)!r} is on one side only: {SAME_MODEL}")


def check_covered(dst: Sections, receiver: int, arriving: Iterable[Overlap]) -> None:
    """Refuse overlaps that do not give a receiver each of its elements exactly once.

    The stages of a pipeline may each have described only their own layers, so no single pair of
    ranks can tell.
    """
    covered: Counter[str] = Counter()  # for each layer: heads, times the fraction of its tokens
    for overlap in arriving:
        token_fraction = Fraction(len(overlap.stripes.offsets), overlap.stripes.period)
        amount = token_fraction * len(overlap.shard.heads)
        covered.update(dict.fromkeys(overlap.shard.layers, amount))
    for section in dst:
        spec = section.spec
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
    kind, *other_retention_facts = source.retention.pairing_facts(target.retention)
    pages = src.opaque or dst.opaque
    if pages and kind.source != kind.target:
        chosen = ", ".join(f"{field} {value}" for field, value in list(pages.facts.items())[:2])
        kind = kind._replace(remedy=f"give both the same settings. The opaque side has {chosen}")
    facts = [
        kind,
        *_opaque_facts(src, dst),
        PairingFact("kv_heads", src.kv_heads, dst.kv_heads, SAME_MODEL),
        PairingFact("head_dim", src.head_dim, dst.head_dim, SAME_MODEL),
        PairingFact("v_head_dim", _value_channels(src), _value_channels(dst), SAME_MODEL),
    ]
    if src.number_format.opaque or dst.number_format.opaque:
        remedy = "a format with inline scales moves only to its like, so give both the same dtype"
        facts.append(PairingFact("dtype", src.dtype, dst.dtype, remedy))
    for fact in (*facts, *other_retention_facts):
        if fact.source != fact.target:
            raise AltKVError(
                f"{fact.field} is {fact.source} at the source and {fact.target} at the "
                f"destination: {fact.remedy}"
            )


def _opaque_facts(src: CacheSpec, dst: CacheSpec) -> list[PairingFact]:
    """Nothing is known of opaque pages, so all that describes them must be equal."""
    if not (src.opaque and dst.opaque):
        return []
    first, second = (
        {
            **pages.facts,
            "a page's tokens": pages.tokens,
            "prefix_cached": pages.prefix_cached,
            **{field: getattr(spec, field) for field in _OPAQUE_FIELDS},
        }
        for spec, pages in ((src, src.opaque), (dst, dst.opaque))
    )
    remedy = "altkv moves this layer as opaque pages, so give both the same"
    return [PairingFact(key, first.get(key), second.get(key), remedy) for key in first | second]


def _value_channels(spec: CacheSpec) -> int:
    return spec.head_dim if spec.v_head_dim is None else spec.v_head_dim
