"""The packed layouts, against their definitions as reshapes and permutations."""

import random

import pytest
import torch

import altkv
import oracle
from altkv.backends import kernels
from altkv.cache.base import dense_regions
from altkv.cache.paged import TORCH_DTYPES
from altkv.core.layout import PACKED, VLLM_LAYOUTS, Layout, Shape, Slots


def physical(layout, parts):
    """The flat memory of `parts`, each `[layer, block, token, head, channel]`. Padding is 0."""
    x = 16 // parts[0].element_size()
    if layout == "tpu":
        width = -(-max(part.shape[4] for part in parts) // 128) * 128
        rows = [torch.nn.functional.pad(part, (0, width - part.shape[4])) for part in parts]
        rows = torch.stack(rows, dim=4).flatten(3, 4)  # K0 V0 K1 V1
        spare = -rows.shape[3] % (x // 4) if len(parts) == 2 else 0
        return torch.nn.functional.pad(rows, (0, 0, 0, spare)).flatten()
    if layout not in PACKED:
        order = Layout.parse(layout).orders[0]
        return torch.stack(parts).permute(*map("KLBNHD".index, order)).flatten()
    pages = [parts[0].unflatten(4, (-1, x)).permute(0, 1, 3, 4, 2, 5)]
    for value in parts[1:]:
        if layout == "rocm":
            pages.append(value.permute(0, 1, 3, 4, 2))
        else:
            pages.append(value.unflatten(2, (-1, x)).permute(0, 1, 4, 2, 5, 3))
    return torch.cat([part.flatten(1) for part in pages], dim=1).flatten()


class Pool:
    """Two layers of three blocks of random bits, none of which is 0."""

    def __init__(self, target, layout, dtype, heads, widths, block_size, seed):
        self.layout, kind = layout, TORCH_DTYPES[dtype]
        generator, bits = torch.Generator().manual_seed(seed), oracle.BITS[kind.itemsize]
        self.parts = [
            torch.randint(1 << 32, (2, 3, block_size, heads, w), generator=generator).to(bits) | 1
            for w in widths
        ]
        self.slots = [part.flatten(1, 2) for part in self.parts]  # views
        self.memory = physical(layout, self.parts).to(target.device, copy=True).view(kind)
        shape = Shape(2, 3, heads, block_size, widths, kind.itemsize)
        assert len(self.memory) == Layout.parse(layout).extent(shape)
        self.regions = dense_regions(self.memory, layout, shape)

    def check(self):
        assert torch.equal(oracle.bits(self.memory), physical(self.layout, self.parts))


def write_and_reshard(target, layouts, dtype, heads, widths):
    src = Pool(target, layouts[0], dtype, heads, widths, block_size=16, seed=0)
    dst = Pool(target, layouts[1], dtype, heads, widths, block_size=32, seed=1)
    run, slots = kernels(target.backend, src.memory.device), torch.tensor([37, 2, 15])
    rows = [part[0, :3].contiguous() for part in dst.slots]
    for part, new in zip(src.slots, rows, strict=True):
        part[1, slots] = new
    rows = [new.to(target.device).view(src.memory.dtype) for new in rows]
    run.write(src.regions, rows, slots.to(target.device), layer=1, num_slots=48, scales=None)
    src.check()

    tokens, tables = range(3, 43), (torch.tensor([2, 0, 1]), torch.tensor([2, 0]))
    t = torch.tensor(tokens)
    for old, new in zip(src.slots, dst.slots, strict=True):
        new[:, tables[1][t // 32] * 32 + t % 32] = old[:, tables[0][t // 16] * 16 + t % 16]
    run.reshard(src.regions, dst.regions)(
        Slots(tables[0].numpy(), 16, tokens), Slots(tables[1].numpy(), 32, tokens)
    )
    dst.check()


@pytest.mark.parametrize(
    ("layouts", "dtype", "heads", "widths"),
    [
        (("rocm", "HND"), "bfloat16", 2, (128, 128)),
        (("NHD", "rocm"), "fp8_e4m3", 3, (80, 80)),
        (("rocm-shuffle", "tpu"), "fp8_e5m2", 3, (48, 32)),
        (("tpu", "rocm-shuffle"), "float16", 1, (192, 128)),
        (("rocm", "rocm-shuffle"), "float32", 2, (12, 7)),
        (("rocm", "tpu"), "fp8_e4m3", 1, (576,)),
    ],
    ids=str,
)
def test_on_every_backend(target, layouts, dtype, heads, widths):
    write_and_reshard(target, layouts, dtype, heads, widths)


@pytest.mark.parametrize("packed", PACKED)
def test_to_and_from_the_others(packed):
    draw = random.Random(packed)
    for other in [*PACKED, *VLLM_LAYOUTS, *draw.sample(oracle.ORDERS, 20)]:
        for layouts in ((packed, other), (other, packed)):
            dtype, heads = draw.choice(["float32", "bfloat16", "fp8_e4m3"]), draw.randint(1, 3)
            write_and_reshard(oracle.Target("torch", "cpu"), layouts, dtype, heads, (32, 32))


@pytest.mark.parametrize(
    ("layout", "pages"),
    [
        ("rocm", [(3, 2, 16, 16), (3, 32, 16)]),
        ("rocm-shuffle", [(3, 2, 16, 16), (3, 1, 32, 16)]),
        ("tpu", [(16, 2, 4, 128)]),
    ],
)
def test_an_engines_own_tensors(layout, pages):
    spec = oracle.spec(layout=layout, kv_heads=3, head_dim=32, block_size=16, dtype="fp8")
    pool = Pool(oracle.Target("torch", "cpu"), layout, "fp8_e4m3", 3, (32, 32), 16, seed=0)
    memory = oracle.bits(pool.memory).view(2, len(pages), 3, -1)
    padded = torch.nn.functional.pad(memory, (0, 48))[..., :-48]
    layers = [tuple(map(torch.unflatten, layer, (1, 1), pages)) for layer in padded]
    cache = altkv.PagedCache.adopt(spec, layers)
    for stored, part in zip(altkv.read(cache, 1, range(48)), pool.slots, strict=True):
        assert torch.equal(oracle.bits(stored), part[1])

    for tensors, axes, match in [
        (layers, "BHND", "and no axes"),
        (layers[:1], None, "for each of 2 layers"),
        ([tuple(t.flatten(1) for t in layer) for layer in layers], None, r"not \[3, \d+\] on cpu"),
        ([layers[0], tuple(t.contiguous() for t in layers[1])], None, "equally far apart"),
        ([tuple(t.mT.contiguous().mT for t in layer) for layer in layers], None, "is contiguous"),
        ([layers[0], layers[0]], None, "the same memory"),
    ]:
        with pytest.raises(altkv.AltKVError, match=match):
            altkv.PagedCache.adopt(spec, tensors, axes=axes)


@pytest.mark.parametrize(
    ("fields", "match"),
    [
        ({"layout": "rocm", "head_dim": 6}, "a head must have a multiple of 4, not 6"),
        ({"layout": "rocm-shuffle", "dtype": "bf16"}, "a block must have a multiple of 8, not 4"),
    ],
)
def test_sizes_that_do_not_split_are_refused(fields, match):
    with pytest.raises(altkv.AltKVError, match=match):
        oracle.spec(**fields)


@pytest.mark.parametrize("packed", PACKED)
def test_no_stride_order_describes_one(packed):
    with pytest.raises(altkv.AltKVError, match="no stride order"):
        altkv.stride_order_of(packed, "LB2NHD")
