"""Every backend's tracker, through the interface that transfers use."""

import gc
import weakref

import numpy as np
import pytest
import torch

import altkv
import oracle
from altkv.backends import kernels
from altkv.backends.checksum import checksum
from altkv.backends.slots import dense_slots
from altkv.cache.base import dense_regions
from altkv.cache.tables import Place
from altkv.core.layout import Shape, Slots
from altkv.transfer.data.staging import make_staging


def wait(pending):
    while not pending.done():
        pass
    return pending


def random_chunk(seed, device):
    """Eight tokens of two layers, K and V, three heads and 16 channels."""
    generator = torch.Generator().manual_seed(seed)
    bits = torch.randint(1 << 15, (8, 2, 2, 3, 16), generator=generator, dtype=torch.int16)
    memory = bits.to(device).view(torch.bfloat16)
    return dense_regions(memory, "BNLKHD", Shape(2, 8, 3, 1, (16, 16), 2)), memory.view(torch.int16)


@pytest.mark.parametrize("summed", ["src", "dst", None])
def test_a_tracked_move_copies_and_sums_what_it_copied(target, summed):
    (src, source), (dst, destination) = (random_chunk(seed, target.device) for seed in (0, 1))
    expected = destination.clone()
    expected[4:7] = source[1:4]
    tracker = kernels(target.backend, source.device).tracker(source.device)
    move = tracker.reshard(src, dst, None, summed=summed)
    pending = wait(move(dense_slots(range(1, 4)), dense_slots(range(4, 7)), 99, 7))
    assert torch.equal(destination, expected)
    total = int(checksum(src, range(1, 4), seed=99, first_token=7)) % 2**64
    assert pending.checksum() == (total if summed else 0)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def clear_a_block(staging, cache):
    return staging.clear([Place(0, Slots(np.array([1]), 4, range(4)), cache.holding)])


def test_dropping_staging_frees_its_memory_and_the_cache(no_collector, device):
    """With each device's default backend. Triton's interpreter has reference cycles of its own."""
    cache = oracle.blank(oracle.spec(), device=device)
    staging = make_staging(cache, 1024, None, patience=1)
    wait(clear_a_block(staging, cache))
    memories = [weakref.ref(t.untyped_storage()) for t in (cache.buffer, staging.memory)]
    staging.close()
    del cache, staging
    assert [memory() is None for memory in memories] == [True, True]


def test_a_kernel_that_is_never_served_does_not_keep_staging(no_collector, device):
    cache = altkv.JaxCache.from_torch(oracle.blank(oracle.spec(), device=device))
    staging = make_staging(cache, 1024, None, patience=60)
    assert not clear_a_block(staging, cache).done()
    memory = weakref.ref(staging.memory.untyped_storage())
    staging.close()
    del staging
    assert memory() is None
