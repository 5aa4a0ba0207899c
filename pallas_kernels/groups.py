"""What the host gives a kernel: memories, and the layers and parts that share a launch."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
import numpy.typing as npt

from altkv.core.layout import Region
from altkv.pallas_kernels.operands import Chip, MemoryView


@dataclass(eq=False)
class Buffer:
    """A `Region`'s memory: an array of any shape, read in row-major order.

    A kernel replaces `array`, so only the thread that launches kernels may use it.

    Attributes:
        donated: Whether the old array may be consumed.
        by_address: Whether offsets count from address 0, on the chip "gpu". JAX compiles for the
            size of each array, and this hides a size that keeps changing. `array` is then only an
            *anchor*: it has the memory's item size, and the launch is ordered by it.
    """

    array: Any
    chip: Chip
    donated: bool = False
    by_address: bool = False


class ArrayAddress(NamedTuple):
    """On the chip "gpu", what may stand for a small, dense array of 32-bit values."""

    address: int
    shape: tuple[int, ...]


Regions: TypeAlias = Sequence[Region[Buffer]]


class LaunchGroup(NamedTuple):
    """The layers and parts of one launch."""

    layers: tuple[int, ...]
    parts: list[int]
    sources: list[Buffer]  # one for each part
    target: Buffer
    src: MemoryView
    dst: MemoryView

    @property
    def traced(self) -> bool:
        """Whether this is under `jit`, whose caller decides what is compiled for."""
        return any(isinstance(b.array, jax.core.Tracer) for b in (*self.sources, self.target))

    def table(self, values: npt.NDArray[Any]) -> Any:
        """Return values as data and not constants, so that one kernel serves for any."""
        if self.traced:
            return values
        return _uploaded(values.tobytes(), values.dtype, self.target.array.sharding)


def groups_of(src: Regions, dst: Regions) -> list[LaunchGroup]:
    """Gather the layers and parts that lie alike in the same arrays."""
    found = defaultdict(list)
    for part, (source, target) in enumerate(zip(src, dst, strict=True)):
        layers = defaultdict(list)
        for layer, pair in enumerate(zip(source.memories, target.memories, strict=True)):
            layers[pair].append(layer)
        for (origin, buffer), chosen in layers.items():
            alike = (source.strides, origin.array.size, target.strides)
            found[buffer, tuple(chosen), alike].append(part)
    return [
        LaunchGroup(
            layers,
            parts,
            [src[part].memories[layers[0]] for part in parts],
            buffer,
            _view(src, parts, layers),
            _view(dst, parts, layers),
        )
        for (buffer, layers, _), parts in found.items()
    ]


def _view(regions: Regions, parts: Sequence[int], layers: Sequence[int]) -> MemoryView:
    first = regions[parts[0]]
    array = first.memories[layers[0]].array
    starts = tuple(tuple([regions[part].offsets[layer] for layer in layers]) for part in parts)
    return MemoryView(array.size, array.dtype.itemsize, first.strides, starts)


@functools.lru_cache(maxsize=4096)
def _uploaded(values: bytes, dtype: Any, sharding: Any) -> Any:
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.frombuffer(values, dtype), sharding)
