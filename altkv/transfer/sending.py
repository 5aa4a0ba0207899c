"""The sender's half of the protocol: leases, and who may have what. It does no I/O."""

from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from altkv.errors import AltKVError, TransferError
from altkv.slots import HostSlots
from altkv.transfer.handshake import Wire
from altkv.transfer.messages import Failed, Message, Open, Pull, Ready, Release, Side

# An engine can hand out a ticket a step before its ranks hear of it.
EARLY_SECONDS = 15.0
REMEMBERED_TICKETS = 4096


class Offer(NamedTuple):
    slots: HostSlots  # of each token, from token 0
    digest: str
    future: Future[None]  # ends when the blocks may be reused


@dataclass(eq=False)
class Lease:
    """A ticket, from its first mention by either side."""

    ticket: str
    deadline: float
    offer: Offer | None = None
    released: set[tuple[int, int]] = field(default_factory=set)  # (tp, rank) of receivers
    readers: int = 0  # requests that have it open
    packing: int = 0  # kernels that are reading its blocks
    ended: bool = False
    error: AltKVError | None = None


@dataclass
class Reader:
    """One receiver rank's request."""

    lease: Lease
    opening: Open
    deadline: float  # for the offer to arrive
    ready: bool = False


@dataclass
class Peer:
    side: Side
    wire: Wire | None
    num_slots: int
    readers: dict[int, Reader] = field(default_factory=dict)


class Chunk(NamedTuple):
    peer: int
    pull: Pull
    wire: Wire
    lease: Lease
    slots: HostSlots


class Sending:
    def __init__(self, send: Callable[[int, Message], None], lease_seconds: float) -> None:
        self._send = send
        self._lease_seconds = lease_seconds
        self._peers: dict[int, Peer] = {}
        self._leases: dict[str, Lease] = {}
        self._ended: OrderedDict[str, str] = OrderedDict()  # ticket: how it ended
        self._pulls: deque[tuple[int, Pull]] = deque()

    def offer(self, ticket: str, offer: Offer, now: float) -> None:
        if ticket in self._ended or (lease := self._lease(ticket, now)).offer:
            offer.future.set_exception(
                AltKVError(f"ticket {ticket!r} has been used: give each request its own")
            )
            return
        lease.offer, lease.deadline = offer, now + self._lease_seconds
        if lease.readers:
            for peer, reader in self._readers():
                if reader.lease is lease:
                    self._answer(peer, reader)
        self._end_if_released(lease)

    def add_peer(self, peer: int, side: Side, wire: Wire | None, num_slots: int) -> None:
        """A peer with no wire, because it needs nothing or was refused, can still release."""
        self._peers[peer] = Peer(side, wire, num_slots)

    def remove_peer(self, peer: int) -> None:
        for request in list(self._peers[peer].readers):
            self._close(peer, request)
        del self._peers[peer]

    def handle(self, peer: int, message: Message, now: float) -> None:
        """Raises `AltKVError` if the peer breaks the protocol."""
        state = self._peers[peer]
        match message:
            case Open(request, ticket) if state.wire and request not in state.readers:
                if ticket in self._ended:
                    self._send(peer, Failed(request, self._ended[ticket]))
                    return
                reader = Reader(self._lease(ticket, now), message, now + EARLY_SECONDS)
                reader.lease.readers += 1
                state.readers[request] = reader
                if reader.lease.offer:
                    self._answer(peer, reader)
            case Pull() if message.slot < state.num_slots:
                self._pulls.append((peer, message))
            case Release(request, ticket):
                if ticket not in self._ended:
                    self._lease(ticket, now).released.add((state.side.spec.tp, state.side.rank))
                self._close(peer, request)
                if lease := self._leases.get(ticket):
                    self._end_if_released(lease)
            case _:
                raise AltKVError(f"the peer sent an unexpected {type(message).__name__}")

    @property
    def has_pulls(self) -> bool:
        return bool(self._pulls)

    def next_chunk(self, now: float) -> Chunk | None:
        """The next chunk to pack. Its lease holds the blocks until `packed` is called."""
        while self._pulls:
            peer, pull = self._pulls.popleft()
            if (state := self._peers.get(peer)) is None:
                continue
            reader, wire = state.readers.get(pull.request), state.wire
            if not (reader and reader.ready and wire and (offer := reader.lease.offer)):
                reason = "the request is not open"
            elif (lease := reader.lease).ended:
                reason = str(lease.error)
            elif not (
                reader.opening.start <= pull.start < pull.stop <= reader.opening.stop
                and pull.stop - pull.start <= wire.chunk_tokens
            ):
                reason = f"tokens {pull.start} to {pull.stop} are not a chunk of the request"
            else:
                lease.packing += 1
                lease.deadline = now + self._lease_seconds
                return Chunk(peer, pull, wire, lease, offer.slots[pull.start : pull.stop])
            self._send(peer, Failed(pull.request, reason, pull.slot))
        return None

    def packed(self, chunk: Chunk) -> None:
        chunk.lease.packing -= 1
        self._free_if_idle(chunk.lease)

    def tick(self, now: float) -> None:
        for peer, reader in self._readers():
            if not reader.lease.offer and now >= min(reader.deadline, reader.lease.deadline):
                self._refuse(peer, reader, "the ticket is unknown here: it was never offered")
        for lease in [lease for lease in self._leases.values() if now >= lease.deadline]:
            if lease.offer:
                idle = f"{self._lease_seconds:g} s"
                reason = (
                    f"the lease ended after {idle} unused: receive sooner or raise lease_seconds"
                )
                self._end(lease, TransferError(reason))
            else:
                del self._leases[lease.ticket]

    def _lease(self, ticket: str, now: float) -> Lease:
        return self._leases.setdefault(ticket, Lease(ticket, now + self._lease_seconds))

    def _readers(self) -> list[tuple[int, Reader]]:
        return [(peer, r) for peer, state in self._peers.items() for r in state.readers.values()]

    def _answer(self, peer: int, reader: Reader) -> None:
        offer, opening = reader.lease.offer, reader.opening
        assert offer is not None
        if opening.digest != offer.digest:
            reason = "the ticket is for another prompt (the digests differ): send both the same one"
            self._refuse(peer, reader, reason)
        elif not opening.start <= opening.stop <= len(offer.slots):
            reason = f"{opening.stop} tokens are wanted, but only {len(offer.slots)} were offered"
            self._refuse(peer, reader, reason)
        else:
            reader.ready = True
            self._send(peer, Ready(opening.request, len(offer.slots)))

    def _refuse(self, peer: int, reader: Reader, reason: str) -> None:
        self._send(peer, Failed(reader.opening.request, reason))
        self._close(peer, reader.opening.request)

    def _close(self, peer: int, request: int) -> None:
        if reader := self._peers[peer].readers.pop(request, None):
            reader.lease.readers -= 1
            self._end_if_released(reader.lease)

    def _end_if_released(self, lease: Lease) -> None:
        """A lease is over once every rank of some receiving engine has released it."""
        if lease.offer and not lease.readers and not lease.ended:
            sizes = [tp for tp, _ in lease.released]
            if any(sizes.count(tp) == tp for tp in set(sizes)):
                self._end(lease, None)

    def _end(self, lease: Lease, error: AltKVError | None) -> None:
        lease.ended, lease.error = True, error
        del self._leases[lease.ticket]
        self._ended[lease.ticket] = str(error or "the ticket was released already: it works once")
        if len(self._ended) > REMEMBERED_TICKETS:
            self._ended.popitem(last=False)
        self._free_if_idle(lease)

    def _free_if_idle(self, lease: Lease) -> None:
        if lease.offer and lease.ended and not lease.packing:
            if lease.error:
                lease.offer.future.set_exception(lease.error)
            else:
                lease.offer.future.set_result(None)
