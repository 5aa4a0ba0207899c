"""Which engines and caches the connector can serve exactly. Any other does not start."""

from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec, MLAAttentionSpec

from altkv.errors import AltKVError

# Subclasses keep other tokens or other bytes, so types must match exactly.
PAGE_TYPES = {
    FullAttentionManager: (AttentionSpec, MLAAttentionSpec),
    SlidingWindowManager: (AttentionSpec, MLAAttentionSpec),
    ChunkedLocalAttentionManager: (AttentionSpec,),
    MambaManager: (MambaSpec,),
}

# A page's shape does not fix its bytes, so only backends whose source has been read are accepted.
KNOWN_BACKENDS = {
    *(
        f"vllm.v1.attention.backends.{name}"
        for name in (
            "flash_attn.FlashAttentionBackend",
            "flash_attn_diffkv.FlashAttentionDiffKVBackend",
            "flashinfer.FlashInferBackend",
            "triton_attn.TritonAttentionBackend",
            "triton_attn_diffkv.TritonAttentionDiffKVBackend",
            "mla.cutlass_mla.CutlassMLABackend",
            "mla.flashattn_mla.FlashAttnMLABackend",
            "mla.flashinfer_mla.FlashInferMLABackend",
            "mla.flashmla.FlashMLABackend",
            "mla.triton_mla.TritonMLABackend",
        )
    ),
    "altkv.vllm_plugin.attention.gpu.FlashBackend",
    "altkv.vllm_plugin.attention.gpu.TritonBackend",
    "altkv.vllm_plugin.attention.mla.FlashMLABackend",
    "altkv.vllm_plugin.attention.mla.TritonMLABackend",
    "altkv.vllm_cpu.attention.TorchBackend",
    "altkv.vllm_cpu.mla.TorchMLABackend",
}


def check_supported(vllm_config: Any, kv_cache_config: Any) -> None:
    """Refuse what the scheduler can tell as well as a worker, from the two configs.

    Raises:
        AltKVError: Naming the feature and the remedy.
    """
    parallel = vllm_config.parallel_config
    if parallel.prefill_context_parallel_size > 1:
        raise AltKVError(
            "AltKVConnector needs prefill_context_parallel_size=1, "
            f"not {parallel.prefill_context_parallel_size}"
        )
    if parallel.enable_elastic_ep and not vllm_config.model_config.enforce_eager:
        raise AltKVError(
            "--enable-elastic-ep captures CUDA graphs while the engine serves, and a CUDA call by "
            "AltKVConnector's threads would break that capture: pass --enforce-eager, or leave "
            "out --enable-elastic-ep"
        )
    for index, group in enumerate(kv_cache_config.kv_cache_groups):
        for page in group.distinct_specs:
            if obstacle := _obstacle(group, page):
                raise AltKVError(
                    f"AltKVConnector cannot move cache group {index}, as {obstacle}: "
                    "use another connector for this model"
                )


def _obstacle(group: Any, page: Any) -> str | None:
    """Why a group with this kind of page cannot be moved, if it cannot."""
    if type(page) not in PAGE_TYPES.get(group.manager_cls, ()):
        return f"it does not know {type(page).__name__} under {group.manager_cls.__name__}"
    if group.host_resident or not group.enable_kv_transfer or not group.prefix_cacheable:
        return "vLLM rebuilds that group or keeps it off the device"
    if isinstance(page, MambaSpec):
        return None
    if page.tokens_per_state != 1 or page.num_head_slots is not None:
        return "its pages do not have one row for each token and head"
    return None


def local_attention(group: Any) -> dict[str, int]:
    """Return a group's `window` or `attention_chunk`, as a `CacheSpec` has it, if it has one."""
    if issubclass(group.manager_cls, SlidingWindowManager):
        # vLLM counts the tokens before the current one, and altkv that one too.
        return {"window": group.sliding_window_reach + 1}
    if issubclass(group.manager_cls, ChunkedLocalAttentionManager):
        return {"attention_chunk": group.manager_config.params.attention_chunk_size}
    return {}


def check_attention_backend(name: str, layer: Any) -> None:
    """Raise `AltKVError` unless altkv knows the bytes that this layer's backend stores."""
    backend = layer.get_attn_backend()
    if type(layer).__name__ == "ChunkedLocalAttention":
        backend = backend.__base__  # which it gives only another builder of metadata
    path = f"{backend.__module__}.{backend.__qualname__}"
    if path not in KNOWN_BACKENDS:
        raise AltKVError(
            f"AltKVConnector does not know the page format of attention backend {path}, which "
            f"{name} uses: pass --attention-backend CUSTOM if the model allows it"
        )
    if backend.get_name() == "TRITON_ATTN" and layer.kv_cache_dtype == "fp8_e5m2":
        raise AltKVError(
            "TRITON_ATTN stores e4m3 bytes under --kv-cache-dtype fp8_e5m2, which another backend "
            "would misread: pass --kv-cache-dtype fp8_e4m3"
        )
