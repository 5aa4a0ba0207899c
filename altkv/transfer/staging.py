"""A rank's staging memory: kernels between it and the cache, on a CUDA stream of their own."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch

from altkv.backends import Regions, kernels
from altkv.cache import allocate_bytes, dense_regions, torch_dtype
from altkv.checksum import MODULUS, checksum
from altkv.errors import AltKVError, check_int
from altkv.layout import Shape
from altkv.mixed import Sectioned
from altkv.ops import clearer
from altkv.slots import HostSlots, first_slots
from altkv.spec import Holding
from altkv.tables import Place
from altkv.transfer.handshake import Wire
from altkv.transfer.pool import Slot
from altkv.wires import STAGING_BYTES

UNIT_BYTES = 1024


class Pending(Protocol):
    def passed(self) -> bool:
        """Whether the work is done. It never waits."""

    def checksum(self) -> int:
        """Of the chunk, once the work is done. It is 0 on a wire that has none."""


class Fence:
    """A point in the current stream of a device. On the CPU, work is done when it returns."""

    def __init__(self, device: torch.device, total: torch.Tensor | None = None) -> None:
        self._event, self._total = None, total
        if device.type == "cuda":
            self._total = None if total is None else total.to("cpu", non_blocking=True)
            stream = torch.cuda.current_stream(device)
            # Even on an idle stream, an event has to wait for this process's turn on the GPU.
            self._event = None if stream.query() else stream.record_event()

    def passed(self) -> bool:
        return self._event is None or bool(self._event.query())

    def checksum(self) -> int:
        return 0 if self._total is None else int(self._total) % MODULUS


_reserved: list[torch.Tensor] = []


def reserve_staging(device: torch.device, size: int) -> None:
    """Set a pool aside for a later `Staging`, before an engine takes all the memory there is."""
    _reserved.append(_allocate(device, _pool_bytes(device, size)))


def _pool_bytes(device: torch.device, size: int | None) -> int:
    size = STAGING_BYTES[device.type] if size is None else size
    return check_int("staging_bytes", size, UNIT_BYTES, 1 << 40) // UNIT_BYTES * UNIT_BYTES


def _allocate(device: torch.device, size: int) -> torch.Tensor:
    remedy = "lower staging_bytes, or leave more memory outside the KV cache"
    return allocate_bytes(size, device, remedy=remedy)


def _take(device: torch.device, size: int) -> torch.Tensor:
    for index, memory in enumerate(_reserved):
        if memory.device == device and len(memory) == size:
            return _reserved.pop(index)
    return _allocate(device, size)


class Staging:
    def __init__(
        self, cache: Sectioned, device: torch.device, size: int | None, backend: str | None
    ) -> None:
        self.cache, self.device, self._backend = cache, device, backend
        self._kernels = kernels(backend, device)
        self.memory = memory = _take(device, _pool_bytes(device, size))
        self.gpu: int | None = device.index if memory.is_cuda else None
        # Triton sums what it moves. For the others, the checksum is a second pass over the slot.
        self._summing = getattr(self._kernels, "summing_reshard", None)
        self._prepared: WeakKeyDictionary[Wire, tuple[Regions, Any]] = WeakKeyDictionary()
        self._clearers: dict[Holding, Callable[[HostSlots], None]] = {}
        if memory.is_cuda:
            torch.cuda.current_stream(device).synchronize()  # zeroed before a peer writes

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

    def pack(self, wire: Wire, slot: Slot, slots: HostSlots, *, seed: int, first: int) -> Pending:
        """`seed` and `first`, the first token's ordinal on the wire, enter into the checksum."""
        return self._move(wire, slot, slots, seed, first, packing=True)

    def unpack(self, wire: Wire, slot: Slot, slots: HostSlots, *, seed: int, first: int) -> Pending:
        return self._move(wire, slot, slots, seed, first, packing=False)

    def clear(self, places: Sequence[Place]) -> Pending:
        for section, slots, share in places:
            if (clear := self._clearers.get(share)) is None:
                clear = clearer(self.cache.caches[section], share, self._backend)
                self._clearers[share] = clear
            clear(slots)
        return Fence(self.device)

    def serve(self, cache: Any, until: Future[Any] | None) -> Any:
        raise AltKVError("serve() is for a JaxCache: a PagedCache moves in the background")

    def close(self) -> None:
        """Start no more kernels. Here only the transfer thread starts any, and it is ending."""

    def _move(
        self, wire: Wire, slot: Slot, cache_slots: HostSlots, seed: int, first: int, packing: bool
    ) -> Pending:
        if (prepared := self._prepared.get(wire)) is None:
            prepared = self._prepared[wire] = self._prepare(wire, packing)
        chunk, move = prepared
        staged, total = first_slots(slot.tokens.stop)[slot.tokens.start :], None
        slots = (cache_slots, staged) if packing else (staged, cache_slots)
        if wire.checksum and self._summing:
            total = move(*slots, seed, first)
        else:
            move(*slots)
            if wire.checksum:  # after the move, so that bytes which change in an unpack cannot pass
                total = checksum(chunk, slot.tokens, seed=seed, first_token=first)
        return Fence(self.device, total)

    def _prepare(self, wire: Wire, packing: bool) -> tuple[Regions, Any]:
        """The whole pool as one long chunk, and the kernels between that and the cache."""
        match, share = wire.lane.match, wire.lane.share
        sizes = len(share.layers), len(self.memory) // wire.token_bytes, len(share.heads), 1
        shape = Shape(*sizes, match.wire.widths, match.wire.itemsize)
        chunk = dense_regions(self.memory.view(torch_dtype(match.wire.dtype)), wire.layout, shape)
        cache = self.cache.caches[match.source if packing else match.target].select(share)
        ends = (cache, chunk) if packing else (chunk, cache)
        conversion = wire.conversion if packing == wire.narrowed else None
        if wire.checksum and self._summing:
            return chunk, self._summing(*ends, conversion, packing=packing)
        return chunk, self._kernels.reshard(ends[0], ends[1], conversion)
