"""Engines that start quickly and hold one request: for `altkv generate` and the tests."""

import os

from altkv.deploy.serve import cache_bytes, side_arguments, side_environment
from altkv.deploy.sides import Side
from altkv.harness.engine import CPU_ENVIRONMENT


def small_arguments(side: Side, capacity: int) -> list[str]:
    """Return the `vllm serve` flags for one side, with a cache that holds `capacity` tokens."""
    return [
        *side_arguments(side),
        *("--kv-cache-memory-bytes", str(cache_bytes(side, capacity))),
        *("--max-model-len", "auto"),
        *("--max-num-seqs", "4"),
        "--enforce-eager",
    ]


def small_environment(side: Side, gpus: list[str] | None) -> dict[str, str]:
    """Return one side's environment variables, for those GPUs or, with None, for the CPU."""
    env = side_environment(side)
    if gpus is None:
        threads = max(1, len(os.sched_getaffinity(0)) // (2 * side.spec.ranks))
        return env | CPU_ENVIRONMENT | {"OMP_NUM_THREADS": str(threads)}
    return env | {"ALTKV_CPU": "0", "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
