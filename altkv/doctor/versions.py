"""Installed versions, against those that altkv's tests have run with."""

import sys
from collections.abc import Iterator

from packaging.version import InvalidVersion, Version

from altkv.core.extras import install_advice, installed
from altkv.doctor.finding import Finding
from altkv.vllm_plugin.compat.version import OLDEST, SUPPORTED

# The oldest release series that has been tested, and the newest.
TESTED = {
    "python": ("3.11", "3.12"),
    "torch": ("2.11", "2.14"),
    "triton": ("3.6", "3.8"),
    "nixl": ("1.5", "1.5"),
    "jax": ("0.10", "0.12"),
    "vllm": (OLDEST, SUPPORTED),
}
EXTRAS = ("jax", "vllm")  # each is the package of the extra of its name


def series(version: str) -> tuple[int, ...]:
    """Return a version's major and minor numbers. Raises `InvalidVersion` if it has none."""
    parsed = Version(version)
    return parsed.major, parsed.minor


def check_versions() -> Iterator[Finding]:
    """Yield a finding for Python and for each package of `TESTED`."""
    python = ".".join(map(str, sys.version_info[:3]))
    for name in TESTED:
        yield _check_version(name, python if name == "python" else installed(name))


def _check_version(name: str, version: str | None) -> Finding:
    oldest, newest = TESTED[name]
    tested = oldest if oldest == newest else f"{oldest} to {newest}"
    remedy = (
        f"use Python {tested}" if name == "python" else f"run: pip install '{name}=={newest}.*'"
    )
    if version is None and name in EXTRAS:
        return Finding(name, "absent", "not installed", install_advice(name))
    if version is None:
        return Finding(name, "problem", "not installed", remedy)
    detail = f"{version} (tested: {tested})"
    try:
        too_old = series(version) < series(oldest)
        if not too_old and series(version) <= series(newest):
            return Finding(name, "ok", detail)
    except InvalidVersion:  # a private build may be called anything
        too_old = False
    if too_old:
        return Finding(name, "problem", detail, remedy)
    return Finding(name, "warning", detail, f"if anything misbehaves, {remedy}")
