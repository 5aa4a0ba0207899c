"""The host's side of the kernels that take lists of slots: `tiled`, and `tpu`."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from altkv.core.layout import Slots
from altkv.pallas_kernels import tiled
from altkv.pallas_kernels.floats import Cast
from altkv.pallas_kernels.groups import LaunchGroup
from altkv.pallas_kernels.operands import (
    BITS,
    Chip,
    LaunchSpec,
    MemoryView,
    Operands,
    PallasKernel,
)

SHORTEST_RESHARD = 16
INTERPRETER_SLOTS = 1024  # in each launch of a reshard, so that it has one length


def launch_all(
    name: str,
    groups: Sequence[LaunchGroup],
    src_slots: Slots[Any],
    dst_slots: Slots[Any],
    *,
    num_slots: int,
    cast: Cast | None,
    tables: Sequence[Any],
) -> set[str]:
    """Launch a kernel for each group, as `launch` describes. Return the lowerings used."""
    padded = groups[0].target.chip == "cpu" and not any(group.traced for group in groups)
    batches: list[tuple[Any, Any]]
    if name == "write":
        batches = [(None, dst_slots.blocks)]
    else:
        length = max(SHORTEST_RESHARD, 1 << (len(dst_slots) - 1).bit_length())
        length = INTERPRETER_SLOTS if padded else length
        batches = [
            (
                _listed(src_slots[first:][:length], length),
                _listed(dst_slots[first:][:length], length),
            )
            for first in range(0, len(dst_slots), length)
        ]

    # Plan them all first, so that a refusal comes before any byte has changed.
    launches = []
    for group in groups:
        sizes = len(batches[0][1]), len(group.parts), len(group.layers)
        spec = LaunchSpec(name, *sizes, num_slots, cast)
        launches.append((group, *_plan(spec, group.src, group.dst, group.target.chip)))

    for (sources, targets), (group, kernel, starts) in itertools.product(batches, launches):
        scales = tuple([_of_layers(t[part], group.layers) for part in group.parts] for t in tables)
        arrays = tuple(source.array for source in group.sources)
        used = _used(targets) if padded else None
        operands = Operands(group.table(starts), sources, targets, scales, arrays, used)
        run = _run_donating if group.target.donated else _run_keeping
        scale_shape = len(group.layers), group.dst.strides.head.size
        group.target.array = run(kernel, scale_shape, operands, group.target.array)
    return {kernel.lowering for _, kernel, _ in launches}


def _listed(slots: Slots[Any], length: int) -> Any:
    """Write the slots out, and add some to skip, so that few lengths are ever compiled for."""
    extra = (0, length - len(slots))
    if not isinstance(slots.blocks, np.ndarray):
        return jnp.pad(slots.blocks[slots.used], extra, constant_values=-1)
    block, token = divmod(np.arange(slots.tokens.start, slots.tokens.stop), slots.block_size)
    listed = (slots.blocks[block] * slots.block_size + token).clip(-1).astype(np.int32)
    return np.pad(listed, extra, constant_values=-1)


def _used(slots: Any) -> Any:
    """Return how many slots there are up to the last that is not negative, and at least one."""
    if isinstance(slots, jax.core.Tracer):
        return None
    words = np.asarray(slots).reshape(len(slots), -1)
    return np.int32(np.flatnonzero(words[:, 0] >= 0).max(initial=0) + 1)


def _of_layers(scales: Any, layers: Sequence[int]) -> Any:
    return scales[list(layers)] if scales.ndim == 2 else scales


@functools.lru_cache(maxsize=4096)
def _plan(
    spec: LaunchSpec, src: MemoryView, dst: MemoryView, chip: Chip
) -> tuple[PallasKernel, Any]:
    kernel: PallasKernel
    if chip.startswith("tpu"):
        from altkv.pallas_kernels import tpu

        kernel, starts = tpu.plan(spec, src, dst, chip)
    else:
        kernel, starts = tiled.plan(spec, src, dst, chip)
    return kernel, np.array(starts, np.int32)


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
