"""The Pallas backend on torch tensors: share the memory with JAX, run, and take it back."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import torch

from altkv import pallas_kernels
from altkv.backends import Move, Tracker
from altkv.backends.slots import CPU, AnySlots, HostSlots, expand
from altkv.backends.tracking import TwoPassTracker
from altkv.backends.watch import check_copy_allowed, record
from altkv.bridge import dlpack
from altkv.bridge.pages import BITS, PageCopy, page_batches
from altkv.bridge.views import strides_of
from altkv.core.formats import dtype_name
from altkv.core.layout import Conversion, Region, Slots
from altkv.errors import AltKVError
from altkv.pallas_kernels import ArrayAddress, Buffer, Cast, Chip, chip_of

INTERPRETER_TOKENS = 256  # in each launch of a write, so that it has one length


class SharedRegions:
    """Regions and their slots, as JAX sees them: the memory itself if it can, else some pages.

    Regions that JAX holds already, as in a transfer to or from a `JaxCache`, pass through.

    JAX compiles for the size of each array. New tokens, staging and what `read` returns all have
    blocks of one token and sizes that keep changing, so Mosaic GPU is given those by address.

    Args:
        writing: Whether a kernel will write to the regions. If so, call `take_back` after it.
        num_slots: If given, slots from this one on are to be skipped.

    Attributes:
        regions, slots: What to give the kernel.
        copied_bytes: The size of the pages that had to be copied, or 0.

    Raises:
        AltKVError: While a CUDA graph is captured, or if a copy is needed and forbidden.
    """

    def __init__(
        self,
        regions: Sequence[Region[Any]],
        slots: AnySlots,
        *,
        writing: bool,
        num_slots: int | None = None,
    ) -> None:
        self.regions = regions
        self.slots = slots
        self.copied_bytes = 0
        self._pages: PageCopy | None = None
        self._shared: dict[int, tuple[torch.Tensor, Buffer]] = {}  # by allocation
        self._writing = writing
        first = regions[0].memories[0]
        if isinstance(first, Buffer):
            return
        if first.is_cuda and torch.cuda.is_current_stream_capturing():
            raise AltKVError("a CUDA graph cannot capture JAX's work: use the triton backend")
        if _chip(first) == "gpu" and regions[0].strides.token.size == 1:
            anchor = self._buffer(first.new_empty(1))
            anchor.by_address = True
            self.regions = [_by_address(region, anchor) for region in regions]
            return
        if reason := _why_copy(regions, writing):
            check_copy_allowed(reason)
            listed = expand(slots, first.device).long()
            if num_slots is not None:
                listed = torch.where(listed < num_slots, listed, -1)
            self._pages = PageCopy(regions, listed)
            regions = self._pages.regions
            self.slots = _as_table(self._pages.slots)
            self.copied_bytes = self._pages.nbytes
        self.regions = [self._share(region) for region in regions]

    def take_back(self) -> None:
        """Make what the kernels wrote visible to the owner, and safe to use on its stream."""
        if self._pages:
            self._pages.put_back([dlpack.to_torch(r.memories[0].array) for r in self.regions])
        elif self._shared:
            for tensor, buffer in self._shared.values():
                dlpack.take_back(buffer.array, tensor)
        else:
            jax.block_until_ready([m.array for region in self.regions for m in region.memories])

    def _share(self, region: Region[torch.Tensor]) -> Region[Buffer]:
        pairs = zip(region.memories, region.offsets, strict=True)
        offsets = tuple([int(tensor.storage_offset()) + offset for tensor, offset in pairs])
        return Region(tuple(map(self._buffer, region.memories)), offsets, region.strides)

    def _buffer(self, tensor: torch.Tensor) -> Buffer:
        allocation = tensor.untyped_storage().data_ptr()
        if allocation not in self._shared:
            donated = self._writing and tensor.is_cuda
            self._shared[allocation] = tensor, Buffer(dlpack.to_jax(tensor), _chip(tensor), donated)
        return self._shared[allocation][1]


def write(
    cache: Sequence[Region[torch.Tensor]],
    rows: Sequence[torch.Tensor],
    slots: torch.Tensor,
    *,
    layer: int,
    num_slots: int,
    scales: Sequence[torch.Tensor] | None,
) -> None:
    """`Kernels.write`. It may wait for JAX."""
    one_layer = [region.layer(layer) for region in cache]
    given, stored = rows[0].dtype, cache[0].memories[layer].dtype
    cast = Cast(dtype_name(given), dtype_name(stored)) if scales else None
    # JAX waits for what torch has queued when memory is shared, so any copy is made before that.
    divisors = [scale.reshape(-1).contiguous() for scale in scales or ()]
    chip = _chip(slots)
    lend = _address_of if chip == "gpu" else dlpack.array_of
    copied = 0 if chip == "gpu" else sum(part.nbytes for part in rows if not dlpack.can_share(part))
    if copied:
        check_copy_allowed("the new tokens are not aligned for JAX: allocate them with torch")
        rows = [tensor if dlpack.can_share(tensor) else tensor.clone() for tensor in rows]

    batches = (
        _padded_writes(one_layer, rows, slots, num_slots) if chip == "cpu" else [(rows, slots)]
    )
    for parts, some in batches:
        target = SharedRegions(one_layer, _as_table(some), writing=True, num_slots=num_slots)
        source = SharedRegions(list(map(_tokens_as_blocks, parts)), target.slots, writing=False)
        # JAX would cut int64 to int32 without a word, so the kernel is given both halves.
        listed = torch.as_tensor(target.slots.blocks)
        words = listed.as_strided(some.shape, (1,)).view(torch.int32).view(len(some), -1)
        lowerings = pallas_kernels.write(
            target.regions,
            source.regions,
            lend(words),
            num_slots=num_slots,
            cast=cast,
            scales=list(map(lend, divisors)),
        )
        target.take_back()
        copied += target.copied_bytes
    record("write", lowerings, copied)


def reshard(
    src: Sequence[Region[Any]], dst: Sequence[Region[Any]], conversion: Conversion | None = None
) -> Move:
    """`Kernels.reshard`, for torch's memory or JAX's. A move may wait for JAX."""

    def move(src_slots: AnySlots, dst_slots: AnySlots) -> None:
        batches, copied = [(src_slots, dst_slots)], 0
        first = dst[0].memories[0]
        if isinstance(first, torch.Tensor) and _chip(first) == "cpu":
            sources, targets = expand(src_slots, CPU), expand(dst_slots, CPU)
            shares = page_batches(dst, targets)
            batches = [(_as_table(sources[some]), _as_table(targets[some])) for some in shares]
        for sources_now, targets_now in batches:
            target = SharedRegions(dst, targets_now, writing=True)
            source = SharedRegions(src, sources_now, writing=False)
            lowerings = pallas_kernels.reshard(
                source.regions,
                _on_host(source.slots),
                target.regions,
                _on_host(target.slots),
                conversion,
            )
            target.take_back()
            copied += source.copied_bytes + target.copied_bytes
        record("reshard", lowerings, copied)

    return move


def tracker(device: torch.device) -> Tracker:
    """`Kernels.tracker`."""
    return TwoPassTracker(reshard, device)


def _chip(tensor: torch.Tensor) -> Chip:
    return chip_of(dlpack.jax_device(tensor.device))


def _padded_writes(
    cache: Sequence[Region[torch.Tensor]],
    rows: Sequence[torch.Tensor],
    slots: torch.Tensor,
    num_slots: int,
) -> Iterator[tuple[Sequence[torch.Tensor], torch.Tensor]]:
    """Cut a write into some of one size, whose pages fit a copy of one size."""
    slots = slots.long()
    for batch in page_batches(cache, torch.where(slots < num_slots, slots, -1)):
        for some in batch.split(INTERPRETER_TOKENS):
            extra = (0, INTERPRETER_TOKENS - len(some))
            padded = torch.nn.functional.pad(some, extra)  # the first token again, and skipped
            parts = [part.detach().view(BITS[part.itemsize])[padded].contiguous() for part in rows]
            yield parts, torch.nn.functional.pad(slots[some], extra, value=-1)


def _why_copy(regions: Sequence[Region[torch.Tensor]], writing: bool) -> str | None:
    """Return why JAX cannot use these regions in place, or None if it can."""
    if writing and not regions[0].memories[0].is_cuda:
        return "JAX cannot write to torch's memory on the CPU: use another backend, or a JaxCache"
    if not all(dlpack.can_share(memory) for region in regions for memory in region.memories):
        return "the cache's allocation is not aligned for JAX: allocate it with torch"
    return None


def _by_address(region: Region[torch.Tensor], anchor: Buffer) -> Region[Buffer]:
    pairs = zip(region.memories, region.offsets, strict=True)
    offsets = tuple([tensor.data_ptr() // tensor.itemsize + offset for tensor, offset in pairs])
    return Region((anchor,) * len(offsets), offsets, region.strides)


def _address_of(tensor: torch.Tensor) -> ArrayAddress:
    return ArrayAddress(tensor.data_ptr(), tuple(tensor.shape))


def _tokens_as_blocks(rows: torch.Tensor) -> Region[torch.Tensor]:
    blocks = rows.detach()[:, None]
    strides = strides_of(blocks.shape, blocks.stride(), "BNHD")
    # A lone token keeps its stride, so that it needs no kernel of its own.
    return Region((blocks,), (0,), replace(strides, block=rows.stride(0)))


def _as_table(slots: torch.Tensor) -> AnySlots:
    return Slots(slots, 1, range(len(slots)))


def _on_host(slots: AnySlots) -> HostSlots:
    blocks = slots.blocks.cpu() if isinstance(slots.blocks, torch.Tensor) else slots.blocks
    return Slots(np.asarray(blocks, np.int64), slots.block_size, slots.tokens)
