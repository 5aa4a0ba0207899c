"""New tokens into their slots, every part in one launch."""

import triton
import triton.language as tl

from altkv.triton_kernels.addressing import as_bits, tile_offsets, token_and_head
from altkv.triton_kernels.floats import quantise, widen


@triton.jit
def load_rows(
    source: tl.tensor,
    strides: tl.tuple,
    token: tl.tensor,
    head: tl.tensor,
    channel: tl.tensor,
    present: tl.tensor,
    PART: tl.constexpr,
) -> tl.tensor:
    """Load the bits of a `[rows, channels]` tile of new tokens, for a part with those `Strides`."""
    mask = present[:, None] & (channel < PART.channel.size)[None, :]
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
    PART: tl.constexpr,
) -> None:
    """Store a tile in a part with those `Strides`, skipping the rows that are not `real`."""
    mask = real[:, None] & (channel < PART.channel.size)[None, :]
    tl.store(start + tile_offsets(slot, head, channel, PART), bits, mask=mask)


# Nothing that varies from one step to the next is specialised on, so none causes a compile.
@triton.jit(
    do_not_specialize=["num_rows", "num_slots"],
    do_not_specialize_on_alignment=["slots", "k_scales", "v_scales"],
)
def write_kernel(
    keys: tl.tensor,  # [tokens, heads, channels]
    values: tl.tensor,
    slots: tl.tensor,  # [tokens]
    num_rows: tl.int32,  # tokens times heads
    row_strides: tl.tuple,  # these three have an entry for each part
    cache: tl.tuple,
    cache_offsets: tl.tuple,
    k_scales: tl.tensor,
    v_scales: tl.tensor,
    num_slots: tl.int64,
    K: tl.constexpr,  # the keys' `Strides` in the cache
    V: tl.constexpr,  # None for a page of one part
    SOURCE: tl.constexpr,  # the `FloatFormat`s of the rows and the cache, or None to copy bits
    FP8: tl.constexpr,
    K_SCALE_STRIDE: tl.constexpr,
    V_SCALE_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ACROSS: tl.constexpr,  # programs to a row
) -> None:
    """Store one tile of each part. Row `r` is head `r % heads` of token `r // heads`."""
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
