"""Caches of several sections: recurrent state, and models whose layers differ."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from altkv.cache.paged import (
    MAX_BLOCKS,
    Cache,
    PagedCache,
    allocate_bytes,
    check_device,
    torch_dtype,
)
from altkv.cache.tables import Blocks, Tables, read_table
from altkv.core.groups import MixedSpec, StateSpec, groups_of, has_layers, sections_of
from altkv.core.spec import CacheSpec
from altkv.core.validate import as_tuple, check_int, check_type
from altkv.errors import AltKVError

StateTensors: TypeAlias = Sequence[tuple[torch.Tensor, torch.Tensor]]


class StateCache:
    """One rank's recurrent state. Make one with `allocate` or `adopt`.

    Attributes:
        spec, rank, num_blocks, device: As for a `PagedCache`.
        tensors: `(conv, ssm)` for each of this rank's layers, to read and write directly.
    """

    def __init__(
        self, spec: StateSpec, rank: int, tensors: StateTensors, sections: Sequence[PagedCache]
    ) -> None:
        if len({(section.num_blocks, section.device) for section in sections}) > 1:
            raise AltKVError("the conv and SSM states must have one device and number of blocks")
        self.spec, self.rank, self.tensors, self.section_caches = spec, rank, tensors, sections
        self.num_blocks, self.device = sections[0].num_blocks, sections[0].device

    @classmethod
    def allocate(
        cls, spec: StateSpec, rank: int = 0, *, num_blocks: int, device: str | torch.device = "cpu"
    ) -> "StateCache":
        """Allocate zeroed state."""
        check_type("spec", spec, StateSpec, "a StateSpec")
        *convs, ssm = spec.section_specs
        outer = len(ssm.stage_layers(rank)), check_int("num_blocks", num_blocks, 1, MAX_BLOCKS)

        def zeros(dtype: str, *inner: int) -> torch.Tensor:
            kind, shape = torch_dtype(dtype), torch.Size((*outer, *inner))
            size = shape.numel() * kind.itemsize
            memory = allocate_bytes(size, check_device(device), remedy="use fewer blocks")
            return memory.view(kind).view(shape)

        sizes = {"N": spec.conv_rows, "D": sum(_channels(conv, rank) for conv in convs)}
        conv_states = zeros(spec.conv_dtype, *(sizes[axis] for axis in spec.conv_order))
        ssm_states = zeros(spec.ssm_dtype, len(ssm.heads(rank)), spec.ssm_width)
        return cls.adopt(spec, list(zip(conv_states, ssm_states, strict=True)), rank=rank)

    @classmethod
    def adopt(cls, spec: StateSpec, tensors: StateTensors, *, rank: int = 0) -> "StateCache":
        """Use an engine's own tensors, in place.

        Args:
            tensors: `(conv, ssm)` for each layer. `conv` is `[blocks, rows, channels]`, or with
                `conv_order="DN"`, `[blocks, channels, rows]`. `ssm` is `[blocks, heads, ...]`.
        """
        check_type("spec", spec, StateSpec, "a StateSpec")
        *convs, ssm = spec.section_specs
        channels = [_channels(conv, rank) for conv in convs]
        views: list[list[torch.Tensor]] = [[] for _ in range(len(convs) + 1)]
        for pair in (tensors := as_tuple("tensors", tensors)):
            kinds = [type(t).__name__ for t in as_tuple("each entry of tensors", pair)]
            if len(pair) != 2 or not all(isinstance(t, torch.Tensor) for t in pair):
                raise AltKVError(f"each entry of tensors must be (conv, ssm) tensors, not {kinds}")
            pieces = _conv_rows(spec, pair[0], sum(channels)).split_with_sizes(channels, 2)
            for found, piece, conv in zip(views, pieces, convs, strict=False):
                found.append(piece.unflatten(2, (-1, conv.head_dim)))
            views[-1].append(_ssm_rows(ssm, pair[1], len(ssm.heads(rank))))
        sections = [
            PagedCache.adopt(section, found, axes="BNHD", rank=rank)
            for section, found in zip((*convs, ssm), views, strict=True)
        ]
        return cls(spec, rank, tensors, sections)


def _channels(conv: CacheSpec, rank: int) -> int:
    return len(conv.heads(rank)) * conv.head_dim


def _conv_rows(spec: StateSpec, conv: torch.Tensor, channels: int) -> torch.Tensor:
    sizes = tuple({"N": spec.conv_rows, "D": channels}[axis] for axis in spec.conv_order)
    if conv.shape[1:] != sizes:
        raise AltKVError(
            f"a conv state has shape {tuple(conv.shape)}, but the spec needs [blocks, {sizes[0]}, "
            f"{sizes[1]}]: check conv_sections, conv_rows, conv_order and tp"
        )
    return conv if spec.conv_order == "ND" else conv.mT


def _ssm_rows(spec: CacheSpec, ssm: torch.Tensor, heads: int) -> torch.Tensor:
    width = spec.block_size * spec.head_dim
    fits = ssm.dim() > 2 and (ssm.shape[1], ssm.shape[2:].numel()) == (heads, width)
    if not fits or not ssm[:1, :1].is_contiguous():
        raise AltKVError(
            f"an SSM state has shape {tuple(ssm.shape)} and strides {ssm.stride()}, but the spec "
            f"needs [blocks, {heads}, ...] with {width} contiguous elements in each head"
        )
    return ssm.view(len(ssm), heads, spec.block_size, spec.head_dim).transpose(1, 2)


class MixedCache:
    """One rank's caches for a model whose layers differ. A request has a table for each group.

    Args:
        groups: A `PagedCache` or a `StateCache` for each group. For a group of which this rank's
            pipeline stage has no layer, give its spec. The stage must have a layer of some group.

    Attributes:
        spec: The `MixedSpec` of the groups.
    """

    def __init__(self, groups: Sequence[PagedCache | StateCache | CacheSpec | StateSpec]) -> None:
        self.groups = as_tuple("groups", groups)
        held = [group for group in self.groups if not isinstance(group, CacheSpec | StateSpec)]
        if not held or not all(isinstance(group, PagedCache | StateCache) for group in held):
            raise AltKVError(
                "groups must list this rank's PagedCache or StateCache for each group, and at "
                "least one (a JaxCache cannot be a group)"
            )
        self.spec = MixedSpec(
            [g if isinstance(g, CacheSpec | StateSpec) else g.spec for g in self.groups]
        )
        if len(places := {(group.rank, group.device) for group in held}) > 1:
            raise AltKVError(f"the groups must be of one rank and on one device, not {places}")
        self.rank, self.device = places.pop()
        for number, group in enumerate(self.groups):
            if isinstance(group, CacheSpec | StateSpec) and has_layers(group, self.rank):
                raise AltKVError(f"rank {self.rank} has layers of group {number}: give their cache")

    @classmethod
    def allocate(
        cls, spec: MixedSpec, rank: int = 0, *, num_blocks: int, device: str | torch.device = "cpu"
    ) -> "MixedCache":
        """Allocate `num_blocks` zeroed blocks for each group. Every scale is 1."""
        check_type("spec", spec, MixedSpec, "a MixedSpec")

        def group_of(group: Any) -> Any:
            kind = StateCache if isinstance(group, StateSpec) else PagedCache
            if not has_layers(group, rank):
                return group
            return kind.allocate(group, rank, num_blocks=num_blocks, device=device)

        return cls([group_of(group) for group in spec.groups])


AnyCache: TypeAlias = Cache[Any] | StateCache | MixedCache
TORCH_HELD = (PagedCache, StateCache, MixedCache)


class Sectioned:
    """Any cache, seen as its sections.

    Attributes:
        caches: By section, leaving out those of which this rank has no layer.
    """

    def __init__(self, cache: AnyCache, name: str = "cache") -> None:
        if not isinstance(cache, Cache | StateCache | MixedCache):
            raise AltKVError(
                f"{name} must be a PagedCache, a JaxCache, a StateCache or a MixedCache (wrap an "
                f"engine's tensors with PagedCache.adopt), not a {type(cache).__name__}"
            )
        self.rank, self.sections = cache.rank, sections_of(cache.spec)
        self._groups = len(groups_of(cache.spec)) if isinstance(cache, MixedCache) else None
        sections = itertools.chain(*map(_section_caches, getattr(cache, "groups", [cache])))
        self.caches: dict[int, Any] = {n: section for n, section in enumerate(sections) if section}

    def tables(
        self, name: str, blocks: Blocks, tokens: range, *, written: bool, with_tail: bool = False
    ) -> Tables:
        """Check a request's block table, or a mixed cache's list of them."""
        given: Any = blocks
        if self._groups and not (isinstance(blocks, list | tuple) and len(blocks) == self._groups):
            raise AltKVError(f"{name} must list a block table for each of {self._groups} groups")
        return {
            number: read_table(
                f"{name}[{section.group}]" if self._groups else name,
                given[section.group] if self._groups else given,
                tokens,
                section=section,
                rank=self.rank,
                num_blocks=self.caches[number].num_blocks,
                written=written,
                with_tail=with_tail,
            )
            for number, section in enumerate(self.sections)
            if number in self.caches
        }


def _section_caches(group: Any) -> Sequence[Cache[Any] | None]:
    if isinstance(group, CacheSpec | StateSpec):
        return [None] * len(sections_of(group))
    return group.section_caches if isinstance(group, StateCache) else [group]
