"""Whether a transfer's ranks fit in memory. On the CPU, running out would kill some process."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch

from altkv.core.groups import sections_of
from altkv.core.layout import Layout
from altkv.errors import AltKVError
from altkv.harness.ranks.rank import RankConfig

CGROUP = Path("/sys/fs/cgroup")
SCRATCH_BYTES = 24  # for each element of the layer that a rank is making or checking: 3 of int64


def check_memory(configs: Sequence[RankConfig], num_tokens: int, staging_bytes: int) -> None:
    """Raise `AltKVError` unless each device has room for its ranks' caches, staging and checks."""
    needed: Counter[str] = Counter()
    for config in configs:
        needed[config.device] += _cache_bytes(config) + _scratch_bytes(config, num_tokens)
        needed[config.device] += staging_bytes
    for device, size in needed.items():
        free = free_bytes(device)
        if size > free:
            raise AltKVError(
                f"the ranks need {size / 2**30:,.1f} GiB on {device} and {free / 2**30:,.1f} GiB "
                "is free: use fewer --tokens, or smaller blocks"
            )


def free_bytes(device: str) -> int:
    """Return the free memory of a GPU, or for "cpu", of the host or this container."""
    if device != "cpu":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    try:  # psutil sees the host, and not a container's limit
        limit = int((CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (CGROUP / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # no such group, or its limit is "max"
        return free
    return min(free, limit - int(used["anon"]) - int(used["shmem"]))


def _cache_bytes(config: RankConfig) -> int:
    total = 0
    for section in sections_of(config.spec):
        shape = section.spec.shape(config.pool_blocks[section.group], config.rank)
        total += Layout.parse(section.spec.layout).extent(shape) * shape.itemsize
    return total


def _scratch_bytes(config: RankConfig, num_tokens: int) -> int:
    specs = [section.spec for section in sections_of(config.spec) if not section.state]
    row_elements = [len(spec.heads(config.rank)) * max(spec.widths) // spec.dcp for spec in specs]
    return SCRATCH_BYTES * max(row_elements, default=0) * num_tokens
