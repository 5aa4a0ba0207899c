"""A region's pages as torch views, and a small copy of some for when JAX cannot use the pool."""

from collections.abc import Sequence

import torch

from altkv.core.layout import Axis, Region, Strides

# Values move as integers of their own size, which keeps every bit pattern.
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
COPY_BYTES = 1 << 20  # about what the smallest `PageCopy` has room for


def page_view(region: Region[torch.Tensor], layer: int) -> torch.Tensor:
    """Return one layer's bits, as `[block, token run, token, head, channel run, channel]`."""
    strides = region.strides
    memory = region.memories[layer]
    memory = memory.view(BITS[memory.element_size()])
    start = int(memory.storage_offset()) + region.offsets[layer]
    dims = [*strides.token.dimensions, (strides.head.size, strides.head.stride)]
    dims += strides.channel.dimensions

    # A region does not count its blocks, so the view takes as many as the storage has room for.
    last = start + sum((size - 1) * stride for size, stride in dims)
    room = memory.untyped_storage().nbytes() // memory.element_size() - 1 - last
    dims.insert(0, (room // strides.block + 1 if strides.block else 1, strides.block))
    sizes, steps = zip(*dims, strict=True)
    return memory.as_strided(sizes, steps, start)


def page_batches(
    regions: Sequence[Region[torch.Tensor]], slots: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """Return the positions of the slots, in batches that each fit the smallest `PageCopy`.

    Negative slots are left out. There is always a batch, though it may be empty.
    """
    positions = (slots >= 0).nonzero()[:, 0]
    blocks, order = (slots[positions] // regions[0].strides.token.size).sort(stable=True)
    batch = blocks.unique(return_inverse=True)[1] // _fewest_pages(regions)
    return tuple(positions[order].split(batch.bincount(minlength=1).tolist()))


class PageCopy:
    """The pages that some slots fall in, as a cache of their own with its axes in the same order.

    Attributes:
        regions: The copy.
        slots: The same slots within the copy. A negative one stays negative.
        nbytes: The size of the pages.
    """

    @torch.inference_mode()
    def __init__(self, regions: Sequence[Region[torch.Tensor]], slots: torch.Tensor) -> None:
        size = regions[0].strides.token.size
        self._blocks = (slots[slots >= 0] // size).unique()
        moved = torch.searchsorted(self._blocks, slots // size) * size + slots % size
        self.slots = torch.where(slots >= 0, moved, slots)
        self._views = [
            [page_view(region, layer) for layer in range(len(region.memories))]
            for region in regions
        ]
        # JAX compiles for each size, so there are few.
        capacity = max(_fewest_pages(regions), 1 << (len(self._blocks) - 1).bit_length())
        self._copies = [self._gather(views, capacity) for views in self._views]
        self.regions = [_describe(*pair) for pair in zip(self._copies, regions, strict=True)]
        self.nbytes = sum(copy[:, : len(self._blocks)].nbytes for copy in self._copies)

    @torch.inference_mode()
    def put_back(self, changed: Sequence[torch.Tensor]) -> None:
        """Store the pages in the pool, from each region's memory as it now is, flat."""
        for views, copy, flat in zip(self._views, self._copies, changed, strict=True):
            pages = flat.as_strided(copy.shape, copy.stride())[:, : len(self._blocks)]
            for view, layer in zip(views, pages, strict=True):
                view[self._blocks] = layer

    def _gather(self, views: Sequence[torch.Tensor], capacity: int) -> torch.Tensor:
        first = views[0]
        count = len(self._blocks)
        outermost_first = sorted(range(first.dim()), key=first.stride, reverse=True)
        copy = torch.empty_permuted(
            (len(views), capacity, *first.shape[1:]),
            (0, *(dim + 1 for dim in outermost_first)),
            dtype=first.dtype,
            device=first.device,
        )
        for view, layer in zip(views, copy, strict=True):
            layer[:count] = view[self._blocks]
        return copy


def _fewest_pages(regions: Sequence[Region[torch.Tensor]]) -> int:
    """Return how many pages a `PageCopy` has room for at least, which is a power of two."""
    page_bytes = sum(
        len(memories) * memories[0].itemsize * each.token.size * each.head.size * each.channel.size
        for memories, _, each in regions
    )
    return 1 << max(1, (COPY_BYTES // page_bytes).bit_length() - 1)


def _describe(copy: torch.Tensor, original: Region[torch.Tensor]) -> Region[torch.Tensor]:
    """Return the region of `copy`, which stacks the layers' `page_view`s of `original`."""
    layer, block, token_run, token, head, channel_run, channel = copy.stride()

    def restrided(axis: Axis, stride: int, run_stride: int) -> Axis:
        return Axis(axis.size, stride, axis.run, run_stride if axis.run else 0)

    old = original.strides
    strides = Strides(
        block,
        restrided(old.token, token, token_run),
        restrided(old.head, head, 0),
        restrided(old.channel, channel, channel_run),
    )
    return Region((copy,) * len(copy), tuple(range(0, len(copy) * layer, layer)), strides)


def page_index(region: Region[torch.Tensor], slots: torch.Tensor) -> tuple[torch.Tensor | int, ...]:
    """Return the block, token run and token of each slot, to index a `page_view` with."""
    token = region.strides.token
    if not token.run:
        return slots // token.size, 0, slots % token.size
    return slots // token.size, slots % token.size // token.run, slots % token.run
