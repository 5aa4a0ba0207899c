"""Mamba 2 and gated delta nets in torch, a token at a time, for the CPU platform.

They stand in for kernels that the CUDA wheel lacks, and keep state as vLLM's GPU kernels do.
The letters are the papers': `x` is the input, `dt` the step, `a` the rate of decay, `b` and `c` the
projections into and out of the state, and `d` the skip connection.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, silu, softplus
from vllm import _cpu_ops
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops import ssd_combined
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d, gdn_attention
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name
from vllm.v1.worker import mamba_utils

from altkv.errors import AltKVError


def install() -> None:
    """Put these functions in the place of vLLM's CPU kernels, in this process."""
    causal_conv1d.causal_conv1d_update_cpu_vec = _conv_update
    ssd_combined._mamba_chunk_scan_combined_fwd = _mamba_scan
    _cpu_ops.selective_state_update_cpu = _mamba_update
    gdn_attention.cpu_gdn_attention_core = _delta_net
    vars(_cpu_ops).pop("causal_conv1d_weight_pack", None)  # vLLM packs the weights if it finds this
    # Each step has a copy of each state cut into this many programs. Interpreted, they take turns.
    mamba_utils._TEMPORAL_TILES = 1


def _conv_update(
    x: Tensor,  # [requests, channels]
    state: Tensor,  # [blocks, channels, rows]
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    blocks: Tensor,
    *padding: Any,
) -> Tensor:
    """Shift one token into each request's conv state, and return the convolution's output."""
    # With no speculation, the state has one row fewer than the kernel has taps.
    _refuse_speculation(state.shape[-1] >= weight.shape[-1])
    blocks = blocks.flatten().long()
    rows = torch.cat([state[blocks], x[..., None].to(state.dtype)], dim=-1)
    state[blocks] = rows[..., 1:]
    output = (rows.float() * weight).sum(-1) + (0 if bias is None else bias)
    return (silu(output) if activation else output).to(x.dtype)


def _mamba_step(
    state: Tensor,  # [heads, head_dim, state size], in float32, updated in place
    x: Tensor,
    dt: Tensor,  # one for each head, like `a` and `d`
    a: Tensor,
    b: Tensor,  # [groups, state size], like `c`
    c: Tensor,
    d: Tensor,
) -> Tensor:
    """Take one token into the state, and return its `[heads, head_dim]` output."""
    heads_per_group = len(state) // len(b)
    b = b.repeat_interleave(heads_per_group, 0)[:, None]
    c = c.repeat_interleave(heads_per_group, 0)[:, None]
    state.mul_((dt * a).exp()[:, None, None])
    state.add_((dt[:, None] * x)[..., None] * b)
    return (state * c).sum(-1) + d[:, None] * x


def _mamba_scan(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, size: int, out: Tensor, **named: Any
) -> Tensor:
    """Fill `out` for a batch of prefills.

    Returns:
        The state after each request, or after each chunk when vLLM wants those for its cache.
    """
    dt = softplus(dt.float() + named["dt_bias"])
    initial_states = named["initial_states"]
    request_at = {start: request for request, start in enumerate(named["cu_seqlens"].tolist())}
    state = torch.zeros(*x.shape[1:], b.shape[-1])
    after_chunks = []
    for start, stop in pairwise(named["cu_chunk_seqlens"].tolist()):
        if start in request_at:
            if initial_states is None:
                state.zero_()
            else:
                state.copy_(initial_states[request_at[start]])
        for token in range(start, stop):
            out[token] = _mamba_step(state, x[token], dt[token], a, b[token], c[token], named["D"])
        after_chunks.append(state.to(named["state_dtype"], copy=True))
    states = torch.stack(after_chunks)
    return states if named["return_intermediate_states"] else states[named["last_chunk_indices"]]


def _mamba_update(states: Tensor, *inputs: Any) -> None:
    """Take one token of each request from its source block's state to its target block's."""
    x, dt, a, b, c, d, _, dt_bias, _, sources, targets, _, out, *_ = inputs
    targets = sources if targets is None else targets
    # vLLM has broadcast each head's `dt`, `a` and `d` over its channels.
    dt = softplus(dt.float() + dt_bias)[..., 0]
    a = a[:, 0, 0]
    d = d[:, 0]
    for t, (source, target) in enumerate(zip(sources.flatten(), targets.flatten(), strict=True)):
        state = states[source].to(torch.float32, copy=True)
        out[t] = _mamba_step(state, x[t], dt[t], a, b[t], c[t], d)
        states[target] = state


def _delta_net(
    mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType
) -> None:
    """Fill `core_attn_out` for a batch, and update the layer's conv and SSM states.

    Here `b` gives the strength of each update, and `a` the step of the decay.
    """
    context = get_forward_context()
    if context.attn_metadata is None:  # a profiling run
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    decay = (-layer.A_log.float().exp() * softplus(a.float() + layer.dt_bias)).exp()
    batch = context.attn_metadata[layer.prefix]
    run_delta_rule(layer, batch, mixed_qkv, decay[..., None], b.float().sigmoid(), core_attn_out)


def run_delta_rule(
    layer: Any, batch: Any, mixed_qkv: Tensor, decay: Tensor, strength: Tensor, output: Tensor
) -> None:
    """Fill `output` for a batch, and update the layer's conv and SSM states.

    Args:
        layer: vLLM's gated delta net.
        batch: Its `GDNAttentionMetadata`.
        mixed_qkv: `[tokens, channels of Q, K and V]`, before the convolution.
        decay: `[tokens, heads, K channels or 1]`, the share of the state that each token keeps.
        strength: `[tokens, heads]`, the size of each token's update.
        output: `[tokens, heads, V channels]`.

    Raises:
        AltKVError: If the engine speculates.
    """
    _refuse_speculation(layer.num_spec > 0)
    starts = batch.non_spec_query_start_loc
    blocks = batch.non_spec_state_indices_tensor
    resumed = batch.has_initial_state
    if resumed is None:
        resumed = torch.ones(len(blocks), dtype=torch.bool)

    conv, states = layer.kv_cache
    mixed = causal_conv1d.causal_conv1d_fn_cpu(
        mixed_qkv.T,
        layer.conv1d.weight[:, 0],
        layer.conv1d.bias,
        conv if is_conv_state_dim_first() else conv.mT,
        starts,
        blocks,
        resumed,
        getattr(layer, "activation", "silu"),  # Kimi's layer has no choice
    )
    q, k, v = (part[0].float() for part in layer.rearrange_mixed_qkv(mixed.T))
    value_heads_per_key_head = v.shape[1] // k.shape[1]
    q = normalize(q, dim=-1).repeat_interleave(value_heads_per_key_head, 1)
    k = normalize(k, dim=-1).repeat_interleave(value_heads_per_key_head, 1)
    for block, has_state, rows in zip(blocks, resumed, pairwise(starts.tolist()), strict=False):
        # [heads, V channels, K channels]
        state = states[block].float() if has_state else torch.zeros(states.shape[1:])
        for t in range(*rows):
            state = state * decay[t, :, None]
            error = v[t] - (state * k[t, :, None]).sum(-1)
            state = state + (strength[t, :, None] * error)[..., None] * k[t, :, None]
            output[t] = (state * q[t, :, None]).sum(-1) * q.shape[-1] ** -0.5
        states[block] = state


def _refuse_speculation(speculating: bool) -> None:
    if speculating:
        raise AltKVError("ALTKV_CPU=1 cannot speculate with a recurrent model: use a GPU")
