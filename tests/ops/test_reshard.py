import random

import pytest
import torch

import altkv
import oracle
from altkv.backends import numpy_copy
from oracle import DTYPES, ORDERS


def reshard_and_check(target, src_spec, dst_spec, tokens):
    """Reshard from every source rank to every destination rank, and check every byte of each."""
    values, device = oracle.model_values(src_spec, tokens.stop), target.device
    src, src_blocks = oracle.engine(src_spec, tokens.stop, values=values, seed=1, device=device)
    dst, dst_blocks = oracle.engine(dst_spec, tokens.stop, seed=2, device=device, spare=5)
    before = [oracle.contents(cache) for cache in src]
    for receiver in dst:
        expected = oracle.with_tokens(receiver, dst_blocks, values, tokens)
        for sender in src:
            altkv.reshard(sender, src_blocks, receiver, dst_blocks, tokens, backend=target.backend)
        oracle.assert_holds(receiver, expected)
    for sender, logical in zip(src, before, strict=True):
        oracle.assert_holds(sender, logical)


@pytest.mark.parametrize(
    ("heads", "src", "dst", "tokens"),
    [
        pytest.param(8, {}, {"tp": 2}, range(21), id="upper-half-to-rank-1"),
        pytest.param(4, {}, {"layout": "LBKNHD", "block_size": 6}, range(21), id="blocks-first"),
        pytest.param(4, {}, {"layout": "BKHLND", "block_size": 3}, range(2, 21), id="cross-layer"),
        pytest.param(2, {"tp": 4}, {}, range(9), id="replicated-source"),
        pytest.param(2, {}, {"tp": 4}, range(9), id="replicated-destination"),
        pytest.param(12, {"tp": 3}, {"tp": 4}, range(9), id="tp-that-does-not-divide"),
        pytest.param(2, {"block_size": 64}, {"block_size": 64}, range(1984, 2048), id="prefix-hit"),
        pytest.param(4, {}, {}, range(5, 5), id="no-tokens"),
    ],
)
def test_cases(target, heads, src, dst, tokens):
    reshard_and_check(
        target, oracle.spec(kv_heads=heads, **src), oracle.spec(kv_heads=heads, **dst), tokens
    )


@pytest.mark.parametrize("seed", range(25))
def test_seeded_cases(target, seed):
    draw = random.Random(seed)
    heads = draw.choice([1, 2, 6])
    model = {
        "layers": draw.randint(1, 3),
        "kv_heads": heads,
        "head_dim": draw.choice([1, 7, 46, 80, 128, 576]),
        "dtype": draw.choice(DTYPES),
    }
    src, dst = (
        oracle.spec(
            **model,
            layout=draw.choice(ORDERS),
            block_size=draw.choice([1, 3, 16, 40]),
            tp=draw.choice([tp for tp in (1, 2, 3) if heads % tp == 0 or tp % heads == 0]),
        )
        for _ in range(2)
    )
    start = draw.randrange(30)
    reshard_and_check(target, src, dst, range(start, start + draw.randint(1, 70)))


def test_bytes_into_pages_at_odd_addresses(target):
    fields = {"layers": 1, "kv_heads": 8, "head_dim": 128, "dtype": "fp8", "layout": "LKBNHD"}
    spec = oracle.spec(**fields, block_size=16, tp=2)
    values = oracle.model_values(spec, 6)
    (src, _), blocks = oracle.engine(spec, 6, values=values, seed=0, device=target.device)
    memory = torch.zeros(2, 3, 3077, dtype=torch.uint8, device=target.device)
    pages = memory[..., 5:].unflatten(2, (3, 8, 128))
    dst = altkv.PagedCache.adopt(oracle.spec(**fields, block_size=3), [pages], axes="KBNHD")
    altkv.reshard(src, blocks, dst, [1, 2], range(6), backend=target.backend)
    assert torch.equal(pages[:, 1:, :, :4].flatten(1, 2).cpu(), values[0, :, :, :4])
    assert memory.count_nonzero() == values[0, :, :, :4].count_nonzero()


@pytest.mark.parametrize("run_bytes", [0, 1 << 40], ids=["runs", "buffered"])
@pytest.mark.parametrize("layers", [[0, 1, 2], [2, 1, 0], [0, 1, 3]], ids=str)
@pytest.mark.parametrize("layout", ["HND", "LKBNHD"])
def test_host_copies_between_layers_at_any_spacing(monkeypatch, layout, layers, run_bytes):
    monkeypatch.setattr(numpy_copy, "MIN_RUN_BYTES", run_bytes)
    monkeypatch.setattr(numpy_copy, "BUFFER_BYTES", 2048)
    slab = torch.arange(4 * 8 * 4 * 4 * 16.0).view(4, 8, 4, 4, 16)
    src = altkv.PagedCache.adopt(oracle.spec(layers=3), [slab[n] for n in layers], axes="BHNC")
    spec = oracle.spec(layers=3, layout=layout, block_size=3)
    actual, expected = oracle.blank(spec), oracle.blank(spec)
    for dst, backend in ((actual, "torch"), (expected, "triton")):
        altkv.reshard(src, [5, 6, 1, 0], dst, [2, 3, 4, 0, 7], range(1, 14), backend=backend)
    assert torch.equal(actual.buffer, expected.buffer)


def test_from_and_to_all_720_orders():
    for src, dst in zip(ORDERS, random.Random(0).sample(ORDERS, 720), strict=True):
        specs = (
            oracle.spec(layout=src, kv_heads=3),
            oracle.spec(layout=dst, kv_heads=3, block_size=5),
        )
        reshard_and_check(oracle.Target("torch", "cpu"), *specs, range(1, 7))


def test_only_the_layers_and_heads_that_both_hold(target):
    spec = oracle.spec(layers=3, layer_names=["a", "b", "c"], tp=2)
    values = oracle.model_values(spec, 4)
    (_, src), blocks = oracle.engine(spec, 4, values=values, seed=0, device=target.device)
    dst = oracle.blank(oracle.spec(layers=3, layer_names=["c", "draft", "a"]), device=target.device)
    expected = oracle.contents(dst)
    expected[[0, 2], :, 4:8, 2:] = values[[2, 0], :, :, 2:]
    altkv.reshard(src, blocks, dst, [1], range(4), backend=target.backend)
    oracle.assert_holds(dst, expected)


def test_specs_with_no_layer_in_common_are_refused_but_ranks_with_none_are_not():
    numbered = oracle.blank(oracle.spec())
    named = oracle.blank(oracle.spec(layer_names=["layers.0", "layers.1"]))
    with pytest.raises(altkv.AltKVError, match=r"no layer in common.*'0'.*'layers\.0'"):
        altkv.reshard(numbered, [0], named, [0], range(4))

    first, second = (oracle.blank(oracle.spec(pp=2), rank) for rank in range(2))
    first.buffer.zero_()
    altkv.reshard(first, [0], second, [0], range(4))
    assert second.buffer.unique().tolist() == [oracle.SENTINEL]


def test_bad_input_is_refused_before_any_byte_changes(target):
    def blank(v_scale=1, **fields):
        spec = oracle.spec(**{"dtype": "fp8"} | fields)
        return oracle.blank(spec, device=target.device, v_scale=v_scale)

    src, dst = blank(), blank()
    src.buffer.zero_()
    before = oracle.contents(dst)
    good = {"src": src, "src_blocks": [0, 1], "dst": dst, "dst_blocks": [2, 3], "tokens": range(8)}
    for change, match in [
        ({"src_blocks": [0, 8]}, "src_blocks names block 8, but the cache has blocks 0 to 7"),
        ({"dst_blocks": torch.tensor([2, -1], device=target.device)}, "dst_blocks names block -1"),
        ({"dst_blocks": [2]}, "has 1 blocks of 4 tokens, but token 7 needs 2"),
        ({"dst_blocks": [2, 2]}, "block 2 twice"),
        ({"dst_blocks": [2, 2], "tokens": range(4, 8)}, "block 2 twice"),
        ({"dst_blocks": [2.0, 3.0]}, "whole numbers"),
        ({"tokens": 8}, r"range\(start, stop\)"),
        ({"src": src.buffer}, "src must be a PagedCache"),
        ({"src": blank(kv_heads=2)}, "kv_heads is 2 at the source and 4"),
        ({"src": blank(v_head_dim=4)}, "v_head_dim is 4 at the source and 8"),
        ({"src": blank(dtype="int8_per_token_head")}, "inline scales moves only to its like"),
        ({"src": dst, "src_blocks": [3, 4]}, "same memory and their block tables overlap"),
    ]:
        with pytest.raises(altkv.AltKVError, match=match):
            altkv.reshard(**good | change, backend=target.backend)
    oracle.assert_holds(dst, before)


@pytest.mark.gpu
def test_two_devices_are_refused():
    src, dst = oracle.blank(oracle.spec()), oracle.blank(oracle.spec(), device="cuda")
    with pytest.raises(altkv.AltKVError, match="src is on cpu and dst on cuda:0"):
        altkv.reshard(src, [0], dst, [0], range(4))
