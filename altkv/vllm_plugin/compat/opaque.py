"""A layer whose bytes altkv does not know, as whole pages for a peer that is just like this one."""

import dataclasses
import math
import sys
from typing import Any

import torch
import vllm
from vllm import envs
from vllm.platforms import current_platform

from altkv.core.formats import OPAQUE
from altkv.core.opaque import OpaquePages
from altkv.transfer.engine.identity import fact_text
from altkv.vllm_plugin.compat.page_formats import backend_of, class_path
from altkv.vllm_plugin.compat.ranks import stage_ranks
from altkv.vllm_plugin.compat.support import has_one_block, local_attention, manager_of

ROW_BYTES = 1024  # at most. A page is cut into rows, so that it tiles and chunks as tokens do
# These tune kernels, or say where pages lie. Every other field of the attention config is compared.
_TUNING = ("_splits_", "_split_", "_workspace_", "_min_tokens", "hisparse_")
_LAYOUT_VARIABLES = ("VLLM_SSM_CONV_STATE_LAYOUT", "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT")


def opaque_view(tensor: torch.Tensor, page: Any, scales: int) -> torch.Tensor:
    """Return a layer's pages as bytes, in the shape `[blocks, pieces, rows, row bytes]`.

    Args:
        tensor: vLLM's `[kernel blocks, heads, tokens, channels]` view.
        scales: How many the layer has for K. Each piece of a page carries one.
    """
    data = tensor.view(torch.uint8)
    kernel_blocks = page.num_states // data.shape[2]  # in a page
    num_blocks, block_stride = len(data) // kernel_blocks, data.stride(0) * kernel_blocks
    span = 1 + sum((data.shape[axis] - 1) * data.stride(axis) for axis in (1, 2, 3))
    if span > data[0].numel():  # the heads of a page lie apart
        pieces, piece_bytes, piece_stride = data.shape[1], data[0, 0].numel(), data.stride(1)
    else:
        page_bytes = page.page_size_bytes  # a backend may use the padding
        pieces = scales
        piece_bytes = piece_stride = page_bytes // pieces
    row = math.gcd(piece_bytes, ROW_BYTES)
    shape = (num_blocks, pieces, piece_bytes // row, row)
    return data.as_strided(shape, (block_stride, piece_stride, row, 1))


def opaque_fields(
    group: Any, view: torch.Tensor, facts: dict[str, str], vllm_config: Any
) -> dict[str, Any]:
    """Return the fields of the `CacheSpec` of an `opaque_view`."""
    parallel = vllm_config.parallel_config
    dcp = parallel.decode_context_parallel_size if group.dcp_sharded else 1
    tokens = None if has_one_block(group) else group.block_size * dcp
    _, pieces, rows, row_bytes = view.shape
    return {
        "kv_heads": pieces * stage_ranks(parallel),
        "head_dim": row_bytes,
        "v_head_dim": 0,
        "dtype": OPAQUE,
        "layout": "LBHNC" if view.stride(0) >= view.stride(1) else "LHBNC",
        "block_size": rows,
        "opaque": OpaquePages(tokens=tokens, facts=facts, prefix_cached=group.prefix_cacheable),
        **local_attention(group),
    }


def opaque_facts(
    layer: Any, page: Any, group: Any, tensor: torch.Tensor, layout: str, vllm_config: Any
) -> dict[str, str]:
    """Return all that could affect a layer's bytes. The model's own identity is compared apart."""
    parallel = vllm_config.parallel_config
    backend = backend_of(layer)
    package = sys.modules.get(backend.__module__.partition(".")[0])
    bound = getattr(layer, "kv_cache", None)  # whose blocks may be smaller than those of `tensor`
    dcp = parallel.decode_context_parallel_size
    facts = {
        "the attention backend": class_path(backend),
        "--kv-cache-dtype": getattr(layer, "kv_cache_dtype", vllm_config.cache_config.cache_dtype),
        "vLLM's version": vllm.__version__,
        "the backend's version": getattr(package, "__version__", None),
        "the device": _device(tensor),
        "--dtype": vllm_config.model_config.dtype,
        "--tensor-parallel-size": stage_ranks(parallel),
        "--decode-context-parallel-size": dcp,
        "--cp-kv-cache-interleave-size": parallel.cp_kv_cache_interleave_size if dcp > 1 else None,
        "the layout": layout,
        "the block size": group.block_size,
        "the layer's class": class_path(type(layer)),
        "the layer's kernels": class_path(type(getattr(layer, "impl", None))),
        "the cache manager": class_path(manager_of(group)),
        "the kind of page": class_path(type(page)),
        **{f"the page's {name}": value for name, value in _fields(page, ("block_stride_",))},
        "a kernel block's shape": [
            view.shape[1:] for view in (tensor, bound) if isinstance(view, torch.Tensor)
        ],
        **{name: getattr(envs, name) for name in _LAYOUT_VARIABLES},
        **{
            f"attention_config.{name}": value
            for name, value in _fields(vllm_config.attention_config, _TUNING)
            if name not in ("backend", "backend_per_kind")  # the one in use is above
        },
    }
    return {field: fact_text(value) for field, value in facts.items()}


def _fields(config: Any, left_out: tuple[str, ...]) -> list[tuple[str, object]]:
    names = [field.name for field in dataclasses.fields(config)]
    return [
        (name, getattr(config, name))
        for name in names
        if not any(part in name for part in left_out)
    ]


def _device(tensor: torch.Tensor) -> str:
    """Backends choose their formats by the GPU's generation."""
    if tensor.device.type == "cpu":
        return "CPU"
    capability = current_platform.get_device_capability()
    return f"{current_platform.device_name} {capability.as_version_str()}"
