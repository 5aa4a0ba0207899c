"""The receiver's half of the protocol: requests, and the slots granted to them. It does no I/O."""

import itertools
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from altkv.cache.indices import HostSlots
from altkv.cache.tables import Place, Tables
from altkv.core.spec import Shard
from altkv.core.tokens import live_tokens
from altkv.errors import AltKVError, TransferError
from altkv.transfer.protocol.allocator import Extent, StagingAllocator
from altkv.transfer.protocol.claims import Claim, Claims
from altkv.transfer.protocol.handshake import NegotiatedFormat, check_senders, negotiate
from altkv.transfer.protocol.limits import MAX_CHUNKS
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
    Refused,
    Welcome,
    unexpected,
)
from altkv.transfer.protocol.peers import WELCOME, Links, Peer, Peers


@dataclass(eq=False)
class Request:
    claim: Claim
    digest: str
    tokens: range
    tables: Tables
    future: Future[int]
    peers: Sequence[Peer] = ()
    number: int | None = None  # once every peer has welcomed this rank
    unready: set[Peer] = field(default_factory=set)
    unasked: dict[Peer, deque[tuple[NegotiatedFormat, range]]] = field(default_factory=dict)
    unfilled: Sequence[Place] = ()  # to be cleared
    granted: int = 0  # slots, until they are unpacked
    unpacking: int = 0  # kernels that write its blocks
    nbytes: int = 0
    error: AltKVError | None = None


@dataclass(eq=False)
class Grant:
    """A staging slot that a sender may write, or has written."""

    slot: Extent
    request: Request
    peer: Peer
    wire: NegotiatedFormat
    tokens: range  # as the wire counts them
    checksum: int = 0  # the sender's

    @property
    def slots(self) -> HostSlots:
        overlap = self.wire.overlap
        return self.request.tables[overlap.match.target].slots(overlap.stripes, self.tokens)


class Clearing(NamedTuple):
    """Parts of a request's blocks that no chunk fills, and that are to be zeroed."""

    request: Request
    places: Sequence[Place]


class ReceiveState:
    """The caller runs the kernels for each of `written`, and then calls `unpacked`."""

    def __init__(
        self, side: RankInfo, links: Links, pool: StagingAllocator, timeout: float
    ) -> None:
        self._side, self._send, self._pool, self._timeout = side, links.send, pool, timeout
        self.peers = Peers(links, pool, timeout, self._fail_requests_to)
        self.claims = Claims(self.peers, links.send, timeout)
        self.written: deque[Grant | Clearing] = deque()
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

    def end_all(self, error: AltKVError, now: float) -> None:
        for claim in list(self.claims.holds.elements()):
            self.claims.release(claim, now)
        for request in list(self._requests):
            self._fail(request, error)

    def handle(self, peer: Peer, message: Message, now: float) -> None:
        if peer.given_up:
            return
        peer.heard = now
        try:
            self._handle(peer, message, now)
        except AltKVError as error:
            self.peers.give_up(peer, error)
        self._grant(now)

    def unpacked(self, grant: Grant | Clearing, checksum: int, now: float) -> None:
        request = grant.request
        request.unpacking -= 1
        if isinstance(grant, Clearing):
            self._finish_if_over(request)
            return
        tokens = grant.tokens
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

    def expects_write(self, peer: Peer) -> bool:
        return any(map(self._is_due, peer.slots))

    def _is_due(self, number: int) -> bool:
        """Whether a slot may be written by now. A request that has failed no longer hears that."""
        request = self._grants[number].request
        return bool(request.error or not request.unready)

    def _handle(self, peer: Peer, message: Message, now: float) -> None:
        match message:
            case Welcome(side, lease_seconds) if WELCOME in peer.owed:
                peer.wires = negotiate(side, self._side)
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
            case Pushed(number, checksum) if number in peer.slots and self._is_due(number):
                grant = self._answered(peer, number)
                if grant.request.error:
                    self._free(grant, now)
                else:
                    grant.checksum = checksum
                    grant.request.unpacking += 1
                    self.written.append(grant)
                    self._clear(grant.request)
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
            owes = request in owing or peer in request.unasked or peer in request.unready
            if request.number is None or owes:
                self._fail(request, type(peer.error)(*peer.error.args, cause=peer.error.cause))

    def _open(self, request: Request, now: float) -> None:
        """Once every sender rank is known, ask those that hold something for this rank."""
        if refusing := next((peer for peer in request.peers if peer.error), None):
            self._fail_requests_to(refusing)
            return
        senders = [(peer.side, peer.wires) for peer in request.peers if peer.side]
        if len(senders) < len(request.peers):
            return
        if (engine := [peer.number for peer in request.peers]) != request.peers[0].engine:
            try:
                check_senders(senders, self._side)
            except AltKVError as error:
                self._fail(request, error)
                return
            request.peers[0].engine = engine
        number = request.number = next(self._numbers)
        self._opened[number], tokens = request, request.tokens
        sources = [peer for peer in request.peers if peer.wires and tokens]
        request.unready = set(sources)
        opening = Open(number, request.claim.ticket, request.digest, tokens.start, tokens.stop)
        for peer in sources:
            spans = ((wire, wire.overlap.span(tokens)) for wire in peer.wires)
            if wanted := deque((wire, span) for wire, span in spans if span):
                request.unasked[peer] = wanted
            self._ask(peer, opening, now)
        # A lone sender that is idle is asked for a chunk at once, which saves a round trip. One
        # whose offer is late thus sits on one slot at most.
        if len(sources) == 1 and request.unasked and not (sources[0].slots or self._turns):
            self._pull(sources[0], request, now)
        self._finish_if_over(request)

    def _ask(self, peer: Peer, question: Open | Pull, now: float) -> None:
        peer.owed[question.number] = now + self._timeout
        self._send(peer.number, question)

    def _ready(self, request: Request, peer: Peer, num_tokens: int) -> None:
        """No chunk is sent until every sender has agreed, so a refusal changes no byte."""
        request.unready.remove(peer)
        if request.unready:
            return
        for source in request.unasked:
            self._turns.setdefault(source, deque()).append(request)
        request.unfilled = _unfilled(
            request, self._side.rank, tails=num_tokens == request.tokens.stop
        )
        if not (request.unasked or request.granted):
            self._clear(request)
            self._finish_if_over(request)

    def _clear(self, request: Request) -> None:
        """Not before a chunk has come, so that a request which gets none changes no byte."""
        if request.unfilled:
            request.unpacking += 1
            self.written.append(Clearing(request, request.unfilled))
            request.unfilled = ()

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
        unasked = request.unasked[peer]
        wire, wanted = unasked[0]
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
        tokens, rest = wanted[: len(slot.tokens)], wanted[len(slot.tokens) :]
        unasked.popleft()
        if rest:
            unasked.appendleft((wire, rest))
        elif not unasked:
            del request.unasked[peer]
        number = next(self._numbers)
        self._grants[number] = Grant(slot, request, peer, wire, tokens)
        peer.slots[number] = slot
        request.granted += 1
        pull = Pull(
            number, request.number, slot.tokens.start, tokens.start, tokens.stop, wire.number
        )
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
        waiting = request.number is None or request.unready or request.unasked or request.granted
        if waiting and not request.error:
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


def _unfilled(request: Request, rank: int, *, tails: bool) -> list[Place]:
    """The ends of the last blocks, and a window's first tokens if the sender has dropped them."""
    overlaps = [wire.overlap for peer in request.peers for wire in peer.wires]
    places = []
    for number, table in request.tables.items():
        if tails and table.tail:  # a draft layer that no sender has is left alone
            shards = [overlap.shard for overlap in overlaps if overlap.match.target == number]
            layers = tuple(dict.fromkeys(name for shard in shards for name in shard.layers))
            if shard := Shard(layers, table.section.spec.heads(rank)):
                places.append(Place(number, table.tail, shard))
    for overlap in overlaps:
        if overlap.match.src.spec.window:
            table = request.tables[overlap.match.target]
            live = overlap.stripes.ordinals(live_tokens(table.section, request.tokens))
            dropped = range(live.start, overlap.span(request.tokens).start)
            places.append(
                Place(overlap.match.target, table.slots(overlap.stripes, dropped), overlap.shard)
            )
    return [place for place in places if place.slots]
