"""The kernels under a `Conversion`, against NumPy's float32 and a search of each format's table."""

import itertools

import numpy as np
import pytest
import torch

import oracle
from altkv.backends import kernels
from altkv.backends.checksum import checksum
from altkv.backends.slots import first_slots
from altkv.cache.base import dense_regions
from altkv.cache.paged import TORCH_DTYPES
from altkv.check.numbers import converted, one_nan
from altkv.core.layout import Conversion, Shape
from altkv.triton_kernels import PinnedArgsPool, tracked_reshard

FLOATS = ["float32", "bfloat16", "float16", "fp8_e4m3", "fp8_e5m2"]
# A source scale and a target scale for each head: ordinary, equal, and at float32's two ends.
SCALES = [
    (1, 7),
    (0.013, 0.5),
    (3, 3),
    (1e-41, 3e-40),
    (3e38, 1e35),
    (1e-38, 1),
    (1, 1e-44),
    (7, 1),
]


def every_value(dtype):
    """65,536 values. For float32, any bits at all, half of them beside a tie of some format."""
    if (itemsize := TORCH_DTYPES[dtype].itemsize) < 4:
        return torch.arange(1 << 16).to(oracle.BITS[itemsize])
    draw = np.random.default_rng(0)
    bits = draw.integers(1 << 32, size=1 << 16)
    dropped = draw.choice([12, 15, 19, 20], 1 << 15)
    bits[::2] = (bits[::2] >> dropped << dropped) + draw.integers(-1, 2, 1 << 15)
    bits[:4] = 0, 1 << 31, 0x7F800000, 0x7F7FFFFF
    return torch.from_numpy(bits).int()


def chunk(bits, dtype, device):
    """`[token, layer, part, head, channel]` as regions, and the memory that they lie in."""
    memory = bits.to(device, copy=True).view(TORCH_DTYPES[dtype])
    tokens, layers, parts, heads, width = bits.shape
    shape = Shape(layers, tokens, heads, 1, (width,) * parts, bits.element_size())
    return dense_regions(memory, "BNLKHD", shape), memory


def prepare(bits, source, target, scales, device):
    """`scales` is `[source/target, part, layer, head]`."""
    src, _ = chunk(bits, source, device)
    blank = torch.ones(bits.shape, dtype=oracle.BITS[TORCH_DTYPES[target].itemsize])
    dst, memory = chunk(blank, target, device)
    conversion = Conversion(source, target, *map(tuple, scales.flatten(1).tolist()))
    return (src, dst, conversion), memory


def assert_converted(memory, bits, source, target, scales):
    old, new = scales.transpose(1, 2)[:, None, ..., None]
    expected, actual = converted(bits, source, old, target, new), oracle.bits(memory)
    assert torch.equal(one_nan(actual, target), one_nan(expected, target))
    if source == target:  # even a NaN keeps its bits
        assert torch.equal(actual * (old == new), bits * (old == new))


def convert_and_check(target, bits, source, to, scales):
    arguments, memory = prepare(bits, source, to, scales, target.device)
    slots = first_slots(len(bits))
    kernels(target.backend, memory.device).reshard(*arguments)(slots, slots)
    assert_converted(memory, bits, source, to, scales)


# With no GPU, each format goes only to itself and one other: the two halves are separate code.
PAIRS = [
    pytest.param(source, to, marks=() if (n - m) % 5 in (0, 2) else pytest.mark.gpu)
    for (m, source), (n, to) in itertools.product(enumerate(FLOATS), repeat=2)
]


@pytest.mark.parametrize(("source", "to"), PAIRS)
def test_every_value_under_awkward_scales(target, source, to):
    values = every_value(source)[: 512 if "fp8" in source else None]
    bits = values.view(-1, 1, 1, 1, 512).expand(-1, 1, 1, len(SCALES), -1).contiguous()
    convert_and_check(target, bits, source, to, torch.tensor(SCALES).T.reshape(2, 1, 1, -1))


@pytest.mark.parametrize(
    ("source", "to", "scales"),
    [
        ("float32", "bfloat16", (1, 1)),
        ("float32", "float16", (1, 1)),
        ("float16", "float32", (1, 1)),
        ("bfloat16", "fp8_e4m3", (1, 1)),
        ("bfloat16", "fp8_e5m2", (1, 7)),
        ("fp8_e4m3", "bfloat16", (0.013, 1)),
        ("fp8_e5m2", "float32", (2.0**-100, 1)),
        ("fp8_e4m3", "fp8_e5m2", (1, 1)),
        ("fp8_e4m3", "fp8_e4m3", (0.5, 1)),
    ],
)
def test_every_value_when_a_side_has_no_scales(target, source, to, scales):
    bits = every_value(source).view(-1, 1, 1, 1, 512)
    convert_and_check(target, bits, source, to, torch.tensor(scales).float().view(2, 1, 1, 1))


def distinct_scales(parts):
    scales = 1 + torch.arange(2.0 * parts * 6).view(2, parts, 3, 2) / 4
    scales[1, 0, 1, 1] = scales[0, 0, 1, 1]
    return scales


def test_each_part_layer_and_head_has_its_own_scales(target):
    bits = every_value("fp8_e4m3")[: 5 * 12 * 46].view(5, 3, 2, 2, 46)
    convert_and_check(target, bits, "fp8_e4m3", "fp8_e4m3", distinct_scales(parts=2))


@pytest.mark.parametrize(("parts", "width"), [(2, 46), (1, 576)])
@pytest.mark.parametrize(("source", "to"), [("bfloat16", "fp8_e4m3"), ("fp8_e5m2", "float32")])
def test_tritons_checksum_is_of_the_bits_on_the_wire(device, source, to, parts, width):
    bits = every_value(source).flip(0)[: 5 * 6 * parts * width].view(5, 3, parts, 2, width)
    scales, slots, sums = distinct_scales(parts), first_slots(5), []
    for packing in (True, False):
        (src, dst, conversion), memory = prepare(bits, source, to, scales, device)
        pool, summed = PinnedArgsPool(memory.device), "dst" if packing else "src"
        completion = tracked_reshard(src, dst, conversion, pool, summed=summed)(slots, slots, 99, 7)
        while not completion.done():
            pass
        sums.append(completion.checksum())
        expected = checksum(dst if packing else src, range(5), seed=99, first_token=7)
        assert sums[-1] == int(expected) % 2**64
        assert_converted(memory, bits, source, to, scales)
    assert sums[0] != sums[1]
