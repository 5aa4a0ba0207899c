"""What vLLM's recurrent layers keep, as the fields of a `StateSpec`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from altkv.errors import AltKVError
from altkv.transfer.engine.recurrent import ConvSections, short_conv_sections


class RecurrentKind(NamedTuple):
    """A row of `RECURRENT_LAYERS`.

    Attributes:
        conv_sections: Those of a layer, over all ranks. None if it has no conv state.
        has_ssm: Whether an SSM state follows the conv state.
        conv_order: If it does not follow `VLLM_SSM_CONV_STATE_LAYOUT`.
    """

    conv_sections: Callable[[Any], ConvSections] | None
    has_ssm: bool = True
    conv_order: str | None = None


def _mamba2_sections(layer: Any) -> ConvSections:
    """x, B and C."""
    # `layer.n_groups` counts the replicas of a single group too. The norm's size does not.
    groups = (layer.intermediate_size // layer.norm.group_size, layer.ssm_state_size)
    return (layer.num_heads, layer.head_dim), groups, groups


def _delta_net_sections(layer: Any) -> ConvSections:
    """Q, K and V."""
    keys = (layer.num_k_heads, layer.head_k_dim)
    return keys, keys, (layer.num_v_heads, layer.head_v_dim)


def _delta_attention_sections(layer: Any) -> ConvSections:
    """Q, K and V, all of one shape."""
    return ((layer.num_heads, layer.head_dim),) * 3


def _delta_product_sections(layer: Any) -> ConvSections:
    """V for each step that a token takes, K for each, and Q."""
    values = (layer.config.gdp_num_heads, layer.head_dim)
    keys = (layer.config.gdp_num_groups, layer.key_head_dim)
    steps: int = layer.num_householder
    return (values,) * steps + (keys,) * (steps + 1)


# By the name of vLLM's class. A subclass may keep something else, so it needs a row of its own.
RECURRENT_LAYERS = {
    "MambaMixer2": RecurrentKind(_mamba2_sections),
    "QwenGatedDeltaNetAttention": RecurrentKind(_delta_net_sections),
    "OlmoHybridGatedDeltaNetAttention": RecurrentKind(_delta_net_sections),
    "KimiGatedDeltaNetAttention": RecurrentKind(_delta_attention_sections),
    "KimiK3DeltaAttention": RecurrentKind(_delta_attention_sections),
    "BailingMoeV3KimiDeltaAttention": RecurrentKind(_delta_attention_sections),
    "Glm5NextLinearAttention": RecurrentKind(_delta_attention_sections),
    "NemotronShortcutGDPMixer": RecurrentKind(_delta_product_sections),
    "BailingMoELinearAttention": RecurrentKind(None),
    "ShortConv": RecurrentKind(lambda layer: short_conv_sections(layer.conv_dim), has_ssm=False),
    "Qwen4ExpPLELayer": RecurrentKind(lambda layer: ((1, layer.hc_hidden_size),), has_ssm=False),
    # Its second state is the last token's value, which takes the place of the SSM state.
    "ZayaCCA": RecurrentKind(lambda layer: ((1, layer.get_state_shape()[0][0]),), conv_order="DN"),
}


def state_fields(layer: Any, page: Any, tp: int) -> dict[str, Any]:
    """Return the fields that describe a layer's `MambaSpec`.

    Raises:
        AltKVError: The table has no row for it.
    """
    kind = RECURRENT_LAYERS.get(type(layer).__name__)
    if kind is None or len(page.shapes) != (kind.conv_sections is not None) + kind.has_ssm:
        raise AltKVError(f"altkv does not know the state of this {type(layer).__name__}")
    fields: dict[str, Any] = {}
    if kind.conv_sections:
        order = kind.conv_order or ("DN" if is_conv_state_dim_first() else "ND")
        fields |= {
            "conv_sections": kind.conv_sections(layer),
            "conv_rows": page.shapes[0][order.index("N")],
            "conv_order": order,
            "conv_dtype": page.dtypes[0],
        }
    if kind.has_ssm:
        shape = page.shapes[-1]
        fields |= {
            "ssm_heads": 1 if page.tp_replicated else shape[0] * tp,
            "ssm_width": math.prod(shape if page.tp_replicated else shape[1:]),
            "ssm_dtype": page.dtypes[-1],
        }
    return fields


def state_tensors(layer: Any, page: Any) -> tuple[torch.Tensor, ...]:
    """Return a layer's states as `StateCache.adopt` takes them."""
    *others, last = layer.kv_cache
    is_one_head = page.tp_replicated and RECURRENT_LAYERS[type(layer).__name__].has_ssm
    return (*others, last.unsqueeze(1) if is_one_head else last)
