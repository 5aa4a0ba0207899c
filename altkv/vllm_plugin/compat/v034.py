"""vLLM 0.34's plan of a cache, in the form that 0.35 gives it, which is what the plugin reads.

In 0.34 a page's class also says which tokens its layers keep, and a group has one page for all of
its layers. In 0.35 the group says which tokens, and has a page for each layer.
"""

from dataclasses import fields
from typing import Any

from vllm.v1 import kv_cache_interface as pages

from altkv.errors import AltKVError
from altkv.vllm_plugin.compat import version


def in_current_form(kv_cache_config: Any) -> Any:
    """Return a `KVCacheConfig` of any supported vLLM, to be read as one of 0.35.

    Raises:
        AltKVError: If it is of 0.34, and has a kind of cache that altkv moves only with 0.35.
    """
    return _CachePlan(kv_cache_config) if version.is_oldest() else kv_cache_config


class _CachePlan:
    """Stands for a `KVCacheConfig`."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self.kv_cache_groups = [_PlannedGroup(group) for group in config.kv_cache_groups]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


class _PlannedGroup:
    """Stands for a `KVCacheGroup`. In a pipeline stage it may have no layers."""

    def __init__(self, group: Any) -> None:
        from vllm.v1.kv_cache_spec_registry import KVCacheSpecRegistry  # 0.35 has no such module

        shared = group.kv_cache_spec
        by_layer = getattr(shared, "kv_cache_specs", None) or {}
        first = next(iter(by_layer.values()), shared)
        self.layer_names = list(group.layer_names)
        self.kv_cache_specs = {name: _page(by_layer.get(name, shared)) for name in self.layer_names}
        _page(first)  # so that a stage with none of its layers refuses it too
        self.manager_cls = KVCacheSpecRegistry.get_manager_class(first, group.role)
        self.block_size = shared.block_size
        self.dcp_sharded = shared.dcp_sharded
        self.prefix_cacheable = shared.prefix_cacheable
        self.enable_kv_transfer = group.enable_kv_transfer
        is_windowed = isinstance(first, pages.SlidingWindowSpec)
        self.sliding_window_reach = first.num_retained_tokens if is_windowed else 0


def _page(page: Any) -> Any:
    """Subclasses keep other tokens or other bytes, so types must match exactly."""
    kind = type(page)
    if kind is pages.MambaSpec:
        return page
    is_latent = kind is pages.MLAAttentionSpec
    if not is_latent and kind not in (pages.FullAttentionSpec, pages.SlidingWindowSpec):
        raise _needs_newer(f"this model's {kind.__name__}")
    if page.kv_quant_mode not in (pages.KVQuantMode.NONE, pages.KVQuantMode.FP8_PER_TENSOR):
        raise _needs_newer(f"a cache in {page.kv_quant_mode.name.lower()}")
    if not is_latent:
        names = [field.name for field in fields(pages.AttentionSpec)]
        return pages.AttentionSpec(**{name: getattr(page, name) for name in names})
    if page.cache_role == "indexer" or page.model_version:
        raise _needs_newer("this model's sparse attention")
    return page


def _needs_newer(what: str) -> AltKVError:
    return AltKVError(
        f"with vLLM {version.OLDEST}, AltKVConnector moves full attention, sliding windows, plain "
        f"MLA and recurrent state, but not {what}: use vLLM {version.SUPPORTED}"
    )
