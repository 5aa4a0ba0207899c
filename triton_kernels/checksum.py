"""The checksum of the values that a reshard moves. `altkv.backends.checksum` defines it."""

import triton
import triton.language as tl

from altkv.triton_kernels.addressing import across_rows


@triton.jit
def weigh(
    bits: tl.tensor, channel: tl.tensor, PART: tl.constexpr, JOINED: tl.constexpr
) -> tl.tensor:
    """Each value of a `[rows, channels]` tile, in its place in a word, times that word's weight.

    `JOINED` is None, or the channel at which the next part begins. That is the start of a word.
    """
    WIDTH: tl.constexpr = bits.dtype.primitive_bitwidth
    channel = channel.to(tl.uint32)
    index = channel // (32 // WIDTH)
    if JOINED is not None:
        WORDS: tl.constexpr = JOINED // (32 // WIDTH)
        index = tl.where(index < WORDS, index, index + ((1 << 16) - WORDS))
    weight = (index + ((PART << 16) + 1)) * 0x9E3779B1
    weight = (weight ^ weight >> 15) * 0x85EBCA6B | 1
    word = bits.to(tl.uint32) << across_rows(channel % (32 // WIDTH) * WIDTH)
    return word.to(tl.uint64) * across_rows(weight.to(tl.uint64))


@triton.jit
def add_rows(
    total: tl.tensor, position: tl.tensor, weighed: tl.tensor, row: tl.tensor, layer: tl.tensor
) -> None:
    """Add a tile to `total`. `position` points to that of row 0 of layer 0, seed included."""
    x = (tl.load(position) + row + (layer.to(tl.int64) << 48)).to(tl.uint64)
    # The finaliser of SplitMix64 makes each row's factor from its position.
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    # This is `tl.sum`, in the one form that can be both compiled and interpreted: see `launch`.
    sums = tl.reduce(weighed, 1, tl.standard._sum_combine) * (x ^ x >> 31 | 1)
    tl.atomic_add(total, tl.reduce(sums, 0, tl.standard._sum_combine).to(tl.int64), sem="relaxed")
