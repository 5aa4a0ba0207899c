"""vLLM's page format: each layer is a `[blocks, heads, block size, K then V channels]` view."""

import contextlib
import functools
from collections.abc import Sequence

import torch

from altkv.bridge.views import strides_of
from altkv.core.formats import FORMATS, dtype_name
from altkv.core.layout import Region, Strides
from altkv.errors import AltKVError

AXES = "BHNC"


def cache_dtype(kv_cache_dtype: str, model_dtype: torch.dtype) -> str:
    """Return altkv's name for what `--kv-cache-dtype` stores, or raise `AltKVError`."""
    with contextlib.suppress(AltKVError):
        name = dtype_name(model_dtype if kv_cache_dtype == "auto" else kv_cache_dtype)
        if not FORMATS[name].planar:
            return name
    raise AltKVError(
        f"altkv does not know the page format of --kv-cache-dtype {kv_cache_dtype}: "
        "use auto, fp8, int8_per_token_head or fp8_per_token_head"
    )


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
