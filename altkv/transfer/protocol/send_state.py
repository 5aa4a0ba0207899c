"""The sender's half of the protocol: who may have what, and in which order."""

import contextlib
from collections.abc import Callable, Sequence

from altkv.core.checksum import MODULUS
from altkv.errors import AltKVError, TransferError
from altkv.transfer.protocol.allocator import StagingAllocator
from altkv.transfer.protocol.bands import is_final
from altkv.transfer.protocol.bundles import Bundle, Move
from altkv.transfer.protocol.deadlines import Deadlines
from altkv.transfer.protocol.leases import Lease, Leases, Offer
from altkv.transfer.protocol.limits import MAX_CHUNKS, MAX_REQUESTS
from altkv.transfer.protocol.messages import (
    STREAM,
    Busy,
    Close,
    Declined,
    Failed,
    Message,
    Open,
    Published,
    Pull,
    Pushed,
    Ready,
    Release,
    Renew,
    broken,
    unexpected,
)
from altkv.transfer.protocol.pulls import check_within, format_of
from altkv.transfer.protocol.readers import (
    PendingPull,
    Reader,
    RemoteReceiver,
    SubChunk,
    objection,
    watermarks_for,
)

# An `Open` waits at least this long for its offer, however short the timeout. An engine can hand
# out a ticket a step before its ranks hear of it.
EARLY_SECONDS = 15.0
# A `Busy` lists all that a peer waits for, so a burst of renewals gets only one.
BUSY_GAP_SECONDS = 0.02


class SendState:
    """All that a sender knows of its offers and its receivers. Only the transfer thread uses it.

    The caller takes each `next_sub_chunk` through `packed` and then `ended`.

    Args:
        send: Queues a message for the peer of that number.
        timeout: How long an `Open` waits for a ticket that this rank has not heard of.
    """

    def __init__(
        self,
        send: Callable[[int, Message], None],
        allocator: StagingAllocator,
        lease_seconds: float,
        timeout: float,
    ) -> None:
        self.leases = Leases(lease_seconds, self._fail_readers)
        self.peers: dict[int, RemoteReceiver] = {}
        self._send = send
        self._allocator = allocator
        self._waiting: dict[RemoteReceiver, None] = {}  # with a queue, the longest unserved first
        # By the peer's number and the request's.
        self._early: Deadlines[tuple[int, int]] = Deadlines(max(EARLY_SECONDS, timeout))

    def offer(self, ticket: str, offer: Offer, now: float) -> None:
        """Start a lease, and answer the receivers that have asked for it already."""
        lease = self.leases.offer(ticket, offer, now)
        if lease:
            for peer, reader in self._readers_of(lease):
                self._answer(peer, reader, offer)
            self.leases.end_if_released(lease)

    def publish(self, ticket: str, offer: Offer, now: float) -> None:
        """Take up a later state of a stream, and tell its readers."""
        lease = self.leases.publish(ticket, offer, now)
        if lease:
            for peer, reader in self._readers_of(lease):
                self._tell_what_is_final(peer, reader, offer)

    def add_peer(self, peer: RemoteReceiver) -> None:
        """A peer with no format, because it needs nothing or was refused, can still release."""
        self.peers[peer.number] = peer

    def remove_peer(self, number: int) -> None:
        """Close the peer's requests. Its sub-chunks in flight must still be `ended`."""
        peer = self.peers[number]
        peer.gone = True
        for request in list(peer.readers):
            self._close(peer, request)
        self._waiting.pop(peer, None)
        del self.peers[number]

    def handle(self, number: int, message: Message, now: float) -> None:
        """Act on a message from the peer of that number.

        Raises:
            AltKVError: The peer broke the protocol.
        """
        peer = self.peers[number]
        peer.heard_at = now
        if isinstance(message, Open | Pull):
            # A repeated Pull would be written to an extent that the receiver has since given away.
            if message.number <= peer.last_question or not peer.formats:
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
                    lease.released[peer.info.spec.ranks].add(peer.info.rank)
                    self.leases.end_if_released(lease)
            case Renew(tickets):
                self._renew(peer, tickets, now)
            case _:
                raise unexpected(message)

    def next_sub_chunk(self, now: float) -> SubChunk | None:
        """Return what can be packed now, for each peer in turn. Its lease holds the blocks."""
        for peer in list(self._waiting):
            sub_chunk = self._sub_chunk_for(peer, now)
            if sub_chunk or not peer.queue:
                del self._waiting[peer]
            if sub_chunk:
                if peer.queue:
                    self._waiting[peer] = None
                return sub_chunk
        return None

    def packed(self, sub_chunk: SubChunk, checksum: int) -> None:
        """Note that the sub-chunk is in staging, so that its blocks are no longer read."""
        sub_chunk.is_packed = True
        sub_chunk.pending.checksum = (sub_chunk.pending.checksum + checksum) % MODULUS
        self.leases.packed(sub_chunk.lease)

    def not_packed(self, sub_chunk: SubChunk, error: TransferError) -> None:
        """Note that the sub-chunk's kernel will never run, and fail its ticket."""
        sub_chunk.pending.error = error
        self.leases.fail(sub_chunk.lease, error)
        self.packed(sub_chunk, 0)

    def ended(self, sub_chunk: SubChunk) -> None:
        """Note that its write is over. One that was packed has landed, or its peer was removed."""
        self._allocator.give_back(sub_chunk.extent)
        sub_chunk.pending.in_flight -= 1
        self._answer_if_over(sub_chunk.peer, sub_chunk.pending)

    def tick(self, now: float) -> None:
        """Enforce deadlines."""
        for number, request in self._early.take_expired(now):
            reason = "the ticket is unknown here: it was never offered"
            self._refuse(self.peers[number], request, TransferError(reason, cause="ticket"))
        self.leases.tick(now)

    def _open(self, peer: RemoteReceiver, opening: Open, now: float) -> None:
        try:
            if len(peer.readers) >= MAX_REQUESTS:
                raise TransferError(f"the limit is {MAX_REQUESTS} open requests", cause="limit")
            lease = self.leases.find(opening.ticket, now)
        except TransferError as error:
            self._refuse(peer, opening.number, error)
            return
        tokens = range(opening.start, opening.stop)
        spans = [chunk_format.overlap.span(tokens) for chunk_format in peer.formats]
        reader = peer.readers[opening.number] = Reader(lease, opening, spans)
        lease.readers.add((peer.number, opening.number))
        self.leases.renew(lease.ticket, now)
        if lease.offer:
            self._answer(peer, reader, lease.offer)
        else:
            self._early.start((peer.number, opening.number), now)

    def _answer(self, peer: RemoteReceiver, reader: Reader, offer: Offer) -> None:
        request = reader.opening.number
        self._early.stop((peer.number, request))
        reason = objection(peer, reader.opening, offer)
        if reason:
            self._refuse(peer, request, TransferError(reason, cause="ticket"))
            return
        self._tell_what_is_final(peer, reader, offer)

    def _tell_what_is_final(self, peer: RemoteReceiver, reader: Reader, offer: Offer) -> None:
        if reader.complete:
            return
        marks = watermarks_for(peer, reader, offer)
        if marks is not None and STREAM not in peer.info.features:
            return  # it takes `Ready` to mean that everything is
        request = reader.opening.number
        ending = offer.ending and marks is not None
        if not reader.ready:
            scales = () if offer.scales == peer.told_scales else offer.scales
            self._send(peer.number, Ready(request, offer.num_tokens, scales, marks, ending))
            reader.ready = True
            reader.streamed = marks is not None
        elif (marks, ending) != (reader.watermarks, reader.ending):
            self._send(peer.number, Published(request, marks, ending))
        reader.watermarks = marks
        reader.ending = ending
        reader.complete = marks is None
        pulls, reader.waiting_pulls = reader.waiting_pulls, []
        for pending in pulls:
            self._serve_when_final(peer, reader, pending)

    def _readers_of(self, lease: Lease) -> list[tuple[RemoteReceiver, Reader]]:
        peers = self.peers
        return [
            (peers[number], peers[number].readers[request]) for number, request in lease.readers
        ]

    def _renew(self, peer: RemoteReceiver, tickets: Sequence[str], now: float) -> None:
        for ticket in tickets:
            self.leases.renew(ticket, now)
        if now - peer.told_busy_at >= BUSY_GAP_SECONDS:
            peer.told_busy_at = now
            waiting = [request for request, reader in peer.readers.items() if not reader.complete]
            self._send(peer.number, Busy([*waiting, *peer.pulls]))

    def _queue(self, peer: RemoteReceiver, pull: Pull) -> None:
        chunk_format = format_of(pull, peer.formats, peer.info)
        if len(peer.pulls) >= MAX_CHUNKS:
            raise AltKVError(f"the limit is {MAX_CHUNKS} chunks asked for at once", cause="limit")
        reader = peer.readers.get(pull.request)
        if reader and pull.early and (reader.streamed or not reader.ready):
            self._send(peer.number, Declined(pull.number))
            return
        if reader and not reader.ready and STREAM in peer.info.features:
            raise unexpected(pull)
        tokens = range(pull.start, pull.stop)
        if reader:
            check_within(pull, chunk_format, reader.spans)
            if not (reader.ending or is_final(chunk_format, tokens, reader.watermarks)):
                asked = f"asked for tokens {pull.start} to {pull.stop}"
                raise broken(f"{asked} before they were published")
        pending = peer.pulls[pull.number] = PendingPull(pull, chunk_format, tokens)
        if reader:
            self._serve_when_final(peer, reader, pending)
        else:
            self._serve(peer, pending)

    def _serve_when_final(self, peer: RemoteReceiver, reader: Reader, pending: PendingPull) -> None:
        if reader.ready and is_final(pending.chunk_format, pending.remaining, reader.watermarks):
            self._serve(peer, pending)
        else:
            reader.waiting_pulls.append(pending)

    def _serve(self, peer: RemoteReceiver, pending: PendingPull) -> None:
        """If its request is closed by its turn, it is answered with a failure."""
        peer.queue.append(pending)
        self._waiting[peer] = None

    def _sub_chunk_for(self, peer: RemoteReceiver, now: float) -> SubChunk | None:
        while peer.queue and peer.queue[0].pull.request not in peer.readers:
            pending = peer.queue.popleft()
            pending.remaining = range(0)
            pending.error = TransferError("it is over", cause="aborted")
            self._answer_if_over(peer, pending)
        if not peer.queue:
            return None
        pending = peer.queue[0]
        pull = pending.pull
        chunk_format = pending.chunk_format
        extent = self._allocator.take(
            peer.number,
            len(pending.remaining),
            token_bytes=chunk_format.token_bytes,
            chunk_tokens=chunk_format.chunk_tokens,
            ranks=chunk_format.receivers,
            alignment=chunk_format.alignment,
        )
        if extent is None:
            return None

        tokens = pending.remaining[: len(extent.tokens)]
        pending.remaining = pending.remaining[len(tokens) :]
        pending.in_flight += 1
        if not pending.remaining:
            peer.queue.popleft()
        lease = peer.readers[pull.request].lease
        assert lease.offer is not None
        lease.packing += 1
        self.leases.renew(lease.ticket, now)
        if isinstance(chunk_format, Bundle):
            moves = chunk_format.moves(extent, lease.offer.tables, packing=True)
            return SubChunk(peer, pending, lease, moves, extent, offset=pull.position)
        overlap = chunk_format.overlap
        slots = lease.offer.tables[overlap.match.source].slots(overlap.stripes, tokens)
        moves = [Move(chunk_format, extent, slots, tokens.start)]
        offset = (pull.position + tokens.start - pull.start) * chunk_format.token_bytes
        return SubChunk(peer, pending, lease, moves, extent, offset)

    def _answer_if_over(self, peer: RemoteReceiver, pending: PendingPull) -> None:
        if pending.in_flight or pending.remaining or peer.gone:
            return
        number = pending.pull.number
        del peer.pulls[number]
        if pending.error:
            self._send(peer.number, Failed.of(number, pending.error, peer.info.features))
        else:
            self._send(peer.number, Pushed(number, pending.checksum))

    def _fail_readers(self, lease: Lease) -> None:
        assert lease.error is not None
        for number, request in list(lease.readers):
            self._refuse(self.peers[number], request, lease.error)

    def _refuse(self, peer: RemoteReceiver, request: int, error: TransferError) -> None:
        self._send(peer.number, Failed.of(request, error, peer.info.features))
        self._close(peer, request)

    def _close(self, peer: RemoteReceiver, request: int) -> None:
        reader = peer.readers.pop(request, None)
        if reader:
            self._early.stop((peer.number, request))
            for pending in reader.waiting_pulls:
                self._serve(peer, pending)
            reader.lease.readers.remove((peer.number, request))
            self.leases.end_if_released(reader.lease)
