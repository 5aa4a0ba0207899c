"""A worker's start-up: room for staging, torch's allocator, and vLLM's JIT monitor."""

import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

import altkv
from altkv.transfer.data.memory import StagingMemory, fixed_segments
from altkv.vllm_plugin.compat.engine import exempt_transfers_from_jit_monitor, profiled_step_bytes
from altkv.vllm_plugin.staging import StagingReservation

CPU = torch.device("cpu")
MIB = 1 << 20


def test_staging_is_reserved_once_and_taken_once(monkeypatch):
    made = []

    def make(device, size):
        made.append(StagingMemory(device, size))
        return made[-1]

    monkeypatch.setattr("altkv.vllm_plugin.staging.StagingMemory", make)
    reservation, sizes = StagingReservation(), [2048, 2048]
    reservation.reserve(CPU, sizes)
    reservation.reserve(CPU, sizes)
    assert reservation.take(CPU, sizes, step_bytes=0) == made
    reservation.reserve(CPU, sizes)
    assert len(made) == 2
    assert reservation.take(CPU, sizes, step_bytes=0) == made[2:]


def test_staging_that_would_take_a_steps_memory_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1500 * MIB, 10_000 * MIB))
    assert StagingReservation().take(CPU, [MIB], step_bytes=1499 * MIB)
    with pytest.raises(altkv.AltKVError, match=r"512 MiB.*lower --gpu-memory-utilization by 0\.03"):
        StagingReservation().take(CPU, [256 * MIB] * 2, step_bytes=1200 * MIB)


@pytest.mark.parametrize("buffer_device", ["cpu", "cuda"])
def test_kv_buffer_device_forces_host_staging_for_a_gpu(device, buffer_device):
    where = torch.empty(0, device=device).device
    (memory,) = StagingReservation().take(where, [MIB], 0, buffer_device=buffer_device)
    assert memory.through_host == ((device, buffer_device) == ("cuda", "cpu"))


@pytest.mark.gpu
def test_room_for_a_step_is_measured_on_the_gpu():
    gpu = torch.device("cuda", 0)
    torch.zeros(1, device=gpu)
    torch.cuda.reset_peak_memory_stats(gpu)
    torch.empty(64 * MIB, dtype=torch.uint8, device=gpu)
    cache_config = SimpleNamespace(kv_cache_memory_bytes=None, enable_extensible_kv_cache=False)
    step_bytes = profiled_step_bytes(SimpleNamespace(cache_config=cache_config), gpu)
    assert step_bytes >= 64 * MIB
    assert StagingReservation().take(gpu, [MIB], step_bytes)
    _, total_bytes = torch.cuda.mem_get_info(gpu)
    with pytest.raises(altkv.AltKVError, match="lower --gpu-memory-utilization"):
        StagingReservation().take(gpu, [MIB], step_bytes=total_bytes)


def test_expandable_segments_are_off_for_a_moment_and_other_options_stay():
    def settings():
        now = torch.cuda.memory._snapshot()["allocator_settings"]
        return now["expandable_segments"], now["max_split_size"]

    original = torch.cuda.memory._snapshot()["allocator_settings"]
    restored = original["PYTORCH_CUDA_ALLOC_CONF"]
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True, max_split_size_mb:512")
    try:
        with fixed_segments():
            assert settings() == (False, 512 * MIB)
        assert settings() == (True, 512 * MIB)
    finally:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
        torch._C._accelerator_setAllocatorSettings(restored)


def run_script(script, **variables):
    subprocess.run([sys.executable, "-P", "-c", script], env=os.environ | variables, check=True)


@pytest.mark.gpu
@pytest.mark.slow
def test_staging_is_never_in_an_expandable_segment():
    script = """
import torch
from altkv.transfer.data.memory import StagingMemory

def is_expandable(tensor):
    (segment,) = [
        segment
        for segment in torch.cuda.memory_snapshot()
        if 0 <= tensor.data_ptr() - segment["address"] < segment["total_size"]
    ]
    return segment["is_expandable"]

gpu = torch.device("cuda", 0)
first = StagingMemory(gpu, 1 << 26)  # before CUDA has started
assert is_expandable(torch.zeros(1 << 28, device=gpu))  # and torch keeps that block for reuse
second = StagingMemory(gpu, 1 << 26)
assert not is_expandable(first.tensor) and not is_expandable(second.tensor)
assert is_expandable(torch.zeros(1 << 28, device=gpu))
"""
    run_script(script, PYTORCH_ALLOC_CONF="expandable_segments:True")


def test_jit_monitor_spares_the_transfer_threads_alone(monkeypatch):
    from triton import knobs
    from triton.runtime import jit
    from vllm.utils import jit_monitor

    # vLLM's own hook. It installs that only where Triton has a driver.
    for name, value in [("HAS_TRITON", True), ("_active", True), ("_mode", "error")]:
        monkeypatch.setattr(jit_monitor, name, value)
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", None)
    monkeypatch.setattr(jit, "serialize_specialization_data", jit.serialize_specialization_data)
    jit_monitor._setup_triton_jit_hook()
    exempt_transfers_from_jit_monitor()

    def compile_a_kernel():
        knobs.runtime.jit_post_compile_hook(fn=SimpleNamespace(name="kernel"))

    with pytest.raises(RuntimeError, match="JIT compilation during inference"):
        compile_a_kernel()
    compiled = threading.Event()
    spec = altkv.CacheSpec(
        layers=1, kv_heads=1, head_dim=8, block_size=4, dtype="bf16", layout="HND"
    )
    with altkv.Sender(altkv.PagedCache.allocate(spec, num_blocks=1), model="m") as sender:
        lease = sender.offer("t", [0], 4)
        lease.add_done_callback(lambda _: (compile_a_kernel(), compiled.set()))  # on its thread
        sender.abort("t")
        assert compiled.wait(60)


@pytest.mark.gpu
@pytest.mark.slow
def test_a_handshake_compiles_under_the_jit_monitors_error_mode():
    script = """
import pytest, torch
from vllm.utils import jit_monitor

import altkv
from altkv.vllm_plugin.compat.engine import exempt_transfers_from_jit_monitor

def allocate(dtype):
    spec = altkv.CacheSpec(
        layers=2, kv_heads=2, head_dim=64, block_size=16, dtype=dtype, layout="HND"
    )
    return altkv.PagedCache.allocate(spec, num_blocks=2, device="cuda")

wide, narrow = allocate("bf16"), allocate("fp8")
wide.buffer.view(torch.bfloat16).fill_(2.0)
jit_monitor.activate(mode="error")
exempt_transfers_from_jit_monitor()
options = {"model": "m", "staging_bytes": 1 << 21}
with altkv.Sender(wide, **options) as sender, altkv.Receiver(narrow, **options) as receiver:
    sender.offer("t", [0, 1], 32)
    receiver.receive("t", [sender.address], [1, 0], range(32)).result(120)
assert narrow.buffer.view(torch.float8_e4m3fn).float().unique().tolist() == [2.0]

rows = torch.zeros(1, 2, 64, dtype=torch.bfloat16, device="cuda")
with pytest.raises(Exception, match="JIT compilation during inference"):
    altkv.write(wide, 0, rows, rows, [0])
"""
    run_script(script)
