"""How calls are checked and timed, and the copy that is their ceiling."""

import importlib
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from altkv.bench.report import CEILING, Timing
from altkv.errors import AltKVError, TransferError

Call: TypeAlias = Callable[[], object]
Progress: TypeAlias = Callable[[str], None]

ROTATION_BYTES = {"cuda": 1 << 28, "cpu": 1 << 25}  # several times an L2 cache
ROUNDS = {"cuda": 15, "cpu": 5}
PROFILED_ROUNDS = 3


def load_peer(name: str, path: str, missing: dict[str, str]) -> Any:
    """Import `module:attribute` from an installed package, or record why that cannot be done."""
    module, _, attribute = path.partition(":")
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        missing[name] = str(error)
        return None


def check_same(name: str, found: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.equal(found, expected):
        raise TransferError(f"{name} gave the wrong bytes, so nothing is reported")


def in_turns(runs: Mapping[str, Sequence[Call]], device: torch.device) -> dict[str, Timing]:
    """The time of one call of each run. Runs take turns, so that drift is shared among them."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(ROUNDS[device.type]):
        for name, calls in runs.items():
            run = partial(_each, calls)
            micros = _on_gpu(run) if device.type == "cuda" else _on_host(run)
            samples[name].append(micros / len(calls))
    return _with_one_ceiling({name: Timing.of(times) for name, times in samples.items()})


def in_graphs(runs: Mapping[str, Sequence[Call]], device: torch.device) -> dict[str, Timing]:
    """The same, replayed from CUDA graphs, which leave out the host's time."""
    graphs = {name: torch.cuda.CUDAGraph() for name in runs}
    for name, graph in graphs.items():
        with torch.cuda.graph(graph):
            _each(runs[name])
    count = len(next(iter(runs.values())))
    timings = in_turns({name: [graph.replay] for name, graph in graphs.items()}, device)
    return {name: Timing(*(t / count for t in timing)) for name, timing in timings.items()}


def host_times(runs: Mapping[str, Sequence[Call]]) -> dict[str, Timing]:
    """How long the host takes over an eager call, with the GPU keeping up."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(ROUNDS["cuda"]):
        for name, calls in runs.items():
            torch.cuda.synchronize()
            samples[name].append(_on_host(partial(_each, calls)) / len(calls))
    return {name: Timing.of(times) for name, times in samples.items()}


def device_times(runs: Mapping[str, Sequence[Call]]) -> dict[str, Timing]:
    """How long the GPU works for a call. No graph can capture JAX, so this asks the profiler."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(PROFILED_ROUNDS):
        for name, calls in runs.items():
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
                _each(calls)
                torch.cuda.synchronize()
            events = [e for e in trace.events() if e.device_type == torch.profiler.DeviceType.CUDA]
            if len(events) < len(calls):
                raise AltKVError(f"the profiler missed some kernels of {name}: run it again")
            samples[name].append(sum(event.device_time for event in events) / len(calls))
    return _with_one_ceiling({name: Timing.of(times) for name, times in samples.items()})


def copies(nbytes: int, count: int, device: torch.device) -> dict[str, list[Call]]:
    """Two ways to copy that much, between `count` pairs of buffers. The faster is the ceiling."""
    shape = (count, -(-nbytes // 16) * 4)
    source = torch.randint(1 << 31, shape, dtype=torch.int32, device=device)
    pairs = list(zip(source, torch.zeros_like(source), strict=True))
    return {
        f"{CEILING} by memcpy": [partial(new.copy_, old) for old, new in pairs],
        f"{CEILING} by a kernel": [partial(torch.bitwise_not, old, out=new) for old, new in pairs],
    }


def _with_one_ceiling(timings: dict[str, Timing]) -> dict[str, Timing]:
    ceilings = [timings.pop(name) for name in list(timings) if name.startswith(CEILING)]
    return timings | ({CEILING: min(ceilings)} if ceilings else {})


def _each(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


def _on_gpu(run: Call) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run()  # keeps the GPU busy while the timed run is queued
    start.record()
    run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def _on_host(run: Call) -> float:
    started = time.perf_counter()
    run()
    return (time.perf_counter() - started) * 1e6
