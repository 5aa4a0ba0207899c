"""What altkv's attention backends ask of vLLM."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.v1.attention.backend import AttentionType, MultipleOf

# Layers of these types keep no cache.
CACHELESS_TYPES = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


def scale_tensors(layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a layer's scales of K and V. A weight reload may refill or replace them."""
    return layer._k_scale, layer._v_scale


def may_capture_graphs() -> bool:
    """Return whether the model that vLLM is building may run in CUDA graphs."""
    model_config = getattr(get_current_vllm_config_or_none(), "model_config", None)
    return model_config is not None and not model_config.enforce_eager


def flash_attention_version() -> int:
    """Return the version of FlashAttention that vLLM would use on this GPU, or 0."""
    from vllm.v1.attention.backends.fa_utils import get_flash_attn_version  # loads GPU code

    return get_flash_attn_version() or 0


def allows_block_size(rule: int | MultipleOf, size: int) -> bool:
    """Return whether an entry of `get_supported_kernel_block_sizes` covers `size`."""
    return size == rule if isinstance(rule, int) else bool(size % rule.base == 0)


def describe_block_size(rule: int | MultipleOf) -> str:
    """Return such an entry in words."""
    return str(rule) if isinstance(rule, int) else f"a multiple of {rule.base}"
