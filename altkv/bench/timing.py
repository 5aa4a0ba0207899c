"""How calls are checked and timed, and the copy that is their ceiling."""

import importlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

import torch

from altkv.bench.report import CEILING, BenchReport, BenchRow, Timing
from altkv.errors import AltKVError, TransferError

Call: TypeAlias = Callable[[], object]
Contenders: TypeAlias = Mapping[str, Sequence[Call]]  # by name, the calls of one round
Progress: TypeAlias = Callable[[str], None]
C = TypeVar("C")

ROTATION_BYTES = {"cuda": 1 << 28, "cpu": 1 << 25}  # several times an L2 cache
ROUNDS = {"cuda": 15, "cpu": 5}
PROFILED_ROUNDS = 3


def measure_each(
    measure_case: Callable[[C, torch.device, dict[str, str]], BenchRow],
    report: BenchReport,
    chosen: Sequence[C],
    progress: Progress,
) -> None:
    """Add the row that `measure_case(case, device, missing)` returns for each case.

    Raises:
        AltKVError: The GPU is too small for a case.
    """
    for number, case in enumerate(chosen):
        progress(f"{number + 1} of {len(chosen)}: {case}")
        try:
            report.rows.append(measure_case(case, report.device, report.missing))
        except torch.OutOfMemoryError:
            raise AltKVError(f"{case}: the GPU ran out of memory: use --quick or --case") from None


def load_peer(name: str, path: str, missing: dict[str, str]) -> Any:
    """Import `path`, a `module:attribute`, or return None and say why in `missing[name]`."""
    module, _, attribute = path.partition(":")
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        missing[name] = str(error)
        return None


def wrong_bytes_error(name: str) -> TransferError:
    """Return the error that ends a benchmark when that contender fails its check."""
    return TransferError(f"{name} gave the wrong bytes, so nothing is reported")


def check_same(name: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
    """Raise `TransferError` unless that contender's result is the expected one."""
    if not torch.equal(actual, expected):
        raise wrong_bytes_error(name)


def in_turns(contenders: Contenders, device: torch.device) -> dict[str, Timing]:
    """Time one call of each contender. They take turns, so that drift affects them alike."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS[device.type]):
        for name, calls in contenders.items():
            run = partial(_each, calls)
            micros = _on_gpu(run) if device.type == "cuda" else _on_host(run)
            samples[name].append(micros / len(calls))
    return _with_one_ceiling({name: Timing.of(times) for name, times in samples.items()})


def in_graphs(contenders: Contenders, device: torch.device) -> dict[str, Timing]:
    """Time the same calls replayed from CUDA graphs, which leave out the host's time."""
    graphs = {name: torch.cuda.CUDAGraph() for name in contenders}
    for name, graph in graphs.items():
        with torch.cuda.graph(graph):
            _each(contenders[name])
    count = len(next(iter(contenders.values())))
    timings = in_turns({name: [graph.replay] for name, graph in graphs.items()}, device)
    return {name: Timing(*(t / count for t in timing)) for name, timing in timings.items()}


def host_times(contenders: Contenders) -> dict[str, Timing]:
    """Time the host's work for an eager call, with the GPU keeping up."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS["cuda"]):
        for name, calls in contenders.items():
            torch.cuda.synchronize()
            samples[name].append(_on_host(partial(_each, calls)) / len(calls))
    return {name: Timing.of(times) for name, times in samples.items()}


def device_times(contenders: Contenders) -> dict[str, Timing]:
    """Time the GPU's work for a call, by the profiler, as no graph can capture JAX.

    Raises:
        AltKVError: The profiler saw fewer kernels than calls.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(PROFILED_ROUNDS):
        for name, calls in contenders.items():
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
                _each(calls)
                torch.cuda.synchronize()
            events = [e for e in trace.events() if e.device_type == torch.profiler.DeviceType.CUDA]
            if len(events) < len(calls):
                raise AltKVError(f"the profiler missed some kernels of {name}: run it again")
            samples[name].append(sum(event.device_time for event in events) / len(calls))
    return _with_one_ceiling({name: Timing.of(times) for name, times in samples.items()})


def copies(nbytes: int, count: int, device: torch.device) -> dict[str, list[Call]]:
    """Return two ways to copy between `count` pairs of buffers. The faster is the ceiling."""
    shape = (count, math.ceil(nbytes / 16) * 4)  # of int32, in whole runs of 16 bytes
    source = torch.randint(1 << 31, shape, dtype=torch.int32, device=device)
    pairs = list(zip(source, torch.zeros_like(source), strict=True))
    return {
        f"{CEILING} by memcpy": [partial(new.copy_, old) for old, new in pairs],
        f"{CEILING} by a kernel": [partial(torch.bitwise_not, old, out=new) for old, new in pairs],
    }


def _with_one_ceiling(timings: dict[str, Timing]) -> dict[str, Timing]:
    """Replace the ceiling's candidates with the fastest of them."""
    ceilings = [timings.pop(name) for name in list(timings) if name.startswith(CEILING)]
    return timings | ({CEILING: min(ceilings)} if ceilings else {})


def _each(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


def _on_gpu(run: Call) -> float:
    """Return the microseconds between two events on the current stream."""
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
