"""An engine's own tensors, used in place."""

import numpy as np
import pytest
import torch

import altkv
import oracle
from altkv.cache.tables import Place
from altkv.core.layout import Slots
from altkv.transfer.data.staging import Staging

LAYERS, BLOCKS, SIZE, HEADS, WIDTH = 2, 5, 4, 3, 8
SIZES = {"L": LAYERS, "K": 2, "B": BLOCKS, "N": SIZE, "H": HEADS, "D": WIDTH}


def round_trip(target, cache, logical):
    """Write into `cache` and reshard out of it and back. `logical()` views it as `LKBNHD`."""
    plain = oracle.spec(kv_heads=HEADS, block_size=3)
    values = oracle.model_values(plain, 7)
    expected = oracle.bits(logical()).flatten(2, 3).clone()
    slots = oracle.slots_of(cache.spec, [3, 1], range(7))
    for layer in range(LAYERS):
        rows = oracle.rows(plain, values, layer, target.device)
        altkv.write(cache, layer, *rows, slots, backend=target.backend)
    (other,), blocks = oracle.engine(plain, 7, seed=0, device=target.device)
    wanted = oracle.with_tokens(other, blocks, values, range(7))
    altkv.reshard(cache, [3, 1], other, blocks, range(7), backend=target.backend)
    altkv.reshard(other, blocks, cache, [0, 4], range(7), backend=target.backend)

    oracle.assert_holds(other, wanted)
    expected[:, :, slots] = expected[:, :, oracle.slots_of(cache.spec, [0, 4], range(7))] = values
    assert torch.equal(oracle.bits(logical()).flatten(2, 3), expected)


def engine_tensor(axes, order, device):
    """A tensor with dimensions `axes` whose memory lies in `order`, as an older vLLM makes it."""
    memory = torch.full([SIZES[axis] for axis in order], 7.0, device=device)
    return memory.permute([order.index(axis) for axis in axes])


@pytest.mark.parametrize(
    ("axes", "stride_order"),
    [
        ("KBNHD", (0, 1, 2, 3, 4)),
        ("KBNHD", (0, 1, 3, 2, 4)),
        ("BKNHD", (0, 1, 2, 3, 4)),
        ("BKNHD", (0, 1, 3, 2, 4)),
        pytest.param("KBNHD", (1, 0, 2, 3, 4), id="hybrid-blocks-first"),
        ("LKBNHD", (2, 0, 1, 3, 4, 5)),
        ("LKBNHD", (2, 4, 0, 1, 3, 5)),
        ("LBKNHD", (1, 2, 4, 0, 3, 5)),
    ],
)
def test_older_vllm_forms(target, axes, stride_order):
    layout = altkv.layout_from_stride_order(axes, stride_order)
    if "L" in axes:
        tensors = engine_tensor(axes, layout, target.device)
    else:  # each layer is an allocation of its own
        tensors = [engine_tensor(axes, layout, target.device) for _ in range(LAYERS)]
    cache = altkv.PagedCache.adopt(oracle.spec(kv_heads=HEADS, layout=layout), tensors, axes=axes)
    order = [("L" + axes.removeprefix("L")).index(axis) for axis in "LKBNHD"]
    round_trip(target, cache, lambda: torch.stack(list(tensors)).permute(order))


def test_separate_key_and_value_tensors(target):
    pairs = [
        (engine_tensor("BNHD", "BNHD", target.device), engine_tensor("BNHD", "BNHD", target.device))
        for _ in range(LAYERS)
    ]
    cache = altkv.PagedCache.adopt(oracle.spec(kv_heads=HEADS, layout="LKBNHD"), pairs, axes="BNHD")
    round_trip(target, cache, lambda: torch.stack([torch.stack(pair) for pair in pairs]))
    with pytest.raises(altkv.AltKVError, match="several allocations"):
        cache.buffer.zero_()


def test_padded_pages_at_an_odd_offset(target):
    page = HEADS * SIZE * 2 * WIDTH
    memory = torch.full((3 + BLOCKS * LAYERS * (page + 5),), 7.0, device=target.device)
    padded = memory[3:].view(BLOCKS, LAYERS, page + 5)
    pages = padded[..., :page].unflatten(2, (HEADS, SIZE, 2 * WIDTH))
    spec = oracle.spec(kv_heads=HEADS, layout="BLHNC")
    cache = altkv.PagedCache.adopt(spec, pages.unbind(1), axes="BHNC")
    round_trip(target, cache, lambda: pages.unflatten(4, (2, WIDTH)).permute(1, 4, 0, 3, 2, 5))
    assert torch.cat([memory[:3], padded[..., page:].flatten()]).unique().tolist() == [7]
    assert cache.buffer.data_ptr() == memory.data_ptr()


def test_mla_latent_is_one_head_with_k_and_v_end_to_end(target):
    fields = {"layers": 1, "kv_heads": 1, "head_dim": 512, "v_head_dim": 64}
    src, dst = (torch.zeros(5, size, 576, device=target.device) for size in (4, 8))
    caches = [
        altkv.PagedCache.adopt(oracle.spec(**fields, layout="BND", **more), [tensor], axes="BNC")
        for tensor, more in ((src, {}), (dst, {"block_size": 8, "tp": 2}))
    ]
    latent = torch.arange(1.0, 6 * 576 + 1, device=target.device).view(6, 1, 576)
    slots = [12, 13, 14, 15, 4, 5]
    altkv.write(caches[0], 0, *latent.split([512, 64], dim=-1), slots, backend=target.backend)
    altkv.reshard(caches[0], [3, 1], caches[1], [2], range(6), backend=target.backend)
    assert torch.equal(src.view(-1, 1, 576)[slots], latent)
    assert torch.equal(dst[2, :6], latent[:, 0])
    assert src.count_nonzero() == dst.count_nonzero() == latent.numel()


def test_one_layer_of_a_block_outermost_slab(target):
    slab = torch.full((6, 3, HEADS, SIZE, 2 * WIDTH), 7.0, device=target.device)
    spec = oracle.spec(layers=1, layer_names=["2"], kv_heads=HEADS, layout="BLHNC")
    cache = altkv.PagedCache.adopt(spec, [slab[:, 2]], axes="BHNC")
    expected = slab.clone()

    rows = torch.arange(1.0, 1 + SIZE * HEADS * 2 * WIDTH, device=target.device).view(
        SIZE, HEADS, -1
    )
    altkv.write(cache, 0, *rows.chunk(2, dim=-1), range(16, 20), backend=target.backend)
    expected[4, 2] = rows.transpose(0, 1)
    assert torch.equal(slab, expected)

    staging = Staging(cache, cache.device, 1024, target.backend)
    staging.clear([Place(0, Slots(np.array([4]), SIZE, range(1, 4)), cache.holding)])
    expected[4, 2, :, 1:] = 0
    assert torch.equal(slab, expected)

    whole = oracle.spec(layers=3, kv_heads=HEADS, layout="NHD")
    values = oracle.model_values(whole, SIZE)
    (src,), blocks = oracle.engine(whole, SIZE, values=values, seed=0, device=target.device)
    altkv.reshard(src, blocks, cache, [4], range(SIZE), backend=target.backend)
    expected = oracle.bits(expected)
    expected[4, 2] = torch.cat(tuple(values[2]), dim=-1).transpose(0, 1)
    assert torch.equal(oracle.bits(slab), expected)


@pytest.mark.parametrize(
    ("shape", "axes", "layout", "key_at"),
    [
        # As many heads as tokens in a block.
        ((5, 4, 4, 16), "BHNC", "HND", lambda t: t[1, :, 2, :8]),
        ((5, 4, 4, 16), "BNHC", "NHD", lambda t: t[1, 2, :, :8]),
        # Two heads: is the axis of size 2 the heads, or K and V?
        ((5, 2, 4, 2, 8), "BHNKD", "HND", lambda t: t[1, :, 2, 0]),
        ((5, 2, 4, 2, 8), "BKNHD", "LBKNHD", lambda t: t[1, 0, 2]),
    ],
)
def test_the_declaration_decides_an_ambiguous_shape(target, shape, axes, layout, key_at):
    tensor, heads = torch.zeros(shape, device=target.device), shape[axes.index("H")]
    spec = oracle.spec(layers=1, kv_heads=heads, layout=layout)
    with pytest.raises(altkv.AltKVError, match="does not say what its dimensions mean"):
        altkv.PagedCache.adopt(spec, [tensor])
    key = torch.arange(1.0, 1 + heads * 8, device=target.device).view(1, heads, 8)
    cache = altkv.PagedCache.adopt(spec, [tensor], axes=axes)
    altkv.write(cache, 0, key, -key, [6], backend=target.backend)
    assert torch.equal(key_at(tensor), key[0])


def test_tensors_made_in_inference_mode(target):
    with torch.inference_mode():
        tensor = torch.zeros(5, 4, 4, 16, device=target.device)
    cache = altkv.PagedCache.adopt(oracle.spec(layers=1), [tensor], axes="BHNC")
    rows = torch.ones(1, 4, 8, device=target.device, requires_grad=True)
    altkv.write(cache, 0, rows, rows, [6], backend=target.backend)
    assert tensor.sum() == tensor[1, :, 2].sum() == 64


PAGES = torch.zeros(2, 5, 4, 4, 16)


@pytest.mark.parametrize(
    ("tensors", "axes", "match"),
    [
        (PAGES, "LBNHC", "declares layout LBHNC.*lie in the order LBNHC"),
        (PAGES, "BHNC", r"names 4 dimensions, but a tensor has shape \(2, 5, 4, 4, 16\)"),
        (PAGES, "LBHHC", "cannot read axes='LBHHC'"),
        (PAGES, "LBHND", r"\(key, value\) pair"),
        (PAGES[:, :, 0], "LBNC", "4 heads, so the axes must include H"),
        ([PAGES[0]], "BHNC", "the spec has 2 layers, but the tensors have 1"),
        ([PAGES[0], PAGES[0]], "BHNC", "same memory"),
        ([PAGES[0], None], "BHNC", "must be a torch tensor"),
        ({"a": PAGES[0]}, "BHNC", "not a dict"),
        (PAGES[:, :, :2], "LBHNC", r"sizes \(5, 2, 4, 8\).*needs \(5, 4, 4, 8\)"),
        (PAGES[:, :0], "LBHNC", "no blocks"),
        (PAGES[..., :8], "LBHNC", "axis C of BHNC must have size 16"),
        (PAGES.half(), "LBHNC", "a tensor is torch.float16"),
        (PAGES.int(), "LBHNC", "a tensor is torch.int32"),
        (PAGES[:, :1].expand(2, 5, 4, 4, 16), "LBHNC", "axis B overlaps"),
        ([PAGES[0], torch.zeros(5, 4, 4, 20)[..., :16]], "BHNC", "layer 1 has strides"),
        ([PAGES[0], PAGES[1].to("meta")], "BHNC", "is on meta"),
        (PAGES.to("meta"), "LBHNC", "use 'cpu' or 'cuda'"),
    ],
)
def test_refusals(tensors, axes, match):
    with pytest.raises(altkv.AltKVError, match=match):
        altkv.PagedCache.adopt(oracle.spec(), tensors, axes=axes)
