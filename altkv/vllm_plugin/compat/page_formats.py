"""The bytes in the pages of each attention backend that altkv can reshard.

A page's shape does not fix its bytes, so a backend has a row only if its source has been read. The
pages of any other move as `compat.opaque` says.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import AttentionSpec, MLAAttentionSpec

from altkv.core.formats import FORMATS, dtype_name
from altkv.errors import AltKVError
from altkv.vllm_plugin.pages import cache_dtype

# The bytes of an indexer's key of 128 channels, with its scales.
FP8_INDEXER_BYTES = FORMATS["fp8_indexer"].row_elements(128)
MXFP4_INDEXER_BYTES = FORMATS["mxfp4_indexer"].row_elements(128)


class PageFormat(NamedTuple):
    """What a layer stores.

    Attributes:
        dtype, head_dim, v_head_dim: As in a `CacheSpec`.
        order: For a planar format, the axes within a page, where K steps over the planes.
        swizzled: Whether the scales of V lie as `pages.page_regions` says.
        layer_scales: Whether the layer's `_k_scale` and `_v_scale` apply, if the format has scales.
    """

    dtype: str
    head_dim: int
    v_head_dim: int
    order: str = "KHND"
    swizzled: bool = False
    layer_scales: bool = True


def _rows(layer: Any, page: Any, layout: str) -> PageFormat:
    """A row for each token and head: K and then V, or a latent."""
    dtype = cache_dtype(getattr(layer, "kv_cache_dtype", "unknown"), page.dtype)
    return PageFormat(dtype, page.head_size, page.head_size_v)


def _triton_rows(layer: Any, page: Any, layout: str) -> PageFormat:
    if layer.kv_cache_dtype == "fp8_e5m2":
        raise AltKVError("its backend stores e4m3 bytes under --kv-cache-dtype fp8_e5m2")
    return _rows(layer, page, layout)


def _flashinfer(layer: Any, page: Any, layout: str) -> PageFormat:
    """With nvfp4, a page is all of K's values, K's scales, V's values and V's scales."""
    if not page.kv_quant_mode.is_nvfp4:
        return _rows(layer, page, layout)
    token_major = layout.endswith("NHC")
    swizzled = layer.impl.nvfp4_trtllm
    if not layout.endswith(("LBHNC", "BLHNC", "NHC")) or (swizzled and token_major):
        raise AltKVError(f"altkv does not know nvfp4 pages in layout {layout}")
    order = "KNHD" if token_major else "KHND"
    return PageFormat("nvfp4", page.head_size, page.head_size_v, order, swizzled)


def _minimax_nvfp4(layer: Any, page: Any, layout: str) -> PageFormat:
    """Each head has its four planes together."""
    if layout not in ("LBHNC", "BLHNC"):
        raise AltKVError(f"altkv does not know nvfp4 pages in layout {layout}")
    return PageFormat("nvfp4", page.head_size, page.head_size_v, "HKND", swizzled=True)


def _minimax_indexer(layer: Any, page: Any, layout: str) -> PageFormat:
    dtype = "nvfp4" if page.dtype == torch.uint8 else dtype_name(page.dtype)
    return PageFormat(dtype, layer.head_dim, 0, layer_scales=False)


def _deepseek_indexer(layer: Any, page: Any, layout: str) -> PageFormat:
    """A page is all of its keys, then their scales. vLLM counts both in `head_size`."""
    from vllm.utils.deep_gemm import mqa_logits_use_mx_scales

    is_known = type(layer).__name__ in ("DeepseekV32IndexerCache", "DeepseekV4IndexerCache")
    if not is_known or current_platform.is_rocm():  # which shuffles the keys
        raise AltKVError(f"altkv does not know the keys of this {type(layer).__name__}")
    if page.head_size == MXFP4_INDEXER_BYTES:
        return PageFormat("mxfp4_indexer", 128, 0)
    dtype = "mxfp8_indexer" if mqa_logits_use_mx_scales() else "fp8_indexer"
    return PageFormat(dtype, page.head_size // FP8_INDEXER_BYTES * 128, 0)


def _deepseek_v4(layer: Any, page: Any, layout: str) -> PageFormat:
    """A compressed cache, a window or a compressor's state. Plain fp8 always has a scale of 1."""
    dtype = "fp8_ds_mla_v4" if page.dtype == torch.uint8 else dtype_name(page.dtype)
    return PageFormat(dtype, page.head_size, 0, layer_scales=False)


Reader = Callable[[Any, Any, str], PageFormat]


def _backends(package: str, reader: Reader, *names: str) -> dict[str, Reader]:
    return {f"{package}.{name}": reader for name in names}


_VLLM = "vllm.v1.attention.backends"
_MINIMAX = "vllm.models.minimax_m3"

# By the path of the backend's class. A subclass may store something else, so it needs a row.
BACKENDS = {
    **_backends(
        _VLLM,
        _rows,
        "flash_attn.FlashAttentionBackend",
        "flash_attn_diffkv.FlashAttentionDiffKVBackend",
        "triton_attn_diffkv.TritonAttentionDiffKVBackend",
        "mla.cutlass_mla.CutlassMLABackend",
        "mla.flashattn_mla.FlashAttnMLABackend",
        "mla.flashattn_mla_sparse.FlashAttnMLASparseBackend",
        "mla.flashattn_mla_sparse.FlashAttnMLASparseFA4Backend",
        "mla.flashinfer_mla.FlashInferMLABackend",
        "mla.flashinfer_mla_sparse.FlashInferMLASparseSM120Backend",
        "mla.flashinfer_mla_sparse.FlashInferMLASparseTRTLLMBackend",
        "mla.flashinfer_mla_sparse_sm90.FlashInferMLASparseSM90Backend",
        "mla.flashmla.FlashMLABackend",
        "mla.flashmla_sparse.FlashMLASparseBackend",
        "mla.triton_mla.TritonMLABackend",
    ),
    **_backends(
        _VLLM,
        _triton_rows,
        "triton_attn.TritonAttentionBackend",
        "triton_flash_attn.TritonFlashAttentionBackend",
        "triton_flashinfer.TritonFlashInferBackend",
    ),
    **_backends(_VLLM, _flashinfer, "flashinfer.FlashInferBackend"),
    **_backends(
        _VLLM,
        _deepseek_indexer,
        "mla.indexer.DeepseekV32IndexerBackend",
        "mla.indexer.DeepseekV4IndexerBackend",
    ),
    **_backends(_VLLM, _deepseek_v4, "mla.sparse_swa.DeepseekSparseSWABackend"),
    **_backends(
        "vllm.models.deepseek_v4",
        _deepseek_v4,
        "compressor.CompressorBackend",
        "sparse_mla.DeepseekV4FlashMLABackend",
        "nvidia.flashmla.DeepseekSparseSWAFlashMLABackend",
        "nvidia.flashinfer_sparse.DeepseekSparseSWAFlashInferBackend",
        "nvidia.flashinfer_sparse.DeepseekV4FlashInferMLASparseBackend",
    ),
    **_backends(
        _MINIMAX,
        _rows,
        "common.sparse_attention.MiniMaxM3SparseBackend",
        "nvidia.sparse_attention_flashinfer.MiniMaxM3SparseFlashInferBackend",
        "nvidia.sparse_attention_msa.MiniMaxM3SparseCutlassBackend",
        "nvidia.sparse_attention_msa.MiniMaxM3SparseMSABackend",
        "nvidia.sparse_attention_msa.MiniMaxM3SparseTritonBackend",
    ),
    **_backends(
        _MINIMAX, _minimax_nvfp4, "nvidia.sparse_attention_msa.MiniMaxM3SparseMSANvfp4Backend"
    ),
    **_backends(
        _MINIMAX,
        _minimax_indexer,
        "common.indexer.MiniMaxM3IndexerBackend",
        "nvidia.indexer_flashinfer.MiniMaxM3IndexerFlashInferBackend",
        "nvidia.indexer_msa.MiniMaxM3IndexerMSABackend",
        "nvidia.indexer_nvfp4.MiniMaxM3IndexerNvfp4Backend",
    ),
    **_backends(
        "altkv",
        _rows,
        "vllm_plugin.attention.gpu.FlashBackend",
        "vllm_plugin.attention.gpu.TritonBackend",
        "vllm_plugin.attention.mla.FlashMLABackend",
        "vllm_plugin.attention.mla.TritonMLABackend",
        "vllm_cpu.attention.TorchBackend",
        "vllm_cpu.mla.TorchMLABackend",
        "vllm_cpu.sparse.TorchSparseMLABackend",
    ),
}


def class_path(cls: type) -> str:
    """Return the name that a class is imported by."""
    return f"{cls.__module__}.{cls.__name__}"


def backend_of(layer: Any) -> type:
    """Return the backend that decides a layer's bytes."""
    backend: Any = layer.get_attn_backend()
    if type(layer).__name__ == "ChunkedLocalAttention":
        backend = backend.__base__  # which it gives only another builder of metadata
    return backend  # type: ignore[no-any-return]


def page_format(layer: Any, page: Any, layout: str) -> PageFormat:
    """Return what an attention layer stores, given its `KVCacheSpec` and vLLM's layout.

    Raises:
        AltKVError: Saying what altkv does not know of it.
    """
    if type(page) not in (AttentionSpec, MLAAttentionSpec):
        raise AltKVError(f"altkv does not know {type(page).__name__}")
    path = class_path(backend_of(layer))
    if path not in BACKENDS:
        raise AltKVError(f"altkv does not know the page format of attention backend {path}")
    stored = BACKENDS[path](layer, page, layout)

    number_format = FORMATS[stored.dtype]
    elements = sum(number_format.row_elements(n) for n in (stored.head_dim, stored.v_head_dim) if n)
    token_bytes = page.num_kv_heads * elements * number_format.itemsize
    is_cut_by_head = number_format.planar or page.num_head_slots is None
    if token_bytes != page.num_heads * page.state_content_size_bytes or not is_cut_by_head:
        raise AltKVError(
            f"a token takes {page.num_heads} rows of {page.state_content_size_bytes} bytes, "
            f"which is not {stored.dtype} as altkv knows it"
        )
    if not isinstance(page.tokens_per_state, int):
        raise AltKVError(f"it has a row for each {page.tokens_per_state} of a token")
    return stored
