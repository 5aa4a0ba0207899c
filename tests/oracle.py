"""Expected cache contents, worked out with reshape and permute instead of altkv's addressing.

A cache's logical contents are integer bit patterns shaped `[layer, K/V, slot, head, channel]`.
"""

import itertools
import math
import random
from typing import NamedTuple

import torch

import altkv
from altkv.cache.paged import TORCH_DTYPES

BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
SENTINEL = 0xA5
ORDERS = ["".join(order) for order in itertools.permutations("LBHNKD")]
DTYPES = list(TORCH_DTYPES)


class Target(NamedTuple):
    backend: str
    device: str


def spec(**fields):
    defaults = {"layers": 2, "kv_heads": 4, "head_dim": 8, "dtype": "float32", "layout": "HND"}
    return altkv.CacheSpec(**(defaults | {"block_size": 4} | fields))


def bits(tensor):
    return tensor.cpu().view(BITS[tensor.element_size()])


def heads_of(spec, rank):
    first = rank * spec.kv_heads // spec.tp
    return slice(first, first + max(1, spec.kv_heads // spec.tp))


def model_values(spec, tokens, seed=0):
    """Bits for a whole model: all different in float32, and any pattern at all otherwise."""
    shape = (spec.layers, 2, tokens, spec.kv_heads, spec.head_dim)
    count = torch.Size(shape).numel()
    generator = torch.Generator().manual_seed(seed)
    if spec.itemsize == 4:
        # An odd multiplier permutes the 32-bit integers, and reaches NaN and subnormal patterns.
        return ((torch.randperm(count, generator=generator) + 1) * 0x9E3779B1).int().reshape(shape)
    return torch.randint(1 << 16, shape, generator=generator).to(BITS[spec.itemsize])


def rows(spec, values, layer, device="cpu"):
    """One layer of logical contents as the key and value tensors that `write` takes."""
    return values[layer].contiguous().view(TORCH_DTYPES[spec.dtype]).to(device).unbind()


def _order_and_sizes(cache):
    spec = cache.spec
    heads = max(1, spec.kv_heads // spec.tp)
    sizes = (spec.layers, 2, cache.num_blocks, spec.block_size, heads, spec.head_dim)
    return spec.layout.replace("C", "KD"), dict(zip("LKBNHD", sizes, strict=True))


def view(cache):
    """A dense cache's own memory, as `[layer, K/V, block, token, head, channel]`."""
    order, sizes = _order_and_sizes(cache)
    physical = cache.buffer.view(BITS[cache.spec.itemsize]).view([sizes[a] for a in order])
    return physical.permute([order.index(axis) for axis in "LKBNHD"])


def contents(cache):
    """A copy of a dense cache's logical contents."""
    return view(cache).cpu().flatten(2, 3).clone()


def store(cache, logical):
    """The inverse of `contents`."""
    order, sizes = _order_and_sizes(cache)
    physical = logical.view(list(sizes.values())).permute(["LKBNHD".index(a) for a in order])
    cache.buffer.copy_(physical.flatten().contiguous().view(torch.uint8))


def blank(spec, rank=0, num_blocks=8, device="cpu", **scales):
    """A cache whose every byte is the sentinel."""
    cache = altkv.PagedCache.allocate(spec, rank, num_blocks=num_blocks, device=device, **scales)
    cache.buffer.fill_(SENTINEL)
    return cache


def block_table(spec, tokens, seed, spare=3):
    """A shuffled table for `tokens`, and the size of the pool that it was drawn from."""
    needed = math.ceil(tokens / spec.block_size)
    return random.Random(seed).sample(range(needed + spare), needed), needed + spare


def slots_of(spec, blocks, tokens):
    return [blocks[t // spec.block_size] * spec.block_size + t % spec.block_size for t in tokens]


def with_tokens(cache, blocks, values, tokens):
    """What `cache` should hold once its shard of `values` for `tokens` has arrived."""
    expected = contents(cache)
    shard = values[:, :, list(tokens), heads_of(cache.spec, cache.rank)]
    expected[:, :, slots_of(cache.spec, blocks, tokens)] = shard
    return expected


def engine(spec, tokens, *, values=None, seed, device="cpu", spare=3):
    """Every rank's cache and their block table. With `values`, they hold those."""
    blocks, pool = block_table(spec, tokens, seed, spare)
    caches = [blank(spec, rank, pool, device) for rank in range(spec.tp)]
    if values is not None:
        for cache in caches:
            store(cache, with_tokens(cache, blocks, values, range(tokens)))
    return caches, blocks


def assert_holds(cache, expected):
    wrong = (contents(cache) != expected).nonzero()
    assert not len(wrong), (
        f"{len(wrong)} differ, first at [layer, K/V, slot, head, channel] {wrong[0]}"
    )
