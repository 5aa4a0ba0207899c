"""One rank's recurrent state, as a section for each part of the conv state and for the SSM's."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import torch

from altkv.cache.aliasing import find_shared_memory
from altkv.cache.base import MAX_CACHE_BLOCKS, SectionedCache
from altkv.cache.paged import (
    PagedCache,
    allocate_bytes,
    cache_footprints,
    check_device,
    torch_dtype,
)
from altkv.cache.storage import StorageWatch
from altkv.core.groups import StateSpec
from altkv.core.spec import CacheSpec
from altkv.core.validate import as_tuple, check_int, check_type
from altkv.errors import AltKVError

StateTensors: TypeAlias = Sequence[tuple[torch.Tensor, ...]]


class StateCache(SectionedCache):
    """One rank's recurrent state. Make one with `allocate` or `adopt`.

    A request has one block of it. `reshard` and transfers move it; the engine computes it.

    Attributes:
        spec, rank, num_blocks, device: As for a `PagedCache`.
        tensors: `(conv, ssm)` for each of this rank's layers, to read and write directly. Where
            the spec has only one of the two, so has each tuple.
    """

    spec: StateSpec

    def __init__(
        self, spec: StateSpec, rank: int, tensors: StateTensors, sections: Sequence[PagedCache]
    ) -> None:
        if len({(section.num_blocks, section.device) for section in sections}) > 1:
            raise AltKVError("the conv and SSM states must have one device and number of blocks")
        if find_shared_memory([cache_footprints(section, section.holding) for section in sections]):
            raise AltKVError(
                "the conv and SSM states overlap in memory: give each bytes of its own"
            )
        self.spec = spec
        self.rank = sections[0].spec.check_rank(rank)
        self.tensors = tensors
        self.section_caches = sections
        self.num_blocks = sections[0].num_blocks
        self.device = sections[0].device
        self._storage_watch = StorageWatch(itertools.chain(*tensors))

    @classmethod
    def allocate(
        cls, spec: StateSpec, rank: int = 0, *, num_blocks: int, device: str | torch.device = "cpu"
    ) -> "StateCache":
        """Allocate `num_blocks` blocks of zeroed state for `rank`, on `device`.

        Raises:
            AltKVError: An argument is invalid, or the device has too little memory.
        """
        check_type("spec", spec, StateSpec, "a StateSpec")
        num_layers = len(spec.section_specs[0].stage_layers(rank))
        num_blocks = check_int("num_blocks", num_blocks, 1, MAX_CACHE_BLOCKS)
        states = []
        for dtype_name, block_shape in block_shapes(spec, rank):
            dtype = torch_dtype(dtype_name)
            shape = torch.Size((num_layers, num_blocks, *block_shape))
            size = shape.numel() * dtype.itemsize
            memory = allocate_bytes(size, check_device(device), remedy="use fewer blocks")
            states.append(memory.view(dtype).view(shape))
        return cls.adopt(spec, list(zip(*states, strict=True)), rank=rank)

    @classmethod
    def adopt(cls, spec: StateSpec, tensors: StateTensors, *, rank: int = 0) -> "StateCache":
        """Use an engine's own tensors, in place, as `PagedCache.adopt` does.

        Args:
            spec: The state of the whole engine.
            tensors: `(conv, ssm)` for each layer. `conv` is `[blocks, rows, channels]`, or with
                `conv_order="DN"`, `[blocks, channels, rows]`. `ssm` is `[blocks, heads, ...]`.
                Where the spec has only one of the two, give `(conv,)` or `(ssm,)`.
            rank: The rank whose layers and heads the tensors hold.

        Raises:
            AltKVError: The tensors do not fit the spec, or two of them overlap in memory.
        """
        check_type("spec", spec, StateSpec, "a StateSpec")
        tensors = as_tuple("tensors", tensors)
        layers = [section_views(spec, rank, pair) for pair in tensors]
        sections = [
            PagedCache.adopt(section, [views[index] for views in layers], axes="BNHD", rank=rank)
            for index, section in enumerate(spec.section_specs)
        ]
        return cls(spec, rank, tensors, sections)

    @property
    def held_sections(self) -> Mapping[int, PagedCache]:
        return dict(enumerate(self.section_caches))

    def check_memory(self) -> int:
        return self._storage_watch.check()


def block_shapes(spec: StateSpec, rank: int) -> list[tuple[str, tuple[int, int]]]:
    """Return the dtype and shape of one block of a rank's conv state, and then of its SSM state."""
    shapes = []
    if spec.conv_sections:
        shapes.append((spec.conv_dtype, _conv_shape(spec, sum(_conv_channels(spec, rank)))))
    if spec.ssm_heads:
        shapes.append((spec.ssm_dtype, (len(spec.section_specs[-1].heads(rank)), spec.ssm_width)))
    return shapes


def section_views(spec: StateSpec, rank: int, pair: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Cut one layer's tensors into a `[blocks, rows, heads, channels]` view for each section."""
    types = [type(entry).__name__ for entry in as_tuple("each entry of tensors", pair)]
    wanted = [name for name, has in (("conv", spec.conv_sections), ("ssm", spec.ssm_heads)) if has]
    if len(pair) != len(wanted) or not all(isinstance(entry, torch.Tensor) for entry in pair):
        raise AltKVError(
            f"each entry of tensors must be ({', '.join(wanted)}) tensors, not {types}"
        )
    views = []
    if spec.conv_sections:
        channels = _conv_channels(spec, rank)
        pieces = _conv_rows(spec, pair[0], sum(channels)).split_with_sizes(channels, 2)
        for piece, (_, width) in zip(pieces, spec.conv_sections, strict=True):
            views.append(piece.unflatten(2, (-1, width)))
    if spec.ssm_heads:
        ssm_spec = spec.section_specs[-1]
        views.append(_ssm_rows(ssm_spec, pair[-1], len(ssm_spec.heads(rank))))
    return views


def _conv_channels(spec: StateSpec, rank: int) -> list[int]:
    """Return the channels that a rank has of each conv section."""
    convs = spec.section_specs[: len(spec.conv_sections)]
    return [len(conv.heads(rank)) * conv.head_dim for conv in convs]


def _conv_shape(spec: StateSpec, channels: int) -> tuple[int, int]:
    return (spec.conv_rows, channels) if spec.conv_order == "ND" else (channels, spec.conv_rows)


def _conv_rows(spec: StateSpec, conv: torch.Tensor, channels: int) -> torch.Tensor:
    """View a conv state as `[blocks, rows, channels]`."""
    sizes = _conv_shape(spec, channels)
    if conv.shape[1:] != sizes:
        raise AltKVError(
            f"a conv state has shape {tuple(conv.shape)}, but the spec needs [blocks, {sizes[0]}, "
            f"{sizes[1]}]: check conv_sections, conv_rows, conv_order and tp"
        )
    return conv if spec.conv_order == "ND" else conv.mT


def _ssm_rows(spec: CacheSpec, ssm: torch.Tensor, heads: int) -> torch.Tensor:
    """View an SSM state as `[blocks, rows, heads, channels]`."""
    width = spec.block_size * spec.head_dim
    fits = ssm.dim() > 2 and (ssm.shape[1], ssm.shape[2:].numel()) == (heads, width)
    if not fits or not ssm[:1, :1].is_contiguous():
        raise AltKVError(
            f"an SSM state has shape {tuple(ssm.shape)} and strides {ssm.stride()}, but the spec "
            f"needs [blocks, {heads}, ...] with {width} contiguous elements in each head"
        )
    return ssm.view(len(ssm), heads, spec.block_size, spec.head_dim).transpose(1, 2)
