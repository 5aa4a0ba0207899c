"""Changing number formats in integer arithmetic.

Floats would not give one answer everywhere: XLA flushes subnormals on the CPU, and both GPU
lowerings only approximate a division. Here that division is a first guess, which integers settle.
Unless it says otherwise, a value or a scale is the bits of a float32, as int32.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

FRACTION = (1 << 23) - 1
MAGNITUDE = (1 << 31) - 1
INFINITY = 0x7F800000


class BitFormat(NamedTuple):
    """A float dtype, by its fields and special codes."""

    bits: int
    mantissa_bits: int
    bias: int
    ceiling: int  # the code that overflow gives: infinity, or for fp8 the largest finite value
    special: int  # the first code that is not finite
    integer: Any  # the dtype that carries its bits


FLOAT32 = BitFormat(32, 23, 127, INFINITY, INFINITY, jnp.int32)
FORMATS = {
    "float32": FLOAT32,
    "bfloat16": BitFormat(16, 7, 127, 0x7F80, 0x7F80, jnp.int16),
    "float16": BitFormat(16, 10, 15, 0x7C00, 0x7C00, jnp.int16),
    "fp8_e4m3": BitFormat(8, 3, 7, 0x7E, 0x7F, jnp.uint8),
    "fp8_e5m2": BitFormat(8, 2, 15, 0x7B, 0x7C, jnp.uint8),
}


class Cast(NamedTuple):
    """From one float dtype to another, by altkv's names, and which of the two scales are not 1."""

    source: str
    target: str
    multiplies: bool = False
    divides: bool = True
    moderate: bool = False  # whether every source scale is from 2 ** -100 to 2 ** 100

    @property
    def scales(self) -> tuple[int, ...]:
        """Which are read: 0 is the source's and 1 the target's."""
        if self.source == self.target:
            return 0, 1
        return (0,) * self.multiplies + (1,) * self.divides


@functools.partial(jax.jit, static_argnums=2)  # so that the interpreter traces it only once
def convert(bits: jax.Array, scales: list[jax.Array], cast: Cast) -> jax.Array:
    """What a `Conversion` makes of `bits`. `scales` are those of `cast.scales`, shaped alike."""
    source, target = FORMATS[cast.source], FORMATS[cast.target]
    value = _widen(bits, source)
    if cast.multiplies and cast.moderate and source.bias < 127:  # so nothing here is subnormal
        left, right = (lax.bitcast_convert_type(x, jnp.float32) for x in (value, scales[0]))
        value = lax.bitcast_convert_type(left * right, jnp.int32)
    elif cast.multiplies:
        value = _encode(value, *_multiply(value, scales[0]), 25, FLOAT32)
    if cast.divides and target.bits == 8:
        quotient = _divide_roughly(value, scales[-1], places=target.mantissa_bits + 1)
        value = _encode(value, *quotient, target.mantissa_bits + 2, target)
    else:
        if cast.divides:
            value = _encode(value, *_divide(value, scales[-1]), 25, FLOAT32)
        value = _narrow(value, target)
    if cast.source == cast.target:
        value = jnp.where(scales[0] == scales[1], bits.astype(jnp.int32), value)
    return value.astype(target.integer)


def _widen(bits: jax.Array, source: BitFormat) -> jax.Array:
    """From a format's bits to float32's, which is exact."""
    wide = bits.astype(jnp.int32)
    if source.bias == 127:
        return wide << (32 - source.bits) if source.bits < 32 else wide
    magnitude = wide & ((1 << source.bits - 1) - 1)
    subnormal = _float_bits(magnitude) - ((source.bias - 1 + source.mantissa_bits) << 23)
    normal = (magnitude << (23 - source.mantissa_bits)) + ((127 - source.bias) << 23)
    finite = jnp.where(magnitude < (1 << source.mantissa_bits), subnormal, normal)
    magnitude = jnp.where(magnitude >= source.special, normal | INFINITY, finite)
    magnitude = jnp.maximum(magnitude, 0)  # zero has come out negative
    return magnitude | ((wide >> (source.bits - 1)) << 31)


def _narrow(value: jax.Array, target: BitFormat) -> jax.Array:
    """From float32's bits to those of the nearest value in a format."""
    if target.bits == 32:
        return value
    if target.bias == 127:  # bfloat16: round the lower half away, to even
        rounded = (value + 0x7FFF + ((value >> 16) & 1)) >> 16
        return jnp.where((value & MAGNITUDE) > INFINITY, 0x7FFF, rounded)
    mantissa, field = _normalise(value & MAGNITUDE)
    return _encode(value, mantissa, field - 127, 23, target)


def _encode(
    value: jax.Array, mantissa: jax.Array, exponent: jax.Array, places: int, target: BitFormat
) -> jax.Array:
    """Round `mantissa * 2 ** (exponent - places)` to the target, to nearest even.

    `value` gives the sign, and passes through if it is zero, infinite or NaN.
    """
    # Below the normal range, each step down drops one more bit.
    field, extra = exponent + target.bias, places - target.mantissa_bits
    dropped = jnp.minimum(jnp.maximum(extra + 1 - field, extra), places + 3)
    half = jnp.ones_like(dropped) << (dropped - 1)
    rounded = (mantissa + half - 1 + ((mantissa >> dropped) & 1)) >> dropped
    base, magnitude = jnp.maximum(field - 1, 0), value & MAGNITUDE
    if target.bits < 32:
        code = jnp.minimum((base << target.mantissa_bits) + rounded, target.ceiling)
    else:  # where that sum could overflow, and zero's stand-in could be scaled into range
        code = jnp.where(field > 254, INFINITY, (base << 23) + rounded)
        code = jnp.where(magnitude == 0, 0, code)

    nan = (1 << target.bits - 1) - 1
    code = jnp.where(magnitude == INFINITY, target.ceiling, code)
    code = jnp.where(magnitude > INFINITY, nan, code)
    return code | ((value >> 31) << (target.bits - 1))


def _multiply(value: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A mantissa of 25 places, the last of them set if any later one would be, and an exponent."""
    (left, left_field), (right, right_field) = _normalise(value & MAGNITUDE), _normalise(scale)
    # Long multiplication in halves of 12 bits, since the whole product needs 48.
    low = (left & 0xFFF) * (right & 0xFFF)
    middle = (left >> 12) * (right & 0xFFF) + (left & 0xFFF) * (right >> 12) + (low >> 12)
    top = (((left >> 12) * (right >> 12)) << 4) + (middle >> 8)  # the product without 20 bits
    carry = top >> 27
    lost = (low & 0xFFF) | (middle & 0xFF) | (top & (2 * carry + 1))
    mantissa = (top >> (carry + 1)) | jnp.minimum(lost, 1)
    return mantissa, left_field + right_field + carry - 254


def _divide(value: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The quotient, in the form that `_multiply` gives."""
    top, bottom, exponent = _ratio(value, scale)
    quotient = jnp.zeros_like(top)
    for _ in range(4):  # long division, six bits at a time
        top = top << 6
        digit = _nearest(top, bottom)
        digit -= (top < digit * bottom).astype(jnp.int32)
        top, quotient = top - digit * bottom, (quotient << 6) + digit
    return 2 * quotient + jnp.minimum(top, 1), exponent


def _divide_roughly(
    value: jax.Array, scale: jax.Array, *, places: int
) -> tuple[jax.Array, jax.Array]:
    """The quotient once rounded to float32, in one step, to a few places.

    The mantissa has `places` bits after the point, then one that is set if any later bit would be.
    """
    top, bottom, exponent = _ratio(value, scale)
    top = top << places
    guess = _nearest(top, bottom)

    # Within half of float32's last place, its division would have rounded to the guess itself.
    remainder, slack = top - guess * bottom, bottom >> (24 - places)
    beyond = (remainder > slack).astype(jnp.int32) - (remainder + slack < 0).astype(jnp.int32)
    return 2 * guess + beyond, exponent


def _ratio(value: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Two whole numbers whose quotient is from 1 to 2, and its exponent."""
    (top, top_field), (bottom, bottom_field) = _normalise(value & MAGNITUDE), _normalise(scale)
    doubled = (top < bottom).astype(jnp.int32)
    return top << doubled, bottom, top_field - bottom_field - doubled


def _nearest(top: jax.Array, bottom: jax.Array) -> jax.Array:
    """A whole number within one of the quotient, however roughly the chip divides."""
    return (top.astype(jnp.float32) / bottom.astype(jnp.float32) + 0.5).astype(jnp.int32)


def _normalise(bits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A 24-bit mantissa and a biased exponent, for a subnormal too. Zero becomes 2 ** -276."""
    bits = jnp.where(bits <= FRACTION, _float_bits(bits & FRACTION) - (149 << 23), bits)
    return (bits & FRACTION) | (FRACTION + 1), bits >> 23


def _float_bits(whole: jax.Array) -> jax.Array:
    """The float32 bits of a whole number, which is the chip's way to find its leading bit."""
    return lax.bitcast_convert_type(whole.astype(jnp.float32), jnp.int32)
