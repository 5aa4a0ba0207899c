"""Quantising to fp8 in integer arithmetic.

Floats would not give one answer everywhere: XLA flushes subnormals on the CPU, and both GPU
lowerings only approximate a division. Here that division is a first guess, which integers settle.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

FRACTION = (1 << 23) - 1
INFINITY = 0x7F800000
NAN_CODE = 0x7F
# Mantissa bits, exponent bias, and the code of the largest finite value.
FORMATS = {"fp8_e4m3": (3, 7, 0x7E), "fp8_e5m2": (2, 15, 0x7B)}


class Cast(NamedTuple):
    """From a float dtype to an fp8 one, both by altkv's names."""

    source: str
    target: str


@functools.partial(jax.jit, static_argnums=2)  # so that the interpreter traces it only once
def quantise(bits: jax.Array, scale_bits: jax.Array, cast: Cast) -> jax.Array:
    """From the bits of values, and of float32 scales of the same shape, to `value / scale`."""
    kept, bias, largest = FORMATS[cast.target]
    value = _widen(bits, cast.source)
    magnitude = value & 0x7FFFFFFF
    quotient, exponent = _divide(magnitude, scale_bits, places=kept + 1)

    # Round to nearest even. Below the normal range, each step down drops one more bit.
    field = exponent + bias
    dropped = jnp.minimum(jnp.maximum(3 - field, 2), kept + 5)
    half = jnp.ones_like(dropped) << (dropped - 1)
    mantissa = (quotient + half - 1 + ((quotient >> dropped) & 1)) >> dropped
    code = jnp.minimum((jnp.maximum(field - 1, 0) << kept) + mantissa, largest)

    code = jnp.where(magnitude == INFINITY, largest, code)
    code = jnp.where(magnitude > INFINITY, NAN_CODE, code)
    return (code | ((value >> 24) & 0x80)).astype(jnp.uint8)


def _widen(bits: jax.Array, dtype: str) -> jax.Array:
    """The bits of the same values in float32."""
    if dtype == "float32":
        return bits
    wide = bits.astype(jnp.int32)
    if dtype == "bfloat16":
        return wide << 16
    size = wide & 0x7FFF
    subnormal = _float_bits(size) - (24 << 23)
    normal = (size << 13) + ((127 - 15) << 23)
    size = jnp.where(size >= 0x7C00, normal | INFINITY, jnp.where(size < 0x400, subnormal, normal))
    return jnp.maximum(size, 0) | ((wide >> 15) << 31)  # zero has come out negative


def _divide(value: jax.Array, scale: jax.Array, *, places: int) -> tuple[jax.Array, jax.Array]:
    """The float32 quotient, as a mantissa from 1 to 2 and an exponent.

    The mantissa has `places` bits after the point, then one that is set if any later bit would be.
    """
    (top, top_exponent), (bottom, bottom_exponent) = _normalise(value), _normalise(scale)
    doubled = (top < bottom).astype(jnp.int32)
    top = top << (doubled + places)
    guess = (top.astype(jnp.float32) / bottom.astype(jnp.float32) + 0.5).astype(jnp.int32)

    # Within half of float32's last place, its division would have rounded to the guess itself.
    remainder, slack = top - guess * bottom, bottom >> (24 - places)
    beyond = (remainder > slack).astype(jnp.int32) - (remainder + slack < 0).astype(jnp.int32)
    return 2 * guess + beyond, top_exponent - bottom_exponent - doubled


def _normalise(bits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A 24-bit mantissa and an exponent, for a subnormal too. Zero becomes a vanishing number."""
    bits = jnp.where(bits <= FRACTION, _float_bits(bits & FRACTION) - (149 << 23), bits)
    return (bits & FRACTION) | (FRACTION + 1), bits >> 23


def _float_bits(whole: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(whole.astype(jnp.float32), jnp.int32)
