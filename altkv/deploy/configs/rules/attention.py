"""Models that keep keys and values: for every token, in a window, or in a chunk."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from altkv.deploy.configs.keys import Config
from altkv.deploy.configs.rules.common import (
    FULL,
    SLIDING,
    Rule,
    attention_of,
    depth_of,
    listed_types,
    per_layer_flags,
    per_layer_list,
    periodic_types,
    window_of,
    without_drafts,
)
from altkv.deploy.configs.rules.latent import latent
from altkv.deploy.configs.shapes import Attention, Layer
from altkv.errors import AltKVError

PER_LAYER_KEYS = ("head_dim", "num_key_value_heads")
WINDOW_PERIOD = "sliding_window_pattern"
GEMMA_GLOBAL_HEAD_DIM = 512
UNKNOWN_WINDOWS = (
    "use_sliding_window is true, and altkv does not know which layers vLLM then gives a window in "
    "this family"
)


def full(config: Config) -> list[Attention]:
    """Full attention in every layer, in a family that has no use for a window."""
    return _windowed(config, listed_types(config, (FULL,)), None)


def uniform(config: Config) -> list[Attention]:
    """Layers that are all alike. A window in the config is every layer's."""
    types = listed_types(config, (FULL, SLIDING))
    if types and len(set(types)) > 1:
        raise AltKVError(
            "layer_types mixes windows with full attention, which altkv does not know in this "
            "family"
        )
    return _windowed(config, types, window_of(config))


def interleaved(config: Config) -> list[Attention]:
    """Windows in the layers that `layer_types` names, or without that key in all of them."""
    return _windowed(config, listed_types(config, (FULL, SLIDING)), window_of(config))


def periodic(every: int, *, key: str | None = None, place: int = -1, wider: int = 0) -> Rule:
    """Return the rule of a family whose windows alternate unless `layer_types` says otherwise.

    Args:
        every, key, place: Which layers have full attention, as in `periodic_types`.
        wider: What the model's class adds to `sliding_window`.
    """

    def rule(config: Config) -> list[Attention]:
        window = window_of(config)
        types = periodic_types(config, every, SLIDING, key=key, place=place)
        return _windowed(config, types, window and window + wider)

    return rule


def as_listed(config: Config) -> Sequence[Layer]:
    """Windows in the layers that `layer_types` names, or without that key in none of them."""
    return periodic(1)(without_drafts(config, "layer_types"))


def switched_off(rule: Rule) -> Rule:
    """Return `rule` for a family with `use_sliding_window`, which published models leave false."""

    def checked(config: Config) -> Sequence[Layer]:
        if config.flag("use_sliding_window"):
            raise AltKVError(UNKNOWN_WINDOWS)
        return rule(config.overridden({"sliding_window": None}))

    return checked


def qwen2(config: Config) -> list[Attention]:
    """With `use_sliding_window`, the layers from `max_window_layers` on have a window."""
    window = window_of(config)
    if not config.flag("use_sliding_window"):
        window = None
    first = config.count("max_window_layers")
    types = listed_types(config, (FULL, SLIDING))
    types = types or [FULL if layer < first else SLIDING for layer in range(depth_of(config))]
    return _windowed(config, types, window)


def qwen3(config: Config) -> list[Attention]:
    """As `qwen2`, for the classes in which vLLM cannot give a window to only some layers."""
    layers = qwen2(config)
    if any(layer.window for layer in layers):
        raise AltKVError(UNKNOWN_WINDOWS)
    return layers


def gpt_oss(config: Config) -> list[Attention]:
    """The even layers have a window, whatever `layer_types` says."""
    types = [FULL if layer % 2 else SLIDING for layer in range(depth_of(config))]
    if listed_types(config, (FULL, SLIDING)) not in (None, types):
        raise AltKVError("layer_types must give a window to the even layers, as vLLM does")
    return _windowed(config, types, window_of(config))


def llama4(config: Config) -> list[Attention]:
    """The layers with RoPE, which are those with a 1 in `no_rope_layers`, attend within a chunk."""
    depth = depth_of(config)
    interval = config.number("no_rope_layer_interval")
    has_rope = [bool((layer + 1) % interval) for layer in range(depth)]
    if config.get("no_rope_layers"):
        has_rope = per_layer_flags(config, "no_rope_layers", depth)
    chunk = config.count("attention_chunk_size") or None
    listed = listed_types(config, (FULL, "chunked_attention"))
    if chunk and listed and [kind != FULL for kind in listed] != has_rope:
        raise AltKVError("layer_types must agree with no_rope_layers, which is what vLLM follows")
    unbounded = attention_of(config)
    return [replace(unbounded, attention_chunk=chunk) if rope else unbounded for rope in has_rope]


def cohere2_moe(config: Config) -> Sequence[Layer]:
    """The dense layers come first, and have a period of windows of their own."""
    dense = config.count("first_k_dense_replace", depth_of(config))
    runs = {"prefix_dense_sliding_window_pattern": dense, WINDOW_PERIOD: depth_of(config) - dense}
    types = []
    for key, length in runs.items():
        types += [SLIDING if (layer + 1) % config.number(key) else FULL for layer in range(length)]
        config.get(key)  # even if no layer follows it
    listed = config.get("layer_types") or types
    return periodic(1, wider=1)(config.overridden({"layer_types": listed}))


def exaone_moe(config: Config) -> list[Attention]:
    """Each layer's window may have its own size, in `sliding_windows`."""
    types = periodic_types(config, 4, SLIDING, key=WINDOW_PERIOD)
    layers = _windowed(config, types, window_of(config))
    if not config.get("sliding_windows"):
        return layers
    sizes = [
        Config("a layer", {"sliding_window": n}) for n in per_layer_list(config, "sliding_windows")
    ]
    return [
        replace(layer, window=window_of(size) if kind == SLIDING else None)
        for layer, kind, size in zip(layers, types, sizes, strict=True)
    ]


def muse_glimmer(config: Config) -> Sequence[Layer]:
    """Every fourth layer has full attention, counting back from the last."""
    return periodic(4, place=depth_of(config) - 1)(config)


def gemma3n(config: Config) -> list[Layer]:
    """Four windows to each full layer, and the last layers share earlier ones' caches."""
    return _sharing(config, periodic(5)(config))


def gemma4(config: Config) -> list[Layer]:
    """The full layers, of which the last is always one, have heads of their own shape."""
    types = periodic_types(config, 6, SLIDING)
    types[-1] = FULL
    global_keys = {"head_dim": config.optional("global_head_dim") or GEMMA_GLOBAL_HEAD_DIM}
    global_heads = config.optional("num_global_key_value_heads")
    if config.flag("attention_k_eq_v") and global_heads:
        global_keys["num_key_value_heads"] = global_heads
    if "per_layer_config" in config.values:
        overrides = _per_layer(config)
    else:
        overrides = {layer: global_keys for layer, kind in enumerate(types) if kind == FULL}
    if config.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise AltKVError("use_bidirectional_attention makes it an encoder, which keeps no cache")
    return _sharing(config, _windowed(config, types, window_of(config), overrides))


def mimo_v2(config: Config) -> list[Attention]:
    """V is narrower than K, and the layers with a window have their own keys, named `swa_...`."""
    windows = per_layer_list(config, "hybrid_layer_pattern")
    unbounded = replace(attention_of(config), v_head_dim=config.optional("v_head_dim"))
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
        return rule(_with_kv_heads(config, kv_heads))

    return checked


def chatglm(config: Config) -> list[Attention]:
    """Its KV heads are `multi_query_group_num`, if `multi_query_attention` is true."""
    groups, heads = config.number("multi_query_group_num"), config.number("num_attention_heads")
    kv_heads = groups if config.flag("multi_query_attention") else heads
    depth = config.optional("num_hidden_layers") or config.number("num_layers")
    config.expect("num_layers", depth)
    return full(_with_kv_heads(config, kv_heads, num_hidden_layers=depth))


def step3(config: Config) -> list[Attention]:
    """All the query heads share one KV head."""
    return full(_with_kv_heads(config, config.expect("num_attention_groups", 1)))


def step3p5(config: Config) -> Sequence[Layer]:
    """Layers with a window may have more query heads, and have the same KV heads."""
    if groups := config.optional("num_attention_groups"):
        config = _with_kv_heads(config, groups)
    if config.get("att_impl_type") not in (None, "GQA"):
        raise AltKVError("att_impl_type must be GQA, which is all that vLLM has")
    layer = attention_of(config)
    sliding = config.part("attention_other_setting")
    sliding.expect("num_attention_groups", layer.kv_heads)
    sliding.expect("head_dim", layer.head_dim)
    for given in config.part("per_layer_config").values.values():
        keys = Config("each of per_layer_config", given)
        keys.refuse_unread(("num_attention_heads",), known_family=False)
    return as_listed(config)


def minicpm3(config: Config) -> list[Attention]:
    """MLA that vLLM expands to keys and values, with the values padded to the keys' width."""
    width = config.number("qk_nope_head_dim") + config.number("qk_rope_head_dim")
    heads = config.number("num_attention_heads")
    return full(config.overridden({"num_key_value_heads": heads, "head_dim": width}))


def nemotron_nas(config: Config) -> list[Layer]:
    """Each of `block_configs` gives a layer's KV heads, or leaves its attention out."""
    heads = config.number("num_attention_heads")
    window = window_of(config)
    layers: list[Layer] = []
    for block in per_layer_list(config, "block_configs"):
        attention = Config(
            "a block's attention", Config("each of block_configs", block).get("attention")
        )
        if attention.flag("no_op"):
            layers.append(None)
            continue
        kv_heads = heads // attention.number("n_heads_in_group")
        attention.refuse_unread((), known_family=True)
        layers.append(attention_of(config.overridden({"num_key_value_heads": kv_heads}), window))
    return layers


def deepseek(config: Config) -> Sequence[Layer]:
    """MLA, but plain attention in a config whose heads have none of MLA's channels."""
    if config.count("qk_nope_head_dim") or config.count("qk_rope_head_dim"):
        return latent(config)
    config.get("kv_lora_rank")
    return full(config.overridden({"head_dim": None}))


def as_described(config: Config) -> Sequence[Layer]:
    """A config that names no family, in which each key means what it usually does."""
    if config.get("kv_lora_rank"):
        return latent(config)
    if config.get("multi_query") or config.get("num_kv_heads"):
        return multi_query(uniform)(config)
    window = window_of(config)
    if config.get("use_sliding_window") is False:
        window = None
    depth = depth_of(config)
    first = config.count("max_window_layers")
    types = listed_types(config, (FULL, SLIDING))
    if period := config.optional(WINDOW_PERIOD):
        types = periodic_types(config, period, SLIDING)
    if config.get("hybrid_layer_pattern") and not types:
        types = [SLIDING if on else FULL for on in per_layer_list(config, "hybrid_layer_pattern")]
    types = types or [FULL if layer < first else SLIDING for layer in range(depth)]

    sliding = {key: config.get(f"swa_{key}") for key in PER_LAYER_KEYS if config.get(f"swa_{key}")}
    overrides = {layer: sliding for layer, kind in enumerate(types) if kind == SLIDING}
    for layer, values in _per_layer(config).items():
        overrides[layer] = overrides.get(layer, {}) | values
    v_head_dim = config.optional("v_head_dim")
    layers = _windowed(config, types, window, overrides)
    return _sharing(config, [replace(layer, v_head_dim=v_head_dim) for layer in layers])


def _with_kv_heads(config: Config, kv_heads: int, **others: int) -> Config:
    """A view with the KV heads that a family's own keys give."""
    config.expect("num_key_value_heads", kv_heads)
    return config.overridden({"num_key_value_heads": kv_heads, **others})


def _windowed(
    config: Config,
    types: Sequence[str] | None,
    window: int | None,
    overrides: dict[int, dict[str, Any]] | None = None,
) -> list[Attention]:
    """An `Attention` for each layer, with `window` unless its type is full attention."""
    layers = []
    for number, kind in enumerate(types or [SLIDING] * depth_of(config)):
        values = (overrides or {}).get(number)
        layer_config = config.overridden(values) if values else config
        layers.append(attention_of(layer_config, window if kind == SLIDING else None))
    return layers


def _sharing(config: Config, layers: Sequence[Layer]) -> list[Layer]:
    """The last `num_kv_shared_layers` layers attend to earlier layers' caches."""
    shared = config.count("num_kv_shared_layers", len(layers))
    return [*layers[: len(layers) - shared], *[None] * shared]


def _per_layer(config: Config) -> dict[int, dict[str, Any]]:
    """The keys that `per_layer_config` overrides, by the layer's number."""
    overrides = {}
    by_layer = config.part("per_layer_config")
    for name, given in by_layer.values.items():
        if not (name.isascii() and name.isdigit() and int(name[:18]) < depth_of(config)):
            raise AltKVError(
                f"per_layer_config has the key {name!r:.80}, which is no layer's number"
            )
        layer = Config("each of per_layer_config", given)
        layer.refuse_unread(PER_LAYER_KEYS, known_family=False)
        overrides[int(name[:18])] = layer.values
    return overrides
