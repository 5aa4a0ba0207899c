"""A vLLM worker's own tensors as a `MixedCache`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from altkv.cache.mixed import MixedCache
from altkv.cache.paged import PagedCache
from altkv.cache.scales import scale_table
from altkv.cache.state import StateCache
from altkv.core.spec import CacheSpec
from altkv.errors import AltKVError
from altkv.vllm_plugin.compat.engine import worker_gpu
from altkv.vllm_plugin.compat.layers import AttentionGroup, LayerScales, RecurrentGroup, read_groups
from altkv.vllm_plugin.compat.ranks import stage_ranks
from altkv.vllm_plugin.pages import AXES, page_regions


class EngineCache:
    """One rank's cache, and how vLLM's block tables and layers map to its groups.

    Attributes:
        cache: vLLM's tensors, in place.
        layer_names: The layers that it holds.
        late_layers: Those of them that vLLM may write after a step's sampling: a drafter's,
            recurrent ones, and opaque pages, of which nothing is known.
    """

    def __init__(self, groups: Sequence[AttentionGroup | RecurrentGroup], rank: int) -> None:
        self.layer_names = [name for group in groups for name in group.spec.layer_names or ()]
        self.late_layers = [name for group in groups for name in _late_layers(group)]
        self._origins = [group.origin for group in groups]
        # By layer, where the format has scales: its group's cache, and all of that group's scales.
        self._scaled: dict[str, tuple[PagedCache, dict[str, LayerScales]]] = {}
        caches: list[PagedCache | StateCache] = []
        for group in groups:
            if isinstance(group, RecurrentGroup):
                caches.append(StateCache.adopt(group.spec, group.states, rank=rank))
                continue
            paged = _adopt_pages(group, rank)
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


class EmptyStageCache(EngineCache):
    """A pipeline stage in which no layer has a cache. Its ranks still answer for every request.

    A spec must have a layer, and this stage does not know the others'. So it names one that no peer
    need have, in another stage.
    """

    def __init__(self, tp: int, pp: int, rank: int, device: torch.device) -> None:
        stages = [0] * pp
        stages[rank // tp - 1] = 1
        names = ["(no cache)"]
        spec = CacheSpec(
            layers=1,
            kv_heads=1,
            head_dim=1,
            dtype="float32",
            layout="HND",
            layer_names=names,
            draft_layers=names,
            tp=tp,
            pp=pp,
            stages=stages,
        )
        self.cache = MixedCache([spec], rank=rank, device=device)
        self.layer_names, self.late_layers = [], []
        self._origins, self._scaled = [0], {}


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
        AltKVError: If the model has no cache at all, or a scale is not positive and finite.
    """
    parallel = vllm_config.parallel_config
    tp, pp = stage_ranks(parallel), parallel.pipeline_parallel_size
    rank = stage * tp + tp_rank
    groups = read_groups(vllm_config, kv_cache_config, tensors, stage)
    if groups:
        return EngineCache(groups, rank)
    if pp == 1:
        raise AltKVError("this model has no cache for AltKVConnector to move: leave it out")
    return EmptyStageCache(tp, pp, rank, worker_gpu() or torch.device("cpu"))


def _adopt_pages(group: AttentionGroup, rank: int) -> PagedCache:
    spec = group.spec
    scales = _scale_tables(spec, rank, group.scales)
    if group.shape is None:
        return PagedCache.adopt(spec, group.pages, axes=AXES, rank=rank, **scales)
    regions = page_regions(spec, rank, group.pages, group.shape)
    num_blocks = len(group.pages[0]) // spec.shape(1, rank).blocks
    paged = PagedCache(spec, rank, num_blocks, regions, scale_table(spec, rank, **scales))
    paged.set_scales(**scales)
    return paged


def _late_layers(group: AttentionGroup | RecurrentGroup) -> Sequence[str]:
    if isinstance(group, RecurrentGroup) or group.spec.opaque:
        return group.spec.layer_names or ()
    return group.spec.draft_layers


def _scale_tables(spec: CacheSpec, rank: int, scales: Sequence[LayerScales]) -> dict[str, Any]:
    """`k_scale` and `v_scale`, as `[layers, heads]` tables where the cache has them."""
    heads = len(spec.heads(rank))

    def for_each_head(values: list[float]) -> list[float]:
        return [value for value in values for _ in range(heads // len(values))]

    tables: dict[str, Any] = {"k_scale": 1.0, "v_scale": 1.0}
    if scales:
        tables["k_scale"] = [for_each_head(layer.key) for layer in scales]
        if spec.scale_count > 1:  # a latent has only K's
            tables["v_scale"] = [for_each_head(layer.value) for layer in scales]
    return tables
