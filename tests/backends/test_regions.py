"""The kernels on pages that are not a plain K and V: one part, raw bytes, or tokens innermost."""

import numpy as np
import pytest
import torch

import oracle
from altkv.backends import kernels
from altkv.bridge.views import strides_of
from altkv.check.numbers import nearest_codes
from altkv.core.layout import Region, Slots


def random_cache(order, sizes, dtype, device, seed):
    """Random bytes as `[layer, part, block, token, head, channel]`, lying in `order`."""
    physical = [sizes[axis] for axis in order]
    count, generator = torch.Size(physical).numel(), torch.Generator().manual_seed(seed)
    memory = torch.randint(256, (count * dtype.itemsize,), generator=generator, dtype=torch.uint8)
    view = memory.to(device).view(dtype).view(physical).permute(*map(order.index, "LKBNHD"))
    regions = [
        Region(
            part.unbind(), (0,) * len(part), strides_of(part.shape[1:], part[0].stride(), "BNHD")
        )
        for part in view.unbind(1)
    ]
    return view, regions


def by_slot(view):
    return oracle.bits(view).flatten(2, 3).clone()


@pytest.mark.parametrize(
    ("parts", "heads", "width", "dtype", "order", "block_size"),
    [
        pytest.param(1, 1, 576, torch.bfloat16, "LKBNHD", 16, id="latent"),
        pytest.param(1, 1, 656, torch.uint8, "BLKNHD", 4, id="latent-with-inline-scales"),
        pytest.param(2, 3, 68, torch.uint8, "LBHNKD", 4, id="rows-with-inline-scales"),
        pytest.param(1, 2, 24, torch.float32, "LKBHDN", 3, id="conv-state"),
    ],
)
def test_write_then_reshard(target, parts, heads, width, dtype, order, block_size):
    sizes = {"L": 2, "K": parts, "B": 4, "N": block_size, "H": heads, "D": width}
    src, source = random_cache(order, sizes, dtype, target.device, seed=0)
    dst, destination = random_cache("LBNHKD", sizes | {"N": 5}, dtype, target.device, seed=1)
    new, _ = random_cache("LKBNHD", sizes | {"L": 1, "N": 1}, dtype, target.device, seed=2)
    run, end = kernels(target.backend, src.device), 4 * block_size

    expected, slots = by_slot(src), torch.tensor([end - 2, -1, 1, end], device=src.device)
    expected[1][:, [end - 2, 1]] = by_slot(new)[0][:, [0, 2]]
    run.write(source, new[0, :, :, 0].unbind(), slots, layer=1, num_slots=end, scales=None)
    assert torch.equal(by_slot(src), expected)

    tokens, tables = range(1, 6), (np.array([3, 0]), np.array([2, 1]))
    moved = by_slot(dst)
    sources = [tables[0][t // block_size] * block_size + t % block_size for t in tokens]
    moved[:, :, [11, 12, 13, 14, 5]] = expected[:, :, sources]
    run.reshard(source, destination)(
        Slots(tables[0], block_size, tokens), Slots(tables[1], 5, tokens)
    )
    assert torch.equal(by_slot(dst), moved)


def test_a_latent_is_quantised(target):
    sizes = {"L": 1, "K": 1, "B": 2, "N": 4, "H": 1, "D": 576}
    view, regions = random_cache("LKBNHD", sizes, torch.float8_e4m3fn, target.device, seed=0)
    rows, scale = torch.arange(-576.0, 576).view(2, 1, 576), torch.tensor([7.0])
    expected = by_slot(view)
    expected[0, 0, [6, 1]] = nearest_codes(rows, scale, "fp8_e4m3")
    rows, scale, slots = (t.to(target.device) for t in (rows, scale, torch.tensor([6, 1])))
    kernels(target.backend, view.device).write(
        regions, [rows], slots, layer=0, num_slots=8, scales=[scale]
    )
    assert torch.equal(by_slot(view), expected)
