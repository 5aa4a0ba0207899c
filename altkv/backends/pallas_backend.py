"""The Pallas backend on torch tensors: share the memory with JAX, run, and take it back."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch

from altkv import pallas_kernels
from altkv.backends import Move, Tracker
from altkv.backends.slots import CPU, AnySlots, expand
from altkv.backends.tracking import TwoPassTracker
from altkv.backends.watch import check_copy_allowed, record
from altkv.bridge import dlpack
from altkv.bridge.pages import PageCopy
from altkv.bridge.views import strides_of
from altkv.core.formats import dtype_name
from altkv.core.layout import Conversion, Region
from altkv.errors import AltKVError
from altkv.pallas_kernels import Buffer, Cast, chip_of


class SharedRegions:
    """Regions and their slots, as JAX sees them: the memory itself if it can, else some pages.

    Regions that JAX holds already, as in a transfer to or from a `JaxCache`, pass through.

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
        slots: torch.Tensor,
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
        if reason := _why_copy(regions, writing):
            check_copy_allowed(reason)
            slots = slots.to(first.device, torch.int64)
            if num_slots is not None:
                slots = torch.where(slots < num_slots, slots, -1)
            self._pages = PageCopy(regions, slots)
            regions = self._pages.regions
            self.slots = self._pages.slots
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
        buffers, offsets = [], []
        for tensor, offset in zip(region.memories, region.offsets, strict=True):
            allocation = tensor.untyped_storage().data_ptr()
            if allocation not in self._shared:
                array = dlpack.to_jax(tensor)
                chip = chip_of(dlpack.jax_device(tensor.device))
                donated = self._writing and tensor.is_cuda
                self._shared[allocation] = tensor, Buffer(array, chip, donated)
            buffers.append(self._shared[allocation][1])
            offsets.append(int(tensor.storage_offset()) + offset)
        return Region(tuple(buffers), tuple(offsets), region.strides)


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
    target = SharedRegions(one_layer, slots, writing=True, num_slots=num_slots)
    copied = sum(tensor.nbytes for tensor in rows if not dlpack.can_share(tensor))
    if copied:
        check_copy_allowed("the new tokens are not aligned for JAX: allocate them with torch")
        rows = [tensor if dlpack.can_share(tensor) else tensor.clone() for tensor in rows]
    source = SharedRegions([_tokens_as_blocks(tensor) for tensor in rows], slots, writing=False)

    # JAX would cut int64 to int32 without a word, so the kernel is given both halves.
    words = target.slots.as_strided(slots.shape, (1,)).view(torch.int32).view(len(slots), -1)
    given, stored = rows[0].dtype, cache[0].memories[layer].dtype
    lowerings = pallas_kernels.write(
        target.regions,
        source.regions,
        dlpack.array_of(words),
        num_slots=num_slots,
        cast=Cast(dtype_name(given), dtype_name(stored)) if scales else None,
        scales=[dlpack.array_of(scale.reshape(-1)) for scale in scales or ()],
    )
    target.take_back()
    record("write", lowerings, copied + target.copied_bytes)


def reshard(
    src: Sequence[Region[Any]], dst: Sequence[Region[Any]], conversion: Conversion | None = None
) -> Move:
    """`Kernels.reshard`, for torch's memory or JAX's. A move may wait for JAX."""

    def move(src_slots: AnySlots, dst_slots: AnySlots) -> None:
        target = SharedRegions(dst, _listed(dst_slots), writing=True)
        source = SharedRegions(src, _listed(src_slots), writing=False)
        lowerings = pallas_kernels.reshard(
            source.regions, _numpy(source.slots), target.regions, _numpy(target.slots), conversion
        )
        target.take_back()
        record("reshard", lowerings, source.copied_bytes + target.copied_bytes)

    return move


def tracker(device: torch.device) -> Tracker:
    """`Kernels.tracker`."""
    return TwoPassTracker(reshard, device)


def _why_copy(regions: Sequence[Region[torch.Tensor]], writing: bool) -> str | None:
    """Return why JAX cannot use these regions in place, or None if it can."""
    if writing and not regions[0].memories[0].is_cuda:
        return "JAX cannot write to torch's memory on the CPU: use another backend, or a JaxCache"
    if not all(dlpack.can_share(memory) for region in regions for memory in region.memories):
        return "the cache's allocation is not aligned for JAX: allocate it with torch"
    return None


def _tokens_as_blocks(rows: torch.Tensor) -> Region[torch.Tensor]:
    blocks = rows.detach()[:, None]
    return Region((blocks,), (0,), strides_of(blocks.shape, blocks.stride(), "BNHD"))


def _listed(slots: AnySlots) -> torch.Tensor:
    """Write every slot out, wherever its block table is."""
    return expand(slots, slots.blocks.device if isinstance(slots.blocks, torch.Tensor) else CPU)


def _numpy(slots: torch.Tensor) -> np.typing.NDArray[np.int64]:
    return slots.cpu().numpy()
