"""Which request gets a receiver's staging next, and which extents senders may be writing."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from altkv.cache.indices import HostSlots
from altkv.core.chunks import CHUNKS
from altkv.transfer.protocol.allocator import Extent, StagingAllocator
from altkv.transfer.protocol.handshake import NegotiatedFormat
from altkv.transfer.protocol.limits import MAX_CHUNKS
from altkv.transfer.protocol.messages import Message, Pull
from altkv.transfer.protocol.peers import RemoteSender
from altkv.transfer.protocol.requests import Request


@dataclass(eq=False)
class Grant:
    """An extent of staging that a sender may write, or has written."""

    extent: Extent
    request: Request
    peer: RemoteSender
    chunk_format: NegotiatedFormat
    tokens: range  # as the format counts them
    checksum: int = 0  # the sender's

    @property
    def slots(self) -> HostSlots:
        """Where in the cache its tokens go."""
        overlap = self.chunk_format.overlap
        return self.request.tables[overlap.match.target].slots(overlap.stripes, self.tokens)


class Grants:
    """Hands out staging to peers in turn, and for each peer to its requests in turn.

    Only the transfer thread uses it.

    Args:
        numbers: The next numbers for questions.
    """

    def __init__(
        self,
        allocator: StagingAllocator,
        send: Callable[[int, Message], None],
        numbers: Iterator[int],
    ) -> None:
        self._allocator = allocator
        self._send = send
        self._numbers = numbers
        self._unanswered: dict[int, Grant] = {}  # by the `Pull`'s number, for peers in use
        self._turns: dict[RemoteSender, deque[Request]] = {}  # the longest unserved first
        self._early_bytes = 0
        self._last_activity = 0.0  # when staging last changed hands, or nobody wanted any

    def pull_early(self, peer: RemoteSender, request: Request, now: float) -> None:
        """Ask an idle sender for a first chunk along with the `Open`, which saves a round trip.

        Its offer may be late. So all such chunks together take no more than one of full size.
        """
        chunk_format, wanted = request.unasked[peer][0]
        nbytes = min(len(wanted), chunk_format.chunk_tokens) * chunk_format.token_bytes
        fits = self._early_bytes + nbytes <= self._allocator.size // CHUNKS
        if fits and not peer.extents and not self._turns and self._pull(peer, request, now):
            request.early_bytes = nbytes
            self._early_bytes += nbytes

    def end_early(self, request: Request) -> None:
        """Note that the request no longer waits for an offer."""
        self._early_bytes -= request.early_bytes
        request.early_bytes = 0

    def enqueue(self, request: Request) -> None:
        """Let a request take turns, now that all its sources are ready."""
        self.end_early(request)
        for peer in request.unasked:
            self._turns.setdefault(peer, deque()).append(request)

    def pull_all(self, now: float) -> None:
        """Ask for as many chunks as there is staging for."""
        served = True
        while served:
            served = False
            for peer in list(self._turns):
                served |= self._take_turn(peer, now)

    def is_due(self, number: int) -> bool:
        """Return whether a `Pull` may be answered by now. A failed request hears no `Ready`."""
        request = self._unanswered[number].request
        return bool(request.error or not request.unready)

    def answered(self, peer: RemoteSender, number: int) -> Grant:
        """Return the grant of a `Pull` that the peer has answered, and so will not write again."""
        del peer.extents[number]
        peer.unanswered.stop(number)
        return self._unanswered.pop(number)

    def abandon(self, peer: RemoteSender) -> set[Request]:
        """Return the requests that a failed peer had chunks to write for. It keeps the extents."""
        return {self._unanswered.pop(number).request for number in peer.extents}

    def free(self, grant: Grant, now: float) -> None:
        """Take back the extent of a grant that was answered."""
        self._allocator.give_back(grant.extent)
        grant.request.granted -= 1
        self._last_activity = now

    def starved(self, now: float, timeout: float) -> list[Request]:
        """Return the requests that wait, if for `timeout` only failed peers have held staging."""
        if self._unanswered or not self._turns:
            self._last_activity = now
        if now - self._last_activity < timeout:
            return []
        return [request for requests in self._turns.values() for request in requests]

    def _take_turn(self, peer: RemoteSender, now: float) -> bool:
        requests = self._turns[peer]
        while requests and requests[0].error:
            requests.popleft()
        may_ask = bool(requests) and len(peer.extents) < MAX_CHUNKS
        served = may_ask and self._pull(peer, requests[0], now)
        if served:
            self._turns[peer] = self._turns.pop(peer)  # to the back
            request = requests.popleft()
            if peer in request.unasked:
                requests.append(request)
        if not requests:
            del self._turns[peer]
        return served

    def _pull(self, peer: RemoteSender, request: Request, now: float) -> bool:
        unasked = request.unasked[peer]
        chunk_format, wanted = unasked[0]
        extent = self._allocator.take(
            peer.number,
            len(wanted),
            token_bytes=chunk_format.token_bytes,
            chunk_tokens=chunk_format.chunk_tokens,
            ranks=chunk_format.senders,
        )
        if extent is None:
            return False
        tokens = wanted[: len(extent.tokens)]
        if len(tokens) < len(wanted):
            unasked[0] = (chunk_format, wanted[len(tokens) :])
        else:
            unasked.popleft()
        if not unasked:
            del request.unasked[peer]

        assert request.number is not None
        number = next(self._numbers)
        self._unanswered[number] = Grant(extent, request, peer, chunk_format, tokens)
        request.granted += 1
        peer.extents[number] = extent
        peer.unanswered.start(number, now)
        position = extent.tokens.start
        pull = Pull(
            number, request.number, position, tokens.start, tokens.stop, chunk_format.number
        )
        self._send(peer.number, pull)
        return True
