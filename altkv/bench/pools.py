"""The order in which an engine's pool hands out its blocks."""

import itertools
import random

USED_RUN = 8  # blocks that lie in a row in a used pool, on average


def free_blocks(pool: str, count: int, seed: int) -> list[int]:
    """Every block of a pool that is "fresh", "used" or "shuffled"."""
    if pool == "fresh":
        return list(range(count))
    draw, every = random.Random(seed), USED_RUN if pool == "used" else 1
    edges = [0, *sorted(draw.sample(range(1, count), (count - 1) // every)), count]
    stretches = list(itertools.starmap(range, itertools.pairwise(edges)))
    draw.shuffle(stretches)
    return list(itertools.chain(*stretches))
