"""`write` and `read`, on every backend."""

import gc
import random

import pytest
import torch

import altkv
import oracle
from altkv.core.layout import VLLM_LAYOUTS
from oracle import DTYPES, ORDERS


def write_and_check(target, spec, slots, *, rank=0, num_blocks=8, layer=1):
    cache = oracle.blank(spec, rank, num_blocks, target.device)
    values = oracle.model_values(spec, len(slots))[:, :, :, oracle.heads_of(spec, rank)]
    expected = oracle.contents(cache)
    expected[layer][:, slots] = values[layer]
    key, value = oracle.rows(spec, values, layer, target.device)
    altkv.write(cache, layer, key, value, slots, backend=target.backend)
    oracle.assert_holds(cache, expected)
    read = altkv.read(cache, layer, slots, backend=target.backend)
    assert torch.equal(oracle.bits(torch.stack(read)), values[layer])


@pytest.mark.parametrize("layout", [*VLLM_LAYOUTS, "LKBNHD", "BKHLND", "LKHBND"])
def test_named_layouts(target, layout):
    write_and_check(target, oracle.spec(layout=layout, tp=2), [9, 30, 2, 3, 17], rank=1)


def test_all_720_orders():
    for order in ORDERS:
        spec = oracle.spec(layout=order, kv_heads=3, head_dim=5)
        write_and_check(oracle.Target("torch", "cpu"), spec, [9, 30, 2])


@pytest.mark.parametrize("seed", range(25))
def test_seeded_cases(target, seed):
    draw = random.Random(seed)
    spec = oracle.spec(
        layout=draw.choice(ORDERS),
        dtype=draw.choice(DTYPES),
        kv_heads=draw.choice([1, 2, 3, 8]),
        head_dim=draw.choice([1, 7, 46, 64, 80, 96, 128, 576]),
        block_size=draw.choice([1, 3, 16, 17]),
    )
    slots = draw.sample(range(9 * spec.block_size), draw.randint(1, 9 * spec.block_size))
    write_and_check(target, spec, slots, num_blocks=9, layer=draw.randrange(2))


def test_a_long_write(target):
    spec = oracle.spec(kv_heads=8, head_dim=128, dtype="bfloat16", block_size=16)
    write_and_check(target, spec, random.Random(0).sample(range(800), 777), num_blocks=50)


def test_the_oracle_catches_a_writer_that_takes_hnd_for_flat_nhd():
    spec = oracle.spec(layout="HND")
    cache, values = oracle.blank(spec), oracle.model_values(spec, 4)
    expected = oracle.with_tokens(cache, [0], values, range(4))
    cache.buffer.view(torch.int32).view(2, 32, 4, 2, 8)[:, :4] = values.permute(0, 2, 3, 1, 4)
    with pytest.raises(AssertionError, match="differ"):
        oracle.assert_holds(cache, expected)


@pytest.mark.parametrize("slot_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    ("slots", "written"),
    [
        ([3, -1, -1, 20], {0: 3, 3: 20}),
        ([-1, 0, -7, 31], {1: 0, 3: 31}),
        ([-1, -1, -1, -1], {}),
        ([], {}),
        ([3, 32, 2**31 - 1, 20], {0: 3, 3: 20}),
        ([3, 20], {0: 3, 1: 20}),
    ],
)
def test_padding_and_edge_slots(target, slots, written, slot_dtype):
    # The cache is the middle of a larger allocation, so that a stray write would show.
    slab = torch.full((3, 8, 4, 4, 16), 7.0, device=target.device)
    cache = altkv.PagedCache.adopt(oracle.spec(layers=1), [slab[1]], axes="BHNC")
    rows = torch.full((4, 4, 16), torch.nan)
    expected = slab.cpu().clone()
    for row, slot in written.items():
        rows[row] = torch.arange(64.0).view(4, 16) + 100 * (row + 1)
        expected[1, slot // 4, :, slot % 4] = rows[row]
    key, value = rows.to(target.device).chunk(2, dim=-1)
    slots = torch.tensor(slots, dtype=slot_dtype, device=target.device)
    altkv.write(cache, 0, key, value, slots, backend=target.backend)
    assert torch.equal(slab.cpu(), expected)


def test_padding_reads_as_zeros(target):
    cache = oracle.blank(oracle.spec(), device=target.device)
    key, value = altkv.read(cache, 0, [-1, 0], backend=target.backend)
    assert [bool(rows.any()) for rows in (*key, *value)] == [False, True, False, True]
    assert altkv.read(cache, 0, [], backend=target.backend)[0].shape == (0, 4, 8)


def test_int32_slots_past_2_31_and_2_32_bytes(target):
    # Pages of the allocation that are never touched cost nothing on the CPU.
    stride, spec = 2**30 + 64, oracle.spec(layers=1, dtype="fp8_e4m3")
    memory = torch.empty(5 * stride + 256, dtype=torch.uint8, device=target.device)
    pages = memory.as_strided((6, 4, 4, 16), (stride, 64, 16, 1)).fill_(oracle.SENTINEL)
    cache = altkv.PagedCache.adopt(spec, [pages], axes="BHNC")
    values = oracle.model_values(spec, 2)
    slots = torch.tensor([2 * 4 + 1, 4 * 4 + 1], dtype=torch.int32, device=target.device)
    altkv.write(
        cache, 0, *oracle.rows(spec, values, 0, target.device), slots, backend=target.backend
    )
    altkv.reshard(cache, [4], cache, [5], range(1, 2), backend=target.backend)

    expected = torch.full(pages.shape, oracle.SENTINEL, dtype=torch.uint8)
    expected[[2, 4, 5], :, 1] = torch.cat(tuple(values[0]), dim=-1)[[0, 1, 1]]
    assert torch.equal(pages.cpu(), expected)
    read = altkv.read(cache, 0, slots, backend=target.backend)
    assert torch.equal(oracle.bits(torch.stack(read)), values[0])


@pytest.mark.parametrize(
    ("heads", "widths"), [(2, (46, 46)), (2, (80, 80)), (3, (96, 40)), (1, (512, 64)), (1, (8, 24))]
)
def test_slices_of_one_qkv_tensor(target, heads, widths):
    spec = oracle.spec(layers=1, kv_heads=heads, head_dim=widths[0], v_head_dim=widths[1])
    cache = oracle.blank(spec, device=target.device)
    pages = cache.buffer.view(torch.float32).view(8, heads, 4, sum(widths))
    sizes = [2 * heads * widths[0], heads * widths[0], heads * widths[1]]
    qkv = torch.arange(3.0 * sum(sizes), device=target.device).view(3, -1)
    key, value = (part.unflatten(1, (heads, -1)) for part in qkv.split(sizes, dim=1)[1:])
    if heads == 1:  # its stride means nothing, so it may be anything
        key = key.as_strided(key.shape, (key.stride(0), 12345, 1))

    expected = pages.clone()
    expected[[5, 0, 5], :, [1, 3, 2]] = torch.cat([key, value], dim=-1)
    altkv.write(cache, 0, key, value, [21, 3, 22], backend=target.backend)
    assert torch.equal(pages, expected)
    read = altkv.read(cache, 0, [21, 3, 22], backend=target.backend)
    assert torch.equal(read[0], key)
    assert torch.equal(read[1], value)


def test_any_input_strides(target):
    cache = oracle.blank(oracle.spec(), device=target.device)
    key = torch.arange(96.0, device=target.device).view(8, 4, 3).permute(2, 1, 0)
    value = -torch.arange(8.0, device=target.device).expand(3, 4, 8)
    slots = torch.tensor([4, 0, 9, 0, 6], device=target.device)[::2]
    altkv.write(cache, 1, key, value, slots, backend=target.backend)
    assert torch.equal(
        oracle.contents(cache)[1][:, [4, 9, 6]], oracle.bits(torch.stack([key, value]))
    )


def test_bad_input_is_refused_before_any_byte_changes(target):
    spec = oracle.spec(kv_heads=2, block_size=4)
    cache = oracle.blank(spec, device=target.device)
    before = oracle.contents(cache)
    rows = torch.ones(3, 2, 8, device=target.device)
    pages = cache.buffer.view(torch.float32).view(2, 8, 2, 4, 16)
    good = {"cache": cache, "layer": 0, "key": rows, "value": rows, "slots": [0, 1, 2]}
    for change, match in [
        # New tokens and the cache cannot be passed for each other, whatever the cache's layout.
        ({"key": rows.transpose(0, 1)}, "token-major whatever the cache's layout"),
        ({"key": pages[0]}, "token-major"),
        ({"key": cache}, "key must be a torch tensor"),
        ({"cache": pages}, "PagedCache.adopt"),
        ({"value": rows[..., :7]}, r"value has shape \(3, 2, 7\).*2 heads, 8 channels"),
        ({"value": rows[:2]}, "key has 3 tokens.*value has 2"),
        ({"value": rows.half()}, "value is torch.float16 and the cache is torch.float32"),
        ({"value": rows.to("meta")}, "value is on meta"),
        ({"slots": [0, 1, 2, 3]}, "4 slots for 3 tokens"),
        ({"slots": [0.5]}, "whole numbers"),
        ({"slots": [[0], [1, 2]]}, "whole numbers"),
        ({"slots": torch.zeros(3)}, "int32 or int64"),
        ({"slots": torch.zeros(3, dtype=torch.int64, device="meta")}, "slots is on meta"),
        ({"layer": 2}, "layer must be a whole number from 0 to 1, not 2"),
        ({"layer": -1}, "from 0 to 1"),
        ({"backend": "cuda"}, "unknown backend 'cuda': use one of torch, triton, pallas"),
    ]:
        with pytest.raises(altkv.AltKVError, match=match):
            altkv.write(**good | {"backend": target.backend} | change)
    with pytest.raises(altkv.AltKVError, match="slot 32 is past the cache's last, 31"):
        altkv.read(cache, 0, [32], backend=target.backend)
    oracle.assert_holds(cache, before)


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ({"rank": 1}, "with tp=1, rank must be a whole number from 0 to 0"),
        ({"num_blocks": 0}, "num_blocks must be"),
        ({"num_blocks": 1 << 40}, "could not allocate .* use fewer blocks"),
        ({"device": "tpu"}, "use 'cpu' or 'cuda'"),
        ({"device": "cuda:99"}, "there is no device 'cuda:99'"),
        ({"k_scale": 2.0}, "a float32 cache has no scales"),
    ],
)
def test_bad_allocations(arguments, match):
    with pytest.raises(altkv.AltKVError, match=match):
        altkv.PagedCache.allocate(oracle.spec(), **{"num_blocks": 1} | arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "fp8_e4m3"])
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_write_replays_from_a_cuda_graph(backend, dtype):
    cache = altkv.PagedCache.allocate(oracle.spec(dtype=dtype), num_blocks=8, device="cuda")
    rows = torch.zeros(2, 3, 4, 8, dtype=torch.bfloat16, device="cuda")
    slots = torch.full((3,), -1, device="cuda")
    altkv.write(cache, 1, *rows, slots, backend=backend)
    gc.collect()  # freeing what earlier tests left could spoil the capture, as could their threads
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        altkv.write(cache, 1, *rows, slots, backend=backend)

    rows.copy_(torch.randn(rows.shape, generator=torch.Generator().manual_seed(0)))
    slots.copy_(torch.tensor([30, -1, 5]))
    expected = oracle.contents(cache)
    expected[1][:, [30, 5]] = oracle.bits(rows[:, [0, 2]].cpu().to(cache.dtype))
    graph.replay()
    oracle.assert_holds(cache, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_no_operation_waits_for_the_gpu(backend):
    src, dst = (oracle.blank(oracle.spec(dtype="fp8"), device="cuda") for _ in range(2))
    rows, slots = torch.ones(2, 3, 4, 8, device="cuda"), torch.arange(3, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        altkv.write(src, 0, *rows, slots, backend=backend)
        altkv.reshard(src, [0], dst, [1], range(3), backend=backend)
        key, _ = altkv.read(dst, 0, slots + 4, dtype=torch.float32, backend=backend)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(key, rows[0])
