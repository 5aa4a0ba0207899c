"""Which request gets a receiver's staging next, and which extents senders may be writing."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from altkv.core.chunks import CHUNKS
from altkv.transfer.protocol.allocator import Extent, StagingAllocator
from altkv.transfer.protocol.bands import is_final
from altkv.transfer.protocol.bundles import Bundle, ChunkKind, Move, bundled
from altkv.transfer.protocol.limits import MAX_CHUNKS
from altkv.transfer.protocol.messages import BUNDLES, STREAM, Message, Pull, Watermarks
from altkv.transfer.protocol.peers import RemoteSender
from altkv.transfer.protocol.requests import Request


@dataclass(eq=False)
class Grant:
    """An extent of staging that a sender may write, or has written."""

    extent: Extent
    request: Request
    peer: RemoteSender
    chunk_format: ChunkKind
    tokens: range  # as the format counts them
    checksum: int = 0  # the sender's
    declinable: bool = False  # whether it was pulled early, and its request does not count on it

    @property
    def moves(self) -> list[Move]:
        """Where in the cache its tokens go, followed by any slots that are to be zeroed."""
        if isinstance(self.chunk_format, Bundle):
            return self.chunk_format.moves(self.extent, self.request.tables, packing=False)
        overlap = self.chunk_format.overlap
        table = self.request.tables[overlap.match.target]
        tokens = self.tokens
        if overlap.match.target in self.request.padded and tokens.stop == table.tail.tokens.start:
            tokens = range(tokens.start, table.tail.tokens.stop)
        slots = table.slots(overlap.stripes, tokens)
        return [Move(self.chunk_format, self.extent, slots, tokens.start)]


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
        self._answered = 0  # grants that were answered and are not yet freed
        # Staging for what may not be final yet. In all it is at most one chunk of full size.
        self._early_bytes = 0
        self._bytes_ahead: Counter[RemoteSender] = Counter()  # the part of that for streams' ends
        self._last_activity = 0.0  # when staging last changed hands, or nobody wanted any

    def pull_early(self, peer: RemoteSender, request: Request, now: float) -> None:
        """Ask an idle sender for a first chunk along with the `Open`, which saves a round trip.

        If the offer is late, an older sender keeps the extent waiting.
        """
        chunk_format = request.sources[peer][0]
        wanted = chunk_format.overlap.span(request.tokens)
        nbytes = min(len(wanted), chunk_format.chunk_tokens) * chunk_format.token_bytes
        fits = 0 < nbytes <= self._allocator.size // CHUNKS - self._early_bytes
        if fits and not peer.extents and not self._turns:
            request.early_grant = self._pull(peer, request, chunk_format, wanted, now, early=True)
        if request.early_grant:
            self._early_bytes += request.early_grant.extent.nbytes

    def take_early(self, request: Request) -> Grant | None:
        """Return the request's early grant, if it has one, and stop counting it as early."""
        grant, request.early_grant = request.early_grant, None
        if grant:
            self._early_bytes -= grant.extent.nbytes
        return grant

    def enqueue(self, peer: RemoteSender, request: Request) -> None:
        """Let a request take turns to pull what is final at a peer.

        A small rest that is about to be final is pulled too, so that it needs no round trip then.
        """
        watermarks = request.watermarks[peer]
        if watermarks is None:
            self._stop_counting_ahead(peer, request)
        if peer not in request.unpublished:
            return
        self._enqueue_below(watermarks, peer, request)
        if peer in request.ending and peer in request.unpublished:
            nbytes = sum(remainder.nbytes for remainder in request.unpublished[peer])
            limit = self._allocator.size // CHUNKS
            # Within its share, a peer always has room left for its other requests.
            share = limit // request.sources[peer][0].senders
            if nbytes <= min(limit - self._early_bytes, share - self._bytes_ahead[peer]):
                request.bytes_ahead[peer] = nbytes
                self._bytes_ahead[peer] += nbytes
                self._early_bytes += nbytes
                self._enqueue_below(None, peer, request)

    def forget(self, request: Request) -> None:
        """Stop counting what a request that is over has pulled early or ahead."""
        self.take_early(request)
        for peer in list(request.bytes_ahead):
            self._stop_counting_ahead(peer, request)

    def pull_all(self, now: float) -> None:
        """Ask for as many chunks as there is staging for."""
        served = True
        while served:
            served = False
            for peer in list(self._turns):
                served |= self._take_turn(peer, now)

    def is_due(self, number: int) -> bool:
        """Return whether a `Pull` may be written by now. A failed request hears no `Ready`."""
        grant = self._unanswered[number]
        request = grant.request
        if request.error:
            return True
        if request.unready or grant.declinable:
            return False
        watermarks = request.watermarks[grant.peer] if grant.peer in request.bytes_ahead else None
        return is_final(grant.chunk_format, grant.tokens, watermarks)

    def is_declinable(self, number: int) -> bool:
        """Return whether a `Pull` may be answered with `Declined`."""
        return self._unanswered[number].declinable

    def answered(self, peer: RemoteSender, number: int) -> Grant:
        """Return the grant of a `Pull` that the peer has answered, and so will not write again."""
        del peer.extents[number]
        peer.unanswered.stop(number)
        self._answered += 1
        return self._unanswered.pop(number)

    def abandon(self, peer: RemoteSender) -> set[Request]:
        """Return the requests that a failed peer had chunks to write for. It keeps the extents."""
        return {self._unanswered.pop(number).request for number in peer.extents}

    def free(self, grant: Grant, now: float) -> None:
        """Take back the extent of a grant that was answered."""
        self._allocator.give_back(grant.extent)
        grant.request.granted -= 1
        self._answered -= 1
        self._last_activity = now

    def starved(self, now: float, timeout: float) -> list[Request]:
        """Return the requests that wait, if for `timeout` only failed peers have held staging."""
        if self._unanswered or self._answered or not self._turns:
            self._last_activity = now
        if now - self._last_activity < timeout:
            return []
        return [request for requests in self._turns.values() for request in requests]

    def _enqueue_below(self, watermarks: Watermarks, peer: RemoteSender, request: Request) -> None:
        remainders = request.unpublished[peer]
        pieces = []
        for remainder in remainders:
            marks = None if watermarks is None else watermarks[remainder.chunk_format.number]
            pieces += remainder.take(marks)
        if not any(remainders):
            del request.unpublished[peer]
        if not pieces:
            return
        if peer not in request.unasked:
            request.unasked[peer] = deque()
            self._turns.setdefault(peer, deque()).append(request)
        assert peer.info is not None
        may_bundle = len(pieces) > 1 and BUNDLES in peer.info.features
        request.unasked[peer].extend(bundled(pieces) if may_bundle else pieces)

    def _stop_counting_ahead(self, peer: RemoteSender, request: Request) -> None:
        if nbytes := request.bytes_ahead.pop(peer, 0):
            self._early_bytes -= nbytes
            self._bytes_ahead -= {peer: nbytes}

    def _take_turn(self, peer: RemoteSender, now: float) -> bool:
        requests = self._turns[peer]
        while requests and requests[0].error:
            requests.popleft()
        may_ask = bool(requests) and len(peer.extents) < MAX_CHUNKS
        served = may_ask and self._pull_next(peer, requests[0], now)
        if served:
            self._turns[peer] = self._turns.pop(peer)  # to the back
            request = requests.popleft()
            if peer in request.unasked:
                requests.append(request)
        if not requests:
            del self._turns[peer]
        return served

    def _pull_next(self, peer: RemoteSender, request: Request, now: float) -> bool:
        unasked = request.unasked[peer]
        chunk_format, wanted = unasked[0]
        grant = self._pull(peer, request, chunk_format, wanted, now)
        if grant is None:
            return False
        if len(grant.tokens) < len(wanted):
            unasked[0] = (chunk_format, wanted[len(grant.tokens) :])
        else:
            unasked.popleft()
        if not unasked:
            del request.unasked[peer]
        return True

    def _pull(
        self,
        peer: RemoteSender,
        request: Request,
        chunk_format: ChunkKind,
        wanted: range,
        now: float,
        *,
        early: bool = False,
    ) -> Grant | None:
        """Ask for as many of the first of `wanted` as there is staging for."""
        extent = self._allocator.take(
            peer.number,
            len(wanted),
            token_bytes=chunk_format.token_bytes,
            chunk_tokens=chunk_format.chunk_tokens,
            ranks=chunk_format.senders,
            alignment=chunk_format.alignment,
        )
        if extent is None:
            return None
        assert request.number is not None
        assert peer.info is not None
        tokens = wanted[: len(extent.tokens)]
        declinable = early and STREAM in peer.info.features
        grant = Grant(extent, request, peer, chunk_format, tokens, declinable=declinable)
        number = next(self._numbers)
        self._unanswered[number] = grant
        request.granted += 1
        peer.extents[number] = extent
        peer.unanswered.start(number, now)
        if isinstance(chunk_format, Bundle):
            members = chunk_format.on_the_wire
            self._send(
                peer.number, Pull(number, request.number, extent.start, 0, 1, bundle=members)
            )
            return grant
        band = chunk_format.band_of
        pull = Pull(
            number=number,
            request=request.number,
            position=extent.tokens.start,
            start=tokens.start,
            stop=tokens.stop,
            format_number=chunk_format.number,
            layers=(band.start, band.stop) if band else None,
            early=declinable,
        )
        self._send(peer.number, pull)
        return grant
