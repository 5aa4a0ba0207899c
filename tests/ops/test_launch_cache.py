"""A write like an earlier one skips the checks and Triton's search. It must not matter."""

import gc
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch

import altkv
import oracle
from altkv.backends import torch_backend
from altkv.ops import launch_cache as rewrites

SPEC = {"kv_heads": 2, "head_dim": 32, "block_size": 16}


def ways_to_hold(rows):
    """The same `[tokens, heads, channels]`, differing from the first in one thing each."""
    yield rows.clone()
    yield torch.cat([rows.new_zeros(1), rows.flatten()])[1:].view_as(rows)
    yield torch.cat([rows, rows], 1)[:, :2]
    yield torch.cat([rows, rows[..., :1]], 2)[..., :-1]
    yield rows.transpose(1, 2).contiguous().transpose(1, 2)


@pytest.fixture
def repeated(monkeypatch):
    """Give the torch backend a `Relaunch`. It writes nothing, and its arguments are listed."""
    calls = []
    monkeypatch.setattr(torch_backend, "write", lambda *a, **k: lambda *args: calls.append(args))
    return calls


def test_only_a_write_of_the_same_form_is_repeated(repeated):
    cache, other = (oracle.blank(oracle.spec(**SPEC, dtype="fp8")) for _ in range(2))
    rows, slots = torch.ones(3, 2, 32), torch.arange(6)
    first = {"cache": cache, "layer": 0, "key": rows, "value": rows, "slots": slots[:3]}
    plain, *others = ways_to_hold(rows)
    for change in [
        {},
        *({name: held} for name in ("key", "value") for held in others),
        {"key": rows.half(), "value": rows.half()},
        {"slots": slots[:3].int()},
        {"slots": slots[::2]},
        {"slots": slots[::2]},
        {"layer": 1},
        {"cache": other},
        {"backend": "triton"},
    ]:
        altkv.write(**first | change)
    assert not repeated

    altkv.write(cache, 0, plain[:2], rows[1:], slots[1:2])
    assert repeated == [(plain.data_ptr(), rows[1].data_ptr(), slots[1].data_ptr(), 1)]

    cache.buffer.untyped_storage().resize_(1 << 20)
    altkv.write(**first)
    assert len(repeated) == 1


def test_refusals_hold_after_a_good_write(repeated):
    cache, rows = oracle.blank(oracle.spec(**SPEC)), torch.ones(3, 2, 32)
    good = {"cache": cache, "layer": 0, "key": rows, "value": rows, "slots": torch.arange(3)}
    altkv.write(**good)
    for change, match in [
        ({"key": rows[:, :1]}, "key has shape"),
        ({"value": rows[..., :7]}, "value has shape"),
        ({"value": rows[:2]}, "key has 3 tokens.*value has 2"),
        ({"value": rows.int()}, "value is torch.int32"),
        ({"key": rows.to("meta")}, "key is on meta"),
        ({"value": rows.to("meta")}, "value is on meta"),
        ({"key": rows[0, 0, 0]}, "key has shape"),
        ({"key": rows.numpy()}, "key must be a torch tensor"),
        ({"backend": []}, "unknown backend"),
        ({"value": None}, "value must be a torch tensor"),
        ({"slots": torch.arange(4)}, "4 slots for 3 tokens"),
        ({"slots": torch.arange(3)[:, None]}, "1-D"),
        ({"slots": torch.zeros(3)}, "int32 or int64"),
        ({"slots": torch.arange(3, device="meta")}, "slots is on meta"),
    ]:
        with pytest.raises(altkv.AltKVError, match=match):
            altkv.write(**good | change)
    assert not repeated


def test_few_forms_are_remembered(repeated):
    cache = oracle.blank(oracle.spec(**SPEC))
    for tokens in [*range(2, 3 + rewrites.MAX_LAUNCHES), 2]:
        rows = torch.ones(2, tokens, 32).transpose(0, 1)
        altkv.write(cache, 0, rows, rows, torch.arange(tokens))
    assert not repeated


@pytest.mark.parametrize("dtype", ["bfloat16", "fp8_e4m3"])
def test_one_cache_takes_rows_of_any_form_and_length(device, dtype):
    spec = oracle.spec(**SPEC, dtype=dtype)
    ours, expected = (oracle.blank(spec, num_blocks=40, device=device) for _ in range(2))
    generator = torch.Generator().manual_seed(0)
    for tokens in (3, 600, 1, 0):
        for form in range(5):
            rows = torch.randn(2, tokens, 2, 32, generator=generator).bfloat16().to(device)
            key, value = (list(ways_to_hold(part))[form] for part in rows)
            slots = torch.randperm(640, generator=generator).to(device)[form : form + tokens]
            altkv.write(ours, 1, key, value, slots, backend="triton")
            altkv.write(expected, 1, key, value, slots, backend="torch")
            assert torch.equal(ours.buffer, expected.buffer)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "fp8_e4m3"])
def test_the_first_write_is_the_last_to_reach_tritons_compiler(monkeypatch, dtype):
    cache = oracle.blank(oracle.spec(**SPEC, dtype=dtype), num_blocks=4096, device="cuda")
    rows = torch.randn(1 << 16, 2, 32, device="cuda").bfloat16().to(cache.dtype).bfloat16()
    slots = torch.arange(1 << 16, device="cuda")
    altkv.write(cache, 0, rows[:256], rows[:256], slots[:256])
    monkeypatch.delattr(sys.modules["altkv.triton_kernels.write_launch"], "launch")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for start, stop in [(256, 257), (257, 274), (274, 2000), (2000, 1 << 16)]:
            altkv.write(cache, 0, rows[start:stop], rows[start:stop], slots[start:stop])
        assert torch.equal(altkv.read(cache, 0, slots, dtype=torch.bfloat16)[1], rows)


def test_vllm_may_replace_its_cache_and_scales(device, monkeypatch):
    from altkv.vllm_cpu.attention import TorchImpl

    monkeypatch.setenv("ALTKV_BACKEND", "triton")
    attention, layer = TorchImpl(2, 32, 1.0, 2, None, None, "fp8"), SimpleNamespace()
    rows, slots = torch.full((1, 2, 32), 8.0, device=device), torch.tensor([17], device=device)

    def stored(pages):
        attention.do_kv_cache_update(layer, rows, rows, pages.zero_(), slots)
        return pages.view(torch.float8_e4m3fn)[1, :, 1, ::32].float().tolist()

    pages, others = (torch.zeros(2, 2, 16, 64, dtype=torch.uint8, device=device) for _ in range(2))
    scales = torch.tensor([1.0, 2.0, 4.0], device=device)
    layer._k_scale, layer._v_scale = scales[:1], scales[1:2]
    assert stored(pages) == stored(pages) == stored(others) == [[8, 4], [8, 4]]
    assert stored(pages.view(2, 16, 2, 64).transpose(1, 2)) == [[8, 4], [8, 4]]
    layer._k_scale = scales[:2]
    assert stored(pages) == [[8, 4], [4, 4]]
    layer._v_scale = scales[2:]
    assert stored(pages) == [[8, 2], [4, 2]]
    scales *= 2
    assert stored(pages) == [[4, 1], [2, 1]]

    memory = weakref.ref(pages.untyped_storage())
    del pages
    gc.collect()
    assert memory() is None
