"""What a sender keeps of each receiver rank, and what it may tell one of an offer."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from altkv.core.identity import Identity, first_difference
from altkv.errors import TransferError
from altkv.transfer.protocol.allocator import Extent
from altkv.transfer.protocol.bands import watermarks
from altkv.transfer.protocol.bundles import ChunkKind, Move
from altkv.transfer.protocol.handshake import NegotiatedFormat
from altkv.transfer.protocol.leases import Lease, Offer
from altkv.transfer.protocol.messages import IDENTITY, SCALES, Open, Pull, Watermarks
from altkv.transfer.protocol.ranks import RankInfo


@dataclass(eq=False)
class PendingPull:
    """A `Pull` that has not been answered. When staging is short, it goes in several sub-chunks."""

    pull: Pull
    chunk_format: ChunkKind
    remaining: range  # the tokens that no sub-chunk has taken yet
    in_flight: int = 0  # sub-chunks
    checksum: int = 0
    error: TransferError | None = None


@dataclass(eq=False)
class Reader:
    """One receiver rank's request.

    Attributes:
        spans: The tokens that it may pull, in each format.
        watermarks: Those that it was last told of, if `ready`.
        complete: Whether it has been told that all of `spans` is final.
        streamed: Whether it was `ready` before it was `complete`.
        ending: Whether it has been told that it may pull ahead.
        waiting_pulls: Those for what is not final yet. An older receiver's wait until it is ready.
    """

    lease: Lease
    opening: Open
    spans: Sequence[range]
    ready: bool = False
    watermarks: Watermarks = None
    complete: bool = False
    streamed: bool = False
    ending: bool = False
    waiting_pulls: list[PendingPull] = field(default_factory=list)


@dataclass(eq=False)
class RemoteReceiver:
    """A receiver rank, for as long as its connection lasts."""

    number: int
    info: RankInfo
    formats: Sequence[NegotiatedFormat]
    told_scales: tuple[bytes, ...]  # this rank's, as the `Welcome` gave them
    heard_at: float
    told_busy_at: float = -math.inf
    last_question: int = -1
    readers: dict[int, Reader] = field(default_factory=dict)
    pulls: dict[int, PendingPull] = field(default_factory=dict)
    queue: deque[PendingPull] = field(default_factory=deque)  # the pulls that can be served
    gone: bool = False


@dataclass(eq=False)
class SubChunk:
    """The `moves` that pack `extent`, to be written `offset` bytes into a peer's staging."""

    peer: RemoteReceiver
    pending: PendingPull
    lease: Lease
    moves: Sequence[Move]
    extent: Extent
    offset: int
    is_packed: bool = False


def objection(peer: RemoteReceiver, opening: Open, offer: Offer) -> str | None:
    """Return why the offer cannot serve this request, if it cannot."""
    facts = opening.facts if IDENTITY in peer.info.features else {}
    same = opening.digest == offer.digest.name and facts == offer.digest.facts
    difference = None if same else first_difference(offer.digest, Identity(opening.digest, facts))
    if difference and difference.field is None:
        return "the ticket is for another prompt (the digests differ): send both the same one"
    if difference:
        remedy = "give both the same"
        if difference.field == "tokens":
            remedy += ". If they were, the two engines tokenise or template it differently"
        return (
            f"the ticket is for another prompt ({difference.field} is {difference.first!r} on "
            f"the sender and {difference.second!r} on the receiver): {remedy}"
        )
    if not opening.start <= opening.stop <= offer.num_tokens:
        return f"{opening.stop} tokens are wanted, but only {offer.num_tokens} were offered"
    if opening.stop < offer.num_tokens and offer.must_take_all:
        return (
            f"{opening.stop} tokens are wanted, but recurrent state and sliding windows are as "
            f"they were after {offer.num_tokens}: receive up to the last token offered"
        )
    if offer.scales != peer.told_scales and SCALES not in peer.info.features:
        return (
            "the sender's fp8 scales have changed, and this receiver's altkv cannot be told of "
            "that: send the request again, or upgrade the receiver"
        )
    return None


def watermarks_for(peer: RemoteReceiver, reader: Reader, offer: Offer) -> Watermarks:
    """Return how far the offer is final, or None if all that the reader wants is."""
    if offer.published is None:
        return None
    marks = [watermarks(each, offer.published, offer.num_tokens) for each in peer.formats]
    for span, of_layers in zip(reader.spans, marks, strict=True):
        if span and min(of_layers) < span.stop:
            return marks
    return None
