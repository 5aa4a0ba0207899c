"""The cache that the benchmarks move, and the order in which a pool hands out its blocks."""

import itertools
import random
from typing import Any

from altkv.deploy.models import spec_fields

BLOCK = 16  # tokens
LLAMA: dict[str, Any] = spec_fields("llama-3-8b") | {"layout": "HND"}  # `CacheSpec`'s fields
USED_RUN = 8  # blocks that lie in a row in a used pool, on average


def tcp_transports(device: str) -> str:
    """Return the `UCX_TLS` that leaves only TCP between two caches on "cpu" or "cuda"."""
    return "tcp,cuda_copy" if device == "cuda" else "tcp"


def free_blocks(pool: str, count: int, seed: int) -> list[int]:
    """Return all `count` blocks in the order of a pool that is "fresh", "used" or "shuffled"."""
    if pool == "fresh":
        return list(range(count))
    draw = random.Random(seed)
    mean_run = USED_RUN if pool == "used" else 1
    cuts = sorted(draw.sample(range(1, count), (count - 1) // mean_run))
    runs = [range(start, stop) for start, stop in itertools.pairwise([0, *cuts, count])]
    draw.shuffle(runs)
    return list(itertools.chain(*runs))
