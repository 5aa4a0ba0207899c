"""An fp8 cache's scales can change, and no operation goes on with the old ones."""

import numpy as np
import pytest
import torch

import altkv
import oracle

SPEC = oracle.spec(dtype="fp8")


def write_eights(cache, layer=1, backend=None):
    """Write 8 as slot 0's key and value, and return what is stored for each."""
    rows = torch.full((1, 4, 8), 8.0, device=cache.device)
    slots = torch.zeros(1, dtype=torch.int64, device=cache.device)
    altkv.write(cache, layer, rows, rows, slots, backend=backend)
    return oracle.view(cache).view(cache.dtype)[layer, :, 0, 0, 0, 0].float().tolist()


def real_key(cache):
    return altkv.read(cache, 1, [0], dtype=torch.float32)[0].unique().item()


def test_every_operation_follows_set_scales(target):
    cache = oracle.blank(SPEC, device=target.device)
    plain = oracle.blank(oracle.spec(), device=target.device)
    for k_scale, v_scale in [(1, 1), (4, 0.5)]:
        cache.set_scales(k_scale, v_scale)
        assert write_eights(cache, backend=target.backend) == [8 / k_scale, 8 / v_scale]
        altkv.reshard(cache, [0], plain, [0], range(1), backend=target.backend)
        assert real_key(cache) == real_key(plain) == 8
        altkv.reshard(plain, [0], cache, [0], range(1), backend=target.backend)
        assert real_key(cache) == 8


@pytest.mark.parametrize("shape", [(), (2,), (2, 4)], ids=str)
def test_each_operation_notices_a_scale_that_changed_in_place(device, shape):
    scale = torch.ones(shape, device=device)
    cache = oracle.blank(SPEC, device=device, k_scale=scale)
    plain = oracle.blank(oracle.spec(), device=device)
    assert write_eights(cache) == [8, 8]
    altkv.reshard(cache, [0], plain, [0], range(1))

    scale.fill_(4)
    assert write_eights(cache) == [2, 8]
    scale.fill_(8)
    assert real_key(cache) == 16
    scale.fill_(0.5)
    altkv.reshard(cache, [0], plain, [0], range(1))
    assert real_key(plain) == 1


def test_a_list_of_tensors_is_followed_and_other_values_are_copied(device):
    spec = oracle.spec(layers=4, pp=2, dtype="fp8")
    k_scale = [torch.ones((), device=device) for _ in range(4)]
    v_scale = np.ones(4)
    cache = oracle.blank(spec, rank=1, device=device, k_scale=k_scale, v_scale=v_scale)
    k_scale[3].fill_(4)
    v_scale.fill(2)
    rows = torch.full((1, 4, 8), 8.0, device=device)
    altkv.write(cache, 1, rows, rows, [0])
    assert [part.float().unique().item() for part in altkv.read(cache, 1, [0])] == [2, 8]


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda scale: scale.data.fill_(4), id="data"),
        pytest.param(lambda scale: scale.numpy().fill(4), id="numpy"),
        pytest.param(lambda scale: scale.share_memory_().fill_(4), id="moved"),
        pytest.param(lambda scale: scale.set_(torch.full((2,), 4.0)), id="replaced"),
    ],
)
def test_on_the_cpu_even_changes_that_torch_does_not_count_are_followed(change):
    with torch.inference_mode():
        scale = torch.ones(2)
        cache = oracle.blank(SPEC, k_scale=scale)
        change(scale)
    assert write_eights(cache) == [2, 8]


def test_scales_is_the_same_array_until_they_change():
    scale = torch.tensor(2.0)
    cache = oracle.blank(SPEC, k_scale=scale)
    first = cache.scales
    scale.fill_(2)
    assert cache.scales is first
    scale.fill_(3)
    second = cache.scales
    assert (first[0, 0, 0], second[0, 0, 0]) == (2, 3)
    cache.set_scales(3, 1)
    scale.fill_(5)  # which is no longer the cache's
    assert cache.scales is second
    with pytest.raises(ValueError, match="read-only"):
        cache.scales[0] = 4


def test_bad_scales_are_refused_until_they_are_mended():
    scale = torch.tensor(2.0)
    cache = oracle.blank(SPEC, k_scale=scale)
    for arguments, match in [((4, -1), "v_scale must be positive"), ((4,), "give v_scale too")]:
        with pytest.raises(altkv.AltKVError, match=match):
            cache.set_scales(*arguments)
    assert write_eights(cache) == [4, 8]
    scale.fill_(0)
    for _ in range(2):
        with pytest.raises(altkv.AltKVError, match="k_scale must be positive"):
            write_eights(cache)
    scale.fill_(4)
    assert write_eights(cache) == [2, 8]
    with pytest.raises(altkv.AltKVError, match="a float32 cache has no scales"):
        oracle.blank(oracle.spec()).set_scales(2, 2)


@pytest.mark.gpu
def test_a_captured_write_follows_set_scales():
    cache = oracle.blank(SPEC, device="cuda")
    rows = torch.full((1, 4, 8), 8.0, device="cuda")
    slots = torch.zeros(1, dtype=torch.int64, device="cuda")
    altkv.write(cache, 1, rows, rows, slots)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        altkv.write(cache, 1, rows, rows, slots)
        with pytest.raises(altkv.AltKVError, match="while a CUDA graph is captured"):
            cache.set_scales(2, 2)
    cache.set_scales(4, 1)
    graph.replay()
    assert [part.float().unique().item() for part in altkv.read(cache, 1, [0])] == [2, 8]
