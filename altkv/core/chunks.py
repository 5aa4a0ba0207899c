"""The form and size of the chunks that pass between two ranks. Pure Python."""

from collections.abc import Sequence
from dataclasses import dataclass

from altkv.core.layout import Layout
from altkv.core.plan import Match, Overlap, Turn, overlaps, sends, turn_of
from altkv.core.validate import cdiv
from altkv.errors import AltKVError

STAGING_BYTES = {"cuda": 512 << 20, "cpu": 32 << 20}  # a rank's staging, by default
CHUNKS = 4  # of full size in a rank's staging. Each has a fixed cost, so they are few


@dataclass(frozen=True, eq=False)
class ChunkFormat:
    """The format of an overlap's chunks: a dense cache whose blocks are single tokens.

    Tokens are outermost, so chunks of every length have the same strides, and they can be split.

    Attributes:
        number: Its place among the formats of one pair of ranks.
        turn: The requests in which this sender rank sends the overlap.
        chunk_tokens: The most tokens in a chunk.
        senders: About how many ranks send to this receiver rank in one request.
        receivers: About how many this sender rank sends to.
    """

    number: int
    overlap: Overlap
    turn: Turn
    layout: str
    token_bytes: int
    chunk_tokens: int
    senders: int
    receivers: int

    @property
    def narrowed(self) -> bool:
        """Whether the sender converts, as the receiver's dtype is the narrower one."""
        return self.overlap.match.wire_spec.dtype != self.overlap.match.src.spec.dtype


def chunk_formats(
    matches: Sequence[Match],
    sender: int,
    receiver: int,
    staging_bytes: tuple[int, int],
    *,
    rotating: bool = False,
) -> list[ChunkFormat]:
    """Return a format for each overlap that this sender rank may send to this receiver rank.

    Args:
        staging_bytes: The size of the sender's staging, and of the receiver's.
        rotating: Whether the replicas of a head take turns. If not, every rotation is 0.

    Raises:
        AltKVError: Either side's staging is too small.
    """
    sendable: list[tuple[Overlap, Turn]] = []
    for match in matches:
        turn = turn_of(match, sender, receiver)
        if turn is not None and (rotating or turn.is_due(0)):
            sendable += [(overlap, turn) for overlap in overlaps([match], sender, receiver)]
    if not sendable:
        return []

    overlap, turn = sendable[0]
    senders, receivers = _count_peers(overlap.match, sender, receiver, turn.first_rotation)
    room = min(staging_bytes[0] // receivers, staging_bytes[1] // senders)
    formats = []
    for number, (overlap, turn) in enumerate(sendable):
        token_bytes = overlap.match.wire_spec.token_bytes(overlap.shard)
        if token_bytes * CHUNKS > min(staging_bytes):
            raise AltKVError(
                f"one token takes {token_bytes} bytes and staging must hold {CHUNKS}, but it has "
                f"{staging_bytes[0]} on the sender and {staging_bytes[1]} on the receiver: "
                "raise staging_bytes"
            )
        chunk_format = ChunkFormat(
            number=number,
            overlap=overlap,
            turn=turn,
            layout=_chunk_layout(overlap),
            token_bytes=token_bytes,
            chunk_tokens=max(1, room // CHUNKS // token_bytes),
            senders=senders,
            receivers=receivers,
        )
        formats.append(chunk_format)
    return formats


def _count_peers(match: Match, sender: int, receiver: int, rotation: int) -> tuple[int, int]:
    """Return about how many ranks send to `receiver`, and how many `sender` sends to."""
    src, dst = match.src.spec, match.dst.spec
    senders_in_a_stage = sum(sends(match, rank, receiver, rotation) for rank in range(src.tp))
    receivers_in_a_stage = sum(sends(match, sender, rank, rotation) for rank in range(dst.tp))
    senders = senders_in_a_stage * cdiv(src.pp, dst.pp)
    receivers = max(1, receivers_in_a_stage) * cdiv(dst.pp, src.pp)
    return senders, receivers


def _chunk_layout(overlap: Overlap) -> str:
    """Channels go innermost, which keeps whole rows together for both kernels.

    Layers, heads and K/V follow the receiver's order, so its writes are as sequential as can be.
    """
    order = Layout.parse(overlap.match.dst.spec.layout).orders[0]
    outer = "".join(dict.fromkeys(axis for axis in order if axis in "LHK"))
    return Layout.parse(f"BN{outer}D").name
