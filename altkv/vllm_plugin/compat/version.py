"""The plugin reaches into vLLM's internals, so it is tied to one release series."""

from packaging.specifiers import SpecifierSet

from altkv.core.extras import install_advice, installed
from altkv.errors import AltKVError

SUPPORTED = "0.35"


def is_supported() -> bool:
    """Return whether a vLLM of that series is installed. A pre-release or a local build counts."""
    version = installed("vllm")
    if version is None:
        return False
    return SpecifierSet(f"=={SUPPORTED}.*").contains(version, prereleases=True)


def check_version() -> None:
    """Call this before importing from vLLM, whose modules move between releases.

    Raises:
        AltKVError: If vLLM is missing, or is of another series.
    """
    if not is_supported():
        version = installed("vllm")
        state = f"vLLM {version} is installed" if version else "it is not installed"
        raise AltKVError(f"altkv needs vLLM {SUPPORTED}, but {state}: {install_advice('vllm')}")
