"""`--attention-backend CUSTOM` on a GPU: altkv writes the cache, and vLLM's kernels read it."""

import os
from typing import Any, ClassVar

from altkv.core import validate
from altkv.vllm_plugin.compat.version import check_version

check_version()

from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend, FlashAttentionImpl
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionImpl

from altkv.vllm_plugin.attention.cache_update import CacheUpdate
from altkv.vllm_plugin.attention.options import KernelBlocks
from altkv.vllm_plugin.compat.attention import flash_attention_version
from altkv.vllm_plugin.compat.log import get_logger

logger = get_logger(__name__)

# Not fp8_e5m2: FlashAttention refuses it, and vLLM's Triton kernel reads its bytes as e4m3.
CACHE_DTYPES = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]


class FlashImpl(CacheUpdate, FlashAttentionImpl):
    """altkv's writer and FlashAttention."""


class TritonImpl(CacheUpdate, TritonAttentionImpl):
    """altkv's writer and vLLM's Triton attention."""

    def fused_rope_kvcache_supported(self) -> bool:
        return False  # the fused kernel would write the cache itself


class FlashBackend(KernelBlocks, FlashAttentionBackend):
    """It keeps vLLM's name for the attention kernel, by which vLLM looks up what that can do."""

    supported_kv_cache_dtypes: ClassVar[list[str]] = CACHE_DTYPES
    supports_kv_cache_update_bypass = False

    @staticmethod
    def get_impl_cls() -> type[FlashImpl]:
        return FlashImpl


class TritonBackend(KernelBlocks, TritonAttentionBackend):
    """It keeps vLLM's name for the attention kernel, as `FlashBackend` does."""

    supported_kv_cache_dtypes: ClassVar[list[str]] = CACHE_DTYPES

    @staticmethod
    def get_impl_cls() -> type[TritonImpl]:
        return TritonImpl


def choose_backend(config: dict[str, Any]) -> Any:
    """Return the backend class for a layer, given the arguments of `validate_configuration`.

    It is what `ALTKV_ATTENTION` names; else FlashAttention 3 or later if that can run; else Triton.

    Raises:
        AltKVError: If `ALTKV_ATTENTION` is bad.
    """
    backends: dict[str, Any] = {"flash": FlashBackend, "triton": TritonBackend}
    if config["use_mla"]:
        from altkv.vllm_plugin.attention.mla import FlashMLABackend, TritonMLABackend

        backends = {"flash": FlashMLABackend, "triton": TritonMLABackend}
    name = os.environ.get("ALTKV_ATTENTION")
    if name:
        return backends[validate.choose("ALTKV_ATTENTION", name, backends)]
    if flash_attention_version() >= 3:
        objections = backends["flash"].validate_configuration(**config)
        if not objections:
            return backends["flash"]
    return backends["triton"]


class Backend(TritonBackend):
    """What `CUSTOM` names. It only points vLLM to the backend that suits each layer.

    vLLM calls `validate_configuration` with a layer's needs, and straight afterwards asks
    `full_cls_name` which class to load. The second call has no argument and there is no instance,
    so the class carries the choice from one to the other.
    """

    _chosen: Any = TritonBackend

    @classmethod
    def validate_configuration(cls, **config: Any) -> Any:
        """Choose a backend, and return its reasons for not running this layer."""
        cls._chosen = choose_backend(config)
        logger.info_once("altkv writes the KV cache, and %s attends to it", cls._chosen.get_name())
        return cls._chosen.validate_configuration(**config)

    @classmethod
    def full_cls_name(cls) -> Any:
        """Return the module and the name of the backend that was just chosen."""
        return cls._chosen.full_cls_name()
