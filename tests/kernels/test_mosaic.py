"""The Mosaic GPU kernel: its body on the CPU, its PTX assembled, and its division on a GPU."""

import itertools
import re
import subprocess

import jax
import numpy as np
import pytest
import torch
from mosaic_emulator import hopper
from triton import knobs

import altkv
import oracle
from altkv.backends import pallas_backend
from altkv.cache.paged import TORCH_DTYPES
from altkv.check.kinds import draw_cases
from altkv.check.trial import Target, Trials
from altkv.core.formats import FLOAT_FORMATS
from altkv.core.layout import Layout, Region, Shape
from altkv.pallas_kernels import Cast, chip_of
from altkv.pallas_kernels.operands import MemoryView
from altkv.pallas_kernels.ptx_floats import conversion_ptx
from altkv.pallas_kernels.vectors import joined, share


@pytest.mark.long
def test_the_kernels_body_passes_the_checker():
    trials, target = Trials("cpu"), Target("backend", "pallas")
    cases = [case for case in draw_cases(0, 24, trials.scope(target)) if not case.far]
    with hopper():
        for case in cases:
            result = trials.run(target, case)
            assert (result.verdict, result.not_run) == (None, None), case
            assert set(result.lowerings) <= {"mosaic_gpu"}


@pytest.mark.long
@pytest.mark.parametrize(
    ("dtype", "layouts"),
    [
        ("int4_per_token_head", ("HND", "NHD")),
        ("bf16", ("HND", "rocm")),
        ("fp8", ("rocm-shuffle", "LBKHDN")),
    ],
)
def test_joined_parts_and_runs_of_tokens_over_several_launches(dtype, layouts):
    src, dst, expected = (
        altkv.PagedCache.allocate(
            oracle.spec(dtype=dtype, layout=layout, kv_heads=2, head_dim=32, block_size=16),
            num_blocks=7,
        )
        for layout in (*layouts, layouts[1])
    )
    src.buffer.random_(generator=torch.Generator().manual_seed(0))
    tables, tokens = ([5, 0, 3, 6, 1, 2], [1, 6, 4, 0, 2, 3]), range(3, 90)
    altkv.reshard(src, tables[0], expected, tables[1], tokens, backend="torch")
    with hopper():
        altkv.reshard(src, tables[0], dst, tables[1], tokens, backend="pallas")
    assert torch.equal(dst.buffer, expected.buffer)


def view(layout, widths, itemsize):
    shape = Shape(2, 4, 8, 16, widths, itemsize)
    parts = Layout.parse(layout).dense(shape)
    return MemoryView(shape.elements, itemsize, parts[0].strides, tuple(p.offsets for p in parts))


def test_vectors_are_as_wide_as_both_sides_allow():
    assert share(view("HND", (576,), 2), view("NHD", (576,), 1), True).width == 8
    src, dst = view("HND", (68, 68), 1), view("NHD", (68, 68), 1)
    assert (share(src, dst, False).width, share(*joined(src, dst), False).width) == (4, 8)
    assert joined(src, view("LBKHND", (68, 68), 1)) is None


def write_read_and_reshard(device, count):
    """All three for `count` tokens, with the new ones in an allocation of their own size."""
    spec = oracle.spec(layers=1, dtype="fp8", block_size=64)
    src, dst = (altkv.PagedCache.allocate(spec, num_blocks=80, device=device) for _ in range(2))
    fused = torch.arange(count * 3 * 4 * 8, device=device).remainder(13).view(count, 12, 8).half()
    _, key, value = fused.split(4, dim=1)
    altkv.write(src, 0, key, value, range(count), backend="pallas")
    altkv.reshard(src, range(80), dst, range(80), range(count), backend="pallas")
    stored = altkv.read(dst, 0, range(count), dtype=torch.float16, backend="pallas")
    assert torch.equal(torch.cat(stored, 1), fused[:, 4:])


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.long), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_a_new_number_of_tokens_compiles_nothing(device):
    if device == "cuda" and chip_of(jax.devices()[0]) != "gpu":
        pytest.skip("needs Hopper or later")
    compiles = []

    def listen(event, seconds, **details):
        compiles.extend([details] * event.endswith("backend_compile_duration"))

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        write_read_and_reshard(device, 5)
        first = list(compiles)
        for count in (1, 17, 300, 5000):
            write_read_and_reshard(device, count)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert compiles == first != []


def test_nor_would_it_on_hopper():
    with hopper() as kernels:
        for count in (5, 1, 17, 70):
            write_read_and_reshard("cpu", count)
    assert len(kernels) == 3


@pytest.mark.gpu
def test_an_older_gpu_would_still_give_the_same_values(monkeypatch):
    monkeypatch.setattr(pallas_backend, "chip_of", lambda device: "old_gpu")
    with altkv.watch_pallas(allow_copies=False) as runs:
        write_read_and_reshard("cuda", 70)
    assert {run.lowering for run in runs} == {"triton"}


def test_every_conversion_assembles_for_hopper(tmp_path):
    lines = [
        ".version 8.1",
        ".target sm_90",
        ".address_size 64",
        ".entry all() {",
        ".reg .b32 r<20>;",
    ]
    for source, target, scaled, count in itertools.product(
        FLOAT_FORMATS, FLOAT_FORMATS, (False, True), (1, 2, 4)
    ):
        text, _ = conversion_ptx(Cast(source, target, scaled, scaled), count)
        lines += ["{", re.sub(r"\$(\d+)", r"r\1", text), "}"]
    (tmp_path / "all.ptx").write_text("\n".join([*lines, "}"]))
    subprocess.run([knobs.nvidia.ptxas.path, "-arch=sm_90", "all.ptx"], cwd=tmp_path, check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp8_e4m3", "fp8_e5m2"])
def test_the_division_is_exact_around_every_tie_for_every_scale(dtype):
    """Each of 2**23 heads has a scale of its own, and values within four places of a tie."""
    heads, mantissa_bits = 1 << 23, 3 if dtype == "fp8_e4m3" else 2
    stored = torch.zeros(heads, 8, dtype=TORCH_DTYPES[dtype], device="cuda")
    (part,) = Layout.parse("NHD").dense(Shape(1, 1, heads, 1, (8,), 1))
    cache = [Region((stored,), *part)]
    mantissas = torch.arange(heads, dtype=torch.int32, device="cuda")
    steps = torch.arange(-4, 4, dtype=torch.int32, device="cuda")
    slot = torch.zeros(1, dtype=torch.int32, device="cuda")
    ties = 1 + (np.arange(1 << mantissa_bits) + 0.5) / (1 << mantissa_bits)
    # Between subnormals of fp8, ties have fewer bits.
    ties = [
        *ties,
        *(np.arange(1, 2 << mantissa_bits, 2) * 2.0 ** (-10 if mantissa_bits == 3 else -17)),
    ]
    for field, tie in itertools.product((0, 1, 66, 67, 127, 186, 187, 253), ties):
        scales = (mantissas + (field << 23)).clamp(min=1).view(torch.float32)
        near = (scales * tie).view(torch.int32)[:, None] + steps
        rows = near.clamp(min=0).view(torch.float32)
        pallas_backend.write(cache, [rows[None]], slot, layer=0, num_slots=1, scales=[scales])
        exact = (rows.double() / scales.double()[:, None]).float().to(stored.dtype)
        assert torch.equal(stored.view(torch.uint8), exact.view(torch.uint8)), (field, tie)
