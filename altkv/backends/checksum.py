"""The checksum of the tokens in a chunk, in plain torch. Triton's reshard gives the same number.

A row is the bytes of one token, layer, head and part, read as little-endian 32-bit words. Then

    checksum = sum of factor(seed, token, layer, head) * weight(part, index) * word,  mod 2**64

over every word. The factors and weights are odd and pseudo-random, so a change within one word
always shows, and any other change or misplacement does but for a chance of about 2**-32. Positions
are logical, so no layout enters into it, and the sums of any two sets of tokens simply add up.
It catches accidents, not forgery.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from altkv.core.checksum import MODULUS
from altkv.core.layout import Axis, Region
from altkv.core.validate import cdiv


def checksum(
    chunk: Sequence[Region[torch.Tensor]], blocks: range, *, seed: int, first_token: int
) -> torch.Tensor:
    """Sum `blocks` of a dense cache whose blocks are single tokens.

    Args:
        seed: The request's.
        first_token: The ordinal in the request of the token in the first of `blocks`.

    Returns:
        One int64 on the chunk's device. Modulo 2**64, it is the checksum.
    """
    sums = [_row_sums(_words(region, blocks), parts) for region, parts in _joined(chunk)]
    tokens, layers, heads = sums[0].shape
    # On the CPU these are NumPy's arrays, whose calls take a fraction of the time of torch's.
    arange: Any = np.arange
    if torch.is_tensor(sums[0]):
        arange = partial(torch.arange, device=sums[0].device)
    rows = arange(tokens * heads).reshape(tokens, 1, heads)
    position = rows + ((arange(layers)[:, None] << 48) + _signed(seed + first_token * heads))
    factors = _mix(position) | 1
    return torch.as_tensor((factors * sum(sums[1:], sums[0])).sum())


def _joined(chunk: Sequence[Region[torch.Tensor]]) -> list[tuple[Region[torch.Tensor], range]]:
    """Regions and their parts. Where V follows K in whole words, one pass reads both."""
    key, value = chunk[0], chunk[-1]
    width = key.strides.channel.size
    adjoin = key.strides == value.strides and value.offsets[0] - key.offsets[0] == width
    if adjoin and width * key.memories[0].element_size() % 4 == 0:
        return [(key._replace(strides=replace(key.strides, channel=Axis(2 * width, 1))), range(2))]
    return [(region, range(part, part + 1)) for part, region in enumerate(chunk)]


def _words(region: Region[torch.Tensor], blocks: range) -> torch.Tensor:
    """`[token, layer, head, word]`. A row that ends within a word is padded with zeros."""
    memory, offsets, strides = region.memories[0], region.offsets, region.strides
    rows = memory.as_strided(
        (len(blocks), len(offsets), strides.head.size, strides.channel.size),
        (strides.block, offsets[1] - offsets[0] if len(offsets) > 1 else 0, strides.head.stride, 1),
        int(memory.storage_offset()) + offsets[0] + blocks.start * strides.block,
    ).view(torch.uint8)
    if any(n % 4 for n in (rows.shape[-1], rows.storage_offset(), *rows.stride()[:-1])):
        padded = rows.new_zeros(*rows.shape[:-1], cdiv(rows.shape[-1], 4) * 4)
        padded[..., : rows.shape[-1]] = rows
        rows = padded
    return rows.view(torch.uint32)


@cache
def _weights(count: int, parts: range) -> npt.NDArray[np.int64]:
    """The weights of `count` words, which are an equal number of each of `parts` in turn."""
    index = np.arange(count // len(parts), dtype=np.uint32)
    weights = (np.concatenate([index + (part << 16) for part in parts]) + 1) * 0x9E3779B1
    return np.asarray((weights ^ weights >> 15) * 0x85EBCA6B | 1, np.int64)


def _row_sums(words: torch.Tensor, parts: range) -> Any:
    """Each row's weighted sum, `[token, layer, head]`: a tensor on a GPU, and else an array."""
    weights = _weights(words.shape[-1], parts)
    if words.is_cuda:  # a few tokens at a time, as the products are twice the size of the words
        on_device = torch.from_numpy(weights).to(words.device)
        step = max(1, (1 << 22) // words[0].numel())
        return torch.cat([some.long().mul_(on_device).sum(-1) for some in words.split(step)])
    return np.einsum("tlhw,w->tlh", words.numpy(), weights)


def _mix(x: Any) -> Any:
    """The finaliser of SplitMix64. An int64 shifts arithmetically, hence the masks."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        x = (x ^ (x >> shift & (1 << 64 - shift) - 1)) * _signed(multiplier)
    return x


def _signed(number: int) -> int:
    """The int64 that equals `number` modulo 2**64."""
    return (number + (1 << 63)) % MODULUS - (1 << 63)
