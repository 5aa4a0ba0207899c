"""One rank of `altkv transfer`, in a process of its own. It reports to its parent at each stage."""

import multiprocessing
import os
import random
import signal
import threading
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

from altkv.cache import PagedCache
from altkv.cli.pattern import SENTINEL, layer_values, wrong_bytes
from altkv.cli.sides import Side
from altkv.errors import AltKVError
from altkv.ops import write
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


class Arrival(NamedTuple):
    started: float  # on the monotonic clock, which the processes of one host share
    ended: float
    nbytes: int
    staging_bytes: int


def run_rank(job: Job, parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C by ending its ranks
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.dup2(2, 1)  # libraries log to standard output, which belongs to the result
    torch.set_num_threads(job.threads)
    try:
        if job.device != "cpu":
            torch.cuda.set_device(job.device)
        spec = job.side.spec
        cache = PagedCache.allocate(spec, job.rank, num_blocks=job.num_blocks, device=job.device)
        cache.buffer.fill_(SENTINEL)
        needed = -(-job.num_tokens // spec.block_size)
        blocks = random.Random(job.side.role).sample(range(job.num_blocks), needed)
        (_send if job.side.role == "prefill" else _receive)(job, cache, blocks, parent)
    except AltKVError as error:
        parent.send(error)
    except torch.OutOfMemoryError:
        parent.send(AltKVError(f"{job.device} ran out of memory: use fewer --tokens"))
    except (EOFError, BrokenPipeError):
        return
    threading.Event().wait()  # until the parent ends every rank


def _send(job: Job, cache: PagedCache, blocks: list[int], parent: Connection) -> None:
    size, backend = cache.spec.block_size, job.side.backend
    positions = torch.arange(job.num_tokens)
    slots = (torch.tensor(blocks)[positions // size] * size + positions % size).to(cache.device)
    for layer in range(cache.spec.layers):
        key, value = layer_values(cache, layer, job.num_tokens)
        write(cache, layer, key, value, slots, backend=backend)

    with Sender(cache, model=MODEL, lease_seconds=PATIENCE_SECONDS, backend=backend) as sender:
        leases = [sender.offer(ticket, blocks, job.num_tokens) for ticket in ("warm-up", "timed")]
        parent.send(sender.address)
        for lease in leases:
            lease.result()


def _receive(job: Job, cache: PagedCache, blocks: list[int], parent: Connection) -> None:
    backend, tokens = job.side.backend, range(job.num_tokens)
    with Receiver(
        cache, model=MODEL, timeout_seconds=PATIENCE_SECONDS, backend=backend
    ) as receiver:
        senders = parent.recv()
        # Connect and compile, then wipe what that moved so that it cannot hide a fault.
        receiver.receive("warm-up", senders, blocks, tokens[-1:]).result()
        cache.buffer.fill_(SENTINEL)
        if cache.device.type == "cuda":
            torch.cuda.synchronize()
        parent.send(None)

        parent.recv()
        started = time.monotonic()
        nbytes = receiver.receive("timed", senders, blocks, tokens).result()
        parent.send(Arrival(started, time.monotonic(), nbytes, receiver.staging_bytes))

        parent.recv()  # checking would slow the ranks that are still receiving
        parent.send(wrong_bytes(cache, blocks, job.num_tokens))


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
