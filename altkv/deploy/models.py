"""Find a model's cache geometry: a preset, a Hugging Face name, a folder or a `config.json`."""

import json
import os
from pathlib import Path
from typing import Any

from altkv.core.validate import folded, nearest, suggest
from altkv.deploy.configs import Attention, Layer, Model, Recurrent, read_config
from altkv.errors import AltKVError

_GQA = Attention(8, 128)
_GEMMA = (*[Attention(16, 128, window=1024)] * 5, Attention(16, 128)) * 11
_MAMBA = Recurrent(((128, 64), (8, 128), (8, 128)), 3, 128, 64 * 128, "float32")
_LETTERS: dict[str, Layer] = {"M": _MAMBA, "*": _GQA, "-": None}
_NEMOTRON = tuple(map(_LETTERS.get, "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"))

PRESETS = {
    "llama-3-8b": Model("meta-llama/Meta-Llama-3-8B", 32, "bfloat16", (_GQA,) * 32),
    "llama-3-70b": Model("meta-llama/Meta-Llama-3-70B", 64, "bfloat16", (_GQA,) * 80),
    "qwen3-0.6b": Model("Qwen/Qwen3-0.6B", 16, "bfloat16", (_GQA,) * 28),
    "gemma-3-27b": Model("google/gemma-3-27b-it", 32, "bfloat16", _GEMMA[:62]),
    "deepseek-v3": Model("deepseek-ai/DeepSeek-V3", 128, "bfloat16", (Attention(1, 576, 0),) * 61),
    "nemotron-h-8b": Model("nvidia/Nemotron-H-8B-Base-8K", 32, "bfloat16", _NEMOTRON),
}
SHORT_NAMES = {"gemma-3": "gemma-3-27b", "nemotron-h": "nemotron-h-8b"}
# A preset's full name needs no download either, and most of these models are gated.
_SPELLINGS = {
    folded(spelling): PRESETS[key]
    for spelling, key in [
        *((key, key) for key in PRESETS),
        *((model.name, key) for key, model in PRESETS.items()),
        *SHORT_NAMES.items(),
    ]
}
MAX_CONFIG_BYTES = 1 << 24  # far more than any config, and far less than weights given by mistake


def spec_fields(preset: str) -> dict[str, Any]:
    """Return `layers`, `kv_heads`, `head_dim` and `dtype`, as `CacheSpec` takes them.

    Args:
        preset: A key of `PRESETS` whose layers are all alike, and keep both keys and values.
    """
    model = PRESETS[preset]
    (attention,) = model.groups
    assert isinstance(attention, Attention)
    return {
        "layers": len(model.layers),
        "kv_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "dtype": model.dtype,
    }


def find_model(name: str) -> Model:
    """A preset spelt exactly comes first, then a path, a preset spelt loosely, and the hub."""
    if name in PRESETS:
        return PRESETS[name]
    name = name if os.path.exists(name) else name.strip()
    if name and os.path.exists(path := Path(os.path.abspath(os.path.expanduser(name)))):
        file = path / "config.json" if path.is_dir() else path
        name = str(file.parent)
    elif preset := _SPELLINGS.get(folded(name)):
        return preset
    else:
        file = _download_config(name)
    try:
        return read_config(name, _read_json(file))
    except AltKVError as error:
        raise error.blaming(str(file)) from None
    except OSError as error:
        raise AltKVError(f"cannot read {str(file)!r}: {error.strerror}") from None


def _read_json(file: Path) -> Any:
    with file.open("rb") as stream:
        data = stream.read(MAX_CONFIG_BYTES + 1)
    if len(data) > MAX_CONFIG_BYTES:
        raise AltKVError(f"it is over {MAX_CONFIG_BYTES >> 20} MiB: give the model's config.json")
    try:
        return json.loads(data, object_pairs_hook=_object)
    except (ValueError, RecursionError) as error:
        raise AltKVError(f"it is not a JSON model config: {error}") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if (first := found.setdefault(key, value)) is not value and first != value:
            raise AltKVError(f"{key!r:.80} is both {first!r:.80} and {value!r:.80}: keep one")
    return found


def _download_config(name: str) -> Path:
    unknown = f"model {name!r:.200} is not a preset ({', '.join(PRESETS)}), a folder or a file"
    if not name or name.startswith(("/", ".", "~")) or name.endswith(".json"):
        raise AltKVError(unknown)
    if "/" not in name and nearest(name, PRESETS, alike=0.75):  # not worth a wait for the network
        raise AltKVError(unknown + suggest(name, PRESETS))

    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import GatedRepoError

    try:
        return Path(hf_hub_download(name, "config.json"))
    except GatedRepoError:
        raise AltKVError(
            f"model {name!r} is gated: set HF_TOKEN to a token that has access, "
            "or give the path of its config.json"
        ) from None
    except Exception as error:  # the hub's client raises many kinds, from several libraries
        raise AltKVError(
            f"{unknown}, and its config could not be fetched from Hugging Face "
            f"({type(error).__name__}){suggest(name, PRESETS)}"
        ) from None
