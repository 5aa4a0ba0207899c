"""The checksum of the values that a reshard moves. `altkv.backends.checksum` defines it."""

import triton
import triton.language as tl


@triton.jit
def weigh(bits: tl.tensor, channel: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    """Each value of a `[rows, channels]` tile, in its place in a word, times that word's weight."""
    WIDTH: tl.constexpr = bits.dtype.primitive_bitwidth
    channel = channel.to(tl.uint32)
    weight = (channel // (32 // WIDTH) + ((PART << 16) + 1)) * 0x9E3779B1
    weight = (weight ^ weight >> 15) * 0x85EBCA6B | 1
    word = bits.to(tl.uint32) << (channel % (32 // WIDTH) * WIDTH)[None, :]
    return word.to(tl.uint64) * weight.to(tl.uint64)[None, :]


@triton.jit
def add_rows(total: tl.tensor, weighed: tl.tensor, row: tl.tensor, layer: tl.tensor) -> None:
    """Add a tile to `total[0]`. `total[1]` is the position of row 0 of layer 0, seed included."""
    x = (tl.load(total + 1) + row + (layer.to(tl.int64) << 48)).to(tl.uint64)
    # The finaliser of SplitMix64 makes each row's factor from its position.
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    # This is `tl.sum`, in the one form that can be both compiled and interpreted: see `launch`.
    sums = tl.reduce(weighed, 1, tl.standard._sum_combine) * (x ^ x >> 31 | 1)
    tl.atomic_add(total, tl.reduce(sums, 0, tl.standard._sum_combine).to(tl.int64), sem="relaxed")
