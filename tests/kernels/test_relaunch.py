"""A relaunch passes its arguments by position, and only a GPU ever makes one.

Here a stand-in takes the compiled kernel's place. A relaunch must give it the grid, and each
argument in the place, that Triton's own launch by name would have.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch

import oracle
from altkv.core.layout import Conversion, Slots
from altkv.triton_kernels import (
    PinnedArgsPool,
    completion,
    reshard,
    reshard_launch,
    tiles,
    tracked_reshard,
    write,
    write_launch,
)

CPU, GPU = torch.device("cpu"), torch.device("cuda")
STREAM = 77


class Call(NamedTuple):
    kernel: str
    grid: tuple
    arguments: dict  # without the constants, and with an address for each tensor


def as_addresses(argument):
    if isinstance(argument, tuple):
        return tuple(map(as_addresses, argument))
    return argument.data_ptr() if isinstance(argument, torch.Tensor) else argument


class Recorder:
    """Notes launches by name and relaunches by position in one form. It runs neither."""

    def __init__(self):
        self.launches, self.relaunches = [], []

    def launch(self, kernel, grid, device, num_warps=None, **arguments):
        assert set(arguments) == set(kernel.arg_names)
        self.launches.append(call_of(kernel, (*grid, 1, 1)[:3], arguments))
        return FakeCompiled(kernel, self.relaunches)


class FakeCompiled:
    function, packed_metadata = "function", "metadata"

    def __init__(self, kernel, calls):
        self._kernel, self._calls = kernel, calls

    def run(self, x, y, z, stream, function, metadata, launch_metadata, on_enter, on_exit, *values):
        assert (stream, function, metadata) == (STREAM, "function", "metadata")
        assert (launch_metadata, on_enter, on_exit) == (None, None, None)
        arguments = dict(zip(self._kernel.arg_names, values, strict=True))
        self._calls.append(call_of(self._kernel, (x, y, z), arguments))


def call_of(kernel, grid, arguments):
    names = [parameter.name for parameter in kernel.params if not parameter.is_constexpr]
    return Call(kernel.__name__, grid, {name: as_addresses(arguments[name]) for name in names})


@pytest.fixture
def recorder(monkeypatch):
    recorder = Recorder()
    for module in (completion, reshard_launch, write_launch):
        monkeypatch.setattr(module, "launch", recorder.launch)
    monkeypatch.setattr(write_launch, "write_tile", lambda *a: tiles.write_tile(*a[:-1], GPU))
    monkeypatch.setattr(reshard_launch, "reshard_tile", lambda *a: tiles.reshard_tile(*a[:-1], GPU))
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: STREAM, raising=False)
    return recorder


@pytest.mark.parametrize("dtype", ["bfloat16", "fp8_e4m3"])
def test_a_write_is_relaunched_as_it_would_be_launched(recorder, dtype):
    cache = oracle.blank(oracle.spec(dtype=dtype, head_dim=576, v_head_dim=64, layout="LKBNHD"))
    scales = [torch.ones(1), torch.ones(4)] if dtype == "fp8_e4m3" else None

    def launch(tokens):
        rows = [torch.zeros(tokens, 4, width, dtype=torch.bfloat16) for width in (576, 64)]
        slots = torch.arange(tokens)
        again = write(cache.regions, rows, slots, layer=1, num_slots=cache.num_slots, scales=scales)
        return again, [*rows, slots]

    write_again, _ = launch(3)
    _, tensors = launch(29)
    write_again(*(tensor.data_ptr() for tensor in tensors), 29)
    assert recorder.relaunches == recorder.launches[1:] != recorder.launches[:1]


def two_caches(target_dtype, layout):
    src = oracle.blank(oracle.spec(dtype="bfloat16", head_dim=64, block_size=16))
    dst = oracle.blank(oracle.spec(dtype=target_dtype, head_dim=64, block_size=8, layout=layout))
    conversion = None
    if target_dtype != "bfloat16":
        conversion = Conversion("bfloat16", target_dtype, (1.0,) * 16, (7.0,) * 16)
    return src.regions, dst.regions, conversion


def slots_of(tokens):
    return Slots(np.array([3, 1, 0]), 16, tokens), Slots(np.array([5, 4, 2, 0, 7, 6]), 8, tokens)


CASES = pytest.mark.parametrize(
    ("dtype", "layout"), [("bfloat16", "NHD"), ("fp8_e4m3", "NHD"), ("bfloat16", "LKBHDN")]
)


@CASES
def test_a_reshard_is_relaunched_as_it_would_be_launched(recorder, monkeypatch, dtype, layout):
    caches, words, upload = (
        two_caches(dtype, layout),
        torch.zeros(99).long(),
        reshard_launch._upload,
    )

    def upload_to_one_address(tables, device):
        return [(words, start) for _, start in upload(tables, device)]

    monkeypatch.setattr(reshard_launch, "_upload", upload_to_one_address)
    move = reshard(*caches)
    move(*slots_of(range(2)))
    move(*slots_of(range(11, 47)))
    reshard(*caches)(*slots_of(range(11, 47)))
    assert recorder.relaunches == recorder.launches[1:] != recorder.launches[:1]


@CASES
@pytest.mark.parametrize("summed", ["dst", None])
def test_a_tracked_move_is_relaunched_as_it_would_be_launched(
    recorder, monkeypatch, dtype, layout, summed
):
    caches, args = two_caches(dtype, layout), completion.PinnedArgs(4096, CPU)
    monkeypatch.setattr(PinnedArgsPool, "_take", lambda pool, count: args)
    move = tracked_reshard(*caches, PinnedArgsPool(CPU), summed=summed)
    move(*slots_of(range(2)), 5, 0)
    move(*slots_of(range(11, 47)), 5, 11)
    tracked_reshard(*caches, PinnedArgsPool(CPU), summed=summed)(*slots_of(range(11, 47)), 5, 11)
    kernels = [call.kernel for call in recorder.relaunches]
    assert kernels == ["fetch_kernel", "reshard_kernel", "answer_kernel"]
    assert recorder.relaunches == recorder.launches[3:] != recorder.launches[:3]


def test_moves_that_start_together_share_a_fetch_and_an_answer(recorder, monkeypatch):
    caches, args = two_caches("bfloat16", "NHD"), completion.PinnedArgs(4096, CPU)
    monkeypatch.setattr(PinnedArgsPool, "_take", lambda pool, count: args)
    pool = PinnedArgsPool(CPU)
    moves = [tracked_reshard(*caches, pool, summed="dst") for _ in range(3)]
    for _ in range(2):
        pool.together([partial(move, *slots_of(range(11, 47)), 5, 11) for move in moves])
    kernels = [call.kernel for call in recorder.relaunches]
    assert kernels == ["fetch_kernel", *["reshard_kernel"] * 3, "answer_kernel"]
    assert recorder.relaunches == recorder.launches
