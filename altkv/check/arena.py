"""The memory of one pool, laid out by reshaping and permuting alone, with guards around it."""

import math
import mmap
from typing import NamedTuple

import torch

from altkv.bridge.pages import BITS
from altkv.cache import TORCH_DTYPES
from altkv.check.cases import Case, Pool
from altkv.errors import AltKVError

LOGICAL = "LKBNHD"
SENTINEL = 0x5A  # a large number in every dtype, so that adding to it shows
GUARD_VALUES = 4096
FAR_BYTES = 1 << 30
FAR_VALUES = 1 << 29
MAP_NORESERVE = 0x4000


class NotRun(AltKVError):
    """A case could not be set up. That says nothing about the code under test."""


class Placed(NamedTuple):
    image: torch.Tensor  # what is watched, shaped like `Arena.before`
    values: torch.Tensor  # the cache within it, `[layer, K/V, block, token, head, channel]`


class Arena:
    """An image has a row for each step of the block axis, between rows that guard the cache.

    A far pool's rows lie a GiB or two apart, and only their starts are watched. It has enough
    guards that an offset which wraps round at 32 bits lands on the start of one.

    Attributes:
        before: The image, as integer bits.
        index: Where each logical value lies in the flattened image.
    """

    def __init__(self, case: Case, pool: Pool) -> None:
        self.pool, self.dtype, self._sizes = pool, TORCH_DTYPES[case.dtype], case.sizes(pool)
        self._page = math.prod(self._sizes[axis] for axis in pool.order.partition("B")[2])
        steps, width = math.prod(self._sizes.values()) // self._page, self._page + pool.padding
        lead = trail = -(-GUARD_VALUES // width)
        if pool.far:
            lead, trail = 2 if self.dtype.itemsize == 1 else 4, 0
        self._cache_rows = slice(lead, lead + steps)
        self.before = torch.empty(lead + steps + trail, width, dtype=BITS[self.dtype.itemsize])
        self.before.view(torch.uint8).fill_(SENTINEL)
        self.index = self.arrange(torch.arange(self.before.numel()).view_as(self.before))

    def pages(self, image: torch.Tensor) -> torch.Tensor:
        """An image without its guards and padding."""
        return image[self._cache_rows, : self._page]

    def arrange(self, image: torch.Tensor) -> torch.Tensor:
        order = self.pool.order
        physical = self.pages(image).view([self._sizes[axis] for axis in order])
        return physical.permute([order.index(axis) for axis in LOGICAL])

    def place(self, device: torch.device) -> Placed:
        """Real memory that holds `before`."""
        (rows, width), offset = self.before.shape, self.pool.offset
        pitch = FAR_BYTES // self.dtype.itemsize if self.pool.far else width
        if self.pool.far and device.type == "cpu":  # where address space is free
            pitch = max(pitch, FAR_VALUES)
        size = offset + (rows - 1) * pitch + width
        if self.pool.far:
            memory = sparse_memory(size + -size % 4096, self.before.dtype, device)
        else:
            memory = torch.empty(size, dtype=self.before.dtype, device=device)
        image = memory.as_strided((rows, width), (pitch, 1), offset).copy_(self.before)
        return Placed(image, self.arrange(image).view(self.dtype))

    def describe(self, position: int) -> str:
        """A position in the flattened image, in the cache's own terms."""
        if len(found := (self.index == position).nonzero()):
            layer, part, block, token, head, channel = found[0].tolist()
            slot = block * self.pool.block_size + token
            return f"{'KV'[part]} of layer {layer}, slot {slot}, head {head}, channel {channel}"
        row = position // self.before.shape[1]
        if row < self._cache_rows.start:
            return "memory before the start of the cache"
        if row >= self._cache_rows.stop:
            return "memory past the end of the cache"
        return f"the padding after block {(row - self._cache_rows.start) % self.pool.blocks}"


def sparse_memory(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """On the CPU, memory that costs nothing until it is touched."""
    nbytes = size * dtype.itemsize
    try:
        if device.type != "cpu":
            return torch.empty(size, dtype=dtype, device=device)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
        return torch.frombuffer(mmap.mmap(-1, nbytes, flags=flags), dtype=dtype)
    except (OSError, torch.OutOfMemoryError):
        raise NotRun(f"far offsets need up to {nbytes / 2**30:.0f} GiB free on {device}") from None
