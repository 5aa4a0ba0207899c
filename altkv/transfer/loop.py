"""What a sender and a receiver have in common: one thread that owns the agent and the sockets."""

import atexit
import logging
import math
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Self, TypeVar

from altkv.backends.slots import CPU
from altkv.cache.base import Cache, SectionedCache
from altkv.cache.tables import Blocks, Tables
from altkv.core.validate import check_tokens, check_type, plain_text
from altkv.errors import AltKVError, TransferError
from altkv.transfer.control.auth import Admission
from altkv.transfer.control.sockets import Event, Network
from altkv.transfer.data.memory import StagingMemory
from altkv.transfer.data.nixl import Agents
from altkv.transfer.data.staging import Fence, make_staging
from altkv.transfer.pace import TICK_SECONDS, Pace
from altkv.transfer.protocol.allocator import StagingAllocator
from altkv.transfer.protocol.handshake import negotiate, rank_info
from altkv.transfer.protocol.limits import MAX_BLOCKS, MAX_REQUESTS

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30.0
CLOSE_SECONDS = 1.0  # for writes that are under way when either side leaves
QUIET_SECONDS = 2.5  # a peer that has been silent for this long is polled for only at each tick

Held = TypeVar("Held", bound=Cache[Any])


class Stats(NamedTuple):
    bytes_moved: int  # so far
    staging_used: int  # bytes, with those that are kept for a late write
    staging_peak: int  # since the previous call of `stats`


class Clock:
    """Monotonic time, less that for which this thread did not run.

    A rank that was stopped, or was compiling, could neither renew nor listen. When it wakes it must
    not blame its peers for the silence.
    """

    LONGEST_STEP = 1.0

    def __init__(self) -> None:
        self._now, self._last = 0.0, time.monotonic()

    def read(self) -> float:
        last, self._last = self._last, time.monotonic()
        self._now += min(self._last - last, self.LONGEST_STEP)
        return self._now


class Endpoint(ABC):
    _packs: bool

    def __init__(
        self,
        cache: SectionedCache,
        *,
        model: str,
        staging_bytes: int | StagingMemory | None,
        backend: str | None,
        patience: float,
        checksum: bool,
        secret: str | None,
        allowed_peers: Sequence[str] | None,
    ) -> None:
        check_type("model", model, str, "a string that names the weights")
        check_type("checksum", checksum, bool, "True or False")
        self._admission = Admission(secret, allowed_peers)
        self._staging = make_staging(cache, staging_bytes, backend, patience)
        self._cache = self._staging.cache
        self._side = rank_info(
            self._cache, plain_text("model", model), self.staging_bytes, checksum
        )
        self._network = Network(self._admission)
        self._pool, self._clock, self._bytes_moved = (
            StagingAllocator(self.staging_bytes),
            Clock(),
            0,
        )
        self._lock, self._pace = threading.Lock(), Pace(spins=self._staging.gpu is not None)
        self._submitted: deque[tuple[Fence, Callable[[float], None]]] = deque()
        self._futures: set[Future[Any]] = set()
        self._stopped: AltKVError | None = None

    @property
    def staging_bytes(self) -> int:
        """The size of this rank's staging pool. It does not depend on any request."""
        return len(self._staging.memory)

    def stats(self) -> Stats:
        pool = self._pool
        peak, pool.peak = pool.peak, pool.used
        return Stats(self._bytes_moved, pool.used, peak)

    def serve(self, cache: Held, until: Future[Any] | None = None) -> Held:
        """For a `JaxCache`: run the kernels that are due, on this thread, and return the cache.

        Pass the cache as it now is, and go on with the result: a receiver consumes the old one.
        Call this from one thread, at every step of an engine or with a future to wait for. That
        future's error is not raised here, so the cache always comes back.
        """
        if until is not None:
            check_type("until", until, Future, "a future from offer or receive")
        served: Held = self._staging.serve(cache, until)
        return served

    def close(self) -> None:
        """Stop, and fail what is unfinished. Afterwards nothing touches the cache."""
        self._stop(TransferError(f"the {type(self).__name__} was closed", cause="closed"))
        self._network.wake()
        if threading.current_thread() is not self._thread:
            self._thread.join()
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    def _handle(self, peer: int, event: Event, now: float) -> None:
        """React to a peer."""

    @abstractmethod
    def _advance(self, now: float) -> bool:
        """Move chunks along, and return whether any are still under way."""

    @abstractmethod
    def _tick(self, now: float) -> None:
        """Enforce deadlines."""

    def _start(self, *, loopback_only: bool) -> None:
        started: Future[None] = Future()
        name = f"altkv-{type(self).__name__.lower()}"
        self._thread = threading.Thread(
            target=self._run, args=(started, loopback_only), name=name, daemon=True
        )
        self._thread.start()
        started.result()
        atexit.register(self.close)

    def _tables(self, blocks: Blocks, tokens: range, *, written: bool) -> Tables:
        check_tokens(tokens)
        sizes = [s.spec.block_size * s.spec.dcp for s in self._cache.sections if not s.state]
        if sizes and (count := -(-tokens.stop // min(sizes))) > MAX_BLOCKS:
            reason = f"the request has {count} blocks, and the limit is {MAX_BLOCKS}"
            raise AltKVError(reason, cause="limit")
        return self._cache.tables("blocks", blocks, tokens, written=written, with_tail=written)

    def _check_room(self, waiting: int) -> None:
        if max(waiting, len(self._submitted)) >= MAX_REQUESTS:
            reason = f"{MAX_REQUESTS} requests are waiting, which is the limit: let some end first"
            raise AltKVError(reason, cause="limit")

    def _submit(
        self,
        action: Callable[[float], None],
        future: Future[Any] | None = None,
        *,
        fenced: bool = False,
    ) -> None:
        """Run `action(now)` on the thread, after those that were submitted before it.

        If `fenced`, it also waits for the GPU work that the caller has queued so far. NIXL knows
        nothing of CUDA streams. This is what keeps a send after the forward pass that filled its
        blocks, and a receive after the last kernel that used them.
        """
        fence = Fence(self._staging.device if fenced else CPU)
        with self._lock:
            if self._stopped:
                raise AltKVError(f"{self._stopped}: make a new one", cause="closed")
            if future:
                self._check_room(len(self._futures))
                future.set_running_or_notify_cancel()
                self._futures.add(future)
                future.add_done_callback(self._futures.discard)
            self._submitted.append((fence, action))
        self._network.wake()

    def _stop(self, reason: AltKVError) -> None:
        with self._lock:
            self._stopped = self._stopped or reason
        self._staging.close()

    def _run(self, started: Future[None], loopback_only: bool) -> None:
        try:
            with self._staging.own_stream():
                self._agents = Agents(self._staging, loopback_only=loopback_only)
                self._warm_for_a_twin()
                started.set_result(None)
                try:
                    self._loop()
                    self._wind_down()
                finally:
                    self._disconnect()
        except Exception as error:
            reason = f"the {type(self).__name__} stopped: {error!r}"
            self._stop(TransferError(reason, cause="closed"))
            if started.done():
                logger.exception("the transfer thread stopped")
            else:
                started.set_exception(error)
        finally:
            self._network.close()
            for future in list(self._futures):
                future.set_exception(self._stopped)

    def _warm_for_a_twin(self) -> None:
        """Most peers need the same kernels as a rank like this one. Others' compile on meeting."""
        try:
            wires = negotiate(self._side, self._side)
        except AltKVError:  # staging may suit a peer of fewer heads
            return
        self._staging.warm(wires, packing=self._packs)

    def _wind_down(self) -> None:  # noqa: B027
        """After `close`, say what peers still need to hear."""

    def _listen(self, timeout: float) -> None:
        for peer, event in self._network.poll(timeout):
            self._handle(peer, event, self._clock.read())
            self._pace.stir()
        for agent in self._agents:
            agent.progress()

    def _disconnect(self) -> None:
        for agent in self._agents:
            agent.close()

    def _loop(self) -> None:
        moving, next_tick, now = False, 0.0, 0.0
        while not self._stopped:
            self._listen(self._pace.rest(moving=moving, fenced=bool(self._submitted)))
            now = self._clock.read()
            while self._submitted and self._submitted[0][0].done():
                self._submitted.popleft()[1](now)
                self._pace.stir()
            if now >= next_tick:
                self._network.tick(now)
                self._tick(now)
                next_tick = now + TICK_SECONDS
            moving = self._advance(now)
            self._network.flush()


def check_seconds(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise AltKVError(f"{name} must be a positive number of seconds, not {value!r}")
    return value
