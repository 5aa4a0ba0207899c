"""Whether `altkv transfer` fits in memory. On the CPU, running out would kill some process."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch

from altkv.core.groups import sections_of
from altkv.deploy.sides import staging_bytes
from altkv.errors import AltKVError
from altkv.harness.ranks.holders import cache_bytes
from altkv.harness.ranks.rank import Job

CGROUP = Path("/sys/fs/cgroup")
SCRATCH_BYTES = 24  # for each element of the layer that a rank is making or checking: 3 of int64


def check_memory(jobs: Sequence[Job]) -> None:
    needed: Counter[str] = Counter()
    for job in jobs:
        needed[job.device] += _rank_bytes(job)
    for device, size in needed.items():
        if size > (free := free_bytes(device)):
            raise AltKVError(
                f"the ranks need {size / 2**30:,.1f} GiB on {device} and {free / 2**30:,.1f} GiB "
                "is free: use fewer --tokens, or smaller blocks"
            )


def free_bytes(device: str) -> int:
    if device != "cpu":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    try:  # psutil sees the host, and not a container's limit
        limit = int((CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (CGROUP / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # no such group, or its limit is "max"
        return free
    return min(free, limit - int(used["anon"]) - int(used["shmem"]))


def _rank_bytes(job: Job) -> int:
    specs = [section.spec for section in sections_of(job.side.spec) if not section.state]
    row = max((len(s.heads(job.rank)) * max(s.widths) // s.dcp for s in specs), default=0)
    return (
        cache_bytes(job.side, job.rank, job.num_tokens)
        + staging_bytes(job.sides, torch.device(job.device).type)
        + SCRATCH_BYTES * row * job.num_tokens
    )
