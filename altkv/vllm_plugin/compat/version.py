"""The plugin reaches into vLLM's internals, so it must know which release series it runs in."""

from packaging.specifiers import SpecifierSet

from altkv.core.extras import install_advice, installed
from altkv.errors import AltKVError

OLDEST = "0.34"
SUPPORTED = "0.35"  # the newest series that has been tested


def is_supported() -> bool:
    """Return whether the installed vLLM is of a tested series. A pre-release or local build is."""
    return is_oldest() or _matches(f"=={SUPPORTED}.*")


def is_oldest() -> bool:
    """Return whether the vLLM that is installed needs `v034`."""
    return _matches(f"=={OLDEST}.*")


def is_newer() -> bool:
    """Return whether vLLM is of a later series than any tested. It then needs `hooks`' checks."""
    return _matches(f">={SUPPORTED},!={SUPPORTED}.*")


def check_version() -> None:
    """Call this before importing from vLLM, whose modules move between releases.

    Raises:
        AltKVError: If vLLM is missing or too old.
    """
    if not (is_supported() or is_newer()):
        version = installed("vllm")
        state = f"vLLM {version} is installed" if version else "it is not installed"
        raise AltKVError(
            f"altkv needs vLLM {SUPPORTED} or {OLDEST}, but {state}: {install_advice('vllm')}"
        )


def _matches(specifier: str) -> bool:
    version = installed("vllm")
    return version is not None and SpecifierSet(specifier).contains(version, prereleases=True)
