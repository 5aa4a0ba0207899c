"""What a worker's layers keep, as altkv's specs.

vLLM groups the layers that share a block table, and altkv those that are alike. So one of vLLM's
groups can become several.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.kv_cache_interface import MambaSpec, MLAAttentionSpec

from altkv.core.groups import StateSpec
from altkv.core.spec import CacheSpec
from altkv.errors import AltKVError
from altkv.vllm_plugin.compat.recurrent import state_fields, state_tensors
from altkv.vllm_plugin.compat.support import check_attention_backend, local_attention
from altkv.vllm_plugin.pages import AXES, cache_dtype


class LayerScales(NamedTuple):
    """An attention layer's fp8 scales: one number, or one for each of this rank's heads."""

    key: list[float]
    value: list[float]


class AttentionGroup(NamedTuple):
    """Attention layers that are alike."""

    origin: int  # vLLM's group, whose block table they use
    spec: CacheSpec
    pages: list[torch.Tensor]  # for each layer
    scales: list[LayerScales]  # likewise; empty if the format has none


class RecurrentGroup(NamedTuple):
    """Recurrent layers that are alike."""

    origin: int  # vLLM's group, whose block table they use
    spec: StateSpec
    states: list[tuple[torch.Tensor, ...]]  # for each layer


def layers_by_name(vllm_config: Any) -> Mapping[str, Any]:
    """Return this worker's attention and recurrent modules."""
    layers: Mapping[str, Any] = vllm_config.compilation_config.static_forward_context
    return layers


def read_scales(layer: Any) -> LayerScales:
    """Copy an attention layer's scales to the host. This waits for the GPU."""
    return LayerScales(layer._k_scale.flatten().tolist(), layer._v_scale.flatten().tolist())


def read_groups(
    vllm_config: Any, kv_cache_config: Any, tensors: Mapping[str, torch.Tensor], stage: int
) -> list[AttentionGroup | RecurrentGroup]:
    """Describe the layers of a pipeline stage.

    A worker is told only of its own stage's layers, and not of those that share another's cache.

    Args:
        tensors: What vLLM gives `register_kv_caches`.

    Raises:
        AltKVError: If the bytes of some layer cannot be described exactly.
    """
    layers = layers_by_name(vllm_config)
    parallel = vllm_config.parallel_config
    alike: dict[Any, list[str]] = defaultdict(list)
    for origin, group in enumerate(kv_cache_config.kv_cache_groups):
        for name, page in group.kv_cache_specs.items():
            is_recurrent = isinstance(page, MambaSpec)
            if is_recurrent:
                fields = _state_fields(name, layers[name], page, parallel.tensor_parallel_size)
            else:
                check_attention_backend(name, layers[name])
                fields = _attention_fields(name, layers[name], page, group, vllm_config)
                fields["layout"] = kv_cache_config.kv_cache_layout
                fields["kernel_block"] = tensors[name].shape[AXES.index("N")]
            alike[origin, is_recurrent, tuple(fields.items()), tensors[name].stride()].append(name)

    groups: list[AttentionGroup | RecurrentGroup] = []
    for (origin, is_recurrent, items, _), names in alike.items():
        stages = [0] * parallel.pipeline_parallel_size
        stages[stage] = len(names)
        fields = dict(items, layers=len(names), layer_names=names, stages=stages)
        fields |= {"tp": parallel.tensor_parallel_size, "pp": parallel.pipeline_parallel_size}
        if is_recurrent:
            pages = kv_cache_config.kv_cache_groups[origin].kv_cache_specs
            states = [state_tensors(layers[name], pages[name]) for name in names]
            groups.append(RecurrentGroup(origin, StateSpec(**fields), states))
        else:
            drafts = [name for name in names if layers[name].is_draft_layer]
            spec = CacheSpec(**fields, draft_layers=drafts)
            scales = [read_scales(layers[name]) for name in names] if spec.scaled else []
            groups.append(AttentionGroup(origin, spec, [tensors[name] for name in names], scales))
    return groups


def _attention_fields(
    name: str, layer: Any, page: Any, group: Any, vllm_config: Any
) -> dict[str, Any]:
    parallel = vllm_config.parallel_config
    dcp = parallel.decode_context_parallel_size if group.dcp_sharded else 1
    is_latent = isinstance(page, MLAAttentionSpec)
    return {
        "kv_heads": 1 if is_latent else _kv_heads(name, layer, page.num_kv_heads, vllm_config),
        "head_dim": page.head_size,
        "v_head_dim": page.head_size_v,
        "dtype": cache_dtype(layer.kv_cache_dtype, page.dtype),
        "block_size": group.block_size,
        **local_attention(group),
        "dcp": dcp,
        "interleave": parallel.cp_kv_cache_interleave_size if dcp > 1 else 1,
    }


def _kv_heads(name: str, layer: Any, rank_heads: int, vllm_config: Any) -> int:
    """A layer's heads over all ranks. vLLM tells it only its shard, which may be a replica."""
    tp = vllm_config.parallel_config.tensor_parallel_size
    if tp == 1:
        return rank_heads
    speculation = vllm_config.speculative_config
    model = speculation.draft_model_config if layer.is_draft_layer else vllm_config.model_config
    architecture = model.model_arch_config
    if architecture.per_layer_overrides and not layer.is_draft_layer:
        architecture = architecture[extract_layer_index(name)]
    total: int = architecture.total_num_kv_heads
    if layer.sliding_window:  # MiMo's count for these layers is not among vLLM's overrides
        total = getattr(model.hf_text_config, "swa_num_key_value_heads", None) or total
    if rank_heads != max(1, total // tp):
        raise AltKVError(
            f"{name} has {rank_heads} KV heads on each of {tp} ranks but {total} in the model's "
            "config, so AltKVConnector cannot tell which they are: use --tensor-parallel-size 1"
        )
    return total


def _state_fields(name: str, layer: Any, page: Any, tp: int) -> dict[str, Any]:
    fields = state_fields(layer, page, tp)
    if fields is None:
        raise AltKVError(
            f"AltKVConnector does not know the state of {name}, a {type(layer).__name__}: "
            "use another connector for this model"
        )
    return fields
