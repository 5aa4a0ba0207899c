"""`write`, `read` and `reshard`: each checks its arguments once, then calls a backend."""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from altkv.backends import Kernels, Move, Regions, kernels
from altkv.cache import PagedCache, dense_regions
from altkv.errors import AltKVError, check_int, check_type
from altkv.layout import Axis, Region, Slots, Strides
from altkv.plan import check_compatible
from altkv.scales import check_same_scales, select_scales
from altkv.slots import HostSlots, Indices, expand, first_slots, host_indices, token_slots, upload

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
A_CACHE = "a PagedCache (wrap an engine's tensors with PagedCache.adopt)"
CPU = torch.device("cpu")


class _Pair(NamedTuple):
    move: Move | None  # None if the two caches share nothing
    same_memory: bool


# By source, destination and backend. Preparing at every call would leave a GPU waiting.
_PAIRS: WeakKeyDictionary[PagedCache, WeakKeyDictionary[PagedCache, dict[Kernels, _Pair]]]
_PAIRS = WeakKeyDictionary()


def write(
    cache: PagedCache,
    layer: int,
    key: torch.Tensor,
    value: torch.Tensor,
    slots: Indices,
    *,
    backend: str | None = None,
) -> None:
    """Store new tokens in place. With `slots` on the device, a CUDA graph can capture it.

    Args:
        key, value: `[tokens, this rank's heads, channels]`, whatever the cache's layout, with any
            strides. They have the cache's dtype, or any float dtype if the cache is fp8: they are
            then divided by its scales, clamped and rounded.
        slots: `block * block_size + offset` for each token, all different. A slot that is
            negative or past the end is skipped, as are rows after the last slot.
        backend: `"torch"` or `"triton"`. The default is Triton on a GPU and torch on the CPU.
    """
    layer = _check_layer(cache, layer)
    write_regions(
        cache.regions,
        (key, value),
        _device_slots(slots, cache.device),
        layer=layer,
        num_slots=cache.num_slots,
        scales=cache.device_scales[layer] if cache.device_scales else None,
        backend=backend,
    )


def write_regions(
    regions: Regions,
    rows: Sequence[torch.Tensor],
    slots: torch.Tensor,
    *,
    layer: int,
    num_slots: int,
    scales: Sequence[torch.Tensor] | None,
    backend: str | None,
) -> None:
    """`write`, for a caller that keeps the memory and the scales itself."""
    memory = regions[0].memories[layer]
    dtype, device = memory.dtype, memory.device
    for name, tensor, region in zip(("key", "value"), rows, regions, strict=True):
        check_type(name, tensor, torch.Tensor, "a torch tensor of new tokens")
        row = (region.strides.head.size, region.strides.channel.size)
        if tensor.shape[1:] != row:
            raise AltKVError(
                f"{name} has shape {tuple(tensor.shape)}, but this rank needs [tokens, {row[0]} "
                f"heads, {row[1]} channels]: new tokens are token-major whatever the cache's layout"
            )
        if tensor.dtype != dtype and not (scales and tensor.dtype in FLOATS):
            raise AltKVError(f"{name} is {tensor.dtype} and the cache is {dtype}: convert it first")
        if tensor.device != device:
            raise AltKVError(f"{name} is on {tensor.device} and the cache on {device}: move it")
    key, value = rows
    if key.dtype != value.dtype or key.shape[0] != value.shape[0]:
        raise AltKVError(
            f"key has {key.shape[0]} tokens of {key.dtype} and value has {value.shape[0]} of "
            f"{value.dtype}: they must agree"
        )
    if slots.shape[0] > key.shape[0]:
        raise AltKVError(
            f"there are {slots.shape[0]} slots for {key.shape[0]} tokens: "
            "give at most one slot for each"
        )
    run = kernels(backend, device)
    if slots.shape[0]:
        scales = None if key.dtype == dtype else scales
        run.write(regions, rows, slots, layer=layer, num_slots=num_slots, scales=scales)


def read(
    cache: PagedCache,
    layer: int,
    slots: Indices,
    *,
    dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return copies of the keys and values in `slots`, each `[tokens, heads, channels]`.

    A negative slot reads as zeros. One past the end is refused, unless `slots` is on a GPU: then
    it also reads as zeros, since finding it would mean waiting for the device.

    Args:
        dtype: Return real values in this dtype, with an fp8 cache's scales applied. Left out,
            the stored values are returned bit for bit, and `write` accepts them back.
    """
    layer = _check_layer(cache, layer)
    if dtype is not None and dtype not in FLOATS:
        raise AltKVError(f"cannot read as {dtype!r}: use one of {FLOATS}, or leave dtype out")
    run = kernels(backend, cache.device)
    wanted = _device_slots(slots, cache.device).long()
    if not (isinstance(slots, torch.Tensor) and slots.is_cuda):
        last = host_indices("slots", slots).max(initial=-1)
        if last >= cache.num_slots:
            raise AltKVError(f"slot {last} is past the cache's last, {cache.num_slots - 1}")

    count, heads, widths = len(wanted), len(cache.holding.heads), cache.spec.widths
    out = torch.empty(count, heads, sum(widths), dtype=cache.dtype, device=cache.device)
    if count:
        shape = cache.spec.shape(count)._replace(layers=1, block_size=1)
        present = wanted.clamp(0, cache.num_slots - 1)
        source = [region.select([layer], range(heads)) for region in cache.regions]
        move = run.reshard(source, dense_regions(out, "LBNHC", shape))
        move(Slots(present, 1, range(count)), first_slots(count))
        out.view(torch.uint8).masked_fill_((present != wanted)[:, None, None], 0)

    parts = out.split_with_sizes(widths, 2)
    if dtype is not None and cache.device_scales:
        scales = cache.device_scales[layer]
        parts = tuple(p.float() * s[:, None] for p, s in zip(parts, scales, strict=True))
    key, value = (part.to(dtype or cache.dtype).contiguous() for part in parts)
    return key, value


def reshard(
    src: PagedCache,
    src_blocks: Indices,
    dst: PagedCache,
    dst_blocks: Indices,
    tokens: range,
    *,
    backend: str | None = None,
) -> None:
    """Copy `tokens` of the layers and heads that both caches hold. No other byte changes.

    Both block tables start at token 0. They are checked on the host, so pass lists or CPU
    tensors to avoid waiting for the GPU.
    """
    check_type("src", src, PagedCache, A_CACHE)
    check_type("dst", dst, PagedCache, A_CACHE)
    run = kernels(backend, src.device)
    prepared = _PAIRS.setdefault(src, WeakKeyDictionary()).setdefault(dst, {})
    if run not in prepared:
        prepared[run] = _prepare(src, dst, run)
    move, same_memory = prepared[run]

    src_slots = cache_slots("src_blocks", src, src_blocks, tokens, distinct=False)
    dst_slots = cache_slots("dst_blocks", dst, dst_blocks, tokens, distinct=True)
    if move is None or not tokens:
        return
    if same_memory and torch.isin(expand(src_slots, CPU), expand(dst_slots, CPU)).any():
        raise AltKVError(
            "src and dst are the same memory and their block tables overlap: copy into other blocks"
        )
    move(src_slots, dst_slots)


def _prepare(src: PagedCache, dst: PagedCache, run: Kernels) -> _Pair:
    check_compatible(src.spec, dst.spec)
    if src.device != dst.device:
        raise AltKVError(
            f"src is on {src.device} and dst on {dst.device}: reshard works on one device, "
            "so use a Sender and a Receiver"
        )
    if not (share := dst.holding & src.holding):
        return _Pair(None, same_memory=False)
    ours, theirs = (select_scales(cache.scales, cache.holding, share) for cache in (src, dst))
    check_same_scales(ours, theirs, share)
    source, target = src.select(share), dst.select(share)
    return _Pair(run.reshard(source, target), same_memory=_origin(source) == _origin(target))


def clear(cache: PagedCache, slots: HostSlots, *, backend: str | None = None) -> None:
    """Zero every layer and head of `slots`, by copying one row of zeros into each."""
    if not slots:
        return
    zeros = torch.zeros(max(cache.spec.widths), dtype=cache.dtype, device=cache.device)
    layers, heads = len(cache.holding.layers), Axis(len(cache.holding.heads), 0)
    source = [
        Region((zeros,) * layers, (0,) * layers, Strides(0, Axis(1, 0), heads, Axis(width, 1)))
        for width in cache.spec.widths
    ]
    move = kernels(backend, cache.device).reshard(source, cache.regions)
    move(Slots(np.zeros(len(slots), dtype=np.int64), 1, range(len(slots))), slots)


def cache_slots(
    name: str, cache: PagedCache, blocks: Indices, tokens: range, *, distinct: bool
) -> HostSlots:
    size, count = cache.spec.block_size, cache.num_blocks
    return token_slots(name, blocks, tokens, block_size=size, num_blocks=count, distinct=distinct)


def _origin(regions: Regions) -> int:
    memory = regions[0].memories[0]
    return memory.data_ptr() + regions[0].offsets[0] * memory.element_size()


def _check_layer(cache: PagedCache, layer: int) -> int:
    check_type("cache", cache, PagedCache, A_CACHE)
    return check_int("layer", layer, 0, len(cache.holding.layers) - 1)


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
