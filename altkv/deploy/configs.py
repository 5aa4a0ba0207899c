"""What each layer of a model caches, read from its transformers config."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from altkv.core.formats import dtype_name
from altkv.core.spec import LIMITS
from altkv.core.validate import check_int, check_type, divisors, nearest, suggest, suggest_number
from altkv.errors import AltKVError


@dataclass(frozen=True)
class Attention:
    kv_heads: int
    head_dim: int
    v_head_dim: int | None = None  # 0 for an MLA latent
    window: int | None = None

    def __str__(self) -> str:
        if self.v_head_dim == 0:
            return f"a latent of {self.head_dim}"
        window = f" in a window of {self.window:,}" if self.window else ""
        return f"{self.kv_heads} KV heads of {self.head_dim}{window}"


@dataclass(frozen=True)
class Recurrent:
    conv_sections: tuple[tuple[int, int], ...]
    conv_rows: int
    ssm_heads: int
    ssm_width: int
    ssm_dtype: str | None  # None means that of the conv state

    def __str__(self) -> str:
        return f"a state of {self.ssm_heads} heads"


Layer: TypeAlias = Attention | Recurrent | None  # None caches nothing of its own


class Model(NamedTuple):
    name: str  # what vLLM would be given
    heads: int  # of queries
    dtype: str
    layers: tuple[Layer, ...]

    @property
    def groups(self) -> dict[Attention | Recurrent, list[int]]:
        """Each kind of layer, and the layers that are of it."""
        kinds = dict.fromkeys(filter(None, self.layers))
        return {k: [n for n, layer in enumerate(self.layers) if layer == k] for k in kinds}

    @property
    def recurrent(self) -> bool:
        return any(isinstance(layer, Recurrent) for layer in self.layers)


# A config with one of these has a cache that this module cannot work out.
OTHER_CACHES = (
    "block_types",
    "index_head_dim",
    "mamba_d_state",
    "state_size",
    "is_encoder_decoder",
)
# GPT-2's names.
SYNONYMS = {
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_embd": "hidden_size",
}
# Each has a default, so a misspelling of it would go unnoticed.
OPTIONAL_KEYS = ("num_key_value_heads", "head_dim", "torch_dtype", "text_config", "kv_lora_rank")
MISSPELT = 0.92  # a letter or two
KINDS = (
    "attention",
    "full_attention",
    "sliding_attention",
    "mamba",
    "linear_attention",
    "mlp",
    "moe",
)
PATTERN_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
# What published configs leave out, because it is transformers' default for the model type.
DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma2": {"sliding_window_pattern": 2},
    "gemma3_text": {
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
    },
    "nemotron_h": {"mamba_ssm_cache_dtype": "float32"},
    "qwen3_next": {"full_attention_interval": 4},
}


class _Config(dict[str, Any]):
    def number(self, *keys: str, default: int | None = None) -> int:
        """The first of `keys` that it has. With no default, it must have one."""
        for key in keys:
            if key in self:
                return check_int(key, self[key], 1, 1 << 30)
        if default is None:
            names = [*keys, *(other for other, key in SYNONYMS.items() if key in keys)]
            near = nearest(keys[0], self, alike=MISSPELT)
            raise AltKVError(
                f"it has no {' or '.join(names)}"
                + (f": is {near[0]!r:.80} misspelt?" if near else ": give a transformer's config")
            )
        return default

    def count(self, key: str, most: int) -> int:
        return check_int(key, self.get(key, 0), 0, most)

    def updated(self, name: str, values: Any) -> "_Config":
        """With the keys of the JSON object `values`, each under its usual name."""
        check_type(name, values, dict, "a JSON object")
        found: dict[str, tuple[str, Any]] = {}
        for spelling, given in values.items():
            if (value := _plain(given)) is None:
                continue
            key = spelling.strip().lower()
            first, earlier = found.setdefault(SYNONYMS.get(key, key), (spelling, value))
            if first != spelling and earlier != value:
                raise AltKVError(
                    f"{first} is {earlier!r:.80} but {spelling} is {value!r:.80}, "
                    "and they mean the same: keep one"
                )
        return _Config(self | {key: value for key, (_, value) in found.items()})

    def refuse_misspellings(self) -> None:
        for key in OPTIONAL_KEYS:
            others = [other for other in self if not other.endswith(f"_{key}")]  # as v_head_dim
            if key not in self and (near := nearest(key, others, alike=MISSPELT)):
                raise AltKVError(f"it has the unknown key {near[0]!r:.80}. Did you mean {key}?")


def _plain(value: Any) -> Any:
    """A value as transformers would have saved it: 32 for "32" or 32.0, and None for ""."""
    if isinstance(value, str):
        value = value.strip()
        if re.fullmatch(r"[0-9]{1,18}", value):
            return int(value)
        return {"": None, "null": None, "true": True, "false": False}.get(value.lower(), value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def read_config(name: str, given: Any) -> Model:
    config = _Config().updated("a model config", given)
    config = config.updated("text_config", config.get("text_config", {}))
    config.refuse_misspellings()
    config = _Config(DEFAULTS.get(str(config.get("model_type")), {}) | config)
    heads = config.number("num_attention_heads")
    if other := [key for key in OTHER_CACHES if config.get(key)]:
        raise AltKVError(
            f"the model has {other[0]}, and altkv cannot work out its cache from a config: "
            "describe it with a MixedSpec, or use the vLLM connector"
        )
    kinds = _layer_kinds(config)
    check_int("the number of layers", len(kinds), 1, LIMITS["layers"])
    shared = config.count("num_kv_shared_layers", len(kinds))
    by_key = _Config().updated("per_layer_config", config.get("per_layer_config", {}))
    if odd := [key for key in by_key if not (key.isascii() and key.isdigit())]:
        raise AltKVError(f"per_layer_config has the key {odd[0]!r:.80}, which is no layer's number")
    overrides = {key.lstrip("0") or "0": values for key, values in by_key.items()}
    layers = [
        _layer(config.updated("per_layer_config", overrides.get(str(n), {})), kind)
        for n, kind in enumerate(kinds[: len(kinds) - shared])
    ]
    if config.number("num_hidden_layers", default=len(kinds)) != len(kinds):
        raise AltKVError(
            f"num_hidden_layers is {config['num_hidden_layers']}, but it lists the types of "
            f"{len(kinds)} layers: make them agree"
        )
    if not any(layers):
        raise AltKVError("none of its layers has a cache")
    named = config.get("dtype") or config.get("torch_dtype") or "auto"
    dtype = "float32" if named == "auto" else dtype_name(named)
    return Model(name, heads, dtype, (*layers, *[None] * shared))


def _layer_kinds(config: _Config) -> list[str]:
    if pattern := config.get("hybrid_override_pattern"):
        return [PATTERN_LETTERS.get(letter, letter) for letter in str(pattern)]
    for key in ("layer_types", "layers_block_type"):
        if config.get(key):
            check_type(key, config[key], list, "a list")
            return [str(kind) for kind in config[key]]
    if windowed := config.get("hybrid_layer_pattern"):
        check_type("hybrid_layer_pattern", windowed, list, "a list")
        return ["sliding_attention" if flag else "full_attention" for flag in windowed]
    count = check_int("num_hidden_layers", config.number("num_hidden_layers"), 1, LIMITS["layers"])
    for key, kind in (
        ("sliding_window_pattern", "sliding_attention"),
        ("full_attention_interval", "linear_attention"),
    ):
        if every := config.number(key, default=0):
            return [kind if (n + 1) % every else "full_attention" for n in range(count)]
    full = count
    if config.get("sliding_window") and config.get("use_sliding_window", True):
        full = config.count("max_window_layers", 1 << 30)
    return ["full_attention" if n < full else "sliding_attention" for n in range(count)]


def _layer(config: _Config, kind: str) -> Layer:
    number = config.number
    if kind in ("mlp", "moe"):
        return None
    if kind in ("attention", "full_attention"):
        return _attention(config, None)
    if kind == "sliding_attention":
        own = {key[4:]: value for key, value in config.items() if key.startswith("swa_")}
        return _attention(_Config(config | own), number("sliding_window"))
    if kind not in ("mamba", "linear_attention"):
        raise AltKVError(
            f"the model has layers of type {kind!r:.80}, which altkv does not know"
            + suggest(kind, KINDS, alike=MISSPELT)
        )

    named = config.get("mamba_ssm_cache_dtype") or config.get("mamba_ssm_dtype")
    dtype = dtype_name(named) if named else None
    if "linear_num_key_heads" in config:  # a gated delta net: Q, K, V
        keys = number("linear_num_key_heads"), number("linear_key_head_dim")
        values = number("linear_num_value_heads"), number("linear_value_head_dim")
        rows = number("linear_conv_kernel_dim") - 1
        return Recurrent((keys, keys, values), rows, values[0], values[1] * keys[1], dtype)
    x = number("mamba_num_heads"), number("mamba_head_dim")  # Mamba 2: x, B, C
    b = number("n_groups"), number("ssm_state_size")
    return Recurrent((x, b, b), number("conv_kernel") - 1, x[0], x[1] * b[1], dtype)


def _attention(config: _Config, window: int | None) -> Attention:
    number = config.number
    if config.get("kv_lora_rank"):
        return Attention(1, number("kv_lora_rank") + number("qk_rope_head_dim"), 0, window)
    heads = number("num_attention_heads")
    wide = () if window else ("global_head_dim",)
    if not (head_dim := number(*wide, "head_dim", "attention_head_dim", default=0)):
        head_dim, rest = divmod(hidden := number("hidden_size"), heads)
        if rest:
            raise AltKVError(f"{heads} heads do not divide hidden_size={hidden}: give head_dim")
    few = ("num_global_key_value_heads",) if config.get("attention_k_eq_v") and not window else ()
    kv_heads = number(*few, "num_key_value_heads", "num_kv_heads", default=heads)
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        kv_heads = 1
    if check_int("num_attention_heads", heads, 1, LIMITS["kv_heads"]) % kv_heads:
        raise AltKVError(
            f"num_key_value_heads={kv_heads} must divide the {heads} attention heads"
            + suggest_number(kv_heads, divisors(heads))
        )
    return Attention(kv_heads, head_dim, number("v_head_dim", default=0) or None, window)
