"""The receiver's half of the protocol: each request, from `Open` to the end of its future."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from altkv.cache.tables import Place
from altkv.core.checksum import seed_of
from altkv.errors import AltKVError, TransferError
from altkv.transfer.protocol.allocator import StagingAllocator
from altkv.transfer.protocol.bands import Remainder
from altkv.transfer.protocol.bundles import Bundle
from altkv.transfer.protocol.claims import Claims
from altkv.transfer.protocol.grants import Grant, Grants
from altkv.transfer.protocol.handshake import NegotiatedFormat, check_senders, negotiate
from altkv.transfer.protocol.links import Address, Links, fresh
from altkv.transfer.protocol.messages import (
    IDENTITY,
    ROTATION,
    Busy,
    Close,
    Declined,
    Failed,
    Message,
    Open,
    Published,
    Pushed,
    Ready,
    Refused,
    StagingInfo,
    Welcome,
    broken,
    unexpected,
)
from altkv.transfer.protocol.peers import HELLO, Peers, RemoteSender
from altkv.transfer.protocol.ranks import RankInfo
from altkv.transfer.protocol.requests import Request, WriteGuard, padded_sections, unfilled_places


class Clearing(NamedTuple):
    """Parts of a request's blocks that no chunk fills, and that are to be zeroed."""

    request: Request
    places: Sequence[Place]


class ReceiveState:
    """All that a receiver knows of its requests and its senders. Only the transfer thread uses it.

    The caller runs the kernels for each item of `to_unpack`, and then calls `unpacked`.

    Args:
        invite: Returns how the peer of that number and address is to write to this rank.
        forget: Called with the number of a peer that will write no more.
        timeout: A sender that has a question to answer, and is silent for this long, is given up.
    """

    def __init__(
        self,
        info: RankInfo,
        links: Links,
        invite: Callable[[int, Address], StagingInfo],
        forget: Callable[[int], None],
        allocator: StagingAllocator,
        timeout: float,
    ) -> None:
        self.info = info
        self.peers = Peers(links, allocator, timeout, self._greet, forget, self._fail_requests_to)
        self.claims = Claims(self.peers, links.send, timeout)
        self.guard = WriteGuard()
        self.to_unpack: deque[Grant | Clearing] = deque()
        self._send = links.send
        self._invite = invite
        self._timeout = timeout
        self._numbers = itertools.count()
        self._grants = Grants(allocator, links.send, self._numbers)
        self._requests: dict[str, dict[Request, None]] = {}  # by ticket: neither failed nor ended
        self._opened: dict[int, Request] = {}  # those of them that have a number

    def start(self, request: Request, now: float) -> None:
        """Begin a request, whose slots the caller has reserved in `guard`."""
        request.peers = self.claims.begin(request.claim, now)
        self._requests.setdefault(request.claim.ticket, {})[request] = None
        for peer in request.peers:
            peer.requests[request] = None
        self._open_if_welcomed(request, now)

    def abort(self, ticket: str) -> None:
        """Fail the ticket's requests."""
        for request in list(self._requests.get(ticket, ())):
            self._fail(request, TransferError("the request was aborted", cause="aborted"))

    def end_all(self, error: AltKVError, now: float) -> None:
        """Fail every request, and release every ticket."""
        for claim in list(self.claims.holds.elements()):
            self.claims.release(claim, now)
        self._fail_all(error)

    def change_scales(self, scales: tuple[bytes, ...]) -> None:
        """Connect to every sender again, since a sender may quantise with this rank's scales."""
        self.info = self.info.with_scales(scales)
        reason = "the cache's fp8 scales changed while this request was being received"
        error = TransferError(reason, cause="aborted")
        self._fail_all(error)
        for peer in list(self.peers.in_use.values()):
            self.peers.give_up(peer, error)

    def handle(self, peer: RemoteSender, message: Message, now: float) -> None:
        """Act on a message. A peer that breaks the protocol is given up."""
        if peer.given_up:
            return
        peer.heard_at = now
        try:
            self._dispatch(peer, message, now)
        except AltKVError as error:
            self.peers.give_up(peer, error)
        self._grants.pull_all(now)

    def unpacked(self, item: Grant | Clearing, checksum: int, now: float) -> None:
        """Note that the kernels for an item of `to_unpack` are done, and what they summed."""
        request = item.request
        request.unpacking -= 1
        if isinstance(item, Grant):
            request.nbytes += item.extent.nbytes
            self._grants.free(item, now)
            if checksum != item.checksum:
                what = f"tokens {item.tokens.start} to {item.tokens.stop}"
                if isinstance(item.chunk_format, Bundle):
                    what = "recurrent state"
                reason = (
                    f"sender {item.peer.address}: {what} "
                    "arrived with the wrong checksum: check the link and the memory of both sides"
                )
                request.error = request.error or TransferError(reason, cause="checksum")
        self._finish_if_over(request)
        self._grants.pull_all(now)

    def not_unpacked(self, item: Grant | Clearing, error: AltKVError, now: float) -> None:
        """Note that the kernels for an item of `to_unpack` will never run, and fail its request."""
        item.request.error = item.request.error or fresh(error)
        self.unpacked(item, 0, now)

    def tick(self, now: float) -> None:
        """Enforce deadlines, and renew leases."""
        self.peers.tick(now)
        for peer in list(self.peers.in_use.values()):
            if peer.requests and (error := self.peers.refusal(peer, now)):
                for request in [each for each in peer.requests if each.number is None]:
                    self._fail(request, error)
        self.claims.tick(now)
        self._grants.pull_all(now)
        for request in self._grants.starved(now, self._timeout):
            reason = "all staging is held for senders that have stopped answering: end them"
            self._fail(request, TransferError(reason, cause="timeout"))

    @property
    def has_requests(self) -> bool:
        """Whether some request has neither failed nor ended."""
        return bool(self._requests)

    def expects_write(self, peer: RemoteSender) -> bool:
        """Return whether a peer that is in use may be writing to this rank now."""
        return any(map(self._grants.is_due, peer.extents))

    def _greet(self, peer: RemoteSender) -> None:
        staging = self._invite(peer.number, peer.address)
        peer.offered_host = staging.host is not None
        self._send(peer.number, self.info.hello(staging))

    def _dispatch(self, peer: RemoteSender, message: Message, now: float) -> None:
        match message:
            case Pushed(number) if number in peer.extents and self._grants.is_due(number):
                self._pushed(peer, message, now)
            case Ready(number) if number not in peer.extents:
                self._ready(peer, message, now)
            case Published(number) if number not in peer.extents:
                self._published(peer, message, now)
            case Declined(number) if number in peer.extents and self._grants.is_declinable(number):
                grant = self._grants.answered(peer, number)
                self._grants.take_early(grant.request)
                self._grants.free(grant, now)
                self._finish_if_over(grant.request)
            case Failed():
                self._failed(peer, message, now)
            case Busy(numbers):
                for number in numbers:
                    if number in peer.unanswered:
                        peer.unanswered.start(number, now)
            case Welcome() if HELLO in peer.unanswered:
                self._welcomed(peer, message, now)
            case Refused("refused") if HELLO in peer.unanswered:
                self.peers.refuse(peer, message.error)
            case Refused():
                self.peers.turned_away(peer, message.error, now)
            case _:
                raise unexpected(message)

    def _welcomed(self, peer: RemoteSender, welcome: Welcome, now: float) -> None:
        info = self.info.peer_from(welcome)
        peer.formats = negotiate(info, self.info)
        if welcome.to_host and not peer.offered_host:
            raise broken("would write to host staging that it was not offered")
        peer.info = info
        peer.to_host = welcome.to_host
        peer.lease_seconds = welcome.lease_seconds
        self.peers.welcomed(peer)
        for request in list(peer.requests):
            self._open_if_welcomed(request, now)

    def _open_if_welcomed(self, request: Request, now: float) -> None:
        senders = []
        for peer in request.peers:
            if error := peer.error or self.peers.refusal(peer, now):
                self._fail(request, error)
                return
            if peer.info:
                senders.append((peer.info, peer.formats))
        if len(senders) < len(request.peers):
            return
        engine = [peer.number for peer in request.peers]
        if engine != request.peers[0].engine:
            try:
                check_senders(senders, self.info)
            except AltKVError as error:
                self._fail(request, error)
                return
            request.peers[0].engine = engine
        # The ticket picks the replicas, so that all ranks of this engine pick alike.
        rotating = len(senders) > 1 and all(ROTATION in info.features for info, _ in senders)
        self._open(request, seed_of(request.claim.ticket) if rotating else 0, now)

    def _open(self, request: Request, rotation: int, now: float) -> None:
        """Ask the sender ranks that have something for this one."""
        number = request.number = next(self._numbers)
        self._opened[number] = request
        tokens, digest = request.tokens, request.digest
        for peer in request.peers:
            formats = [each for each in peer.formats if each.turn.is_due(rotation)]
            if not formats or not tokens:
                continue
            request.sources[peer] = formats
            request.unready.add(peer)
            assert peer.info is not None
            facts = dict(digest.facts) if IDENTITY in peer.info.features else {}
            ticket = request.claim.ticket
            self._send(
                peer.number, Open(number, ticket, digest.name, tokens.start, tokens.stop, facts)
            )
            peer.unanswered.start(number, now)
        if len(request.sources) == 1:
            (source,) = request.sources
            self._grants.pull_early(source, request, now)
        self._finish_if_over(request)

    def _ready(self, peer: RemoteSender, ready: Ready, now: float) -> None:
        """No chunk is sent until every sender has agreed, so a refusal changes no byte."""
        request = self._opened.get(ready.number)
        if request is None or peer not in request.unready:
            return
        formats = self._formats_for(peer, ready.scales) if ready.scales else peer.formats
        self._note_watermarks(peer, request, ready, now)
        request.sources[peer] = [formats[each.number] for each in request.sources[peer]]
        spans = [each.overlap.span(request.tokens) for each in request.sources[peer]]
        early = self._grants.take_early(request)
        if early and ready.watermarks is None:  # then it is being served, and not declined
            early.declinable = False
            early.chunk_format = request.sources[peer][0]
            spans[0] = spans[0][len(early.tokens) :]
        request.unpublished[peer] = list(map(Remainder, request.sources[peer], spans))
        request.unready.remove(peer)
        if request.unready:
            return

        reaches_end = ready.num_tokens == request.tokens.stop
        if reaches_end:
            tails = [(number, table.tail) for number, table in request.tables.items()]
            try:
                self.guard.reserve(request, tails)
            except AltKVError as error:
                self._fail(request, error)
                return
            request.padded = padded_sections(request)
        request.unfilled = unfilled_places(request, self.info.rank, with_tails=reaches_end)
        for source in request.sources:
            self._grants.enqueue(source, request)
        self._finish_if_over(request)

    def _published(self, peer: RemoteSender, published: Published, now: float) -> None:
        request = self._opened.get(published.number)
        if request is None or request.watermarks.get(peer) is None:
            return
        self._note_watermarks(peer, request, published, now)
        if not request.unready:
            self._grants.enqueue(peer, request)

    def _note_watermarks(
        self, peer: RemoteSender, request: Request, news: Ready | Published, now: float
    ) -> None:
        """Until all of it is final, the sender must keep saying that the request lives."""
        if news.watermarks is None:
            peer.unanswered.stop(news.number)
        else:
            layers = [len(each.overlap.shard.layers) for each in peer.formats]
            if list(map(len, news.watermarks)) != layers:
                raise broken("sent watermarks that do not fit its chunk formats")
            peer.unanswered.start(news.number, now)
        request.watermarks[peer] = news.watermarks
        if news.ending:
            request.ending.add(peer)

    def _formats_for(
        self, peer: RemoteSender, scales: tuple[bytes, ...]
    ) -> Sequence[NegotiatedFormat]:
        """Other scales change only the formats' conversions, and not their sizes or numbers."""
        assert peer.info is not None
        if peer.rescaled[0] != scales:
            peer.rescaled = (scales, negotiate(peer.info.with_scales(scales), self.info))
        return peer.rescaled[1]

    def _pushed(self, peer: RemoteSender, pushed: Pushed, now: float) -> None:
        if peer.suspect_since is not None:
            self.peers.clear_of_suspicion(peer)
        grant = self._grants.answered(peer, pushed.number)
        request = grant.request
        if request.error:
            self._grants.free(grant, now)
            return
        grant.checksum = pushed.checksum
        request.unpacking += 1
        self.to_unpack.append(grant)
        self._clear(request)

    def _failed(self, peer: RemoteSender, failed: Failed, now: float) -> None:
        request = self._opened.get(failed.number)
        if failed.number in peer.extents:
            grant = self._grants.answered(peer, failed.number)
            self._grants.free(grant, now)
            request = grant.request
        if request and peer in request.peers:
            error = TransferError(failed.reason, cause=failed.cause)
            self._fail(request, error.blaming(f"sender {peer.address}"))

    def _clear(self, request: Request) -> None:
        """Not before a chunk has come, so that a request which fails sooner changes no byte."""
        if request.unfilled:
            request.unpacking += 1
            self.to_unpack.append(Clearing(request, request.unfilled))
            request.unfilled = ()

    def _fail_requests_to(self, peer: RemoteSender) -> None:
        """A request that needs nothing more from the peer goes on."""
        assert peer.error is not None
        unwritten = self._grants.abandon(peer)
        for request in list(peer.requests):
            if request.number is None or request in unwritten or request.needs_more_from(peer):
                self._fail(request, peer.error)

    def _fail_all(self, error: AltKVError) -> None:
        for requests in list(self._requests.values()):
            for request in list(requests):
                self._fail(request, error)

    def _fail(self, request: Request, error: AltKVError) -> None:
        """Its extents stay out of use until their sender answers, or its quarantine ends."""
        request.error = request.error or fresh(error)
        self._finish_if_over(request)

    def _finish_if_over(self, request: Request) -> None:
        if not request.error:
            if request.is_waiting():
                return
            self._clear(request)  # if it needed no chunk
        # Its future ends only when no kernel can still touch its blocks. It goes before the
        # messages, which are then made while its waiter wakes.
        if not request.unpacking and not request.future.done():
            self.guard.release(request)
            if request.error:
                request.future.set_exception(fresh(request.error))
            else:
                request.future.set_result(request.nbytes)
        if request in self._requests.get(request.claim.ticket, ()):
            self._close(request)

    def _close(self, request: Request) -> None:
        ticket = request.claim.ticket
        del self._requests[ticket][request]
        if not self._requests[ticket]:
            del self._requests[ticket]
        self._grants.forget(request)
        for peer in request.peers:
            peer.requests.pop(request, None)
        if request.number is not None:
            del self._opened[request.number]
            for peer in request.sources:
                peer.unanswered.stop(request.number)
                self._send(peer.number, Close(request.number))
        self.claims.end(request.claim, request.peers)
