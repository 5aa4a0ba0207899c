"""A rank's staging slots: kernels between them and the cache, on a CUDA stream of their own."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, Protocol

import torch

from altkv.backends import Move, kernels
from altkv.cache import PlacedCache, allocate_bytes, dense_regions
from altkv.errors import AltKVError, check_int
from altkv.ops import clear
from altkv.slots import HostSlots, first_slots
from altkv.transfer.handshake import Wire

# Enough to pack, write and unpack at once. On an H100 a chunk has a fixed cost of a few tenths of
# a millisecond, so slots are few and large.
NUM_SLOTS = 4
DEFAULT_BYTES = {"cuda": 512 << 20, "cpu": 32 << 20}
SLOT_ALIGNMENT = 256


class Pending(Protocol):
    def passed(self) -> bool:
        """Whether the work is done. It never waits."""


class Fence:
    """A point in the current stream of a device. On the CPU, work is done when it returns."""

    def __init__(self, device: torch.device) -> None:
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.current_stream(device).record_event()

    def passed(self) -> bool:
        return self._event is None or bool(self._event.query())


_reserved: list[torch.Tensor] = []


def reserve_staging(device: torch.device, size: int) -> None:
    """Set a pool aside for a later `Staging`, before an engine takes all the memory there is."""
    _reserved.append(_allocate(device, _pool_bytes(device, size)))


def _pool_bytes(device: torch.device, size: int | None) -> int:
    unit = NUM_SLOTS * SLOT_ALIGNMENT
    size = DEFAULT_BYTES[device.type] if size is None else size
    return check_int("staging_bytes", size, unit, 1 << 40) // unit * unit


def _allocate(device: torch.device, size: int) -> torch.Tensor:
    remedy = "lower staging_bytes, or leave more memory outside the KV cache"
    return allocate_bytes(size, device, remedy=remedy)


def _take(device: torch.device, size: int) -> torch.Tensor:
    for index, memory in enumerate(_reserved):
        if memory.device == device and len(memory) == size:
            return _reserved.pop(index)
    return _allocate(device, size)


class Staging:
    def __init__(self, cache: PlacedCache[Any], size: int | None, backend: str | None) -> None:
        self.cache, self._backend = cache, backend
        self._kernels = kernels(backend, cache.device)
        self.memory = memory = _take(cache.device, _pool_bytes(cache.device, size))
        self.slots = memory.view(NUM_SLOTS, -1).unbind()
        self.slot_bytes = len(self.slots[0])
        self.gpu: int | None = cache.device.index if memory.is_cuda else None
        self._moves: dict[tuple[Wire, int, bool], Move] = {}
        if memory.is_cuda:
            torch.cuda.current_stream(cache.device).synchronize()  # zeroed before a peer writes

    @contextlib.contextmanager
    def own_stream(self) -> Iterator[None]:
        """Give the calling thread a stream for these kernels, and drain it on the way out."""
        if self.gpu is None:
            yield
            return
        torch.cuda.set_device(self.gpu)
        stream = torch.cuda.Stream(priority=-1)
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            stream.synchronize()

    def pack(self, wire: Wire, slot: int, cache_slots: HostSlots) -> Pending:
        self._move(wire, slot, packing=True)(cache_slots, first_slots(len(cache_slots)))
        return Fence(self.cache.device)

    def unpack(self, wire: Wire, slot: int, cache_slots: HostSlots, *, tail: HostSlots) -> Pending:
        self._move(wire, slot, packing=False)(first_slots(len(cache_slots)), cache_slots)
        clear(self.cache, tail, backend=self._backend)
        return Fence(self.cache.device)

    def serve(self, cache: Any, until: Future[Any] | None) -> Any:
        raise AltKVError("serve() is for a JaxCache: a PagedCache moves in the background")

    def close(self) -> None:
        """Start no more kernels. Here only the transfer thread starts any, and it is ending."""

    def _move(self, wire: Wire, slot: int, *, packing: bool) -> Move:
        if (move := self._moves.get((wire, slot, packing))) is None:
            cache = self.cache.select(wire.share)
            chunk = dense_regions(self.slots[slot].view(self.cache.dtype), wire.layout, wire.shape)
            src, dst = (cache, chunk) if packing else (chunk, cache)
            move = self._moves[wire, slot, packing] = self._kernels.reshard(src, dst)
        return move
