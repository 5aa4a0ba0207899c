"""Who holds the cache of a rank of `altkv transfer`: torch, or with `backend=pallas`, JAX."""

from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from altkv.backends import require_jax
from altkv.cache import PagedCache
from altkv.cli.pattern import SENTINEL
from altkv.cli.sides import Side
from altkv.ops import write
from altkv.transfer.endpoint import Endpoint

Result = TypeVar("Result")


class TorchHolder:
    def __init__(self, side: Side, rank: int, num_blocks: int, device: torch.device) -> None:
        self.device, self._backend = device, side.backend
        self.cache: Any = self._allocate(side, rank, num_blocks)
        self.wipe()

    def as_torch(self) -> PagedCache:
        cache: PagedCache = self.cache
        return cache

    def wipe(self) -> None:
        self.cache.buffer.fill_(SENTINEL)
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def write(self, layer: int, values: torch.Tensor, slots: torch.Tensor) -> None:
        write(self.cache, layer, values[0], values[1], slots, backend=self._backend)

    def wait(self, endpoint: Endpoint, future: Future[Result]) -> Result:
        return future.result()

    def _allocate(self, side: Side, rank: int, num_blocks: int) -> Any:
        return PagedCache.allocate(side.spec, rank, num_blocks=num_blocks, device=self.device)


class JaxHolder(TorchHolder):
    def as_torch(self) -> PagedCache:
        cache: PagedCache = self.cache.to_torch()
        return cache

    def wipe(self) -> None:
        import jax

        def fill(array: Any) -> Any:
            sentinel = torch.full((4,), SENTINEL, dtype=torch.uint8).numpy().view(array.dtype)[0]
            return jax.numpy.full_like(array, sentinel)

        self.cache = jax.block_until_ready(jax.tree.map(fill, self.cache))

    def write(self, layer: int, values: torch.Tensor, slots: torch.Tensor) -> None:
        from altkv.bridge.dlpack import array_of

        key, value = map(array_of, values)
        self.cache = write(self.cache, layer, key, value, slots.cpu())

    def wait(self, endpoint: Endpoint, future: Future[Result]) -> Result:
        self.cache = endpoint.serve(self.cache, until=future)
        return future.result()

    def _allocate(self, side: Side, rank: int, num_blocks: int) -> Any:
        require_jax()
        from altkv.bridge.dlpack import jax_device
        from altkv.jax_cache import JaxCache

        device = jax_device(self.device)
        return JaxCache.allocate(side.spec, rank, num_blocks=num_blocks, device=device)
