"""Find a model: a preset, a Hugging Face name, a folder or a `config.json`."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from altkv.core.validate import folded, nearest, suggest
from altkv.deploy.configs import Attention, Layer, Model, Needs, Recurrent, read_config
from altkv.errors import AltKVError

_GQA = Attention(8, 128)
_LATENT = Attention(1, 576, v_head_dim=0)
_GEMMA = tuple(Attention(16, 128, window=1024 if n % 6 else None) for n in range(1, 63))
_MAMBA = Recurrent(((128, 64), (8, 128), (8, 128)), 3, 128, 64 * 128, "float32")
_LETTERS: dict[str, Layer] = {"M": _MAMBA, "*": _GQA, "-": None}
_NEMOTRON = tuple(map(_LETTERS.get, "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"))


def _preset(name: str, heads: int, layers: tuple[Layer, ...], context: int, **needs: Any) -> Model:
    return Model(name, heads, "bfloat16", layers, context=context, needs=Needs(**needs))


# The one table of real models' shapes, for the commands, the benchmarks and the tests.
PRESETS = {
    "llama-3-8b": _preset("meta-llama/Meta-Llama-3-8B", 32, (_GQA,) * 32, 8192),
    "llama-3-70b": _preset("meta-llama/Meta-Llama-3-70B", 64, (_GQA,) * 80, 8192),
    "qwen3-0.6b": _preset("Qwen/Qwen3-0.6B", 16, (_GQA,) * 28, 40_960),
    "gemma-3-27b": _preset(
        "google/gemma-3-27b-it", 32, _GEMMA, 131_072, multimodal=True, wide_range=True
    ),
    "deepseek-v3": _preset(
        "deepseek-ai/DeepSeek-V3", 128, (_LATENT,) * 61, 163_840, gpu_for="quantised weights"
    ),
    "nemotron-h-8b": _preset("nvidia/Nemotron-H-8B-Base-8K", 32, _NEMOTRON, 8192),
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
QUANTISATION_FILE = "hf_quant_config.json"  # where older ModelOpt checkpoints describe themselves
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
    """Return the model that a user means.

    Args:
        name: In order of precedence: a preset spelt exactly, a folder or a config file, a preset
            spelt loosely, or a name on the Hugging Face hub. Only configs are downloaded.

    Raises:
        AltKVError: There is no such model, or altkv cannot work out its caches.
    """
    if name in PRESETS:
        return PRESETS[name]
    if not os.path.exists(name):
        name = name.strip()
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if name and os.path.exists(path):
        file = path / "config.json" if path.is_dir() else path
        beside = file.with_name(QUANTISATION_FILE)
        return _read_model(str(file.parent), file, lambda: beside if beside.exists() else None)
    if folded(name) in _SPELLINGS:
        return _SPELLINGS[folded(name)]
    return _read_model(name, _download_config(name), lambda: _download_quantisation(name))


def _read_model(name: str, file: Path, find_quantisation: Callable[[], Path | None]) -> Model:
    def quantisation() -> Any:
        try:
            path = find_quantisation()
            return path and _read_json(path)
        except AltKVError as error:
            raise error.blaming(QUANTISATION_FILE) from None

    try:
        return read_config(name, _read_json(file), quantisation)
    except AltKVError as error:
        raise error.blaming(str(file)) from None
    except OSError as error:
        raise AltKVError(f"cannot read {str(error.filename or file)!r}: {error.strerror}") from None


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
    """A JSON object, in which a repeated key must have one value."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        first = values.setdefault(key, value)
        if first is not value and first != value:
            raise AltKVError(f"{key!r:.80} is both {first!r:.80} and {value!r:.80}: keep one")
    return values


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


def _download_quantisation(name: str) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(name, QUANTISATION_FILE))
    except EntryNotFoundError:  # offline too, when vLLM would not find it either
        return None
    except Exception as error:
        raise AltKVError(
            f"could not learn from Hugging Face whether the model has one ({type(error).__name__})"
            ": give the path of its config.json"
        ) from None
