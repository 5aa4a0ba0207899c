"""What the checksum adds to a transfer between two processes, and what an idle rank costs.

    python -P benchmarks/transfer.py [TOKENS]

It moves Llama-3-8B's cache from HND to NHD, on the GPU if there is one. Each process has two
endpoints on one cache, with and without the checksum, and they take turns.
"""

import random
import statistics
import sys
import time
from multiprocessing import get_context
from multiprocessing.connection import Connection

import psutil
import torch

import altkv
from altkv.cli.pattern import SENTINEL, layer_values, wrong_bytes

ROUNDS = 41
IDLE_SECONDS = 10
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def shuffled_cache(layout: str, block: int, tokens: int) -> tuple[altkv.PagedCache, list[int]]:
    torch.set_num_threads(1)
    spec = altkv.CacheSpec(
        layers=32, kv_heads=8, head_dim=128, dtype="bfloat16", layout=layout, block_size=block
    )
    needed = -(-tokens // block)
    cache = altkv.PagedCache.allocate(spec, num_blocks=needed + 4, device=DEVICE)
    return cache, random.Random(block).sample(range(needed + 4), needed)


def send(parent: Connection, tokens: int) -> None:
    cache, blocks = shuffled_cache("HND", 16, tokens)
    slots = [blocks[token // 16] * 16 + token % 16 for token in range(tokens)]
    for layer in range(cache.spec.layers):
        altkv.write(cache, layer, *layer_values(cache, layer, tokens), slots)
    senders = {on: altkv.Sender(cache, model="m", checksum=on) for on in (False, True)}
    for sender in senders.values():
        for ticket in range(ROUNDS + 1):
            sender.offer(str(ticket), blocks, tokens)
    parent.send({on: sender.address for on, sender in senders.items()})
    parent.recv()


def main(tokens: int) -> None:
    child, theirs = get_context("spawn").Pipe()
    process = get_context("spawn").Process(target=send, args=(theirs, tokens), daemon=True)
    process.start()
    cache, blocks = shuffled_cache("NHD", 64, tokens)
    receivers = {on: altkv.Receiver(cache, model="m", checksum=on) for on in (False, True)}
    addresses = child.recv()

    def move(on: bool, ticket: int) -> float:
        started = time.perf_counter()
        receivers[on].receive(str(ticket), [addresses[on]], blocks, range(tokens)).result()
        return (time.perf_counter() - started) * 1e3

    for on, receiver in receivers.items():
        cache.buffer.fill_(SENTINEL)
        move(on, ROUNDS)
        if wrong := wrong_bytes(cache, blocks, tokens):
            sys.exit(f"{wrong} bytes are wrong")
        for ticket in range(ROUNDS):
            receiver.hold(str(ticket), [addresses[on]])
    rounds = [{on: move(on, ticket) for on in receivers} for ticket in range(ROUNDS)]

    hardware = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    print(f"{tokens / 8192:g} GiB on {hardware}: ms, as the median and quartiles of {ROUNDS}")
    medians = {}
    for on in receivers:
        low, medians[on], high = statistics.quantiles([times[on] for times in rounds])
        print(f"checksum {'on ' if on else 'off'}  {medians[on]:.2f}  ({low:.2f} to {high:.2f})")
    print(f"the checksum adds {medians[True] / medians[False] - 1:.1%}")

    processes = {"sender": psutil.Process(process.pid), "receiver": psutil.Process()}
    for one in processes.values():
        one.cpu_percent()
    time.sleep(IDLE_SECONDS)
    for role, one in processes.items():
        print(f"an idle {role} takes {one.cpu_percent() / len(receivers):.2f}% of a core")
    child.send(None)
    process.join()


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 8192)
