"""`Kernels`, the one interface through which every byte moves, and its three implementations.

Importing this package loads no backend, and neither torch nor JAX.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias

from altkv.core.extras import check_extra
from altkv.core.layout import Conversion, Region
from altkv.core.validate import choose
from altkv.errors import AltKVError

if TYPE_CHECKING:
    import torch

    from altkv.backends.slots import AnySlots, HostSlots

# Each of these modules implements `Kernels`.
MODULES = {
    "torch": "altkv.backends.torch_backend",
    "triton": "altkv.backends.triton_backend",
    "pallas": "altkv.backends.pallas_backend",
}

# One region for each part of a page.
Regions: TypeAlias = Sequence[Region["torch.Tensor"]]
# Copies the first list of slots to the second. They are valid, equally long, and not empty.
Move: TypeAlias = Callable[["AnySlots", "AnySlots"], None]
Reshard: TypeAlias = Callable[[Regions, Regions, Conversion | None], Move]
# A `Move` that also takes the checksum's seed, and the first token's ordinal in its request.
TrackedMove: TypeAlias = Callable[["HostSlots", "HostSlots", int, int], "Pending"]
# The side of a tracked move that is a chunk to be summed. None is for no checksum.
Summed: TypeAlias = Literal["src", "dst"] | None
# A write again, given the addresses of its keys, values and slots, and the number of slots. All
# else must be as it was: dtypes, strides, and whether keys and values are aligned to 16 bytes.
Relaunch: TypeAlias = Callable[[int, int, int, int], None]


class Kernels(Protocol):
    """What a backend implements. Arguments arrive checked, and on one device."""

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
        """Store row `i` of each part in `slots[i]` of one layer.

        Args:
            rows: For each part, `[tokens, heads, channels]` with any strides.
            slots: int32 or int64 `[tokens]`. One outside `range(num_slots)` is skipped.
            scales: For each part, one float32 or one for each head. With them the rows are
                quantised. Without, their bits are copied.

        Returns:
            A way to repeat the write with less work on the host, if the backend has one.
        """

    def reshard(self, src: Regions, dst: Regions, conversion: Conversion | None = None) -> Move:
        """Prepare to copy every layer and head of `src` to `dst`, which have the same sizes."""

    def tracker(self, device: torch.device) -> Tracker:
        """Make the source of one endpoint's tracked moves."""


class Tracker(Protocol):
    """Prepares the moves of a transfer, which say when they are done and sum what they moved.

    All its moves are started on one thread and one stream. That stream must be drained before the
    tracker is dropped.
    """

    compiles_ahead: bool  # whether a move may have no tokens, which only compiles its kernels
    pads: bool  # whether a move may have more destination slots than source slots, and zeroes those

    def reshard(
        self, src: Regions, dst: Regions, conversion: Conversion | None, *, summed: Summed
    ) -> TrackedMove:
        """Prepare as `Kernels.reshard` does. `altkv.backends.checksum` defines the sum.

        The `summed` side is dense, has blocks of one token, and is given slots in a row.
        """

    def together(self, starts: Sequence[Callable[[], Pending]]) -> Pending:
        """Call each of `starts`, which start moves, and return one state with the sum of them all.

        The moves may reach the device only once the last of `starts` has returned.
        """


class Pending(Protocol):
    """Work that has been started on a device."""

    def done(self) -> bool:
        """Return whether the work is done. This never waits."""

    def checksum(self) -> int:
        """Return the checksum of work that is done, or 0 if none was asked for.

        Raises:
            TransferError: The work was given up before it started, and never will start.
        """


if TYPE_CHECKING:  # so that mypy holds each backend to the interface
    from altkv.backends import pallas_backend, torch_backend, triton_backend

    _BACKENDS: list[Kernels] = [torch_backend, triton_backend, pallas_backend]


def kernels(backend: str | None, device: torch.device) -> Kernels:
    """Return the backend of that name, or with None the device's default. It never falls back.

    Raises:
        AltKVError: If the name is unknown, or the backend needs JAX and that is not installed.
    """
    if backend is None:
        backend = "triton" if device.type == "cuda" else "torch"
    return _load(check_backend(backend))


def check_backend(backend: str) -> str:
    """Return a backend's name as `MODULES` spells it, or raise `AltKVError`."""
    if isinstance(backend, str) and backend in MODULES:  # quick, since every `write` asks
        return backend
    return choose("backend", backend, MODULES)


def check_jax_backend(backend: str | None) -> None:
    """Raise `AltKVError` unless this choice of backend can run on a `JaxCache`."""
    if backend is not None and check_backend(backend) != "pallas":
        raise AltKVError(f"the {backend} backend cannot run on a JaxCache: use pallas")


def require_jax() -> None:
    """Prepare to import a module that needs JAX, or raise `AltKVError` if it is not installed."""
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
