"""`write`, `read` and `reshard` on a `ShardedJaxCache`: each device runs its own rank's kernels.

Under `shard_map` all devices run one program. What differs between ranks is therefore data, which
the device's index picks from a table. Where the kernels themselves differ, every device launches
each of them, and has its slots set to -1 in those that are not its own.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from altkv import pallas_kernels
from altkv.backends.watch import check_copy_allowed, record
from altkv.cache.base import dense_regions
from altkv.cache.jax_arrays import check_array, is_traced
from altkv.cache.jax_sharded import MeshAxes, ShardedJaxCache, axes_size
from altkv.core.layout import Conversion, Layout, Region
from altkv.core.plan import Overlap
from altkv.core.spec import CacheSpec
from altkv.errors import AltKVError
from altkv.ops import jax as one_rank
from altkv.ops.checks import check_layer, common_overlaps, new_rows
from altkv.pallas_kernels import BITS, Buffer

EVERYWHERE = PartitionSpec()
CHUNK_LAYOUT = "BLNHC"


def write(cache: ShardedJaxCache, layer: int, key: Any, value: Any, slots: Any) -> Any:
    """As `altkv.write`, where `key` and `value` have all the model's heads."""
    first = cache._rank_in(0)
    layer = check_layer(first, layer)
    rows = new_rows(first, key, value)
    heads = first.spec.kv_heads
    for name, array, width in zip(("key", "value"), rows, first.spec.row_widths, strict=False):
        check_array(name, array)
        if array.shape[1:] != (heads, width):
            raise AltKVError(
                f"{name} has shape {array.shape}, but a sharded cache takes all the model's heads: "
                f"[tokens, {heads} heads, {width} channels]"
            )
    slots = one_rank.device_slots(slots, first)
    _check_in_place(cache, rows, slots)
    by_heads = PartitionSpec(None, _row_axes(cache, first.spec) or None, None)
    rows = tuple(_placed(array, cache, by_heads) for array in rows)
    return _write(cache, rows, _placed(slots, cache, EVERYWHERE), layer=layer, by_heads=by_heads)


@functools.partial(jax.jit, static_argnames=("layer", "by_heads"))
def _write(cache: Any, rows: Sequence[Any], slots: Any, *, layer: int, by_heads: Any) -> Any:
    spec = cache.spec

    def on_device(leaves: list[Any], rows: Sequence[Any], slots: Any) -> Any:
        count, at_hand = len(spec.heads(0)), rows[0].shape[1]
        if count < at_hand:
            start = _by_rank(cache, lambda rank: np.int32(spec.heads(rank).start % at_hand))
            rows = [lax.dynamic_slice_in_dim(array, start, count, 1) for array in rows]
        key, value = rows[0], rows[1] if len(rows) > 1 else None
        scales = _own_scales(cache, layer)
        return one_rank.write(cache._rank_in(0, leaves), layer, key, value, slots, scales).leaves

    own = _partitions(cache)
    run = _on_each_device(cache, on_device, (own, by_heads, EVERYWHERE), own)
    return cache._holding_leaves(run(cache.leaves, rows, slots))


def read(cache: ShardedJaxCache, layer: int, slots: Any, dtype: Any) -> tuple[Any, Any]:
    """As `altkv.read`. The results have all the model's heads, sharded as the cache's are."""
    first = cache._rank_in(0)
    layer = check_layer(first, layer)
    slots = _placed(one_rank.slots_to_read(slots, first, dtype), cache, EVERYWHERE)
    cache = cache._holding_leaves(cache.leaves)  # which are checked, before jit finds one deleted
    parts = _read(cache, slots, layer=layer, dtype=dtype)
    return parts[0], parts[1] if len(parts) > 1 else None


@functools.partial(jax.jit, static_argnames=("layer", "dtype"))
def _read(cache: Any, slots: Any, *, layer: int, dtype: Any) -> Any:
    spec = cache.spec
    axes = _row_axes(cache, spec)
    at_hand = spec.kv_heads // axes_size(cache.mesh, axes)

    def on_device(leaves: list[Any], slots: Any) -> Any:
        scales = _own_scales(cache, layer)
        parts = one_rank.read(cache._rank_in(0, leaves), layer, slots, dtype, scales)
        parts = parts[: len(spec.channels)]
        if len(spec.heads(0)) == at_hand:
            return parts
        # No mesh axes split the heads as the ranks do, so the rows that were read are gathered.
        others, replicas = cache.tp_axes[len(axes) :], spec.tp // spec.kv_heads
        return tuple(lax.all_gather(p, others, axis=1, tiled=True)[:, ::replicas] for p in parts)

    by_heads = PartitionSpec(None, axes or None, None)
    run = _on_each_device(cache, on_device, (_partitions(cache), EVERYWHERE), by_heads)
    return run(cache.leaves, slots)


def reshard(
    src: ShardedJaxCache, src_blocks: Any, dst: ShardedJaxCache, dst_blocks: Any, tokens: range
) -> Any:
    """As `altkv.reshard`, between every rank of `src` and every rank of `dst`."""
    if src.mesh != dst.mesh:
        raise AltKVError(
            f"src is on {src.mesh} and dst on {dst.mesh}: reshard works on one mesh, so give both "
            "the same, or use senders and receivers"
        )
    overlaps = {_sections(route.overlap): route.overlap for route in _routes(src, dst)}
    src_slots = one_rank.request_slots(
        "src_blocks", src._rank_in(0), src_blocks, tokens, written=False
    )
    dst_slots = one_rank.request_slots(
        "dst_blocks", dst._rank_in(0), dst_blocks, tokens, written=True
    )
    slots = {
        (source, target): (
            src_slots[source](overlap.stripes, ordinals),
            dst_slots[target](overlap.stripes, ordinals),
        )
        for (source, target), overlap in overlaps.items()
        if (ordinals := overlap.span(tokens))
    }
    if _check_in_place(dst, src.leaves, slots):
        slots = jax.tree.map(_padded, slots)
    return _reshard(src, dst, jax.tree.map(lambda one: _placed(one, dst, EVERYWHERE), slots))


class _Route(NamedTuple):
    """An overlap that the device `target` needs, and takes from the device `origin`."""

    origin: int
    target: int
    overlap: Overlap
    source: tuple[Region[int], ...]
    destination: tuple[Region[int], ...]
    conversion: Conversion | None


@jax.jit
def _reshard(src: Any, dst: Any, slots: dict[tuple[int, int], tuple[Any, Any]]) -> Any:
    axes = dst.mesh.axis_names

    def on_device(src_leaves: list[Any], dst_leaves: list[Any], slots: Any) -> Any:
        sources = src._rank_in(0, src_leaves).buffers()
        targets = dst._rank_in(0, dst_leaves).buffers()
        lowerings: set[str] = set()

        def launch(devices: list[int], src: Any, src_slots: Any, dst: Any, *rest: Any) -> None:
            own = jnp.isin(lax.axis_index(axes), np.array(devices))
            lowerings.update(pallas_kernels.reshard(src, jnp.where(own, src_slots, -1), dst, *rest))

        for routes in _rounds(_routes(src, dst)):
            overlap = routes[0].overlap
            if _sections(overlap) not in slots:
                continue
            src_slots, dst_slots = slots[_sections(overlap)]
            if routes[0].origin == routes[0].target:
                for route, devices in _alike(routes, "target", lambda route: route[3:]):
                    source, target = (
                        _bound(route.source, sources),
                        _bound(route.destination, targets),
                    )
                    launch(devices, source, src_slots, target, dst_slots, route.conversion)
                continue

            # Only the request's tokens cross between devices, packed densely.
            count, spec, shard = len(src_slots), overlap.match.src.spec, overlap.shard
            shape = spec.shape(1)._replace(
                layers=len(shard.layers), blocks=count, heads=len(shard.heads), block_size=1
            )
            size = Layout.parse(CHUNK_LAYOUT).extent(shape)
            chunk = Buffer(jnp.zeros(size, BITS[spec.itemsize]), sources[0].chip)
            packed, in_a_row = dense_regions(chunk, CHUNK_LAYOUT, shape), np.arange(count)
            for route, devices in _alike(routes, "origin", lambda route: route.source):
                launch(devices, _bound(route.source, sources), src_slots, packed, in_a_row)
            chunk.array = lax.ppermute(chunk.array, axes, [route[:2] for route in routes])
            # A token whose block does not exist was not packed, so it is not unpacked either.
            arrived = jnp.where(src_slots >= 0, in_a_row.astype(np.int32), -1)
            for route, devices in _alike(routes, "target", lambda route: route[4:]):
                target = _bound(route.destination, targets)
                launch(devices, packed, arrived, target, dst_slots, route.conversion)
        if lowerings:
            record("reshard", lowerings, None)
        return [buffer.array for buffer in targets]

    own = _partitions(dst)
    run = _on_each_device(dst, on_device, (_partitions(src), own, EVERYWHERE), own)
    return dst._holding_leaves(run(src.leaves, dst.leaves, slots))


def _routes(src: ShardedJaxCache, dst: ShardedJaxCache) -> list[_Route]:
    return _routes_between(src._static, dst._static)


@functools.lru_cache(maxsize=64)
def _routes_between(*statics: Any) -> list[_Route]:
    """Find each device's overlaps: on itself if it has them, and else on the next that does."""
    src, dst = (ShardedJaxCache(static, None) for static in statics)
    senders, receivers = src._device_ranks(), dst._device_ranks()

    @functools.cache
    def between(sender: int, receiver: int) -> list[tuple[Any, ...]]:
        source, target = src._rank_in(sender), dst._rank_in(receiver)
        return [
            (
                overlap,
                tuple(source.held_sections[overlap.match.source].select(overlap.shard)),
                tuple(target.held_sections[overlap.match.target].select(overlap.shard)),
                conversion,
            )
            for overlap, conversion in common_overlaps(source, target)
        ]

    routes: dict[Hashable, _Route] = {}
    for target, receiver in enumerate(receivers):
        for origin in (*range(target, len(senders)), *range(target)):
            for move in between(senders[origin], receiver):
                route = _Route(origin, target, *move)
                # Two ranks hold the same heads, or none in common.
                routes.setdefault((target, _sections(route.overlap), route.overlap.shard), route)
    return list(routes.values())


def _rounds(routes: Iterable[_Route]) -> list[list[_Route]]:
    """Group routes of one size so that, in a group, a device sends once and receives once."""
    by_kind: defaultdict[Hashable, list[list[_Route]]] = defaultdict(list)
    for route in routes:
        overlap = route.overlap
        rounds = by_kind[_sections(overlap), len(overlap.shard.heads), route.origin == route.target]
        for others in rounds:
            if all(route.origin != one.origin and route.target != one.target for one in others):
                others.append(route)
                break
        else:
            rounds.append([route])
    return [routes for rounds in by_kind.values() for routes in rounds]


def _alike(
    routes: Sequence[_Route], end: str, kernel_of: Callable[[_Route], Hashable]
) -> list[tuple[_Route, list[int]]]:
    """Return a route for each kernel that is needed, and the devices at that `end` which run it."""
    found: dict[Hashable, tuple[_Route, list[int]]] = {}
    for route in routes:
        found.setdefault(kernel_of(route), (route, []))[1].append(getattr(route, end))
    return list(found.values())


def _sections(overlap: Overlap) -> tuple[int, int]:
    return overlap.match.source, overlap.match.target


def _bound(regions: Sequence[Region[int]], buffers: Sequence[Buffer]) -> list[Region[Buffer]]:
    return [region.bound_to(buffers) for region in regions]


def _padded(slots: Any) -> Any:
    """Lengthen to a power of two, so that calls outside `jit` compile for few lengths."""
    extra = (1 << (len(slots) - 1).bit_length()) - len(slots)
    return np.pad(slots, (0, extra), constant_values=-1)


def _check_in_place(cache: ShardedJaxCache, *operands: Any) -> bool:
    """Return whether this call is outside `jit`, where the old cache stays valid."""
    if is_traced((cache.leaves, operands)):
        return False
    check_copy_allowed("a ShardedJaxCache is only changed in place under jit: donate it there")
    return True


def _row_axes(cache: ShardedJaxCache, spec: CacheSpec) -> MeshAxes:
    """Return as many of the TP axes as can split the model's heads."""
    axes = cache.tp_axes
    while spec.kv_heads % axes_size(cache.mesh, axes):
        axes = axes[:-1]
    return axes


def _by_rank(cache: ShardedJaxCache, value_of: Callable[[int], Any]) -> Any:
    """On a device, return the value for its own rank. One that all ranks have stays a constant."""
    table = np.stack([value_of(rank) for rank in range(cache.spec.ranks)])
    if (table == table[0]).all():
        return table[0]
    return jnp.asarray(table)[lax.axis_index(cache.tp_axes)]


def _own_scales(cache: ShardedJaxCache, layer: int) -> Any:
    return _by_rank(cache, lambda rank: cache._rank_in(rank).scales[:, layer])


def _partitions(cache: ShardedJaxCache) -> list[PartitionSpec]:
    return [sharding.spec for sharding in cache._static.shardings]


def _placed(array: Any, cache: ShardedJaxCache, partition: PartitionSpec) -> Any:
    """Give an operand the sharding that `shard_map` is told of, unless the compiler will."""
    if not isinstance(array, jax.core.Tracer):
        return jax.device_put(array, NamedSharding(cache.mesh, partition))
    explicit = cache.mesh.explicit_axes
    if not explicit:
        return array
    entries = [(entry,) if isinstance(entry, str) else entry or () for entry in partition]
    in_type = [tuple(axis for axis in entry if axis in explicit) or None for entry in entries]
    return jax.reshard(array, NamedSharding(cache.mesh, PartitionSpec(*in_type)))


def _on_each_device(cache: ShardedJaxCache, body: Any, in_specs: Any, out_specs: Any) -> Any:
    return jax.shard_map(
        body, mesh=cache.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
