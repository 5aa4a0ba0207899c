"""Changing number formats with Hopper's own instructions, as the text of inline PTX.

Mosaic GPU's `/` only approximates, which shows at a tie. The results here are those of `floats`,
except that every NaN is positive.
"""

import functools
import struct

from altkv.core.validate import cdiv
from altkv.pallas_kernels.floats import FORMATS, Cast

# How PTX names two values of a format that share a register.
PAIRS = {"bfloat16": "bf16x2", "float16": "f16x2", "fp8_e4m3": "e4m3x2", "fp8_e5m2": "e5m2x2"}


@functools.cache
def conversion_ptx(cast: Cast, count: int) -> tuple[str, int]:
    """Return the PTX that converts `count` values, and the number of its outputs.

    Its operands are the new words, the old words, and the scales of `cast.scales`.
    """
    old_each, new_each = (32 // FORMATS[name].bits for name in (cast.source, cast.target))
    outputs, inputs = cdiv(count, new_each), cdiv(count, old_each)
    operands = [f"${number}" for number in range(outputs + inputs + len(cast.scales))]
    new, old, scales = operands[:outputs], operands[outputs:][:inputs], operands[outputs + inputs :]
    values = [f"x{number}" for number in range(cdiv(count, 4) * 4)]  # whole words of any format

    lines = [f".reg .b32 {', '.join(values)}, pair; .reg .b16 low, high, a, b; .reg .pred p;"]
    lines += [f"mov.b32 {value}, 0;" for value in values[count:]]
    for number, word in enumerate(old):
        lines += _widen(word, values[number * old_each :][:old_each], cast.source)
    if cast.multiplies:
        lines += [f"mul.rn.f32 {x}, {x}, {scales[0]};" for x in values[:count]]
    if cast.divides and new_each == 4:
        lines += _divide_for_fp8(values[:count], scales[-1])
    elif cast.divides:
        lines += [f"div.rn.f32 {x}, {x}, {scales[-1]};" for x in values[:count]]
    for number, word in enumerate(new):
        lines += _narrow(values[number * new_each :][:new_each], word, cast.target)
    if cast.source == cast.target:
        lines.append(f"setp.eq.b32 p, {scales[0]}, {scales[1]};")
        lines += [f"selp.b32 {word}, {was}, {word}, p;" for word, was in zip(new, old, strict=True)]
    return "\n".join(lines), outputs


def _widen(word: str, values: list[str], source: str) -> list[str]:
    """From one word of a format to float32, which is exact."""
    if source == "float32":
        return [f"mov.b32 {values[0]}, {word};"]
    if source == "bfloat16":
        return [f"shl.b32 {values[0]}, {word}, 16;", f"and.b32 {values[1]}, {word}, 0xFFFF0000;"]
    if source == "float16":
        first, second = values
        return [f"mov.b32 {{a, b}}, {word};", f"cvt.f32.f16 {first}, a; cvt.f32.f16 {second}, b;"]
    lines = [f"mov.b32 {{low, high}}, {word};"]
    for half, two in (("low", values[:2]), ("high", values[2:])):
        lines += [f"cvt.rn.f16x2.{PAIRS[source]} pair, {half};", *_widen("pair", two, "float16")]
    return lines


def _narrow(values: list[str], word: str, target: str) -> list[str]:
    """From float32 to one word of the nearest values in a format. fp8 saturates."""
    if target == "float32":
        return [f"mov.b32 {word}, {values[0]};"]
    if len(values) == 2:
        return [f"cvt.rn.{PAIRS[target]}.f32 {word}, {values[1]}, {values[0]};"]
    return [
        f"cvt.rn.satfinite.{PAIRS[target]}.f32 low, {values[1]}, {values[0]};",
        f"cvt.rn.satfinite.{PAIRS[target]}.f32 high, {values[3]}, {values[2]};",
        f"mov.b32 {word}, {{low, high}};",
    ]


def _divide_for_fp8(values: list[str], scale: str) -> list[str]:
    """Replace values with their correctly rounded quotients, wherever fp8 could tell.

    `div.rn` branches for every value, and is slow for a zero or a tiny one. This multiplies by the
    reciprocal, and corrects the product by its exact remainder. A test tries all 2**23 mantissas
    of a scale, with the values around every tie.
    """
    lines = [
        ".reg .b32 shift, scale, inverse, minus_inverse, rough, error;",
        # Keep every step clear of overflow and underflow.
        f"setp.lt.f32 p, {scale}, {_literal(2.0**-60)};",
        f"selp.b32 shift, {_literal(2.0**64)}, {_literal(1)}, p;",
        f"setp.gt.f32 p, {scale}, {_literal(2.0**60)};",
        f"selp.b32 shift, {_literal(2.0**-64)}, shift, p;",
        f"mul.rn.f32 scale, {scale}, shift;",
        "rcp.approx.ftz.f32 rough, scale;",
        "neg.f32 error, scale;",
        f"fma.rn.f32 error, error, rough, {_literal(1)};",
        "fma.rn.f32 inverse, rough, error, rough;",
        "neg.f32 minus_inverse, inverse;",
    ]
    for x in values:
        lines += [
            f"mul.rn.f32 {x}, {x}, shift;",
            f"mul.rn.f32 rough, {x}, inverse;",
            # Both formats saturate below this. An infinity or a NaN comes back in the remainder.
            f"min.xorsign.abs.f32 rough, rough, {_literal(65536)};",
            # The signs are arranged so that a negative zero stays negative.
            f"neg.f32 error, {x};",
            "fma.rn.f32 error, rough, scale, error;",
            f"fma.rn.f32 {x}, error, minus_inverse, rough;",
        ]
    return lines


def _literal(number: float) -> str:
    return "0f" + struct.pack(">f", number).hex().upper()
