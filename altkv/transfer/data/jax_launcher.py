"""Launches a `JaxCache`'s transfer kernels on the thread that calls `serve`.

Only that thread knows the cache's current arrays: each donation replaces them and ends the old.
"""

import math
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar, cast

import jax

from altkv.backends import Pending
from altkv.bridge.dlpack import torch_device
from altkv.cache.jax import JaxCache
from altkv.core.validate import check_type
from altkv.errors import AltKVError

Served = TypeVar("Served")


class _ServeDeadline:
    """How long a kernel may wait for a call of `serve`."""

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self.last_served = 0.0  # infinite during a call

    def check(self, queued_at: float) -> None:
        if time.monotonic() - max(queued_at, self.last_served) > self.patience:
            raise AltKVError(
                f"nobody called serve() for {self.patience:g} s: "
                "a JaxCache is only packed and unpacked within that call"
            )


class _DeferredLaunch:
    """A `Pending` that the serving thread starts and the transfer thread polls."""

    def __init__(self, start: Callable[[], Pending], deadline: _ServeDeadline) -> None:
        self._start = start
        self._deadline = deadline
        self._queued_at = time.monotonic()
        self._started: Pending | None = None
        self._error: str | None = None  # not the exception, whose traceback would refer to this

    def start(self) -> None:
        """A kernel's error ends the endpoint and its futures, and the caller keeps the cache."""
        try:
            self._started = self._start()
        except BaseException as error:
            self._error = repr(error)
            if not isinstance(error, Exception):
                raise

    def done(self) -> bool:
        if self._error is not None:
            raise AltKVError(f"a kernel failed in serve(): {self._error}")
        if self._started is not None:
            return self._started.done()
        self._deadline.check(self._queued_at)
        return False

    def checksum(self) -> int:
        assert self._started is not None
        return self._started.checksum()


class JaxLauncher:
    """A `Launcher` that queues the transfer thread's kernels until the engine calls `serve`.

    Args:
        patience: The seconds for which a kernel may wait. After that, polling it raises.

    Attributes:
        cache: The cache as kernels see it. Its memories hold arrays only during `serve`.
        device: Where those arrays are.

    Raises:
        AltKVError: If the cache is being traced.
    """

    def __init__(self, cache: JaxCache, patience: float) -> None:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in cache.leaves):
            raise AltKVError("a transfer cannot be traced: make the endpoint outside jit")
        self.device = torch_device(cache.leaves[0])
        self._structure: object = jax.tree.structure(cache)  # everything but the contents
        self._buffers = cache.buffers(donated=True)
        self.cache = cache.bound_to(self._buffers)
        self._drop_arrays()
        # None only wakes `serve`, to look at its future again.
        self._waiting: queue.SimpleQueue[_DeferredLaunch | None] = queue.SimpleQueue()
        self._deadline = _ServeDeadline(patience)
        self._closed = False

    def launch(self, start: Callable[[], Pending]) -> Pending:
        deferred = _DeferredLaunch(start, self._deadline)
        self._waiting.put(deferred)
        return deferred

    def serve(self, cache: Served, until: Future[Any] | None) -> Served:
        """Start what is waiting, and what comes until `until` is done. Return the new cache.

        Raises:
            AltKVError: If `cache` is not a later state of the cache that this was made with.
        """
        check_type("cache", cache, JaxCache, "the JaxCache as it now is")
        return cast(Served, self._serve(cast(JaxCache, cache), until))

    def close(self) -> None:
        self._closed = True

    def _serve(self, cache: JaxCache, until: Future[Any] | None) -> JaxCache:
        if jax.tree.structure(cache) != self._structure:
            raise AltKVError(f"{cache} is not a later state of this endpoint's cache: pass that")
        if torch_device(cache.leaves[0]) != self.device:
            raise AltKVError(f"the cache has left {self.device}: make a new endpoint")
        for buffer, leaf in zip(self._buffers, cache.leaves, strict=True):
            buffer.array = leaf
        waiting = self._waiting
        if until and not until.done():
            until.add_done_callback(lambda _: waiting.put(None))
        self._deadline.last_served = math.inf
        try:
            while (until and not until.done()) or not waiting.empty():
                deferred = waiting.get()
                if deferred is not None and not self._closed:
                    deferred.start()
            new: JaxCache = cache.holding_buffers(self._buffers)
            return new
        except BaseException:
            # Interrupted, the caller has only the cache that it passed, whose arrays may be gone.
            cache.arrays = cache.holding_buffers(self._buffers).arrays
            raise
        finally:
            self._deadline.last_served = time.monotonic()
            self._drop_arrays()

    def _drop_arrays(self) -> None:
        """Between calls the arrays are the caller's, to donate or to free."""
        for buffer in self._buffers:
            buffer.array = None
