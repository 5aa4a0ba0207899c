"""One rank of `altkv transfer`, in a process of its own. It reports to its parent at each stage."""

import random
import threading
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from altkv.cli.holders import JaxHolder, TorchHolder
from altkv.cli.pattern import layer_values, wrong_bytes
from altkv.cli.sides import Side
from altkv.errors import AltKVError
from altkv.transfer.receiver import Receiver
from altkv.transfer.sender import Sender

MODEL = "altkv transfer"
PATIENCE_SECONDS = 600.0  # the parent watches for ranks that die; an interpreted kernel is slow


@dataclass(frozen=True)
class Job:
    side: Side
    rank: int
    device: str
    threads: int
    num_tokens: int
    num_blocks: int
    warm_up: int  # tokens


class Arrival(NamedTuple):
    started: float  # on the monotonic clock, which the processes of one host share
    ended: float
    nbytes: int
    staging_bytes: int


def run_rank(parent: Connection, job: Job) -> None:
    torch.set_num_threads(job.threads)
    try:
        if job.device != "cpu":
            torch.cuda.set_device(job.device)
        holder = (JaxHolder if job.side.backend == "pallas" else TorchHolder)(
            job.side, job.rank, job.num_blocks, torch.device(job.device)
        )
        needed = -(-job.num_tokens // job.side.spec.block_size)
        blocks = random.Random(job.side.role).sample(range(job.num_blocks), needed)
        (_send if job.side.role == "prefill" else _receive)(job, holder, blocks, parent)
    except AltKVError as error:
        parent.send(error)
    except torch.OutOfMemoryError:
        parent.send(AltKVError(f"{job.device} ran out of memory: use fewer --tokens"))
    threading.Event().wait()  # until the parent ends every rank


def _send(job: Job, holder: TorchHolder, blocks: list[int], parent: Connection) -> None:
    size, backend = job.side.spec.block_size, job.side.backend
    positions = torch.arange(job.num_tokens)
    slots = (torch.tensor(blocks)[positions // size] * size + positions % size).to(holder.device)
    for layer in range(job.side.spec.layers):
        holder.write(layer, layer_values(holder.as_torch(), layer, job.num_tokens), slots)

    patience: dict[str, Any] = {
        "lease_seconds": PATIENCE_SECONDS,
        "timeout_seconds": PATIENCE_SECONDS,
    }
    with Sender(holder.cache, model=MODEL, backend=backend, **patience) as sender:
        leases = [sender.offer(ticket, blocks, job.num_tokens) for ticket in ("warm-up", "timed")]
        parent.send(sender.address)
        for future in leases:
            holder.wait(sender, future)


def _receive(job: Job, holder: TorchHolder, blocks: list[int], parent: Connection) -> None:
    backend, tokens = job.side.backend, range(job.num_tokens)
    with Receiver(
        holder.cache, model=MODEL, timeout_seconds=PATIENCE_SECONDS, backend=backend
    ) as receiver:
        senders = parent.recv()
        # Connect and compile, then wipe what that moved so that it cannot hide a fault.
        holder.wait(receiver, receiver.receive("warm-up", senders, blocks, tokens[-job.warm_up :]))
        holder.wipe()
        parent.send(None)

        parent.recv()
        started = time.monotonic()
        nbytes = holder.wait(receiver, receiver.receive("timed", senders, blocks, tokens))
        parent.send(Arrival(started, time.monotonic(), nbytes, receiver.staging_bytes))

        parent.recv()  # checking would slow the ranks that are still receiving
        parent.send(wrong_bytes(holder.as_torch(), blocks, job.num_tokens))
