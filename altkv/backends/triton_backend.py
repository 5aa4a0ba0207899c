"""The Triton backend: the kernels of `altkv.triton_kernels`, which also sum what they move."""

from collections.abc import Callable, Sequence

import torch

from altkv.backends import Pending, Regions, Summed, TrackedMove, Tracker
from altkv.core.layout import Conversion
from altkv.triton_kernels import PinnedArgsPool, reshard, tracked_reshard, write

__all__ = ["reshard", "tracker", "write"]


class FusedTracker:
    """A `Tracker` whose kernel sums as it moves, and which learns of the end in pinned memory."""

    pads = True

    def __init__(self, device: torch.device) -> None:
        self.compiles_ahead = device.type == "cuda"  # the interpreter has nothing to compile
        self._pool = PinnedArgsPool(device)

    def reshard(
        self, src: Regions, dst: Regions, conversion: Conversion | None, *, summed: Summed
    ) -> TrackedMove:
        return tracked_reshard(src, dst, conversion, self._pool, summed=summed)

    def together(self, starts: Sequence[Callable[[], Pending]]) -> Pending:
        return starts[0]() if len(starts) == 1 else self._pool.together(starts)


def tracker(device: torch.device) -> Tracker:
    """`Kernels.tracker`."""
    return FusedTracker(device)
