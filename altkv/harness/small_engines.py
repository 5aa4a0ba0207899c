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
    """Return the `vllm serve` flags for one side, with a cache that holds `capacity` tokens."""
    return [
        *side_arguments(side),
        *("--kv-cache-memory-bytes", str(_cache_bytes(side, capacity))),
        *("--max-model-len", "auto"),
        *("--max-num-seqs", "4"),
        "--enforce-eager",
    ]


def _cache_bytes(side: Side, capacity: int) -> int:
    """Bound a rank's pool. vLLM pads pages to the largest, and groups to the longest."""
    token_bytes = 0  # in the widest attention layer
    state_bytes = 0  # in one recurrent layer
    for section in sections_of(side.spec):
        spec = section.spec
        size = spec.token_bytes(Shard(("one layer",), spec.heads(0)))
        if section.state:
            state_bytes += size * spec.block_size
        else:
            token_bytes = max(token_bytes, size)
    block = math.lcm(side.block, STATE_CHUNK) if state_bytes else side.block
    num_blocks = capacity // block + SPARE_BLOCKS
    layer_bytes = num_blocks * block * token_bytes + SPARE_BLOCKS * state_bytes
    cached_layers = sum(layer is not None for layer in side.model.layers)
    padding = 2 if len(side.model.groups) > 1 else 1
    return padding * layer_bytes * cached_layers


def small_environment(side: Side, gpus: list[str] | None) -> dict[str, str]:
    """Return one side's environment variables, for those GPUs or, with None, for the CPU."""
    env = side_environment(side)
    if gpus is None:
        threads = max(1, len(os.sched_getaffinity(0)) // (2 * side.spec.ranks))
        return env | CPU_ENVIRONMENT | {"OMP_NUM_THREADS": str(threads)}
    return env | {"ALTKV_CPU": "0", "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
