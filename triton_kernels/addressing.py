"""Addresses inside a kernel. Strides are compile-time constants, and all offsets are 64-bit."""

import triton
import triton.language as tl


@triton.jit
def axis_offset(
    index: tl.tensor, STRIDE: tl.constexpr, RUN: tl.constexpr, RUN_STRIDE: tl.constexpr
) -> tl.tensor:
    """`Axis.offset`, in int64."""
    index = index.to(tl.int64)
    return index // RUN * RUN_STRIDE + index % RUN * STRIDE if RUN else index * STRIDE


@triton.jit
def token_and_head(row: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    """Split row numbers. Unsigned division needs no corrections for a sign."""
    row = row.to(tl.uint32)
    return (row // HEADS).to(tl.int32), (row % HEADS).to(tl.int32)


@triton.jit
def across_rows(columns: tl.tensor) -> tl.tensor:
    """A value for each column of a tile, with an axis for its rows if it has none yet."""
    return columns[None, :] if len(columns.shape) == 1 else columns


@triton.jit
def tile_offsets(
    slot: tl.tensor, head: tl.tensor, channel: tl.tensor, STRIDES: tl.constexpr
) -> tl.tensor:
    """Offsets of a `[rows, channels]` tile under some `Strides`, given int64 slots.

    `channel` is `[channels]`, or `[rows, channels]` if each row has its own.
    """
    slot = slot.to(tl.uint64)  # which divides with no corrections for a sign
    row = (slot // STRIDES.token.size).to(tl.int64) * STRIDES.block
    row += head.to(tl.int64) * STRIDES.head.stride
    token = slot % STRIDES.token.size
    row += axis_offset(token, STRIDES.token.stride, STRIDES.token.run, STRIDES.token.run_stride)
    column = axis_offset(
        channel, STRIDES.channel.stride, STRIDES.channel.run, STRIDES.channel.run_stride
    )
    return row[:, None] + across_rows(column)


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
