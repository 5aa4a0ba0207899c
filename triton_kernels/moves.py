"""The host's side of a reshard: what is prepared once, and the launch of each move."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from altkv.layout import Conversion, Region, Slots, Strides
from altkv.triton_kernels.floats import Cast, float_format
from altkv.triton_kernels.launch import launch, pointer, relaunch
from altkv.triton_kernels.reshard import reshard_kernel
from altkv.triton_kernels.tiles import casts_fp8, reshard_tile

VECTOR_BYTES = 16

Regions: TypeAlias = Sequence[Region[torch.Tensor]]


def reshard(
    src: Regions, dst: Regions, conversion: Conversion | None = None
) -> Callable[[Slots[Any], Slots[Any]], None]:
    launches = _launches(src, dst, conversion, packing=False)

    def move(src_slots: Slots[Any], dst_slots: Slots[Any]) -> None:
        for run in launches:
            run(src_slots, dst_slots)

    return move


def summing_reshard(
    src: Regions, dst: Regions, conversion: Conversion | None = None, *, packing: bool
) -> Callable[[Slots[Any], Slots[Any], int, int], torch.Tensor]:
    """`reshard`, whose moves also take a seed and a first token, and return their checksum.

    That is of the bits on the wire, which is `dst` when `packing` and `src` otherwise.
    """
    launches, heads = _launches(src, dst, conversion, packing=packing), src[0].strides.head.size

    def move(src_slots: Slots[Any], dst_slots: Slots[Any], seed: int, first: int) -> torch.Tensor:
        total: Any = np.array([0, (seed + first * heads) % (1 << 64)], np.uint64).view(np.int64)
        for run in launches:
            total = run(src_slots, dst_slots, total)
        summed: torch.Tensor = total[0]
        return summed

    return move


def _launches(
    src: Regions, dst: Regions, conversion: Conversion | None, *, packing: bool
) -> list["_Launch"]:
    """Parts with the same strides, as K and V usually are, share a launch."""
    groups: dict[object, list[int]] = {}
    for part, (source, target) in enumerate(zip(src, dst, strict=True)):
        groups.setdefault((source.strides, target.strides), []).append(part)
    return [_Launch(src, dst, parts, conversion, packing) for parts in groups.values()]


class _Launch:
    def __init__(
        self,
        src: Regions,
        dst: Regions,
        parts: list[int],
        conversion: Conversion | None,
        packing: bool,
    ) -> None:
        source, target = src[parts[0]], dst[parts[0]]
        self._memory, self._strides = source.memories[0], source.strides
        self._layers, memories = len(source.memories), (source.memories[0], target.memories[0])
        starts = _starts([src[p] for p in parts]) + _starts([dst[p] for p in parts])
        widest = max(*(memory.element_size() for memory in memories), 2 if conversion else 1)
        align = math.gcd(VECTOR_BYTES // widest, *starts)
        self._starts = np.array(starts, dtype=np.int64) // align
        self._vector = math.gcd(align, _vector(source), _vector(target))
        self._one_head = _tokens_adjoin(source.strides) or _tokens_adjoin(target.strides)
        self._scales, cast = None, None
        if conversion:
            scales = np.array(conversion[2:], np.float32).T.reshape(len(src), -1, 2)[parts]
            self._scales = scales.flatten().view(np.int64)  # to travel with the other tables
            # Where the chip's cast to fp8 is both stored and summed, the ptxas of CUDA 12.8 drops
            # some of the casts and stores a stray register. Rounding with integers avoids that.
            summed_fp8 = packing and memories[1].element_size() == 1
            native = casts_fp8(self._memory.device) and not summed_fp8
            old, new = (float_format(memory.dtype, native=native) for memory in memories)
            multiplies, divides = (scales != 1).any((0, 1)).tolist()
            cast = Cast(old, new, multiplies, divides, same_format=old == new)
        self._compiled: dict[object, Any] = {}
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

    def __call__(self, src_slots: Slots[Any], dst_slots: Slots[Any], total: Any = None) -> Any:
        """Returns `total`, which is now on the device."""
        device, width = self._memory.device, self._strides.channel.size
        heads = self._strides.head.size
        num_rows, apart = len(src_slots) * heads, heads if self._one_head else 1
        tile = reshard_tile(num_rows // apart, width, self._vector, self._one_head, device)
        down, across = tile.grid(num_rows // apart, width)
        tables = [slots.blocks[slots.used] for slots in (src_slots, dst_slots)]
        starts, scales, src_blocks, dst_blocks, total = _upload(
            [self._starts, self._scales, *tables, total], device
        )
        grid = down * apart, across, self._layers
        arguments = self._fixed | {
            "starts": starts,
            "src_blocks": src_blocks,
            "dst_blocks": dst_blocks,
            "scales": None if scales is None else scales.view(torch.float32),
            "total": total,
            "src_skipped": src_slots.skipped,
            "dst_skipped": dst_slots.skipped,
            "num_rows": num_rows,
            "SRC_BLOCK_SIZE": src_slots.block_size,
            "DST_BLOCK_SIZE": dst_slots.block_size,
            "ROWS": tile.rows,
            "CHANNELS": tile.channels,
        }
        sizes = src_slots.block_size, dst_slots.block_size
        variant = tile, sizes, src_blocks.dtype, dst_blocks.dtype, total is None
        if (compiled := self._compiled.get(variant)) is not None:
            relaunch(compiled, grid, device, *map(arguments.get, reshard_kernel.arg_names))
        else:
            self._compiled[variant] = launch(
                reshard_kernel, grid, device, num_warps=tile.warps, **arguments
            )
        return total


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


def _upload(tables: Sequence[Any], device: torch.device) -> list[torch.Tensor]:
    """Send the tables that are on the host in one copy, which the host does not wait for."""
    on_host = [table for table in tables if isinstance(table, np.ndarray)]
    sizes = [len(table) for table in on_host]
    joined = torch.empty(sum(sizes), dtype=torch.int64, pin_memory=device.type == "cuda")
    np.concatenate(on_host, out=joined.numpy())
    sent = iter(joined.to(device, non_blocking=True).split_with_sizes(sizes))
    return [next(sent) if isinstance(table, np.ndarray) else table for table in tables]
