"""The values that `altkv transfer` sends, and their check. No kernel, stride or plan is used."""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from altkv.bridge.pages import BITS
from altkv.cache.mixed import StateCache
from altkv.cache.paged import PagedCache, torch_dtype
from altkv.core.groups import Section
from altkv.core.layout import Layout
from altkv.core.layout.orders import RUN_BYTES
from altkv.core.spec import CacheSpec

SENTINEL = 0xA5


def scale_of(spec: CacheSpec, layer: str, part: int) -> float:
    """It differs from layer to layer and from K to V, and is no power of two."""
    plain = not spec.scaled or part >= len(spec.widths)
    return 1.0 if plain else 0.375 + (zlib.crc32(layer.encode()) + part) % 4 * 0.375


@dataclass(frozen=True)
class Pattern:
    """One section of a request, as a rank of either engine holds it."""

    src: Section
    dst: Section
    num_tokens: int
    device: torch.device

    def sent(self, rank: int, layer: str) -> list[torch.Tensor]:
        """For each part, `[token, head, channel]` of all the tokens that a sender rank holds."""
        return self._values(layer, self._tokens(self.src, rank), self.src.spec.heads(rank))

    def wrong_bytes(
        self, rank: int, layer: str, parts: Sequence[torch.Tensor], blocks: Sequence[int]
    ) -> int:
        """Of one layer's `[slot, head, channel]` bits, padding and other requests' blocks included.

        The request's live blocks hold its values, and zeros around them. The rest is the sentinel.
        """
        spec, tokens = self.dst.spec, self._tokens(self.dst, rank)
        heads, size = spec.heads(rank), spec.block_size
        live, first = (
            int((tokens < start).sum())
            for start in (self._live(self.dst), max(map(self._live, (self.src, self.dst))))
        )
        table = torch.tensor(blocks, device=self.device)
        slots = (table[:, None] * size + torch.arange(size, device=self.device)).flatten()
        wrong = 0
        for part, values in enumerate(self._values(layer, tokens[first:], heads)):
            expected = torch.empty_like(parts[part], memory_format=torch.contiguous_format)
            expected.view(torch.uint8).fill_(SENTINEL)
            real = expected[:, : len(heads), : spec.widths[part]]
            real[slots[live:]] = 0
            real[slots[first : len(tokens)]] = self._converted(values, layer, part).view(real.dtype)
            wrong += int(expected.bitwise_xor_(parts[part]).view(torch.uint8).count_nonzero())
        return wrong

    def _tokens(self, section: Section, rank: int) -> torch.Tensor:
        spec = section.spec
        tokens = torch.arange(spec.block_size if section.state else self.num_tokens)
        return tokens[tokens // spec.interleave % spec.dcp == rank % spec.dcp].to(self.device)

    def _live(self, section: Section) -> int:
        """The first token of the first block that a sliding window still needs."""
        spec = section.spec
        step = math.lcm(spec.block_size, spec.interleave if spec.dcp > 1 else 1) * spec.dcp
        return max(0, self.num_tokens + 1 - spec.window) // step * step if spec.window else 0

    def _values(self, layer: str, tokens: torch.Tensor, heads: range) -> list[torch.Tensor]:
        """Hashed from each value's place in the model: any bits, unless they will be converted."""
        spec, parts = self.src.spec, []
        for part, width in enumerate(spec.widths):
            index = (zlib.crc32(layer.encode()) * 2 + part << 24) + tokens
            for size, positions in ((spec.kv_heads, heads), (width, range(width))):
                steps = torch.arange(positions.start, positions.stop, device=self.device)
                index = index[..., None] * size + steps
            for multiplier in (0x2545F4914F6CDD1D, 0x61C8864680B583EB):
                index = (index + 1) * multiplier
                index ^= index >> 32
            if spec.dtype == self.dst.spec.dtype:
                parts.append(index.to(BITS[spec.itemsize]).view(torch_dtype(spec.dtype)))
            else:
                parts.append((index.int().float() / 2**23).to(torch_dtype(spec.dtype)))
        return parts

    def _converted(self, values: torch.Tensor, layer: str, part: int) -> torch.Tensor:
        src, dst = self.src.spec, self.dst.spec
        if src.dtype == dst.dtype:
            return values
        # A tensor, as torch would multiply by the reciprocal of a plain number on a GPU.
        divisor = torch.tensor([scale_of(dst, layer, part)], device=self.device)
        limit = torch.finfo(dtype := torch_dtype(dst.dtype)).max
        real = values.float() * scale_of(src, layer, part) / divisor
        return real.clamp(-limit, limit).to(dtype)


def paged_layers(cache: PagedCache) -> Iterator[list[torch.Tensor]]:
    """For each layer and part of a dense cache, its `[slot, head, channel]` bits."""
    layout = Layout.parse(cache.spec.layout)
    shape = layout.padded(cache.spec.shape(cache.num_blocks, cache.rank))
    sizes = {"L": shape.layers, "B": shape.blocks, "N": shape.block_size, "H": shape.heads}
    outer, run = layout.orders[0].partition("K")[0], RUN_BYTES // shape.itemsize
    memory = cache.buffer.view(BITS[shape.itemsize])
    memory = memory.view(*(sizes.get(axis, shape.widths[0]) for axis in outer), -1)
    extents = [memory.shape[-1] * width // sum(shape.widths) for width in shape.widths]
    parts = []
    pieces = memory.split(extents, -1)
    for piece, order, width in zip(pieces, layout.orders, shape.widths, strict=False):
        inner = order.partition("K")[2]
        dims = [
            run
            if axis in inner[:n]
            else sizes.get(axis, width) // run ** inner[n + 1 :].count(axis)
            for n, axis in enumerate(inner)
        ]
        places = ["LBNHD".index(axis) for axis in outer + inner]
        view = piece.view(*piece.shape[:-1], *dims)
        parts.append(view.permute(sorted(range(len(places)), key=places.__getitem__)))
    for layer in range(shape.layers):
        yield [
            part[layer].reshape(-1, shape.heads, width)
            for part, width in zip(parts, shape.widths, strict=True)
        ]


def state_layers(cache: StateCache, section: int) -> Iterator[list[torch.Tensor]]:
    """The same for one section of a state, whose slots are its blocks' rows."""
    specs = cache.spec.section_specs
    heads, width = len(specs[section].heads(cache.rank)), specs[section].head_dim
    for conv, ssm in cache.tensors:
        if section == len(specs) - 1:
            rows = ssm.unflatten(2, (-1, width)).transpose(1, 2)
        else:
            channels = [len(spec.heads(cache.rank)) * spec.head_dim for spec in specs[:-1]]
            rows = (conv if cache.spec.conv_order == "ND" else conv.mT).split(channels, 2)[section]
        yield [rows.reshape(-1, heads, width).view(BITS[rows.element_size()])]
