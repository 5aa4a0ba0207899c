"""`--attention-backend CUSTOM` for MLA on a GPU: altkv writes the latents, and vLLM reads them."""

from vllm.v1.attention.backends.mla import flashattn_mla, triton_mla

from altkv.vllm_plugin.attention.cache_update import LatentUpdate
from altkv.vllm_plugin.attention.kernel_blocks import KernelBlocks


class FlashMLAImpl(LatentUpdate, flashattn_mla.FlashAttnMLAImpl):
    pass


class TritonMLAImpl(LatentUpdate, triton_mla.TritonMLAImpl):
    pass


class FlashMLABackend(KernelBlocks, flashattn_mla.FlashAttnMLABackend):
    @staticmethod
    def get_impl_cls() -> type[FlashMLAImpl]:
        return FlashMLAImpl


class TritonMLABackend(KernelBlocks, triton_mla.TritonMLABackend):
    @staticmethod
    def get_impl_cls() -> type[TritonMLAImpl]:
        return TritonMLAImpl
