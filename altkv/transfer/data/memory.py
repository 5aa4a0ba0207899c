"""The memory behind a rank's staging."""

import torch

from altkv.cache.paged import allocate_bytes
from altkv.core.chunks import STAGING_BYTES
from altkv.core.validate import check_int
from altkv.errors import AltKVError

UNIT_BYTES = 1024


class StagingMemory:
    """Zeroed bytes for one endpoint's staging.

    An engine that gives its cache all the memory that is free makes one of these beforehand, and
    later passes it to a `Sender` or `Receiver` as `staging_bytes`.

    Args:
        size: In bytes, rounded down to a KiB. None takes the device's default.
    """

    def __init__(self, device: torch.device, size: int | None) -> None:
        size = STAGING_BYTES[device.type] if size is None else size
        size = check_int("staging_bytes", size, UNIT_BYTES, 1 << 40) // UNIT_BYTES * UNIT_BYTES
        remedy = "lower staging_bytes, or leave more memory outside the KV cache"
        self.tensor = allocate_bytes(size, device, remedy=remedy)


def staging_tensor(device: torch.device, given: int | StagingMemory | None) -> torch.Tensor:
    """Return the bytes that an endpoint's `staging_bytes` argument asks for, on `device`."""
    if not isinstance(given, StagingMemory):
        return StagingMemory(device, given).tensor
    if given.tensor.device != device:
        raise AltKVError(f"staging is on {given.tensor.device}, but the cache is on {device}")
    return given.tensor
