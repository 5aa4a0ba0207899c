import contextlib
import os
import signal
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from altkv.cli import main
from oracle import Target, spec
from pairs import Pair

os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")  # for a mesh
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")  # or an installed libtpu asks a cloud server
torch.set_num_threads(1)  # tests run side by side, and idle OpenMP threads would spin

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu"):
            if not torch.cuda.is_available():
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
        elif not any(map(item.get_closest_marker, ("slow", "long", "sglang"))):
            item.add_marker(pytest.mark.fast)


@pytest.fixture(
    scope="session",
    params=[
        pytest.param(Target("torch", "cpu"), id="torch-cpu"),
        pytest.param(Target("triton", "cpu"), id="triton-interpreted"),
        pytest.param(Target("pallas", "cpu"), id="pallas-interpreted", marks=pytest.mark.slow),
        pytest.param(Target("torch", "cuda"), id="torch-gpu", marks=pytest.mark.gpu),
        pytest.param(Target("triton", "cuda"), id="triton-compiled", marks=pytest.mark.gpu),
        pytest.param(Target("pallas", "cuda"), id="pallas-compiled", marks=pytest.mark.gpu),
    ],
)
def target(request):
    """Every backend on every device: one suite holds them all to the same answers."""
    return request.param


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def pair():
    with contextlib.ExitStack() as stack:

        def make(src=None, dst=None, tokens=21, **options):
            return Pair(stack, spec(**src or {}), spec(**dst or {}), tokens, **options)

        yield make


@pytest.fixture
def run_here(monkeypatch, capsys):
    """Run the command in this process, and give its exit status and output."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["altkv", *arguments])
        monkeypatch.setattr(signal, "signal", lambda *args: None)
        with pytest.raises(SystemExit) as stopped:
            main.main()
        return stopped.value.code, *capsys.readouterr()

    return run
