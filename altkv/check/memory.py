"""The memory of one pool, laid out by reshaping and permuting alone, with guards around it."""

import math
import mmap
import random
from typing import Any

import torch

from altkv.bridge.pages import BITS
from altkv.cache.paged import torch_dtype
from altkv.check import packed
from altkv.check.cases import CacheCase, Case, is_fp8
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
    """An image has a row for each step of the block axis, between rows that guard the cache.

    A far pool's rows lie a GiB or two apart, and only their starts are watched. It has enough
    guards that an offset which wraps round at 32 bits lands on the start of one.

    Attributes:
        before: The image, as integer bits.
        index: Where each logical value lies in the flattened image.
        layers, heads, tokens: The model's number for each that the rank holds. Tokens are in the
            order of the block table, and dropped ones are -1.
        table: The request's block table.
        scales: `[K/V, layer, head]`.
    """

    def __init__(self, case: Case, pool: CacheCase) -> None:
        self.case, self.pool, self.dtype_name = case, pool, case.dtype_of(pool)
        self.dtype, self._sizes = torch_dtype(self.dtype_name), case.sizes(pool)
        self._room = self._sizes
        if pool.layout == "tpu":
            self._room = packed.tpu_room(self._sizes, self.dtype.itemsize)
        self._page = math.prod(self._room[axis] for axis in set(pool.order.partition("B")[2]))
        steps, width = math.prod(self._room.values()) // self._page, self._page + pool.padding
        lead = trail = -(-GUARD_VALUES // width)
        if pool.far:
            lead, trail = 2 if self.dtype.itemsize == 1 else 4, 0
        self._cache_rows = slice(lead, lead + steps)
        self.before = torch.empty(lead + steps + trail, width, dtype=BITS[self.dtype.itemsize])
        self.before.view(torch.uint8).fill_(SENTINEL)
        self.index = self.arrange(torch.arange(self.before.numel()).view_as(self.before))

        self.layers, self.heads = held_layers(case, pool), held_heads(case, pool)
        self.tokens = held_tokens(pool)
        self.tokens[self.tokens < first_live_token(case, pool)] = -1
        draw = random.Random(2 * case.seed + (pool is case.cache))
        table = torch.tensor(draw.sample(range(pool.blocks), pool.blocks))
        table[self.tokens.view(pool.blocks, -1)[:, -1] < 0] = -1
        self.table: list[int] = table.tolist()
        self.scales = self._scales()

    def _scales(self) -> torch.Tensor:
        """With `head_scales`, the two sides have the same multiple for half of the heads."""
        case, ours = self.case, self.pool is self.case.cache
        number = torch.tensor(self.layers)[:, None] * case.heads + torch.tensor(self.heads)
        steps = (
            number * (1 if ours else number % 2) * (case.head_scales and is_fp8(self.dtype_name))
        )
        given = (case.k_scale, case.v_scale) if ours else case.source_scales
        return torch.tensor(given[: len(case.widths)]).view(-1, 1, 1) * (1 + steps / 4)

    def slots(self, tokens: torch.Tensor) -> torch.Tensor:
        """Of tokens that the rank holds."""
        slots = torch.arange(self.pool.num_slots).view(self.pool.blocks, -1)[self.table].flatten()
        return slots[torch.searchsorted(self.tokens, tokens)]

    def pages(self, image: torch.Tensor) -> torch.Tensor:
        """An image without its guards and padding."""
        return image[self._cache_rows, : self._page]

    def arrange(self, image: torch.Tensor) -> torch.Tensor:
        """`[layer, K/V, block, token, head, channel]`: a view, unless an axis is split."""
        order, sizes = self.pool.order, self._sizes
        if self.pool.layout.startswith("rocm"):
            return packed.rocm_values(self._rocm_tensors(image), sizes["D"])
        physical = self.pages(image).view([self._room[axis] for axis in order])
        return physical.permute(*map(order.index, LOGICAL))[..., : sizes["H"], : sizes["D"]]

    def engine_tensors(self, image: torch.Tensor) -> tuple[Any, str | None]:
        """The cache within an image as an engine would have it, and the axes to adopt it by."""
        image = image.view(self.dtype)
        if self.pool.layout == "tpu":
            return list(packed.tpu_tensor(self.pages(image), self._room, self.dtype.itemsize)), None
        if self.pool.layout.startswith("rocm"):
            return list(zip(*self._rocm_tensors(image), strict=True)), None
        parts = zip(self.arrange(image).unbind(1), self.case.widths, strict=True)
        return [tuple(part[..., :width] for part, width in parts)], "LBNHD"

    def _rocm_tensors(self, image: torch.Tensor) -> list[torch.Tensor]:
        sizes = self._sizes, self.case.widths, self.dtype.itemsize
        return packed.rocm_tensors(self.pages(image), self.pool.layout, *sizes)

    def place(self, device: torch.device) -> torch.Tensor:
        """Real memory that holds `before`, in its shape."""
        (rows, width), offset = self.before.shape, self.pool.offset
        pitch = FAR_BYTES // self.dtype.itemsize if self.pool.far else width
        if self.pool.far and device.type == "cpu":  # where address space is free
            pitch = max(pitch, FAR_VALUES)
        size = offset + (rows - 1) * pitch + width
        if self.pool.far:
            memory = sparse_memory(size + -size % 4096, self.before.dtype, device)
        else:
            memory = torch.empty(size, dtype=self.before.dtype, device=device)
        return memory.as_strided((rows, width), (pitch, 1), offset).copy_(self.before)

    def describe(self, position: int) -> str:
        """A position in the flattened image, in the cache's own terms."""
        if len(found := (self.index == position).nonzero()):
            layer, part, block, token, head, channel = found[0].tolist()
            slot = block * self._sizes["N"] + token
            return f"{'KV'[part]} of layer {layer}, slot {slot}, head {head}, channel {channel}"
        row = position // self.before.shape[1]
        if row < self._cache_rows.start:
            return "memory before the start of the cache"
        if row >= self._cache_rows.stop:
            return "memory past the end of the cache"
        return f"the padding after block {(row - self._cache_rows.start) % self._sizes['B']}"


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
