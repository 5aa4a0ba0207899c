"""Kimi Linear on the CPU platform: its delta attention, and its own MLA layer's cache update."""

from typing import Any

from torch import Tensor
from torch.nn.functional import softplus
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.models.kimi_k3.nvidia.mla import MultiHeadLatentAttention

from altkv.errors import AltKVError
from altkv.vllm_cpu.recurrent import run_delta_rule


def install() -> None:
    """Put these functions in the place of vLLM's GPU kernels, in this process."""
    KimiGatedDeltaNetAttention._forward = _delta_attention
    # It leaves no state from the middle of a step, so the scheduler must end a step at each block.
    KimiGatedDeltaNetAttention.get_cache_checkpoint_alignment = lambda layer: None
    MultiHeadLatentAttention._decode_concat_cache = _write_latents


def _delta_attention(
    layer: Any, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor
) -> None:
    """A gated delta net whose every K channel has its own decay. `g1` gives that decay's step."""
    batch = (get_forward_context().attn_metadata or {}).get(layer.prefix)
    if batch is None:  # a profiling run
        core_attn_out.zero_()
        return
    if layer.gate_lower_bound is not None:
        raise AltKVError("this model needs a GPU: ALTKV_CPU=1 has no gate_lower_bound")
    step = softplus(g1[0].float() + layer.dt_bias.view(g1.shape[2:]))
    decay = (-layer.A_log.exp()[:, None] * step).exp()
    run_delta_rule(layer, batch, mixed_qkv, decay, beta[0].float().sigmoid(), core_attn_out[0])
    core_attn_out.copy_(layer.o_norm(core_attn_out, g2))


def _write_latents(
    layer: Any,
    query: Tensor,
    query_tail: Tensor,
    compressed: Tensor,
    tail: Tensor,
    positions: None,  # like `rotations`: Kimi Linear has no rotary embedding
    rotations: None,
    slot_mapping: Tensor,
) -> tuple[Tensor, Tensor]:
    """Write the new tokens, and return their queries as `TorchMLA` takes them."""
    layer.impl.do_kv_cache_update(
        compressed, tail, layer.kv_cache, slot_mapping, layer.kv_cache_dtype, layer._k_scale
    )
    return query, query_tail
