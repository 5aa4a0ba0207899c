"""One rank of `altkv transfer`, in a process of its own. It reports to its parent at each stage."""

import threading
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from altkv.core.groups import sections_of
from altkv.deploy.sides import Side, staging_bytes
from altkv.errors import AltKVError
from altkv.harness.ranks.holders import TorchHolder, make_holder
from altkv.harness.ranks.pattern import Pattern
from altkv.harness.ranks.sockets import tcp_bytes_received
from altkv.transfer.receiver import Receiver
from altkv.transfer.sender import Sender

MODEL = "altkv transfer"
PATIENCE_SECONDS = 600.0  # the parent watches for ranks that die; an interpreted kernel is slow


@dataclass(frozen=True)
class Job:
    sides: tuple[Side, Side]
    side: Side  # this rank's
    rank: int
    device: str
    threads: int
    num_tokens: int
    warm_up: int  # tokens


class Arrival(NamedTuple):
    started: float  # on the monotonic clock, which the processes of one host share
    ended: float
    nbytes: int
    staging_bytes: int
    tcp_bytes: int | None


def run_rank(parent: Connection, job: Job) -> None:
    torch.set_num_threads(job.threads)
    try:
        if job.device != "cpu":
            torch.cuda.set_device(job.device)
        holder = make_holder(job.side, job.rank, job.num_tokens, torch.device(job.device))
        (_send if job.side.role == "prefill" else _receive)(job, holder, parent)
    except AltKVError as error:
        parent.send(error)
    except torch.OutOfMemoryError:
        parent.send(AltKVError(f"{job.device} ran out of memory: use fewer --tokens"))
    threading.Event().wait()  # until the parent ends every rank


def _settings(job: Job) -> dict[str, Any]:
    return {
        "model": MODEL,
        "backend": job.side.backend,
        "timeout_seconds": PATIENCE_SECONDS,
        "staging_bytes": staging_bytes(job.sides, torch.device(job.device).type),
    }


def _patterns(job: Job) -> list[Pattern]:
    pairs = zip(*(sections_of(side.spec) for side in job.sides), strict=True)
    return [Pattern(src, dst, job.num_tokens, torch.device(job.device)) for src, dst in pairs]


def _send(job: Job, holder: TorchHolder, parent: Connection) -> None:
    for section, pattern in enumerate(_patterns(job)):
        spec, table = pattern.src.spec, torch.tensor(holder.tables[pattern.src.group])
        slots = (table[:, None] * spec.block_size + torch.arange(spec.block_size)).flatten()
        for layer, name in enumerate(spec.holding(job.rank).layers):
            rows = pattern.sent(job.rank, name)
            holder.write(section, layer, rows, slots[: len(rows[0])])

    blocks = holder.blocks
    with Sender(holder.cache, lease_seconds=PATIENCE_SECONDS, **_settings(job)) as sender:
        leases = [sender.offer(ticket, blocks, job.num_tokens) for ticket in ("warm-up", "timed")]
        parent.send(sender.address)
        for future in leases:
            holder.wait(sender, future)
        parent.recv()  # never sent: closing would take the receivers' counts of TCP bytes with it


def _receive(job: Job, holder: TorchHolder, parent: Connection) -> None:
    blocks, tokens = holder.blocks, range(job.num_tokens)
    with Receiver(holder.cache, **_settings(job)) as receiver:
        senders = parent.recv()
        # Connect and compile, then wipe what that moved so that it cannot hide a fault.
        holder.wait(receiver, receiver.receive("warm-up", senders, blocks, tokens[-job.warm_up :]))
        holder.wipe()
        before = tcp_bytes_received()
        parent.send(None)

        parent.recv()
        started = time.monotonic()
        nbytes = holder.wait(receiver, receiver.receive("timed", senders, blocks, tokens))
        ended = time.monotonic()
        # The handshake has come over TCP, so a count of 0 means that the kernel keeps none.
        over_tcp = tcp_bytes_received() - before if before else None
        parent.send(Arrival(started, ended, nbytes, receiver.staging_bytes, over_tcp))

        parent.recv()  # checking would slow the ranks that are still receiving
        patterns, wrong = _patterns(job), 0
        for section, name, parts in holder.layers():
            table = holder.tables[patterns[section].dst.group]
            wrong += patterns[section].wrong_bytes(job.rank, name, parts, table)
        parent.send(wrong)
