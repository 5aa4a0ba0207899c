"""Narrow rows of K and V move as one, and on a GPU in flat tiles. The CPU interprets those here."""

from functools import partial

import numpy as np
import pytest
import torch

from altkv.backends import torch_backend, triton_backend
from altkv.backends.slots import dense_slots
from altkv.cache.base import dense_regions
from altkv.core.layout import Shape, Slots
from altkv.triton_kernels import reshard_launch, tiles
from ranks import wait_for

TOKENS = range(3, 360)  # with three heads, one more row of tiles than they fill
PADDED = range(3, 368)


@pytest.fixture
def flat_tiles(monkeypatch):
    """Has every device take a GPU's tiles, and lists whether each was flat."""
    chosen = []

    def choose(*arguments):
        tile = tiles.reshard_tile(*arguments[:-1], torch.device("cuda"))
        chosen.append(tile.flat)
        return tile

    monkeypatch.setattr(reshard_launch, "reshard_tile", choose)
    return chosen


def noise(layout, shape, dtype, device):
    generator = torch.Generator().manual_seed(shape.block_size)
    data = torch.randint(256, (shape.elements * shape.itemsize,), generator=generator)
    memory = data.to(device, torch.uint8).view(dtype)
    return memory, dense_regions(memory, layout, shape)


@pytest.mark.parametrize(
    ("dtype", "width", "layout", "joined"),
    [
        (torch.uint8, 68, "HND", True),
        (torch.bfloat16, 12, "BLNHC", True),
        (torch.float32, 3, "NHD", True),
        (torch.uint8, 12, "LBKHND", False),
        (torch.uint8, 6, "HND", False),
    ],
)
def test_a_pack_and_an_unpack_give_the_references_bytes_and_checksums(
    flat_tiles, device, dtype, width, layout, joined
):
    pages = Shape(1, 24, 3, 16, (width, width), dtype.itemsize)
    slots = partial(Slots, np.random.default_rng(0).permutation(24), 16)
    chunk_slots = dense_slots(range(5, 5 + len(TOKENS)))
    results = []
    for backend in (torch_backend, triton_backend):
        cache_bytes, cache = noise(layout, pages, dtype, device)
        chunk_bytes, chunk = noise("BLNHC", pages._replace(blocks=400, block_size=1), dtype, device)
        tracker = backend.tracker(cache_bytes.device)
        packed = tracker.reshard(cache, chunk, None, summed="dst")(slots(TOKENS), chunk_slots, 7, 3)
        wait_for(packed.done, "the pack")
        cache_bytes.view(torch.uint8).fill_(1)
        if not tracker.pads:
            zeros = dense_regions(torch.zeros_like(cache_bytes), layout, pages)
            backend.reshard(zeros, cache)(slots(PADDED), slots(PADDED))
        unpack = tracker.reshard(chunk, cache, None, summed="src")
        unpacked = unpack(chunk_slots, slots(PADDED if tracker.pads else TOKENS), 7, 3)
        wait_for(unpacked.done, "the unpack")
        assert packed.checksum() == unpacked.checksum() != 0
        memory = torch.cat([cache_bytes, chunk_bytes]).view(torch.uint8)
        results.append((memory, packed.checksum()))
    assert flat_tiles == [joined] * 2
    assert torch.equal(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]
