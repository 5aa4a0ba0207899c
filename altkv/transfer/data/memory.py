"""The memory behind a rank's staging."""

import contextlib
from collections.abc import Iterator

import torch

from altkv.cache.paged import allocate_bytes
from altkv.core.chunks import STAGING_BYTES
from altkv.core.validate import check_int
from altkv.errors import AltKVError

UNIT_BYTES = 1024
EXPANDABLE = "expandable_segments"


class StagingMemory:
    """Zeroed bytes for one endpoint's staging.

    An engine that gives its cache all the memory that is free makes one of these beforehand, and
    later passes it to a `Sender` or `Receiver` as `staging_bytes`.

    Args:
        size: In bytes, rounded down to a KiB. None takes the device's default.
        through_host: Whether chunks pass through host staging to and from every peer, and not only
            those that UCX would reach by TCP.

    Attributes:
        tensor: The bytes. On a GPU they are never in one of torch's expandable segments.

    Raises:
        AltKVError: If the size is bad, or the device has no room.
    """

    def __init__(
        self, device: torch.device, size: int | None, *, through_host: bool = False
    ) -> None:
        self.through_host = through_host
        size = STAGING_BYTES[device.type] if size is None else size
        size = check_int("staging_bytes", size, UNIT_BYTES, 1 << 40) // UNIT_BYTES * UNIT_BYTES
        remedy = "lower staging_bytes, or leave more memory outside the KV cache"
        with fixed_segments() if device.type == "cuda" else contextlib.nullcontext():
            self.tensor = allocate_bytes(size, device, remedy=remedy)


def pinned_bytes(size: int, device: torch.device) -> torch.Tensor:
    """Return host memory that `device` can copy to and from without the host's help.

    Raises:
        AltKVError: If the host has no room.
    """
    try:
        return torch.zeros(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    except RuntimeError as error:
        reason = f"could not pin {size >> 20} MiB of host memory for staging: lower staging_bytes"
        raise AltKVError(reason) from error


def staging_tensor(device: torch.device, given: int | StagingMemory | None) -> torch.Tensor:
    """Return the bytes that an endpoint's `staging_bytes` argument asks for, on `device`."""
    if not isinstance(given, StagingMemory):
        return StagingMemory(device, given).tensor
    if given.tensor.device != device:
        raise AltKVError(f"staging is on {given.tensor.device}, but the cache is on {device}")
    return given.tensor


@contextlib.contextmanager
def fixed_segments() -> Iterator[None]:
    """Have torch take GPU memory from `cudaMalloc`, even under `expandable_segments:True`.

    torch maps and unmaps the pages of an expandable segment as it sees fit, whereas NIXL registers
    staging once. Nor can CUDA IPC export such pages. While the option is off, torch also passes
    over the expandable blocks that it has cached.
    """
    # The other allocators have no such segments, and no snapshot.
    is_native = torch.cuda.get_allocator_backend() == "native"
    settings = torch.cuda.memory._snapshot()["allocator_settings"] if is_native else {}
    if not settings.get(EXPANDABLE):
        yield
        return
    # torch resets each option that it is not given, so the others are passed again.
    options = [option.strip() for option in settings["PYTORCH_CUDA_ALLOC_CONF"].split(",")]
    others = [option for option in options if option and not option.startswith(EXPANDABLE)]
    torch._C._accelerator_setAllocatorSettings(",".join([*others, f"{EXPANDABLE}:False"]))
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(",".join([*others, f"{EXPANDABLE}:True"]))
