"""`write`, `read` and `reshard` on a `JaxCache`. All three can be traced by `jit`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from altkv import pallas_kernels
from altkv.arguments import cache_slots, check_not_past_end, check_rows, common_share
from altkv.bridge.views import strides_of
from altkv.cache import dense_regions
from altkv.errors import AltKVError, check_tokens
from altkv.jax_cache import JAX_DTYPES, JaxCache, check_array, device_of
from altkv.layout import Region, Slots
from altkv.pallas_kernels import BITS, Buffer, Cast
from altkv.pallas_runs import check_copy_allowed, record
from altkv.slots import CPU, check_table_length, expand, host_indices
from altkv.spec import dtype_name

FLOATS = tuple(JAX_DTYPES[name] for name in ("float32", "float16", "bfloat16"))


def write(cache: JaxCache, layer: int, key: Any, value: Any, slots: Any) -> JaxCache:
    for name, rows in (("key", key), ("value", value)):
        check_array(name, rows)
    slots, dtype = _slots(slots, cache), JAX_DTYPES[cache.spec.dtype]
    convertible = FLOATS if dtype.itemsize == 1 else ()
    check_rows(cache.regions, (key, value), len(slots), dtype=dtype, convertible=convertible)
    device_of([*cache.leaves, key, value])
    if not len(slots):
        return cache

    buffers = cache.buffers()
    regions = _layer(cache, layer, buffers)
    copied = _copied_bytes(regions)
    lowerings = pallas_kernels.write(
        regions,
        [_tokens_as_blocks(Buffer(rows, buffers[0].chip)) for rows in (key, value)],
        slots,
        num_slots=cache.num_slots,
        cast=None if key.dtype == dtype else Cast(dtype_name(key.dtype), cache.spec.dtype),
        scales=list(cache.scales[:, layer]),
    )
    record("write", lowerings, copied)
    return cache.holding_buffers(buffers)


def read(cache: JaxCache, layer: int, slots: Any, dtype: Any) -> tuple[jax.Array, jax.Array]:
    if dtype is not None and dtype not in FLOATS:
        raise AltKVError(f"cannot read as {dtype!r}: use one of {FLOATS}, or leave dtype out")
    if not isinstance(slots, jax.core.Tracer):
        check_not_past_end(cache, slots)
    slots, spec, buffers = _slots(slots, cache), cache.spec, cache.buffers()
    shape = spec.shape(len(slots))._replace(layers=1, block_size=1)
    size = (shape.blocks, shape.heads, sum(shape.widths))
    out = Buffer(jnp.zeros(size, BITS[spec.itemsize]), buffers[0].chip, donated=True)
    if len(slots):
        wanted = jnp.where(slots < cache.num_slots, slots, -1)
        source, target = _layer(cache, layer, buffers), dense_regions(out, "LBNHC", shape)
        record("reshard", pallas_kernels.reshard(source, wanted, target, np.arange(len(slots))), 0)

    stored = lax.bitcast_convert_type(out.array, JAX_DTYPES[spec.dtype])
    key, value = jnp.split(stored, shape.widths[:1], axis=2)
    if dtype is None:
        return key, value
    k_scale, v_scale = cache.scales[:, layer, :, None]
    key, value = key.astype(jnp.float32) * k_scale, value.astype(jnp.float32) * v_scale
    return key.astype(dtype), value.astype(dtype)


def reshard(
    src: JaxCache, src_blocks: Any, dst: JaxCache, dst_blocks: Any, tokens: range
) -> JaxCache:
    share = common_share(src, dst)
    device_of(src.leaves + dst.leaves)
    sources = _table_slots("src_blocks", src, src_blocks, tokens, distinct=False)
    targets = _table_slots("dst_blocks", dst, dst_blocks, tokens, distinct=True)
    if not (share and tokens):
        return dst
    src_buffers, buffers = src.buffers(), dst.buffers()
    source = [region.bound_to(src_buffers) for region in src.select(share)]
    target = [region.bound_to(buffers) for region in dst.select(share)]
    copied = _copied_bytes(target)
    record("reshard", pallas_kernels.reshard(source, sources, target, targets), copied)
    return dst.holding_buffers(buffers)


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
    array = (
        _traced("slots", slots) if isinstance(slots, jax.Array) else host_indices("slots", slots)
    )
    return _narrow(array, cache.num_slots)


def _table_slots(name: str, cache: JaxCache, blocks: Any, tokens: range, *, distinct: bool) -> Any:
    if not isinstance(blocks, jax.core.Tracer):
        return expand(cache_slots(name, cache, blocks, tokens, distinct=distinct), CPU).numpy()
    # A traced table has no values to check, so tokens in blocks that do not exist are skipped.
    check_tokens(tokens)
    size = cache.spec.block_size
    check_table_length(name, Slots(_traced(name, blocks), size, tokens))
    positions = np.arange(tokens.start, tokens.stop, dtype=np.int32)
    block = _narrow(blocks, cache.num_blocks)[positions // size]
    real = (block >= 0) & (block < cache.num_blocks)
    pallas_kernels.check_slot(cache.num_slots - 1)
    return jnp.where(real, block * size + positions % size, -1)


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
