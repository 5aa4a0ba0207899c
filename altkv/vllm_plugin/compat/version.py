"""The plugin reaches into vLLM's internals, so it is tied to one release series."""

from altkv.core.extras import install_advice, installed
from altkv.errors import AltKVError

SUPPORTED = "0.35"


def is_supported() -> bool:
    return (installed("vllm") or "").startswith(f"{SUPPORTED}.")


def check_version() -> None:
    """Call this before importing from vLLM, whose modules move between releases."""
    if not is_supported():
        found = (
            f"vLLM {version} is installed"
            if (version := installed("vllm"))
            else "it is not installed"
        )
        raise AltKVError(f"altkv needs vLLM {SUPPORTED}, but {found}: {install_advice('vllm')}")
