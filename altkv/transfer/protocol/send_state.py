"""The sender's half of the protocol: who may have what, and in which order. It does no I/O."""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from altkv.cache.indices import HostSlots
from altkv.core.checksum import MODULUS, seed_of
from altkv.errors import AltKVError, TransferError
from altkv.transfer.protocol.allocator import Extent, StagingAllocator
from altkv.transfer.protocol.handshake import NegotiatedFormat
from altkv.transfer.protocol.leases import Lease, Leases, Offer
from altkv.transfer.protocol.limits import MAX_CHUNKS, MAX_REQUESTS
from altkv.transfer.protocol.messages import (
    Busy,
    Close,
    Failed,
    Message,
    Open,
    Pull,
    Pushed,
    RankInfo,
    Ready,
    Release,
    Renew,
    broken,
    unexpected,
)

# An engine can hand out a ticket a step before its ranks hear of it.
EARLY_SECONDS = 15.0


@dataclass
class Reader:
    """One receiver rank's request."""

    lease: Lease
    opening: Open
    deadline: float  # for the offer to arrive
    spans: Sequence[range]  # that it may pull on each wire
    ready: bool = False
    early: list["Chunk"] = field(default_factory=list)  # asked for before it was ready


@dataclass(eq=False)
class Chunk:
    """A `Pull` that has not been answered. When staging is short, it goes in several loads."""

    pull: Pull
    unpacked: range  # the tokens that no load has taken yet
    loads: int = 0  # under way
    checksum: int = 0
    error: TransferError | None = None


@dataclass(eq=False)
class Peer:
    number: int
    side: RankInfo
    wires: Sequence[NegotiatedFormat]
    heard: float
    last_question: int = -1
    readers: dict[int, Reader] = field(default_factory=dict)
    chunks: dict[int, Chunk] = field(default_factory=dict)
    queue: deque[Chunk] = field(default_factory=deque)
    gone: bool = False


class Load(NamedTuple):
    """Tokens to pack into `slot`, and then to write `offset` bytes into the peer's staging."""

    peer: Peer
    wire: NegotiatedFormat
    chunk: Chunk
    lease: Lease
    tokens: range  # as the wire counts them
    slots: HostSlots
    seed: int
    slot: Extent
    offset: int


class SendState:
    """The caller takes each `next_load` through `packed` and then `ended`."""

    def __init__(
        self, send: Callable[[int, Message], None], pool: StagingAllocator, lease_seconds: float
    ) -> None:
        self._send, self._pool = send, pool
        self.leases = Leases(lease_seconds, self._tell_readers)
        self._peers: dict[int, Peer] = {}
        self._waiting: dict[Peer, None] = {}  # those with a queue, the longest unserved first

    def offer(self, ticket: str, offer: Offer, now: float) -> None:
        if lease := self.leases.offer(ticket, offer, now):
            for number, request in list(lease.readers):
                self._answer(self._peers[number], self._peers[number].readers[request], offer)
            self.leases.end_if_released(lease)

    def add_peer(
        self, number: int, side: RankInfo, wires: Sequence[NegotiatedFormat], now: float
    ) -> None:
        """A peer with no wire, because it needs nothing or was refused, can still release."""
        self._peers[number] = Peer(number, side, wires, now)

    def remove_peer(self, number: int) -> None:
        peer = self._peers[number]
        peer.gone = True
        for request in list(peer.readers):
            self._close(peer, request)
        self._waiting.pop(peer, None)
        del self._peers[number]

    def handle(self, number: int, message: Message, now: float) -> None:
        """Raises `AltKVError` if the peer breaks the protocol."""
        peer = self._peers[number]
        peer.heard = now
        if isinstance(message, Open | Pull):
            # A repeated Pull would be written to a slot that the receiver has since given away.
            if message.number <= peer.last_question or not peer.wires:
                raise unexpected(message)
            peer.last_question = message.number
        match message:
            case Open():
                self._open(peer, message, now)
            case Pull():
                self._queue(peer, message)
            case Close(request):
                self._close(peer, request)
            case Release(ticket):
                with contextlib.suppress(TransferError):
                    lease = self.leases.find(ticket, now)
                    lease.released.add((peer.side.spec.ranks, peer.side.rank))
                    self.leases.end_if_released(lease)
            case Renew(tickets):
                for ticket in tickets:
                    self.leases.renew(ticket, now)
                early = [request for request, reader in peer.readers.items() if not reader.ready]
                self._send(number, Busy([*early, *peer.chunks]))
            case _:
                raise unexpected(message)

    def next_load(self, now: float) -> Load | None:
        """What can be packed now, for each peer in turn. Its lease holds the blocks meanwhile."""
        for peer in list(self._waiting):
            load = self._load_for(peer, now)
            if load or not peer.queue:
                del self._waiting[peer]
            if load:
                if peer.queue:
                    self._waiting[peer] = None
                return load
        return None

    def packed(self, load: Load, checksum: int) -> None:
        load.chunk.checksum = (load.chunk.checksum + checksum) % MODULUS
        self.leases.packed(load.lease)

    def ended(self, load: Load) -> None:
        """The write is over. Unless it has landed, the peer must have been removed."""
        self._pool.give_back(load.slot)
        load.chunk.loads -= 1
        self._answer_if_over(load.peer, load.chunk)

    def tick(self, now: float) -> None:
        for peer in self._peers.values():
            for request, reader in list(peer.readers.items()):
                if not reader.lease.offer and now >= reader.deadline:
                    reason = "the ticket is unknown here: it was never offered"
                    self._refuse(peer, request, TransferError(reason, cause="ticket"))
        self.leases.tick(now)

    def _open(self, peer: Peer, opening: Open, now: float) -> None:
        try:
            if len(peer.readers) >= MAX_REQUESTS:
                raise TransferError(f"the limit is {MAX_REQUESTS} open requests", cause="limit")
            lease = self.leases.find(opening.ticket, now)
        except TransferError as error:
            self._refuse(peer, opening.number, error)
            return
        spans = [wire.overlap.span(range(opening.start, opening.stop)) for wire in peer.wires]
        reader = peer.readers[opening.number] = Reader(lease, opening, now + EARLY_SECONDS, spans)
        lease.readers.add((peer.number, opening.number))
        self.leases.renew(lease.ticket, now)
        if lease.offer:
            self._answer(peer, reader, lease.offer)

    def _answer(self, peer: Peer, reader: Reader, offer: Offer) -> None:
        opening = reader.opening
        if opening.digest != offer.digest:
            reason = "the ticket is for another prompt (the digests differ): send both the same one"
        elif not opening.start <= opening.stop <= offer.num_tokens:
            reason = f"{opening.stop} tokens are wanted, but only {offer.num_tokens} were offered"
        elif opening.stop < offer.num_tokens and any(
            table.section.state or table.section.spec.window for table in offer.tables.values()
        ):
            reason = (
                f"{opening.stop} tokens are wanted, but recurrent state and sliding windows are as "
                f"they were after {offer.num_tokens}: receive up to the last token offered"
            )
        else:
            reader.ready = True
            self._send(peer.number, Ready(opening.number, offer.num_tokens))
            self._queue_early(peer, reader)
            return
        self._refuse(peer, opening.number, TransferError(reason, cause="ticket"))

    def _queue(self, peer: Peer, pull: Pull) -> None:
        if pull.wire >= len(peer.wires):
            raise broken(f"asked for a chunk on wire {pull.wire}, which was not negotiated")
        end = (pull.position + pull.stop - pull.start) * peer.wires[pull.wire].token_bytes
        if len(peer.chunks) >= MAX_CHUNKS:
            raise AltKVError(f"the limit is {MAX_CHUNKS} chunks asked for at once", cause="limit")
        if pull.start >= pull.stop or end > peer.side.staging_bytes:
            raise broken("asked for a chunk that is empty, or does not lie within its staging")
        if reader := peer.readers.get(pull.request):
            span = reader.spans[pull.wire]
            if pull.start not in span or pull.stop > span.stop:
                raise broken(f"asked for tokens {pull.start} to {pull.stop}, outside its request")
        chunk = peer.chunks[pull.number] = Chunk(pull, range(pull.start, pull.stop))
        if reader and not reader.ready:
            reader.early.append(chunk)
        else:
            peer.queue.append(chunk)
            self._waiting[peer] = None

    def _queue_early(self, peer: Peer, reader: Reader) -> None:
        if reader.early:
            peer.queue.extend(reader.early)
            reader.early.clear()
            self._waiting[peer] = None

    def _load_for(self, peer: Peer, now: float) -> Load | None:
        while peer.queue and peer.queue[0].pull.request not in peer.readers:
            chunk = peer.queue.popleft()
            chunk.unpacked, chunk.error = range(0), TransferError("it is over", cause="aborted")
            self._answer_if_over(peer, chunk)
        if not peer.queue:
            return None
        chunk = peer.queue[0]
        pull, lease = chunk.pull, peer.readers[chunk.pull.request].lease
        wire = peer.wires[pull.wire]
        assert lease.offer is not None
        slot = self._pool.take(
            peer.number,
            len(chunk.unpacked),
            token_bytes=wire.token_bytes,
            chunk_tokens=wire.chunk_tokens,
            ranks=wire.receivers,
        )
        if slot is None:
            return None
        count = len(slot.tokens)
        tokens, chunk.unpacked = chunk.unpacked[:count], chunk.unpacked[count:]
        if not chunk.unpacked:
            peer.queue.popleft()
        chunk.loads += 1
        lease.packing += 1
        self.leases.renew(lease.ticket, now)
        offset = (pull.position + tokens.start - pull.start) * wire.token_bytes
        slots = lease.offer.tables[wire.overlap.match.source].slots(wire.overlap.stripes, tokens)
        seed = seed_of(lease.ticket, wire.number)
        return Load(peer, wire, chunk, lease, tokens, slots, seed, slot, offset)

    def _answer_if_over(self, peer: Peer, chunk: Chunk) -> None:
        if chunk.loads or chunk.unpacked or peer.gone:
            return
        number, error = chunk.pull.number, chunk.error
        del peer.chunks[number]
        answer = (
            Failed(number, error.cause, str(error)) if error else Pushed(number, chunk.checksum)
        )
        self._send(peer.number, answer)

    def _tell_readers(self, lease: Lease) -> None:
        assert lease.error is not None
        for number, request in list(lease.readers):
            self._refuse(self._peers[number], request, lease.error)

    def _refuse(self, peer: Peer, request: int, error: TransferError) -> None:
        self._send(peer.number, Failed(request, error.cause, str(error)))
        self._close(peer, request)

    def _close(self, peer: Peer, request: int) -> None:
        if reader := peer.readers.pop(request, None):
            self._queue_early(peer, reader)  # to be answered with a failure
            reader.lease.readers.remove((peer.number, request))
            self.leases.end_if_released(reader.lease)
