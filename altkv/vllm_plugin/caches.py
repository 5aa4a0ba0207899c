"""A vLLM worker's cache as a `MixedCache`.

vLLM groups the layers that share a block table, and altkv those that are alike. So one of vLLM's
groups can become several.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from vllm.v1.kv_cache_interface import MambaSpec

from altkv.cache.mixed import MixedCache, StateCache
from altkv.cache.paged import PagedCache
from altkv.core.groups import StateSpec
from altkv.core.spec import CacheSpec
from altkv.errors import AltKVError
from altkv.vllm_plugin.compat.layers import attention_fields, state_fields
from altkv.vllm_plugin.compat.support import check_attention_backend
from altkv.vllm_plugin.pages import AXES


class EngineCache(NamedTuple):
    cache: MixedCache
    origins: list[int]  # the group of vLLM's that each of the cache's groups comes from

    def tables(self, blocks: Sequence[list[int]]) -> list[list[int]]:
        """A request's block table for each of the cache's groups, from those of vLLM's groups."""
        return [blocks[origin] for origin in self.origins]


def adopt_cache(
    vllm_config: Any,
    kv_cache_config: Any,
    tensors: dict[str, torch.Tensor],
    *,
    stage: int,
    tp_rank: int,
) -> EngineCache:
    """A worker is told only of its own stage's layers, and not of those that share a cache."""
    layers = vllm_config.compilation_config.static_forward_context
    alike: dict[Any, list[str]] = defaultdict(list)
    for origin, group in enumerate(kv_cache_config.kv_cache_groups):
        for name, page in group.kv_cache_specs.items():
            if recurrent := isinstance(page, MambaSpec):
                fields = state_fields(name, layers[name], page)
            else:
                check_attention_backend(name, layers[name])
                fields = attention_fields(name, layers[name], page, group, vllm_config)
                fields["layout"] = kv_cache_config.kv_cache_layout
                fields["kernel_block"] = tensors[name].shape[AXES.index("N")]
            alike[origin, recurrent, tuple(fields.items()), tensors[name].stride()].append(name)
    if not alike:
        raise AltKVError(
            f"pipeline stage {stage} has no layer with a cache, which AltKVConnector needs: "
            "use fewer stages, or set VLLM_PP_LAYER_PARTITION"
        )

    parallel = vllm_config.parallel_config
    tp, pp = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    rank = stage * tp + tp_rank
    caches: list[PagedCache | StateCache] = []
    for (_, recurrent, items, _), names in alike.items():
        stages = [len(names) * (other == stage) for other in range(pp)]
        fields = dict(items, layers=len(names), layer_names=names, tp=tp, pp=pp, stages=stages)
        if recurrent:
            states = [layers[name].kv_cache for name in names]
            caches.append(StateCache.adopt(StateSpec(**fields), states, rank=rank))
        else:
            drafts = [name for name in names if layers[name].is_draft_layer]
            spec = CacheSpec(**fields, draft_layers=drafts)
            pages = [tensors[name] for name in names]
            caches.append(_adopt_pages(spec, [layers[name] for name in names], pages, rank))
    return EngineCache(MixedCache(caches), [origin for origin, *_ in alike])


def _adopt_pages(
    spec: CacheSpec, layers: list[Any], pages: list[torch.Tensor], rank: int
) -> PagedCache:
    def scales(attribute: str) -> torch.Tensor:
        heads = pages[0].shape[AXES.index("H")]
        return torch.stack([getattr(layer, attribute).expand(heads) for layer in layers])

    options: dict[str, Any] = {}
    if spec.scaled:
        options["k_scale"] = scales("_k_scale")
        if spec.v_head_dim:
            options["v_scale"] = scales("_v_scale")
    return PagedCache.adopt(spec, pages, axes=AXES, rank=rank, **options)


def model_identity(vllm_config: Any) -> str:
    """The model's name or path, and its revision when that is known."""
    config = vllm_config.model_config
    revision = getattr(config.hf_config, "_commit_hash", None) or config.revision
    return f"{config.model}@{revision}" if revision else str(config.model)
