"""The plugin reaches into vLLM's internals, so it is tied to one release series."""

from importlib import metadata

from altkv.errors import AltKVError

SUPPORTED = "0.35"
INSTALL = "in altkv's checkout, run: pip install '.[vllm]'"


def installed() -> str | None:
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return None


def is_supported() -> bool:
    return (installed() or "").startswith(f"{SUPPORTED}.")


def check_version() -> None:
    """Call this before importing from vLLM, whose modules move between releases."""
    if not is_supported():
        found = (
            f"vLLM {version} is installed" if (version := installed()) else "it is not installed"
        )
        raise AltKVError(f"altkv needs vLLM {SUPPORTED}, but {found}: {INSTALL}")
