"""The values that a local transfer sends, and the check of every byte that arrives.

The check uses no kernel, stride or plan of altkv's, so a fault in one cannot cancel itself out.
"""

import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from altkv.bridge.pages import BITS
from altkv.cache.paged import PagedCache, torch_dtype
from altkv.cache.state import StateCache
from altkv.core.groups import Section
from altkv.core.layout import Layout
from altkv.core.layout.orders import RUN_BYTES
from altkv.core.spec import CacheSpec

SENTINEL = 0xA5  # every byte that a request must leave alone
_TOKEN_BITS = 24  # of the number that is hashed, as `--tokens` is at most 2**24
_MULTIPLIERS = 0x2545F4914F6CDD1D, 0x61C8864680B583EB  # odd, so each round is a bijection


def scale_of(spec: CacheSpec, layer: str, part: int) -> float:
    """Return an fp8 scale that varies with the layer and from K to V, and is no power of two."""
    if not spec.scaled or part >= spec.scale_count:
        return 1.0
    return 0.375 * (1 + (zlib.crc32(layer.encode()) + part) % 4)


def slots_of(blocks: Sequence[int], block_size: int, device: torch.device) -> torch.Tensor:
    """Return every slot of those blocks, in order."""
    table = torch.tensor(blocks, dtype=torch.int64, device=device)
    return (table[:, None] * block_size + torch.arange(block_size, device=device)).flatten()


@dataclass(frozen=True)
class Pattern:
    """One section of a request. Each value is a hash of its layer, token, head and channel.

    Attributes:
        src: The section on the sending side.
        dst: The same section on the receiving side.
    """

    src: Section
    dst: Section
    num_tokens: int
    device: torch.device

    def sent(self, rank: int, layer: str) -> list[torch.Tensor]:
        """Return for each part the `[token, head, channel]` values that a sender rank holds."""
        return self._values(layer, self._tokens(self.src, rank), self.src.spec.heads(rank))

    def wrong_bytes(
        self, rank: int, layer: str, parts: Sequence[torch.Tensor], blocks: Sequence[int]
    ) -> int:
        """Count the wrong bytes in one layer of a receiver rank's pool.

        The request's live blocks must hold its values, and zeros around them. Every other byte,
        padding included, must be the sentinel.

        Args:
            rank: The receiver's rank.
            layer: The layer's name.
            parts: The whole pool's bits, each part as `[slot, head, channel]`.
            blocks: The request's block table.
        """
        spec = self.dst.spec
        tokens = self._tokens(self.dst, rank)
        heads = spec.heads(rank)
        slots = slots_of(blocks, spec.block_size, self.device)
        # As indices into this rank's tokens: where its live blocks start, and where values do.
        first_live = int((tokens < self._first_live_token(self.dst)).sum())
        first_sent = max(first_live, int((tokens < self._first_live_token(self.src)).sum()))
        wrong = 0
        for part, values in enumerate(self._values(layer, tokens[first_sent:], heads)):
            expected = torch.empty_like(parts[part], memory_format=torch.contiguous_format)
            expected.view(torch.uint8).fill_(SENTINEL)
            unpadded = expected[:, : len(heads), : spec.widths[part]]
            unpadded[slots[first_live:]] = 0
            converted = self._converted(values, layer, part)
            unpadded[slots[first_sent : len(tokens)]] = converted.view(unpadded.dtype)
            wrong += int(expected.bitwise_xor_(parts[part]).view(torch.uint8).count_nonzero())
        return wrong

    def _tokens(self, section: Section, rank: int) -> torch.Tensor:
        """Return the positions that a rank holds. Rows of state, or slots, stand in for tokens."""
        spec = section.spec
        tokens = torch.arange(
            spec.block_size if section.state else self.num_tokens // spec.tokens_per_slot
        )
        return tokens[tokens // spec.interleave % spec.dcp == rank % spec.dcp].to(self.device)

    def _first_live_token(self, section: Section) -> int:
        """Return the first token of the first block that a window or a chunk still needs."""
        spec = section.spec
        oldest = 0
        if spec.window:
            oldest = max(0, self.num_tokens + 1 - spec.window)
        elif spec.attention_chunk:
            oldest = self.num_tokens - self.num_tokens % spec.attention_chunk
        step = math.lcm(spec.block_size, spec.interleave if spec.dcp > 1 else 1) * spec.dcp
        return oldest // step * step

    def _values(self, layer: str, tokens: torch.Tensor, heads: range) -> list[torch.Tensor]:
        """Hash each value's place in the model to any bits, or to a number if it is converted."""
        spec = self.src.spec
        head_numbers = torch.arange(heads.start, heads.stop, device=self.device)
        parts = []
        for part, width in enumerate(spec.widths):
            index = ((zlib.crc32(layer.encode()) * 4 + part) << _TOKEN_BITS) + tokens
            index = index[..., None] * spec.kv_heads + head_numbers
            index = index[..., None] * width + torch.arange(width, device=self.device)
            for multiplier in _MULTIPLIERS:
                index = (index + 1) * multiplier
                index ^= index >> 32
            if spec.dtype == self.dst.spec.dtype:
                parts.append(index.to(BITS[spec.itemsize]).view(torch_dtype(spec.dtype)))
            else:  # within ±256, which every format holds
                parts.append((index.int().float() / 2**23).to(torch_dtype(spec.dtype)))
        return parts

    def _converted(self, values: torch.Tensor, layer: str, part: int) -> torch.Tensor:
        src, dst = self.src.spec, self.dst.spec
        if src.dtype == dst.dtype:
            return values
        # A tensor, as torch would multiply by the reciprocal of a plain number on a GPU.
        divisor = torch.tensor([scale_of(dst, layer, part)], device=self.device)
        dtype = torch_dtype(dst.dtype)
        limit = torch.finfo(dtype).max
        real = values.float() * scale_of(src, layer, part) / divisor
        return real.clamp(-limit, limit).to(dtype)


def paged_layers(cache: PagedCache) -> Iterator[list[torch.Tensor]]:
    """Yield for each layer of a dense cache its parts, as `[slot, head, channel]` bits."""
    layout = Layout.parse(cache.spec.layout)
    shape = layout.padded(cache.spec.shape(cache.num_blocks, cache.rank))
    sizes = {"L": shape.layers, "B": shape.blocks, "N": shape.block_size, "H": shape.heads}
    run = RUN_BYTES // shape.itemsize

    # The axes outside K are common to the parts. Inside it, each part has an order of its own.
    outer_axes = layout.orders[0].partition("K")[0]
    memory = cache.buffer.view(BITS[shape.itemsize])
    memory = memory.view(*(sizes.get(axis, shape.widths[0]) for axis in outer_axes), -1)
    pieces = memory.split([memory.shape[-1] * w // sum(shape.widths) for w in shape.widths], -1)
    parts = []
    for piece, order, width in zip(pieces, itertools.cycle(layout.orders), shape.widths):
        inner_axes = order.partition("K")[2]
        inner_sizes = []
        for index, axis in enumerate(inner_axes):
            if axis in inner_axes[:index]:  # an axis named twice is split, and this is its run
                inner_sizes.append(run)
            else:
                splits = inner_axes[index + 1 :].count(axis)
                inner_sizes.append(sizes.get(axis, width) // run**splits)
        view = piece.view(*piece.shape[:-1], *inner_sizes)
        places = ["LBNHD".index(axis) for axis in outer_axes + inner_axes]
        parts.append(view.permute(sorted(range(len(places)), key=places.__getitem__)))
    for layer in range(shape.layers):
        yield [
            part[layer].reshape(-1, shape.heads, width)
            for part, width in zip(parts, shape.widths, strict=True)
        ]


def state_layers(cache: StateCache, section: int) -> Iterator[list[torch.Tensor]]:
    """Yield the same for one section of a recurrent state, whose slots are its blocks' rows."""
    specs = cache.spec.section_specs
    heads = len(specs[section].heads(cache.rank))
    width = specs[section].head_dim
    convs = specs[: len(cache.spec.conv_sections)]
    for tensors in cache.tensors:
        if section == len(convs):  # the SSM state comes after the conv state's sections
            rows = tensors[-1].unflatten(2, (-1, width)).transpose(1, 2)
        else:
            conv = tensors[0] if cache.spec.conv_order == "ND" else tensors[0].mT
            channels = [len(spec.heads(cache.rank)) * spec.head_dim for spec in convs]
            rows = conv.split(channels, 2)[section]
        yield [rows.reshape(-1, heads, width).view(BITS[rows.element_size()])]
