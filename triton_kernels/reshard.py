"""Tokens from one cache to another, every layer in one launch. It also packs and unpacks."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from altkv.layout import Region, Slots
from altkv.triton_kernels.addressing import as_bits, tile_offsets
from altkv.triton_kernels.launch import launch, pointer
from altkv.triton_kernels.tiles import reshard_tile

VECTOR_BYTES = 16


@triton.jit
def load_slots(
    blocks: tl.tensor, position: tl.tensor, mask: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> tl.tensor:
    position = position.to(tl.int64)
    block = tl.load(blocks + position // BLOCK_SIZE, mask=mask, other=0)
    return block * BLOCK_SIZE + position % BLOCK_SIZE


# Nothing that varies from one request to the next is specialised on, so none causes a compile.
@triton.jit(
    do_not_specialize=["src_skipped", "dst_skipped", "num_rows"],
    do_not_specialize_on_alignment=["src_blocks", "dst_blocks"],
)
def reshard_kernel(
    src: tl.tensor,
    dst: tl.tensor,
    starts: tl.tensor,  # [src/dst, part, layer]: offsets from `src` and `dst`, in units of ALIGN
    src_blocks: tl.tensor,
    dst_blocks: tl.tensor,
    src_skipped: tl.int32,
    dst_skipped: tl.int32,
    num_rows: tl.int32,
    SRC: tl.constexpr,
    DST: tl.constexpr,
    SRC_BLOCK_SIZE: tl.constexpr,
    DST_BLOCK_SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    layer, layers = tl.program_id(2), tl.num_programs(2)
    token, head = row // SRC.head.size, row % SRC.head.size

    present = row < num_rows
    mask = present[:, None] & (channel < SRC.channel.size)[None, :]
    src_slot = load_slots(src_blocks, src_skipped + token, present, SRC_BLOCK_SIZE)
    dst_slot = load_slots(dst_blocks, dst_skipped + token, present, DST_BLOCK_SIZE)
    source = as_bits(src) + tile_offsets(src_slot, head, channel, SRC)
    target = as_bits(dst) + tile_offsets(dst_slot, head, channel, DST)

    for part in tl.static_range(PARTS):
        src_start = tl.load(starts + part * layers + layer) * ALIGN
        dst_start = tl.load(starts + (PARTS + part) * layers + layer) * ALIGN
        tl.store(target + dst_start, tl.load(source + src_start, mask=mask), mask=mask)


def reshard(
    src: Sequence[Region[torch.Tensor]], dst: Sequence[Region[torch.Tensor]]
) -> Callable[[Slots[Any], Slots[Any]], None]:
    # Parts with the same strides, as K and V usually are, share a launch.
    groups: dict[object, list[int]] = {}
    for part, (source, target) in enumerate(zip(src, dst, strict=True)):
        groups.setdefault((source.strides, target.strides), []).append(part)
    launches = [
        _Launch([src[p] for p in group], [dst[p] for p in group]) for group in groups.values()
    ]

    def move(src_slots: Slots[Any], dst_slots: Slots[Any]) -> None:
        for run in launches:
            run(src_slots, dst_slots)

    return move


class _Launch:
    def __init__(
        self, src: Sequence[Region[torch.Tensor]], dst: Sequence[Region[torch.Tensor]]
    ) -> None:
        self._memory, self._strides = src[0].memories[0], src[0].strides
        self._layers = len(src[0].memories)
        starts = _starts(src) + _starts(dst)
        align = math.gcd(VECTOR_BYTES // self._memory.element_size(), *starts)
        self._starts = np.array(starts, dtype=np.int64) // align
        self._vector = math.gcd(align, _vector(src[0]), _vector(dst[0]))
        self._fixed = {
            "src": pointer(self._memory),
            "dst": pointer(dst[0].memories[0]),
            "SRC": self._strides,
            "DST": dst[0].strides,
            "PARTS": len(src),
            "ALIGN": align,
        }

    def __call__(self, src_slots: Slots[Any], dst_slots: Slots[Any]) -> None:
        device, width = self._memory.device, self._strides.channel.size
        num_rows = len(src_slots) * self._strides.head.size
        tile = reshard_tile(num_rows, width, self._vector, device)
        starts, src_blocks, dst_blocks = _upload(
            [self._starts, src_slots.blocks[src_slots.used], dst_slots.blocks[dst_slots.used]],
            device,
        )
        launch(
            reshard_kernel,
            (*tile.grid(num_rows, width), self._layers),
            device,
            starts=starts,
            src_blocks=src_blocks,
            dst_blocks=dst_blocks,
            src_skipped=src_slots.skipped,
            dst_skipped=dst_slots.skipped,
            num_rows=num_rows,
            SRC_BLOCK_SIZE=src_slots.block_size,
            DST_BLOCK_SIZE=dst_slots.block_size,
            ROWS=tile.rows,
            CHANNELS=tile.channels,
            num_warps=tile.warps,
            **self._fixed,
        )


def _vector(region: Region[torch.Tensor]) -> int:
    """The longest run of channels that is adjacent and aligned in every row."""
    strides, channel = region.strides, region.strides.channel
    if channel.stride != 1 or channel.run or region.memories[0].data_ptr() % VECTOR_BYTES:
        return 1
    token = strides.token
    return math.gcd(
        channel.size, strides.block, strides.head.stride, token.stride, token.run_stride
    )


def _starts(regions: Sequence[Region[torch.Tensor]]) -> list[int]:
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
