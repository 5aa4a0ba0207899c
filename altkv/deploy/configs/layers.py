"""The rules by which transformers and vLLM's model classes turn a config into layers.

Each public function takes a `Config` and returns what every layer caches. It reads just the keys
that vLLM does, and raises `AltKVError` for a value that it cannot follow.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from altkv.core.formats import UNQUANTISED, dtype_name
from altkv.core.spec import LIMITS
from altkv.core.validate import check_int, divisors, suggest, suggest_number
from altkv.deploy.configs.keys import MISSPELT, Config
from altkv.deploy.configs.shapes import Attention, Layer, Recurrent
from altkv.errors import AltKVError

Rule: TypeAlias = Callable[[Config], Sequence[Layer]]

FULL = "full_attention"
SLIDING = "sliding_attention"
RECURRENT = "linear_attention"
OLDER_TYPES = {"attention": FULL, "mamba": RECURRENT}
PATTERN_LETTERS = {"M": RECURRENT, "*": FULL, "-": "mlp", "E": "moe"}
PER_LAYER_KEYS = ("head_dim", "num_key_value_heads")

# Attention in every layer


def full(config: Config) -> list[Layer]:
    """Full attention in every layer, in a family that has no use for a window."""
    return _windowed(config, _listed_types(config, (FULL,)), None)


def uniform(config: Config) -> list[Layer]:
    """Layers that are all alike. A window in the config is every layer's."""
    types = _listed_types(config, (FULL, SLIDING))
    if types and len(set(types)) > 1:
        raise AltKVError(
            "layer_types mixes windows with full attention, which altkv does not know in this "
            "family"
        )
    return _windowed(config, types, _window(config))


def interleaved(config: Config) -> list[Layer]:
    """Windows in the layers that `layer_types` names, or without that key in all of them."""
    return _windowed(config, _listed_types(config, (FULL, SLIDING)), _window(config))


def periodic(every: int | str, *, wider: int = 0) -> Rule:
    """Return the rule of a family whose windows alternate unless `layer_types` says otherwise.

    Args:
        every: Each layer in so many has full attention. A string is the key that gives the number.
        wider: What the model's class adds to `sliding_window`.
    """

    def rule(config: Config) -> list[Layer]:
        window = _window(config)
        types = _periodic_types(config, every, SLIDING)
        return _windowed(config, types, window and window + wider)

    return rule


def even_heads(rule: Rule, *, grouped: bool = True) -> Rule:
    """Return `rule` for a class that splits `hidden_size` among its heads, whatever `head_dim` is.

    Without `grouped`, the class also gives every query head a KV head.
    """

    def checked(config: Config) -> Sequence[Layer]:
        config.expect("head_dim", _hidden_per_head(config))
        if not grouped:
            config.expect("num_key_value_heads", config.number("num_attention_heads"))
        return rule(config)

    return checked


def switched_off(rule: Rule) -> Rule:
    """Return `rule` for a family with `use_sliding_window`, which published models leave false."""

    def checked(config: Config) -> Sequence[Layer]:
        if config.flag("use_sliding_window"):
            raise AltKVError(
                "use_sliding_window is true, and altkv does not know which layers vLLM then gives "
                "a window in this family"
            )
        return rule(config.overridden({"sliding_window": None}))

    return checked


def qwen2(config: Config) -> list[Layer]:
    """With `use_sliding_window`, the layers from `max_window_layers` on have a window."""
    window = _window(config)
    if not config.flag("use_sliding_window"):
        window = None
    first = config.count("max_window_layers")
    types = _listed_types(config, (FULL, SLIDING))
    types = types or [FULL if layer < first else SLIDING for layer in range(_depth(config))]
    return _windowed(config, types, window)


def qwen3(config: Config) -> list[Layer]:
    """As `qwen2`, for the classes in which vLLM cannot give a window to only some layers."""
    layers = qwen2(config)
    if any(isinstance(layer, Attention) and layer.window for layer in layers):
        raise AltKVError(
            "use_sliding_window is true, and altkv does not know which layers vLLM then gives "
            "a window in this family"
        )
    return layers


def gpt_oss(config: Config) -> list[Layer]:
    """The even layers have a window, whatever `layer_types` says."""
    types = [FULL if layer % 2 else SLIDING for layer in range(_depth(config))]
    if _listed_types(config, (FULL, SLIDING)) not in (None, types):
        raise AltKVError("layer_types must give a window to the even layers, as vLLM does")
    return _windowed(config, types, _window(config))


def gemma3n(config: Config) -> list[Layer]:
    """Four windows to each full layer, and the last layers share earlier ones' caches."""
    return _sharing(config, periodic(5)(config))


def gemma4(config: Config) -> list[Layer]:
    """The full layers, of which the last is always one, have heads of their own shape."""
    types = _periodic_types(config, 6, SLIDING)
    types[-1] = FULL
    global_keys = {"head_dim": config.number("global_head_dim")}
    global_heads = config.optional("num_global_key_value_heads")
    if config.flag("attention_k_eq_v") and global_heads:
        global_keys["num_key_value_heads"] = global_heads
    if "per_layer_config" in config.values:
        overrides = _per_layer(config)
    else:
        overrides = {layer: global_keys for layer, kind in enumerate(types) if kind == FULL}
    if config.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise AltKVError("use_bidirectional_attention makes it an encoder, which keeps no cache")
    return _sharing(config, _windowed(config, types, _window(config), overrides))


def mimo_v2(config: Config) -> list[Layer]:
    """V is narrower than K, and the layers with a window have their own keys, named `swa_...`."""
    windows = _per_layer_list(config, "hybrid_layer_pattern")
    unbounded = replace(_attention(config), v_head_dim=config.optional("v_head_dim"))
    sliding = Attention(
        kv_heads=config.number("swa_num_key_value_heads"),
        head_dim=config.number("swa_head_dim"),
        v_head_dim=config.optional("swa_v_head_dim"),
        window=config.number("sliding_window_size"),
    )
    return [sliding if flag == 1 else unbounded for flag in windows]


def multi_query(rule: Rule) -> Rule:
    """Return `rule` for Falcon and GPT-BigCode, whose `multi_query` means one KV head."""

    def checked(config: Config) -> Sequence[Layer]:
        kv_heads = config.optional("num_kv_heads") or config.number("num_attention_heads")
        newer = config.flag("new_decoder_architecture")
        if config.flag("multi_query") and not newer:
            kv_heads = 1
        config.expect("num_key_value_heads", kv_heads)
        return rule(config.overridden({"num_key_value_heads": kv_heads}))

    return checked


def nemotron_nas(config: Config) -> list[Layer]:
    """Each of `block_configs` gives a layer's KV heads, or leaves its attention out."""
    heads = config.number("num_attention_heads")
    window = _window(config)
    layers: list[Layer] = []
    for block in _per_layer_list(config, "block_configs"):
        attention = Config(
            "a block's attention", Config("each of block_configs", block).get("attention")
        )
        if attention.flag("no_op"):
            layers.append(None)
            continue
        kv_heads = heads // attention.number("n_heads_in_group")
        attention.refuse_unread((), known_family=True)
        layers.append(_attention(config.overridden({"num_key_value_heads": kv_heads}), window))
    return layers


def latent(config: Config) -> list[Layer]:
    """MLA: one latent a token, of the compressed keys and values and the rotary channels."""
    width = config.number("kv_lora_rank") + config.number("qk_rope_head_dim")
    return [Attention(1, width, v_head_dim=0)] * _depth(config)


def glm_latent(config: Config) -> list[Layer]:
    """MLA, in a config for which `head_dim` is another name of `qk_rope_head_dim`."""
    config.expect("head_dim", config.number("qk_rope_head_dim"))
    return latent(config)


def as_described(config: Config) -> Sequence[Layer]:
    """A config that names no family, in which each key means what it usually does."""
    if config.get("kv_lora_rank"):
        for key in ("num_key_value_heads", "head_dim", "v_head_dim", "qk_nope_head_dim"):
            config.get(key)  # they describe the heads that a latent expands to
        return latent(config)
    if config.get("multi_query") or config.get("num_kv_heads"):
        return multi_query(uniform)(config)
    window = _window(config)
    if config.get("use_sliding_window") is False:
        window = None
    depth = _depth(config)
    first = config.count("max_window_layers")
    types = _listed_types(config, (FULL, SLIDING))
    if config.optional("sliding_window_pattern"):
        types = _periodic_types(config, "sliding_window_pattern", SLIDING)
    if config.get("hybrid_layer_pattern") and not types:
        types = [SLIDING if on else FULL for on in _per_layer_list(config, "hybrid_layer_pattern")]
    types = types or [FULL if layer < first else SLIDING for layer in range(depth)]

    sliding = {key: config.get(f"swa_{key}") for key in PER_LAYER_KEYS if config.get(f"swa_{key}")}
    overrides = {layer: sliding for layer, kind in enumerate(types) if kind == SLIDING}
    for layer, values in _per_layer(config).items():
        overrides[layer] = overrides.get(layer, {}) | values
    v_head_dim = config.optional("v_head_dim")
    layers = _windowed(config, types, window, overrides)
    return _sharing(config, [replace(layer, v_head_dim=v_head_dim) for layer in layers])


# Recurrent layers


def gated_delta(config: Config) -> list[Layer]:
    """Qwen's gated delta nets between attention layers. The conv state holds Q, K and V."""
    keys = config.number("linear_num_key_heads"), config.number("linear_key_head_dim")
    heads, width = config.number("linear_num_value_heads"), config.number("linear_value_head_dim")
    state = Recurrent(
        conv_sections=(keys, keys, (heads, width)),
        conv_rows=config.number("linear_conv_kernel_dim") - 1,
        ssm_heads=heads,
        ssm_width=width * keys[1],
        ssm_dtype=None,
    )
    attention = _attention(config)
    types = _periodic_types(config, "full_attention_interval", RECURRENT)
    return [attention if kind == FULL else state for kind in types]


def qwen3_5(config: Config) -> list[Layer]:
    """Gated delta nets whose SSM state has the dtype that the config names."""
    dtype = _state_dtype(config, "mamba_ssm_dtype")
    return [
        replace(layer, ssm_dtype=dtype) if isinstance(layer, Recurrent) else layer
        for layer in gated_delta(config)
    ]


def nemotron_h(config: Config) -> list[Layer]:
    """Each layer is Mamba 2, attention or a feed-forward network."""
    letters = str(config.get("hybrid_override_pattern") or "")
    known = tuple(PATTERN_LETTERS.values())
    types = config.items("layers_block_type") or [PATTERN_LETTERS.get(one, one) for one in letters]
    if not types:
        raise AltKVError("it has no hybrid_override_pattern or layers_block_type: give one")
    key = "layers_block_type" if config.get("layers_block_type") else "hybrid_override_pattern"
    types = _checked_types(key, types, known)
    _check_depth(key, types, config.optional("num_hidden_layers") or len(types))

    attention = _attention(config, _window(config))
    config.expect("attention_head_dim", attention.head_dim)
    state = _mamba2(
        heads=config.number("mamba_num_heads"),
        head_dim=config.number("mamba_head_dim"),
        groups=config.expect("mamba_n_groups", config.number("n_groups")),
        state_size=config.number("ssm_state_size"),
        kernel=config.expect("mamba_d_conv", config.number("conv_kernel")),
        dtype=_state_dtype(config, "mamba_ssm_cache_dtype"),
    )
    caches: dict[str, Layer] = {FULL: attention, RECURRENT: state}
    return [caches.get(kind) for kind in types]


def granite_hybrid(config: Config) -> list[Layer]:
    """Each layer is Mamba 2 or attention."""
    types = _listed_types(config, (FULL, RECURRENT))
    if not types:
        raise AltKVError("it has no layer_types: give the model's whole config")
    state = _bamba_state(config, config.number("mamba_expand") * config.number("hidden_size"))
    attention = _attention(config)
    return [attention if kind == FULL else state for kind in types]


def falcon_h1(config: Config) -> list[Layer]:
    """Every layer has both attention and Mamba 2."""
    expanded = config.number("mamba_expand") * config.number("hidden_size")
    state = _bamba_state(config, config.optional("mamba_d_ssm") or expanded)
    return [(_attention(config), state)] * _depth(config)


def _bamba_state(config: Config, channels: int) -> Recurrent:
    """Mamba 2 of so many channels, under the keys that begin with `mamba_`."""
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
        dtype=None,
    )


def _mamba2(
    *, heads: int, head_dim: int, groups: int, state_size: int, kernel: int, dtype: str | None
) -> Recurrent:
    """The conv state holds x, B and C."""
    sections = (heads, head_dim), (groups, state_size), (groups, state_size)
    return Recurrent(sections, kernel - 1, heads, head_dim * state_size, dtype)


def _state_dtype(config: Config, key: str) -> str | None:
    named = config.get(key)
    if named in (None, "auto"):
        return None
    return unquantised_dtype(key, named)


def unquantised_dtype(key: str, named: object) -> str:
    """Return altkv's name for the value of `key`, which must be a dtype of 16 or 32 bits."""
    try:
        dtype = dtype_name(named)
    except AltKVError as error:
        raise error.blaming(key) from None
    if dtype not in UNQUANTISED:
        raise AltKVError(f"{key} must be one of {', '.join(UNQUANTISED)}, not {dtype}")
    return dtype


# What the rules share


def _attention(config: Config, window: int | None = None) -> Attention:
    heads = check_int(
        "num_attention_heads", config.number("num_attention_heads"), 1, LIMITS["kv_heads"]
    )
    config.get("hidden_size")  # it matters only without head_dim
    head_dim = config.optional("head_dim") or _hidden_per_head(config)
    kv_heads = config.optional("num_key_value_heads") or heads
    if heads % kv_heads:
        raise AltKVError(
            f"num_key_value_heads={kv_heads} must divide the {heads} attention heads"
            + suggest_number(kv_heads, divisors(heads))
        )
    return Attention(kv_heads, head_dim, window=window)


def _hidden_per_head(config: Config) -> int:
    heads, hidden = config.number("num_attention_heads"), config.number("hidden_size")
    if hidden % heads:
        raise AltKVError(f"{heads} heads do not divide hidden_size={hidden}: give head_dim")
    return hidden // heads


def _window(config: Config) -> int | None:
    """For vLLM, a window of 0 is none."""
    return config.count("sliding_window") or None


def _windowed(
    config: Config,
    types: Sequence[str] | None,
    window: int | None,
    overrides: dict[int, dict[str, Any]] | None = None,
) -> list[Any]:
    """An `Attention` for each layer, with `window` unless its type is full attention."""
    layers = []
    for number, kind in enumerate(types or [SLIDING] * _depth(config)):
        values = (overrides or {}).get(number)
        layer_config = config.overridden(values) if values else config
        layers.append(_attention(layer_config, window if kind == SLIDING else None))
    return layers


def _sharing(config: Config, layers: Sequence[Layer]) -> list[Layer]:
    """The last `num_kv_shared_layers` layers attend to earlier layers' caches."""
    shared = config.count("num_kv_shared_layers", len(layers))
    return [*layers[: len(layers) - shared], *[None] * shared]


def _per_layer(config: Config) -> dict[int, dict[str, Any]]:
    """The keys that `per_layer_config` overrides, by the layer's number."""
    overrides = {}
    by_layer = Config("per_layer_config", config.get("per_layer_config") or {})
    for name, given in by_layer.values.items():
        if not (name.isascii() and name.isdigit() and int(name[:18]) < _depth(config)):
            raise AltKVError(
                f"per_layer_config has the key {name!r:.80}, which is no layer's number"
            )
        layer = Config("each of per_layer_config", given)
        layer.refuse_unread(PER_LAYER_KEYS, known_family=False)
        overrides[int(name[:18])] = layer.values
    return overrides


def _depth(config: Config) -> int:
    return check_int("num_hidden_layers", config.number("num_hidden_layers"), 1, LIMITS["layers"])


def _periodic_types(config: Config, every: int | str, others: str) -> list[str]:
    """`layer_types`, or else full attention in the last of every so many layers."""
    listed = _listed_types(config, (FULL, others))
    if isinstance(every, str):
        config.get(every)  # beside layer_types it changes nothing
    if listed:
        return listed
    period = config.number(every) if isinstance(every, str) else every
    return [others if (layer + 1) % period else FULL for layer in range(_depth(config))]


def _listed_types(config: Config, known: Sequence[str]) -> list[str] | None:
    listed = config.items("layer_types")
    if listed is None:
        return None
    types = _checked_types("layer_types", listed, known)
    _check_depth("layer_types", types, _depth(config))
    return types


def _checked_types(key: str, listed: Sequence[Any], known: Sequence[str]) -> list[str]:
    types = [OLDER_TYPES.get(str(kind), str(kind)) for kind in listed]
    for kind, given in zip(types, listed, strict=True):
        if kind not in known:
            raise AltKVError(
                f"{key} has layers of type {given!r:.80}, which altkv does not know in this family"
                + suggest(kind, known, alike=MISSPELT)
            )
    return types


def _per_layer_list(config: Config, key: str) -> list[Any]:
    listed = config.items(key) or []
    _check_depth(key, listed, _depth(config))
    return listed


def _check_depth(key: str, listed: Sequence[Any], depth: int) -> None:
    check_int("the number of layers", depth, 1, LIMITS["layers"])
    if len(listed) != depth:
        raise AltKVError(
            f"num_hidden_layers is {depth}, but it lists the types of {len(listed)} layers "
            f"in {key}: make them agree"
        )
