"""A write like an earlier one skips the checks and Triton's search. It must not matter."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch

import altkv
import oracle
from altkv.backends import torch_backend
from altkv.ops.launch_cache import MAX_LAUNCHES
from altkv.triton_kernels import write_launch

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


def test_only_a_write_like_an_earlier_one_is_repeated(repeated):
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


def test_only_the_latest_launches_are_remembered(repeated):
    cache = oracle.blank(oracle.spec(**SPEC))

    def is_repeated(tokens):
        """Head-major rows have other strides for each number of tokens."""
        rows = torch.ones(2, tokens, 32).transpose(0, 1)
        before = len(repeated)
        altkv.write(cache, 0, rows, rows, torch.arange(tokens))
        return len(repeated) > before

    oldest, *latest = range(2, 3 + MAX_LAUNCHES)
    assert not any(map(is_repeated, [oldest, *latest]))
    assert all(map(is_repeated, latest))
    assert not is_repeated(oldest)


@pytest.mark.parametrize("name", ["key", "value", "slots"])
def test_an_input_that_reaches_into_the_cache_is_copied_and_not_repeated(monkeypatch, name):
    launched, relaunched = [], []

    def write(cache, rows, slots, **options):
        launched.append(dict(zip(("key", "value", "slots"), (*rows, slots), strict=True)))
        return lambda *arguments: relaunched.append(arguments)

    monkeypatch.setattr(torch_backend, "write", write)
    arena = torch.zeros(3 * 2048)
    pages = arena[2048:4096].view(1, 2, 16, 64)
    cache = altkv.PagedCache.adopt(oracle.spec(**SPEC, layers=1), [pages], axes="BHNC")
    rows = torch.ones(4, 2, 32)
    usual = {"key": rows, "value": rows, "slots": torch.arange(4, dtype=torch.int32)}
    length = usual[name].numel()

    def write_from(start):
        tensor = arena[start : start + length].view(usual[name].dtype).view_as(usual[name])
        altkv.write(cache, 0, **usual | {name: tensor})
        return tensor

    for start in (0, 2048 - length, 4096):  # which at most touch the cache
        write_from(start)
    assert (len(launched), len(relaunched)) == (1, 2)
    shift = 1 if name == "slots" else 4  # rows stay aligned to 16 bytes
    for start in (2048 - length + shift, 3000, 4096 - shift):
        tensor = write_from(start)
        assert launched[-1][name].data_ptr() != tensor.data_ptr()
    assert (len(launched), len(relaunched)) == (4, 2)


def test_a_repeated_write_notices_new_scales_and_replaced_memory(repeated):
    scale = torch.ones(())
    pages = torch.zeros(1, 2, 16, 64, dtype=torch.uint8)
    spec = oracle.spec(**SPEC, layers=1, dtype="fp8")
    cache = altkv.PagedCache.adopt(spec, [pages], axes="BHNC", k_scale=scale)
    rows, slots = torch.ones(3, 2, 32), torch.arange(3)
    altkv.write(cache, 0, rows, rows, slots)
    launched_with = cache.device_scales[0][0]

    scale.fill_(4)
    altkv.write(cache, 0, rows, rows, slots)
    assert (len(repeated), launched_with.tolist()) == (1, [4, 4])
    pages.set_(pages.clone())
    with pytest.raises(altkv.AltKVError, match="given other memory"):
        altkv.write(cache, 0, rows, rows, slots)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "fp8_e4m3"])
def test_one_cache_takes_rows_of_any_strides_and_length(dtype):
    """Only a GPU relaunches."""
    spec = oracle.spec(**SPEC, dtype=dtype)
    actual, expected = (oracle.blank(spec, num_blocks=40, device="cuda") for _ in range(2))
    generator = torch.Generator().manual_seed(0)
    for tokens in (3, 600, 1, 0):
        for way in range(5):
            rows = torch.randn(2, tokens, 2, 32, generator=generator).bfloat16().cuda()
            key, value = (list(ways_to_hold(part))[way] for part in rows)
            slots = torch.randperm(640, generator=generator).cuda()[way : way + tokens]
            altkv.write(actual, 1, key, value, slots, backend="triton")
            altkv.write(expected, 1, key, value, slots, backend="torch")
            assert torch.equal(actual.buffer, expected.buffer)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "fp8_e4m3"])
def test_the_first_write_is_the_last_to_reach_tritons_compiler(monkeypatch, dtype):
    cache = oracle.blank(oracle.spec(**SPEC, dtype=dtype), num_blocks=4096, device="cuda")
    rows = torch.randn(1 << 16, 2, 32, device="cuda").bfloat16().to(cache.dtype).bfloat16()
    slots = torch.arange(1 << 16, device="cuda")
    altkv.write(cache, 0, rows[:256], rows[:256], slots[:256])
    monkeypatch.delattr(write_launch, "launch")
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
