"""The host's side of a reshard: what is prepared once, and the launch of each move."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import torch

from altkv.core.layout import Conversion, Region, Slots, Strides
from altkv.triton_kernels.completion import TABLES, TOTAL, Completion, PinnedArgsPool
from altkv.triton_kernels.floats import CastSpec, float_format
from altkv.triton_kernels.launch import launch, pointer, relaunch
from altkv.triton_kernels.reshard_kernel import reshard_kernel
from altkv.triton_kernels.tiles import casts_fp8, reshard_tile

VECTOR_BYTES = 16

# The kernel takes its two memories, then what varies from move to move, then its constants.
_VARYING, _CONSTANTS = reshard_kernel.arg_names[2:10], reshard_kernel.arg_names[10:]

Regions: TypeAlias = Sequence[Region[torch.Tensor]]
Table: TypeAlias = tuple[torch.Tensor, int]  # on the device, from that element of the tensor on


def reshard(
    src: Regions, dst: Regions, conversion: Conversion | None = None
) -> Callable[[Slots[Any], Slots[Any]], None]:
    launches, device = _launches(src, dst, conversion, packing=False), src[0].memories[0].device

    def move(src_slots: Slots[Any], dst_slots: Slots[Any]) -> None:
        blocks = [slots.blocks[slots.used] for slots in (src_slots, dst_slots)]
        *own, src_blocks, dst_blocks = _upload([run.table for run in launches] + blocks, device)
        for run, table in zip(launches, own, strict=True):
            run(src_slots, dst_slots, table, src_blocks, dst_blocks, None)

    return move


def tracked_reshard(
    src: Regions,
    dst: Regions,
    conversion: Conversion | None,
    courier: PinnedArgsPool,
    *,
    summed: Literal["src", "dst"] | None,
) -> Callable[[Slots[Any], Slots[Any], int, int], Completion]:
    """`reshard` for a transfer: its tables are on the host, and each move says when it is done.

    A move also takes a seed and a first token, for the checksum of the bits on the `summed` side.
    One of no tokens only compiles the kernels.
    """
    launches = _launches(src, dst, conversion, packing=summed == "dst")
    heads, own = src[0].strides.head.size, np.concatenate([run.table for run in launches])
    *places, end = itertools.accumulate([len(run.table) for run in launches], initial=TABLES)

    def move(src_slots: Slots[Any], dst_slots: Slots[Any], seed: int, first: int) -> Completion:
        tables = own, src_slots.blocks[src_slots.used], dst_slots.blocks[dst_slots.used]
        words = (parcel := courier.send(tables, seed + first * heads)).words
        rest = (words, end), (words, end + len(tables[1])), (words, TOTAL) if summed else None
        for run, place in zip(launches, places, strict=True):
            run(src_slots, dst_slots, (words, place), *rest)
        return courier.receipt(parcel)

    return move


def _launches(
    src: Regions, dst: Regions, conversion: Conversion | None, *, packing: bool
) -> list["_ReshardLaunch"]:
    """Parts with the same strides, as K and V usually are, share a launch."""
    groups: dict[object, list[int]] = {}
    for part, (source, target) in enumerate(zip(src, dst, strict=True)):
        groups.setdefault((source.strides, target.strides), []).append(part)
    return [_ReshardLaunch(src, dst, parts, conversion, packing) for parts in groups.values()]


class _ReshardLaunch:
    def __init__(
        self,
        src: Regions,
        dst: Regions,
        parts: list[int],
        conversion: Conversion | None,
        packing: bool,
    ) -> None:
        source, target = src[parts[0]], dst[parts[0]]
        self._device, self._strides = source.memories[0].device, source.strides
        self._layers, memories = len(source.memories), (source.memories[0], target.memories[0])
        starts = _starts([src[p] for p in parts]) + _starts([dst[p] for p in parts])
        widest = max(memory.element_size() for memory in memories)
        align = math.gcd(VECTOR_BYTES // widest, *starts)
        self.table, self._scales_at = np.array(starts, dtype=np.int64) // align, len(starts)
        self._vector = math.gcd(align, _vector(source), _vector(target))
        self._one_head = _tokens_adjoin(source.strides) or _tokens_adjoin(target.strides)
        cast = None
        if conversion:
            scales = np.array(conversion.scales, np.float32).T.reshape(len(src), -1, 2)[parts]
            self.table = np.concatenate([self.table, scales.flatten().view(np.int64)])
            # Where the chip's cast to fp8 is both stored and summed, the ptxas of CUDA 12.8 drops
            # some of the casts and stores a stray register. Rounding with integers avoids that.
            summed_fp8 = packing and memories[1].element_size() == 1
            native = casts_fp8(self._device) and not summed_fp8
            old, new = (float_format(memory.dtype, native=native) for memory in memories)
            multiplies, divides = (scales != 1).any((0, 1)).tolist()
            cast = CastSpec(old, new, multiplies, divides, same_format=old == new)
        self._compiled: dict[object, Any] = {}
        self._addresses = [memory.data_ptr() for memory in memories]
        self._fixed = {
            "src": pointer(memories[0]),
            "dst": pointer(memories[1]),
            "SRC": source.strides,
            "DST": target.strides,
            "PARTS": tuple(parts),
            "CAST": cast,
            "PACKING": packing and cast is not None,
            "ALIGN": align,
            "ONE_HEAD": self._one_head,
        }

    def __call__(
        self,
        src_slots: Slots[Any],
        dst_slots: Slots[Any],
        own: Table,
        src_blocks: Table,
        dst_blocks: Table,
        total: Table | None,
    ) -> None:
        """`own` is this launch's `table`."""
        device, width, heads = self._device, self._strides.channel.size, self._strides.head.size
        num_rows, apart = len(src_slots) * heads, heads if self._one_head else 1
        rows = max(1, num_rows // apart)
        tile = reshard_tile(rows, width, self._vector, self._one_head, device)
        down, across = tile.grid(rows, width)
        grid = down * apart, across, self._layers
        scales = (own[0], own[1] + self._scales_at) if self._fixed["CAST"] else None
        tables = own, src_blocks, dst_blocks, scales, total
        counts = src_slots.skipped, dst_slots.skipped, num_rows
        sizes = src_slots.block_size, dst_slots.block_size
        variant = tile, sizes, src_blocks[0].dtype, dst_blocks[0].dtype, total is None
        if (compiled := self._compiled.get(variant)) is not None:
            addresses = [table and table[0].data_ptr() + 8 * table[1] for table in tables]
            relaunch(compiled, grid, device, *self._addresses, *addresses, *counts, *_CONSTANTS)
            return
        tensors = [table and table[0][table[1] :] for table in tables]
        arguments: dict[str, Any] = dict(zip(_VARYING, (*tensors, *counts), strict=True))
        if scales:
            arguments["scales"] = arguments["scales"].view(torch.float32)
        self._compiled[variant] = launch(
            reshard_kernel,
            grid,
            device,
            **self._fixed,
            **arguments,
            SRC_BLOCK_SIZE=sizes[0],
            DST_BLOCK_SIZE=sizes[1],
            ROWS=tile.rows,
            CHANNELS=tile.channels,
            num_warps=tile.warps,
        )


def _vector(region: Region[torch.Tensor]) -> int:
    """The longest run of channels that is adjacent and aligned in every row."""
    strides, channel = region.strides, region.strides.channel
    if channel.stride != 1 or region.memories[0].data_ptr() % VECTOR_BYTES:
        return 1
    token = strides.token
    steps = strides.block, strides.head.stride, token.stride, token.run_stride, channel.run_stride
    return math.gcd(channel.run or channel.size, *steps)


def _tokens_adjoin(strides: Strides) -> bool:
    """Whether a row is scattered, and only the same head's next tokens fill the gaps."""
    token, channel = strides.token, strides.channel
    return token.size >= 8 and channel.offset(channel.size - 1) > token.stride == (channel.run or 1)


def _starts(regions: Regions) -> list[int]:
    """Where each part and layer starts, from the first memory, even in another allocation."""
    first = regions[0].memories[0]
    origin, itemsize = first.data_ptr(), first.element_size()
    return [
        offset + (memory.data_ptr() - origin) // itemsize
        for region in regions
        for memory, offset in zip(region.memories, region.offsets, strict=True)
    ]


def _upload(tables: Sequence[Any], device: torch.device) -> list[Table]:
    """Send the tables that are on the host in one copy, which the host does not wait for."""
    on_host = [table for table in tables if isinstance(table, np.ndarray)]
    *places, size = itertools.accumulate(map(len, on_host), initial=0)
    joined = torch.empty(size, dtype=torch.int64, pin_memory=device.type == "cuda")
    np.concatenate(on_host, out=joined.numpy())
    sent = zip(itertools.repeat(joined.to(device, non_blocking=True)), places)
    return [next(sent) if isinstance(table, np.ndarray) else (table, 0) for table in tables]
