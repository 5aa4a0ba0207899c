"""Engines that start quickly and hold one request: for `altkv generate` and the tests."""

import os

from altkv.deploy import sglang_serve
from altkv.deploy.serve import cache_bytes, side_arguments, side_environment
from altkv.deploy.sides import Side
from altkv.harness.engine import CPU_ENVIRONMENT

SGLANG_SHARING_ARGUMENTS = [
    # Of what was free when it started. It takes only --max-total-tokens, and others may take more.
    *("--mem-fraction-static", "0.95"),
    # The default reserves a pool in host memory.
    *("--disaggregation-decode-retraction-backup", "cpu_tensor"),
]


def small_arguments(side: Side, capacity: int) -> list[str]:
    """Return the `vllm serve` flags for one side, with a cache that holds `capacity` tokens."""
    return [
        *side_arguments(side),
        *("--kv-cache-memory-bytes", str(cache_bytes(side, capacity))),
        *("--max-model-len", "auto"),
        *("--max-num-seqs", "4"),
        "--enforce-eager",
    ]


def small_sglang_arguments(side: Side, capacity: int, device: str) -> list[str]:
    """Return SGLang's flags for one side, with a pool that holds `capacity` tokens."""
    no_graphs = ["--disable-prefill-cuda-graph", "--disable-decode-cuda-graph"]
    return [
        *sglang_serve.side_arguments(side),
        *sglang_serve.pool_arguments(side, capacity),
        *("--max-running-requests", "4"),
        *SGLANG_SHARING_ARGUMENTS,
        *(sglang_serve.CPU_ARGUMENTS if device == "cpu" else no_graphs),
    ]


def small_environment(side: Side, gpus: list[str] | None) -> dict[str, str]:
    """Return one side's environment variables, for those GPUs or, with None, for the CPU."""
    env = sglang_serve.side_environment(side) if side.engine == "sglang" else side_environment(side)
    if gpus is None:
        threads = max(1, len(os.sched_getaffinity(0)) // (2 * side.spec.ranks))
        return env | CPU_ENVIRONMENT | {"OMP_NUM_THREADS": str(threads)}
    return env | {"ALTKV_CPU": "0", "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
