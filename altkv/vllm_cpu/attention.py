"""`--attention-backend CUSTOM` on the CPU platform: altkv's `write`, and attention in torch."""

from dataclasses import fields
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)

from altkv.errors import AltKVError
from altkv.vllm_cpu.pages import PageReader, attend
from altkv.vllm_plugin.attention.cache_update import CacheUpdate
from altkv.vllm_plugin.attention.options import KernelBlocks


class TorchAttention(AttentionImpl):
    """One layer's attention over its cache. vLLM sets the arguments of each method.

    Raises:
        AltKVError: If the layer has ALiBi or a soft cap.
    """

    fp8: torch.dtype | None
    supports_dcp = True
    can_return_lse_for_decode = True  # vLLM demands this under DCP, where `PageReader` needs none

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        if alibi_slopes is not None or logits_soft_cap:
            raise AltKVError("this model needs a GPU: ALTKV_CPU=1 has no ALiBi or soft cap")
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_size = head_size
        self.scale = scale
        self.kv_cache_dtype = kv_cache_dtype
        self.attn_type = attn_type
        self._window = sliding_window
        self._sinks = sinks
        self._reader = PageReader(self.dcp_world_size)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Fill and return `output`. The cache holds `key` and `value` already."""
        if attn_metadata is None:  # a profiling run
            return output.zero_()
        for rows, pages, mask in self._reader.requests(kv_cache, attn_metadata, self._window):
            keys, values = self._keys_and_values(layer, pages, query.dtype)
            output[rows] = attend(query[rows], keys, values, mask, self.scale, self._sinks)
        return output

    def _keys_and_values(
        self, layer: Any, pages: torch.Tensor, dtype: torch.dtype
    ) -> list[torch.Tensor]:
        """Return K and V, each `[heads, tokens, channels]`, with any fp8 scales applied."""
        if not self.fp8:
            return list(pages.tensor_split([self.head_size], dim=-1))
        parts = pages.view(self.fp8).float().tensor_split([self.head_size], dim=-1)
        scales = (layer._k_scale, layer._v_scale)
        return [
            (part * scale.reshape(-1, 1, 1)).to(dtype)
            for part, scale in zip(parts, scales, strict=True)
        ]


class TorchImpl(CacheUpdate, TorchAttention):
    """A layer that writes its cache with altkv's kernel, and attends in torch."""


class TorchMetadataBuilder(AttentionMetadataBuilder):
    """Passes vLLM's common metadata on, in an object to which chunked attention can add."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in the base class
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        batch = common_attn_metadata
        return SimpleNamespace(
            **{field.name: getattr(batch, field.name) for field in fields(batch)}
        )


class TorchBackend(KernelBlocks, AttentionBackend):
    """What `CUSTOM` names on the CPU platform, for every attention layer but MLA."""

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32, torch.float16, torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "fp8", "fp8_e4m3", "fp8_e5m2"]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[TorchImpl]:
        return TorchImpl

    @staticmethod
    def get_builder_cls() -> type[TorchMetadataBuilder]:
        return TorchMetadataBuilder

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return True
