"""New tokens into their slots, every part in one launch."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from altkv.layout import Region
from altkv.triton_kernels.addressing import as_bits, tile_offsets
from altkv.triton_kernels.floats import float_format, quantise, widen
from altkv.triton_kernels.launch import launch, pointer
from altkv.triton_kernels.tiles import casts_fp8, write_tile


@triton.jit
def load_rows(
    source: tl.tensor,
    strides: tl.tuple,
    token: tl.tensor,
    head: tl.tensor,
    channel: tl.tensor,
    present: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    mask = present[:, None] & (channel < S.channel.size)[None, :]
    row = token.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]
    offsets = row[:, None] + (channel.to(tl.int64) * strides[2])[None, :]
    return tl.load(as_bits(source) + offsets, mask=mask)


@triton.jit
def store_rows(
    bits: tl.tensor,
    start: tl.tensor,
    slot: tl.tensor,
    head: tl.tensor,
    channel: tl.tensor,
    real: tl.tensor,
    S: tl.constexpr,
) -> None:
    mask = real[:, None] & (channel < S.channel.size)[None, :]
    tl.store(start + tile_offsets(slot, head, channel, S), bits, mask=mask)


@triton.jit(do_not_specialize=["num_rows", "num_slots"])
def write_kernel(
    rows: tl.tuple,  # for each part, [tokens, heads, channels]
    row_strides: tl.tuple,
    cache: tl.tuple,
    cache_offsets: tl.tuple,
    scales: tl.tuple,
    slots: tl.tensor,
    num_rows: tl.int32,
    num_slots: tl.int64,
    K: tl.constexpr,
    V: tl.constexpr,  # None for a page of one part
    SOURCE: tl.constexpr,
    FP8: tl.constexpr,
    K_SCALE_STRIDE: tl.constexpr,
    V_SCALE_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    token, head = row // K.head.size, row % K.head.size

    # No load depends on another, so a short write waits for memory once.
    present = row < num_rows
    slot = tl.load(slots + token, mask=present, other=-1).to(tl.int64)
    key = load_rows(rows[0], row_strides[0], token, head, channel, present, K)
    if V is not None:
        value = load_rows(rows[1], row_strides[1], token, head, channel, present, V)
    if FP8 is not None:
        k_scale = tl.load(scales[0] + head * K_SCALE_STRIDE)[:, None]
        if V is not None:
            v_scale = tl.load(scales[1] + head * V_SCALE_STRIDE)[:, None]
            value = quantise(widen(value, SOURCE), v_scale, FP8)
        key = quantise(widen(key, SOURCE), k_scale, FP8)

    real = (slot >= 0) & (slot < num_slots)
    store_rows(key, as_bits(cache[0]) + cache_offsets[0], slot, head, channel, real, K)
    if V is not None:
        store_rows(value, as_bits(cache[1]) + cache_offsets[1], slot, head, channel, real, V)


def write(
    cache: Sequence[Region[torch.Tensor]],
    rows: Sequence[torch.Tensor],
    slots: torch.Tensor,
    *,
    layer: int,
    num_slots: int,
    scales: Sequence[torch.Tensor] | None,
) -> None:
    first, last, device = cache[0].strides, cache[-1].strides, slots.device
    memories = [region.memories[layer] for region in cache]
    num_rows = slots.shape[0] * first.head.size
    width = max(first.channel.size, last.channel.size)
    tile = write_tile(num_rows, width, scales is not None, device)
    scale_strides = [s.stride(-1) if s.numel() > 1 else 0 for s in scales] if scales else [0]
    launch(
        write_kernel,
        tile.grid(num_rows, width),
        device,
        rows=tuple([pointer(part) for part in rows]),
        row_strides=tuple([part.stride() for part in rows]),
        cache=tuple([pointer(memory) for memory in memories]),
        cache_offsets=tuple([region.offsets[layer] for region in cache]),
        scales=tuple(scales) if scales else None,
        slots=slots,
        num_rows=num_rows,
        num_slots=num_slots,
        K=first,
        V=last if len(cache) > 1 else None,
        SOURCE=float_format(rows[0].dtype, native=False) if scales else None,
        FP8=float_format(memories[0].dtype, native=casts_fp8(device)) if scales else None,
        K_SCALE_STRIDE=scale_strides[0],
        V_SCALE_STRIDE=scale_strides[-1],
        ROWS=tile.rows,
        CHANNELS=tile.channels,
        num_warps=tile.warps,
    )
