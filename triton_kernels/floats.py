"""Changing number formats, with the chip's casts where it has them and with integers elsewhere.

The interpreter's own casts are wrong (fp8 is misrounded, bfloat16 is mangled), so it takes the
integer path. Both paths are tested on every 8-bit and 16-bit value.
"""

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl


@dataclass(frozen=True)
class FloatFormat:
    """A float dtype, as a kernel is compiled for it."""

    bits: int
    mantissa_bits: int
    bias: int
    limit: float  # the largest finite value
    native: bool  # whether the device can cast between this format and float32


@functools.cache
def float_format(dtype: torch.dtype, *, native: bool) -> FloatFormat:
    """Describe a torch dtype. `native` is whether to use the chip's own casts."""
    info = torch.finfo(dtype)
    mantissa_bits, bias = {
        torch.float32: (23, 127),
        torch.bfloat16: (7, 127),
        torch.float16: (10, 15),
        torch.float8_e4m3fn: (3, 7),
        torch.float8_e5m2: (2, 15),
    }[dtype]
    return FloatFormat(info.bits, mantissa_bits, bias, info.max, native)


@triton.jit
def widen(bits: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """From the bits of values in a format to float32."""
    if FORMAT.bias == 127:  # float32, or its upper half
        value = (bits.to(tl.uint32) << (32 - FORMAT.bits)).to(tl.float32, bitcast=True)
    elif FORMAT.bias == 15:  # float16, or its upper half
        value = (
            (bits.to(tl.uint16) << (16 - FORMAT.bits)).to(tl.float16, bitcast=True).to(tl.float32)
        )
    elif FORMAT.native:
        value = bits.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:  # e4m3 fits within float16, whose bias is 8 more
        magnitude = bits.to(tl.int32) & 0x7F
        half = tl.where(magnitude == 0x7F, 0x7E00, magnitude << 7)  # NaN stays NaN
        half |= bits.to(tl.int32) >> 7 << 15  # the sign
        value = half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return value


@triton.jit
def narrow(value: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """From float32 to the bits of the nearest value in a format. fp8 saturates."""
    if FORMAT.bits == 32:
        bits = value.to(tl.uint32, bitcast=True)
    elif FORMAT.mantissa_bits == 10:
        bits = value.to(tl.float16).to(tl.uint16, bitcast=True)
    elif FORMAT.bits == 16 and FORMAT.native:
        bits = value.to(tl.bfloat16).to(tl.uint16, bitcast=True)
    elif FORMAT.bits == 16:  # bfloat16: round the lower half away, to even
        wide = value.to(tl.int32, bitcast=True)
        rounded = (wide + 0x7FFF + ((wide >> 16) & 1)) >> 16
        bits = tl.where(value != value, 0x7FC0, rounded).to(tl.uint16)
    # The chip's cast rounds to nearest even, saturates and keeps NaN, which is the whole rule.
    elif not FORMAT.native:
        bits = encode(value, FORMAT)
    elif FORMAT.mantissa_bits == 3:
        bits = value.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        bits = value.to(tl.float8e5).to(tl.uint8, bitcast=True)
    return bits


@triton.jit
def quantise(
    value: tl.tensor, scale: tl.tensor, FORMAT: tl.constexpr, BRANCH: tl.constexpr
) -> tl.tensor:
    """From float32 to the bits of `value / scale` in a format. See `divide` for BRANCH."""
    if FORMAT.bits == 8 and FORMAT.native:
        quotient = divide(value, scale, BRANCH)
    else:
        quotient = tl.div_rn(value, tl.broadcast_to(scale, value.shape))
    return narrow(quotient, FORMAT)


@dataclass(frozen=True)
class CastSpec:
    """What a kernel is compiled for in a `Conversion`. The scales themselves are data."""

    source: FloatFormat
    target: FloatFormat
    multiplies: bool  # false if every source scale is 1
    divides: bool  # false if every target scale is 1
    same_format: bool


@triton.jit
def convert(
    bits: tl.tensor, source_scale: tl.tensor, target_scale: tl.tensor, CAST: tl.constexpr
) -> tl.tensor:
    """The bits that a `Conversion` makes of `bits`. CAST is a `CastSpec`."""
    SOURCE: tl.constexpr = CAST.source
    TARGET: tl.constexpr = CAST.target
    value = widen(bits, SOURCE)
    if CAST.multiplies:
        value *= source_scale
    new = quantise(value, target_scale, TARGET, True) if CAST.divides else narrow(value, TARGET)
    if CAST.same_format:
        new = tl.where(source_scale == target_scale, bits, new)
    return new


@triton.jit
def divide(value: tl.tensor, scale: tl.tensor, BRANCH: tl.constexpr) -> tl.tensor:
    """The correctly rounded quotient, wherever fp8 could tell the difference.

    Triton's `/` only approximates, and `tl.div_rn` branches for every value, slowly for a zero.
    This multiplies by the rounded reciprocal and corrects the result by its exact remainder. A
    test tries all 2**23 mantissas of a scale, with the values around every tie of fp8.

    A short write ends sooner with no branch at all. A reshard gains 2% on an H100 from the one in
    `tl.div_rn`, as it keeps ptxas from putting V's loads after K's arithmetic.
    """
    # Keep every step clear of overflow and underflow. Both formats saturate below 65536.
    shift = tl.where(scale < 2.0**-60, 2.0**64, tl.where(scale > 2.0**60, 2.0**-64, 1.0))
    value, scale = value * shift, scale * shift
    if BRANCH:
        reciprocal = tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
    else:
        rough = tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [scale], tl.float32, is_pure=True, pack=1
        )
        reciprocal = tl.fma(rough, tl.fma(scale * -1.0, rough, 1.0), rough)
    quotient = tl.clamp(value * reciprocal, -65536.0, 65536.0, propagate_nan=tl.PropagateNan.ALL)

    # The signs are arranged so that a negative zero stays negative.
    excess = tl.fma(quotient, scale, value * -1.0)
    return tl.fma(excess, reciprocal * -1.0, quotient)


@triton.jit
def encode(value: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """From float32 to the bits of the nearest fp8 value, with no cast to fp8. It saturates."""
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
