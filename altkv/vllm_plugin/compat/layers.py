"""What one of vLLM's layers keeps, as the fields of a `CacheSpec` or a `StateSpec`."""

import math
from typing import Any

from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from altkv.errors import AltKVError
from altkv.vllm_plugin.pages import cache_dtype
from altkv.vllm_plugin.prompt_rules import window_of


def attention_fields(
    name: str, layer: Any, page: Any, group: Any, vllm_config: Any
) -> dict[str, Any]:
    parallel = vllm_config.parallel_config
    dcp = parallel.decode_context_parallel_size if group.dcp_sharded else 1
    latent = isinstance(page, MLAAttentionSpec)
    return {
        "kv_heads": 1 if latent else _kv_heads(name, layer, page.num_kv_heads, vllm_config),
        "head_dim": page.head_size,
        "v_head_dim": page.head_size_v,
        "dtype": cache_dtype(layer.kv_cache_dtype, page.dtype),
        "block_size": group.block_size,
        "window": window_of(group),
        "dcp": dcp,
        "interleave": parallel.cp_kv_cache_interleave_size if dcp > 1 else 1,
    }


def _kv_heads(name: str, layer: Any, held: int, vllm_config: Any) -> int:
    """A layer's heads over all ranks. vLLM tells it only its share, which may be a replica."""
    tp = vllm_config.parallel_config.tensor_parallel_size
    if tp == 1:
        return held
    speculation = vllm_config.speculative_config
    model = speculation.draft_model_config if layer.is_draft_layer else vllm_config.model_config
    architecture = model.model_arch_config
    if architecture.per_layer_overrides and not layer.is_draft_layer:
        architecture = architecture[extract_layer_index(name)]
    total: int = architecture.total_num_kv_heads
    if layer.sliding_window:  # MiMo's count for these layers is not among vLLM's overrides
        total = getattr(model.hf_text_config, "swa_num_key_value_heads", None) or total
    if held != max(1, total // tp):
        raise AltKVError(
            f"{name} has {held} KV heads on each of {tp} ranks but {total} in the model's config, "
            "so AltKVConnector cannot tell which they are: use --tensor-parallel-size 1"
        )
    return total


def state_fields(name: str, layer: Any, page: Any) -> dict[str, Any]:
    conv, ssm = page.shapes
    channels_first = is_conv_state_dim_first()
    return {
        "conv_sections": _conv_sections(name, layer),
        "conv_rows": conv[channels_first],
        "conv_order": "DN" if channels_first else "ND",
        "conv_dtype": page.dtypes[0],
        "ssm_heads": ssm[0] * layer.tp_size,
        "ssm_width": math.prod(ssm[1:]),
        "ssm_dtype": page.dtypes[1],
    }


def _conv_sections(name: str, layer: Any) -> tuple[tuple[int, int], ...]:
    """The heads and their width in each section: x, B and C, or Q, K and V."""
    kind = type(layer).__name__
    if kind == "MambaMixer2":
        # `layer.n_groups` counts the replicas of a single group too. The norm's size does not.
        groups = (layer.intermediate_size // layer.norm.group_size, layer.ssm_state_size)
        return (layer.num_heads, layer.head_dim), groups, groups
    if kind == "QwenGatedDeltaNetAttention":
        keys = (layer.num_k_heads, layer.head_k_dim)
        return keys, keys, (layer.num_v_heads, layer.head_v_dim)
    raise AltKVError(
        f"AltKVConnector knows the state of Mamba 2 and of Qwen's gated delta nets, but {name} is "
        f"a {kind}: use another connector for this model"
    )
