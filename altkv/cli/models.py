"""A model's cache geometry, from a preset, a Hugging Face name, a folder or a `config.json`."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from altkv.errors import AltKVError, check_int
from altkv.spec import dtype_name


class Model(NamedTuple):
    name: str  # what vLLM would be given
    layers: int
    heads: int  # of queries
    kv_heads: int
    head_dim: int
    dtype: str


PRESETS = {
    "llama-3-8b": Model("meta-llama/Meta-Llama-3-8B", 32, 32, 8, 128, "bfloat16"),
    "llama-3-70b": Model("meta-llama/Meta-Llama-3-70B", 80, 64, 8, 128, "bfloat16"),
    "qwen3-0.6b": Model("Qwen/Qwen3-0.6B", 28, 16, 8, 128, "bfloat16"),
}

# A config with one of these has a cache that is not K and V for every head of every layer.
OTHER_CACHES = (
    "kv_lora_rank",
    "hybrid_override_pattern",
    "layers_block_type",
    "mamba_d_state",
    "sliding_window_pattern",
    "state_size",
    "is_encoder_decoder",
)


def find_model(name: str) -> Model:
    if preset := PRESETS.get(name.strip().lower()):
        return preset
    path = Path(name).expanduser()
    try:
        if path.is_dir():
            name, file = str(path), path / "config.json"
        elif path.is_file():
            name, file = str(path.parent), path
        else:
            file = _download_config(name)
        config = json.loads(file.read_bytes())
    except OSError as error:
        raise AltKVError(f"cannot read {error.filename!r}: {error.strerror}") from None
    except ValueError as error:
        raise AltKVError(f"{file} is not a JSON model config: {error}") from None
    try:
        return _read_config(name, config)
    except AltKVError as error:
        raise AltKVError(f"{file}: {error}") from None


def _download_config(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # the hub's client raises many kinds, from several libraries
        raise AltKVError(
            f"model {name!r} is not a preset ({', '.join(PRESETS)}), a folder or a file, and its "
            f"config could not be fetched from Hugging Face ({type(error).__name__})"
        ) from None


def _read_config(name: str, config: Any) -> Model:
    if not isinstance(config, dict):
        raise AltKVError("a model config is a JSON object")
    if isinstance(config.get("text_config"), dict):
        config = config | {k: v for k, v in config["text_config"].items() if v is not None}

    def number(*keys: str, default: int | None = None) -> int:
        for key in keys:
            if config.get(key) is not None:
                return check_int(key, config[key], 1, 1 << 20)
        if default is None:
            raise AltKVError(f"it has no {' or '.join(keys)}: give a transformer's config")
        return default

    kinds = {str(kind) for kind in config.get("layer_types") or ()} - {"full_attention"}
    if other := sorted(kinds) + [key for key in OTHER_CACHES if config.get(key)]:
        raise AltKVError(
            f"the model has {other[0]}, and altkv moves only caches whose layers are all plain "
            "full attention"
        )
    heads = number("num_attention_heads", "n_head")
    shared = config.get("multi_query") and not config.get("new_decoder_architecture")
    head_dim = number("head_dim", default=0) or number("hidden_size", "n_embd") // heads
    return Model(
        name=name,
        layers=number("num_hidden_layers", "n_layer"),
        heads=heads,
        kv_heads=1 if shared else number("num_key_value_heads", "num_kv_heads", default=heads),
        head_dim=head_dim,
        dtype=dtype_name(config.get("dtype") or config.get("torch_dtype") or "float32"),
    )
