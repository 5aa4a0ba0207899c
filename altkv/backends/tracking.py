"""Tracked moves for a backend whose kernels neither sum what they move nor report their end."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from altkv.backends import Pending, Regions, Reshard, Summed, TrackedMove
from altkv.backends.checksum import checksum
from altkv.backends.slots import HostSlots
from altkv.core.checksum import MODULUS
from altkv.core.layout import Conversion


class Fence:
    """A `Pending` for all the work queued so far on a device's current stream.

    On the CPU, work is done when it returns, so the fence is done at once. Any thread may poll it.

    Args:
        total: One int64 that this work computes, which becomes the checksum.
    """

    def __init__(self, device: torch.device, total: torch.Tensor | None = None) -> None:
        self._event = None
        self._total = total
        if device.type == "cuda":
            if total is not None:
                self._total = total.to("cpu", non_blocking=True)
            stream = _current_stream(device, torch._C._cuda_getCurrentRawStream(device.index))
            # Even on an idle stream, an event has to wait for this process's turn on the GPU.
            if not stream.query():
                self._event = stream.record_event()

    def done(self) -> bool:
        return self._event is None or bool(self._event.query())

    def checksum(self) -> int:
        return 0 if self._total is None else int(self._total) % MODULUS


@functools.lru_cache(maxsize=64)
def _current_stream(device: torch.device, handle: int) -> torch.cuda.Stream:
    """Return the current stream, which has that handle. torch is slow to make the object."""
    return torch.cuda.current_stream(device)


class _Several(NamedTuple):
    moves: Sequence[Pending]

    def done(self) -> bool:
        return all(move.done() for move in reversed(self.moves))

    def checksum(self) -> int:
        return sum(move.checksum() for move in self.moves) % MODULUS


def all_of(moves: Sequence[Pending]) -> Pending:
    """Return a `Pending` for some moves together. Its checksum is the sum of theirs."""
    return moves[0] if len(moves) == 1 else _Several(moves)


class TwoPassTracker:
    """A `Tracker` from any `reshard`: it moves, sums the chunk in plain torch, and sets a fence."""

    compiles_ahead = False
    pads = False

    def __init__(self, reshard: Reshard, device: torch.device) -> None:
        self._reshard = reshard
        self._device = device

    def reshard(
        self, src: Regions, dst: Regions, conversion: Conversion | None, *, summed: Summed
    ) -> TrackedMove:
        move = self._reshard(src, dst, conversion)
        device = self._device

        def tracked_move(
            src_slots: HostSlots, dst_slots: HostSlots, seed: int, first_token: int
        ) -> Pending:
            move(src_slots, dst_slots)
            if summed is None:
                return Fence(device)
            # After the move, so that bytes which change during an unpack cannot pass.
            chunk, slots = (src, src_slots) if summed == "src" else (dst, dst_slots)
            return Fence(device, checksum(chunk, slots.tokens, seed=seed, first_token=first_token))

        return tracked_move

    def together(self, starts: Sequence[Callable[[], Pending]]) -> Pending:
        return all_of([start() for start in starts])
