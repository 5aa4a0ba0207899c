"""Addresses inside a kernel. Strides are compile-time constants, and all offsets are 64-bit."""

import triton
import triton.language as tl


@triton.jit
def axis_offset(
    index: tl.tensor, STRIDE: tl.constexpr, RUN: tl.constexpr, RUN_STRIDE: tl.constexpr
) -> tl.tensor:
    index = index.to(tl.int64)
    return index // RUN * RUN_STRIDE + index % RUN * STRIDE if RUN else index * STRIDE


@triton.jit
def token_and_head(row: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    row = row.to(tl.uint32)
    return (row // HEADS).to(tl.int32), (row % HEADS).to(tl.int32)


@triton.jit
def tile_offsets(
    slot: tl.tensor, head: tl.tensor, channel: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Offsets of a `[rows, channels]` tile under the `Strides` S, given int64 slots."""
    slot = slot.to(tl.uint64)  # which divides with no corrections for a sign
    row = (slot // S.token.size).to(tl.int64) * S.block + head.to(tl.int64) * S.head.stride
    row += axis_offset(slot % S.token.size, S.token.stride, S.token.run, S.token.run_stride)
    column = axis_offset(channel, S.channel.stride, S.channel.run, S.channel.run_stride)
    return row[:, None] + column[None, :]


@triton.jit
def as_bits(pointer: tl.tensor) -> tl.tensor:
    """The same address, as a pointer to unsigned integers. Those move exactly, NaNs included."""
    if pointer.dtype.element_ty.primitive_bitwidth == 32:
        bits = pointer.to(tl.pointer_type(tl.uint32))
    elif pointer.dtype.element_ty.primitive_bitwidth == 16:
        bits = pointer.to(tl.pointer_type(tl.uint16))
    else:
        bits = pointer.to(tl.pointer_type(tl.uint8))
    return bits
