"""The values that `altkv transfer` sends, and their check. No kernel or stride is used here."""

from collections.abc import Sequence

import torch

from altkv.bridge.pages import BITS
from altkv.cache import PagedCache

SENTINEL = 0xA5


def layer_values(cache: PagedCache, layer: int, num_tokens: int) -> torch.Tensor:
    """`[K/V, token, head, channel]` for this rank, hashed from each value's place in the model."""
    spec, heads, device = cache.spec, cache.holding.heads, cache.device
    index = torch.arange(2 * layer, 2 * layer + 2, device=device)
    for size, positions in (
        (num_tokens, range(num_tokens)),
        (spec.kv_heads, heads),
        (spec.head_dim, range(spec.head_dim)),
    ):
        index = index[..., None] * size + torch.arange(
            positions.start, positions.stop, device=device
        )
    for multiplier in (0x2545F4914F6CDD1D, 0x61C8864680B583EB):
        index = (index + 1) * multiplier
        index ^= index >> 32
    return index.to(BITS[spec.itemsize]).view(cache.dtype)


def wrong_bytes(cache: PagedCache, blocks: Sequence[int], num_tokens: int) -> int:
    """Count the bytes of a receiver's whole pool that are not what they should be.

    The request's blocks hold its values and then zeros. Every other byte is still the sentinel.
    """
    spec, bits = cache.spec, BITS[cache.spec.itemsize]
    order = spec.layout.replace("C", "KD")
    shape = spec.shape(cache.num_blocks)
    sizes = {"L": shape.layers, "K": 2, "B": shape.blocks, "N": shape.block_size}
    sizes |= {"H": shape.heads, "D": spec.head_dim}
    physical = cache.buffer.view(bits).view([sizes[axis] for axis in order])
    logical = physical.permute([order.index(axis) for axis in sizes])

    wrong = 0
    for layer, actual in enumerate(logical):
        expected = torch.empty(actual.shape, dtype=bits, device=cache.device)
        expected.view(torch.uint8).fill_(SENTINEL)
        request = torch.zeros_like(
            expected[:, : len(blocks)], memory_format=torch.contiguous_format
        )
        request.flatten(1, 2)[:, :num_tokens] = layer_values(cache, layer, num_tokens).view(bits)
        expected[:, list(blocks)] = request
        wrong += int(expected.bitwise_xor_(actual).view(torch.uint8).count_nonzero())
    return wrong
