"""One rank's paged KV cache in JAX arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from altkv.bridge import dlpack, view_regions
from altkv.cache.base import MAX_CACHE_BLOCKS, Cache, dense_regions
from altkv.cache.jax_arrays import (
    Allocations,
    JaxRankCache,
    Kinds,
    device_of,
    kinds_of,
    rebound,
    stand_ins,
    zeros,
)
from altkv.cache.paged import PagedCache, torch_dtype
from altkv.cache.scales import Scale, Scales, scale_table
from altkv.core.formats import FORMATS
from altkv.core.layout import Layout, Region
from altkv.core.spec import CacheSpec
from altkv.core.validate import check_int, check_type
from altkv.pallas_kernels import BITS, Buffer, Chip, chip_of

EngineArrays: TypeAlias = jax.Array | Sequence[jax.Array] | Sequence[tuple[jax.Array, jax.Array]]


def jax_dtype(name: str) -> Any:
    """Return the dtype that holds the format `name`. One with inline scales is plain bytes."""
    return jnp.dtype(FORMATS[name].element)


@dataclass(frozen=True)
class _Static:
    """All of a cache but its arrays. `jit` compiles once for each value of this."""

    spec: CacheSpec
    rank: int
    num_blocks: int
    regions: tuple[Region[int], ...]  # a memory is a position among the arrays
    scales: bytes
    kinds: Kinds
    chip: Chip


@jax.tree_util.register_pytree_node_class
class JaxCache(JaxRankCache, Cache[int]):
    """A cache that JAX holds. Make one with `allocate`, `adopt` or `from_torch`.

    It is a pytree whose leaves are its arrays, so `jit` can take it, return it and donate it.
    It never changes: `write` and `reshard` return a new one, and its scales are those it was made
    with. So any thread may use it, until it is donated.

    Attributes:
        spec, rank, num_blocks: As for a `PagedCache`.
        arrays: What it was adopted from, in the same structure. Otherwise a tuple of flat integer
            arrays that hold the values' bits; `allocate` makes one, dense in the layout's order.
    """

    _static: _Static

    def __init__(self, static: _Static, arrays: Any) -> None:
        self._hold(static, arrays)

    @classmethod
    def allocate(
        cls,
        spec: CacheSpec,
        rank: int = 0,
        *,
        num_blocks: int,
        device: Any = None,
        k_scale: Scale = 1.0,
        v_scale: Scale = 1.0,
    ) -> "JaxCache":
        """Allocate a zeroed cache, as `PagedCache.allocate` does.

        Args:
            device: A `jax.Device`. Left out, it is JAX's default one.
            k_scale, v_scale: Their values are copied.

        Raises:
            AltKVError: An argument is invalid, or the device has too little memory.
        """
        check_type("spec", spec, CacheSpec, "a CacheSpec")
        scales = scale_table(spec, rank, k_scale, v_scale)
        num_blocks = check_int("num_blocks", num_blocks, 1, MAX_CACHE_BLOCKS)
        shape = spec.shape(num_blocks, rank)
        array = zeros((Layout.parse(spec.layout).extent(shape),), BITS[spec.itemsize], device)
        regions = dense_regions(0, spec.layout, shape)
        return cls._make(spec, rank, num_blocks, regions, scales, (array,))

    @classmethod
    def adopt(
        cls,
        spec: CacheSpec,
        arrays: EngineArrays,
        *,
        axes: str | None = None,
        rank: int = 0,
        k_scale: Scale = 1.0,
        v_scale: Scale = 1.0,
    ) -> "JaxCache":
        """Use an engine's own arrays, as `PagedCache.adopt` does tensors. This works under `jit`.

        A JAX array lies in the order of its dimensions, so `axes` must agree with `spec.layout`.

        Raises:
            AltKVError: The arrays do not fit the spec, or one is given twice.
        """
        check_type("spec", spec, CacheSpec, "a CacheSpec")
        scales = scale_table(spec, rank, k_scale, v_scale)
        tensors, allocations = stand_ins(arrays)
        regions, num_blocks = view_regions(
            tensors,
            axes,
            layout=Layout.parse(spec.layout),
            shape=spec.shape(1, rank),
            dtype=torch_dtype(spec.dtype),
        )
        return cls._make(spec, rank, num_blocks, allocations.numbered(regions), scales, arrays)

    @classmethod
    def from_torch(cls, cache: PagedCache) -> "JaxCache":
        """Return the memory of a torch cache, through DLPack and with no copy.

        JAX takes an array to be constant, so do not write to `cache` while this is in use. The
        result has the scales that `cache` has now, and is refused once `cache`'s memory has moved.

        Raises:
            AltKVError: JAX cannot see the device, or the allocation is not aligned for it.
        """
        check_type("cache", cache, PagedCache, "a PagedCache")
        allocations = Allocations(memory for region in cache.regions for memory in region.memories)
        owner = allocations.lent_by(cache)
        regions = allocations.numbered(cache.regions)
        shared = cls._make(
            cache.spec, cache.rank, cache.num_blocks, regions, cache.scales, owner.arrays
        )
        return shared._owned_by([owner])

    def to_torch(self) -> PagedCache:
        """Return this cache's memory for torch to read, through DLPack and with no copy.

        JAX cannot reuse the arrays by donation while the result is alive.
        """
        dtype = torch_dtype(self.spec.dtype)
        tensors = [dlpack.to_torch(leaf).view(dtype) for leaf in self.leaves]
        regions = tuple(region.bound_to(tensors) for region in self.regions)
        return PagedCache(self.spec, self.rank, self.num_blocks, regions, self.scales)

    def bound_to(self, buffers: Sequence[Buffer]) -> Cache[Buffer]:
        """Return this cache as kernels see it: in whatever arrays `buffers` hold at the time."""
        return rebound(self, buffers)

    def _hold(self, static: _Static, arrays: Any) -> None:
        super()._hold(static, arrays)
        layers = len(static.regions[0].offsets)
        scales = np.frombuffer(static.scales, np.float32).reshape(
            static.spec.scale_count, layers, -1
        )
        Cache.__init__(self, static.spec, static.rank, static.num_blocks, static.regions, scales)

    @classmethod
    def _make(
        cls,
        spec: CacheSpec,
        rank: int,
        num_blocks: int,
        regions: tuple[Region[int], ...],
        scales: Scales,
        arrays: Any,
    ) -> "JaxCache":
        leaves = jax.tree.leaves(arrays)
        static = _Static(
            spec=spec,
            rank=spec.check_rank(rank),
            num_blocks=num_blocks,
            regions=regions,
            scales=scales.tobytes(),
            kinds=kinds_of(leaves),
            chip=chip_of(device_of(leaves)),
        )
        return cls(static, arrays)

    def __repr__(self) -> str:
        return f"JaxCache({self.spec}, rank={self.rank}, num_blocks={self.num_blocks})"


def section_as_cache(cache: JaxRankCache, section: int) -> JaxCache:
    """Return one of `held_sections` in a form that `write` takes. It has all of `cache.arrays`."""
    held = cache.held_sections[section]
    return JaxCache._make(
        held.spec, held.rank, held.num_blocks, held.regions, held.scales, cache.arrays
    )
