"""SGLang's own KV pools as a `MixedCache`, and a request's pages as its block tables."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_disagg

from altkv.cache.indices import HostIndices
from altkv.cache.mixed import MixedCache
from altkv.cache.paged import PagedCache
from altkv.core.retention import SlidingWindow
from altkv.core.spec import CacheSpec
from altkv.core.validate import cdiv
from altkv.errors import AltKVError
from altkv.sglang_plugin.compat.recurrent import adopt_state
from altkv.transfer.protocol.layer_names import numbered_name

# These store K and V divided by their layers' scales. Others may ignore the scales.
SCALING_BACKENDS = {"fa3", "flashinfer", "triton", "trtllm_mha"}
DTYPES = {torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2}
# The pools that hold others, and what SGLang sends of each beside the pages of full attention.
STATE_TYPES = {SWAKVPool: ["swa"], HybridLinearKVPool: ["mamba"]}


class _Group(NamedTuple):
    pool: Any
    layers: list[RadixAttention]
    window: int | None = None

    @property
    def names(self) -> list[str]:
        return [numbered_name(layer.layer_id) for layer in self.layers]


class Pools:
    """One rank's cache. Beside full attention it may have a sliding window, or recurrent state.

    Args:
        state_types: What SGLang would send of a request besides its pages of full attention.

    Attributes:
        cache: SGLang's tensors, in place.
        page_size: The tokens of a page.
        keeps_only_an_end: Whether it has a window or a state.
        full_layers: The names of the other layers.

    Raises:
        AltKVError: If altkv does not know the pool.
    """

    def __init__(self, scheduler: Any, state_types: Sequence[Any], rank: int, ranks: int) -> None:
        self._runner = scheduler.tp_worker.model_runner
        pool = scheduler.token_to_kv_pool_allocator.get_kvcache()
        self._groups = [group for group in _groups(scheduler, pool) if group.layers]
        kinds = [kind.value for kind in state_types]
        if kinds != STATE_TYPES.get(type(pool), []):
            raise AltKVError(
                f"altkv does not know SGLang's {type(pool).__name__} with {', '.join(kinds)} "
                "state: use another transfer backend for this model"
            )
        self.keeps_only_an_end = bool(kinds)
        if kinds and get_disagg().disaggregation_decode_enable_radix_cache:
            raise AltKVError(
                "only a request's last window or state moves, and a radix cache would share "
                "earlier ones: leave out --disaggregation-decode-enable-radix-cache for this model"
            )
        self.page_size: int = pool.page_size
        sizes = [group.window for group in self._groups if group.window]
        self._window = SlidingWindow(sizes[0], self.page_size) if sizes else None
        self.full_layers = [
            name for group in self._groups if not group.window for name in group.names
        ]
        config = scheduler.model_config
        self._caches = [_adopt(group, config, rank, ranks) for group in self._groups]
        self._scales: list[dict[str, Any]] = [{} for _ in self._groups]
        self.follow_scales()
        self._states = pool.mamba_pool if type(pool) is HybridLinearKVPool else None
        states = [adopt_state(self._states, config, rank, ranks)] if self._states else []
        self.cache = MixedCache([*self._caches, *states])

    def tables(
        self, pages: HostIndices, stop: int, state_indices: Sequence[Any] | None = None
    ) -> list[HostIndices]:
        """Return each group's block table for a request's first `stop` tokens.

        SGLang lists only a table's last pages: those after a cached prefix, or in the window. The
        entries before them are never used.

        Args:
            state_indices: What SGLang gives of a window or a state, once the prompt is whole.
        """
        count = cdiv(stop, self.page_size)
        at_end = np.ravel(state_indices[0]) if state_indices else np.zeros(0, np.int64)
        lasts = [at_end if group.window else pages for group in self._groups]
        tables = [np.zeros(count, np.int64) for _ in lasts]
        for table, last in zip(tables, lasts, strict=True):
            table[count - len(last) :] = last
        if self._states:
            tables.append(at_end if state_indices else np.zeros(1, np.int64))
        return tables

    def clear_state(self, state_indices: Sequence[Any]) -> None:
        """Make a request's recurrent state that of no tokens, if the model has any."""
        if self._states:
            slots = torch.as_tensor(np.ravel(state_indices[0]), device=self.cache.device)
            self._states.clear_slots(slots)

    def kept_from(self, stop: int) -> int:
        """Return the token from which every layer still has all of a request of `stop` tokens."""
        return self._window.live(range(stop)).start if self._window else 0

    def follow_scales(self) -> None:
        """Take up the fp8 scales that the layers have now. New weights may bring new ones.

        Raises:
            AltKVError: If it is not certain that SGLang applies them.
        """
        for index, (group, cache) in enumerate(zip(self._groups, self._caches, strict=True)):
            if not cache.spec.scaled:
                continue
            heads = len(cache.spec.heads(cache.rank))
            scales = {
                name: [[_read_scale(layer, name)] * heads for layer in group.layers]
                for name in ("k_scale", "v_scale")[: cache.spec.scale_count]
            }
            if scales != self._scales[index]:
                if any(row[0] != 1 for table in scales.values() for row in table):
                    self._check_scales_apply(group)
                cache.set_scales(**scales)
                self._scales[index] = scales

    def _check_scales_apply(self, group: _Group) -> None:
        runner = self._runner
        backends = {runner.prefill_attention_backend_str, runner.decode_attention_backend_str}
        if type(group.pool) is MLATokenToKVPool or not backends <= SCALING_BACKENDS:
            raise AltKVError(
                f"this model has fp8 scales other than 1, and altkv cannot tell whether "
                f"{' and '.join(sorted(backends))} attention applies them to a "
                f"{type(group.pool).__name__}: leave out --kv-cache-dtype, or for a model without "
                f"MLA use one of {', '.join(sorted(SCALING_BACKENDS))}"
            )


def _groups(scheduler: Any, pool: Any) -> list[_Group]:
    layers = _attention_layers(scheduler.tp_worker.model_runner.model)

    def layers_of(inner: Any, numbers: Sequence[int] | None = None) -> list[RadixAttention]:
        if type(inner) not in (MHATokenToKVPool, MLATokenToKVPool):
            raise AltKVError(
                f"altkv does not know SGLang's {type(inner).__name__}. It moves MHATokenToKVPool, "
                "MLATokenToKVPool, SWAKVPool and HybridLinearKVPool: use another transfer backend "
                "for this model"
            )
        numbers = inner.model_layer_ids if numbers is None else numbers
        missing = [number for number in numbers if number not in layers]
        if missing:
            raise AltKVError(
                f"layer {missing[0]} has a cache, but altkv finds no attention module for it: use "
                "another transfer backend for this model"
            )
        return [layers[number] for number in numbers]

    if type(pool) is HybridLinearKVPool:
        numbers = list(pool.full_attention_layer_id_mapping)
        return [_Group(pool.full_kv_pool, layers_of(pool.full_kv_pool, numbers))]
    if type(pool) is not SWAKVPool:
        return [_Group(pool, layers_of(pool))]

    windowed = layers_of(pool.swa_kv_pool)
    storage = kv_storage_of(scheduler.req_to_token_pool, scheduler.token_to_kv_pool_allocator)
    retained = min(storage.retained_window_lengths().values())
    reaches = {layer.sliding_window_size for layer in windowed}  # without the new token
    if pool.request_window is not None or not all(0 < reach <= retained for reach in reaches):
        raise AltKVError(
            "altkv does not know what this model's windowed layers keep: pass "
            "--disable-hybrid-swa-memory, so that they keep every token"
        )
    full = _Group(pool.full_kv_pool, layers_of(pool.full_kv_pool))
    return [full, _Group(pool.swa_kv_pool, windowed, max(reaches, default=0) + 1)]


def _attention_layers(model: torch.nn.Module) -> dict[int, RadixAttention]:
    """Return the layers by number. One of MLA has several modules, of which any will do."""
    layers: dict[int, RadixAttention] = {}
    for module in model.modules():
        if isinstance(module, RadixAttention):
            if module.is_cross_attention:
                raise AltKVError("altkv does not move the cache of a model with cross-attention")
            layers.setdefault(module.layer_id, module)
    return layers


def _adopt(group: _Group, config: Any, rank: int, ranks: int) -> PagedCache:
    pool = group.pool
    is_latent = type(pool) is MLATokenToKVPool
    layout = "nhd" if is_latent else pool.kv_cache_layout
    has_planes = pool.kv_scale_buffer is not None if is_latent else pool.is_quantized_kv_cache
    if layout != "nhd" or has_planes or pool.dtype not in DTYPES:
        raise AltKVError(
            f"altkv does not know SGLang's {layout} pool of {pool.dtype}"
            f"{' with block scales' if has_planes else ''}: use SGLang's default layout, and a "
            "--kv-cache-dtype of auto, bf16, fp8_e4m3 or fp8_e5m2"
        )

    def pages(slots: torch.Tensor) -> torch.Tensor:
        count = len(slots) // pool.page_size
        return torch.unflatten(slots[: count * pool.page_size].view(pool.dtype), 0, (count, -1))

    tensors: list[Any]
    if is_latent:
        shape = {"kv_heads": 1, "head_dim": pool.kv_cache_dim, "v_head_dim": 0}
        tensors = [pages(latents) for latents in pool.kv_buffer]
    else:
        own_count = group.window and getattr(config.hf_text_config, "swa_num_key_value_heads", None)
        heads = own_count or config.get_total_num_kv_heads()
        shape = {"kv_heads": heads, "head_dim": pool.head_dim, "v_head_dim": pool.v_head_dim}
        tensors = [(pages(k), pages(v)) for k, v in zip(pool.k_buffer, pool.v_buffer, strict=True)]
    spec = CacheSpec(
        layers=len(group.layers),
        layer_names=group.names,
        dtype=pool.dtype,
        layout="LKBNHD",
        block_size=pool.page_size,
        tp=ranks,
        window=group.window,
        **shape,
    )
    return PagedCache.adopt(spec, tensors, axes="BNHD", rank=rank)


def _read_scale(layer: Any, name: str) -> float:
    """Prefer the copy on the host, as reading a tensor would wait for the GPU."""
    scale = getattr(layer, f"{name}_float") or getattr(layer, name)
    return 1.0 if scale is None else float(scale)
