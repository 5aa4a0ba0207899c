"""The memory of one cache, laid out by reshaping and permuting alone, with guards around it."""

import math
import mmap
import random
from typing import Any

import torch

from altkv.bridge.pages import BITS
from altkv.cache.paged import torch_dtype
from altkv.check import packed
from altkv.check.cases import FP8, CacheCase, Case
from altkv.check.shards import first_live_token, held_heads, held_layers, held_tokens
from altkv.errors import AltKVError

LOGICAL = "LKBNHD"
SENTINEL = 0x5A  # a large number in every dtype, so that adding to it shows
GUARD_VALUES = 4096
FAR_BYTES = 1 << 30
FAR_VALUES = 1 << 29
MAP_NORESERVE = 0x4000


class NotRun(AltKVError):
    """A case could not be set up. That says nothing about the code under test."""


class GuardedMemory:
    """The oracle's picture of one cache's memory, which it calls an image.

    An image has a row for each step of the block axis, between rows that guard the cache. A far
    cache's rows lie a GiB or two apart, and only their starts are watched. It has enough guards
    that an offset which wraps round at 32 bits lands on the start of one.

    Attributes:
        before: The image before the operation, as integer bits.
        index: Where each value lies in the flat image, `[layer, K/V, block, token, head, channel]`.
        layers, heads, tokens: The model's number for each that the rank holds. Tokens are in the
            order of the block table, and dropped ones are -1.
        table: The request's block table.
        scales: `[K/V, layer, head]`.
    """

    def __init__(self, case: Case, cache: CacheCase) -> None:
        self.case = case
        self.cache = cache
        self.dtype_name = case.dtype_of(cache)
        self.dtype = torch_dtype(self.dtype_name)
        self._sizes = case.sizes(cache)
        self._padded_sizes = self._sizes | {"D": self._sizes["D"] + cache.entry_padding}
        if cache.joined:
            self._padded_sizes = self._sizes | {"K": 1, "D": sum(case.widths)}
        if cache.layout == "tpu":
            self._padded_sizes = packed.tpu_sizes(self._sizes, self.dtype.itemsize)

        inside_blocks = set(cache.order.partition("B")[2])
        self._page_values = math.prod(self._padded_sizes[axis] for axis in inside_blocks)
        pages = math.prod(self._padded_sizes.values()) // self._page_values
        width = self._page_values + cache.padding
        guards_before = guards_after = math.ceil(GUARD_VALUES / width)
        if cache.far:  # a wrapped offset is negative
            guards_before = 2 if self.dtype.itemsize == 1 else 4
            guards_after = 0
        self._cache_rows = slice(guards_before, guards_before + pages)
        rows = guards_before + pages + guards_after
        self.before = torch.empty(rows, width, dtype=BITS[self.dtype.itemsize])
        self.before.view(torch.uint8).fill_(SENTINEL)
        self.index = self.arrange(torch.arange(self.before.numel()).view_as(self.before))

        self.layers = held_layers(case, cache)
        self.heads = held_heads(case, cache)
        self.tokens = held_tokens(cache)
        self.tokens[self.tokens < first_live_token(case, cache)] = -1
        self.table = self._shuffled_table()
        self.scales = self._scales()

    @property
    def index_by_slot(self) -> torch.Tensor:
        """`index` as `[layer, K/V, slot, head, channel]`."""
        return self.index.flatten(2, 3)

    def slots(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return the slots of some tokens that the rank holds."""
        by_block = torch.arange(self.cache.num_slots).view(self.cache.blocks, -1)
        return by_block[self.table].flatten()[torch.searchsorted(self.tokens, tokens)]

    def pages(self, image: torch.Tensor) -> torch.Tensor:
        """Return a view of an image without its guards and padding."""
        return image[self._cache_rows, : self._page_values]

    def arrange(self, image: torch.Tensor) -> torch.Tensor:
        """Return an image's cache in the shape of `index`: a view, unless ROCm's or joined."""
        sizes = self._sizes
        if self.cache.layout.startswith("rocm"):
            return packed.rocm_values(self._rocm_tensors(image), sizes["D"])
        if self.cache.joined:
            return packed.stack_parts(self.parts(image), sizes["D"])
        return self._logical(image)[..., : sizes["H"], : sizes["D"]]

    def parts(self, image: torch.Tensor) -> list[torch.Tensor]:
        """View each part as `[layer, block, token, head, channel]`, or in ROCm's own shape."""
        if self.cache.layout.startswith("rocm"):
            return self._rocm_tensors(image)
        if self.cache.joined:
            return list(self._logical(image)[:, 0].split_with_sizes(self.case.widths, dim=4))
        parts = zip(self.arrange(image).unbind(1), self.case.widths, strict=True)
        return [part[..., :width] for part, width in parts]

    def engine_tensors(self, image: torch.Tensor) -> tuple[Any, str | None]:
        """Return an image's cache as an engine would have it, and the axes to adopt it by."""
        image = image.view(self.dtype)
        if self.cache.layout == "tpu":
            layers = packed.tpu_tensor(self.pages(image), self._padded_sizes, self.dtype.itemsize)
            return list(layers), None
        if self.cache.layout.startswith("rocm"):
            return list(zip(*self._rocm_tensors(image), strict=True)), None
        return [tuple(self.parts(image))], "LBNHD"

    def allocate(self, device: torch.device) -> torch.Tensor:
        """Return real memory that holds `before`, in its shape.

        Raises:
            NotRun: If the device has no room for a far cache.
        """
        rows, width = self.before.shape
        offset = self.cache.offset
        pitch = FAR_BYTES // self.dtype.itemsize if self.cache.far else width
        if self.cache.far and device.type == "cpu":  # where address space is free
            pitch = max(pitch, FAR_VALUES)
        size = offset + (rows - 1) * pitch + width
        if self.cache.far:  # rounded up to a size that Pallas can fold
            memory = sparse_memory(size + -size % 4096, self.before.dtype, device)
        else:
            memory = torch.empty(size, dtype=self.before.dtype, device=device)
        return memory.as_strided((rows, width), (pitch, 1), offset).copy_(self.before)

    def describe(self, position: int) -> str:
        """Return a position in the flat image, in the cache's own terms."""
        matches = (self.index == position).nonzero()
        if self.case.requests and self._is_target:
            if len(matches) and matches[0, 0] == self.case.layer:
                return f"dst[{matches[0, 2]}, {matches[0, 5]}]"
            return "memory outside dst"
        if len(matches):
            layer, part, block, token, head, channel = matches[0].tolist()
            slot = block * self._sizes["N"] + token
            name = self.case.part_name(part)
            return f"{name} of layer {layer}, slot {slot}, head {head}, channel {channel}"
        row = position // self.before.shape[1]
        if row < self._cache_rows.start:
            return "memory before the start of the cache"
        if row >= self._cache_rows.stop:
            return "memory past the end of the cache"
        where = "after" if position % self.before.shape[1] >= self._page_values else "in"
        return f"the padding {where} block {(row - self._cache_rows.start) % self._sizes['B']}"

    @property
    def _is_target(self) -> bool:
        return self.cache is self.case.cache

    def _logical(self, image: torch.Tensor) -> torch.Tensor:
        """The pages with their axes in the order of `index`, and each at its padded size."""
        order = self.cache.order
        physical = self.pages(image).view([self._padded_sizes[axis] for axis in order])
        return physical.permute(*map(order.index, LOGICAL))

    def _shuffled_table(self) -> list[int]:
        """Every block once, but with -1 for each whose tokens have all been dropped."""
        blocks = self.cache.blocks
        draw = random.Random(2 * self.case.seed + self._is_target)
        table = torch.tensor(draw.sample(range(blocks), blocks))
        table[self.tokens.view(blocks, -1)[:, -1] < 0] = -1
        return table.tolist()

    def _scales(self) -> torch.Tensor:
        """With `head_scales`, the two sides have the same multiple for half of the heads."""
        case = self.case
        number = torch.tensor(self.layers)[:, None] * case.heads + torch.tensor(self.heads)
        if not (case.head_scales and self.dtype_name in FP8):
            steps = torch.zeros_like(number)
        elif self._is_target:
            steps = number
        else:
            steps = number * (number % 2)
        given = (case.k_scale, case.v_scale) if self._is_target else case.source_scales
        return torch.tensor(given[: len(case.widths) // case.planes]).view(-1, 1, 1) * (
            1 + steps / 4
        )

    def _rocm_tensors(self, image: torch.Tensor) -> list[torch.Tensor]:
        return packed.rocm_tensors(
            self.pages(image), self.cache.layout, self._sizes, self.case.widths, self.dtype.itemsize
        )


def sparse_memory(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return `size` elements which, on the CPU, cost nothing until they are touched.

    Raises:
        NotRun: If the device has no room for them.
    """
    nbytes = size * dtype.itemsize
    try:
        if device.type != "cpu":
            return torch.empty(size, dtype=dtype, device=device)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
        return torch.frombuffer(mmap.mmap(-1, nbytes, flags=flags), dtype=dtype)
    except (OSError, torch.OutOfMemoryError):
        raise NotRun(f"far offsets need up to {nbytes / 2**30:.0f} GiB free on {device}") from None
