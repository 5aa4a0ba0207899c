"""A vLLM worker's own tensors as a `MixedCache`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from altkv.cache.mixed import MixedCache
from altkv.cache.paged import PagedCache
from altkv.cache.state import StateCache
from altkv.core.spec import CacheSpec
from altkv.errors import AltKVError
from altkv.vllm_plugin.compat.layers import AttentionGroup, LayerScales, RecurrentGroup, read_groups
from altkv.vllm_plugin.pages import AXES


class EngineCache:
    """One rank's cache, and how vLLM's block tables and layers map to its groups.

    Attributes:
        cache: vLLM's tensors, in place.
        layer_names: The layers that it holds.
    """

    def __init__(self, groups: Sequence[AttentionGroup | RecurrentGroup], rank: int) -> None:
        self.layer_names = [name for group in groups for name in group.spec.layer_names or ()]
        self._origins = [group.origin for group in groups]
        # By layer, where the format has scales: its group's cache, and all of that group's scales.
        self._scaled: dict[str, tuple[PagedCache, dict[str, LayerScales]]] = {}
        caches: list[PagedCache | StateCache] = []
        for group in groups:
            if isinstance(group, RecurrentGroup):
                caches.append(StateCache.adopt(group.spec, group.states, rank=rank))
                continue
            tables = _scale_tables(group.spec, rank, group.scales)
            paged = PagedCache.adopt(group.spec, group.pages, axes=AXES, rank=rank, **tables)
            caches.append(paged)
            if group.scales:
                scales = dict(zip(group.spec.layer_names or (), group.scales, strict=True))
                self._scaled |= dict.fromkeys(scales, (paged, scales))
        self.cache = MixedCache(caches)

    def tables(self, blocks: Sequence[list[int]]) -> list[list[int]]:
        """Return a request's block table for each of the cache's groups, given those of vLLM's."""
        return [blocks[origin] for origin in self._origins]

    def set_layer_scales(self, layer: str, new_scales: LayerScales) -> None:
        """Follow a change of one layer's scales, if its format uses them.

        Raises:
            AltKVError: If a scale is not positive and finite.
        """
        if layer not in self._scaled:
            return
        paged, scales = self._scaled[layer]
        if scales[layer] != new_scales:
            changed = scales | {layer: new_scales}
            paged.set_scales(**_scale_tables(paged.spec, paged.rank, list(changed.values())))
            scales[layer] = new_scales


def adopt_cache(
    vllm_config: Any,
    kv_cache_config: Any,
    tensors: Mapping[str, torch.Tensor],
    *,
    stage: int,
    tp_rank: int,
) -> EngineCache:
    """Return the cache of one worker, given the tensors that vLLM registers.

    Raises:
        AltKVError: If the stage has no cache, or one that cannot be described exactly.
    """
    groups = read_groups(vllm_config, kv_cache_config, tensors, stage)
    if not groups:
        raise AltKVError(
            f"pipeline stage {stage} has no layer with a cache, which AltKVConnector needs: "
            "use fewer stages, or set VLLM_PP_LAYER_PARTITION"
        )
    return EngineCache(groups, rank=stage * groups[0].spec.tp + tp_rank)


def _scale_tables(spec: CacheSpec, rank: int, scales: Sequence[LayerScales]) -> dict[str, Any]:
    """`k_scale` and `v_scale`, as `[layers, heads]` tables where the cache has them."""
    heads = len(spec.heads(rank))

    def for_each_head(values: list[float]) -> list[float]:
        return values * heads if len(values) == 1 else values

    tables: dict[str, Any] = {"k_scale": 1.0, "v_scale": 1.0}
    if scales:
        tables["k_scale"] = [for_each_head(layer.key) for layer in scales]
        if spec.v_head_dim:  # a latent has only K's
            tables["v_scale"] = [for_each_head(layer.value) for layer in scales]
    return tables
