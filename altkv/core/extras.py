"""Optional packages: whether they are installed, and how to add them."""

import importlib.util

from altkv.errors import AltKVError


def install_advice(extra: str) -> str:
    """Return the end of a message that says how to install one of altkv's extras."""
    return f"run: pip install 'altkv[{extra}]' (in altkv's checkout: pip install '.[{extra}]')"


def check_extra(extra: str, module: str, need: str) -> None:
    """Refuse to go on without an optional `module`. `need` reads as in "Pallas needs JAX"."""
    if importlib.util.find_spec(module) is None:
        raise AltKVError(f"{need}, which is not installed. To add it, {install_advice(extra)}")


def installed(package: str) -> str | None:
    """Return the version of `package`, or None if it is not installed."""
    from importlib import metadata  # which is slow to load

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
