"""What a worker's layers keep, as altkv's specs.

vLLM groups the layers that share a block table, and altkv those that are alike. So one of vLLM's
groups can become several.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from vllm.v1.kv_cache_interface import MambaSpec, MLAAttentionSpec

from altkv.cache.state import StateCache
from altkv.core.formats import FORMATS
from altkv.core.groups import StateSpec
from altkv.core.spec import CacheSpec
from altkv.errors import AltKVError
from altkv.vllm_plugin.compat.heads import kv_heads
from altkv.vllm_plugin.compat.hisparse import with_host_pages_mapped
from altkv.vllm_plugin.compat.log import get_logger
from altkv.vllm_plugin.compat.opaque import opaque_facts, opaque_fields, opaque_view
from altkv.vllm_plugin.compat.page_formats import PageFormat, page_format
from altkv.vllm_plugin.compat.ranks import stage_ranks
from altkv.vllm_plugin.compat.recurrent import state_fields, state_tensors
from altkv.vllm_plugin.compat.support import check_manager, has_one_block, local_attention
from altkv.vllm_plugin.pages import AXES, PageShape

logger = get_logger(__name__)


class LayerScales(NamedTuple):
    """An attention layer's fp8 scales: one number, or one for each of this rank's heads."""

    key: list[float]
    value: list[float]


class AttentionGroup(NamedTuple):
    """Attention layers that are alike, or layers of any kind as opaque pages."""

    origin: int  # vLLM's group, whose block table they use
    spec: CacheSpec
    pages: list[torch.Tensor]  # for each layer
    scales: list[LayerScales]  # likewise; empty if the format has none
    shape: PageShape | None  # if the strides of `pages` do not say where the bytes lie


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
    key = layer._k_scale.flatten().tolist()
    return LayerScales(key, getattr(layer, "_v_scale", layer._k_scale).flatten().tolist())


def read_groups(
    vllm_config: Any, kv_cache_config: Any, tensors: Mapping[str, torch.Tensor], stage: int
) -> list[AttentionGroup | RecurrentGroup]:
    """Describe the layers of a pipeline stage. Those that altkv does not know are opaque pages.

    A worker is told only of its own stage's layers, and not of those that share another's cache.

    Args:
        tensors: What vLLM gives `register_kv_caches`.
    """
    layers = layers_by_name(vllm_config)
    tensors = with_host_pages_mapped(tensors, kv_cache_config)
    parallel = vllm_config.parallel_config
    alike: dict[tuple[int, _Kind, Any], dict[str, Any]] = defaultdict(dict)
    for origin, group in enumerate(kv_cache_config.kv_cache_groups):
        if not group.enable_kv_transfer:  # vLLM rebuilds it from the others
            continue
        for name, page in group.kv_cache_specs.items():
            found = _Layer(name, layers[name], page, group, tensors[name])
            try:
                kind, memory = _known_layer(found, kv_cache_config, vllm_config)
            except AltKVError as why:
                kind, memory = _opaque_layer(found, kv_cache_config, vllm_config)
                kind = kind._replace(why_opaque=str(why))
            alike[origin, kind, tensors[name].stride()][name] = memory

    groups: list[AttentionGroup | RecurrentGroup] = []
    for (origin, kind, _), memories in alike.items():
        names = list(memories)
        stages = [0] * parallel.pipeline_parallel_size
        stages[stage] = len(names)
        fields: dict[str, Any] = dict(kind.fields)
        fields |= {"layers": len(names), "layer_names": names, "stages": stages}
        fields |= {"tp": stage_ranks(parallel), "pp": parallel.pipeline_parallel_size}
        if kind.recurrent:
            groups.append(RecurrentGroup(origin, StateSpec(**fields), list(memories.values())))
            continue
        if kind.why_opaque:
            logger.warning(
                "altkv moves %d layers, such as %s, as opaque pages, and only to an engine that is "
                "the same in every way that could affect them: %s",
                *(len(names), names[0], kind.why_opaque),
            )
        spec = CacheSpec(**fields, draft_layers=[n for n in names if layers[n].is_draft_layer])
        has_scales = spec.scaled and kind.layer_scales
        scales = [read_scales(layers[name]) for name in names] if has_scales else []
        groups.append(AttentionGroup(origin, spec, list(memories.values()), scales, kind.shape))
    return groups


class _Layer(NamedTuple):
    """One layer, as vLLM has it."""

    name: str
    module: Any
    page: Any  # its `KVCacheSpec`
    group: Any
    tensor: torch.Tensor


class _Kind(NamedTuple):
    """What layers must have in common to be one group."""

    fields: tuple[tuple[str, Any], ...]  # of their spec
    recurrent: bool = False
    layer_scales: bool = False
    shape: PageShape | None = None
    why_opaque: str = ""


def _known_layer(found: _Layer, kv_cache_config: Any, vllm_config: Any) -> tuple[_Kind, Any]:
    """Return a layer's kind and its memory, or raise `AltKVError` to say what is not known."""
    name, layer, page, group, tensor = found
    parallel = vllm_config.parallel_config
    tp = stage_ranks(parallel)
    check_manager(group)
    if type(page) is MambaSpec and has_one_block(group):
        if tp != parallel.tensor_parallel_size:
            raise AltKVError("altkv does not know recurrent state under PCP with DCP")
        fields = state_fields(layer, page, tp)
        states = state_tensors(layer, page)
        StateCache.adopt(StateSpec(layers=1, tp=tp, **fields), [states])  # which checks the row
        return _Kind(tuple(fields.items()), recurrent=True), states

    layout = kv_cache_config.kv_cache_layout
    stored = page_format(layer, page, layout)
    dcp = parallel.decode_context_parallel_size if group.dcp_sharded else 1
    shape = _page_shape(layer, page, tensor, stored)
    is_latent = isinstance(page, MLAAttentionSpec)
    fields = {
        "kv_heads": 1 if is_latent else kv_heads(name, layer, page.num_kv_heads, vllm_config),
        "head_dim": stored.head_dim,
        "v_head_dim": stored.v_head_dim,
        "dtype": stored.dtype,
        "layout": ("BL" if layout[0] == "B" else "LB") + shape.order if shape else layout,
        "block_size": group.block_size // page.tokens_per_state,
        "kernel_block": tensor.shape[AXES.index("N")],
        "tokens_per_slot": page.tokens_per_state,
        **local_attention(group),
        "dcp": dcp,
        "interleave": parallel.cp_kv_cache_interleave_size if dcp > 1 else 1,
    }
    if len(CacheSpec(layers=1, tp=tp, **fields).heads(0)) != page.num_kv_heads:
        raise AltKVError(f"altkv cannot tell which {page.num_kv_heads} heads a rank has")
    return _Kind(tuple(fields.items()), layer_scales=stored.layer_scales, shape=shape), tensor


def _page_shape(
    layer: Any, page: Any, tensor: torch.Tensor, stored: PageFormat
) -> PageShape | None:
    """A compressed layer may see a page as several smaller ones, spread evenly over its padding."""
    rows = tensor.shape[AXES.index("N")]
    run = layer.kv_cache.shape[-2] if page.tokens_per_state > 1 else rows
    if run == rows and not FORMATS[stored.dtype].planar:
        return None
    return PageShape(
        stored.order, run, page.page_size_bytes * run // page.num_states, stored.swizzled
    )


def _opaque_layer(
    found: _Layer, kv_cache_config: Any, vllm_config: Any
) -> tuple[_Kind, torch.Tensor]:
    _, layer, page, group, tensor = found
    has_scales = hasattr(layer, "_k_scale")
    scales = layer._k_scale.numel() if has_scales else 1
    view = opaque_view(tensor, page, scales)
    facts = opaque_facts(layer, page, group, tensor, kv_cache_config.kv_cache_layout, vllm_config)
    fields = opaque_fields(group, view, facts, vllm_config)
    return _Kind(tuple(fields.items()), layer_scales=has_scales), view
