"""`--attention-backend CUSTOM` for MLA on a GPU: altkv writes the latents, and vLLM reads them."""

from vllm.v1.attention.backends.mla import flashattn_mla, triton_mla

from altkv.vllm_plugin.attention.cache_update import LatentUpdate
from altkv.vllm_plugin.attention.options import KernelBlocks


class FlashMLAImpl(LatentUpdate, flashattn_mla.FlashAttnMLAImpl):
    """altkv's writer and FlashAttention."""


class TritonMLAImpl(LatentUpdate, triton_mla.TritonMLAImpl):
    """altkv's writer and vLLM's Triton attention."""


class FlashMLABackend(KernelBlocks, flashattn_mla.FlashAttnMLABackend):
    """vLLM's `FLASH_ATTN_MLA`, with altkv's writer."""

    @staticmethod
    def get_impl_cls() -> type[FlashMLAImpl]:
        return FlashMLAImpl


class TritonMLABackend(KernelBlocks, triton_mla.TritonMLABackend):
    """vLLM's `TRITON_MLA`, with altkv's writer."""

    @staticmethod
    def get_impl_cls() -> type[TritonMLAImpl]:
        return TritonMLAImpl
