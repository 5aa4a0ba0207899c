"""A vLLM worker's cache as a `PagedCache`, or the reason why it cannot be one."""

from typing import Any

import torch
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec

from altkv.cache import PagedCache
from altkv.errors import AltKVError
from altkv.spec import CacheSpec
from altkv.vllm_plugin.pages import AXES, cache_dtype

# A page's shape does not fix its bytes, so only backends whose source has been read are accepted.
KNOWN_BACKENDS = {
    "vllm.v1.attention.backends.flash_attn.FlashAttentionBackend",
    "vllm.v1.attention.backends.flashinfer.FlashInferBackend",
    "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend",
    "altkv.vllm_plugin.attention.FlashBackend",
    "altkv.vllm_plugin.attention.TritonBackend",
    "altkv.vllm_plugin.torch_attention.TorchBackend",
}


def check_supported(vllm_config: Any, kv_cache_config: Any) -> None:
    """Refuse an engine whose cache is more than one pool of equal full-attention layers."""
    parallel = vllm_config.parallel_config
    for kind in ("pipeline", "decode_context", "prefill_context"):
        if (size := getattr(parallel, f"{kind}_parallel_size")) > 1:
            raise AltKVError(f"AltKVConnector needs {kind}_parallel_size=1, not {size}")

    groups = kv_cache_config.kv_cache_groups
    specs = {spec for group in groups for spec in group.kv_cache_specs.values()}
    if (
        len(groups) != 1
        or len(specs) != 1
        or groups[0].manager_cls is not FullAttentionManager
        or type(spec := next(iter(specs))) is not AttentionSpec
        or (spec.num_head_slots, spec.state_content_bytes, spec.tokens_per_state) != (None, None, 1)
    ):
        found = sorted({g.manager_cls.__name__ for g in groups} | {type(s).__name__ for s in specs})
        raise AltKVError(
            "AltKVConnector moves only caches whose layers are all plain full attention of one "
            f"shape, but this engine has {len(groups)} cache groups and {len(specs)} page formats "
            f"({', '.join(found)}): use another connector for this model"
        )


def adopt_cache(
    vllm_config: Any, kv_cache_config: Any, tensors: dict[str, torch.Tensor], rank: int
) -> PagedCache:
    (group,) = kv_cache_config.kv_cache_groups
    names, page = group.layer_names, group.distinct_specs[0]
    layers = [vllm_config.compilation_config.static_forward_context[name] for name in names]
    for layer in layers:
        check_backend(layer)
    if (kernel_block := tensors[names[0]].shape[AXES.index("N")]) != group.block_size:
        raise AltKVError(
            f"the attention backend splits blocks of {group.block_size} tokens into blocks of "
            f"{kernel_block}, which AltKVConnector cannot follow: pass --block-size {kernel_block}"
        )
    spec = CacheSpec(
        layers=len(names),
        layer_names=names,
        kv_heads=vllm_config.model_config.get_total_num_kv_heads(),
        head_dim=page.head_size,
        v_head_dim=page.head_size_v,
        dtype=cache_dtype(layers[0].kv_cache_dtype, page.dtype),
        layout=kv_cache_config.kv_cache_layout,
        block_size=group.block_size,
        tp=vllm_config.parallel_config.tensor_parallel_size,
    )

    def scales(attribute: str) -> Any:
        if spec.itemsize > 1:
            return 1.0
        return torch.stack([getattr(one, attribute).expand(page.num_kv_heads) for one in layers])

    return PagedCache.adopt(
        spec,
        [tensors[name] for name in names],
        axes=AXES,
        rank=rank,
        k_scale=scales("_k_scale"),
        v_scale=scales("_v_scale"),
    )


def model_identity(vllm_config: Any) -> str:
    """The model's name or path, and its revision when that is known."""
    config = vllm_config.model_config
    revision = getattr(config.hf_config, "_commit_hash", None) or config.revision
    return f"{config.model}@{revision}" if revision else str(config.model)


def check_backend(layer: Any) -> None:
    backend = layer.get_attn_backend()
    path = f"{backend.__module__}.{backend.__qualname__}"
    if path not in KNOWN_BACKENDS:
        raise AltKVError(
            f"AltKVConnector does not know the page format of attention backend {path}: "
            "pass --attention-backend CUSTOM, FLASH_ATTN, TRITON_ATTN or FLASHINFER"
        )
    if backend.get_name() == "TRITON_ATTN" and layer.kv_cache_dtype == "fp8_e5m2":
        raise AltKVError(
            "TRITON_ATTN stores e4m3 bytes under --kv-cache-dtype fp8_e5m2, which another backend "
            "would misread: pass --kv-cache-dtype fp8_e4m3"
        )
