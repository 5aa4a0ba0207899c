"""Seeing how the Pallas backend ran, and forbidding its copies. This needs no JAX."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from altkv.errors import AltKVError


@dataclass(frozen=True)
class PallasRun:
    """One `write` or `reshard` by the Pallas backend.

    Attributes:
        operation: `"write"` or `"reshard"`. `read` is a reshard.
        lowering: `"mosaic_gpu"`, `"triton"`, `"interpreter"` or `"tpu"`. If K and V took different
            ones, both, joined by `+`.
        copied_bytes: What was copied because JAX could not use it in place, or 0. It is None
            under `jit`, where the caller's donation decides.
    """

    operation: str
    lowering: str
    copied_bytes: int | None


# For each `watch_pallas` that is open: its list, and whether it allows copies.
_watchers: ContextVar[tuple[tuple[list[PallasRun], bool], ...]] = ContextVar("watchers", default=())


@contextlib.contextmanager
def watch_pallas(*, allow_copies: bool = True) -> Iterator[list[PallasRun]]:
    """Give a list that collects each Pallas run that this thread makes or traces.

    With `allow_copies=False`, an operation that cannot work in place is refused instead. Under
    `jit` that cannot be known: there a cache stays in place only if it is donated.
    """
    runs: list[PallasRun] = []
    token = _watchers.set((*_watchers.get(), (runs, allow_copies)))
    try:
        yield runs
    finally:
        _watchers.reset(token)


def check_copy_allowed(reason: str) -> None:
    """Raise `AltKVError`, with the `reason` for a copy, if a watcher forbids copies."""
    if not all(allowed for _, allowed in _watchers.get()):
        raise AltKVError(f"copies are forbidden, but {reason}")


def record(operation: str, lowerings: set[str], copied_bytes: int | None) -> None:
    """Add a `PallasRun` to the list of each of this thread's watchers."""
    for runs, _ in _watchers.get():
        runs.append(PallasRun(operation, "+".join(sorted(lowerings)), copied_bytes))
