"""Launches the transfer kernels of a cache that JAX holds, on the thread that calls `serve`.

Only that thread knows the cache's current arrays: each donation replaces them and ends the old.
"""

import contextlib
import math
import operator
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import jax

from altkv.backends import Pending, Tracker
from altkv.backends.tracking import TwoPassTracker
from altkv.cache.jax_arrays import JaxArrays, JaxRankCache, device_of, is_traced
from altkv.cache.jax_sharded import ShardedJaxCache, Shards
from altkv.core.validate import check_type
from altkv.errors import AltKVError, TransferError
from altkv.transfer.data import jax_moves


class _Waiting:
    """The kernels that wait for `serve`, in order, and for how long each may.

    Attributes:
        lock: Held to take a kernel out, so that none is both started and given up.
        bell: During `serve`, it is rung for each new kernel.
    """

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self.launches: deque[_DeferredLaunch] = deque()
        self.lock = threading.Lock()
        self.bell: queue.SimpleQueue[None] | None = None
        self.last_served = 0.0  # infinite during a call

    def take(self) -> "_DeferredLaunch | None":
        with self.lock:
            return self.launches.popleft() if self.launches else None

    def give_up_if_late(self, launch: "_DeferredLaunch") -> bool:
        if time.monotonic() - max(launch.queued_at, self.last_served) <= self.patience:
            return False
        with self.lock:
            is_waiting = launch in self.launches
            if is_waiting:
                self.launches.remove(launch)
        return is_waiting


class _DeferredLaunch:
    """A `Pending` that the serving thread starts and the transfer thread polls."""

    def __init__(self, start: Callable[[], Pending], waiting: _Waiting) -> None:
        self.start = start
        self.queued_at = time.monotonic()
        self.started: Pending | None = None
        self.error: str | None = None  # not the exception, whose traceback would refer to this
        self._waiting = waiting
        self._given_up = False

    def done(self) -> bool:
        if self.error is not None:
            raise AltKVError(f"a kernel failed in serve(): {self.error}")
        if self.started is not None:
            return self.started.done()
        self._given_up = self._given_up or self._waiting.give_up_if_late(self)
        return self._given_up

    def checksum(self) -> int:
        if self.started is None:
            raise TransferError(
                f"nobody called serve() for {self._waiting.patience:g} s: "
                "a cache that JAX holds is only packed and unpacked within that call",
                cause="timeout",
            )
        return self.started.checksum()


class JaxLauncher:
    """A `Launcher` that queues the transfer thread's kernels until the engine calls `serve`.

    Args:
        patience: The seconds for which a kernel may wait. It is then given up, and so is its
            request.

    Attributes:
        cache: The cache as kernels see it. Its memories hold arrays only during `serve`.
        device: Where its staging is to lie.

    Raises:
        AltKVError: If the cache is being traced.
    """

    def __init__(self, cache: JaxRankCache, patience: float) -> None:
        self._jax_device = _concrete_device(cache.leaves)
        self.device = jax_moves.staging_device(self._jax_device)
        self._structure: object = jax.tree.structure(cache)  # everything but the contents
        self._buffers = cache.buffers(donated=True)
        self.cache = cache.bound_to(self._buffers)
        self._drop_arrays()
        self._waiting = _Waiting(patience)
        self._closed = False

    def tracker(self) -> Tracker:
        """Return the source of the moves between `cache` and its staging."""
        return TwoPassTracker(jax_moves.reshard, self.device)

    def launch(self, start: Callable[[], Pending]) -> Pending:
        deferred = _DeferredLaunch(start, self._waiting)
        if not self._closed:
            self._waiting.launches.append(deferred)
        if bell := self._waiting.bell:
            bell.put(None)
        return deferred

    def close(self) -> None:
        self._closed = True
        with self._waiting.lock:
            self._waiting.launches.clear()

    def check_holds(self, structure: object, device: Any) -> None:
        """Refuse a rank's cache, given as its pytree's structure, unless it is this one."""
        if structure != self._structure:
            raise AltKVError(
                f"this is not a later state of the cache of rank {self.cache.rank} that the "
                "endpoint was made with: pass that"
            )
        if device != self._jax_device:
            raise AltKVError(f"the cache has left {self._jax_device}: make a new endpoint")

    @contextlib.contextmanager
    def being_served(self, bell: queue.SimpleQueue[None]) -> Iterator[None]:
        """Meanwhile no kernel is given up, and `bell` rings for each new one."""
        self._waiting.bell, self._waiting.last_served = bell, math.inf
        try:
            yield
        finally:
            self._waiting.bell, self._waiting.last_served = None, time.monotonic()

    def start_waiting(self, replicas: Callable[[int], Sequence[list[Any]]]) -> None:
        """Start the kernels that wait now, and not those that come meanwhile.

        A kernel's error ends the endpoint and its futures, and the caller keeps the cache.

        Args:
            replicas: Returns a rank's arrays on each device that has them. They are replaced there.
        """
        for _ in range(len(self._waiting.launches)):
            deferred = self._waiting.take()
            if deferred is None or self._closed:
                return
            try:
                deferred.started = self._start(deferred.start, replicas(self.cache.rank))
            except BaseException as error:
                deferred.error = repr(error)
                if not isinstance(error, Exception):
                    raise

    def _start(self, start: Callable[[], Pending], replicas: Sequence[list[Any]]) -> Pending:
        for arrays in replicas:
            before = list(arrays)
            for buffer, array in zip(self._buffers, arrays, strict=True):
                buffer.array = array
            try:
                started = start()
            finally:
                arrays[:] = [buffer.array for buffer in self._buffers]
                self._drop_arrays()
            if all(map(operator.is_, before, arrays)):  # it only reads, and one replica will do
                break
        return started

    def _drop_arrays(self) -> None:
        """Between kernels the arrays are the caller's, to donate or to free."""
        for buffer in self._buffers:
            buffer.array = None


def serve(cache: Any, launchers: Sequence[JaxLauncher], until: Sequence[Future[Any]]) -> Any:
    """Start what is waiting, and what comes until each of `until` is done. Return the new cache.

    Raises:
        AltKVError: If `cache` is not a later state of the cache that each launcher was made with.
    """
    check_type("cache", cache, JaxArrays, "the JaxCache as it now is")
    arrays = _AllRanks(cache) if isinstance(cache, ShardedJaxCache) else _OneRank(cache)
    for launcher in launchers:
        launcher.check_holds(*arrays.describe(launcher.cache.rank))
    bell: queue.SimpleQueue[None] = queue.SimpleQueue()
    for future in until:
        future.add_done_callback(lambda _: bell.put(None))
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(jax.set_mesh(None))  # each kernel runs on one device
            for launcher in launchers:
                stack.enter_context(launcher.being_served(bell))
            while True:
                for launcher in launchers:
                    launcher.start_waiting(arrays.replicas)
                if all(future.done() for future in until):
                    return arrays.joined()
                bell.get()
    except BaseException:
        # Interrupted, the caller has only the cache that it passed, whose arrays may be gone.
        cache.arrays = arrays.joined().arrays
        raise


class _OneRank:
    """The arrays of a cache on one device, for as long as a call of `serve` lasts."""

    def __init__(self, cache: JaxRankCache) -> None:
        self._cache = cache
        self._arrays = cache.leaves

    def describe(self, rank: int) -> tuple[object, Any]:
        return jax.tree.structure(self._cache), _concrete_device(self._arrays)

    def replicas(self, rank: int) -> Sequence[list[Any]]:
        return [self._arrays]

    def joined(self) -> Any:
        return self._cache._holding_leaves(self._arrays)


class _AllRanks:
    """The same for a sharded cache. Most calls have no kernel to start, and never split it."""

    def __init__(self, cache: ShardedJaxCache) -> None:
        cache._check_placement()
        self._cache = cache
        self._devices = cache._local_devices()
        self._before: Shards = {}
        self._shards: Shards = {}

    def describe(self, rank: int) -> tuple[object, Any]:
        if rank not in self._devices:
            return None, None
        return self._cache._static.structures[rank], self._devices[rank][0]

    def replicas(self, rank: int) -> Sequence[list[Any]]:
        if not self._shards:
            self._before = self._cache._split()
            self._shards = {device: list(shards) for device, shards in self._before.items()}
        return [self._shards[device] for device in self._devices[rank]]

    def joined(self) -> Any:
        return self._cache._joined(self._before, self._shards)


def _concrete_device(arrays: Sequence[Any]) -> Any:
    if is_traced(arrays):
        raise AltKVError("a transfer cannot be traced: make and serve its endpoint outside jit")
    return device_of(arrays)
