"""The receiver's half of the protocol: requests, and the slots granted to them. It does no I/O."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from altkv.errors import AltKVError, TransferError
from altkv.slots import HostSlots
from altkv.transfer.handshake import Wire, negotiate
from altkv.transfer.messages import (
    Failed,
    Message,
    Open,
    Pull,
    Pushed,
    Ready,
    Refused,
    Release,
    Side,
    Welcome,
)

# After a sender's connection closes, what it had already written may still be arriving.
SETTLE_SECONDS = 1.0


@dataclass(eq=False)
class Peer:
    number: int
    address: str
    side: Side | None = None  # once it has welcomed this rank
    wire: Wire | None = None
    error: AltKVError | None = None


@dataclass(eq=False)
class Request:
    ticket: str
    digest: str
    tokens: range
    slots: HostSlots  # of `tokens`, and then of the rest of their last block
    future: Future[int]
    number: int = -1
    peers: Sequence[Peer] = ()
    deadline: float = 0.0
    unready: set[Peer] | None = None  # None until every peer has welcomed this rank
    clears_tail: bool = False
    unasked: deque[tuple[Peer, range]] = field(default_factory=deque)
    granted: int = 0
    unpacking: int = 0
    nbytes: int = 0
    error: AltKVError | None = None


@dataclass(eq=False)
class Grant:
    """A staging slot that a sender may write, or has written."""

    slot: int
    request: Request
    peer: Peer
    wire: Wire
    slots: HostSlots
    tail: HostSlots  # to clear once the chunk is unpacked
    written: bool = False
    free_at: float | None = None  # set when its sender is gone


class Receiving:
    def __init__(
        self, side: Side, send: Callable[[int, Message], None], num_slots: int, timeout: float
    ) -> None:
        self._side, self._send, self._timeout = side, send, timeout
        self._numbers = itertools.count()
        self._requests: dict[int, Request] = {}
        self._turns: deque[Request] = deque()  # those with chunks to ask for
        self._free = list(range(num_slots))
        self._grants: dict[int, Grant] = {}
        self.written: deque[Grant] = deque()  # for the caller to unpack

    @property
    def has_grants(self) -> bool:
        return bool(self._grants)

    @property
    def expects_writes(self) -> bool:
        """Whether a live request waits on a sender. A frozen one must not keep this rank busy."""
        return any(grant.request.error is None for grant in self._grants.values())

    def start(self, request: Request, peers: Sequence[Peer], now: float) -> None:
        request.number, request.peers = next(self._numbers), peers
        request.deadline = now + self._timeout
        self._requests[request.number] = request
        self._open(request)

    def release(self, ticket: str, peers: Sequence[Peer], number: int | None = None) -> None:
        number = next(self._numbers) if number is None else number
        for peer in peers:
            self._send(peer.number, Release(number, ticket))

    def handle(self, peer: Peer, message: Message, now: float) -> None:
        """Raises `AltKVError` if the peer breaks the protocol."""
        match message:
            case Welcome(side) if peer.side is None:
                peer.wire, peer.side = negotiate(side, self._side), side
                for waiting in self._requests_to(peer):
                    self._open(waiting)
            case Refused(reason):
                # Before the welcome it is a mismatch; afterwards, the sender is dropping this rank.
                self._give_up(peer, (TransferError if peer.side else AltKVError)(reason))
            case Ready(number, num_tokens):
                if (request := self._requests.get(number)) and peer in (request.unready or ()):
                    self._ready(request, peer, num_tokens, now)
            case Pushed(slot):
                grant = self._pending_grant(peer, slot)
                if grant.request.error:
                    self._free_slot(grant)
                else:
                    grant.written = True
                    grant.request.unpacking += 1
                    self.written.append(grant)
            case Failed(number, reason, slot):
                if slot is not None:
                    grant = self._pending_grant(peer, slot)
                    number = grant.request.number
                    self._free_slot(grant)
                if (request := self._requests.get(number)) and peer in request.peers:
                    self._fail(request, TransferError(f"sender {peer.address}: {reason}"))
            case _:
                raise AltKVError(f"the peer sent an unexpected {type(message).__name__}")
        self._grant(now)

    def unpacked(self, grant: Grant, now: float) -> None:
        request = grant.request
        request.unpacking -= 1
        request.nbytes += len(grant.slots) * grant.wire.token_bytes
        request.deadline = now + self._timeout
        self._free_slot(grant)
        self._finish_if_over(request)
        self._grant(now)

    def lose(self, peer: Peer, error: AltKVError, now: float) -> None:
        """The connection has closed."""
        for grant in self._pending(peer):
            grant.free_at = now + SETTLE_SECONDS
        self._give_up(peer, error)

    def tick(self, now: float) -> None:
        for request in [r for r in self._requests.values() if now >= r.deadline]:
            senders = ", ".join(peer.address for peer in request.peers)
            reason = f"nothing arrived from {senders} for {self._timeout:g} s: check the sender"
            self._fail(request, TransferError(reason))
        for grant in list(self._grants.values()):
            if grant.free_at is not None and now >= grant.free_at:
                self._free_slot(grant)
        self._grant(now)

    def _requests_to(self, peer: Peer) -> list[Request]:
        return [request for request in self._requests.values() if peer in request.peers]

    def _give_up(self, peer: Peer, error: AltKVError) -> None:
        peer.error = peer.error or type(error)(f"sender {peer.address}: {error}")
        for request in self._requests_to(peer):
            # A sender that owes this request nothing more may go.
            owes = any(grant.request is request for grant in self._pending(peer))
            waiting = request.unready is None or peer in request.unready
            if owes or waiting or any(source is peer for source, _ in request.unasked):
                self._fail(request, peer.error)

    def _open(self, request: Request) -> None:
        """Once every sender rank is known, ask those that hold something for this rank."""
        if error := next((peer.error for peer in request.peers if peer.error), None):
            self._fail(request, error)
            return
        sides = [peer.side for peer in request.peers if peer.side]
        if len(sides) < len(request.peers):
            return
        spec, ranks = sides[0].spec, sorted(side.rank for side in sides)
        if ranks != list(range(spec.tp)) or any(side.spec != spec for side in sides):
            reason = (
                f"the senders are ranks {ranks} with tp {[side.spec.tp for side in sides]}: "
                "give the address of every rank of one engine, once each"
            )
            self._fail(request, AltKVError(reason))
            return
        tokens = request.tokens
        request.unready = {peer for peer in request.peers if peer.wire and tokens}
        opening = Open(request.number, request.ticket, request.digest, tokens.start, tokens.stop)
        for peer in request.unready:
            self._send(peer.number, opening)
        self._finish_if_over(request)

    def _ready(self, request: Request, peer: Peer, num_tokens: int, now: float) -> None:
        """No chunk is asked for until every sender has agreed, so a refusal changes no byte."""
        assert request.unready is not None
        request.unready.remove(peer)
        request.deadline = now + self._timeout
        request.clears_tail = num_tokens == request.tokens.stop
        if not request.unready:
            rounds = itertools.zip_longest(*(_chunks(p, request.tokens) for p in request.peers))
            request.unasked.extend(chunk for chunks in rounds for chunk in chunks if chunk)
            self._turns.append(request)

    def _grant(self, now: float) -> None:
        """Hand free slots to the waiting requests in turn."""
        while self._free and self._turns:
            request = self._turns.popleft()
            if not request.unasked:
                continue
            peer, tokens = request.unasked.popleft()
            assert peer.wire is not None
            first, end = request.tokens.start, len(request.tokens)
            slots = request.slots[tokens.start - first : tokens.stop - first]
            tail = request.slots[end:] if request.clears_tail and not request.unasked else slots[:0]
            slot = self._free.pop()
            self._grants[slot] = Grant(slot, request, peer, peer.wire, slots, tail)
            request.granted += 1
            request.deadline = now + self._timeout
            self._send(peer.number, Pull(request.number, slot, tokens.start, tokens.stop))
            if request.unasked:
                self._turns.append(request)

    def _pending(self, peer: Peer) -> list[Grant]:
        """The slots that `peer` has not answered for."""
        return [
            grant for grant in self._grants.values() if grant.peer is peer and not grant.written
        ]

    def _pending_grant(self, peer: Peer, slot: int) -> Grant:
        for grant in self._pending(peer):
            if grant.slot == slot:
                return grant
        raise AltKVError(f"the peer answered for slot {slot}, which it does not hold")

    def _free_slot(self, grant: Grant) -> None:
        del self._grants[grant.slot]
        grant.request.granted -= 1
        self._free.append(grant.slot)

    def _fail(self, request: Request, error: AltKVError) -> None:
        """Slots already granted stay out of use until their sender answers or is gone."""
        request.error = request.error or error
        request.unasked.clear()
        self._finish_if_over(request)

    def _finish_if_over(self, request: Request) -> None:
        """A request ends only when no kernel can still touch its blocks."""
        complete = request.unready == set() and not request.unasked and not request.granted
        if request.unpacking or not (complete or request.error):
            return
        if self._requests.pop(request.number, None):
            self.release(request.ticket, request.peers, request.number)
            if request.error:
                request.future.set_exception(request.error)
            else:
                request.future.set_result(request.nbytes)


def _chunks(peer: Peer, tokens: range) -> Iterator[tuple[Peer, range]]:
    if peer.wire:
        step = peer.wire.chunk_tokens
        for start in range(0, len(tokens), step):
            yield peer, tokens[start : start + step]
