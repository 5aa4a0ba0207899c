"""A mixture of experts in torch, an expert at a time, for the CPU platform. It is not quantised."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, silu
from vllm.model_executor.layers.fused_moe.experts import cpu_moe

# gpt-oss's constants, which vLLM's kernel also has built in.
SWIGLU_ALPHA = 1.702
SWIGLU_LIMIT = 7.0


def install() -> None:
    """Put these functions in the place of vLLM's CPU kernels, in this process."""
    cpu_moe.cpu_prepack_moe_weight = lambda weight, instruction_set: weight
    cpu_moe.cpu_fused_moe = _run_experts


def _in_halves(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def activation(both: Tensor) -> Tensor:
        gate, up = both.chunk(2, dim=-1)
        return function(gate) * up

    return activation


def _interleaved_swiglu(both: Tensor) -> Tensor:
    gate = both[..., ::2].clamp(max=SWIGLU_LIMIT)
    up = both[..., 1::2].clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
    return gate * (SWIGLU_ALPHA * gate).sigmoid() * (up + 1)


# All that vLLM lets its CPU kernel be asked for. Each takes the gate and up projections together.
ACTIVATIONS = {
    "silu": _in_halves(silu),
    "gelu": _in_halves(gelu),
    "gelu_tanh": _in_halves(lambda gate: gelu(gate, approximate="tanh")),
    "swigluoai": _interleaved_swiglu,
}


def _run_experts(
    output: Tensor,  # [tokens, hidden], like `inputs`
    inputs: Tensor,
    gate_up: Tensor,  # [experts, 2 * intermediate, hidden]
    down: Tensor,  # [experts, hidden, intermediate]
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    weights: Tensor,  # [tokens, experts per token], like `chosen`
    chosen: Tensor,
    activation: str,
    instruction_set: str,
    already_weighted: bool,
) -> None:
    """Fill `output` with the weighted sum of each token's experts."""
    total = torch.zeros_like(inputs, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        tokens, places = (chosen == expert).nonzero(as_tuple=True)
        biases = [None if bias is None else bias[expert] for bias in (gate_up_bias, down_bias)]
        hidden = ACTIVATIONS[activation](linear(inputs[tokens], gate_up[expert], biases[0]))
        result = linear(hidden, down[expert], biases[1]).float()
        total[tokens] += result if already_weighted else result * weights[tokens, places, None]
    output.copy_(total)
