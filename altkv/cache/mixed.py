"""One rank's caches for a model whose layers differ."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch

from altkv.cache.aliasing import SharedMemory, check_groups_apart, find_shared_memory
from altkv.cache.base import Cache, SectionedCache
from altkv.cache.paged import PagedCache, cache_footprints, check_device
from altkv.cache.state import StateCache
from altkv.cache.tables import Blocks, Tables
from altkv.core.groups import MixedSpec, StateSpec, has_layers, sections_of
from altkv.core.layout.footprint import Footprint
from altkv.core.spec import CacheSpec
from altkv.core.validate import as_tuple, check_type
from altkv.errors import AltKVError

Group: TypeAlias = PagedCache | StateCache | CacheSpec | StateSpec


class MixedCache(SectionedCache):
    """One rank's caches for a model whose layers differ. A request has a table for each group.

    The groups may lie in one buffer, as vLLM's do. Tables that would make two of them write the
    same bytes are then refused.

    Args:
        groups: A `PagedCache` or a `StateCache` for each group. For a group of which this rank's
            pipeline stage has no layer, give its spec.
        rank, device: Needed only if the stage has no cache. It still takes part in transfers.

    Attributes:
        spec: The `MixedSpec` of the groups.
        rank, device: Those of every group.

    Raises:
        AltKVError: The groups cannot be one rank's.
    """

    spec: MixedSpec

    def __init__(
        self,
        groups: Sequence[Group],
        *,
        rank: int | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        self.groups = as_tuple("groups", groups)
        caches = [group for group in self.groups if not isinstance(group, CacheSpec | StateSpec)]
        is_placed = caches or (rank is not None and device is not None)
        if not is_placed or not all(isinstance(one, PagedCache | StateCache) for one in caches):
            raise AltKVError(
                "groups must list this rank's PagedCache or StateCache for each group, and at "
                "least one unless rank and device are given (JAX's caches go in a JaxMixedCache)"
            )
        self.spec = MixedSpec([_spec_of(group) for group in self.groups])
        locations = {(cache.rank, cache.device) for cache in caches}
        if rank is not None or device is not None:
            given_rank = caches[0].rank if rank is None else self.sections[0].spec.check_rank(rank)
            given_device = caches[0].device if device is None else _with_index(device)
            locations.add((given_rank, given_device))
        if len(locations) > 1:
            raise AltKVError(f"the groups must be of one rank and on one device, not {locations}")
        self.rank, self.device = locations.pop()
        self._caches = caches

        self._held_sections: dict[int, Cache[Any]] = {}
        first_section = 0
        for number, group in enumerate(self.groups):
            if isinstance(group, SectionedCache):
                for index, held in group.held_sections.items():
                    self._held_sections[first_section + index] = held
            elif has_layers(group, self.rank):
                raise AltKVError(f"rank {self.rank} has layers of group {number}: give their cache")
            first_section += len(sections_of(_spec_of(group)))
        self._shared = (self.check_memory(), self._find_shared_memory())

    @classmethod
    def allocate(
        cls, spec: MixedSpec, rank: int = 0, *, num_blocks: int, device: str | torch.device = "cpu"
    ) -> "MixedCache":
        """Allocate `num_blocks` zeroed blocks for each group of `rank`. Every scale is 1.

        Raises:
            AltKVError: An argument is invalid, or the device has too little memory.
        """
        check_type("spec", spec, MixedSpec, "a MixedSpec")

        def allocate_group(group: CacheSpec | StateSpec) -> Group:
            if not has_layers(group, rank):
                return group
            if isinstance(group, StateSpec):
                return StateCache.allocate(group, rank, num_blocks=num_blocks, device=device)
            return PagedCache.allocate(group, rank, num_blocks=num_blocks, device=device)

        return cls([allocate_group(group) for group in spec.groups], rank=rank, device=device)

    @property
    def held_sections(self) -> Mapping[int, Cache[Any]]:
        return self._held_sections

    def check_memory(self) -> int:
        return sum([cache.check_memory() for cache in self._caches])

    def tables(
        self, name: str, blocks: Blocks, tokens: range, *, written: bool, with_tail: bool = False
    ) -> Tables:
        tables = super().tables(name, blocks, tokens, written=written, with_tail=with_tail)
        if written and self._shared[1]:
            self._check_groups_apart(name, tables)
        return tables

    def _find_shared_memory(self) -> dict[tuple[int, int], SharedMemory]:
        footprints: list[list[Footprint]] = [[] for _ in self.sections]
        for index, held in self._held_sections.items():
            footprints[index] = cache_footprints(held, held.holding)
        return find_shared_memory(footprints)

    def _check_groups_apart(self, name: str, tables: Tables) -> None:
        moves = self.check_memory()
        if moves != self._shared[0]:
            self._shared = (moves, self._find_shared_memory())
        check_groups_apart(name, tables, self._shared[1])


def _with_index(device: str | torch.device) -> torch.device:
    """Return the device as its tensors name it: "cuda" becomes the current GPU."""
    return torch.empty(0, device=check_device(device)).device


def _spec_of(group: Group) -> CacheSpec | StateSpec:
    return group if isinstance(group, CacheSpec | StateSpec) else group.spec
