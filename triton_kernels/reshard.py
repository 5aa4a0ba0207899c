"""Tokens from one cache to another, every layer in one launch. It also packs and unpacks."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from altkv.layout import Region
from altkv.triton_kernels.addressing import as_bits, tile_offsets
from altkv.triton_kernels.launch import launch, pointer
from altkv.triton_kernels.tiles import reshard_tile

VECTOR_BYTES = 16


@triton.jit(
    do_not_specialize=["num_rows"], do_not_specialize_on_alignment=["src_slots", "dst_slots"]
)
def reshard_kernel(
    src: tl.tensor,
    dst: tl.tensor,
    starts: tl.tensor,  # [src/dst, part, layer]: offsets from `src` and `dst`, in units of ALIGN
    src_slots: tl.tensor,
    dst_slots: tl.tensor,
    num_rows: tl.int32,
    SRC: tl.constexpr,
    DST: tl.constexpr,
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
    src_slot = tl.load(src_slots + token, mask=present, other=0)
    dst_slot = tl.load(dst_slots + token, mask=present, other=0)
    source = as_bits(src) + tile_offsets(src_slot, head, channel, SRC)
    target = as_bits(dst) + tile_offsets(dst_slot, head, channel, DST)

    for part in tl.static_range(PARTS):
        src_start = tl.load(starts + part * layers + layer) * ALIGN
        dst_start = tl.load(starts + (PARTS + part) * layers + layer) * ALIGN
        tl.store(target + dst_start, tl.load(source + src_start, mask=mask), mask=mask)


def reshard(
    src: Sequence[Region[torch.Tensor]],
    src_slots: torch.Tensor,
    dst: Sequence[Region[torch.Tensor]],
    dst_slots: torch.Tensor,
) -> None:
    # Parts with the same strides, as K and V usually are, share a launch.
    groups: dict[object, list[int]] = {}
    for part, (source, target) in enumerate(zip(src, dst, strict=True)):
        groups.setdefault((source.strides, target.strides), []).append(part)
    for parts in groups.values():
        _launch([src[part] for part in parts], src_slots, [dst[part] for part in parts], dst_slots)


def _launch(
    src: Sequence[Region[torch.Tensor]],
    src_slots: torch.Tensor,
    dst: Sequence[Region[torch.Tensor]],
    dst_slots: torch.Tensor,
) -> None:
    strides, memory, device = src[0].strides, src[0].memories[0], src_slots.device
    itemsize, width = memory.element_size(), strides.channel.size
    starts = _starts(src) + _starts(dst)
    align = math.gcd(VECTOR_BYTES // itemsize, *starts)
    table = torch.tensor([start // align for start in starts], pin_memory=device.type == "cuda")

    num_rows = src_slots.shape[0] * strides.head.size
    tile = reshard_tile(num_rows, width, itemsize, device)
    launch(
        reshard_kernel,
        (*tile.grid(num_rows, width), len(src[0].memories)),
        device,
        src=pointer(memory),
        dst=pointer(dst[0].memories[0]),
        starts=table.to(device, non_blocking=True),
        src_slots=src_slots,
        dst_slots=dst_slots,
        num_rows=num_rows,
        SRC=strides,
        DST=dst[0].strides,
        PARTS=len(src),
        ALIGN=align,
        ROWS=tile.rows,
        CHANNELS=tile.channels,
        num_warps=tile.warps,
    )


def _starts(regions: Sequence[Region[torch.Tensor]]) -> list[int]:
    """Where each part and layer starts, from the first memory, even in another allocation."""
    first = regions[0].memories[0]
    origin, itemsize = first.data_ptr(), first.element_size()
    return [
        offset if memory is first else offset + (memory.data_ptr() - origin) // itemsize
        for region in regions
        for memory, offset in zip(region.memories, region.offsets, strict=True)
    ]
