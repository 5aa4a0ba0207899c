"""`altkv transfer`: start a process for each rank, move a cache between them, and check it."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from altkv.backends import require_jax
from altkv.cache.paged import hardware_name
from altkv.core.plan import plan_transfer
from altkv.deploy.sides import Side
from altkv.errors import AltKVError, TransferError
from altkv.harness.processes import Child
from altkv.harness.ranks.memory import check_memory
from altkv.harness.ranks.rank import Job, run_rank

MAX_RANKS = 64
TELLING_BYTES = 1 << 20  # a smaller payload could be confused with the messages about it


@dataclass(frozen=True)
class Result:
    exact: bool
    wrong_bytes: int
    seconds: float
    bytes_transferred: int
    staging_bytes: int
    hardware: str
    over_tcp: bool | None = None  # whether the payload went that way, if the kernel says


def run_transfer(
    prefill: Side, decode: Side, num_tokens: int, device: str, progress: Callable[[str], None]
) -> Result:
    if "pallas" in (prefill.backend, decode.backend):
        require_jax()
    jobs = _jobs(prefill, decode, num_tokens, device)
    plan = plan_transfer(prefill.spec, decode.spec, range(num_tokens))
    progress(f"Starting {len(jobs)} ranks and writing the cache")
    with _ranks(jobs) as ranks:
        senders, receivers = list(ranks)[: prefill.spec.ranks], list(ranks)[prefill.spec.ranks :]

        def ask(message: object) -> list[Any]:
            for receiver in receivers:
                with contextlib.suppress(OSError):  # _gather says which rank has died
                    receiver.send(message)
            return _gather(receivers, ranks)

        addresses = _gather(senders, ranks)
        progress("Connecting and warming up")
        ask(addresses)
        progress("Transferring")
        arrivals = ask(None)
        progress("Checking every byte")
        wrong = sum(ask(None))

    nbytes = sum(arrival.nbytes for arrival in arrivals)
    counts = [arrival.tcp_bytes for arrival in arrivals if arrival.tcp_bytes is not None]
    return Result(
        exact=wrong == 0 and nbytes == plan.nbytes,
        wrong_bytes=wrong,
        seconds=max(a.ended for a in arrivals) - min(a.started for a in arrivals),
        bytes_transferred=nbytes,
        staging_bytes=arrivals[0].staging_bytes,
        hardware=hardware_name(torch.device(device)),
        over_tcp=sum(counts) >= nbytes if counts and nbytes >= TELLING_BYTES else None,
    )


def _jobs(prefill: Side, decode: Side, num_tokens: int, device: str) -> list[Job]:
    places = [(side, rank) for side in (prefill, decode) for rank in range(side.spec.ranks)]
    if len(places) > MAX_RANKS:
        raise AltKVError(
            f"that is {len(places)} processes, and the limit is {MAX_RANKS}: lower tp or pp"
        )
    threads = max(1, len(os.sched_getaffinity(0)) // len(places))
    period = math.lcm(*(side.dcp * side.interleave for side in (prefill, decode)))
    # Pallas compiles for each length of chunk, and Triton once for all.
    warm_up = num_tokens if "pallas" in (prefill.backend, decode.backend) else period
    jobs = [
        Job(
            (prefill, decode),
            side,
            rank,
            device="cpu" if device == "cpu" else f"cuda:{index % torch.cuda.device_count()}",
            threads=threads,
            num_tokens=num_tokens,
            warm_up=warm_up,
        )
        for index, (side, rank) in enumerate(places)
    ]
    check_memory(jobs)
    return jobs


@contextlib.contextmanager
def _ranks(jobs: Sequence[Job]) -> Iterator[dict[Connection, Job]]:
    children: list[Child] = []
    try:
        children.extend(Child(run_rank, job) for job in jobs)
        yield {child.connection: job for child, job in zip(children, jobs, strict=True)}
    finally:
        for child in children:
            child.kill()
        for child in children:
            child.stop()


def _gather(wanted: Sequence[Connection], ranks: dict[Connection, Job]) -> list[Any]:
    """Wait for a report from each of `wanted`, or for any rank to fail."""
    reports: dict[Connection, Any] = {}
    while len(reports) < len(wanted):
        for rank in wait(list(ranks)):
            assert isinstance(rank, Connection)
            name = f"{ranks[rank].side.role} rank {ranks[rank].rank}"
            try:
                reports[rank] = report = rank.recv()
            except (EOFError, OSError):
                raise TransferError(f"{name} died") from None
            if isinstance(report, AltKVError):
                raise report.blaming(name)
    return [reports[rank] for rank in wanted]
