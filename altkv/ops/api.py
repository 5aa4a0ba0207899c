"""`write`, `read` and `reshard`: each checks its arguments once, then calls a backend."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, overload
from weakref import WeakKeyDictionary

import torch

from altkv.backends import Kernels, Move, Regions, Relaunch, check_jax_backend, kernels
from altkv.backends.slots import CPU, expand, first_slots, upload
from altkv.cache.indices import Indices, host_indices
from altkv.cache.mixed import TORCH_HELD, MixedCache, Sectioned, StateCache
from altkv.cache.paged import PagedCache, dense_regions
from altkv.cache.tables import Blocks
from altkv.core.layout import Slots
from altkv.core.plan import Overlap
from altkv.core.spec import INLINE_BYTES
from altkv.core.validate import check_type
from altkv.errors import AltKVError
from altkv.ops.checks import (
    check_layer,
    check_not_past_end,
    check_rows,
    common_lanes,
    new_rows,
)
from altkv.ops.launch_cache import Rewrites

if TYPE_CHECKING:
    from jax import Array

    from altkv.cache.jax import JaxCache

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class _Prepared(NamedTuple):
    overlap: Overlap
    move: Move
    same_memory: bool


# By source, destination and backend. Preparing at every call would leave a GPU waiting.
_PAIRS: WeakKeyDictionary[Any, WeakKeyDictionary[Any, dict[Kernels, list[_Prepared]]]]
_PAIRS = WeakKeyDictionary()
_WRITES: WeakKeyDictionary[PagedCache, list[Rewrites]] = WeakKeyDictionary()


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
    cache: JaxCache,
    layer: int,
    key: Array,
    value: Array | None,
    slots: Indices | Array,
    *,
    backend: str | None = None,
) -> JaxCache: ...
def write(
    cache: Any, layer: int, key: Any, value: Any, slots: Any, *, backend: str | None = None
) -> Any:
    """Store new tokens: in place in a `PagedCache`, or in the new `JaxCache` that is returned.

    With `slots` on the device, a CUDA graph can capture the torch and Triton backends.

    Args:
        key, value: `[tokens, this rank's heads, channels]`, whatever the cache's layout, with any
            strides. They have the cache's dtype, or any float dtype if the cache is fp8: they are
            then divided by its scales, clamped and rounded. A latent is a `key` whose `value` is
            None. A format with inline scales takes its rows' bytes, as uint8.
        slots: `block * block_size + offset` for each token, all different. A slot that is
            negative or past the end is skipped, as are rows after the last slot. `jit` itself
            cuts an int64 argument to 32 bits unless x64 is on, so pass it int32.
        backend: `"torch"`, `"triton"` or `"pallas"`. The default is Triton on a GPU and torch on
            the CPU. A `JaxCache` has only Pallas.
    """
    layer = check_layer(cache, layer)
    if not isinstance(cache, PagedCache):
        return _jax_ops(backend).write(cache, layer, key, value, slots)
    rows = new_rows(cache, key, value)
    if (layers := _WRITES.get(cache)) is None:
        layers = _WRITES[cache] = [Rewrites() for _ in cache.holding.layers]
    if not isinstance(slots, torch.Tensor):
        slots = _device_slots(slots, cache.device)

    def checked() -> Relaunch | None:
        return write_regions(
            cache.regions,
            rows,
            slots,
            layer=layer,
            num_slots=cache.num_slots,
            scales=cache.device_scales[layer] if cache.device_scales else None,
            backend=backend,
        )

    # An engine can free a tensor's storage and give it another.
    first, last = cache.regions[0].memories[layer], cache.regions[-1].memories[layer]
    layers[layer].write((backend, first.data_ptr(), last.data_ptr()), key, rows[-1], slots, checked)
    return None


def write_regions(
    regions: Regions,
    rows: Sequence[torch.Tensor],
    slots: torch.Tensor,
    *,
    layer: int,
    num_slots: int,
    scales: Sequence[torch.Tensor] | None,
    backend: str | None,
) -> Relaunch | None:
    """`write`, for a caller that keeps the memory and the scales itself."""
    memory = regions[0].memories[layer]
    dtype, device = memory.dtype, memory.device
    slots = _device_slots(slots, device)
    for name, tensor in zip(("key", "value"), rows, strict=False):
        check_type(name, tensor, torch.Tensor, "a torch tensor of new tokens")
        if tensor.device != device:
            raise AltKVError(f"{name} is on {tensor.device} and the cache on {device}: move it")
    check_rows(regions, rows, slots.shape[0], dtype=dtype, convertible=FLOATS if scales else ())
    run = kernels(backend, device)
    if not slots.shape[0]:
        return None
    scales = None if rows[0].dtype == dtype else scales
    return run.write(regions, rows, slots, layer=layer, num_slots=num_slots, scales=scales)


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
    cache: JaxCache,
    layer: int,
    slots: Indices | Array,
    *,
    dtype: Any = None,
    backend: str | None = None,
) -> tuple[Array, Array]: ...
def read(
    cache: Any, layer: int, slots: Any, *, dtype: Any = None, backend: str | None = None
) -> Any:
    """Return copies of the keys and values in `slots`, each `[tokens, heads, channels]`.

    Of a cache of latents, the result is `(latents, None)`.

    A negative slot reads as zeros. One past the end is refused, unless `slots` is a tensor on a
    GPU or is traced by `jit`: then it also reads as zeros, since the host cannot see it.

    Args:
        dtype: Return real values in this dtype, with an fp8 cache's scales applied. Left out,
            the stored values are returned bit for bit, and `write` accepts them back.
    """
    layer = check_layer(cache, layer)
    if dtype is not None and cache.spec.dtype in INLINE_BYTES:
        raise AltKVError(
            f"altkv does not interpret {cache.spec.dtype}: leave dtype out for its bytes"
        )
    if not isinstance(cache, PagedCache):
        return _jax_ops(backend).read(cache, layer, slots, dtype)
    if dtype is not None and dtype not in FLOATS:
        raise AltKVError(f"cannot read as {dtype!r}: use one of {FLOATS}, or leave dtype out")
    run = kernels(backend, cache.device)
    wanted = _device_slots(slots, cache.device).long()
    if not (isinstance(slots, torch.Tensor) and slots.is_cuda):
        check_not_past_end(cache, slots)

    count, heads, widths = len(wanted), len(cache.holding.heads), cache.spec.widths
    out = torch.empty(count, heads, sum(widths), dtype=cache.dtype, device=cache.device)
    if count:
        shape = cache.spec.shape(1)._replace(layers=1, blocks=count, block_size=1)
        present = wanted.clamp(0, cache.num_slots - 1)
        source = [region.layer(layer) for region in cache.regions]
        move = run.reshard(source, dense_regions(out, "LBNHC", shape))
        move(Slots(present, 1, range(count)), first_slots(count))
        out.view(torch.uint8).masked_fill_((present != wanted)[:, None, None], 0)

    parts = out.split_with_sizes(widths, 2)
    if dtype is not None and cache.device_scales:
        scales = cache.device_scales[layer]
        parts = tuple(p.float() * s[:, None] for p, s in zip(parts, scales, strict=True))
    key, value, *_ = *(part.to(dtype or cache.dtype).contiguous() for part in parts), None
    return key, value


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
    src: JaxCache,
    src_blocks: Indices | Array,
    dst: JaxCache,
    dst_blocks: Indices | Array,
    tokens: range,
    *,
    backend: str | None = None,
) -> JaxCache: ...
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

    Torch's memory is changed in place. For a `JaxCache`, the new `dst` is returned. Values are
    converted where the dtypes or scales differ. Under DCP only the tokens that both ranks hold are
    copied, and of a sliding window only the live blocks. A `MixedCache` takes a list of tables.

    Both block tables start at token 0. They are checked on the host, so pass lists or CPU
    tensors to avoid waiting for the GPU. A table that `jit` traces cannot be checked: tokens in
    blocks that do not exist are then skipped.
    """
    sides = Sectioned(src, "src"), Sectioned(dst, "dst")
    if isinstance(src, TORCH_HELD) != isinstance(dst, TORCH_HELD):
        raise AltKVError(
            f"src is a {type(src).__name__} and dst a {type(dst).__name__}: bring src to dst's "
            "framework first, with JaxCache.from_torch or JaxCache.to_torch; neither copies"
        )
    if not isinstance(dst, TORCH_HELD):
        return _jax_ops(backend).reshard(src, src_blocks, dst, dst_blocks, tokens)

    run = kernels(backend, src.device)
    prepared = _PAIRS.setdefault(src, WeakKeyDictionary()).setdefault(dst, {})
    if run not in prepared:
        if src.device != dst.device:
            raise AltKVError(
                f"src is on {src.device} and dst on {dst.device}: reshard works on one device, "
                "so use a Sender and a Receiver"
            )
        prepared[run] = _prepare(*sides, run)

    sources = sides[0].tables("src_blocks", src_blocks, tokens, written=False)
    targets = sides[1].tables("dst_blocks", dst_blocks, tokens, written=True)
    moves = []
    for overlap, move, same_memory in prepared[run]:
        if span := overlap.span(tokens):
            ours = sources[overlap.match.source].slots(overlap.stripes, span)
            theirs = targets[overlap.match.target].slots(overlap.stripes, span)
            if same_memory and torch.isin(expand(ours, CPU), expand(theirs, CPU)).any():
                raise AltKVError(
                    "src and dst are the same memory and their block tables overlap: "
                    "copy into other blocks"
                )
            moves.append((move, ours, theirs))
    for move, ours, theirs in moves:
        move(ours, theirs)
    return None


def _prepare(src: Sectioned, dst: Sectioned, run: Kernels) -> list[_Prepared]:
    prepared = []
    for overlap, conversion in common_lanes(src, dst):
        source = src.caches[overlap.match.source].select(overlap.shard)
        target = dst.caches[overlap.match.target].select(overlap.shard)
        move = run.reshard(source, target, conversion)
        prepared.append(_Prepared(overlap, move, _origin(source) == _origin(target)))
    return prepared


def _jax_ops(backend: str | None) -> Any:
    check_jax_backend(backend)
    return importlib.import_module("altkv.ops.jax")


def _origin(regions: Regions) -> int:
    memory = regions[0].memories[0]
    return memory.data_ptr() + regions[0].offsets[0] * memory.element_size()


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
