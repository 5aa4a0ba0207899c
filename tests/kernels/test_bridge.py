"""Pallas on torch's memory: in place where JAX can, and otherwise a page at a time."""

import gc

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import altkv
import oracle
from altkv.bridge import dlpack
from altkv.check.memory import sparse_memory

PAGE_BYTES = 4 * 4 * 2 * 32 * 4
SPEC = oracle.spec(head_dim=32, layout="BLHNC")


def write_ones(cache, slots, layer=1):
    rows = torch.ones(len(slots), cache.spec.kv_heads, cache.spec.head_dim, device=cache.device)
    with altkv.watch_pallas() as runs:
        altkv.write(cache, layer, rows, rows, slots, backend="pallas")
    (run,) = runs
    return run


def test_a_gapped_permuted_view_crosses_both_ways_with_no_copy(device):
    slab = torch.arange(6 * 3 * 4 * 4 * 64.0, device=device).view(6, 3, 4, 4, 64)
    views = [slab[1:, layer].transpose(1, 2) for layer in (2, 0)]
    cache = altkv.PagedCache.adopt(oracle.spec(head_dim=32, layout="NHD"), views, axes="BHNC")
    shared = altkv.JaxCache.from_torch(cache)
    assert [array.unsafe_buffer_pointer() for array in shared.arrays] == [slab.data_ptr()]
    assert shared.to_torch().buffer.data_ptr() == slab.data_ptr()
    key, value = altkv.read(shared, 0, [9])
    assert np.array_equal(np.concatenate([key, value], axis=2)[0], views[0][2, :, 1].cpu())


def test_on_the_cpu_the_cost_follows_the_pages_touched():
    """The pool is a TiB of address space, so a copy of it could not be made."""
    pages = sparse_memory(1 << 38, torch.float32, torch.device("cpu")).view(-1, 2, 4, 4, 64)
    cache = altkv.PagedCache.adopt(SPEC, pages.unbind(1), axes="BHNC")
    assert write_ones(cache, [5, -1, 7, 1_000_000]).copied_bytes == 2 * PAGE_BYTES
    with altkv.watch_pallas() as runs:
        altkv.reshard(cache, [1], cache, [99_999], range(1, 2), backend="pallas")
    assert runs == [altkv.PallasRun("reshard", "interpreter", 2 * PAGE_BYTES)]
    assert pages[[1, 1, 250_000, 99_999], 1, :, [1, 3, 0, 1]].unique().tolist() == [1]


def test_a_forbidden_copy_changes_nothing():
    cache = oracle.blank(SPEC)
    before = oracle.contents(cache)
    with altkv.watch_pallas(allow_copies=False), pytest.raises(altkv.AltKVError, match="the CPU"):
        write_ones(cache, [0])
    oracle.assert_holds(cache, before)


def test_memory_that_jax_cannot_share_is_copied_and_says_so(device):
    def misaligned(*shape):
        size = torch.Size(shape).numel()
        return torch.from_dlpack(torch.zeros(size + 1, device=device)[1:]).view(shape)

    pages, rows = misaligned(3, 2, 4, 4, 64), misaligned(1, 4, 32).fill_(1)
    cache = altkv.PagedCache.adopt(SPEC, pages.unbind(1), axes="BHNC")
    with altkv.watch_pallas() as runs:
        altkv.write(cache, 1, rows, rows, [6], backend="pallas")
        assert torch.equal(altkv.read(cache, 1, [6], backend="pallas")[0], rows)
    by_address = runs[0].lowering == "mosaic_gpu"  # which takes new tokens wherever they lie
    assert runs[0].copied_bytes == PAGE_BYTES + (0 if by_address else 2 * rows.nbytes)
    assert runs[1].copied_bytes >= PAGE_BYTES
    assert pages.sum() == pages[1, 1, :, 2].sum() == 256
    with pytest.raises(altkv.AltKVError, match="cannot share an allocation"):
        altkv.JaxCache.from_torch(cache)


def test_one_slot_may_have_any_stride(target):
    cache = altkv.PagedCache.allocate(SPEC, num_blocks=2, device=target.device)
    rows, table = torch.ones(1, 4, 32), torch.tensor([[3, 9]], device=target.device)
    rows = rows.to(target.device)
    altkv.write(cache, 0, rows, rows, table[:, 0], backend=target.backend)
    assert oracle.contents(cache)[0].count_nonzero(dim=(0, 2, 3)).nonzero().tolist() == [[3]]


def test_jax_gives_back_what_it_was_lent(device):
    cache = oracle.blank(SPEC, device=device)
    write_ones(cache, [0])
    altkv.read(cache, 0, [0], backend="pallas")
    storage = StorageWeakRef(cache.buffer.untyped_storage())
    del cache
    gc.collect()
    assert storage.expired()


def test_int64_is_never_cut(target):
    cache = oracle.blank(SPEC, device=target.device)
    rows, expected = torch.zeros(3, 4, 32, device=target.device), oracle.contents(cache)
    expected[0, :, 6] = 0
    slots = torch.tensor([2**32 + 1, 6, 3 - 2**32], device=target.device)
    altkv.write(cache, 0, rows, rows, slots, backend=target.backend)
    oracle.assert_holds(cache, expected)
    with pytest.raises(altkv.AltKVError, match="would cut"):
        dlpack.array_of(slots)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [32, 46])
def test_on_a_gpu_it_writes_in_place_and_says_how(head_dim):
    cache = altkv.PagedCache.allocate(oracle.spec(head_dim=head_dim), num_blocks=8, device="cuda")
    with altkv.watch_pallas(allow_copies=False):
        assert write_ones(cache, [3, 9]) == altkv.PallasRun("write", "mosaic_gpu", 0)
    assert cache.buffer.view(torch.float32).sum() == 2 * 2 * 4 * head_dim


@pytest.mark.gpu
@pytest.mark.parametrize("gib", [3, 5])
@pytest.mark.parametrize("dtype", ["fp8_e4m3", "bfloat16"])
@pytest.mark.parametrize("head_dim", [128, 24])
def test_a_cache_above_2_gib(gib, dtype, head_dim):
    spec = oracle.spec(layers=2, kv_heads=2, head_dim=head_dim, dtype=dtype, block_size=16)
    blocks = (gib << 30) // (spec.token_bytes(spec.holding(0)) * 16)
    cache = altkv.PagedCache.allocate(spec, num_blocks=blocks, device="cuda")
    values, last = oracle.model_values(spec, 2), blocks - 1
    rows = oracle.rows(spec, values, 1, "cuda")
    with altkv.watch_pallas(allow_copies=False):
        altkv.write(cache, 1, *rows, [16 * last + 3, 16 * last + 4], backend="pallas")
        altkv.reshard(cache, [last], cache, [last - 1], range(3, 5), backend="pallas")

    pages = cache.buffer.view(oracle.BITS[spec.itemsize]).view(2, blocks, 2, 16, 2, head_dim)
    for block in (last, last - 1):
        assert torch.equal(pages[1, block, :, 3:5].permute(2, 1, 0, 3).cpu(), values[1])
    pages[1, -2:, :, 3:5] = 0
    assert not cache.buffer.view(torch.int64).max()
    assert not cache.buffer.view(torch.int64).min()
    del cache, pages
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_jax_and_torch_streams_are_ordered_both_ways():
    spec = oracle.spec(layers=1, kv_heads=8, head_dim=128, dtype="bf16", block_size=16)
    cache = altkv.PagedCache.allocate(spec, num_blocks=8192, device="cuda")
    slots = torch.arange(cache.num_slots, device="cuda")
    rows = torch.zeros(len(slots), 8, 128, dtype=torch.bfloat16, device="cuda")
    altkv.write(cache, 0, rows, rows, slots, backend="pallas")  # compiles
    last = cache.buffer.view(torch.bfloat16)[-1024:]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for step in range(1, 6):
            torch.cuda._sleep(200_000_000)
            rows.fill_(step)
            altkv.write(cache, 0, rows, rows, slots, backend="pallas")
            assert last.clone().unique().tolist() == [step]


@pytest.mark.gpu
def test_a_cuda_graph_is_refused():
    cache = oracle.blank(SPEC, device="cuda")
    rows, slots = torch.ones(1, 4, 32, device="cuda"), torch.zeros(1, dtype=int, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        rows += 1
        with pytest.raises(altkv.AltKVError, match="cannot capture"):
            altkv.write(cache, 0, rows, rows, slots, backend="pallas")
