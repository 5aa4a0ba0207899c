"""The kernels compile for real chips. Triton needs no GPU for that, only a named target."""

import itertools
import re
import subprocess

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import altkv
import oracle
from altkv.backends.slots import first_slots
from altkv.bench.reshard import FORMAT_SIDES
from altkv.bench.workload import LLAMA
from altkv.cache.base import dense_regions
from altkv.cache.paged import TORCH_DTYPES
from altkv.check.draw import draw_case
from altkv.check.scope import Scope, parse_case
from altkv.check.trial import Target, Trials
from altkv.core.layout import Conversion, Shape
from altkv.triton_kernels import (
    PinnedArgsPool,
    reshard,
    reshard_launch,
    tiles,
    tracked_reshard,
    write_launch,
)
from altkv.vllm_plugin.pages import PageShape, page_regions

CPU, GPU, AMD = torch.device("cpu"), torch.device("cuda"), "gfx942"


class OfflineDriver:
    def __init__(self, arch):
        self.target = GPUTarget("hip", arch, 64) if arch == AMD else GPUTarget("cuda", arch, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return f"offline-{self.target.arch}"

    def get_current_stream(self, device):
        return 0


@pytest.fixture
def compile_for(monkeypatch):
    """Make every launch compile as it would on that chip, and collect the PTX or the binary."""

    def start(arch, stage="ptx"):
        listings = []

        def compile_only(kernel, grid, device, **arguments):
            listings.append(kernel.warmup(grid=grid, **arguments).asm[stage])

        monkeypatch.setattr(triton.runtime.driver, "_active", OfflineDriver(arch))
        monkeypatch.setattr(write_launch, "launch", compile_only)
        monkeypatch.setattr(write_launch, "casts_fp8", lambda device: arch == 90)
        monkeypatch.setattr(write_launch, "write_tile", lambda *a: tiles.write_tile(*a[:-1], GPU))
        monkeypatch.setattr(reshard_launch, "casts_fp8", lambda device: arch == 90)
        monkeypatch.setattr(reshard_launch, "launch", compile_only)
        monkeypatch.setattr(
            reshard_launch, "reshard_tile", lambda *a: tiles.reshard_tile(*a[:-1], GPU)
        )
        return listings

    return start


def write_and_reshard(dtype, backend="triton", layout="HND"):
    geometry = {"kv_heads": 8, "head_dim": 128, "dtype": dtype, "block_size": 16}
    src = oracle.blank(oracle.spec(**geometry, layout=layout))
    dst = oracle.blank(oracle.spec(**geometry, layout="LKBNHD", tp=2), rank=1)
    key, value = torch.arange(2 * 5 * 1024.0).view(2, 5, 8, 128).bfloat16()
    altkv.write(src, 1, key, value, torch.arange(5), backend=backend)
    altkv.reshard(src, [0], dst, [3], range(5), backend=backend)
    return dst.buffer


def convert(source, target, *, width=128, layouts=("HND", "NHD"), summing=False):
    """With a scale on each fp8 side."""
    shape, sides = Shape(1, 1, 2, 16, (width, width), 0), []
    for dtype, layout in zip((source, target), layouts, strict=True):
        memory = torch.empty(shape.elements, dtype=TORCH_DTYPES[dtype])
        sides.append(dense_regions(memory, layout, shape._replace(itemsize=memory.itemsize)))
    scales = [(7.0 if "fp8" in dtype else 1.0,) * 4 for dtype in (source, target)]
    conversion, slots = Conversion(source, target, *scales), first_slots(5)
    if summing:
        tracked_reshard(*sides, conversion, PinnedArgsPool(CPU), summed="dst")(slots, slots, 0, 0)
    else:
        reshard(*sides, conversion)(slots, slots)


def test_plain_moves_use_128_bit_loads_and_stores(compile_for):
    listings = compile_for(90)
    write_and_reshard("bfloat16")
    assert len(listings) == 2
    for ptx in listings:
        assert "ld.global.v4.b32" in ptx
        stores = {word for word in ptx.split() if word.startswith("st.global")}
        assert stores == {"st.global.v4.b32"}


def test_narrow_rows_of_k_and_v_move_as_one_in_64_bit_loads(compile_for):
    listings = compile_for(90)
    src, dst = (
        oracle.blank(oracle.spec(dtype="int4_per_token_head", head_dim=128, layout=layout))
        for layout in ("HND", "NHD")
    )
    reshard(src.regions, dst.regions)(first_slots(5), first_slots(5))
    (ptx,) = listings
    assert set(re.findall(r"st\.\S+", ptx)) == {"st.global.v2.b32"}
    assert ptx.count("ld.global.v2.b32") == ptx.count("st.global.v2.b32") == 8


@pytest.mark.parametrize("dtype", ["fp8_e4m3", "fp8_e5m2"])
@pytest.mark.parametrize("arch", [80, 90])
def test_fp8_divides_exactly_and_casts_in_hardware_where_it_can(compile_for, arch, dtype):
    listings = compile_for(arch)
    write_and_reshard(dtype)
    divisions = set(re.findall(r"\bdiv\.\S*f32", listings[0]))
    assert divisions == (set() if arch == 90 else {"div.rn.f32"})
    assert ("fma.rn.f32" in listings[0]) == (arch == 90)  # `divide`: test_fp8.py proves it exact
    assert (f"cvt.rn.satfinite.{dtype[-4:]}x2.f32" in listings[0]) == (arch == 90)


@pytest.mark.parametrize("dtype", ["float32", "fp8_e4m3"])
def test_one_compile_serves_writes_of_any_length_from_any_slots(compile_for, dtype):
    listings, cache = compile_for(90), oracle.blank(oracle.spec(dtype=dtype, head_dim=128))
    rows, slots = torch.zeros(4096, 4, 128), torch.arange(4100)
    for start, tokens in [(0, 256), (1, 1), (2, 17), (3, 4096)]:
        altkv.write(cache, start % 2, rows, rows, slots[start : start + tokens], backend="triton")
    assert listings == listings[:1] * 4


@pytest.mark.parametrize("dtypes", [("bfloat16", "fp8_e4m3"), ("fp8_e4m3", "bfloat16")])
def test_converting_moves_are_vectorised_and_stay_in_registers(compile_for, dtypes):
    listings = compile_for(90)
    convert(*dtypes)
    (ptx,) = listings
    assert set(re.findall(r"(?:ld|st)\.global\.v\d\.b32", ptx)) == (
        {"ld.global.v4.b32", "st.global.v2.b32"}
        if dtypes[0] == "bfloat16"
        else {"ld.global.v2.b32", "st.global.v4.b32"}
    )
    assert not re.search(r"global\.b(8|16)|\.shared", ptx)


def test_fp8_converts_to_fp8_with_128_bit_loads_and_stores(compile_for):
    listings = compile_for(90)
    convert("fp8_e4m3", "fp8_e5m2")
    vectors = set(re.findall(r"(?:ld|st)\.global\.v\d\.b32", listings[0]))
    assert vectors == {"ld.global.v4.b32", "st.global.v4.b32"}


def test_packing_to_fp8_with_a_checksum_avoids_the_cast_that_ptxas_miscompiles(compile_for):
    listings = compile_for(90)
    convert("bfloat16", "fp8_e4m3", summing=True)
    assert ["e4m3x2" in ptx for ptx in listings] == [False]


@pytest.mark.slow
@pytest.mark.parametrize("packing", [True, False])
def test_one_compile_serves_bands_of_any_number_of_layers(compile_for, packing):
    listings, slots = compile_for(90), first_slots(5)
    for layers in (1, 2, 5):
        shape = Shape(layers, 1, 2, 16, (128, 128), 2)
        memory = torch.empty(shape.elements, dtype=torch.bfloat16)
        chunk = dense_regions(memory, "BNLHKD", shape._replace(blocks=16, block_size=1))
        sides = [dense_regions(memory, "HND", shape), chunk][:: 1 if packing else -1]
        summed = "dst" if packing else "src"
        tracked_reshard(*sides, None, PinnedArgsPool(CPU), summed=summed)(slots, slots, 0, 0)
    assert listings == listings[:1] * 3
    assert set(re.findall(r"st\.global\S*", listings[0])) == {"st.global.v4.b32"}


def test_the_kernels_compile_for_amd(compile_for):
    listings = compile_for(AMD, "amdgcn")
    write_and_reshard("bfloat16", layout="rocm")
    write_and_reshard("fp8_e4m3", layout="rocm-shuffle")
    convert("bfloat16", "fp8_e5m2", layouts=("rocm", "NHD"), summing=True)
    convert("fp8_e4m3", "bfloat16")
    assert len(listings) == 9
    for listing in listings:
        assert f"amdgcn-amd-amdhsa--{AMD}" in listing
        assert re.findall(r"\.vgpr_spill_count: +(\d+)", listing) == ["0"]
        assert not re.search(r"v_cvt\w*_(fp8|bf8)", listing)  # this chip's fp8 has another bias


# Compiled with spills by the ptxas of CUDA 12.8, this read token 4 for token 5 on an H100.
UNALIGNED = """{"cache": {"block_size": 3, "blocks": 3, "padding": 5}, "dtype": "fp8_e4m3",
    "heads": 8, "head_size": 128, "source": {"block_size": 16, "blocks": 3, "tp": 2},
    "tokens": [0, 6]}"""


@pytest.mark.slow
def test_no_kernel_spills_its_registers(compile_for, tmp_path):
    binaries, trials = compile_for(90, "cubin"), Trials("cpu")
    for case in [parse_case(UNALIGNED, Scope()), *(draw_case(0, n, Scope()) for n in range(19))]:
        trials.run(Target("backend", "triton"), case)
    for dtype, width in itertools.product(["bf16", "fp8"], [128, 45]):
        src, dst = (oracle.blank(oracle.spec(dtype=dtype, head_dim=width)) for _ in range(2))
        move = tracked_reshard(src.regions, dst.regions, None, PinnedArgsPool(CPU), summed="dst")
        move(first_slots(5), first_slots(5), 0, 0)
    convert("bfloat16", "fp8_e4m3", summing=True)
    convert("fp8_e4m3", "fp8_e5m2", summing=True)
    convert("float32", "fp8_e5m2", width=45, summing=True)
    convert("bfloat16", "fp8_e4m3", layouts=("rocm", "rocm-shuffle"), summing=True)
    convert("fp8_e4m3", "float32", layouts=("NHD", "rocm"), summing=True)
    assert len(binaries) >= 24
    assert_no_spills(binaries, tmp_path)


@pytest.mark.slow
def test_planes_and_their_swizzle_stay_in_registers(compile_for, tmp_path):
    binaries, slots = compile_for(90, "cubin"), first_slots(5)
    for dtype in ("int4_per_token_head", "nvfp4", "fp8_ds_mla_v4", "fp8_indexer"):
        fields = LLAMA | FORMAT_SIDES[f"format {dtype}"][0] | {"layers": 1}
        cache = altkv.PagedCache.allocate(altkv.CacheSpec(**fields), num_blocks=2)
        regions = cache.regions
        if dtype == "nvfp4":
            pages = [cache.buffer.view(2, 16, 16, 72)]
            regions = page_regions(cache.spec, 0, pages, PageShape("KHND", 16, 0, swizzled=True))
        tracked_reshard(cache.regions, regions, None, PinnedArgsPool(CPU), summed="src")(
            slots, slots, 0, 0
        )
    assert len(binaries) == 1 + 3 + 2 + 2
    assert_no_spills(binaries, tmp_path)


def assert_no_spills(binaries, tmp_path):
    for binary in binaries:
        (file := tmp_path / "kernel.cubin").write_bytes(binary)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file]
        assert re.findall(r"STACK:(\d+)", subprocess.check_output(command, text=True)) == ["0"]


def test_compiling_and_interpreting_mix_in_one_process(compile_for, monkeypatch, tmp_path):
    expected = write_and_reshard("fp8_e4m3", backend="torch")
    assert torch.equal(write_and_reshard("fp8_e4m3"), expected)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    listings = compile_for(86)
    write_and_reshard("fp8_e4m3")
    assert all(".target sm_86" in ptx for ptx in listings)
    assert len(listings) == 2

    monkeypatch.undo()
    assert torch.equal(write_and_reshard("fp8_e4m3"), expected)
