"""One rank's recurrent state in JAX arrays."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import torch

from altkv.bridge import dlpack, view_regions
from altkv.cache.base import MAX_CACHE_BLOCKS, Cache
from altkv.cache.jax import jax_dtype
from altkv.cache.jax_arrays import (
    Allocations,
    JaxRankCache,
    Kinds,
    device_of,
    kinds_of,
    stand_ins,
    zeros,
)
from altkv.cache.paged import torch_dtype
from altkv.cache.scales import scale_table
from altkv.cache.state import StateCache, StateTensors, block_shapes, section_views
from altkv.core.groups import StateSpec
from altkv.core.layout import Layout, Region
from altkv.core.validate import as_tuple, check_int, check_type
from altkv.errors import AltKVError
from altkv.pallas_kernels import Chip, chip_of


class _View(NamedTuple):
    """A layer's conv or SSM state, as torch would see it in one of the arrays."""

    array: int
    dtype: torch.dtype
    geometry: tuple[tuple[int, ...], tuple[int, ...], int]  # shape, strides and offset

    @classmethod
    def of(cls, tensor: torch.Tensor, allocations: Allocations) -> "_View":
        geometry = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return cls(allocations.number(tensor), tensor.dtype, geometry)

    def within(self, memories: Sequence[torch.Tensor]) -> torch.Tensor:
        return memories[self.array].view(self.dtype).as_strided(*self.geometry)


@dataclass(frozen=True)
class _StaticState:
    """All of a `JaxStateCache` but its arrays."""

    spec: StateSpec
    rank: int
    num_blocks: int
    regions: tuple[tuple[Region[int], ...], ...]  # for each section
    views: tuple[tuple[_View, ...], ...]  # for each layer
    kinds: Kinds
    chip: Chip


@jax.tree_util.register_pytree_node_class
class JaxStateCache(JaxRankCache):
    """Recurrent state that JAX holds. Make one with `allocate`, `adopt` or `from_torch`.

    It is a pytree, as a `JaxCache` is. The engine computes the state, and passes its new arrays to
    `with_arrays`.

    Attributes:
        spec, rank, num_blocks: As for a `StateCache`.
        arrays: `(conv, ssm)` for each layer, as in `StateCache.tensors`. After `from_torch`, they
            are instead torch's allocations, as flat integer arrays.
    """

    spec: StateSpec
    _static: _StaticState

    def __init__(self, static: _StaticState, arrays: Any) -> None:
        self._hold(static, arrays)

    @classmethod
    def allocate(
        cls, spec: StateSpec, rank: int = 0, *, num_blocks: int, device: Any = None
    ) -> "JaxStateCache":
        """Allocate `num_blocks` blocks of zeroed state, on a `jax.Device` or the default one.

        Raises:
            AltKVError: An argument is invalid, or the device has too little memory.
        """
        check_type("spec", spec, StateSpec, "a StateSpec")
        num_blocks = check_int("num_blocks", num_blocks, 1, MAX_CACHE_BLOCKS)
        shapes = [
            ((num_blocks, *shape), jax_dtype(name)) for name, shape in block_shapes(spec, rank)
        ]
        arrays = [
            tuple(zeros(shape, dtype, device) for shape, dtype in shapes)
            for _ in spec.section_specs[0].stage_layers(rank)
        ]
        return cls.adopt(spec, arrays, rank=rank)

    @classmethod
    def adopt(
        cls, spec: StateSpec, arrays: Sequence[Sequence[jax.Array]], *, rank: int = 0
    ) -> "JaxStateCache":
        """Use an engine's own arrays, as `StateCache.adopt` does tensors. This works under `jit`.

        Raises:
            AltKVError: The arrays do not fit the spec, or one is given twice.
        """
        check_type("spec", spec, StateSpec, "a StateSpec")
        tensors, allocations = stand_ins(arrays)
        return cls._make(spec, rank, as_tuple("arrays", tensors), allocations, arrays)

    @classmethod
    def from_torch(cls, cache: StateCache) -> "JaxStateCache":
        """Return the memory of a torch cache with no copy, as `JaxCache.from_torch` does."""
        check_type("cache", cache, StateCache, "a StateCache")
        allocations = Allocations(itertools.chain(*cache.tensors))
        owner = allocations.lent_by(cache)
        shared = cls._make(cache.spec, cache.rank, cache.tensors, allocations, owner.arrays)
        return shared._owned_by([owner])

    def to_torch(self) -> StateCache:
        """Return this cache's memory for torch to read, as `JaxCache.to_torch` does."""
        memories = list(map(dlpack.to_torch, self.leaves))
        tensors = [tuple(view.within(memories) for view in layer) for layer in self._static.views]
        return StateCache.adopt(self.spec, tensors, rank=self.rank)

    @property
    def held_sections(self) -> Mapping[int, Cache[Any]]:
        return self._held

    @cached_property
    def _held(self) -> Mapping[int, Cache[Any]]:  # type: ignore[override]
        sections = zip(self.spec.section_specs, self._static.regions, strict=True)
        return {
            index: Cache(
                spec, self.rank, self.num_blocks, regions, scale_table(spec, self.rank, 1, 1)
            )
            for index, (spec, regions) in enumerate(sections)
        }

    def _hold(self, static: _StaticState, arrays: Any) -> None:
        super()._hold(static, arrays)
        self.spec, self.rank, self.num_blocks = static.spec, static.rank, static.num_blocks

    @classmethod
    def _make(
        cls,
        spec: StateSpec,
        rank: int,
        tensors: StateTensors,
        allocations: Allocations,
        arrays: Any,
    ) -> "JaxStateCache":
        rank = spec.section_specs[0].check_rank(rank)
        if not spec.section_specs[0].stage_layers(rank):
            raise AltKVError(f"the pipeline stage of rank {rank} has none of this spec's layers")
        layers = [section_views(spec, rank, pair) for pair in tensors]
        sections = [
            view_regions(
                [views[index] for views in layers],
                "BNHD",
                layout=Layout.parse(section.layout),
                shape=section.shape(1, rank),
                dtype=torch_dtype(section.dtype),
            )
            for index, section in enumerate(spec.section_specs)
        ]
        if len({section.num_blocks for section in sections}) > 1:
            raise AltKVError("the conv and SSM states must have one number of blocks")
        leaves = jax.tree.leaves(arrays)
        static = _StaticState(
            spec=spec,
            rank=rank,
            num_blocks=sections[0].num_blocks,
            regions=tuple(allocations.numbered(section.regions) for section in sections),
            views=tuple(tuple(_View.of(one, allocations) for one in pair) for pair in tensors),
            kinds=kinds_of(leaves),
            chip=chip_of(device_of(leaves)),
        )
        return cls(static, arrays)

    def __repr__(self) -> str:
        return f"JaxStateCache({self.spec}, rank={self.rank}, num_blocks={self.num_blocks})"
