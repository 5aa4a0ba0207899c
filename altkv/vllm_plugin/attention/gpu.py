"""`--attention-backend CUSTOM` on a GPU: altkv writes the cache, and vLLM's kernels read it."""

import os
from typing import Any, ClassVar

from altkv.core import validate as spelling
from altkv.vllm_plugin.compat.version import check_version

check_version()

from vllm.logger import init_logger
from vllm.v1.attention.backends.fa_utils import get_flash_attn_version
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend, FlashAttentionImpl
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionImpl

from altkv.vllm_plugin.attention.cache_update import CacheUpdate
from altkv.vllm_plugin.attention.kernel_blocks import KernelBlocks

logger = init_logger(f"vllm.{__name__}")

# Not fp8_e5m2: FlashAttention refuses it, and vLLM's Triton kernel reads its bytes as e4m3.
CACHE_DTYPES = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]


class FlashImpl(CacheUpdate, FlashAttentionImpl):
    pass


class TritonImpl(CacheUpdate, TritonAttentionImpl):
    def fused_rope_kvcache_supported(self) -> bool:
        return False  # the fused kernel would write the cache itself


# Both keep vLLM's name for the attention kernel, which is how vLLM looks up what that can do.
class FlashBackend(KernelBlocks, FlashAttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = CACHE_DTYPES
    supports_kv_cache_update_bypass = False

    @staticmethod
    def get_impl_cls() -> type[FlashImpl]:
        return FlashImpl


class TritonBackend(KernelBlocks, TritonAttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = CACHE_DTYPES

    @staticmethod
    def get_impl_cls() -> type[TritonImpl]:
        return TritonImpl


def choose(config: dict[str, Any]) -> Any:
    """What `ALTKV_ATTENTION` names; else FlashAttention 3 or later if it can run; else Triton."""
    named: dict[str, Any] = {"flash": FlashBackend, "triton": TritonBackend}
    if config["use_mla"]:
        from altkv.vllm_plugin.attention.mla import FlashMLABackend, TritonMLABackend

        named = {"flash": FlashMLABackend, "triton": TritonMLABackend}
    if choice := os.environ.get("ALTKV_ATTENTION"):
        return named[spelling.choose("ALTKV_ATTENTION", choice, named)]
    recent = (get_flash_attn_version() or 0) >= 3
    if recent and not named["flash"].validate_configuration(**config):
        return named["flash"]
    return named["triton"]


class Backend(TritonBackend):
    """What `CUSTOM` names. vLLM validates it for a layer and then asks which class to load."""

    _chosen: Any = TritonBackend

    @classmethod
    def validate_configuration(cls, **config: Any) -> Any:
        cls._chosen = choose(config)
        logger.info_once("altkv writes the KV cache, and %s attends to it", cls._chosen.get_name())
        return cls._chosen.validate_configuration(**config)

    @classmethod
    def full_cls_name(cls) -> Any:
        return cls._chosen.full_cls_name()
