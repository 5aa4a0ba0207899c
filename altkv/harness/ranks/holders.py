"""Who holds the cache of a rank of `altkv transfer`: torch, or with `backend=pallas`, JAX."""

import random
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from altkv.backends import require_jax
from altkv.cache.mixed import MixedCache, Sectioned, StateCache
from altkv.cache.paged import PagedCache
from altkv.core.groups import MixedSpec, StateSpec, groups_of, has_layers, sections_of
from altkv.core.layout import Layout
from altkv.core.spec import CacheSpec
from altkv.core.tokens import local_range
from altkv.deploy.sides import Side
from altkv.errors import AltKVError
from altkv.harness.ranks.pattern import SENTINEL, paged_layers, scale_of, state_layers
from altkv.ops.api import write
from altkv.transfer.loop import Endpoint

SPARE_BLOCKS = {"prefill": 3, "decode": 8}  # left out of the request, and so never to change

Result = TypeVar("Result")


def pool_of(side: Side, group: CacheSpec | StateSpec, num_tokens: int) -> tuple[int, int]:
    """The blocks that the request takes in a group, and those in the group's pool."""
    if isinstance(group, StateSpec):
        return 1, 2
    needed = -(-len(local_range(group, 0, range(num_tokens))) // group.block_size)
    return needed, needed + SPARE_BLOCKS[side.role]


def cache_bytes(side: Side, rank: int, num_tokens: int) -> int:
    total, groups = 0, groups_of(side.spec)
    for section in sections_of(side.spec):
        shape = section.spec.shape(pool_of(side, groups[section.group], num_tokens)[1], rank)
        total += Layout.parse(section.spec.layout).extent(shape) * shape.itemsize
    return total


def make_holder(side: Side, rank: int, num_tokens: int, device: torch.device) -> "TorchHolder":
    """A `JaxCache` is one group. With more, Pallas works on torch's memory."""
    in_jax = side.backend == "pallas" and isinstance(side.spec, CacheSpec)
    return (JaxHolder if in_jax else TorchHolder)(side, rank, num_tokens, device)


class TorchHolder:
    def __init__(self, side: Side, rank: int, num_tokens: int, device: torch.device) -> None:
        self.device, self._backend, self._rank = device, side.backend, rank
        self.tables, groups = [], []
        for number, group in enumerate(groups_of(side.spec)):
            needed, pool = pool_of(side, group, num_tokens)
            self.tables.append(random.Random(f"{side.role} {number}").sample(range(pool), needed))
            groups.append(self._allocate(group, pool) if has_layers(group, rank) else group)
        if all(isinstance(group, CacheSpec | StateSpec) for group in groups):
            raise AltKVError(f"its stage has no layer with a cache: lower pp from {side.pp}")
        mixed = isinstance(side.spec, MixedSpec)
        self.cache: Any = MixedCache(groups) if mixed else groups[0]
        self.blocks: Any = self.tables if mixed else self.tables[0]
        self.wipe()

    def layers(self) -> Iterator[tuple[int, str, list[torch.Tensor]]]:
        """The section, name and contents of each layer."""
        first = 0
        for group in self._groups():
            if isinstance(group, PagedCache | StateCache):
                for n, section in enumerate(sections_of(group.spec)):
                    contents = (
                        paged_layers(group)
                        if isinstance(group, PagedCache)
                        else state_layers(group, n)
                    )
                    names = section.spec.holding(self._rank).layers
                    for name, parts in zip(names, contents, strict=True):
                        yield first + n, name, parts
            first += len(sections_of(getattr(group, "spec", group)))

    def wipe(self) -> None:
        for group in self._groups():
            if isinstance(group, PagedCache):
                group.buffer.fill_(SENTINEL)
            for pair in getattr(group, "tensors", ()):
                for tensor in pair:
                    tensor.view(torch.uint8).fill_(SENTINEL)
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def write(
        self, section: int, layer: int, rows: list[torch.Tensor], slots: torch.Tensor
    ) -> None:
        key, value, *_ = *rows, None
        cache = Sectioned(self.cache).caches[section]
        write(cache, layer, key, value, slots.to(self.device), backend=self._backend)

    def wait(self, endpoint: Endpoint, future: Future[Result]) -> Result:
        return future.result()

    def _groups(self) -> Any:
        return getattr(self.cache, "groups", [self.cache])

    def _allocate(self, spec: CacheSpec | StateSpec, num_blocks: int) -> Any:
        where: dict[str, Any] = {"num_blocks": num_blocks, "device": self.device}
        if isinstance(spec, StateSpec):
            return StateCache.allocate(spec, self._rank, **where)
        return PagedCache.allocate(spec, self._rank, **where, **_scales(spec))


class JaxHolder(TorchHolder):
    def wipe(self) -> None:
        import jax

        def fill(array: Any) -> Any:
            sentinel = torch.full((4,), SENTINEL, dtype=torch.uint8).numpy().view(array.dtype)[0]
            return jax.numpy.full_like(array, sentinel)

        self.cache = jax.block_until_ready(jax.tree.map(fill, self.cache))

    def write(
        self, section: int, layer: int, rows: list[torch.Tensor], slots: torch.Tensor
    ) -> None:
        from altkv.bridge.dlpack import array_of

        key, value, *_ = *map(array_of, rows), None
        self.cache = write(self.cache, layer, key, value, slots)

    def wait(self, endpoint: Endpoint, future: Future[Result]) -> Result:
        self.cache = endpoint.serve(self.cache, until=future)
        return future.result()

    def _groups(self) -> Any:
        return [self.cache.to_torch()]

    def _allocate(self, spec: Any, num_blocks: int) -> Any:
        require_jax()
        from altkv.bridge.dlpack import jax_device
        from altkv.cache.jax import JaxCache

        where: dict[str, Any] = {"num_blocks": num_blocks, "device": jax_device(self.device)}
        return JaxCache.allocate(spec, self._rank, **where, **_scales(spec))


def _scales(spec: CacheSpec) -> dict[str, Any]:
    return {
        name: [scale_of(spec, layer, part) for layer in spec.names]
        for part, name in enumerate(("k_scale", "v_scale"))
    }
