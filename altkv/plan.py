"""Which rank sends which layers, heads and tokens to which. Pure Python.

The law: every element that a receiver needs is in exactly one piece.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from altkv.errors import AltKVError, check_tokens, check_type
from altkv.spec import CacheSpec, Holding


@dataclass(frozen=True)
class Piece:
    """What one sender rank sends to one receiver rank. Heads are numbered as in the model."""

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


def plan_transfer(src: CacheSpec, dst: CacheSpec, tokens: range) -> Plan:
    """Plan the move of `tokens` from the engine `src` describes to the one `dst` describes."""
    check_tokens(tokens)
    shares = route(src, dst)
    if not tokens:
        return Plan(())
    return Plan(
        tuple(
            Piece(*ranks, share.layers, share.heads, tokens, dst.token_bytes(share) * len(tokens))
            for ranks, share in shares.items()
        )
    )


def route(src: CacheSpec, dst: CacheSpec) -> dict[tuple[int, int], Holding]:
    """Map `(sender, receiver)` to the layers and heads that pass between them, if any do."""
    check_compatible(src, dst)
    sent, needed = src.holding(0).layers, dst.holding(0).layers
    if unmatched := sorted(set(sent) ^ set(needed)):
        raise AltKVError(
            f"the sender has {len(sent)} layers and the receiver {len(needed)}, and layer "
            f"{unmatched[0]!r} is on one side only: both must serve the same model"
        )

    replicas: dict[Holding, list[int]] = defaultdict(list)
    for sender in range(src.tp):
        replicas[src.holding(sender)].append(sender)

    load = [0] * src.tp
    shares = {}
    for receiver in range(dst.tp):
        wanted = dst.holding(receiver)
        for held, senders in replicas.items():
            if share := wanted & held:
                sender = min(senders, key=load.__getitem__)
                load[sender] += src.token_bytes(share)
                shares[sender, receiver] = share
    return shares


def check_compatible(src: CacheSpec, dst: CacheSpec) -> None:
    """Refuse two caches whose elements do not mean the same thing."""
    check_type("the source spec", src, CacheSpec, "a CacheSpec")
    check_type("the destination spec", dst, CacheSpec, "a CacheSpec")
    same_model = "both must serve the same model"
    for field, ours, theirs, remedy in (
        ("kv_heads", src.kv_heads, dst.kv_heads, same_model),
        ("head_dim", src.widths[0], dst.widths[0], same_model),
        ("v_head_dim", src.widths[1], dst.widths[1], same_model),
        ("dtype", src.dtype, dst.dtype, "give both caches the same dtype"),
    ):
        if ours != theirs:
            raise AltKVError(
                f"{field} is {ours} at the source and {theirs} at the destination: {remedy}"
            )
