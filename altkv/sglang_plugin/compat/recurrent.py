"""SGLang's pool of recurrent state as a `StateCache`."""

import math
from typing import Any

from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.mem_cache.memory_pool import MambaPool

from altkv.cache.state import StateCache
from altkv.core.groups import StateSpec
from altkv.errors import AltKVError
from altkv.transfer.engine.recurrent import ConvSections, short_conv_sections
from altkv.transfer.protocol.layer_names import numbered_name


def _delta_net_sections(config: Any) -> ConvSections:
    """Q, K and V."""
    keys = (config.linear_num_key_heads, config.linear_key_head_dim)
    return keys, keys, (config.linear_num_value_heads, config.linear_value_head_dim)


def _mamba2_sections(config: Any) -> ConvSections:
    """x, B and C."""
    shape = config.mamba2_cache_params.shape
    groups = (config.mamba_n_groups, shape.state_size)  # `shape` counts a group's replicas too
    return (shape.num_heads, shape.head_dim), groups, groups


def _short_conv_sections(config: Any) -> ConvSections:
    return short_conv_sections(config.hidden_size)


# By the text config's `model_type`. The pool does not say how a conv state is cut under TP.
CONV_SECTIONS = {
    "falcon_h1": _mamba2_sections,
    "granitemoehybrid": _mamba2_sections,
    "lfm2": _short_conv_sections,
    "lfm2_moe": _short_conv_sections,
    "nemotron_h": _mamba2_sections,
    "qwen3_5_moe_text": _delta_net_sections,
    "qwen3_5_text": _delta_net_sections,
    "qwen3_next": _delta_net_sections,
}


def adopt_state(pool: Any, model_config: Any, rank: int, ranks: int) -> StateCache:
    """Return a `MambaPool`'s tensors, in place. A slot of it is a block.

    Raises:
        AltKVError: If altkv does not know the model's state, or the pool keeps more beside it.
    """
    config = mambaish_config(model_config)
    if type(pool) is not MambaPool or config.model_type not in CONV_SECTIONS or pool._slot_siblings:
        raise AltKVError(
            f"altkv does not know the recurrent state of {config.model_type} in SGLang's "
            f"{type(pool).__name__}. It knows that of {', '.join(CONV_SECTIONS)}: use another "
            "transfer backend for this model"
        )
    if pool.enable_linear_replayssm:
        raise AltKVError(
            "altkv does not support SGLang's --enable-linear-replayssm: leave that out"
        )

    (conv,), ssm = pool.mamba_cache.conv, pool.mamba_cache.temporal  # [layers, slots, ...]
    states, ssm_fields = [conv], {}
    if ssm.numel():
        states.append(ssm)
        ssm_fields = {
            "ssm_heads": ssm.shape[2] * ranks,
            "ssm_width": math.prod(ssm.shape[3:]),
            "ssm_dtype": ssm.dtype,
        }
    # Each layer of Falcon-H1 has attention too, and vLLM numbers the mixers after all of that.
    first = config.num_hidden_layers if config.model_type == "falcon_h1" else 0
    spec = StateSpec(
        layers=len(conv),
        layer_names=[numbered_name(first + number) for number in pool.mamba_layer_ids],
        tp=ranks,
        conv_sections=CONV_SECTIONS[config.model_type](config),
        conv_rows=conv.shape[-1],
        conv_order="DN",
        conv_dtype=conv.dtype,
        **ssm_fields,
    )
    return StateCache.adopt(spec, list(zip(*states, strict=True)), rank=rank)
