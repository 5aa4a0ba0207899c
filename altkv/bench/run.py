"""Choose a benchmark's cases, and run them."""

import importlib
import importlib.util
from typing import Any

import torch

from altkv.backends import require_jax
from altkv.bench.report import Report
from altkv.bench.timing import Progress
from altkv.errors import AltKVError


def run_bench(name: str, device: str, *, quick: bool, only: str, progress: Progress) -> Report:
    """`only` keeps the cases that have it in their names."""
    place = torch.device("cuda:0" if device == "cuda" else device)
    module: Any = importlib.import_module(f"altkv.bench.{name}")
    known = list(module.cases(place, quick))
    if not (chosen := [case for case in known if only.lower() in str(case).lower()]):
        raise AltKVError(f"no case has {only!r} in its name: the first is {str(known[0])!r}")
    if importlib.util.find_spec("jax"):
        require_jax()  # before any peer imports it
    torch.manual_seed(0)
    torch.set_num_threads(1)  # as an engine's rank has, and far steadier
    if name in ("transfer", "handover"):  # their cases share processes
        report: Report = module.run_all(chosen, place, progress)
        return report
    missing: dict[str, str] = {}
    rows = []
    try:
        for number, case in enumerate(chosen):
            progress(f"{number + 1} of {len(chosen)}: {case}")
            rows.append(module.run(case, place, missing))
    except torch.OutOfMemoryError:
        raise AltKVError(f"{case}: the GPU ran out of memory: use --quick or --case") from None
    return Report(name, place, rows, missing)
