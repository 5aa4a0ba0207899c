"""The values that cases carry, and what conversion must make of them. No kernel's cast is used."""

import functools

import numpy as np
import torch

from altkv.bridge.pages import BITS
from altkv.cache.paged import TORCH_DTYPES


def distinct_bits(
    shape: tuple[int, ...], dtype: str, generator: torch.Generator, *, extreme: bool
) -> torch.Tensor:
    """Return bits that repeat as seldom as they can: of normal numbers or, with `extreme`, any."""
    if dtype not in TORCH_DTYPES:  # inline scales, where a byte may be anything
        dtype, extreme = "fp8_e4m3", True
    element, count = TORCH_DTYPES[dtype], torch.Size(shape).numel()
    bits = _distinct(count, element, generator, extreme).view(shape)
    if extreme:
        edges = torch.tensor([-0.0, torch.nan, torch.inf, -torch.inf, 0.0][: shape[-1]]).to(element)
        bits[..., : len(edges)] = edges.view(bits.dtype)
    return bits


def _distinct(
    count: int, element: torch.dtype, generator: torch.Generator, extreme: bool
) -> torch.Tensor:
    if element.itemsize == 4:
        # An odd multiplier permutes the integers below any power of two.
        bits = (torch.randperm(count, generator=generator) + 1) * 0x9E3779B1
        if not extreme:
            bits = bits % (1 << 27) + 0x3C000000  # the float32 values from 2**-7 to 2**9
        return bits.int()
    table = _every_code(element) if extreme else _normal_codes(element)[: 2 * count + 2]
    # A prime period, so that no stride of a cache is likely to be a multiple of it.
    period = next(n for n in range(len(table), 1, -1) if all(n % d for d in range(2, min(n, 257))))
    table = table[torch.randperm(len(table), generator=generator)[:period]]
    return table.repeat(count // period + 1)[:count]


def _every_code(element: torch.dtype) -> torch.Tensor:
    return torch.arange(1 << 8 * element.itemsize).to(BITS[element.itemsize])


@functools.cache
def _normal_codes(element: torch.dtype) -> torch.Tensor:
    """The bits of the normal numbers. Those nearest to 1 come first, as they read best."""
    table = _every_code(element)
    magnitude = table.view(element).float().abs()
    normal = magnitude.isfinite() & (magnitude >= torch.finfo(element).smallest_normal)
    return table[normal][magnitude[normal].log2().abs().argsort(stable=True)]


def quotients(
    shape: tuple[int, ...], dtype: str, generator: torch.Generator, *, extreme: bool
) -> torch.Tensor:
    """Return numbers to round to `dtype`: well inside its range or, with `extreme`, at edges."""
    signs = torch.randint(2, shape, generator=generator) * 2.0 - 1
    values = torch.exp2(torch.rand(shape, generator=generator) * 11 - 4) * signs
    if not extreme:
        return values
    ties, limit = _ties(dtype).float(), torch.finfo(TORCH_DTYPES[dtype]).max
    on_a_tie = ties[torch.randint(len(ties), shape, generator=generator)] * signs
    values = torch.where(torch.rand(shape, generator=generator) < 0.5, on_a_tie, values)
    large = [limit * factor for factor in (2.5, -2.5, 1, 1.03, 1.04, 1.08)]
    edges = torch.tensor([*large, torch.inf, -torch.inf, torch.nan, 0.0, -0.0, 1e-7])
    values[..., : len(edges)] = edges[: shape[-1]]
    return values


def nearest_codes(values: torch.Tensor, scales: torch.Tensor, dtype: str) -> torch.Tensor:
    """Return the bits nearest to `values / scales` in float32, by searching the format's table."""
    element = TORCH_DTYPES[dtype]
    with np.errstate(all="ignore"):
        quotient = values.float().numpy() / scales.float().numpy()
        magnitude = np.abs(quotient).astype(np.float64)
    if element.itemsize == 4:
        return one_nan(torch.from_numpy(quotient).view(torch.int32), dtype)
    ties = _ties(dtype).numpy()
    sign = 1 << 8 * element.itemsize - 1
    # A code is the number of ties below the value. The two counts differ only on a tie.
    down = np.searchsorted(ties, magnitude, side="left")
    up = np.searchsorted(ties, magnitude, side="right")
    codes = np.where(down % 2 == 0, down, up) + sign * np.signbit(quotient)
    codes = np.where(np.isnan(quotient), sign - 1, codes)
    return torch.from_numpy(codes).to(BITS[element.itemsize])


def converted(
    bits: torch.Tensor, source: str, source_scales: torch.Tensor, target: str, scales: torch.Tensor
) -> torch.Tensor:
    """Return what `bits` must become in a cache with another dtype or other scales."""
    with np.errstate(all="ignore"):
        real = bits.view(TORCH_DTYPES[source]).float().numpy() * source_scales.numpy()
    codes = nearest_codes(torch.from_numpy(real), scales, target)
    return torch.where(source_scales == scales, bits, codes) if source == target else codes


def one_nan(codes: torch.Tensor, dtype: str) -> torch.Tensor:
    """Give every NaN the code that `nearest_codes` does: converted NaNs are all alike."""
    nan = (1 << 8 * codes.element_size() - 1) - 1
    return torch.where(codes.view(TORCH_DTYPES[dtype]).float().isnan(), nan, codes)


def are_neighbours(codes: torch.Tensor, others: torch.Tensor, dtype: str) -> torch.Tensor:
    """Return where two codes are of finite values with no other value between them."""
    finite = [bits.view(TORCH_DTYPES[dtype]).float().isfinite() for bits in (codes, others)]
    return ((codes.long() - others).abs() == 1) & finite[0] & finite[1]


@functools.cache
def _ties(dtype: str) -> torch.Tensor:
    """The midpoints between the format's positive values. Only fp8 stops short of infinity."""
    element = TORCH_DTYPES[dtype]
    table = (
        torch.arange(1 << 8 * element.itemsize - 1)
        .to(BITS[element.itemsize])
        .view(element)
        .double()
    )
    table = table[table.isfinite()]
    if element.itemsize > 1:
        table = torch.cat([table, 2 * table[-1:] - table[-2:-1]])
    return (table[:-1] + table[1:]) / 2
