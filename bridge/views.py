"""Describe an engine's own tensors from their real strides and a declared meaning for each axis."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, pairwise
from typing import NamedTuple, TypeAlias

import torch

from altkv.core.layout import PACKED, Axis, Layout, Region, Shape, Strides
from altkv.core.layout.footprint import Footprint, any_share_bytes, footprints
from altkv.core.validate import check_type
from altkv.errors import AltKVError

EngineTensors: TypeAlias = (
    torch.Tensor | Sequence[torch.Tensor] | Sequence[tuple[torch.Tensor, torch.Tensor]]
)


class Views(NamedTuple):
    """An engine's tensors as a region for each part, and the blocks that they have room for."""

    regions: tuple[Region[torch.Tensor], ...]
    num_blocks: int


def view_regions(
    tensors: EngineTensors, axes: str | None, *, layout: Layout, shape: Shape, dtype: torch.dtype
) -> Views:
    """Describe an engine's tensors, without copying them.

    Args:
        tensors, axes: As for `PagedCache.adopt`.
        layout: Their strides must agree with it, though they may leave gaps.
        shape: The sizes of one block of a block table. The tensors hold any number of those.
        dtype: Of a stored value. Tensors of bytes are reinterpreted.

    Raises:
        AltKVError: The tensors do not fit, or two layers or parts overlap in memory.
    """
    if layout.name in PACKED:
        return _packed_regions(tensors, axes, layout, shape, dtype)
    axes = _check_axes(axes)
    layers = _split_layers(tensors, axes, layout, len(shape.widths))
    parts = _split_parts(layers, axes.replace("L", ""), shape)
    axes = axes.replace("L", "").replace("K", "").replace("C", "D")

    first = parts[0][0]
    num_blocks = first.shape[axes.index("B")]
    if num_blocks < shape.blocks:
        raise AltKVError(f"the tensors have no blocks: axis B of {axes} has size {num_blocks}")
    regions = []
    for number, (views, width) in enumerate(zip(parts, shape.widths, strict=True)):
        name = "KV"[number] if len(parts) <= 2 else f"plane {number}"
        sizes = {"B": num_blocks, "N": shape.block_size, "H": shape.heads, "D": width}
        if "H" not in axes and shape.heads > 1:
            raise AltKVError(f"this rank holds {shape.heads} heads, so the axes must include H")
        for layer, view in enumerate(views):
            _check_view(f"{name} of layer {layer}", view, axes, sizes, views[0], first.device)
        memories = tuple(_as_dtype(view, dtype) for view in views)
        regions.append(Region(memories, (0,) * len(views), _strides(views[0], axes)))

    _check_disjoint(regions, num_blocks)
    return Views(tuple(regions), num_blocks // shape.blocks)


def layer_tensors(tensors: EngineTensors, axes: str | None) -> list[tuple[torch.Tensor, ...]]:
    """Of `tensors`, which `view_regions` has accepted, return those that each layer lies in."""
    entries = _entries(tensors)
    layer_axis = (axes or "").upper().find("L")
    if layer_axis < 0:
        return entries
    return [entry for entry in entries for _ in range(min(t.shape[layer_axis] for t in entry))]


def region_footprints(
    regions: Sequence[Region[torch.Tensor]], num_blocks: int, block_size: int
) -> list[Footprint]:
    """Return the bytes that `regions` take up, with `num_blocks` blocks of `block_size` tokens."""
    result = []
    for memories, offsets, strides in regions:
        itemsize = memories[0].element_size()
        starts = [
            memory.data_ptr() + offset * itemsize
            for memory, offset in zip(memories, offsets, strict=True)
        ]
        result += footprints(
            starts, strides, itemsize=itemsize, num_blocks=num_blocks, block_size=block_size
        )
    return result


def _packed_regions(
    tensors: EngineTensors, axes: str | None, layout: Layout, shape: Shape, dtype: torch.dtype
) -> Views:
    """The layout fixes each dimension and each stride but that of the blocks."""
    pages = layout.page_shapes(shape)
    entries = _entries(tensors)
    wanted = " and ".join(f"[blocks, {', '.join(map(str, page))}]" for page in pages)
    remedy = f"layout {layout.name} takes, for each of {shape.layers} layers, {wanted}"
    if axes is not None or [len(entry) for entry in entries] != [len(pages)] * shape.layers:
        raise AltKVError(f"{remedy}, and no axes")
    parts = list(zip(*entries, strict=True))
    first = entries[0][0]
    for views, page in zip(parts, pages, strict=True):
        for view in views:
            fits = view.shape == (*first.shape[:1], *page) and len(view) >= shape.blocks
            if not fits or view.device != first.device:
                raise AltKVError(f"{remedy} on one device, not {list(view.shape)} on {view.device}")
            apart = len(view) == 1 or views[0].stride(0) == view.stride(0) >= view[0].numel()
            if not (apart and view[0].is_contiguous()):
                raise AltKVError(
                    f"a tensor has strides {view.stride()}, but in layout {layout.name} a block is "
                    "contiguous, and blocks lie equally far apart in every layer"
                )

    regions = []
    for number, (offsets, strides) in enumerate(layout.dense(shape._replace(layers=1))):
        # K and V are either tensors of their own, or lie at different offsets in one.
        views = parts[number] if layout.separates_kv else parts[0]
        offset = 0 if layout.separates_kv else offsets[0]
        memories = tuple(_as_dtype(view, dtype) for view in views)
        strides = replace(strides, block=views[0].stride(0) if len(first) > 1 else 0)
        regions.append(Region(memories, (offset,) * shape.layers, strides))
    _check_disjoint(regions, len(first))
    return Views(tuple(regions), len(first) // shape.blocks)


def _check_disjoint(regions: Sequence[Region[torch.Tensor]], num_blocks: int) -> None:
    if regions[0].memories[0].is_meta:  # which has no addresses
        return
    if any_share_bytes(region_footprints(regions, num_blocks, regions[0].strides.token.size)):
        raise AltKVError(
            "two layers or parts are the same memory, wholly or in part, so one would overwrite "
            "the other: give each bytes of its own"
        )


def _entries(tensors: EngineTensors) -> list[tuple[torch.Tensor, ...]]:
    given = [tensors] if isinstance(tensors, torch.Tensor) else tensors
    check_type("tensors", given, Sequence, "a tensor, or a list with an entry for each layer")
    entries = [tuple(entry) if isinstance(entry, tuple | list) else (entry,) for entry in given]
    for tensor in chain(*entries):
        check_type("each entry of tensors", tensor, torch.Tensor, "a torch tensor")
    return entries


def _check_axes(axes: str | None) -> str:
    example = (
        "name the dimensions of each tensor in order, such as axes='BHNC' for vLLM's "
        "[blocks, heads, block size, K and V channels]"
    )
    if not isinstance(axes, str):
        raise AltKVError(f"a shape does not say what its dimensions mean: {example}")
    letters = axes.upper().replace("C", "KD")
    if len(set(letters)) < len(letters) or not set("BND") <= set(letters) <= set("LBHNKD"):
        raise AltKVError(f"cannot read axes={axes!r}: {example}")
    return axes.upper()


def _split_layers(
    tensors: EngineTensors, axes: str, layout: Layout, parts: int
) -> list[tuple[torch.Tensor, ...]]:
    """For each layer, its one tensor or its pair of K and V tensors."""
    entries = _entries(tensors)
    joined = "K" in axes or "C" in axes or parts == 1
    for entry in entries:
        if len(entry) != (1 if joined else parts):
            apart = "a (key, value) pair" if parts == 2 else f"a tensor for each of {parts} planes"
            wanted = "one tensor" if joined else f"{apart}, as it has neither K nor C"
            raise AltKVError(f"axes={axes!r} describes {wanted}, but an entry has {len(entry)}")
        for tensor in entry:
            if tensor.dim() != len(axes):
                raise AltKVError(
                    f"axes={axes!r} names {len(axes)} dimensions, "
                    f"but a tensor has shape {tuple(tensor.shape)}"
                )
            _check_order(tensor, axes, layout)
    if "L" not in axes:
        return entries
    return [
        layer
        for entry in entries
        for layer in zip(*(tensor.unbind(axes.index("L")) for tensor in entry), strict=False)
    ]


def _split_parts(
    layers: list[tuple[torch.Tensor, ...]], axes: str, shape: Shape
) -> list[tuple[torch.Tensor, ...]]:
    """Every layer's K, then every layer's V."""
    if len(layers) != shape.layers:
        raise AltKVError(f"the spec has {shape.layers} layers, but the tensors have {len(layers)}")
    for letter, size in (("K", len(shape.widths)), ("C", sum(shape.widths))):
        if letter not in axes:
            continue
        dim = axes.index(letter)
        for (tensor,) in layers:
            if tensor.shape[dim] != size:
                raise AltKVError(
                    f"axis {letter} of {axes} must have size {size}, "
                    f"but a layer has shape {tuple(tensor.shape)}"
                )
        layers = [
            tensor.unbind(dim) if letter == "K" else tensor.split_with_sizes(shape.widths, dim)
            for (tensor,) in layers
        ]
    return list(zip(*layers, strict=True))


def _check_order(tensor: torch.Tensor, axes: str, layout: Layout) -> None:
    """Refuse strides that overlap or that contradict the layout. Axes of size 1 say nothing."""
    dims = zip(tensor.stride(), tensor.shape, axes, strict=True)
    inner_first = sorted(dim for dim in dims if dim[1] > 1)
    extent = 1
    for stride, size, letter in inner_first:
        if stride < extent:
            raise AltKVError(
                f"axis {letter} overlaps another in a tensor of shape {tuple(tensor.shape)} and "
                f"strides {tensor.stride()}: a cache cannot be a broadcast view"
            )
        extent += (size - 1) * stride
    order = "".join(letter for _, _, letter in reversed(inner_first))
    declared_depths = map(layout.orders[0].index, order.replace("C", "KD"))
    if any(outer > inner for outer, inner in pairwise(declared_depths)):
        raise AltKVError(
            f"the spec declares layout {layout.name}, but with axes={axes!r} the strides "
            f"{tensor.stride()} lie in the order {order}: correct the layout or the axes"
        )


def _check_view(
    name: str,
    view: torch.Tensor,
    axes: str,
    sizes: dict[str, int],
    first: torch.Tensor,
    device: torch.device,
) -> None:
    expected = tuple(sizes[letter] for letter in axes)
    if view.shape != expected:
        raise AltKVError(
            f"{name} has sizes {tuple(view.shape)} for the axes {axes}, but the spec needs "
            f"{expected}: check kv_heads, tp, block_size, kernel_block and head_dim"
        )
    if view.device != device:
        raise AltKVError(f"{name} is on {view.device} and layer 0 on {device}: use one device")
    if _strides(view, axes) != _strides(first, axes):
        raise AltKVError(
            f"{name} has strides {view.stride()} and layer 0 has {first.stride()}: "
            "adopt layers that differ as separate caches"
        )


def _strides(view: torch.Tensor, axes: str) -> Strides:
    return strides_of(view.shape, view.stride(), axes)


def strides_of(shape: Sequence[int], strides: Sequence[int], axes: str) -> Strides:
    """Describe one part of one layer, whose dimensions are B, N, D and perhaps H, in any order."""
    # The stride of an axis of size 1 is arbitrary, and an odd one would spoil vectorisation.
    dims = {"H": Axis(1, 0)} | {
        letter: Axis(size, stride if size > 1 else 0)
        for letter, size, stride in zip(axes, shape, strides, strict=True)
    }
    return Strides(dims["B"].stride, dims["N"], dims["H"], dims["D"])


def _as_dtype(view: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Only bytes are reinterpreted: engines keep fp8 in uint8, and inline scales in int8."""
    as_bytes = torch.uint8 in (view.dtype, dtype) and view.element_size() == dtype.itemsize
    if view.dtype != dtype and not as_bytes:
        raise AltKVError(
            f"the spec has dtype {dtype}, but a tensor is {view.dtype}: declare the real dtype"
        )
    return view.detach().view(dtype)
