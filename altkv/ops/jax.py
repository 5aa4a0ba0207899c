"""`write`, `read` and `reshard` on one rank's cache in JAX. All three can be traced by `jit`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from altkv import pallas_kernels
from altkv.backends.slots import expand_on_host
from altkv.backends.watch import check_copy_allowed, record
from altkv.bridge.views import strides_of
from altkv.cache.base import Cache, dense_regions
from altkv.cache.indices import check_table_length, host_indices
from altkv.cache.jax import JaxCache, jax_dtype
from altkv.cache.jax_arrays import JaxRankCache, check_array, device_of, is_traced
from altkv.cache.tables import Table, check_one_state, local_positions, read_table
from altkv.core.formats import UNQUANTISED, dtype_name
from altkv.core.groups import Section
from altkv.core.layout import Region, Slots
from altkv.core.tokens import Stripes, local_range
from altkv.core.validate import check_tokens
from altkv.errors import AltKVError
from altkv.ops.checks import (
    check_layer,
    check_not_past_end,
    check_real_values,
    check_rows,
    common_overlaps,
    new_rows,
    split_planes,
)
from altkv.pallas_kernels import BITS, Buffer, Cast

FLOATS = tuple(map(jax_dtype, UNQUANTISED))

# Lists the slots of an overlap's tokens, given as ordinals among its stripes.
SlotsOf: TypeAlias = Callable[[Stripes, range], Any]


def write(
    cache: JaxCache, layer: int, key: Any, value: Any, slots: Any, scales: Any = None
) -> JaxCache:
    """As `altkv.write`. Any `scales`, as `[K or V, head]`, stand in for the layer's own."""
    layer = check_layer(cache, layer)
    parts = new_rows(cache, key, value)
    for name, rows in zip(("key", "value"), parts, strict=False):
        check_array(name, rows)
    slots = device_slots(slots, cache)
    dtype = jax_dtype(cache.spec.dtype)
    number_format = cache.spec.number_format
    convertible = FLOATS if number_format.scaled and not number_format.opaque else ()
    planes = split_planes(cache, parts) if number_format.planar else [list(parts)]
    for number, plane in enumerate(planes):
        regions = cache.regions[number :: len(planes)]
        check_rows(regions, plane, len(slots), dtype=dtype, convertible=convertible)
    device_of([*cache.leaves, *parts])  # refuses arrays on several devices
    if not len(slots):
        return cache

    buffers = cache.buffers()
    targets = _layer(cache, layer, buffers)
    copied = _copied_bytes(targets)
    lowerings: set[str] = set()
    for number, plane in enumerate(planes):
        lowerings |= pallas_kernels.write(
            targets[number :: len(planes)],
            [_tokens_as_blocks(Buffer(rows, buffers[0].chip)) for rows in plane],
            slots,
            num_slots=cache.num_slots,
            cast=None if key.dtype == dtype else Cast(dtype_name(key.dtype), cache.spec.dtype),
            scales=list(cache.scales[:, layer] if scales is None else scales),
        )
    record("write", lowerings, copied)
    return cache.holding_buffers(buffers)


def read(
    cache: JaxCache, layer: int, slots: Any, dtype: Any, scales: Any = None
) -> tuple[Any, Any]:
    """As `altkv.read`. Any `scales` are as for `write`."""
    layer = check_layer(cache, layer)
    slots = slots_to_read(slots, cache, dtype)
    spec = cache.spec
    buffers = cache.buffers()
    shape = spec.shape(1)._replace(layers=1, blocks=len(slots), block_size=1)
    size = (shape.blocks, shape.heads, sum(shape.widths))
    out = Buffer(jnp.zeros(size, BITS[spec.itemsize]), buffers[0].chip, donated=True)
    if len(slots):
        wanted = jnp.where(slots < cache.num_slots, slots, -1)
        source = _layer(cache, layer, buffers)
        target = dense_regions(out, "LBNHC", shape)
        lowerings = pallas_kernels.reshard(source, wanted, target, np.arange(len(slots)))
        record("reshard", lowerings, 0)

    stored = lax.bitcast_convert_type(out.array, jax_dtype(spec.dtype))
    parts = jnp.split(stored, spec.row_widths[:-1], axis=2)
    if dtype is not None:
        scales = cache.scales[:, layer] if scales is None else scales
        scaled = zip(parts, scales[..., None], strict=True)
        parts = [(part.astype(jnp.float32) * scale).astype(dtype) for part, scale in scaled]
    return parts[0], parts[1] if len(parts) > 1 else None


def reshard(
    src: JaxRankCache, src_blocks: Any, dst: JaxRankCache, dst_blocks: Any, tokens: range
) -> JaxRankCache:
    """As `altkv.reshard`, with both caches known to be JAX's."""
    overlaps = common_overlaps(src, dst)
    device_of(src.leaves + dst.leaves)  # refuses arrays on several devices
    src_slots = request_slots("src_blocks", src, src_blocks, tokens, written=False)
    dst_slots = request_slots("dst_blocks", dst, dst_blocks, tokens, written=True)
    dst_buffers = dst.buffers()
    sources = src.bound_to(src.buffers()).held_sections
    targets = dst.bound_to(dst_buffers).held_sections
    for overlap, conversion in overlaps:
        ordinals, match = overlap.span(tokens), overlap.match
        if not ordinals:
            continue
        source = sources[match.source].select(overlap.shard)
        target = targets[match.target].select(overlap.shard)
        copied = _copied_bytes(target)
        lowerings = pallas_kernels.reshard(
            source,
            src_slots[match.source](overlap.stripes, ordinals),
            target,
            dst_slots[match.target](overlap.stripes, ordinals),
            conversion,
        )
        record("reshard", lowerings, copied)
    return dst.holding_buffers(dst_buffers)


def _layer(cache: JaxCache, layer: int, buffers: Sequence[Buffer]) -> list[Region[Buffer]]:
    return [region.bound_to(buffers).layer(layer) for region in cache.regions]


def _tokens_as_blocks(rows: Buffer) -> Region[Buffer]:
    tokens, heads, width = rows.array.shape
    strides = strides_of((tokens, 1, heads, width), (heads * width, 0, width, 1), "BNHD")
    return Region((rows,), (0,), strides)


def _copied_bytes(regions: Sequence[Region[Buffer]]) -> int | None:
    """Outside `jit` the old cache stays valid, so every array that changes is copied whole."""
    arrays = [buffer.array for buffer in {m for region in regions for m in region.memories}]
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        return None
    check_copy_allowed("a JaxCache is only changed in place under jit: donate it there")
    return sum(array.nbytes for array in arrays)


def device_slots(slots: Any, cache: JaxCache) -> Any:
    """Return slots as int32. One that is too large stays past the end, and does not wrap round."""
    if isinstance(slots, jax.Array):
        return _narrow(_traced("slots", slots), cache.num_slots)
    return _narrow(host_indices("slots", slots), cache.num_slots)


def slots_to_read(slots: Any, cache: JaxCache, dtype: Any) -> Any:
    """Check the arguments of `read`, and return its slots as int32."""
    check_real_values(cache, dtype)
    if dtype is not None and dtype not in FLOATS:
        raise AltKVError(f"cannot read as {dtype!r}: use one of {FLOATS}, or leave dtype out")
    if not isinstance(slots, jax.core.Tracer):
        check_not_past_end(cache, slots)
    return device_slots(slots, cache)


def request_slots(
    name: str, cache: JaxRankCache, blocks: Any, tokens: range, *, written: bool
) -> dict[int, SlotsOf]:
    """Check a block table, or a mixed cache's list of them. The result is by section."""
    for held in cache.held_sections.values():
        pallas_kernels.check_slot(held.num_slots - 1)
    if not is_traced(blocks):
        tables = cache.tables(name, blocks, tokens, written=written)
        return {index: _listed(table) for index, table in tables.items()}
    by_group = cache._tables_by_group(name, blocks)
    check_tokens(tokens)
    found = {}
    for index, held in cache.held_sections.items():
        section = cache.sections[index]
        label, table = by_group[section.group]
        if is_traced(table):
            found[index] = _traced_slots(label, jnp.asarray(table), tokens, section, held)
            continue
        where: dict[str, Any] = {"rank": held.rank, "num_blocks": held.num_blocks}
        found[index] = _listed(
            read_table(label, table, tokens, section=section, written=written, **where)
        )
    return found


def _listed(table: Table) -> SlotsOf:
    return lambda stripes, span: expand_on_host(table.slots(stripes, span)).astype(np.int32)


def _traced_slots(
    name: str, blocks: Any, tokens: range, section: Section, cache: Cache[Any]
) -> SlotsOf:
    """A traced table has no values to check, so tokens in blocks that do not exist are skipped."""
    size = cache.spec.block_size
    check_one_state(name, _traced(name, blocks), tokens, section)
    held = local_range(cache.spec, cache.rank, section.retention.live(tokens))
    check_table_length(name, Slots(blocks, size, held))

    def slots(stripes: Stripes, span: range) -> Any:
        positions = local_positions(section, stripes, span).astype(np.int32)
        block = _narrow(blocks, cache.num_blocks)[positions // size]
        real = (block >= 0) & (block < cache.num_blocks)
        return jnp.where(real, block * size + positions % size, -1)

    return slots


def _traced(name: str, indices: Any) -> Any:
    if indices.ndim != 1 or indices.dtype not in (jnp.int32, jnp.int64):
        raise AltKVError(
            f"{name} must be a 1-D int32 or int64 array, "
            f"not {indices.dtype} of shape {indices.shape}"
        )
    return indices


def _narrow(indices: Any, limit: int) -> Any:
    pallas_kernels.check_slot(limit - 1)
    return indices if indices.dtype == jnp.int32 else indices.clip(-1, limit).astype(np.int32)
