"""The receiver's half of the protocol: requests, and the slots granted to them. It does no I/O."""

import itertools
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from altkv.errors import AltKVError, TransferError
from altkv.slots import HostSlots
from altkv.transfer.claims import Claim, Claims
from altkv.transfer.handshake import Wire, negotiate
from altkv.transfer.limits import MAX_CHUNKS
from altkv.transfer.messages import (
    Busy,
    Close,
    Failed,
    Message,
    Open,
    Pull,
    Pushed,
    Ready,
    Refused,
    Side,
    Welcome,
    unexpected,
)
from altkv.transfer.peers import WELCOME, Links, Peer, Peers
from altkv.transfer.pool import Pool, Slot


@dataclass(eq=False)
class Request:
    claim: Claim
    digest: str
    tokens: range
    slots: HostSlots  # of `tokens`, and then of the rest of their last block
    future: Future[int]
    peers: Sequence[Peer] = ()
    number: int | None = None  # once every peer has welcomed this rank
    unready: set[Peer] = field(default_factory=set)
    unasked: dict[Peer, range] = field(default_factory=dict)
    clears_tail: bool = False
    granted: int = 0  # slots, until they are unpacked
    unpacking: int = 0
    nbytes: int = 0
    error: AltKVError | None = None


@dataclass(eq=False)
class Grant:
    """A staging slot that a sender may write, or has written."""

    slot: Slot
    request: Request
    peer: Peer
    wire: Wire
    slots: HostSlots
    tail: HostSlots  # to clear once the chunk is unpacked
    checksum: int = 0  # the sender's


class Receiving:
    """The caller unpacks each of `written`, and then calls `unpacked`."""

    def __init__(self, side: Side, links: Links, pool: Pool, timeout: float) -> None:
        self._side, self._send, self._pool, self._timeout = side, links.send, pool, timeout
        self.peers = Peers(links, pool, timeout, self._fail_requests_to)
        self.claims = Claims(self.peers, links.send, timeout)
        self.written: deque[Grant] = deque()
        self._numbers = itertools.count()
        self._requests: dict[Request, None] = {}  # that have neither failed nor ended
        self._opened: dict[int, Request] = {}
        self._grants: dict[int, Grant] = {}  # that peers in use have not answered
        self._turns: dict[Peer, deque[Request]] = {}  # the longest unserved first
        self._stirred = 0.0  # when staging last changed hands, or nobody wanted any

    def start(self, request: Request, now: float) -> None:
        request.peers = self.claims.begin(request.claim, now)
        self._requests[request] = None
        self._open(request, now)

    def abort(self, ticket: str) -> None:
        for request in [r for r in self._requests if r.claim.ticket == ticket]:
            self._fail(request, TransferError("the request was aborted", cause="aborted"))

    def handle(self, peer: Peer, message: Message, now: float) -> None:
        if peer.given_up:
            return
        peer.heard = now
        try:
            self._handle(peer, message, now)
        except AltKVError as error:
            self.peers.give_up(peer, error)
        self._grant(now)

    def unpacked(self, grant: Grant, checksum: int, now: float) -> None:
        request, tokens = grant.request, grant.slots.tokens
        request.unpacking -= 1
        request.nbytes += len(tokens) * grant.wire.token_bytes
        self._free(grant, now)
        if checksum != grant.checksum:
            reason = (
                f"sender {grant.peer.address}: tokens {tokens.start} to {tokens.stop} arrived with "
                "the wrong checksum: check the link and the memory of both sides"
            )
            self._fail(request, TransferError(reason, cause="checksum"))
        else:
            self._finish_if_over(request)
        self._grant(now)

    def tick(self, now: float) -> None:
        self.peers.tick(now)
        self.claims.tick(now)
        self._grant(now)
        if self._grants or not self._turns:
            self._stirred = now
        elif now - self._stirred >= self._timeout:
            reason = "all staging is held for senders that have stopped answering: end them"
            for request in [r for requests in self._turns.values() for r in requests]:
                self._fail(request, TransferError(reason, cause="timeout"))

    def _handle(self, peer: Peer, message: Message, now: float) -> None:
        match message:
            case Welcome(side, lease_seconds) if WELCOME in peer.owed:
                peer.wire = negotiate(side, self._side)
                peer.side, peer.lease_seconds = side, lease_seconds
                del peer.owed[WELCOME]
                for waiting in [r for r in self._requests if peer in r.peers]:
                    self._open(waiting, now)
            case Refused("refused") if WELCOME in peer.owed:
                self.peers.refuse(peer, message.error)
            case Refused():
                raise message.error
            case Busy(numbers):
                for number in peer.owed.keys() & numbers:
                    peer.owed[number] = now + self._timeout
            case Ready(number, num_tokens) if number not in peer.slots:
                peer.owed.pop(number, None)
                if (request := self._opened.get(number)) and peer in request.unready:
                    self._ready(request, peer, num_tokens)
            case Pushed(number, checksum) if number in peer.slots:
                grant = self._answered(peer, number)
                if grant.request.error:
                    self._free(grant, now)
                else:
                    grant.checksum = checksum
                    grant.request.unpacking += 1
                    self.written.append(grant)
            case Failed(number, cause, reason):
                request = self._opened.get(number)
                if number in peer.slots:
                    self._free(grant := self._answered(peer, number), now)
                    request = grant.request
                if request and peer in request.peers:
                    error = TransferError(reason, cause=cause)
                    self._fail(request, error.blaming(f"sender {peer.address}"))
            case _:
                raise unexpected(message)

    def _fail_requests_to(self, peer: Peer) -> None:
        """A sender that owes a request nothing more may go."""
        assert peer.error is not None
        owing = {self._grants.pop(number).request for number in peer.slots}
        for request in [r for r in self._requests if peer in r.peers]:
            if request.number is None or request in owing or peer in request.unasked:
                self._fail(request, type(peer.error)(*peer.error.args, cause=peer.error.cause))

    def _open(self, request: Request, now: float) -> None:
        """Once every sender rank is known, ask those that hold something for this rank."""
        if refusing := next((peer for peer in request.peers if peer.error), None):
            self._fail_requests_to(refusing)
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
        number = request.number = next(self._numbers)
        self._opened[number], tokens = request, request.tokens
        request.unasked = {peer: tokens for peer in request.peers if peer.wire and tokens}
        request.unready = set(request.unasked)
        opening = Open(number, request.claim.ticket, request.digest, tokens.start, tokens.stop)
        for peer in request.unasked:
            self._ask(peer, opening, now)
        self._finish_if_over(request)

    def _ask(self, peer: Peer, question: Open | Pull, now: float) -> None:
        peer.owed[question.number] = now + self._timeout
        self._send(peer.number, question)

    def _ready(self, request: Request, peer: Peer, num_tokens: int) -> None:
        """No chunk is asked for until every sender has agreed, so a refusal changes no byte."""
        request.unready.remove(peer)
        request.clears_tail = num_tokens == request.tokens.stop
        if not request.unready:
            for source in request.unasked:
                self._turns.setdefault(source, deque()).append(request)

    def _grant(self, now: float) -> None:
        """Hand out slots to the peers in turn, and for each peer to its requests in turn."""
        served = True
        while served:
            served = False
            for peer in list(self._turns):
                turns = self._turns[peer]
                while turns and turns[0].error:
                    turns.popleft()
                if turns and len(peer.slots) < MAX_CHUNKS and self._pull(peer, turns[0], now):
                    served = True
                    self._turns[peer] = self._turns.pop(peer)
                    if peer in (request := turns.popleft()).unasked:
                        turns.append(request)
                if not turns:
                    del self._turns[peer]

    def _pull(self, peer: Peer, request: Request, now: float) -> bool:
        wire, wanted = peer.wire, request.unasked[peer]
        assert wire is not None
        assert request.number is not None
        slot = self._pool.take(
            peer.number,
            len(wanted),
            token_bytes=wire.token_bytes,
            chunk_tokens=wire.chunk_tokens,
            ranks=wire.senders,
        )
        if slot is None:
            return False
        tokens, request.unasked[peer] = wanted[: len(slot.tokens)], wanted[len(slot.tokens) :]
        if not request.unasked[peer]:
            del request.unasked[peer]
        first, end = request.tokens.start, len(request.tokens)
        slots = request.slots[tokens.start - first : tokens.stop - first]
        tail = request.slots[end:] if request.clears_tail and not request.unasked else slots[:0]
        number = next(self._numbers)
        self._grants[number] = Grant(slot, request, peer, wire, slots, tail)
        peer.slots[number] = slot
        request.granted += 1
        pull = Pull(number, request.number, slot.tokens.start, tokens.start, tokens.stop)
        self._ask(peer, pull, now)
        return True

    def _answered(self, peer: Peer, number: int) -> Grant:
        del peer.slots[number], peer.owed[number]
        return self._grants.pop(number)

    def _free(self, grant: Grant, now: float) -> None:
        self._pool.give_back(grant.slot)
        grant.request.granted -= 1
        self._stirred = now

    def _fail(self, request: Request, error: AltKVError) -> None:
        """Slots already granted stay out of use until their sender answers or is settled."""
        request.error = request.error or error
        self._finish_if_over(request)

    def _finish_if_over(self, request: Request) -> None:
        if not request.error and (request.number is None or request.unasked or request.granted):
            return
        if request in self._requests:
            del self._requests[request]
            if request.number is not None:
                del self._opened[request.number]
                for peer in request.peers:
                    peer.owed.pop(request.number, None)
                    self._send(peer.number, Close(request.number))
            self.claims.end(request.claim, request.peers)
        # Its future ends only when no kernel can still touch its blocks.
        if not request.unpacking and not request.future.done():
            if request.error:
                request.future.set_exception(request.error)
            else:
                request.future.set_result(request.nbytes)
