"""A rank's staging memory: kernels between it and the cache, on a CUDA stream of their own."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Protocol, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import torch

from altkv.backends import Regions, kernels
from altkv.backends.checksum import checksum
from altkv.backends.slots import dense_slots
from altkv.cache.indices import HostSlots
from altkv.cache.mixed import TORCH_HELD, Sectioned
from altkv.cache.paged import PlacedCache, dense_regions, torch_dtype
from altkv.cache.tables import Place, Table
from altkv.core.checksum import MODULUS
from altkv.core.layout import Axis, Conversion, Region, Shape, Slots, Strides
from altkv.core.spec import Shard
from altkv.errors import AltKVError
from altkv.transfer.data.memory import StagingMemory, staging_tensor
from altkv.transfer.protocol.allocator import Extent
from altkv.transfer.protocol.handshake import NegotiatedFormat


class Pending(Protocol):
    def done(self) -> bool:
        """Whether the work is done. It never waits."""

    def checksum(self) -> int:
        """Of the chunk, once the work is done. It is 0 on a wire that has none."""


# From some slots to others, with the checksum's seed and the first token's ordinal.
Mover: TypeAlias = Callable[[HostSlots, HostSlots, int, int], Pending]


class Fence:
    """A point in the current stream of a device. On the CPU, work is done when it returns."""

    def __init__(self, device: torch.device, total: torch.Tensor | None = None) -> None:
        self._event, self._total = None, total
        if device.type == "cuda":
            self._total = None if total is None else total.to("cpu", non_blocking=True)
            stream = _stream(device, torch._C._cuda_getCurrentRawStream(device.index))
            # Even on an idle stream, an event has to wait for this process's turn on the GPU.
            self._event = None if stream.query() else stream.record_event()

    def done(self) -> bool:
        return self._event is None or bool(self._event.query())

    def checksum(self) -> int:
        return 0 if self._total is None else int(self._total) % MODULUS


@functools.lru_cache(maxsize=64)
def _stream(device: torch.device, handle: int) -> torch.cuda.Stream:
    """The current stream, which has that handle. torch is slow to make the object."""
    return torch.cuda.current_stream(device)


class Staging:
    def __init__(
        self,
        cache: Sectioned,
        device: torch.device,
        size: int | StagingMemory | None,
        backend: str | None,
    ) -> None:
        self.cache, self.device = cache, device
        self._kernels: Any = kernels(backend, device)
        self.memory = memory = staging_tensor(device, size)
        self.gpu: int | None = device.index if memory.is_cuda else None
        # Triton sums what it moves, and tells the host when it is done.
        self._courier = (
            self._kernels.PinnedArgsPool(device)
            if hasattr(self._kernels, "PinnedArgsPool")
            else None
        )
        self._movers: WeakKeyDictionary[NegotiatedFormat, Mover] = WeakKeyDictionary()
        self._clearers: dict[tuple[int, Shard], Mover] = {}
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

    def pack(
        self,
        chunk_format: NegotiatedFormat,
        extent: Extent,
        slots: HostSlots,
        *,
        seed: int,
        first: int,
    ) -> Pending:
        """`seed` and `first`, the first token's ordinal on the wire, enter into the checksum."""
        return self._move(chunk_format, extent, slots, seed, first, packing=True)

    def unpack(
        self,
        chunk_format: NegotiatedFormat,
        extent: Extent,
        slots: HostSlots,
        *,
        seed: int,
        first: int,
    ) -> Pending:
        return self._move(chunk_format, extent, slots, seed, first, packing=False)

    def clear(self, places: Sequence[Place]) -> Pending:
        """Zero some places, of which there is at least one."""
        for section, slots, shard in places:
            if (clear := self._clearers.get((section, shard))) is None:
                cache = self.cache.caches[section]
                clear = self._mover(_zeros(cache, shard), cache.select(shard), None, None)
                self._clearers[section, shard] = clear
            pending = clear(
                Slots(np.zeros(len(slots), np.int64), 1, range(len(slots))), slots, 0, 0
            )
        return pending

    def warm(self, chunk_formats: Sequence[NegotiatedFormat], *, packing: bool) -> None:
        """Compile the Triton kernels that chunks on these wires will need, by moving no tokens."""
        if self.gpu is None or not self._courier:
            return
        for chunk_format in chunk_formats:
            overlap, number = (
                chunk_format.overlap,
                chunk_format.overlap.match.source if packing else chunk_format.overlap.match.target,
            )
            table = Table.empty(self.cache.sections[number])
            slots = table.slots(overlap.stripes, range(0))
            self._move(
                chunk_format, Extent(0, 0, chunk_format.token_bytes, 0), slots, 0, 0, packing
            )
            if not packing and not table.section.state:
                self.clear([Place(number, table.tail, self.cache.caches[number].holding)])
            if not packing and overlap.match.src.spec.window:
                self.clear([Place(number, slots, overlap.shard)])

    def serve(self, cache: Any, until: Future[Any] | None) -> Any:
        raise AltKVError("serve() is for a JaxCache: any other cache moves in the background")

    def close(self) -> None:
        """Start no more kernels. Here only the transfer thread starts any, and it is ending."""

    def _move(
        self,
        chunk_format: NegotiatedFormat,
        extent: Extent,
        slots: HostSlots,
        seed: int,
        first: int,
        packing: bool,
    ) -> Pending:
        if (move := self._movers.get(chunk_format)) is None:
            move = self._movers[chunk_format] = self._prepare(chunk_format, packing)
        staged = dense_slots(extent.tokens)
        return move(slots, staged, seed, first) if packing else move(staged, slots, seed, first)

    def _prepare(self, chunk_format: NegotiatedFormat, packing: bool) -> Mover:
        """The kernels between the cache and the whole pool, seen as one long chunk."""
        match, shard = chunk_format.overlap.match, chunk_format.overlap.shard
        sizes = len(shard.layers), len(self.memory) // chunk_format.token_bytes, len(shard.heads), 1
        shape = Shape(*sizes, match.wire_spec.widths, match.wire_spec.itemsize)
        chunk = dense_regions(
            self.memory.view(torch_dtype(match.wire_spec.dtype)), chunk_format.layout, shape
        )
        cache = self.cache.caches[match.source if packing else match.target].select(shard)
        conversion = chunk_format.conversion if packing == chunk_format.narrowed else None
        if packing:
            return self._mover(cache, chunk, conversion, "dst" if chunk_format.checksum else None)
        return self._mover(chunk, cache, conversion, "src" if chunk_format.checksum else None)

    def _mover(
        self, src: Regions, dst: Regions, conversion: Conversion | None, summed: str | None
    ) -> Mover:
        if self._courier:
            tracked: Mover = self._kernels.tracked_reshard(
                src, dst, conversion, self._courier, summed=summed
            )
            return tracked
        reshard, device = self._kernels.reshard(src, dst, conversion), self.device

        def move(src_slots: HostSlots, dst_slots: HostSlots, seed: int, first: int) -> Pending:
            reshard(src_slots, dst_slots)
            if not summed:
                return Fence(device)
            # After the move, so that bytes which change in an unpack cannot pass.
            chunk, staged = (src, src_slots) if summed == "src" else (dst, dst_slots)
            return Fence(device, checksum(chunk, staged.tokens, seed=seed, first_token=first))

        return move


def make_staging(
    cache: Any, size: int | StagingMemory | None, backend: str | None, patience: float
) -> Staging:
    sectioned = Sectioned(cache)
    if isinstance(cache, TORCH_HELD):
        return Staging(sectioned, cache.device, size, backend)
    from altkv.transfer.data.jax_launcher import JaxStaging

    return JaxStaging(cache, size, backend, patience)


def _zeros(cache: PlacedCache[Any], shard: Shard) -> Regions:
    """One row of zeros, seen as every slot of `share`."""
    zeros = torch.zeros(max(cache.spec.widths), dtype=cache.dtype, device=cache.device)
    layers, heads = len(shard.layers), Axis(len(shard.heads), 0)
    return [
        Region((zeros,) * layers, (0,) * layers, Strides(0, Axis(1, 0), heads, Axis(width, 1)))
        for width in cache.spec.widths
    ]
