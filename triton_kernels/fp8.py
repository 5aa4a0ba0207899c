"""Quantising to fp8, with the chip's cast where it has one and with integers elsewhere.

The interpreter's own casts are wrong (fp8 is misrounded, bfloat16 is mangled), so it takes the
integer path. The two paths are tested against each other on every bfloat16 value.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl


@dataclass(frozen=True)
class Fp8:
    mantissa_bits: int
    bias: int
    limit: float
    native: bool  # whether the device can cast float32 to this format


def fp8_format(dtype: torch.dtype, *, native: bool) -> Fp8:
    mantissa_bits, bias = (3, 7) if dtype == torch.float8_e4m3fn else (2, 15)
    return Fp8(mantissa_bits, bias, torch.finfo(dtype).max, native)


@triton.jit
def quantise(
    bits: tl.tensor, scale: tl.tensor, SOURCE: tl.constexpr, FP8: tl.constexpr
) -> tl.tensor:
    """From the bits of `SOURCE` values to the bits of `value / scale` in fp8."""
    if SOURCE.is_bf16():
        value = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        value = bits.to(SOURCE, bitcast=True).to(tl.float32)
    value = tl.div_rn(value, tl.broadcast_to(scale, value.shape))  # `/` only approximates

    # The chip's cast rounds to nearest even, saturates and keeps NaN, which is the whole rule.
    if not FP8.native:
        code = encode(value, FP8)
    elif FP8.mantissa_bits == 3:
        code = value.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        code = value.to(tl.float8e5).to(tl.uint8, bitcast=True)
    return code


@triton.jit
def encode(value: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    magnitude = tl.minimum(tl.abs(value), FP8.limit)
    bits = magnitude.to(tl.int32, bitcast=True)

    # A normal number: round the dropped mantissa bits to even, then change the exponent's bias.
    dropped = 23 - FP8.mantissa_bits
    rounded = (bits + (1 << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped
    normal = rounded - ((127 - FP8.bias) << FP8.mantissa_bits)

    # A subnormal: add a power of two whose last bit is worth one fp8 step, and the adder rounds.
    anchor = tl.full([], (127 + 24 - FP8.bias - FP8.mantissa_bits) << 23, tl.int32)
    total = magnitude + anchor.to(tl.float32, bitcast=True)
    subnormal = total.to(tl.int32, bitcast=True) - anchor

    code = tl.where(bits < ((128 - FP8.bias) << 23), subnormal, normal)
    code = tl.where(value != value, 0x7F, code)
    return (code | ((value.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
