"""The kernel backends, and the one interface that they share. It loads none of them."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias

from altkv.core.extras import check_extra
from altkv.core.layout import Conversion, Region
from altkv.core.validate import choose
from altkv.errors import AltKVError

if TYPE_CHECKING:
    import torch

    from altkv.backends.slots import AnySlots

Regions: TypeAlias = Sequence[Region["torch.Tensor"]]  # one for each part of a page
# Copies the first list of slots to the second. They are valid, equally long, and not empty.
Move: TypeAlias = Callable[["AnySlots", "AnySlots"], None]
# A write again, given the addresses of its keys, values and slots, and the number of slots. All
# else must be as it was: dtypes, strides, and whether keys and values are aligned to 16 bytes.
Relaunch: TypeAlias = Callable[[int, int, int, int], None]

MODULES = {
    "torch": "altkv.backends.reference",
    "triton": "altkv.triton_kernels",
    "pallas": "altkv.backends.pallas_backend",
}


class Kernels(Protocol):
    """Arguments arrive checked, on one device. Neither kernel waits for that device."""

    def write(
        self,
        cache: Regions,
        rows: Sequence[torch.Tensor],
        slots: torch.Tensor,
        *,
        layer: int,
        num_slots: int,
        scales: Sequence[torch.Tensor] | None,
    ) -> Relaunch | None:
        """Store row `i` of K and V, each `[tokens, heads, channels]`, in `slots[i]`.

        A slot outside `range(num_slots)` is skipped. With `scales` (for K and for V, one float32
        or one for each head) the rows are quantised; without, their bits are copied. A backend
        that can repeat the write with less work returns the means.
        """

    def reshard(self, src: Regions, dst: Regions, conversion: Conversion | None = None) -> Move:
        """Prepare to copy every layer and head of `src` to `dst`, which have the same sizes."""


def kernels(backend: str | None, device: torch.device) -> Kernels:
    """The backend of that name, or with `None` the device's default. It never falls back."""
    if backend is None:
        backend = "triton" if device.type == "cuda" else "torch"
    return _load(check_backend(backend))


def check_backend(backend: str) -> str:
    """Return a backend's name as `MODULES` spells it. `write` asks on every call."""
    if isinstance(backend, str) and backend in MODULES:
        return backend
    return choose("backend", backend, MODULES)


def check_jax_backend(backend: str | None) -> None:
    if backend is not None and check_backend(backend) != "pallas":
        raise AltKVError(f"the {backend} backend cannot run on a JaxCache: use pallas")


def require_jax() -> None:
    """Call this before importing a module that needs JAX."""
    if sys.modules.get("jax"):
        return
    check_extra("jax", "jax", "Pallas needs JAX")
    # JAX is a guest in this process. By default it would take three quarters of the GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@functools.cache
def _load(backend: str) -> Kernels:
    if backend == "pallas":
        require_jax()
    return importlib.import_module(MODULES[backend])
