"""One rank of an engine: its sender and receiver, and how each request's transfer ended."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

from altkv.cache.mixed import MixedCache
from altkv.cache.tables import Blocks
from altkv.core.identity import Identity
from altkv.errors import AltKVError, Cause
from altkv.transfer.control.addresses import is_loopback
from altkv.transfer.data.memory import StagingMemory
from altkv.transfer.endpoint import Stats
from altkv.transfer.engine.settings import Roles, Settings
from altkv.transfer.engine.tickets import SignedTicket
from altkv.transfer.protocol.health import PeerStatus
from altkv.transfer.receiver import Receiver
from altkv.transfer.sender import Sender
from altkv.transfer.stream import Stream

Direction = Literal["send", "receive"]
Digest = str | Identity


class Outcome(NamedTuple):
    """How a request's send or receive ended, on one rank or on several."""

    nbytes: int = 0
    seconds: float = 0.0
    failure: Cause | None = None

    def join(self, other: "Outcome") -> "Outcome":
        """Return the outcome over both ranks: all their bytes, and the slower one's time."""
        seconds = max(self.seconds, other.seconds)
        return Outcome(self.nbytes + other.nbytes, seconds, self.failure or other.failure)


class EndedTransfer(NamedTuple):
    """A send or a receive that no longer touches its request's blocks."""

    direction: Direction
    request_id: str
    outcome: Outcome
    error: str  # empty if it succeeded
    stream_ticket: str = ""  # if it was started by `begin`


@dataclass(eq=False)
class _TrackedTransfer:
    direction: Direction
    request_id: str
    ticket: str
    started: float = field(default_factory=time.monotonic)
    abort_reason: str = ""  # if this rank aborted it of its own accord
    is_stream: bool = False


class RankEndpoints:
    """Runs a rank's transfers for an engine that works in steps and must keep serving.

    Call it from the thread that runs the model. No method raises for a bad request: each `send`,
    `begin` and `receive` comes back from `take_ended` exactly once, whether it succeeded, failed or
    was refused. The endpoints' own threads only add to the queue behind `take_ended`.

    Args:
        cache: This rank's cache.
        model: What the cache is computed from.
        staging: A size, or memory that was set aside, for each role. The sender's comes first.
        host: This rank's own address. On loopback, the receiver reaches no other host.
        port: Where the sender listens. 0 takes a free port.
        backend: The kernels, or None for the device's default.
        on_end: Called on any thread when `take_ended` has something new.

    Raises:
        AltKVError: If an endpoint cannot start.
    """

    def __init__(
        self,
        cache: MixedCache,
        settings: Settings,
        roles: Roles,
        *,
        model: str | Identity,
        staging: Sequence[int | StagingMemory],
        host: str,
        port: int,
        backend: str | None,
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        options: dict[str, Any] = {
            "model": model,
            "backend": backend,
            "timeout_seconds": settings.timeout_seconds,
            "checksum": settings.checksum,
            "secret": settings.secret_source,
            "allowed_peers": settings.allowed_peers,
            "nixl": settings.nixl_options(),
        }
        self._sender: Sender | None = None
        self._receiver: Receiver | None = None
        with contextlib.ExitStack() as endpoints:
            if roles.sends:
                sender = Sender(
                    cache,
                    host=host,
                    port=port,
                    staging_bytes=staging[0],
                    lease_seconds=settings.lease_seconds,
                    **options,
                )
                self._sender = endpoints.enter_context(sender)
            if roles.receives:
                receiver = Receiver(
                    cache, allow_remote=not is_loopback(host), staging_bytes=staging[-1], **options
                )
                self._receiver = endpoints.enter_context(receiver)
            self._endpoints = endpoints.pop_all()

        self._previews: dict[str, Future[None]] = {}  # by ticket
        self._streams: dict[str, tuple[Stream, _TrackedTransfer]] = {}  # by ticket, until reported
        self._unreported: dict[Direction, set[_TrackedTransfer]] = {"send": set(), "receive": set()}
        self._ended: deque[tuple[_TrackedTransfer, Outcome, str]] = deque()
        self._has_ended = threading.Event()
        self._on_end = on_end

    @property
    def address(self) -> str | None:
        """Where receivers find this rank. It is None if the rank does not send."""
        return self._sender.address if self._sender else None

    @property
    def is_receiving(self) -> bool:
        """Whether some receive has yet to come back from `take_ended`."""
        return bool(self._unreported["receive"])

    @property
    def has_ended(self) -> bool:
        """Whether `take_ended` has something to return."""
        return bool(self._ended)

    def preview(
        self, ticket: str, tables: list[list[int]], num_tokens: int, digest: Digest
    ) -> None:
        """Make an offer before its request has ended. A `send` or a `withdraw` must follow."""
        with contextlib.suppress(AltKVError):  # its `send` tries again, and reports that
            self._previews[ticket] = self._offer(ticket, tables, num_tokens, digest)

    def withdraw(self, ticket: str) -> None:
        """Take back a preview."""
        if self._previews.pop(ticket, None):
            self._abort("send", ticket)

    def send(
        self, request_id: str, ticket: str, tables: list[list[int]], num_tokens: int, digest: Digest
    ) -> None:
        """Track a request's offer, and make it unless it was previewed."""

        def start() -> Future[None]:
            previewed = self._previews.pop(ticket, None)
            return previewed or self._offer(ticket, tables, num_tokens, digest)

        self._track(_TrackedTransfer("send", request_id, ticket), start)

    def begin(self, request_id: str, ticket: str, num_tokens: int, digest: Digest) -> None:
        """Start and track a stream. All of it must be published, or it must be cancelled."""
        transfer = _TrackedTransfer("send", request_id, ticket, is_stream=True)

        def start() -> Future[None]:
            assert self._sender is not None
            stream = self._sender.begin(ticket, num_tokens, digest)
            self._streams[ticket] = stream, transfer
            return stream.lease

        self._track(transfer, start)

    def publish(self, ticket: str, tables: Blocks, stop: int, layers: Sequence[str] | None) -> None:
        """Do `Stream.publish`, unless the stream has ended. If that is refused, the stream ends."""
        self._on_stream(ticket, lambda stream: stream.publish(tables, stop, layers))

    def announce_end(self, ticket: str) -> None:
        """Likewise do `Stream.announce_end`."""
        self._on_stream(ticket, lambda stream: stream.announce_end())

    def cancel(self, ticket: str, *, preempted: bool = False) -> None:
        """End a stream, or the offer of a `send`, if it still stands. See `Sender.abort`."""
        self._streams.pop(ticket, None)
        if self._sender:
            with contextlib.suppress(AltKVError):  # it has stopped, and so have its transfers
                self._sender.abort(ticket, preempted=preempted)

    def receive(
        self,
        request_id: str,
        signed: SignedTicket,
        tables: Blocks,
        tokens: range,
        digest: Digest,
        *,
        after_queued_work: bool,
    ) -> None:
        """Start and track a request's receive. If it is refused, the senders' leases end."""

        def start() -> Future[int]:
            try:
                return self._require_receiver().receive(
                    signed.ticket,
                    signed.senders,
                    tables,
                    tokens,
                    digest=digest,
                    after_queued_work=after_queued_work,
                )
            except AltKVError:
                self.release(signed)
                raise

        self._track(_TrackedTransfer("receive", request_id, signed.ticket), start)

    def refuse_receive(self, request_id: str, error: AltKVError) -> None:
        """Report a receive as failed that could not be started."""
        transfer = _TrackedTransfer("receive", request_id, ticket="")
        self._ended.append((transfer, Outcome(failure=error.cause), str(error)))

    # What is wrong in these three is wrong for the request's receive too, and is reported with it.

    def hold(self, signed: SignedTicket) -> None:
        """Renew the senders' leases until a `receive` or a `release`."""
        with contextlib.suppress(AltKVError):
            self._require_receiver().hold(signed.ticket, signed.senders)

    def release(self, signed: SignedTicket) -> None:
        """Tell the senders that this rank will not receive the request."""
        with contextlib.suppress(AltKVError):
            self._require_receiver().release(signed.ticket, signed.senders)

    def abort_receive(self, signed: SignedTicket) -> None:
        """Fail a receive that is under way."""
        self._abort("receive", signed.ticket)

    def abort_all(self, reason: str) -> None:
        """End every offer, stream and preview, and fail every receive that has not been reported.

        That includes a receive that has already succeeded, since what it wrote is out of date.
        """
        for ticket in self._previews:
            self._abort("send", ticket)
        for transfers in self._unreported.values():
            for transfer in transfers:
                if not transfer.abort_reason:
                    transfer.abort_reason = reason
                    self._abort(transfer.direction, transfer.ticket)

    def drain(self, reason: str) -> None:
        """Do `abort_all`, and return once no transfer touches the cache."""
        self.abort_all(reason)
        under_way = self._unreported["send"] | self._unreported["receive"]
        while True:
            self._has_ended.clear()
            if under_way <= {transfer for transfer, _, _ in self._ended.copy()}:
                return
            self._has_ended.wait()

    def take_ended(self) -> list[EndedTransfer]:
        """Return the transfers that have ended since the last call."""
        ended = []
        while self._ended:
            transfer, outcome, error = self._ended.popleft()
            self._unreported[transfer.direction].discard(transfer)
            if transfer.abort_reason and (error or transfer.direction == "receive"):
                outcome = Outcome(failure="aborted")
                error = transfer.abort_reason
            ticket = transfer.ticket if transfer.is_stream else ""
            self._streams.pop(ticket, None)
            ended.append(
                EndedTransfer(transfer.direction, transfer.request_id, outcome, error, ticket)
            )
        return ended

    def wait_for_an_end(self, seconds: float) -> None:
        """Return once `take_ended` has something, or after `seconds`."""
        self._has_ended.clear()
        if not self._ended:
            self._has_ended.wait(seconds)

    def stats(self) -> Stats:
        """Return the bytes that have been sent, and the staging of both roles together."""
        sent = self._sender.stats() if self._sender else Stats(0, 0, 0)
        received = self._receiver.stats() if self._receiver else Stats(0, 0, 0)
        return Stats(
            sent.bytes_moved,
            sent.staging_used + received.staging_used,
            sent.staging_peak + received.staging_peak,
        )

    def peers(self) -> tuple[PeerStatus, ...]:
        """Do `Receiver.peers`, if this rank receives."""
        return self._receiver.peers() if self._receiver else ()

    def close(self) -> None:
        """Stop both endpoints. Afterwards nothing touches the cache."""
        self._endpoints.close()

    def _offer(
        self, ticket: str, tables: list[list[int]], num_tokens: int, digest: Digest
    ) -> Future[None]:
        assert self._sender is not None  # a scheduler offers only if it has its ranks' addresses
        return self._sender.offer(ticket, tables, num_tokens, digest=digest)

    def _on_stream(self, ticket: str, action: Callable[[Stream], None]) -> None:
        if ticket not in self._streams:
            return
        stream, transfer = self._streams[ticket]
        try:
            action(stream)
        except AltKVError as error:
            transfer.abort_reason = transfer.abort_reason or str(error)
            self.cancel(ticket)

    def _require_receiver(self) -> Receiver:
        if self._receiver is None:
            raise AltKVError("this engine is a kv_producer: send the request to a kv_consumer")
        return self._receiver

    def _abort(self, direction: Direction, ticket: str) -> None:
        endpoint = self._sender if direction == "send" else self._receiver
        if endpoint:
            with contextlib.suppress(AltKVError):  # it has stopped, and so have its transfers
                endpoint.abort(ticket)

    def _track(self, transfer: _TrackedTransfer, start: Callable[[], Future[Any]]) -> None:
        self._unreported[transfer.direction].add(transfer)
        try:
            future = start()
        except AltKVError as error:
            future = Future()
            future.set_exception(error)
        future.add_done_callback(partial(self._note_end, transfer))

    def _note_end(self, transfer: _TrackedTransfer, future: Future[Any]) -> None:
        """Usually runs on an endpoint's thread."""
        error = future.exception()
        if isinstance(error, AltKVError):
            self._ended.append((transfer, Outcome(failure=error.cause), str(error)))
        else:
            seconds = time.monotonic() - transfer.started
            self._ended.append((transfer, Outcome(future.result() or 0, seconds), ""))
        self._has_ended.set()
        self._on_end()
