"""`write`, `read` and `reshard` on a `JaxCache`. All three can be traced by `jit`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from altkv import pallas_kernels
from altkv.backends.slots import CPU, expand
from altkv.backends.watch import check_copy_allowed, record
from altkv.bridge.views import strides_of
from altkv.cache.base import dense_regions
from altkv.cache.indices import check_table_length, host_indices
from altkv.cache.jax import JaxCache, check_array, device_of, jax_dtype
from altkv.cache.tables import local_positions
from altkv.core.formats import UNQUANTISED, dtype_name
from altkv.core.layout import Region, Slots
from altkv.core.tokens import Stripes, local_range
from altkv.core.validate import check_tokens
from altkv.errors import AltKVError
from altkv.ops.checks import check_not_past_end, check_rows, common_overlaps, new_rows, split_planes
from altkv.pallas_kernels import BITS, Buffer, Cast

FLOATS = tuple(map(jax_dtype, UNQUANTISED))


def write(cache: JaxCache, layer: int, key: Any, value: Any, slots: Any) -> JaxCache:
    """As `altkv.write`, with `layer` checked already."""
    parts = new_rows(cache, key, value)
    for name, rows in zip(("key", "value"), parts, strict=False):
        check_array(name, rows)
    slots = _slots(slots, cache)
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
            scales=list(cache.scales[:, layer]),
        )
    record("write", lowerings, copied)
    return cache.holding_buffers(buffers)


def read(cache: JaxCache, layer: int, slots: Any, dtype: Any) -> tuple[Any, Any]:
    """As `altkv.read`, with `layer` checked already."""
    if dtype is not None and dtype not in FLOATS:
        raise AltKVError(f"cannot read as {dtype!r}: use one of {FLOATS}, or leave dtype out")
    if not isinstance(slots, jax.core.Tracer):
        check_not_past_end(cache, slots)
    slots = _slots(slots, cache)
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
        scaled = zip(parts, cache.scales[:, layer, :, None], strict=True)
        parts = [(part.astype(jnp.float32) * scale).astype(dtype) for part, scale in scaled]
    return parts[0], parts[1] if len(parts) > 1 else None


def reshard(
    src: JaxCache, src_blocks: Any, dst: JaxCache, dst_blocks: Any, tokens: range
) -> JaxCache:
    """As `altkv.reshard`, with both caches known to be JAX's."""
    overlaps = common_overlaps(src, dst)
    device_of(src.leaves + dst.leaves)  # refuses arrays on several devices
    src_slots = _table("src_blocks", src, src_blocks, tokens, written=False)
    dst_slots = _table("dst_blocks", dst, dst_blocks, tokens, written=True)
    src_buffers = src.buffers()
    dst_buffers = dst.buffers()
    for overlap, conversion in overlaps:
        ordinals = overlap.span(tokens)
        if not ordinals:
            continue
        source = [region.bound_to(src_buffers) for region in src.select(overlap.shard)]
        target = [region.bound_to(dst_buffers) for region in dst.select(overlap.shard)]
        copied = _copied_bytes(target)
        lowerings = pallas_kernels.reshard(
            source,
            src_slots(overlap.stripes, ordinals),
            target,
            dst_slots(overlap.stripes, ordinals),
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


def _slots(slots: Any, cache: JaxCache) -> Any:
    """As int32. One that is too large stays past the end, where a plain cast would wrap round."""
    if isinstance(slots, jax.Array):
        return _narrow(_traced("slots", slots), cache.num_slots)
    return _narrow(host_indices("slots", slots), cache.num_slots)


def _table(
    name: str, cache: JaxCache, blocks: Any, tokens: range, *, written: bool
) -> Callable[[Stripes, range], Any]:
    """Check a block table. The result lists the slots of any overlap's tokens in it."""
    if not isinstance(blocks, jax.core.Tracer):
        table = cache.tables(name, blocks, tokens, written=written)[0]
        return lambda stripes, span: expand(table.slots(stripes, span), CPU).numpy()

    # A traced table has no values to check, so tokens in blocks that do not exist are skipped.
    check_tokens(tokens)
    (section,) = cache.sections
    size = cache.spec.block_size
    held = local_range(cache.spec, cache.rank, section.retention.live(tokens))
    check_table_length(name, Slots(_traced(name, blocks), size, held))
    pallas_kernels.check_slot(cache.num_slots - 1)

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
