"""Quantising: `value / scale` in float32, clamped, rounded to nearest even; NaN stays NaN."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import altkv
import oracle
from altkv.cache.paged import TORCH_DTYPES
from altkv.triton_kernels.floats import divide
from altkv.triton_kernels.tiles import casts_fp8

FORMATS = ["fp8_e4m3", "fp8_e5m2"]


def ties(dtype):
    """The midpoints between the format's positive values."""
    table = torch.arange(128, dtype=torch.uint8).view(TORCH_DTYPES[dtype]).float()
    table = table[table.isfinite()]
    return (table[:-1] + table[1:]) / 2


def nearest(values, scale, dtype):
    """The expected codes, by searching the format's table of values. NaN is given as -1."""
    with np.errstate(all="ignore"):
        quotient = values.float().numpy() / np.asarray(scale, dtype=np.float32)
        size = np.abs(quotient).astype(np.float64)
    midpoints = ties(dtype).double().numpy()
    down, up = (np.searchsorted(midpoints, size, side=side) for side in ("left", "right"))
    codes = np.where(down % 2 == 0, down, up) + 128 * np.signbit(quotient)
    return torch.from_numpy(np.where(np.isnan(quotient), -1, codes))


def codes(stored):
    stored = stored.cpu()
    return torch.where(stored.float().isnan(), -1, stored.view(torch.uint8).long())


def quantised(target, rows, dtype, **scales):
    tokens, heads, width = rows.shape
    spec = oracle.spec(layers=1, kv_heads=heads, head_dim=width, dtype=dtype, block_size=tokens)
    cache = oracle.blank(spec, num_blocks=1, device=target.device, **scales)
    rows = rows.to(target.device)
    altkv.write(cache, 0, rows, -rows, range(tokens), backend=target.backend)
    return oracle.contents(cache)[0].view(cache.dtype)


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1.0, 7.0, 0.013, 1e-41, 3e-20, 1e35])
def test_every_16_bit_value(target, source, dtype, scale):
    rows = torch.arange(1 << 16).to(torch.int16).view(source).view(128, 4, 128)
    key, value = quantised(target, rows, dtype, k_scale=scale, v_scale=3 * scale)
    assert torch.equal(codes(key), nearest(rows, scale, dtype))
    assert torch.equal(codes(value), nearest(-rows, 3 * scale, dtype))


@pytest.mark.parametrize("dtype", FORMATS)
def test_every_bfloat16_under_scales_that_make_ties(target, dtype):
    """A small odd scale makes exact ties, and its neighbours in float32 just miss them."""
    odd = torch.tensor([3, 5, 7 / 64, 11, 13 * 2.0**-120, 15 * 2.0**100]).view(torch.int32)
    scales = torch.cat([odd, odd - 1, odd + 1]).view(torch.float32)[:, None]
    rows = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16).view(128, 1, 512)
    rows = rows.expand(-1, len(scales), -1).contiguous()
    tied = torch.isin(rows.double() / scales.double(), ties(dtype).double()).sum((0, 2))
    assert tied[: len(odd)].min() >= 10
    key, _ = quantised(target, rows, dtype, k_scale=scales.T)
    assert torch.equal(codes(key), nearest(rows, scales, dtype))


@pytest.mark.parametrize("dtype", FORMATS)
def test_float32_on_either_side_of_every_tie(target, dtype):
    bits = ties(dtype).view(torch.int32)
    rows = torch.stack([bits - 1, bits, bits + 1]).view(torch.float32)[:, None]
    key, value = quantised(target, rows, dtype)
    assert torch.equal(codes(key), nearest(rows, 1, dtype))
    assert torch.equal(codes(value), nearest(-rows, 1, dtype))


@pytest.mark.parametrize("dtype", FORMATS)
def test_quotients_within_a_few_places_of_every_tie(target, dtype):
    """Only a correctly rounded division puts all of these on the right side."""
    generator = torch.Generator().manual_seed(0)
    scales = torch.exp2(torch.rand(512, 1, generator=generator) * 200 - 100)
    scales[:2, 0] = torch.tensor([2 - 2**-23, 1 + 2**-23])
    products = (ties(dtype) * scales).view(torch.int32)
    rows = torch.stack([products + step for step in range(-2, 3)]).view(torch.float32)
    key, _ = quantised(target, rows, dtype, k_scale=scales.T)
    assert torch.equal(codes(key), nearest(rows, scales, dtype))


@triton.jit
def divide_kernel(values, scales, quotients, BRANCH: tl.constexpr):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(quotients + at, divide(tl.load(values + at), tl.load(scales + at), BRANCH))


@pytest.mark.gpu
@pytest.mark.parametrize("exponent", [-126, -60, 0, 59, 100])
@pytest.mark.parametrize("branch", [False, True])
def test_the_fast_division_is_exact_around_every_tie_for_every_scale(branch, exponent):
    if not casts_fp8(torch.device("cuda")):
        pytest.skip("this chip divides with div.rn")
    scales = (torch.arange(1 << 23, device="cuda").int() + (127 + exponent << 23)).view(torch.float)
    quotients = torch.empty_like(scales)
    for sixteenths in range(16, 32):  # a tie has at most five significant bits
        for step in range(-4, 5):
            values = ((scales * (sixteenths / 16)).view(torch.int32) + step).view(torch.float)
            divide_kernel[(1 << 13,)](values, scales, quotients, branch)
            exact, tie = (values.double() / scales.double()).float(), sixteenths / 16
            assert torch.equal((quotients - tie).sign(), (exact - tie).sign())


def test_overflow_saturates_and_nan_stays(target):
    rows = torch.tensor([448, 464, 465, 1000, -1000, torch.inf, torch.nan]).view(1, 1, -1)
    key, _ = quantised(target, rows, "fp8_e4m3").float().flatten(1)
    assert key[:6].tolist() == [448, 448, 448, 448, -448, 448]
    assert key[6].isnan()

    key, value = quantised(target, rows, "fp8_e4m3", k_scale=0.5, v_scale=2).float().flatten(1)
    assert key[:6].tolist() == [448, 448, 448, 448, -448, 448]
    assert value[:6].tolist() == [-224, -224, -240, -448, 448, -448]
    assert key[6].isnan()
    assert value[6].isnan()


@pytest.mark.parametrize(
    ("k_scale", "expected"),
    [
        (4, [4, 4]),
        ([2, 8], [8, 8]),
        ([[1, 2], [4, 8]], [4, 8]),
        (torch.tensor([[1, 1, 1, 1], [2, 4, 8, 16]]), [8, 16]),
    ],
)
def test_scales_by_layer_and_head(target, k_scale, expected):
    spec = oracle.spec(dtype="fp8_e4m3", tp=2)
    cache = oracle.blank(spec, rank=1, device=target.device, k_scale=k_scale, v_scale=0.5)
    rows = torch.full((1, 2, 8), 32.0, device=target.device)
    altkv.write(cache, 1, rows, rows, [5], backend=target.backend)
    key, value = altkv.read(cache, 1, [5], backend=target.backend)
    assert key[0, :, 0].float().tolist() == [32 / scale for scale in expected]
    assert value.float().unique().tolist() == [64]
    for real in altkv.read(cache, 1, [5], dtype=torch.float32, backend=target.backend):
        assert torch.equal(real, rows)


@pytest.mark.parametrize("scale", [0, -1, float("nan"), 1e39, 1e-50, [1, 2, 3], "big", None])
def test_bad_scales(scale):
    with pytest.raises(altkv.AltKVError, match="v_scale"):
        oracle.blank(oracle.spec(dtype="fp8"), v_scale=scale)


def test_the_other_fp8_format_is_not_reinterpreted():
    rows = torch.ones(1, 4, 8).to(torch.float8_e5m2)
    with pytest.raises(
        altkv.AltKVError, match=r"float8_e5m2 and the cache is torch\.float8_e4m3fn"
    ):
        altkv.write(oracle.blank(oracle.spec(dtype="fp8")), 0, rows, rows, [0])
