"""Find a model's cache geometry: a preset, a Hugging Face name, a folder or a `config.json`."""

import json
import os
from pathlib import Path

from altkv.cli.configs import Attention, Layer, Model, Recurrent, read_config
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


def find_model(name: str) -> Model:
    plain = name.strip().lower()
    if preset := PRESETS.get(SHORT_NAMES.get(plain, plain)):
        return preset
    path = Path(os.path.expanduser(name))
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
        return read_config(name, config)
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
