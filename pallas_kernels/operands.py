"""What one launch does. `write` and `reshard` differ only in how they fill this in."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from altkv.core.layout import Strides
from altkv.pallas_kernels.floats import Cast

# "old_gpu" is one that Mosaic GPU does not serve, and "tpu_interpreter" runs on the CPU.
Chip: TypeAlias = Literal["cpu", "gpu", "old_gpu", "tpu", "tpu_interpreter"]
Ref: TypeAlias = Any

# Values move as integers of their own size: exactly, and in the interpreter far faster.
BITS = {1: jnp.uint8, 2: jnp.int16, 4: jnp.int32}
INDEX_LIMIT = 1 << 31  # JAX indexes with int32


def chip_of(device: Any) -> Chip:
    """Return which kind of chip a JAX device is, as far as the choice of a lowering goes."""
    if device.platform == "gpu":
        capability = str(getattr(device, "compute_capability", "")).partition(".")[0]
        return "gpu" if capability.isdecimal() and int(capability) >= 9 else "old_gpu"
    return "tpu" if device.platform == "tpu" else "cpu"


class MemoryView(NamedTuple):
    """One side of a launch, in flat memories of `size` elements. It holds no array."""

    size: int
    itemsize: int
    strides: Strides
    starts: tuple[tuple[int, ...], ...]  # [part][layer]

    @property
    def aligned_run(self) -> int:
        """The longest run of adjacent channels that every start and stride is a multiple of."""
        strides, channel = self.strides, self.strides.channel
        if channel.stride != 1:
            return 1
        return math.gcd(
            channel.run or channel.size,
            channel.run_stride,
            strides.block,
            strides.head.stride,
            strides.token.stride,
            strides.token.run_stride,
            *(start for part in self.starts for start in part),
        )


@dataclass(frozen=True)
class LaunchSpec:
    """All that a kernel is compiled for, besides its addressing."""

    name: str  # "write" or "reshard"
    count: int  # of slots
    parts: int
    layers: int
    num_slots: int  # in the destination
    cast: Cast | None

    def slots(self, refs: "Operands", index: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return token `index`'s source and target slots, both safe to use, and if it moves."""
        if refs.dst_slots.shape[0] == self.count:
            target = refs.dst_slots[index]
            real = target >= 0
        else:  # int64, as pairs of words
            target = refs.dst_slots[2 * index]
            real = (target >= 0) & (refs.dst_slots[2 * index + 1] == 0)
        real &= target < self.num_slots
        source = index
        if refs.src_slots is not None:
            source = refs.src_slots[index]
            real &= source >= 0
        return lax.max(source, np.int32(0)), lax.select(real, target, np.int32(0)), real


class Operands(NamedTuple):
    """What a kernel reads: arrays outside it, and references inside."""

    starts: Ref  # int32, in a form of the kernel's choosing
    src_slots: Ref | None  # without them, token `i` comes from slot `i`
    dst_slots: Ref
    scales: tuple[Ref, ...]  # those that the cast reads, each [part, layer, head], as bits
    sources: tuple[Ref, ...]  # one for each part
    used: Any = None  # for the interpreter, how many slots come before the padding. It stops there


class PallasKernel(Protocol):
    """A planned launch. It must be hashable: equal kernels are compiled once."""

    @property
    def lowering(self) -> str:
        """How it runs, as `PallasRun.lowering` reports."""

    def __call__(self, operands: Operands, memory: jax.Array) -> jax.Array:
        """Return the destination's `memory`, as bits, with the tokens stored in it."""


def split(index: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """`divmod` for an index that is not negative, which spares the sign corrections."""
    return lax.div(index, np.int32(size)), lax.rem(index, np.int32(size))
