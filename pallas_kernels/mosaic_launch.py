"""The host's side of the Mosaic GPU kernel. Counts and starts are data, so neither compiles."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from altkv.core.layout import Slots
from altkv.errors import AltKVError
from altkv.pallas_kernels.floats import Cast
from altkv.pallas_kernels.groups import ArrayAddress, Buffer, LaunchGroup
from altkv.pallas_kernels.mosaic import (
    HEADER_WORDS,
    START_BYTES,
    LaunchSide,
    MosaicKernel,
    MosaicOperands,
)
from altkv.pallas_kernels.operands import INDEX_LIMIT, MemoryView
from altkv.pallas_kernels.vectors import joined, share

TABLE_ENTRIES = 4096  # of a block table on the host. A longer one takes several launches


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
    count = len(dst_slots)
    traced = any(group.traced for group in groups)
    # JAX compiles for the length of each array anyway, so then the grid may as well fit it.
    exact = traced or any(isinstance(s.blocks, jax.Array) for s in (src_slots, dst_slots))

    # Plan them all first, so that a refusal comes before any byte has changed.
    launches = []
    for group in groups:
        if not cast and len(set(group.sources)) == 1 and (views := _joined(group.src, group.dst)):
            group = group._replace(
                parts=group.parts[:1], sources=group.sources[:1], src=views[0], dst=views[1]
            )
        sharing = _share(group.src, group.dst, cast is not None)
        tiles = sharing.tiles(count)
        if tiles * sharing.tile >= INDEX_LIMIT:
            raise AltKVError(f"Pallas cannot move {count:,} tokens at once: use fewer")
        scales = [[table[part] for table in tables] for part in group.parts]
        kernel = MosaicKernel(
            name,
            _side(group.src, group.sources[0], src_slots, INDEX_LIMIT),
            _side(group.dst, group.target, dst_slots, num_slots),
            sharing._replace(programs=min(sharing.programs, tiles)) if exact else sharing,
            len(group.layers),
            cast,
            tuple(tuple(math.prod(s.shape[-1:]) > 1 for s in part) for part in scales),
        )
        launches.append((group, kernel, scales))

    batches = [(src_slots, dst_slots)] if exact else _batches(src_slots, dst_slots)
    for batch in batches:
        header, src_table, dst_table = _header(groups[0], *batch, padded=not exact)
        for group, kernel, scales in launches:
            operands = MosaicOperands(
                header,
                group.table(_starts(group, scales)),
                src_table,
                dst_table,
                tuple(source.array for source in group.sources),
                tuple(tuple(_operand(group, scale) for scale in part) for part in scales),
            )
            run = _run_donating if group.target.donated else _run_keeping
            group.target.array = run(kernel, operands, group.target.array)
    return {"mosaic_gpu"}


_joined = functools.lru_cache(maxsize=4096)(joined)
_share = functools.lru_cache(maxsize=4096)(share)


def _in_a_row(slots: Slots[Any]) -> bool:
    """Whether these are part of one block that is longer than any request."""
    return slots.block_size >= INDEX_LIMIT


def _side(view: MemoryView, buffer: Buffer, slots: Slots[Any], num_slots: int) -> LaunchSide:
    block_size = 0 if _in_a_row(slots) else slots.block_size
    word_bytes = slots.blocks.itemsize if isinstance(slots.blocks, jax.Array) else 4
    entry_bytes = word_bytes * math.prod(slots.blocks.shape[1:])
    return LaunchSide(
        view.strides, view.itemsize, buffer.by_address, block_size, entry_bytes, num_slots
    )


def _batches(*sides: Slots[Any]) -> Iterator[tuple[Slots[Any], Slots[Any]]]:
    """Cut both sides' tokens so that no table on the host has more than `TABLE_ENTRIES`."""
    src, dst = sides
    while len(dst):
        on_host = [s for s in (src, dst) if isinstance(s.blocks, np.ndarray)]
        count = min([len(dst), *(TABLE_ENTRIES * s.block_size - s.skipped for s in on_host)])
        yield src[:count], dst[:count]
        src, dst = src[count:], dst[count:]


def _header(group: LaunchGroup, src: Slots[Any], dst: Slots[Any], *, padded: bool) -> list[Any]:
    """Return the header and each side's table. Those from the host follow it, in one upload."""
    firsts, starts, tables, following = [], [], [], []
    words = HEADER_WORDS
    for slots in src, dst:
        start, table = 0, slots.blocks
        if _in_a_row(slots):
            first, table = slots.tokens.start, None
        elif isinstance(table, ArrayAddress):
            first, start, table = slots.tokens.start, table.address, None
        elif isinstance(table, np.ndarray):
            entries = table[slots.used].clip(-1)
            following.append(np.resize(entries, TABLE_ENTRIES) if padded else entries)
            first, start = slots.skipped, 4 * words
            words += len(following[-1])
        else:
            first = slots.tokens.start
        firsts.append(first)
        starts.append(start)
        tables.append(table)

    values = np.concatenate(
        [[len(dst), *firsts, 0], np.array(starts, np.uint64).view(np.uint32), *following],
        dtype=np.uint32,
        casting="unsafe",
    )
    if following and not group.traced:  # which would seldom be wanted again
        header = jax.device_put(values, group.target.array.sharding)
    else:
        header = group.table(values)
    return [header, *(header if isinstance(table, np.ndarray) else table for table in tables)]


def _starts(group: LaunchGroup, scales: Sequence[Sequence[Any]]) -> Any:
    starts = np.zeros((len(group.layers), len(group.parts), START_BYTES // 8), np.int64)
    for column, view in enumerate((group.src, group.dst)):
        starts[..., column] = np.transpose(view.starts) * view.itemsize
    for part, lists in enumerate(scales):
        for column, scale in enumerate(lists, 2):
            if isinstance(scale, ArrayAddress):
                starts[:, part, column] = scale.address
            elif scale.ndim == 2:
                starts[:, part, column] = np.multiply(group.layers, 4 * scale.shape[1])
    return starts.reshape(-1).view(np.uint32)


def _operand(group: LaunchGroup, scale: Any) -> Any:
    if isinstance(scale, ArrayAddress):
        return None
    if isinstance(scale, jax.Array):
        return (scale if scale.ndim else scale[None]).astype(np.float32)
    return group.table(np.asarray(scale, np.float32).ravel())


def _run(kernel: MosaicKernel, operands: MosaicOperands, memory: jax.Array) -> Any:
    return kernel(operands, memory)


_run_keeping = jax.jit(_run, static_argnums=0)
_run_donating = jax.jit(_run, static_argnums=0, donate_argnums=2)
