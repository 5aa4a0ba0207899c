"""`write`, `read` and `reshard`: each checks its arguments once, then calls a backend."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload
from weakref import WeakKeyDictionary

import torch

from altkv.backends import Regions, check_jax_backend, kernels
from altkv.backends.slots import first_slots, upload
from altkv.cache.base import check_cache, dense_regions
from altkv.cache.indices import Indices, host_indices
from altkv.cache.mixed import MixedCache
from altkv.cache.paged import PagedCache, torch_dtype
from altkv.cache.state import StateCache
from altkv.cache.tables import Blocks
from altkv.core.formats import UNQUANTISED
from altkv.core.layout import Slots
from altkv.core.validate import check_type
from altkv.errors import AltKVError
from altkv.ops.checks import (
    check_layer,
    check_not_past_end,
    check_real_values,
    check_rows,
    new_rows,
    split_planes,
)
from altkv.ops.launch_cache import PreparedWrite, RowBytes, WriteLaunchCache
from altkv.ops.prepared_reshard import prepared_reshard

if TYPE_CHECKING:
    from jax import Array

    from altkv.cache.jax import JaxCache
    from altkv.cache.jax_arrays import JaxArrays
    from altkv.cache.jax_sharded import ShardedJaxCache

JaxPages = TypeVar("JaxPages", "JaxCache", "ShardedJaxCache")
AnyJaxCache = TypeVar("AnyJaxCache", bound="JaxArrays")

FLOATS = tuple(map(torch_dtype, UNQUANTISED))

_LAUNCH_CACHES: WeakKeyDictionary[PagedCache, list[WriteLaunchCache]] = WeakKeyDictionary()


@overload
def write(
    cache: PagedCache,
    layer: int,
    key: torch.Tensor,
    value: torch.Tensor | None,
    slots: Indices,
    *,
    backend: str | None = None,
) -> None: ...
@overload
def write(
    cache: JaxPages,
    layer: int,
    key: Array,
    value: Array | None,
    slots: Indices | Array,
    *,
    backend: str | None = None,
) -> JaxPages: ...
def write(
    cache: Any, layer: int, key: Any, value: Any, slots: Any, *, backend: str | None = None
) -> Any:
    """Store new tokens in one layer.

    With `slots` on the device, a CUDA graph can capture the torch and Triton backends.

    Args:
        cache: A `PagedCache`, which is changed in place, or a `JaxCache`. A `ShardedJaxCache` takes
            keys and values with all the model's heads.
        layer: Counted among this rank's layers, from 0.
        key, value: `[tokens, this rank's heads, channels]`, whatever the cache's layout, with any
            strides. They have the cache's dtype, or any float dtype if the cache is fp8: they are
            then divided by its scales, clamped and rounded. A latent is a `key` whose `value` is
            None. A format with inline scales takes its rows' bytes, as uint8, one plane after
            another. If they are views of the cache itself, what they held before the call is
            stored.
        slots: `block * block_size + offset` for each token, all different. A slot that is
            negative or past the end is skipped, as are rows after the last slot. `jit` itself
            cuts an int64 argument to 32 bits unless x64 is on, so pass it int32.
        backend: `"torch"`, `"triton"` or `"pallas"`. The default is Triton on a GPU and torch on
            the CPU. A `JaxCache` has only Pallas.

    Returns:
        In JAX, the new cache. Otherwise None.

    Raises:
        AltKVError: An argument does not fit the cache. Nothing has been written.
    """
    if getattr(cache, "framework", None) == "jax":
        return _jax_ops(cache, backend).write(cache, layer, key, value, slots)
    layer = check_layer(cache, layer)
    rows = new_rows(cache, key, value)
    if not isinstance(slots, torch.Tensor):
        slots = _device_slots(slots, cache.device)
    for watch in cache.live_scales.layer_watches[layer]:
        if watch.changed():
            cache.live_scales.current()
            break

    launch_caches = _LAUNCH_CACHES.get(cache)
    if launch_caches is None:
        launch_caches = _LAUNCH_CACHES[cache] = [WriteLaunchCache() for _ in cache.holding.layers]
    # If the layer's memory has been moved, replaced or freed, so have these addresses.
    key_memory, value_memory = cache.layer_tensors[layer]
    cache_key = (backend, key_memory.data_ptr(), value_memory.data_ptr())
    arguments = (cache, layer, rows, slots, backend)
    launch_caches[layer].write(cache_key, key, rows[-1], slots, _checked_write, arguments)
    return None


def _checked_write(
    cache: PagedCache,
    layer: int,
    rows: Sequence[torch.Tensor],
    slots: torch.Tensor,
    backend: str | None,
) -> PreparedWrite | None:
    cache.check_memory()
    number_format = cache.spec.number_format
    if number_format.planar:
        # A copy, since the rows may be views of a plane that is written before they are read.
        planes = split_planes(cache, [_copy_if_tensor(row) for row in rows])
        slots = slots.clone()
        for number, plane in enumerate(planes):
            regions = cache.regions[number :: len(planes)]
            write_regions(
                regions,
                plane,
                slots,
                layer=layer,
                num_slots=cache.num_slots,
                scales=None,
                backend=backend,
            )
        return None
    scales = None if number_format.opaque else cache.device_scales
    return write_regions(
        cache.regions,
        rows,
        slots,
        layer=layer,
        num_slots=cache.num_slots,
        scales=scales[layer] if scales else None,
        backend=backend,
    )


def _copy_if_tensor(rows: Any) -> Any:
    return rows.clone() if isinstance(rows, torch.Tensor) else rows


def write_regions(
    regions: Regions,
    rows: Sequence[torch.Tensor],
    slots: torch.Tensor,
    *,
    layer: int,
    num_slots: int,
    scales: Sequence[torch.Tensor] | None,
    backend: str | None,
) -> PreparedWrite | None:
    """`write`, for a caller that keeps the memory and the scales itself.

    Args:
        regions: The cache, which has `num_slots` slots.
        rows: New tokens for each region.
        slots, layer, backend: As for `write`.
        scales: For an fp8 cache, a tensor on its device for each region.

    Returns:
        What a `WriteLaunchCache` needs to repeat this write, if it can be repeated.

    Raises:
        AltKVError: An argument does not fit the cache. Nothing has been written.
    """
    memory = regions[0].memories[layer]
    dtype, device = memory.dtype, memory.device
    slots = _device_slots(slots, device)
    for name, tensor in zip(("key", "value"), rows, strict=False):
        check_type(name, tensor, torch.Tensor, "a torch tensor of new tokens")
        if tensor.device != device:
            raise AltKVError(f"{name} is on {tensor.device} and the cache on {device}: move it")
    count = slots.shape[0]
    check_rows(regions, rows, count, dtype=dtype, convertible=FLOATS if scales else ())
    backend_kernels = kernels(backend, device)
    if not count:
        return None

    # A kernel reads some inputs after it has stored others, so those in the cache are copied first.
    aliased = _any_in_layer((*rows, slots), count, regions, layer, num_slots)
    if aliased:
        rows = [tensor[:count].clone() for tensor in rows]
        slots = slots.clone()
    if rows[0].dtype == dtype:
        scales = None
    relaunch = backend_kernels.write(
        regions, rows, slots, layer=layer, num_slots=num_slots, scales=scales
    )
    if relaunch is None or aliased:
        return None
    inputs = (RowBytes.of(rows[0]), RowBytes.of(rows[-1]), RowBytes.of(slots))
    return PreparedWrite(relaunch, _layer_bytes(regions, layer, num_slots), inputs)


@overload
def read(
    cache: PagedCache,
    layer: int,
    slots: Indices,
    *,
    dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]: ...
@overload
def read(
    cache: JaxCache | ShardedJaxCache,
    layer: int,
    slots: Indices | Array,
    *,
    dtype: Any = None,
    backend: str | None = None,
) -> tuple[Array, Array]: ...
def read(
    cache: Any, layer: int, slots: Any, *, dtype: Any = None, backend: str | None = None
) -> Any:
    """Return copies of the keys and values in some slots of one layer.

    Args:
        cache, layer, backend: As for `write`.
        slots: A negative slot reads as zeros. One past the end is refused, unless `slots` is on a
            GPU or is traced by `jit`: then it also reads as zeros, since the host cannot see it.
        dtype: Return real values in this dtype, with an fp8 cache's scales applied. Left out,
            the stored values are returned bit for bit, and `write` accepts them back.

    Returns:
        `(key, value)`, each `[tokens, heads, channels]`, or of latents, `(latents, None)`.

    Raises:
        AltKVError: An argument does not fit the cache.
    """
    if getattr(cache, "framework", None) == "jax":
        return _jax_ops(cache, backend).read(cache, layer, slots, dtype)
    layer = check_layer(cache, layer)
    check_real_values(cache, dtype)
    if dtype is not None and dtype not in FLOATS:
        raise AltKVError(f"cannot read as {dtype!r}: use one of {FLOATS}, or leave dtype out")
    backend_kernels = kernels(backend, cache.device)
    wanted = _device_slots(slots, cache.device).long()
    if not (isinstance(slots, torch.Tensor) and slots.is_cuda):
        check_not_past_end(cache, slots)
    cache.check_memory()
    cache.live_scales.current()

    count = len(wanted)
    widths = cache.spec.row_widths
    heads = len(cache.holding.heads)
    out = torch.empty(count, heads, sum(widths), dtype=cache.dtype, device=cache.device)
    if count:
        # This is a reshard into a cache of one layer, whose blocks are single tokens.
        shape = cache.spec.shape(1)._replace(layers=1, blocks=count, block_size=1)
        source = [region.layer(layer) for region in cache.regions]
        move = backend_kernels.reshard(source, dense_regions(out, "LBNHC", shape))
        present = wanted.clamp(0, cache.num_slots - 1)
        move(Slots(present, 1, range(count)), first_slots(count))
        out.view(torch.uint8).masked_fill_((present != wanted)[:, None, None], 0)

    parts = list(out.split_with_sizes(widths, 2))
    if dtype is not None and cache.device_scales:
        scaled = zip(parts, cache.device_scales[layer], strict=True)
        parts = [part.float() * scale[:, None] for part, scale in scaled]
    parts = [part.to(dtype or cache.dtype).contiguous() for part in parts]
    return parts[0], parts[1] if len(parts) > 1 else None


@overload
def reshard(
    src: PagedCache | StateCache | MixedCache,
    src_blocks: Blocks,
    dst: PagedCache | StateCache | MixedCache,
    dst_blocks: Blocks,
    tokens: range,
    *,
    backend: str | None = None,
) -> None: ...
@overload
def reshard(
    src: JaxArrays,
    src_blocks: Any,
    dst: AnyJaxCache,
    dst_blocks: Any,
    tokens: range,
    *,
    backend: str | None = None,
) -> AnyJaxCache: ...
def reshard(
    src: Any,
    src_blocks: Any,
    dst: Any,
    dst_blocks: Any,
    tokens: range,
    *,
    backend: str | None = None,
) -> Any:
    """Copy `tokens` of the layers and heads that both caches hold. No other byte changes.

    Values are converted where the dtypes or scales differ. Under DCP only the tokens that both
    ranks hold are copied, and of a window or a chunk only the live blocks.

    Args:
        src, dst: Two caches on one device, in one framework, or two `ShardedJaxCache`s on one
            mesh. Torch's memory is changed in place. They may share memory, as long as the
            blocks that are read and written do not.
        src_blocks, dst_blocks: Block tables that start at token 0; for a `MixedCache`, a list of
            them. They are checked on the host, so pass lists or CPU tensors to avoid waiting for
            the GPU. One that `jit` traces cannot be checked: tokens in blocks that do not exist
            are then skipped.
        tokens: Positions in the request.
        backend: As for `write`.

    Returns:
        In JAX, the new `dst`. Otherwise None.

    Raises:
        AltKVError: The specs have no layer name in common, the caches do not fit each other, or a
            table is invalid. Nothing has been written.
    """
    if getattr(src, "sharded", False) and getattr(dst, "sharded", False):
        return _jax_ops(dst, backend).reshard(src, src_blocks, dst, dst_blocks, tokens)
    check_cache("src", src)
    check_cache("dst", dst)
    if src.framework != dst.framework:
        raise AltKVError(
            f"src is a {type(src).__name__} and dst a {type(dst).__name__}: bring src to dst's "
            "framework first, with JaxCache.from_torch or JaxCache.to_torch; neither copies"
        )
    if dst.framework == "jax":
        return _jax_ops(dst, backend).reshard(src, src_blocks, dst, dst_blocks, tokens)

    prepared = prepared_reshard(src, dst, kernels(backend, src.device))
    sources = src.tables("src_blocks", src_blocks, tokens, written=False)
    targets = dst.tables("dst_blocks", dst_blocks, tokens, written=True)
    prepared.run(sources, targets, tokens)
    return None


def _jax_ops(cache: Any, backend: str | None) -> Any:
    check_jax_backend(backend)
    module = "jax_sharded" if getattr(cache, "sharded", False) else "jax"
    return importlib.import_module(f"altkv.ops.{module}")


def _layer_bytes(regions: Regions, layer: int, num_slots: int) -> list[tuple[int, int]]:
    """Return ranges of addresses that cover one layer: one, unless K and V lie apart."""
    ranges = []
    for memories, offsets, strides in regions:
        itemsize = memories[layer].element_size()
        start = memories[layer].data_ptr() + offsets[layer] * itemsize
        last = strides.offset(num_slots - 1, strides.head.size - 1, strides.channel.size - 1)
        ranges.append((start, start + (last + 1) * itemsize))
    (start, stop), (next_start, next_stop) = min(ranges), max(ranges)
    return [(start, max(stop, next_stop))] if next_start <= stop else ranges


def _any_in_layer(
    tensors: Sequence[torch.Tensor], count: int, regions: Regions, layer: int, num_slots: int
) -> bool:
    """Return whether the first `count` rows of any of `tensors` may have bytes of a layer."""
    # Comparing whole storages is quick, and settles all but tensors that are views of the cache.
    storages = [region.memories[layer].untyped_storage() for region in regions]
    lowest = min([storage.data_ptr() for storage in storages])
    highest = max([storage.data_ptr() + storage.nbytes() for storage in storages])
    for tensor in tensors:
        address = tensor.data_ptr()
        if address < highest and address + tensor.untyped_storage().nbytes() > lowest:
            step, rest = RowBytes.of(tensor)
            for start, stop in _layer_bytes(regions, layer, num_slots):
                if address < stop and address + count * step + rest > start:
                    return True
    return False


def _device_slots(slots: Indices, device: torch.device) -> torch.Tensor:
    if not isinstance(slots, torch.Tensor):
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise AltKVError(f"while a CUDA graph is captured, slots must be a tensor on {device}")
        return upload(host_indices("slots", slots), device)
    if slots.dim() != 1 or slots.dtype not in (torch.int32, torch.int64):
        raise AltKVError(
            f"slots must be a 1-D int32 or int64 tensor, "
            f"not {slots.dtype} of shape {tuple(slots.shape)}"
        )
    if slots.device != device:
        raise AltKVError(f"slots is on {slots.device} and the cache on {device}: move it")
    return slots.contiguous()
