"""MLA on the CPU platform. Every token takes vLLM's decode path, which attends to the latents."""

from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, MLAAttentionImpl

from altkv.vllm_cpu.attention import TorchBackend, TorchMetadataBuilder
from altkv.vllm_cpu.pages import PageReader, attend
from altkv.vllm_plugin.attention.cache_update import LatentUpdate
from altkv.vllm_plugin.attention.options import KernelBlocks


class TorchMLA(MLAAttentionImpl):
    """One MLA layer's attention over its latents. vLLM sets the arguments of each method."""

    dcp_world_size: int
    supports_dcp = True
    can_return_lse_for_decode = True  # vLLM demands this under DCP, where `PageReader` needs none

    def __init__(
        self, *, scale: float, kv_lora_rank: int, kv_cache_dtype: str, **others: Any
    ) -> None:
        self.scale = scale
        self.kv_lora_rank = kv_lora_rank
        self.kv_cache_dtype = kv_cache_dtype
        self._reader = PageReader(self.dcp_world_size)
        self.dcp_world_size = 1  # or the layer would merge results that are already whole

    def forward_mqa(
        self, query: tuple[torch.Tensor, ...], kv_cache: torch.Tensor, metadata: Any, layer: Any
    ) -> tuple[torch.Tensor, None]:
        """Return `[tokens, heads, kv_lora_rank]`, and no log-sum-exp."""
        queries = torch.cat(query, dim=-1)
        output = queries.new_zeros(*queries.shape[:2], self.kv_lora_rank)
        for rows, pages, mask in self._reader.requests(kv_cache[:, None], metadata.decode):
            keys = self._latents(pages).to(queries.dtype)
            values = keys[..., : self.kv_lora_rank]
            output[rows] = attend(
                queries[rows], keys, values, self._visible(rows, mask), self.scale
            )
        return output, None

    def _latents(self, pages: torch.Tensor) -> torch.Tensor:
        """Return the numbers that a request's rows of the cache stand for."""
        return pages

    def _visible(self, rows: slice, mask: torch.Tensor) -> torch.Tensor:
        """Return which tokens these rows of the batch attend to, of those that `mask` allows."""
        return mask


class TorchMLAImpl(LatentUpdate, TorchMLA):
    """A layer that writes its latents with altkv's kernel, and attends in torch."""


class TorchMLAMetadataBuilder(TorchMetadataBuilder):
    """Calls every request a decode, so that vLLM needs no kernel for MLA's prefill."""

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        batch = common_attn_metadata
        return SimpleNamespace(
            num_actual_tokens=batch.num_actual_tokens,
            num_decode_tokens=batch.num_actual_tokens,
            num_decodes=batch.num_reqs,
            num_prefills=0,
            decode=batch,
        )


class TorchMLABackend(KernelBlocks, AttentionBackend):
    """What `CUSTOM` names on the CPU platform for an MLA layer."""

    supported_dtypes: ClassVar[list[torch.dtype]] = TorchBackend.supported_dtypes
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto"]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[TorchMLAImpl]:
        return TorchMLAImpl

    @staticmethod
    def get_builder_cls() -> type[TorchMLAMetadataBuilder]:
        return TorchMLAMetadataBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True
