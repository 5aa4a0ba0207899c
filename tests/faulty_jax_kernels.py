"""Writers with the checker's signature `jax`: some right, and some not."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl


def to_cache(rows, scale, dtype):
    if rows.dtype == dtype:
        return rows
    limit = float(jnp.finfo(dtype).max)
    # XLA would multiply by the reciprocal of a lone scale.
    scales = jax.lax.optimization_barrier(jnp.broadcast_to(scale, rows.shape))
    return jnp.clip(rows.astype(jnp.float32) / scales, -limit, limit).astype(dtype)


def scatter(cache, rows, slots):
    """It drops a slot that is past the end, but counts a negative one from there."""
    size = cache.shape[1]
    return cache.at[slots // size, slots % size].set(rows, mode="drop")


def skip_padding(cache, rows, slots):
    return scatter(cache, rows, jnp.where(slots < 0, 1 << 30, slots))


def pallas_scatter(cache, rows, slots, interpret=True):
    def kernel(slots_ref, rows_ref, _, cache_ref):
        row = pl.program_id(0)
        slot = slots_ref[row]

        @pl.when(slot >= 0)
        def _():
            cache_ref[slot // cache.shape[1], slot % cache.shape[1]] = rows_ref[row]

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(cache.shape, cache.dtype),
        grid=slots.shape,
        input_output_aliases={2: 0},
        interpret=interpret,
    )(slots, rows, cache)


def writer(put=skip_padding, convert=to_cache, result=lambda new, old: new):
    def write_one(cache, rows, slots, scale):
        return put(cache, convert(rows, scale, cache.dtype), slots)

    @functools.partial(jax.jit, donate_argnums=(2, 3))
    def write(key, value, key_cache, value_cache, slots, k_scale, v_scale):
        new = (
            write_one(key_cache, key, slots, k_scale),
            write_one(value_cache, value, slots, v_scale),
        )
        return result(new, (key_cache, value_cache))

    return write


def _as_hnd(cache, rows, slots):
    blocks, size, heads, width = cache.shape
    pages = cache.reshape(blocks, heads, size, width).swapaxes(1, 2)
    return skip_padding(pages, rows, slots).swapaxes(1, 2).reshape(cache.shape)


correct = writer()
pallas = writer(put=pallas_scatter)
not_interpreted = writer(put=functools.partial(pallas_scatter, interpret=False))
wraps_padding = writer(put=scatter)
as_hnd = writer(put=_as_hnd)
no_scale = writer(convert=lambda rows, scale, dtype: to_cache(rows, 1.0, dtype))
returns_old_values = writer(result=lambda new, old: (new[0], old[1]))
returns_one = writer(result=lambda new, old: new[0])
returns_float32 = writer(result=lambda new, old: [cache.astype(jnp.float32) for cache in new])


@jax.jit
def head_major(key, value, key_cache, value_cache, *rest):
    """For JAX's own paged attention, whose caches are [heads, blocks, block size, head size]."""
    caches = (cache.transpose(1, 2, 0, 3) for cache in (key_cache, value_cache))
    return [cache.transpose(2, 0, 1, 3) for cache in correct(key, value, *caches, *rest)]


@jax.jit
def tpu(key, value, kv_cache, _, slots, k_scale, v_scale):
    """Each head's K and V alternate, and the padding of a written row becomes 0."""
    parts = [to_cache(key, k_scale, kv_cache.dtype), to_cache(value, v_scale, kv_cache.dtype)]
    rows = jnp.stack(parts, 2).reshape(len(key), -1, key.shape[2])
    _, _, words, packing, lanes = kv_cache.shape
    rows = jnp.pad(rows, ((0, 0), (0, words * packing - rows.shape[1]), (0, lanes - key.shape[2])))
    rows = rows.reshape(len(key), words, packing, lanes)
    return skip_padding(kv_cache, rows, slots), None
