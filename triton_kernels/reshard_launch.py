"""The host's side of a reshard: what is prepared once, and the launch of each move."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from altkv.core.layout import Axis, Conversion, Region, Slots, Strides
from altkv.triton_kernels.completion import TOTAL, WORD_BYTES, Batch, Completion, PinnedArgsPool
from altkv.triton_kernels.floats import CastSpec, float_format
from altkv.triton_kernels.launch import launch, pointer, relaunch
from altkv.triton_kernels.reshard_kernel import reshard_kernel
from altkv.triton_kernels.tiles import casts_fp8, reshard_tile

VECTOR_BYTES = 16  # in the widest load
NARROW_BYTES = 512  # a longer row loses little to the sectors at its ends

# A relaunch is positional. The kernel takes its two memories, then these, then its constants.
_TABLE_NAMES = "starts", "src_blocks", "dst_blocks", "scales", "total", "position"
_COUNT_NAMES = "src_skipped", "dst_skipped", "num_rows", "num_dst_rows", "src_step", "dst_step"
# Constants are compiled in, so their names can hold their places.
_CONSTANTS = reshard_kernel.arg_names[2 + len(_TABLE_NAMES) + len(_COUNT_NAMES) :]

Regions: TypeAlias = Sequence[Region[torch.Tensor]]
# A tensor on the device, and the element at which a table begins in it. That is 0 unless the
# tensor is int64. Slicing the tensor instead would take the host microseconds.
DeviceTable: TypeAlias = tuple[torch.Tensor, int]
# The kernel's `total` and `position`.
Sums: TypeAlias = tuple[DeviceTable, DeviceTable] | tuple[None, None]
_NO_SUMS = None, None


def reshard(
    src: Regions, dst: Regions, conversion: Conversion | None = None
) -> Callable[[Slots[Any], Slots[Any]], None]:
    """`altkv.backends.Kernels.reshard`."""
    launches = _launches(src, dst, conversion, packing=False, pads=False)
    launch_tables = [each.table for each in launches]
    device = src[0].memories[0].device

    def move(src_slots: Slots[Any], dst_slots: Slots[Any]) -> None:
        blocks = [src_slots.blocks[src_slots.used], dst_slots.blocks[dst_slots.used]]
        *tables, src_blocks, dst_blocks = _upload(launch_tables + blocks, device)
        for each, table in zip(launches, tables, strict=True):
            each.run(src_slots, dst_slots, table, src_blocks, dst_blocks, _NO_SUMS)

    return move


def tracked_reshard(
    src: Regions,
    dst: Regions,
    conversion: Conversion | None,
    pool: PinnedArgsPool,
    *,
    summed: Literal["src", "dst"] | None,
) -> Callable[[Slots[Any], Slots[Any], int, int], Completion | Batch]:
    """`altkv.backends.Tracker.reshard`. A move of no tokens only compiles the kernels."""
    launches = _launches(src, dst, conversion, packing=summed == "dst", pads=True)
    heads = src[0].strides.head.size
    # After its position, a move has each launch's table, the source's blocks and the destination's.
    launch_tables = np.concatenate([each.table for each in launches])
    lengths = [len(each.table) for each in launches]
    *table_starts, blocks_start = itertools.accumulate(lengths, initial=1)

    def move(
        src_slots: Slots[Any], dst_slots: Slots[Any], seed: int, first_token: int
    ) -> Completion | Batch:
        src_used = src_slots.blocks[src_slots.used]
        dst_used = dst_slots.blocks[dst_slots.used]

        def run(words: torch.Tensor, position: int) -> None:
            src_blocks = words, position + blocks_start
            dst_blocks = words, position + blocks_start + len(src_used)
            sums = ((words, TOTAL), (words, position)) if summed else _NO_SUMS
            for each, start in zip(launches, table_starts, strict=True):
                table = words, position + start
                each.run(src_slots, dst_slots, table, src_blocks, dst_blocks, sums)

        return pool.submit((launch_tables, src_used, dst_used), seed + first_token * heads, run)

    return move


def _launches(
    src: Regions, dst: Regions, conversion: Conversion | None, *, packing: bool, pads: bool
) -> list["_ReshardLaunch"]:
    """Parts with the same strides, as K and V usually are, share a launch."""
    groups: dict[tuple[Strides, Strides], list[int]] = {}
    for part, (source, target) in enumerate(zip(src, dst, strict=True)):
        groups.setdefault((source.strides, target.strides), []).append(part)
    return [
        _ReshardLaunch(src, dst, parts, conversion, packing=packing, pads=pads)
        for parts in groups.values()
    ]


class _ReshardLaunch:
    """One launch of a move, for some parts of a page, with all that no request changes.

    Args:
        packing: Whether the checksum is of what is stored, and not of what is loaded.
        pads: Whether the destination may have more slots than the source, which are then zeroed.

    Attributes:
        table: int64 words that each move must put on the device: the kernel's `starts`, and then
            its `scales` if it converts.
    """

    def __init__(
        self,
        src: Regions,
        dst: Regions,
        parts: list[int],
        conversion: Conversion | None,
        *,
        packing: bool,
        pads: bool,
    ) -> None:
        sources, targets = [src[p] for p in parts], [dst[p] for p in parts]
        joined = None if conversion else _join_at(parts, sources, targets)
        if joined:
            parts, sources, targets = parts[:1], [_joined(sources[0])], [_joined(targets[0])]
        source, target = sources[0], targets[0]
        src_memory, dst_memory = source.memories[0], target.memories[0]
        self._device = src_memory.device
        self._layers = len(source.memories)
        self._heads = source.strides.head.size
        self._width = source.strides.channel.size
        self._joined = bool(joined)
        self._one_head = _tokens_adjoin(source.strides) or _tokens_adjoin(target.strides)

        # The compiler widens a load only if it knows that every start is a multiple of the width.
        starts = _starts(sources) + _starts(targets)
        itemsize = max(src_memory.element_size(), dst_memory.element_size())
        align = math.gcd(VECTOR_BYTES // itemsize, *starts)
        self._vector = math.gcd(align, _vector(source), _vector(target))
        self.table = np.array(starts, dtype=np.int64) // align

        cast = None
        self._scales_start: int | None = None
        if conversion:
            # [part, layer and head, source/target], so each word is a pair of float32.
            scales = np.array(conversion.scales, np.float32).T.reshape(len(src), -1, 2)[parts]
            self._scales_start = len(self.table)
            self.table = np.concatenate([self.table, scales.flatten().view(np.int64)])
            cast = _cast_spec(src_memory, dst_memory, scales, packing)

        src_strides, src_step = _without_token_stride(source.strides)
        dst_strides, dst_step = _without_token_stride(target.strides)
        self._steps = src_step, dst_step
        self._compiled: dict[object, Any] = {}
        self._addresses = src_memory.data_ptr(), dst_memory.data_ptr()
        self._fixed = {
            "src": pointer(src_memory),
            "dst": pointer(dst_memory),
            "SRC": src_strides,
            "DST": dst_strides,
            "PARTS": tuple(parts),
            "JOINED": joined,
            "CAST": cast,
            "PACKING": packing and cast is not None,  # with no cast, the two sums are the same
            "PADS": pads,
            "ALIGN": align,
            "ONE_HEAD": self._one_head,
        }

    def run(
        self,
        src_slots: Slots[Any],
        dst_slots: Slots[Any],
        starts: DeviceTable,
        src_blocks: DeviceTable,
        dst_blocks: DeviceTable,
        sums: Sums,
    ) -> None:
        """Launch on the current stream. `starts` is where this launch's `table` now lies."""
        device = self._device
        num_rows = len(src_slots) * self._heads
        num_dst_rows = len(dst_slots) * self._heads
        # Where a tile has one head, each head's rows are tiled apart from the others'.
        head_groups = self._heads if self._one_head else 1
        group_rows = max(1, num_dst_rows // head_groups)
        tile = reshard_tile(
            group_rows, self._width, self._vector, self._one_head, self._joined, device
        )
        down, across = tile.grid(group_rows, self._width)
        grid = down * head_groups, across, self._layers

        scales = None
        if self._scales_start is not None:
            scales = starts[0], starts[1] + self._scales_start
        tables = starts, src_blocks, dst_blocks, scales, *sums  # as in `_TABLE_NAMES`
        skipped = src_slots.skipped, dst_slots.skipped
        counts = *skipped, num_rows, num_dst_rows, *self._steps  # as in `_COUNT_NAMES`
        block_sizes = src_slots.block_size, dst_slots.block_size
        variant = tile, block_sizes, src_blocks[0].dtype, dst_blocks[0].dtype, sums is _NO_SUMS

        compiled = self._compiled.get(variant)
        if compiled is not None:
            pointers = [table and table[0].data_ptr() + WORD_BYTES * table[1] for table in tables]
            relaunch(compiled, grid, device, *self._addresses, *pointers, *counts, *_CONSTANTS)
            return

        tensors = [table and table[0][table[1] :] for table in tables]
        varying: dict[str, Any] = dict(zip(_TABLE_NAMES, tensors, strict=True))
        varying.update(zip(_COUNT_NAMES, counts, strict=True))
        if scales:
            varying["scales"] = varying["scales"].view(torch.float32)
        self._compiled[variant] = launch(
            reshard_kernel,
            grid,
            device,
            **self._fixed,
            **varying,
            SRC_BLOCK_SIZE=src_slots.block_size,
            DST_BLOCK_SIZE=dst_slots.block_size,
            ROWS=tile.rows,
            CHANNELS=tile.channels,
            FLAT=tile.flat,
            num_warps=tile.warps,
        )


def _cast_spec(
    source: torch.Tensor, target: torch.Tensor, scales: npt.NDArray[np.float32], packing: bool
) -> CastSpec:
    """Choose how to convert between two memories. The last axis of `scales` is source/target."""
    # Where the chip's cast to fp8 is both stored and summed, the ptxas of CUDA 12.8 drops some of
    # the casts and stores a stray register. Rounding with integers avoids that.
    summed_fp8 = packing and target.element_size() == 1
    native = casts_fp8(source.device) and not summed_fp8
    old = float_format(source.dtype, native=native)
    new = float_format(target.dtype, native=native)
    multiplies, divides = (scales != 1).any((0, 1)).tolist()
    return CastSpec(old, new, multiplies, divides, same_format=old == new)


def _without_token_stride(strides: Strides) -> tuple[Strides, int]:
    """Return the strides to compile for, and the kernel's `step`.

    A chunk's blocks have one token each, and their stride grows with its layers. Only the alignment
    of that is compiled in, so a stream's bands share a kernel however many layers they have.
    """
    if strides.token.size > 1:
        return strides, 1
    unit = math.gcd(strides.block, VECTOR_BYTES)
    return replace(strides, block=unit, token=Axis(1, 0)), strides.block // unit


def _vector(region: Region[torch.Tensor]) -> int:
    """Return the longest run of channels that is adjacent and aligned in every row."""
    strides = region.strides
    token, channel = strides.token, strides.channel
    if channel.stride != 1 or region.memories[0].data_ptr() % VECTOR_BYTES:
        return 1
    steps = strides.block, strides.head.stride, token.stride, token.run_stride, channel.run_stride
    return math.gcd(channel.run or channel.size, *steps)


def _join_at(parts: list[int], sources: Regions, targets: Regions) -> int | None:
    """Return the width of two parts that are to move as one row, or None if they are not.

    A row that is not a whole number of the widest loads, such as int4's 68 bytes, ends within a
    sector of memory. Where V follows K on both sides, the two have loads of twice the width, and a
    flat tile stores them as one run. On an H100 that takes int4 from 73% of a copy to 92%.
    """
    width = sources[0].strides.channel.size
    row_bytes = width * sources[0].memories[0].element_size()
    is_narrow = row_bytes % VECTOR_BYTES in (4, 8, 12) and row_bytes < NARROW_BYTES
    if parts != [parts[0], parts[0] + 1] or not is_narrow:
        return None
    for regions in (sources, targets):
        starts, layers = _starts(regions), len(regions[0].memories)
        follows = [start + width for start in starts[:layers]] == starts[layers:]
        if not follows or regions[0].strides.channel != Axis(width, 1):
            return None
    return width


def _joined(first: Region[torch.Tensor]) -> Region[torch.Tensor]:
    """Return a part whose rows go on to the end of the next one's."""
    channel = Axis(2 * first.strides.channel.size, 1)
    return first._replace(strides=replace(first.strides, channel=channel))


def _tokens_adjoin(strides: Strides) -> bool:
    """Return whether a row is scattered, and only the same head's next tokens fill the gaps."""
    token, channel = strides.token, strides.channel
    scattered = channel.offset(channel.size - 1) > token.stride
    next_token_follows = token.stride == (channel.run or 1)
    return token.size >= 8 and scattered and next_token_follows


def _starts(regions: Regions) -> list[int]:
    """Return where each part and layer starts, from the first memory, even in other allocations."""
    first = regions[0].memories[0]
    origin, itemsize = first.data_ptr(), first.element_size()
    return [
        offset + (memory.data_ptr() - origin) // itemsize
        for region in regions
        for memory, offset in zip(region.memories, region.offsets, strict=True)
    ]


def _upload(tables: Sequence[Any], device: torch.device) -> list[DeviceTable]:
    """Send the tables that are NumPy's in one copy, which the host does not wait for.

    The others are tensors on the device already.
    """
    on_host = [table for table in tables if isinstance(table, np.ndarray)]
    *starts, size = itertools.accumulate(map(len, on_host), initial=0)
    joined = torch.empty(size, dtype=torch.int64, pin_memory=device.type == "cuda")
    np.concatenate(on_host, out=joined.numpy())
    sent = zip(itertools.repeat(joined.to(device, non_blocking=True)), starts)
    return [next(sent) if isinstance(table, np.ndarray) else (table, 0) for table in tables]
