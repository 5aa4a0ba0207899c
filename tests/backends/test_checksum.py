"""The checksum: one number from every backend, which any change or misplacement alters."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

import oracle
from altkv.core.checksum import seed_of
from altkv.core.layout import Slots
from altkv.transfer.data.staging import Staging
from altkv.transfer.endpoint import describe_rank
from altkv.transfer.protocol.allocator import Extent
from altkv.transfer.protocol.handshake import negotiate

SEED = seed_of("ticket")


def by_definition(parts, tokens, seed):
    """In Python's own integers. Each of `parts` is `[token, layer, head, byte]`."""
    total = 0
    for part, rows in enumerate(parts):
        for n, layer, head in itertools.product(*map(range, rows.shape[:3])):
            x = (seed + tokens[n] * rows.shape[2] + head + (layer << 48)) % 2**64
            x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
            row = bytes(rows[n, layer, head].tolist())
            for index in range(-(-len(row) // 4)):
                weight = (index + (part << 16) + 1) * 0x9E3779B1 % 2**32
                weight = (weight ^ weight >> 15) * 0x85EBCA6B % 2**32 | 1
                word = int.from_bytes(row[4 * index : 4 * index + 4], "little")
                total += (x ^ x >> 31 | 1) * weight * word
    return total % 2**64


class Rank:
    """A cache of random bytes, and its staging, for chunks with layers, heads and K/V in order."""

    def __init__(self, target, **fields):
        spec = oracle.spec(**fields)
        self.cache = oracle.blank(spec, device=target.device)
        generator, size = torch.Generator().manual_seed(0), self.cache.buffer.shape
        self.cache.buffer.copy_(torch.randint(256, size, generator=generator))
        self.staging = Staging(self.cache, self.cache.device, 1 << 20, target.backend)
        info = describe_rank(self.staging.cache, "m", 1 << 20, checksum=True)
        (chunk_format,) = negotiate(info, info)
        self.formats = {
            kernel: replace(chunk_format, layout="BNLHKD") for kernel in ("pack", "unpack")
        }

    def run(self, kernel, tokens, position=3, seed=SEED):
        chunk_format = self.formats[kernel]
        size, block = chunk_format.token_bytes, self.cache.spec.block_size
        extent = Extent(position * size, (position + len(tokens)) * size, size, 0)
        slots = Slots(np.array([5, 2, 7]), block, tokens)
        pending = getattr(self.staging, kernel)(
            chunk_format, extent, slots, seed=seed, first=tokens.start
        )
        while not pending.done():
            pass
        self.staged = self.staging.memory[extent.start : extent.stop].view(len(tokens), 2, 4, -1)
        return pending.checksum()


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": "float32"},
        {"dtype": "bfloat16", "head_dim": 128, "layout": "BLNHC"},
        {"dtype": "fp8_e4m3", "head_dim": 46, "v_head_dim": 7, "layout": "LBHKDN"},
        {"dtype": "fp8_e5m2", "head_dim": 6},
        {"dtype": "float16", "head_dim": 576, "v_head_dim": 33},
        # Triton moves these rows of K and V as one where they adjoin, and apart in the last.
        {"dtype": "bfloat16", "head_dim": 34, "layout": "NHD"},
        {"dtype": "fp8_e4m3", "head_dim": 68, "layout": "HND"},
        {"dtype": "fp8_e4m3", "head_dim": 68, "layout": "LBKHND"},
    ],
    ids=lambda fields: "-".join(map(str, fields.values())),
)
def test_every_backend_gives_the_defined_sum(target, fields):
    rank, tokens = Rank(target, **fields), range(2, 9)
    packed, spec = rank.run("pack", tokens), rank.cache.spec
    parts = rank.staged.cpu().split([width * spec.itemsize for width in spec.widths], -1)
    assert packed == by_definition(parts, tokens, SEED) == rank.run("unpack", tokens)


def test_sum_follows_position_and_request_but_not_chunking():
    rank, tokens = Rank(oracle.Target("torch", "cpu")), range(2, 8)
    halves = rank.run("pack", tokens[:2], position=9) + rank.run("pack", tokens[2:], position=0)
    good, staged = rank.run("pack", tokens), rank.staged
    assert halves % 2**64 == good
    assert rank.run("unpack", range(3, 9)) != good
    assert rank.run("unpack", tokens, seed=seed_of("another")) != good

    words = staged.view(torch.int32)
    original, sums = words.clone(), {good}
    changes = [original.roll(1, axis) for axis in range(4)]
    changes += [original.roll(8, 3), original ^ -(2**31)]  # K for V, and every sign
    for changed in changes:
        words.copy_(changed)
        sums.add(rank.run("unpack", tokens))
    assert len(sums) == 1 + len(changes)
