"""Installed versions, against those that altkv's tests have run with."""

import platform
import re
from collections.abc import Iterator

from altkv.core import extras
from altkv.core.extras import install_advice
from altkv.doctor.finding import Finding
from altkv.vllm_plugin.compat.version import SUPPORTED

# The oldest release series that has been tested, and the newest.
TESTED = {
    "python": ("3.11", "3.12"),
    "torch": ("2.11", "2.14"),
    "triton": ("3.6", "3.8"),
    "nixl": ("1.5", "1.5"),
    "jax": ("0.10", "0.12"),
    "vllm": (SUPPORTED, SUPPORTED),
}
EXTRAS = ("jax", "vllm")  # each is the package of the extra of its name


def installed(name: str) -> str | None:
    return platform.python_version() if name == "python" else extras.installed(name)


def series(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def check_versions() -> Iterator[Finding]:
    for name, (oldest, newest) in TESTED.items():
        tested = oldest if oldest == newest else f"{oldest} to {newest}"
        remedy = f"run: pip install '{name}=={newest}.*'"
        if name == "python":
            remedy = f"use Python {tested}"
        version = installed(name)
        detail = f"{version} (tested: {tested})"
        if version is None and name in EXTRAS:
            yield Finding(name, "absent", "not installed", install_advice(name))
        elif version is None:
            yield Finding(name, "problem", "not installed", remedy)
        elif series(oldest) <= series(version) <= series(newest):
            yield Finding(name, "ok", detail)
        elif series(version) < series(oldest) or name == "vllm":  # the plugin refuses any other
            yield Finding(name, "problem", detail, remedy)
        else:
            yield Finding(name, "warning", detail, f"if anything misbehaves, {remedy}")
