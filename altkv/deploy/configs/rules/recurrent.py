"""Models with layers that keep a state of a fixed size, in the place of a cache that grows."""

import math
from dataclasses import replace

from altkv.deploy.configs.keys import Config
from altkv.deploy.configs.rules.common import (
    FULL,
    RECURRENT,
    SLIDING,
    attention_of,
    check_depth,
    checked_types,
    depth_of,
    hidden_per_head,
    layer_numbers,
    listed_types,
    per_layer_list,
    periodic_types,
    unquantised_dtype,
    window_of,
)
from altkv.deploy.configs.rules.latent import latent_of
from altkv.deploy.configs.shapes import Attention, Layer, Recurrent
from altkv.errors import AltKVError

CONV = "conv"
PATTERN_LETTERS = {"M": RECURRENT, "*": FULL, "-": "mlp", "E": "moe"}
# transformers repeats Kimi's `linear_attn_config` under these keys, which vLLM does not read.
KIMI_FLAT_KEYS = {
    "linear_num_heads": "num_heads",
    "linear_head_dim": "head_dim",
    "linear_conv_kernel_dim": "short_conv_kernel_size",
}
CONV_HEAD = 16  # a short convolution has no heads, so this many channels are its finest cut


# Delta nets and linear attention


def gated_delta(config: Config) -> list[Layer]:
    """Qwen's gated delta nets between attention layers."""
    types = periodic_types(config, 4, RECURRENT, key="full_attention_interval")
    return _hybrid(types, attention_of(config), _delta_net(config))


def qwen3_5(config: Config) -> list[Layer]:
    """Gated delta nets whose SSM state has the dtype that the config names."""
    dtype = _state_dtype(config, "mamba_ssm_dtype")
    return [
        replace(layer, ssm_dtype=dtype) if isinstance(layer, Recurrent) else layer
        for layer in gated_delta(config)
    ]


def olmo_hybrid(config: Config) -> list[Layer]:
    """Gated delta nets in three layers of four, but never in all."""
    types = periodic_types(config, 4, RECURRENT)
    if FULL not in types:
        raise AltKVError("none of its layers has attention: give layer_types")
    return _hybrid(types, attention_of(config), _delta_net(config))


def _delta_net(config: Config) -> Recurrent:
    """The conv state holds Q, K and V."""
    keys = config.number("linear_num_key_heads"), config.number("linear_key_head_dim")
    heads, width = config.number("linear_num_value_heads"), config.number("linear_value_head_dim")
    rows = config.number("linear_conv_kernel_dim") - 1
    return Recurrent((keys, keys, (heads, width)), rows, heads, width * keys[1])


def kimi_linear(config: Config) -> list[Layer]:
    """Kimi's delta attention in the layers that `linear_attn_config` lists, and MLA in the rest."""
    linear = config.part("linear_attn_config")
    if linear.get("kda_layers") is None:
        raise AltKVError(
            "it has no linear_attn_config with kda_layers: give the model's whole config"
        )
    depth = depth_of(config)
    delta_layers = layer_numbers(linear, "kda_layers", depth, first=1)
    types = [RECURRENT if layer in delta_layers else FULL for layer in range(depth)]
    if listed_types(config, (FULL, RECURRENT)) not in (None, types):
        raise AltKVError("layer_types must agree with kda_layers, which is what vLLM follows")
    state = _kimi_delta(linear, "num_heads")
    for key, inner_key in KIMI_FLAT_KEYS.items():
        config.expect(key, linear.number(inner_key))
    linear.refuse_unread(("full_attn_layers",), known_family=True)
    return _hybrid(types, latent_of(config), state)


def bailing_hybrid(config: Config) -> list[Layer]:
    """Two generations share this `model_type`, and only `architectures` tells them apart."""
    architectures = config.items("architectures")
    if not architectures:
        raise AltKVError("it has no architectures, which decides what its recurrent layers keep")
    newer = architectures[0] == "BailingMoeV3ForCausalLM"
    return _bailing_delta(config) if newer else _bailing_linear(config)


def _bailing_linear(config: Config) -> list[Layer]:
    """Each group of layers ends with MLA, and the others have plain linear attention."""
    width = config.optional("head_dim") or hidden_per_head(config)
    state = Recurrent(ssm_heads=config.number("num_attention_heads"), ssm_width=width * width)
    return _hybrid(_bailing_types(config, whole_groups=False), latent_of(config), state)


def _bailing_delta(config: Config) -> list[Layer]:
    """Likewise with Kimi's delta attention. Layers after the last whole group have MLA."""
    state = _kimi_delta(config, "num_attention_heads")
    return _hybrid(_bailing_types(config, whole_groups=True), latent_of(config), state)


def _bailing_types(config: Config, *, whole_groups: bool) -> list[str]:
    depth, group = depth_of(config), config.number("layer_group_size")
    grouped = depth // group * group if whole_groups else depth
    types = [RECURRENT if (n + 1) % group and n < grouped else FULL for n in range(depth)]
    if listed_types(config, (FULL, RECURRENT)) not in (None, types):
        raise AltKVError("layer_types must agree with layer_group_size, which is what vLLM follows")
    return types


def _kimi_delta(config: Config, heads_key: str) -> Recurrent:
    heads, width = config.number(heads_key), config.number("head_dim")
    rows = config.number("short_conv_kernel_size") - 1
    return Recurrent(((heads, width),) * 3, rows, heads, width * width, "float32")


# Short convolutions


def lfm2(config: Config) -> list[Layer]:
    """Each layer has attention, or a short convolution that keeps only its last inputs."""
    depth = depth_of(config)
    attending = layer_numbers(config, "full_attn_idxs", depth)
    types = listed_types(config, (FULL, CONV))
    if not types and not attending:
        raise AltKVError("it has no layer_types or full_attn_idxs: give the model's whole config")
    types = types or [FULL if layer in attending else CONV for layer in range(depth)]
    return _hybrid(types, attention_of(config), _short_conv(config))


def lfm3(config: Config) -> list[Layer]:
    """Likewise, and some of the attention has a window."""
    caches: dict[str, Layer] = {
        FULL: attention_of(config),
        SLIDING: attention_of(config, window_of(config)),
        CONV: _short_conv(config),
    }
    return [caches[kind] for kind in _required_types(config, [*caches])]


def _short_conv(config: Config) -> Recurrent:
    channels = config.expect("conv_dim", config.number("hidden_size"))
    head = math.gcd(channels, CONV_HEAD)
    return Recurrent(((channels // head, head),), config.number("conv_l_cache") - 1)


def zaya(config: Config) -> list[Layer]:
    """Beside its attention, each layer keeps its last queries and keys, and half of a value."""
    unbounded = attention_of(config)
    channels = (config.number("num_attention_heads") + unbounded.kv_heads) * unbounded.head_dim
    rows = config.number("cca_time0") + config.number("cca_time1") - 2
    state = Recurrent(((1, channels),), rows, 1, unbounded.kv_heads * unbounded.head_dim // 2)
    caches = {"hybrid": unbounded, "hybrid_sliding": attention_of(config, window_of(config))}
    types = listed_types(config, [*caches]) or ["hybrid"] * depth_of(config)
    return [(caches[kind], state) for kind in types]


# Mamba 2


def mamba2(config: Config) -> list[Layer]:
    """Mamba 2 in every layer."""
    heads, head_dim = config.number("num_heads"), config.number("head_dim")
    expanded = config.number("expand") * config.number("hidden_size")
    if heads * head_dim != (config.optional("intermediate_size") or expanded):
        raise AltKVError("num_heads times head_dim must be expand times hidden_size")
    state = _mamba2(
        heads=heads,
        head_dim=head_dim,
        groups=config.number("n_groups"),
        state_size=config.number("state_size"),
        kernel=config.number("conv_kernel"),
    )
    listed_types(config, (RECURRENT,))
    return [state] * depth_of(config)


def nemotron_h(config: Config) -> list[Layer]:
    """Each layer is Mamba 2, attention or a feed-forward network."""
    letters = str(config.get("hybrid_override_pattern") or "")
    known = tuple(PATTERN_LETTERS.values())
    types = config.items("layers_block_type") or [PATTERN_LETTERS.get(one, one) for one in letters]
    if not types:
        raise AltKVError("it has no hybrid_override_pattern or layers_block_type: give one")
    key = "layers_block_type" if config.get("layers_block_type") else "hybrid_override_pattern"
    types = checked_types(key, types, known)
    check_depth(key, types, config.optional("num_hidden_layers") or len(types))

    attention = attention_of(config, window_of(config))
    config.expect("attention_head_dim", attention.head_dim)
    state = _mamba2(
        heads=config.number("mamba_num_heads"),
        head_dim=config.number("mamba_head_dim"),
        groups=config.expect("mamba_n_groups", config.number("n_groups")),
        state_size=config.number("ssm_state_size"),
        kernel=config.expect("mamba_d_conv", config.number("conv_kernel")),
    )
    state = replace(state, ssm_dtype=_state_dtype(config, "mamba_ssm_cache_dtype"))
    caches: dict[str, Layer] = {FULL: attention, RECURRENT: state}
    return [caches.get(kind) for kind in types]


def granite_hybrid(config: Config) -> list[Layer]:
    """Each layer is Mamba 2 or attention."""
    types = _required_types(config, [FULL, RECURRENT])
    return _hybrid(types, attention_of(config), _bamba_state(config))


def falcon_h1(config: Config) -> list[Layer]:
    """Every layer has both attention and Mamba 2."""
    state = _bamba_state(config, config.optional("mamba_d_ssm"))
    return [(attention_of(config), state)] * depth_of(config)


def zamba2(config: Config) -> list[Layer]:
    """Mamba 2 in every layer. Some also attend, over both the hidden state and the embedding."""
    listed = per_layer_list(config, "layers_block_type")
    types = checked_types("layers_block_type", listed, ("hybrid", RECURRENT))
    heads = config.expect("num_key_value_heads", config.number("num_attention_heads"))
    attention = Attention(
        heads, config.expect("attention_head_dim", 2 * config.number("hidden_size") // heads)
    )
    usual_keys = {
        "mamba_n_heads": config.number("n_mamba_heads"),
        "mamba_n_groups": config.number("mamba_ngroups"),
        "mamba_d_head": config.get("mamba_headdim"),
    }
    state = _bamba_state(config.overridden(usual_keys))
    return [state if kind == RECURRENT else (attention, state) for kind in types]


def _bamba_state(config: Config, channels: int | None = None) -> Recurrent:
    """Mamba 2 under the keys that begin with `mamba_`."""
    expanded = config.number("mamba_expand") * config.number("hidden_size")
    channels = channels or expanded
    heads = config.number("mamba_n_heads")
    if channels % heads:
        raise AltKVError(f"mamba_n_heads={heads} must divide the layer's {channels} channels")
    if config.get("mamba_d_head") != "auto":
        config.expect("mamba_d_head", channels // heads)
    return _mamba2(
        heads=heads,
        head_dim=channels // heads,
        groups=config.number("mamba_n_groups"),
        state_size=config.number("mamba_d_state"),
        kernel=config.number("mamba_d_conv"),
    )


def _mamba2(*, heads: int, head_dim: int, groups: int, state_size: int, kernel: int) -> Recurrent:
    """The conv state holds x, B and C."""
    sections = (heads, head_dim), (groups, state_size), (groups, state_size)
    return Recurrent(sections, kernel - 1, heads, head_dim * state_size)


def _required_types(config: Config, known: list[str]) -> list[str]:
    types = listed_types(config, known)
    if not types:
        raise AltKVError("it has no layer_types: give the model's whole config")
    return types


def _hybrid(types: list[str], attention: Attention, state: Recurrent) -> list[Layer]:
    return [attention if kind == FULL else state for kind in types]


def _state_dtype(config: Config, key: str) -> str | None:
    named = config.get(key)
    return None if named in (None, "auto") else unquantised_dtype(key, named)
