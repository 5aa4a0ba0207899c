"""Engines that start quickly and hold one request: for `altkv generate` and the tests."""

import math
import os

from altkv.core.groups import sections_of
from altkv.core.spec import Shard
from altkv.deploy.serve import side_arguments, side_environment
from altkv.deploy.sides import Side
from altkv.harness.engine import CPU_ENVIRONMENT

STATE_CHUNK = 256  # vLLM rounds a hybrid model's block up to its chunk, which is at most this
SPARE_BLOCKS = 4


def small_arguments(side: Side, capacity: int) -> list[str]:
    """`vllm serve` flags for one side, with a cache that holds `capacity` tokens."""
    return [
        *side_arguments(side),
        *("--kv-cache-memory-bytes", str(_cache_bytes(side, capacity))),
        *("--max-model-len", "auto"),
        *("--max-num-seqs", "4"),
        "--enforce-eager",
    ]


def _cache_bytes(side: Side, capacity: int) -> int:
    """vLLM pads the pages of a mixed model to the largest, and its groups to the longest."""
    row, state = 0, 0
    for section in sections_of(side.spec):
        spec = section.spec
        size = spec.token_bytes(Shard(("one layer",), spec.heads(0)))
        if section.state:
            state += size * spec.block_size
        else:
            row = max(row, size)
    block = math.lcm(side.block, STATE_CHUNK) if state else side.block
    layer = (capacity // block + SPARE_BLOCKS) * block * row + SPARE_BLOCKS * state
    padding = 2 if len(side.model.groups) > 1 else 1
    return padding * layer * sum(map(bool, side.model.layers))


def small_environment(side: Side, gpus: list[str] | None) -> dict[str, str]:
    env = side_environment(side)
    if gpus is None:
        threads = max(1, len(os.sched_getaffinity(0)) // (2 * side.spec.ranks))
        return env | CPU_ENVIRONMENT | {"OMP_NUM_THREADS": str(threads)}
    return env | {"ALTKV_CPU": "0", "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
