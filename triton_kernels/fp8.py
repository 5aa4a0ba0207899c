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

    # The chip's cast rounds to nearest even, saturates and keeps NaN, which is the whole rule.
    if not FP8.native:
        code = encode(tl.div_rn(value, tl.broadcast_to(scale, value.shape)), FP8)
    elif FP8.mantissa_bits == 3:
        code = divide(value, scale).to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        code = divide(value, scale).to(tl.float8e5).to(tl.uint8, bitcast=True)
    return code


@triton.jit
def divide(value: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The correctly rounded quotient, wherever fp8 could tell the difference.

    Triton's `/` only approximates, and `tl.div_rn` branches for every value, slowly for a zero.
    This multiplies by the rounded reciprocal and corrects the result by its exact remainder: the
    first correction brings it within one place, and from there the second rounds correctly
    (Markstein's theorem). It needs a true fused multiply-add, which the interpreter lacks.
    """
    # Keep every step clear of overflow and underflow. Both formats saturate below 65536.
    shift = tl.where(scale < 2.0**-60, 2.0**64, tl.where(scale > 2.0**60, 2.0**-64, 1.0))
    scale *= shift
    bound = tl.broadcast_to(scale * 65536.0, value.shape)
    value = tl.clamp(value * shift, -bound, bound, propagate_nan=tl.PropagateNan.ALL)

    # The signs are arranged so that a negative zero stays negative.
    reciprocal = tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
    quotient = value * reciprocal
    for _ in tl.static_range(2):
        excess = tl.fma(quotient, scale, value * -1.0)
        quotient = tl.fma(excess, reciprocal * -1.0, quotient)
    return quotient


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
