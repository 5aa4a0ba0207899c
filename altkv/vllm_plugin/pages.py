"""vLLM's pages: each layer is a `[blocks, heads, block size, K then V channels]` view.

In a format with planes that shape gives only a page's size, and `page_regions` finds the planes.
"""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from altkv.bridge.views import strides_of
from altkv.core.formats import FORMATS, dtype_name
from altkv.core.layout import Axis, Layout, Region, Strides
from altkv.core.spec import CacheSpec
from altkv.errors import AltKVError

AXES = "BHNC"
SWIZZLED_TOKENS = 4


class PageShape(NamedTuple):
    """Where the bytes of a page lie, if the strides of vLLM's view do not say so.

    Attributes:
        order: The axes of a run of tokens, where K steps over the planes.
        run: The tokens in a run. A page is one, unless the layer's kernels take smaller blocks.
        run_bytes: From one run to the next, with any padding.
        swizzled: Whether each of V's scales has its place for four tokens side by side, as the
            kernels of Blackwell GPUs need.
    """

    order: str
    run: int
    run_bytes: int
    swizzled: bool


def cache_dtype(kv_cache_dtype: str, model_dtype: torch.dtype) -> str:
    """Return altkv's name for what `--kv-cache-dtype` stores, or raise `AltKVError`."""
    with contextlib.suppress(AltKVError):
        name = dtype_name(model_dtype if kv_cache_dtype == "auto" else kv_cache_dtype)
        if not FORMATS[name].planar:
            return name
    raise AltKVError(f"altkv does not know this backend's --kv-cache-dtype {kv_cache_dtype}")


def page_regions(
    spec: CacheSpec, rank: int, tensors: Sequence[torch.Tensor], page: PageShape
) -> tuple[Region[torch.Tensor], ...]:
    """Return a region for each part of a spec's pages, given vLLM's view of each layer."""
    shape = spec.shape(1, rank)
    one_run = shape._replace(layers=1, blocks=1, block_size=page.run)
    dtype = getattr(torch, spec.number_format.element)
    memories = tuple(tensor.detach().view(dtype) for tensor in tensors)
    parts = Layout.parse(f"LB{page.order}").dense(one_run)
    regions = []
    for number, ((offset,), strides) in enumerate(parts):
        token, channel = strides.token, strides.channel
        if page.run < shape.block_size:
            token = Axis(shape.block_size, token.stride, page.run, page.run_bytes // spec.itemsize)
        elif page.swizzled and number == len(parts) - 1:
            token = Axis(token.size, 1, SWIZZLED_TOKENS, SWIZZLED_TOKENS * channel.size)
            channel = Axis(channel.size, SWIZZLED_TOKENS)
        head = strides.head if shape.heads > 1 else Axis(1, 0)
        strides = replace(strides, block=memories[0].stride(0), token=token, head=head)
        regions.append(
            Region(memories, (offset,) * len(memories), replace(strides, channel=channel))
        )
    return tuple(regions)


def layer_regions(kv_cache: torch.Tensor, widths: tuple[int, int]) -> list[Region[torch.Tensor]]:
    """Return the regions of K and V in one layer's pages, given the channels of each.

    vLLM swaps its tensors during start-up, so none is kept.

    Raises:
        AltKVError: If the pages have another shape.
    """
    parts = _describe(kv_cache.shape, kv_cache.stride(), widths)
    return [Region((kv_cache,), (offset,), strides) for offset, strides in parts]


@functools.lru_cache
def _describe(
    shape: Sequence[int], strides: Sequence[int], widths: tuple[int, int]
) -> list[tuple[int, Strides]]:
    if len(shape) != len(AXES) or shape[-1] != sum(widths):
        raise AltKVError(
            f"vLLM's cache has shape {tuple(shape)}, not [blocks, heads, block size, "
            f"{sum(widths)}]: use one of vLLM's own attention backends for this model"
        )
    return [
        (start * strides[-1], strides_of((*shape[:-1], width), strides, "BHND"))
        for start, width in zip((0, widths[0]), widths, strict=True)
    ]
