"""The form and size of the chunks that pass between two ranks. Pure Python."""

from collections.abc import Sequence
from dataclasses import dataclass

from altkv.core.layout import Layout
from altkv.core.plan import Match, Overlap, overlaps, sends
from altkv.errors import AltKVError

STAGING_BYTES = {"cuda": 512 << 20, "cpu": 32 << 20}  # a rank's pool, by default
CHUNKS = 4  # of full size in a pool. Each has a fixed cost, so they are few


@dataclass(frozen=True, eq=False)
class ChunkFormat:
    """The format of a lane's chunks: a dense cache whose blocks are single tokens.

    Tokens are outermost, so chunks of every length have the same strides, and they can be split.
    """

    number: int  # among the wires of one pair of ranks
    overlap: Overlap
    layout: str
    token_bytes: int
    chunk_tokens: int  # at most
    senders: int  # about how many ranks send to this receiver rank
    receivers: int  # and how many this sender rank sends to

    @property
    def narrowed(self) -> bool:
        """Whether the sender converts."""
        return self.overlap.match.wire_spec.dtype != self.overlap.match.src.spec.dtype


def chunk_formats(
    matches: Sequence[Match], sender: int, receiver: int, staging_bytes: tuple[int, int]
) -> list[ChunkFormat]:
    """A format for each lane: none, if this receiver rank needs nothing from this sender rank.

    Args:
        staging_bytes: The sender's pool and the receiver's.
    """
    found = overlaps(
        [match for match in matches if sends(match, sender, receiver)], sender, receiver
    )
    if not found:
        return []
    match = found[0].match
    src, dst = match.src.spec, match.dst.spec
    senders = sum(sends(match, rank, receiver) for rank in range(src.tp)) * -(-src.pp // dst.pp)
    receivers = max(1, sum(sends(match, sender, rank) for rank in range(dst.tp)))
    receivers *= -(-dst.pp // src.pp)
    room = min(staging_bytes[0] // receivers, staging_bytes[1] // senders)
    formats = []
    for number, overlap in enumerate(found):
        token_bytes = overlap.match.wire_spec.token_bytes(overlap.shard)
        if token_bytes * CHUNKS > min(staging_bytes):
            raise AltKVError(
                f"one token takes {token_bytes} bytes and staging must hold {CHUNKS}, but it has "
                f"{staging_bytes[0]} on the sender and {staging_bytes[1]} on the receiver: "
                "raise staging_bytes"
            )
        longest = max(1, room // CHUNKS // token_bytes)
        formats.append(
            ChunkFormat(number, overlap, _layout(overlap), token_bytes, longest, senders, receivers)
        )
    return formats


def _layout(overlap: Overlap) -> str:
    """Channels go innermost, which keeps whole rows together for both kernels.

    Layers, heads and K/V follow the receiver's order, so its writes are as sequential as can be.
    """
    order = Layout.parse(overlap.match.dst.spec.layout).orders[0]
    outer = "".join(dict.fromkeys(axis for axis in order if axis in "LHK"))
    return Layout.parse(f"BN{outer}D").name
