"""Choose a benchmark's cases, and run them."""

import importlib
import importlib.util
from collections.abc import Sequence

import torch

from altkv.backends import require_jax
from altkv.bench.report import BenchReport
from altkv.bench.timing import Progress
from altkv.errors import AltKVError


def run_bench(
    name: str,
    device: str,
    *,
    quick: bool,
    only: Sequence[str],
    progress: Progress,
    engine: str = "vllm",
) -> BenchReport:
    """Run one benchmark, and return its report.

    Args:
        name: A key of `BENCHMARKS`.
        device: "cpu", or "cuda" for the first GPU.
        quick: Choose from a few cases instead of all.
        only: If any are given, keep the cases with one of these in their names, in any letter case.
        progress: Called with a line about each stage.
        engine: Whose servers and peers to time: "vllm", or "sglang" if the benchmark has those.

    Raises:
        AltKVError: No case has that name, or the GPU is too small for one.
        TransferError: A contender gave the wrong bytes, or a process failed.
    """
    report = BenchReport(
        name, torch.device("cuda:0" if device == "cuda" else device), engine=engine
    )
    benchmark = importlib.import_module(f"altkv.bench.{name.replace('-', '_')}")
    cases = getattr(benchmark, "cases" if engine == "vllm" else f"{engine}_cases", None)
    if cases is None:
        raise AltKVError(f"{name} does not run {engine}: leave --engine out, or use first-token")
    known = list(cases(report.device, quick))
    for text in only:
        if not any(_has(case, text) for case in known):
            raise AltKVError(f"no case has {text!r} in its name: the first is {str(known[0])!r}")
    chosen = [case for case in known if not only or any(_has(case, text) for text in only)]
    if importlib.util.find_spec("jax"):
        require_jax()  # before any peer imports it
    torch.manual_seed(0)
    torch.set_num_threads(1)  # as an engine's rank has, and far steadier
    benchmark.measure(report, chosen, progress)
    return report


def _has(case: object, text: str) -> bool:
    return text.lower() in str(case).lower()
