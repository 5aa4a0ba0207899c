"""The torch backend: the plain reference, with NumPy for the host's copies of whole rows."""

import torch

from altkv.backends import Move, Regions, Tracker, numpy_copy, reference
from altkv.backends.reference import write
from altkv.backends.tracking import TwoPassTracker
from altkv.core.layout import Conversion

__all__ = ["reshard", "tracker", "write"]


def reshard(src: Regions, dst: Regions, conversion: Conversion | None = None) -> Move:
    """`Kernels.reshard`. Either way gives the same bytes."""
    on_cpu = src[0].memories[0].device.type == "cpu"
    if on_cpu and conversion is None and numpy_copy.has_whole_rows([*src, *dst]):
        return numpy_copy.reshard(src, dst)
    return reference.reshard(src, dst, conversion)


def tracker(device: torch.device) -> Tracker:
    """`Kernels.tracker`."""
    return TwoPassTracker(reshard, device)
