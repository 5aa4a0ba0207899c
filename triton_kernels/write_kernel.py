"""New tokens into their slots, every part in one launch."""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl

from altkv.core.layout import Region
from altkv.triton_kernels.addressing import as_bits, tile_offsets, token_and_head
from altkv.triton_kernels.floats import float_format, quantise, widen
from altkv.triton_kernels.launch import addresses, launch, pointer, relaunch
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


# Nothing that varies from one step to the next is specialised on, so none causes a compile.
@triton.jit(
    do_not_specialize=["num_rows", "num_slots"],
    do_not_specialize_on_alignment=["slots", "k_scales", "v_scales"],
)
def write_kernel(
    keys: tl.tensor,  # [tokens, heads, channels]
    values: tl.tensor,
    slots: tl.tensor,
    num_rows: tl.int32,
    row_strides: tl.tuple,  # these three have an entry for each part
    cache: tl.tuple,
    cache_offsets: tl.tuple,
    k_scales: tl.tensor,
    v_scales: tl.tensor,
    num_slots: tl.int64,
    K: tl.constexpr,
    V: tl.constexpr,  # None for a page of one part
    SOURCE: tl.constexpr,
    FP8: tl.constexpr,
    K_SCALE_STRIDE: tl.constexpr,
    V_SCALE_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ACROSS: tl.constexpr,  # programs to a row
) -> None:
    # Programs that share a row run together, so that its bytes go to memory together.
    row = tl.program_id(0) // ACROSS * ROWS + tl.arange(0, ROWS)
    channel = tl.program_id(0) % ACROSS * CHANNELS + tl.arange(0, CHANNELS)
    if FP8 is not None:  # a thread stores the values that it loaded, though they shrink
        channel = tl.max_contiguous(channel, min(8, CHANNELS))
    token, head = token_and_head(row, K.head.size)

    # No load depends on another, so a short write waits for memory once.
    present = row < num_rows
    slot = tl.load(slots + token, mask=present, other=-1).to(tl.int64)
    key = load_rows(keys, row_strides[0], token, head, channel, present, K)
    if V is not None:
        value = load_rows(values, row_strides[1], token, head, channel, present, V)
    if FP8 is not None:
        k_scale = tl.load(k_scales + head * K_SCALE_STRIDE)[:, None]
        if V is not None:
            v_scale = tl.load(v_scales + head * V_SCALE_STRIDE)[:, None]
            value = quantise(widen(value, SOURCE), v_scale, FP8, False)
        key = quantise(widen(key, SOURCE), k_scale, FP8, False)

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
) -> Callable[[int, int, int, int], None] | None:
    """On a GPU, returns a `Relaunch`."""
    first, last, device = cache[0].strides, cache[-1].strides, slots.device
    memories = [region.memories[layer] for region in cache]
    heads, widths = first.head.size, [region.strides.channel.size for region in cache]
    num_rows = slots.shape[0] * heads
    tile = write_tile(num_rows, widths, scales is not None, device)
    down, across = tile.grid(num_rows, max(widths))
    scale_strides = [s.stride(-1) if s.numel() > 1 else 0 for s in scales] if scales else [0]
    changing = {
        "keys": pointer(rows[0]),
        "values": pointer(rows[-1]),
        "slots": slots,
        "num_rows": num_rows,
    }
    fixed = {
        "row_strides": tuple([part.stride() for part in rows]),
        "cache": tuple([pointer(memory) for memory in memories]),
        "cache_offsets": tuple([region.offsets[layer] for region in cache]),
        "k_scales": scales[0] if scales else None,
        "v_scales": scales[-1] if scales else None,
        "num_slots": num_slots,
        "K": first,
        "V": last if len(cache) > 1 else None,
        "SOURCE": float_format(rows[0].dtype, native=False) if scales else None,
        "FP8": float_format(memories[0].dtype, native=casts_fp8(device)) if scales else None,
        "K_SCALE_STRIDE": scale_strides[0],
        "V_SCALE_STRIDE": scale_strides[-1],
        "ROWS": tile.rows,
        "CHANNELS": tile.channels,
        "ACROSS": across,
    }
    compiled = launch(
        write_kernel, (down * across,), device, num_warps=tile.warps, **changing, **fixed
    )
    if compiled is None:
        return None
    rest = [addresses(fixed[name]) for name in write_kernel.arg_names[len(changing) :]]

    def rewrite(keys: int, values: int, slots: int, tokens: int) -> None:
        num_rows = tokens * heads
        grid = -(-num_rows // tile.rows) * across, 1, 1
        relaunch(compiled, grid, device, keys, values, slots, num_rows, *rest)

    return rewrite
