"""How many KV heads a layer has over all ranks. vLLM tells a layer only the size of its shard."""

from typing import Any

from vllm.model_executor.models.utils import extract_layer_index


def kv_heads(name: str, layer: Any, rank_heads: int, vllm_config: Any) -> int:
    """Return the heads of an attention layer of which each rank has `rank_heads`.

    Only the model's config can say that ranks hold replicas. Where it does not explain the shard,
    each rank's heads count as its own. That is never wrong in silence: between equal TP sizes rank
    sends to rank, and between others the two counts agree only if the heads are sharded.
    """
    tp: int = vllm_config.parallel_config.tensor_parallel_size
    if tp == 1:
        return rank_heads
    total = _configured_heads(name, layer, vllm_config)
    return total if rank_heads == max(1, total // tp) else rank_heads * tp


def _configured_heads(name: str, layer: Any, vllm_config: Any) -> int:
    speculation = vllm_config.speculative_config
    model = speculation.draft_model_config if layer.is_draft_layer else vllm_config.model_config
    architecture, config = model.model_arch_config, model.hf_text_config
    if architecture.per_layer_overrides and not layer.is_draft_layer:
        architecture = architecture[extract_layer_index(name)]

    # These models have counts that are not among vLLM's overrides.
    own = None
    if config.model_type == "nemotron-nas":
        attention = config.block_configs[extract_layer_index(name)].attention
        own = config.num_attention_heads // attention.n_heads_in_group
    elif getattr(layer, "sliding_window", None):
        own = getattr(config, "swa_num_key_value_heads", None)  # MiMo's
    return int(own or architecture.total_num_kv_heads)
