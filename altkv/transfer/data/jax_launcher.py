"""Staging for a `JaxCache`, whose kernels run on the thread that calls `serve`.

Only that thread knows the cache's current arrays: each donation replaces them and ends the old.
"""

import math
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax

from altkv.backends import check_jax_backend
from altkv.bridge.dlpack import torch_device
from altkv.cache.jax import JaxCache
from altkv.cache.mixed import Sectioned
from altkv.cache.paged import PlacedCache
from altkv.core.validate import check_type
from altkv.errors import AltKVError
from altkv.transfer.data.memory import StagingMemory
from altkv.transfer.data.staging import Pending, Staging


@dataclass
class _Task:
    staging: "JaxStaging"
    kernel: Callable[[], Pending]
    queued_at: float
    fence: Pending | None = None
    error: BaseException | None = None

    def done(self) -> bool:
        if self.error:
            raise AltKVError(f"a kernel failed in serve(): {self.error!r}")
        if self.fence:
            return self.fence.done()
        self.staging.check_attended(self.queued_at)
        return False

    def checksum(self) -> int:
        assert self.fence is not None
        return self.fence.checksum()


class JaxStaging(Staging):
    def __init__(
        self,
        cache: JaxCache,
        size: int | StagingMemory | None,
        backend: str | None,
        patience: float,
    ) -> None:
        check_jax_backend(backend)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in cache.leaves):
            raise AltKVError("a transfer cannot be traced: make the endpoint outside jit")
        self._kind, self._buffers = _kind_of(cache), cache.buffers(donated=True)
        regions = tuple(region.bound_to(self._buffers) for region in cache.regions)
        device = torch_device(cache.leaves[0])
        placed = PlacedCache(
            cache.spec, cache.rank, cache.num_blocks, regions, cache.scales, device
        )
        self._drop_arrays()
        super().__init__(Sectioned(placed), device, size, "pallas")
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._patience, self._attended, self._closed = patience, 0.0, False

    def pack(self, *args: Any, **kwargs: Any) -> Pending:
        return self._defer(partial(super().pack, *args, **kwargs))

    def unpack(self, *args: Any, **kwargs: Any) -> Pending:
        return self._defer(partial(super().unpack, *args, **kwargs))

    def clear(self, *args: Any, **kwargs: Any) -> Pending:
        return self._defer(partial(super().clear, *args, **kwargs))

    def serve(self, cache: Any, until: Future[Any] | None) -> JaxCache:
        check_type("cache", cache, JaxCache, "the JaxCache as it now is")
        if _kind_of(cache) != self._kind:
            raise AltKVError(f"{cache} is not a later state of this endpoint's cache: pass that")
        if torch_device(cache.leaves[0]) != self.device:
            raise AltKVError(f"the cache has left {self.device}: make a new endpoint")
        for buffer, leaf in zip(self._buffers, cache.leaves, strict=True):
            buffer.array = leaf
        if until and not until.done():
            until.add_done_callback(lambda _: self._tasks.put(None))
        self._attended = math.inf
        try:
            while (until and not until.done()) or not self._tasks.empty():
                if (task := self._tasks.get()) and not self._closed:
                    self._run(task)
            new: JaxCache = cache.holding_buffers(self._buffers)
            return new
        except BaseException:
            # Interrupted, the caller has only the cache that it passed, whose arrays may be gone.
            cache.arrays = cache.holding_buffers(self._buffers).arrays
            raise
        finally:
            self._attended = time.monotonic()
            self._drop_arrays()

    def close(self) -> None:
        self._closed = True

    def check_attended(self, since: float) -> None:
        if time.monotonic() - max(since, self._attended) > self._patience:
            raise AltKVError(
                f"nobody called serve() for {self._patience:g} s: "
                "a JaxCache is only packed and unpacked within that call"
            )

    def _defer(self, kernel: Callable[[], Pending]) -> Pending:
        task = _Task(self, kernel, time.monotonic())
        self._tasks.put(task)
        return task

    def _run(self, task: _Task) -> None:
        """A kernel's error ends the endpoint and its futures, and the caller keeps the cache."""
        try:
            task.fence = task.kernel()
        except BaseException as error:
            task.error = error
            if not isinstance(error, Exception):
                raise

    def _drop_arrays(self) -> None:
        """Between calls the arrays are the caller's, to donate or to free."""
        for buffer in self._buffers:
            buffer.array = None


def _kind_of(cache: JaxCache) -> object:
    """Everything about a cache but its contents."""
    return jax.tree.structure(cache)
