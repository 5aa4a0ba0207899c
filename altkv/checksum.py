"""The checksum of the tokens in a chunk, in plain torch. Triton's reshard gives the same number.

A row is the bytes of one token, layer, head and part, read as little-endian 32-bit words. Then

    checksum = sum of factor(seed, token, layer, head) * weight(part, index) * word,  mod 2**64

over every word. The factors and weights are odd and pseudo-random, so a change within one word
always shows, and any other change or misplacement does but for a chance of about 2**-32. Positions
are logical, so no layout enters into it, and the sums of any two sets of tokens simply add up.
It catches accidents, not forgery.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch

from altkv.layout import Region

MODULUS = 1 << 64


def seed_of(ticket: str, wire: int = 0) -> int:
    digest = hashlib.blake2b(ticket.encode(), digest_size=8, salt=wire.to_bytes(8)).digest()
    return int.from_bytes(digest, "little")


def checksum(
    chunk: Sequence[Region[torch.Tensor]], blocks: range, *, seed: int, first_token: int
) -> torch.Tensor:
    """Sum `blocks` of a dense cache whose blocks are single tokens, into one int64."""
    sums = [_row_sums(_words(region, blocks), part) for part, region in enumerate(chunk)]
    tokens, layers, heads = sums[0].shape
    device = sums[0].device
    rows = torch.arange(tokens * heads, device=device).view(tokens, 1, heads)
    position = rows + (torch.arange(layers, device=device)[:, None] << 48)
    factors = _mix(position + _signed(seed + first_token * heads)) | 1
    return (factors * torch.stack(sums).sum(0)).sum()


def _words(region: Region[torch.Tensor], blocks: range) -> torch.Tensor:
    """`[token, layer, head, word]`. A row that ends within a word is padded with zeros."""
    memory, offsets, strides = region.memories[0], region.offsets, region.strides
    rows = memory.as_strided(
        (len(blocks), len(offsets), strides.head.size, strides.channel.size),
        (strides.block, offsets[1] - offsets[0] if len(offsets) > 1 else 0, strides.head.stride, 1),
        int(memory.storage_offset()) + offsets[0] + blocks.start * strides.block,
    ).view(torch.uint8)
    if any(n % 4 for n in (rows.shape[-1], rows.storage_offset(), *rows.stride()[:-1])):
        padded = rows.new_zeros(*rows.shape[:-1], -(-rows.shape[-1] // 4) * 4)
        padded[..., : rows.shape[-1]] = rows
        rows = padded
    return rows.view(torch.uint32)


def _row_sums(words: torch.Tensor, part: int) -> torch.Tensor:
    weights = (np.arange(words.shape[-1], dtype=np.uint32) + (part << 16) + 1) * 0x9E3779B1
    weights = ((weights ^ weights >> 15) * 0x85EBCA6B | 1).astype(np.int64)
    if words.is_cuda:  # a few tokens at a time, as the products are twice the size of the words
        factors = torch.from_numpy(weights).to(words.device)
        step = max(1, (1 << 22) // words[0].numel())
        return torch.cat([some.long().mul_(factors).sum(-1) for some in words.split(step)])
    return torch.from_numpy(np.einsum("tlhw,w->tlh", words.numpy(), weights))


def _mix(x: torch.Tensor) -> torch.Tensor:
    """The finaliser of SplitMix64. torch shifts int64 arithmetically, hence the masks."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        x = (x ^ (x >> shift & (1 << 64 - shift) - 1)) * _signed(multiplier)
    return x


def _signed(number: int) -> int:
    return (number + (1 << 63)) % MODULUS - (1 << 63)
