"""A rank's staging memory, and the kernels that move chunks between it and the cache."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy as np
import torch

from altkv.backends import Pending, Regions, TrackedMove, Tracker, check_jax_backend, kernels
from altkv.backends.slots import HostSlots, dense_slots
from altkv.backends.tracking import Fence
from altkv.cache.base import Cache, SectionedCache, check_cache, dense_regions
from altkv.cache.paged import torch_dtype
from altkv.cache.tables import Place, Table
from altkv.core.layout import Axis, Region, Shape, Slots, Strides
from altkv.core.spec import Shard
from altkv.transfer.data.memory import StagingMemory, pinned_bytes, staging_tensor
from altkv.transfer.protocol.allocator import Extent
from altkv.transfer.protocol.handshake import NegotiatedFormat


class Launcher(Protocol):
    """Decides which thread launches an endpoint's kernels. They start in the order given."""

    def launch(self, start: Callable[[], Pending]) -> Pending:
        """Have `start` called, now or later, and return the state of the work that it starts."""

    def close(self) -> None:
        """Start nothing that is still waiting. Any thread may call this."""


class InlineLauncher:
    """Launches at once, on the transfer thread. It suits memory that is changed in place."""

    def launch(self, start: Callable[[], Pending]) -> Pending:
        return start()

    def close(self) -> None:
        """Nothing is ever waiting."""


class Staging:
    """The memory that NIXL reads and writes, with the kernels that fill and empty it.

    It is made on the caller's thread. After that only the transfer thread uses it, but for
    `launcher` and `close`. It is in no reference cycle, so dropping it frees the cache at once.
    Only Triton's interpreter and JAX may keep memory that they were given until a collection.

    Args:
        size: An endpoint's `staging_bytes`.
        backend: The kernels' name, or None for the device's default.
        launcher: Left out, kernels are launched by the thread that asks for them.
        tracker: Left out, it is the backend's.

    Attributes:
        memory: The staging bytes, on the cache's device.
        gpu: That device's index, or None on the CPU.
        host: The host staging, once `host_memory` has made it.
        always_through_host: Whether `size` asks for it with every peer.
    """

    def __init__(
        self,
        cache: SectionedCache,
        device: torch.device,
        size: int | StagingMemory | None,
        backend: str | None,
        launcher: Launcher | None = None,
        tracker: Tracker | None = None,
    ) -> None:
        backend_kernels = kernels(backend, device)
        self.cache = cache
        self.device = device
        self.memory = staging_tensor(device, size)
        self.gpu: int | None = device.index if self.memory.is_cuda else None
        self.host: torch.Tensor | None = None
        self.always_through_host = isinstance(size, StagingMemory) and size.through_host
        self._tracker = tracker or backend_kernels.tracker(device)
        self._moves = _PreparedMoves(cache, self.memory, self._tracker)
        self.launcher = launcher or InlineLauncher()
        if self.memory.is_cuda:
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

    def host_memory(self) -> torch.Tensor:
        """Return the host staging: pinned memory in which each extent has the same place."""
        if self.host is None:
            self.host = pinned_bytes(len(self.memory), self.device)
        return self.host

    def pack(
        self,
        chunk_format: NegotiatedFormat,
        extent: Extent,
        slots: HostSlots,
        *,
        seed: int,
        first: int,
        to_host: bool = False,
    ) -> Pending:
        """Start to copy the cache's `slots` into `extent`, as one chunk.

        Args:
            seed: The request's seed for the checksum.
            first: The ordinal of the chunk's first token among those that go in this format,
                which also enters into the checksum.
            to_host: Whether to copy the chunk on, to the same extent of the host staging.
        """
        start = partial(self._moves.pack, chunk_format, extent, slots, seed, first)
        if to_host:
            start = partial(_pack_to_host, start, *self._both_copies(extent))
        return self.launcher.launch(start)

    def unpack(
        self,
        chunk_format: NegotiatedFormat,
        extent: Extent,
        slots: HostSlots,
        *,
        seed: int,
        first: int,
        from_host: bool = False,
    ) -> Pending:
        """Start to copy the chunk in `extent` into the cache's `slots`. See `pack`.

        Any slots beyond the chunk's tokens are zeroed.
        """
        start = partial(self._moves.unpack, chunk_format, extent, slots, seed, first)
        if from_host:
            start = partial(_unpack_from_host, start, *self._both_copies(extent))
        return self.launcher.launch(start)

    def together(self, starts: Sequence[Callable[[], Pending]]) -> Pending:
        """Call each of `starts`, which pack or unpack a bundle, with the least work on the host.

        None may be `to_host`, as its copy would not wait for its kernel.
        """
        return self._tracker.together(starts)

    def clear(self, places: Sequence[Place]) -> Pending:
        """Start to zero some places in the cache, of which there is at least one."""
        return self.launcher.launch(partial(self._moves.clear, places))

    def warm(self, chunk_formats: Sequence[NegotiatedFormat], *, packing: bool) -> None:
        """Compile the kernels that chunks in these formats will need, if the backend can."""
        if not self._tracker.compiles_ahead:
            return
        for chunk_format in chunk_formats:
            overlap = chunk_format.overlap
            section = overlap.match.source if packing else overlap.match.target
            table = Table.empty(self.cache.sections[section])
            no_slots = table.slots(overlap.stripes, range(0))
            no_bytes = Extent(0, 0, chunk_format.token_bytes, 0)
            move = self._moves.pack if packing else self._moves.unpack
            self.launcher.launch(partial(move, chunk_format, no_bytes, no_slots, 0, 0))
            if packing:
                continue
            # A receiver also zeroes the rest of the last block, and what has left a window.
            if table.section.retention.counts_tokens:
                self.clear([Place(section, table.tail, self.cache.held_sections[section].holding)])
            if overlap.match.src.retention.drops_tokens:
                self.clear([Place(section, no_slots, overlap.shard)])

    def close(self) -> None:
        """Start no kernel that is still waiting for `serve`."""
        self.launcher.close()

    def _both_copies(self, extent: Extent) -> tuple[torch.Tensor, torch.Tensor]:
        span = slice(extent.start, extent.stop)
        return self.memory[span], self.host_memory()[span]


class _PackedToHost(NamedTuple):
    packing: Pending
    copying: Pending

    def done(self) -> bool:
        return self.copying.done() and self.packing.done()

    def checksum(self) -> int:
        return self.packing.checksum()


def _pack_to_host(pack: Callable[[], Pending], staged: torch.Tensor, host: torch.Tensor) -> Pending:
    """The copy engine takes the chunk out, so a slow bus keeps no kernel on the GPU."""
    packing = pack()
    host.copy_(staged, non_blocking=True)
    return _PackedToHost(packing, Fence(staged.device))


def _unpack_from_host(
    unpack: Callable[[], Pending], staged: torch.Tensor, host: torch.Tensor
) -> Pending:
    staged.copy_(host, non_blocking=True)
    return unpack()


def make_staging(
    cache: Any, size: int | StagingMemory | None, backend: str | None, patience: float
) -> Staging:
    """Make the staging for any kind of cache, with the launcher that suits it.

    Args:
        patience: The seconds for which a `JaxCache`'s kernel may wait for a call of `serve`.

    Raises:
        AltKVError: If `cache` is no cache, `backend` cannot run on it, or memory is short.
    """
    check_cache("cache", cache)
    if cache.framework == "torch":
        return Staging(cache, cache.device, size, backend)
    from altkv.transfer.data.jax_launcher import JaxLauncher

    check_jax_backend(backend)
    launcher = JaxLauncher(cache, patience)
    return Staging(launcher.cache, launcher.device, size, "pallas", launcher, launcher.tracker())


class _PreparedMoves:
    """The moves between one cache and its staging, each prepared when it is first needed.

    Only the thread that launches kernels uses it. A launcher holds it for as long as a kernel
    waits, so it must not refer to the launcher or to the `Staging`.
    """

    def __init__(self, cache: SectionedCache, memory: torch.Tensor, tracker: Tracker) -> None:
        self._cache = cache
        self._memory = memory
        self._tracker = tracker
        # A format belongs to one connection, and its moves go when that does.
        self._packs: WeakKeyDictionary[NegotiatedFormat, TrackedMove] = WeakKeyDictionary()
        self._unpacks: WeakKeyDictionary[NegotiatedFormat, TrackedMove] = WeakKeyDictionary()
        self._clears: dict[tuple[int, Shard], TrackedMove] = {}
        self._memory_moves = cache.check_memory()

    def pack(
        self,
        chunk_format: NegotiatedFormat,
        extent: Extent,
        slots: HostSlots,
        seed: int,
        first: int,
    ) -> Pending:
        self._forget_if_moved()
        move = self._packs.get(chunk_format)
        if move is None:
            overlap = chunk_format.overlap
            move = self._packs[chunk_format] = self._tracker.reshard(
                self._cache.held_sections[overlap.match.source].select(overlap.shard),
                self._as_one_chunk(chunk_format),
                chunk_format.conversion if chunk_format.narrowed else None,
                summed="dst" if chunk_format.checksum else None,
            )
        return move(slots, dense_slots(extent.tokens), seed, first)

    def unpack(
        self,
        chunk_format: NegotiatedFormat,
        extent: Extent,
        slots: HostSlots,
        seed: int,
        first: int,
    ) -> Pending:
        self._forget_if_moved()
        overlap = chunk_format.overlap
        count = len(extent.tokens)
        if len(slots) > count and not self._tracker.pads:
            self.clear([Place(overlap.match.target, slots[count:], overlap.shard)])
            slots = slots[:count]
        move = self._unpacks.get(chunk_format)
        if move is None:
            move = self._unpacks[chunk_format] = self._tracker.reshard(
                self._as_one_chunk(chunk_format),
                self._cache.held_sections[overlap.match.target].select(overlap.shard),
                None if chunk_format.narrowed else chunk_format.conversion,
                summed="src" if chunk_format.checksum else None,
            )
        return move(dense_slots(extent.tokens), slots, seed, first)

    def clear(self, places: Sequence[Place]) -> Pending:
        self._forget_if_moved()
        for section, slots, shard in places:
            move = self._clears.get((section, shard))
            if move is None:
                cache = self._cache.held_sections[section]
                move = self._clears[section, shard] = self._tracker.reshard(
                    _zeros(cache, shard, self._memory.device),
                    cache.select(shard),
                    None,
                    summed=None,
                )
            always_slot_0 = Slots(np.zeros(len(slots), np.int64), 1, range(len(slots)))
            pending = move(always_slot_0, slots, 0, 0)
        return pending  # the moves share a stream, so the last is done only when all are

    def _forget_if_moved(self) -> None:
        """A prepared move holds addresses, which are void once the cache's memory has moved."""
        moves = self._cache.check_memory()
        if moves != self._memory_moves:
            self._memory_moves = moves
            for prepared in (self._packs, self._unpacks, self._clears):
                prepared.clear()

    def _as_one_chunk(self, chunk_format: NegotiatedFormat) -> Regions:
        """See all of staging as one long chunk, so that one move serves every extent."""
        spec = chunk_format.overlap.match.wire_spec
        shard = chunk_format.overlap.shard
        shape = Shape(
            layers=len(shard.layers),
            blocks=len(self._memory) // chunk_format.token_bytes,
            heads=len(shard.heads),
            block_size=1,
            widths=spec.widths,
            itemsize=spec.itemsize,
        )
        return dense_regions(self._memory.view(torch_dtype(spec.dtype)), chunk_format.layout, shape)


def _zeros(cache: Cache[Any], shard: Shard, device: torch.device) -> Regions:
    """Return one row of zeros, seen as every layer and head of `shard`."""
    zeros = torch.zeros(max(cache.spec.widths), dtype=torch_dtype(cache.spec.dtype), device=device)
    layers = len(shard.layers)
    heads = Axis(len(shard.heads), stride=0)
    return [
        Region(
            memories=(zeros,) * layers,
            offsets=(0,) * layers,
            strides=Strides(block=0, token=Axis(1, stride=0), head=heads, channel=Axis(width, 1)),
        )
        for width in cache.spec.widths
    ]
