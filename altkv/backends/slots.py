"""Lists of slots as kernels take them: written out, and put on a device."""

from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from altkv.core.layout import Slots

HostIndices: TypeAlias = npt.NDArray[np.int64]
HostSlots: TypeAlias = Slots[HostIndices]
AnySlots: TypeAlias = Slots[HostIndices | torch.Tensor]  # a tensor is on the device already

CPU = torch.device("cpu")
_FIRST_BLOCK = np.zeros(1, dtype=np.int64)


def dense_slots(slots: range) -> HostSlots:
    """Return slots in a row, as part of one block that is longer than any request."""
    return Slots(_FIRST_BLOCK, 1 << 40, slots)


def first_slots(count: int) -> HostSlots:
    """Return slots 0 to `count - 1`."""
    return dense_slots(range(count))


def expand(slots: AnySlots, device: torch.device) -> torch.Tensor:
    """Return every slot, written out as int64 on `device`."""
    blocks, size = upload(slots.blocks[slots.used], device), slots.block_size
    positions = torch.arange(slots.skipped, slots.skipped + len(slots), device=device)
    return blocks[positions // size] * size + positions % size


def upload(indices: HostIndices | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Put indices on a device, in order on its current stream, without waiting for it."""
    if isinstance(indices, torch.Tensor):
        return indices
    tensor = torch.from_numpy(indices)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def expand_on_host(slots: AnySlots) -> HostIndices:
    """`expand` in NumPy, which is quicker over a few."""
    blocks, size = np.asarray(slots.blocks[slots.used], np.int64), slots.block_size
    block, token = divmod(np.arange(slots.skipped, slots.skipped + len(slots)), size)
    expanded: HostIndices = blocks[block] * size + token
    return expanded
