"""One rank's caches in JAX arrays, for a model whose layers differ."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import jax

from altkv.cache.aliasing import SharedMemory, check_groups_apart, find_shared_memory
from altkv.cache.base import Cache
from altkv.cache.jax import JaxCache
from altkv.cache.jax_arrays import JaxRankCache, Kinds, device_of, kinds_of, rebound
from altkv.cache.jax_state import JaxStateCache
from altkv.cache.mixed import MixedCache
from altkv.cache.paged import PagedCache
from altkv.cache.state import StateCache
from altkv.cache.tables import Blocks, Tables
from altkv.core.groups import MixedSpec, StateSpec, has_layers, sections_of
from altkv.core.layout.footprint import Footprint, footprints
from altkv.core.spec import CacheSpec
from altkv.core.validate import as_tuple, check_int, check_type
from altkv.errors import AltKVError
from altkv.pallas_kernels import Chip

Group: TypeAlias = JaxCache | JaxStateCache | CacheSpec | StateSpec

ARRAY_SPACING = 1 << 56  # between the made-up addresses of two arrays


@dataclass(frozen=True)
class _StaticMixed:
    """All of a `JaxMixedCache` but its arrays."""

    spec: MixedSpec
    rank: int
    structures: tuple[Any, ...]  # each group's, as a pytree. A spec's is that of None
    positions: tuple[tuple[int, ...], ...]  # of each group's leaves among the cache's
    kinds: Kinds
    chip: Chip


@jax.tree_util.register_pytree_node_class
class JaxMixedCache(JaxRankCache):
    """What a `MixedCache` is to torch. It is a pytree, as a `JaxCache` is.

    Groups may have been adopted from the same arrays, as in vLLM's plan of a cache. Tables that
    would make two of them write the same bytes are then refused, unless `jit` traces them.

    Args:
        groups: A `JaxCache` or a `JaxStateCache` for each group. For a group of which this rank's
            pipeline stage has no layer, give its spec.
        rank: Needed only if the stage has no cache.

    Attributes:
        spec: The `MixedSpec` of the groups.
        rank: That of every group.
        arrays: A tuple of all the groups' arrays, each once.

    Raises:
        AltKVError: The groups cannot be one rank's.
    """

    spec: MixedSpec
    _static: _StaticMixed

    def __init__(self, groups: Sequence[Group], *, rank: int | None = None) -> None:
        groups = as_tuple("groups", groups)
        for group in groups:
            if not isinstance(group, Group):
                raise AltKVError(
                    "each group must be a JaxCache, a JaxStateCache or a spec, "
                    f"not a {type(group).__name__}"
                )
        given = [group if isinstance(group, JaxRankCache) else None for group in groups]
        caches = [cache for cache in given if cache]
        spec = MixedSpec([getattr(group, "spec", group) for group in groups])
        ranks = {cache.rank for cache in caches}
        if rank is not None:
            ranks.add(sections_of(spec)[0].spec.check_rank(rank))
        if len(ranks) != 1:
            raise AltKVError(
                f"the groups must be of one rank, not {sorted(ranks)}: if all are specs, give rank"
            )
        (rank,) = ranks
        for number, cache in enumerate(given):
            if cache is None and has_layers(spec.groups[number], rank):
                raise AltKVError(f"rank {rank} has layers of group {number}: give their cache")

        by_group = [cache.leaves if cache else [] for cache in given]
        leaves = {id(leaf): leaf for group in by_group for leaf in group}
        position = {key: number for number, key in enumerate(leaves)}
        arrays = tuple(leaves.values())
        device_of(arrays)  # refuses several
        static = _StaticMixed(
            spec=spec,
            rank=rank,
            structures=tuple(map(jax.tree.structure, given)),
            positions=tuple(tuple(position[id(leaf)] for leaf in group) for group in by_group),
            kinds=kinds_of(arrays),
            chip=caches[0]._static.chip if caches else "cpu",
        )
        self._hold(static, arrays)
        self._owned_by(owner for cache in caches for owner in cache._owners)

    @classmethod
    def allocate(
        cls, spec: MixedSpec, rank: int = 0, *, num_blocks: int, device: Any = None
    ) -> "JaxMixedCache":
        """Allocate `num_blocks` zeroed blocks for each group of `rank`. Every scale is 1.

        Raises:
            AltKVError: An argument is invalid, or the `jax.Device` has too little memory.
        """
        check_type("spec", spec, MixedSpec, "a MixedSpec")

        def allocate_group(group: Any) -> Group:
            kind = JaxStateCache if isinstance(group, StateSpec) else JaxCache
            if has_layers(group, rank):
                return kind.allocate(group, rank, num_blocks=num_blocks, device=device)
            return group  # type: ignore[no-any-return]

        return cls([allocate_group(group) for group in spec.groups], rank=rank)

    @classmethod
    def from_torch(cls, cache: MixedCache) -> "JaxMixedCache":
        """Return the memory of a torch cache with no copy, as `JaxCache.from_torch` does."""
        check_type("cache", cache, MixedCache, "a MixedCache")

        def lend(group: Any) -> Any:
            if isinstance(group, StateCache):
                return JaxStateCache.from_torch(group)
            return JaxCache.from_torch(group) if isinstance(group, PagedCache) else group

        return cls([lend(group) for group in cache.groups], rank=cache.rank)

    def to_torch(self) -> MixedCache:
        """Return this cache's memory for torch to read, as `JaxCache.to_torch` does."""
        groups = [one.to_torch() if hasattr(one, "arrays") else one for one in self.groups]
        return MixedCache(groups, rank=self.rank, device=None if self.arrays else "cpu")

    @property
    def groups(self) -> tuple[Any, ...]:
        """Each group's cache, or its spec if this rank has none of its layers."""
        caches = zip(self._groups_in(self.arrays), self.spec.groups, strict=True)
        return tuple(cache._owned_by(self._owners) if cache else spec for cache, spec in caches)

    def with_group(self, index: int, group: JaxCache | JaxStateCache) -> "JaxMixedCache":
        """Return this cache with a later state of `groups[index]`, such as `write` returned.

        Groups that share arrays with that one see the new ones too.

        Raises:
            AltKVError: `group` is not a later state of that group.
        """
        index = check_int("index", index, 0, len(self.spec.groups) - 1)
        leaves, structure = jax.tree.flatten(group)
        if not isinstance(group, JaxRankCache) or structure != self._static.structures[index]:
            raise AltKVError(f"group must be a later state of groups[{index}], not {group!r:.200}")
        owners = {id(owner): owner for owner in (*self._owners, *group._owners)}
        arrays = list(self.arrays)
        for position, leaf in zip(self._static.positions[index], leaves, strict=True):
            arrays[position] = leaf
        return self._holding_leaves(arrays)._owned_by(owners.values())

    @property
    def held_sections(self) -> Mapping[int, Cache[Any]]:
        return self._held

    def tables(
        self, name: str, blocks: Blocks, tokens: range, *, written: bool, with_tail: bool = False
    ) -> Tables:
        tables = super().tables(name, blocks, tokens, written=written, with_tail=with_tail)
        if written and self._shared:
            check_groups_apart(name, tables, self._shared)
        return tables

    def _hold(self, static: _StaticMixed, arrays: Any) -> None:
        super()._hold(static, arrays)
        self.spec, self.rank = static.spec, static.rank

    def _groups_in(self, arrays: Sequence[Any]) -> list[Any]:
        groups = zip(self._static.structures, self._static.positions, strict=True)
        return [jax.tree.unflatten(tree, [arrays[i] for i in at]) for tree, at in groups]

    def _numbered_sections(self) -> dict[int, Cache[int]]:
        sections, first_section = {}, 0
        groups = self._groups_in(range(len(self._static.kinds)))
        for spec, group, positions in zip(
            self.spec.groups, groups, self._static.positions, strict=True
        ):
            for index, held in group.held_sections.items() if group else ():
                sections[first_section + index] = rebound(held, positions)
            first_section += len(sections_of(spec))
        return sections

    @cached_property
    def _held(self) -> Mapping[int, Cache[Any]]:  # type: ignore[override]
        return self._numbered_sections()

    @cached_property
    def _shared(self) -> dict[tuple[int, int], SharedMemory]:
        if sum(map(len, self._static.positions)) == len(self._static.kinds):
            return {}
        by_section: list[list[Footprint]] = [[] for _ in self.sections]
        for index, held in self._numbered_sections().items():
            itemsize = held.spec.itemsize
            for arrays, offsets, strides in held.regions:
                by_section[index] += footprints(
                    [
                        a * ARRAY_SPACING + o * itemsize
                        for a, o in zip(arrays, offsets, strict=True)
                    ],
                    strides,
                    itemsize=itemsize,
                    num_blocks=held.num_blocks,
                    block_size=held.spec.block_size,
                )
        return find_shared_memory(by_section)

    def __repr__(self) -> str:
        return f"JaxMixedCache({self.spec}, rank={self.rank})"
