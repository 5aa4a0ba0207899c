"""New tokens into their slots, K and V in one launch."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from altkv.layout import Region
from altkv.triton_kernels.addressing import as_bits, tile_offsets
from altkv.triton_kernels.fp8 import fp8_format, quantise
from altkv.triton_kernels.launch import launch, pointer
from altkv.triton_kernels.tiles import casts_fp8, write_tile


@triton.jit
def load_rows(
    source: tl.tensor,
    strides: tl.tuple,
    token: tl.tensor,
    head: tl.tensor,
    channel: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    row = token.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]
    offsets = row[:, None] + (channel.to(tl.int64) * strides[2])[None, :]
    return tl.load(as_bits(source) + offsets, mask=mask)


@triton.jit(do_not_specialize=["num_rows", "num_slots"])
def write_kernel(
    rows: tl.tuple,  # K and V, each [tokens, heads, channels]
    row_strides: tl.tuple,
    cache: tl.tuple,
    cache_offsets: tl.tuple,
    scales: tl.tuple,
    slots: tl.tensor,
    num_rows: tl.int32,
    num_slots: tl.int64,
    K: tl.constexpr,
    V: tl.constexpr,
    FP8: tl.constexpr,
    K_SCALE_STRIDE: tl.constexpr,
    V_SCALE_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    token, head = row // K.head.size, row % K.head.size
    in_k, in_v = (channel < K.channel.size)[None, :], (channel < V.channel.size)[None, :]

    # No load depends on another, so a short write waits for memory once.
    present = row < num_rows
    slot = tl.load(slots + token, mask=present, other=-1).to(tl.int64)
    key = load_rows(rows[0], row_strides[0], token, head, channel, present[:, None] & in_k)
    value = load_rows(rows[1], row_strides[1], token, head, channel, present[:, None] & in_v)
    if FP8 is not None:
        k_scale = tl.load(scales[0] + head * K_SCALE_STRIDE)[:, None]
        v_scale = tl.load(scales[1] + head * V_SCALE_STRIDE)[:, None]
        key = quantise(key, k_scale, rows[0].dtype.element_ty, FP8)
        value = quantise(value, v_scale, rows[1].dtype.element_ty, FP8)

    real = ((slot >= 0) & (slot < num_slots))[:, None]
    k_offsets = tile_offsets(slot, head, channel, K) + cache_offsets[0]
    v_offsets = tile_offsets(slot, head, channel, V) + cache_offsets[1]
    tl.store(as_bits(cache[0]) + k_offsets, key, mask=real & in_k)
    tl.store(as_bits(cache[1]) + v_offsets, value, mask=real & in_v)


def write(
    cache: Sequence[Region[torch.Tensor]],
    rows: Sequence[torch.Tensor],
    slots: torch.Tensor,
    *,
    layer: int,
    num_slots: int,
    scales: Sequence[torch.Tensor] | None,
) -> None:
    (k, v), (key, value), device = cache, rows, slots.device
    k_memory, v_memory = k.memories[layer], v.memories[layer]
    num_rows = slots.shape[0] * k.strides.head.size
    width = max(k.strides.channel.size, v.strides.channel.size)
    tile = write_tile(num_rows, width, scales is not None, device)
    scale_strides = [s.stride(-1) if s.numel() > 1 else 0 for s in scales] if scales else [0, 0]
    launch(
        write_kernel,
        tile.grid(num_rows, width),
        device,
        rows=(pointer(key), pointer(value)),
        row_strides=(key.stride(), value.stride()),
        cache=(pointer(k_memory), pointer(v_memory)),
        cache_offsets=(k.offsets[layer], v.offsets[layer]),
        scales=tuple(scales) if scales else None,
        slots=slots,
        num_rows=num_rows,
        num_slots=num_slots,
        K=k.strides,
        V=v.strides,
        FP8=fp8_format(k_memory.dtype, native=casts_fp8(device)) if scales else None,
        K_SCALE_STRIDE=scale_strides[0],
        V_SCALE_STRIDE=scale_strides[1],
        ROWS=tile.rows,
        CHANNELS=tile.channels,
        num_warps=tile.warps,
    )
