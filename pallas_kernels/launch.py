"""`write` and `reshard` on JAX arrays: one launch for each array that changes."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from altkv.core.layout import Conversion, Region
from altkv.errors import AltKVError
from altkv.pallas_kernels import tiled
from altkv.pallas_kernels.floats import Cast
from altkv.pallas_kernels.operands import (
    BITS,
    INDEX_LIMIT,
    Chip,
    LaunchSpec,
    MemoryView,
    Operands,
    PallasKernel,
)

SHORTEST_RESHARD = 16


@dataclass(eq=False)
class Buffer:
    """A `Region`'s memory: an array of any shape, read in row-major order.

    A kernel replaces `array`, so only the thread that launches kernels may use it.
    """

    array: Any
    chip: Chip
    donated: bool = False  # whether the old array may be consumed


Regions: TypeAlias = Sequence[Region[Buffer]]


def write(
    cache: Regions,
    rows: Regions,
    slots: jax.Array,
    *,
    num_slots: int,
    cast: Cast | None = None,
    scales: Sequence[jax.Array] = (),
) -> set[str]:
    """Store token `i` of `rows` in `slots[i]` of a one-layer cache. Return the lowerings used.

    Args:
        rows: The new tokens, as a cache whose blocks are one token each.
        slots: int32 `[tokens]`, or int64 as int32 `[tokens, 2]`, low word first. One outside
            `range(num_slots)` is skipped.
        scales: With `cast`, for each part, the divisor: float32 `[]` or `[heads]`.

    Raises:
        AltKVError: If Pallas cannot address the cache on its chip. Nothing is then written.
    """
    check_slot(num_slots - 1)
    tables = [scales] if cast else []
    return _launch_all(
        "write", rows, None, cache, slots, num_slots=num_slots, cast=cast, tables=tables
    )


def reshard(
    src: Regions, src_slots: Any, dst: Regions, dst_slots: Any, conversion: Conversion | None = None
) -> set[str]:
    """Copy every layer and head between two lists of slots. Return the lowerings used.

    Each list is a NumPy array, or an int32 JAX one. A token with a negative slot is skipped.

    Raises:
        AltKVError: If Pallas cannot address either cache on its chip. Nothing is then written.
    """
    sources, targets = _padded(src_slots), _padded(dst_slots)
    cast, tables = None, []
    if conversion:
        shape = 2, len(src), len(src[0].memories), -1  # [source/target, part, layer, head]
        scales = np.array(conversion.scales, np.float32).reshape(shape)
        multiplies, divides = (scales != 1).any((1, 2, 3)).tolist()
        moderate = bool((np.abs(np.log2(scales[0])) <= 100).all())
        cast = Cast(conversion.source, conversion.target, multiplies, divides, moderate)
        tables = [scales[side] for side in cast.scales]
    return _launch_all(
        "reshard", src, sources, dst, targets, num_slots=INDEX_LIMIT - 1, cast=cast, tables=tables
    )


def check_slot(slot: int) -> None:
    """Raise `AltKVError` if Pallas cannot index this slot."""
    if slot >= INDEX_LIMIT - 1:
        raise AltKVError(
            f"slot {slot:,} is beyond the 32-bit indices of Pallas: use the triton backend"
        )


def _padded(slots: Any) -> Any:
    """Lengthen to a power of two, so that few lengths are ever compiled for."""
    extra = max(SHORTEST_RESHARD, 1 << (len(slots) - 1).bit_length()) - len(slots)
    if not isinstance(slots, np.ndarray):
        return jnp.pad(slots, (0, extra), constant_values=-1)
    check_slot(int(slots.max()))
    return np.concatenate([slots, np.full(extra, -1)], dtype=np.int32)


def _launch_all(
    name: str,
    src: Regions,
    src_slots: Any,
    dst: Regions,
    dst_slots: Any,
    *,
    num_slots: int,
    cast: Cast | None,
    tables: Sequence[Any],
) -> set[str]:
    """Launch a kernel for each group of layers and parts, and return the lowerings used.

    A table has each part's scales: `[layer, head]`, or for one layer `[head]` or `[]`.
    """
    # Plan them all first, so that a refusal comes before any byte has changed.
    launches = []
    for buffer, layers, parts in _groups(src, dst):
        spec = LaunchSpec(name, len(dst_slots), len(parts), len(layers), num_slots, cast)
        source, target = _view(src, parts, layers), _view(dst, parts, layers)
        kernel, starts = _plan(spec, source, target, buffer.chip)
        launches.append((buffer, layers, parts, kernel, starts))

    for buffer, layers, parts, kernel, starts in launches:
        sources = tuple(src[part].memories[layers[0]].array for part in parts)
        scales = tuple([_of_layers(table[part], layers) for part in parts] for table in tables)
        operands = Operands(_table(starts, buffer.array), src_slots, dst_slots, scales, sources)
        run = _run_donating if buffer.donated else _run_keeping
        scale_shape = len(layers), dst[0].strides.head.size
        buffer.array = run(kernel, scale_shape, operands, buffer.array)
    return {kernel.lowering for *_, kernel, _ in launches}


def _of_layers(scales: Any, layers: Sequence[int]) -> Any:
    return scales[list(layers)] if scales.ndim == 2 else scales


def _groups(src: Regions, dst: Regions) -> list[tuple[Buffer, tuple[int, ...], list[int]]]:
    """The layers and parts that can share a launch, with the buffer that it changes."""
    groups = defaultdict(list)
    for part, (source, target) in enumerate(zip(src, dst, strict=True)):
        layers = defaultdict(list)
        for layer, pair in enumerate(zip(source.memories, target.memories, strict=True)):
            layers[pair].append(layer)
        for (origin, buffer), chosen in layers.items():
            alike = (source.strides, origin.array.size, target.strides)
            groups[buffer, tuple(chosen), alike].append(part)
    return [(buffer, layers, parts) for (buffer, layers, _), parts in groups.items()]


def _view(regions: Regions, parts: Sequence[int], layers: Sequence[int]) -> MemoryView:
    first = regions[parts[0]]
    array = first.memories[layers[0]].array
    starts = tuple(tuple([regions[part].offsets[layer] for layer in layers]) for part in parts)
    return MemoryView(array.size, array.dtype.itemsize, first.strides, starts)


@functools.lru_cache(maxsize=4096)
def _plan(
    spec: LaunchSpec, src: MemoryView, dst: MemoryView, chip: Chip
) -> tuple[PallasKernel, tuple[int, ...]]:
    kernel: PallasKernel
    if chip.startswith("tpu"):
        from altkv.pallas_kernels import tpu

        kernel, starts = tpu.plan(spec, src, dst, chip)
    else:
        kernel, starts = tiled.plan(spec, src, dst, chip)
    return kernel, tuple(starts)


def _table(starts: tuple[int, ...], beside: Any) -> Any:
    """Starts are data and not constants, so that one compiled kernel serves every layer."""
    if isinstance(beside, jax.core.Tracer):
        return np.array(starts, dtype=np.int32)
    return _uploaded(starts, beside.sharding)


@functools.lru_cache(maxsize=4096)
def _uploaded(starts: tuple[int, ...], sharding: Any) -> Any:
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.array(starts, dtype=np.int32), sharding)


def _run(
    kernel: PallasKernel, scale_shape: tuple[int, int], operands: Operands, memory: jax.Array
) -> Any:
    """On a GPU, none of these reshapes and casts of a memory moves a byte."""
    scales = tuple(
        _bits(jnp.stack([jnp.broadcast_to(part, scale_shape) for part in table]))
        for table in operands.scales
    )
    operands = operands._replace(
        dst_slots=operands.dst_slots.reshape(-1),
        scales=scales,
        sources=tuple(map(_bits, operands.sources)),
    )
    return lax.bitcast_convert_type(
        kernel(operands, _bits(memory)).reshape(memory.shape), memory.dtype
    )


def _bits(array: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(array, BITS[array.dtype.itemsize])


_run_keeping = jax.jit(_run, static_argnums=(0, 1))
_run_donating = jax.jit(_run, static_argnums=(0, 1), donate_argnums=3)
