"""Transfers and streams between four engines, while a seeded schedule of faults hits them.

    PYTHONPATH=tests python -m chaos --transfers 2000 --seed 0

It fails on a wrong byte reported as success, a request that does not end, or anything left over.
The first engine of each side is never killed, so that what it leaks would add up.
"""

import argparse
import random
import time
from collections import Counter
from typing import NamedTuple

import ranks

IN_FLIGHT = 8
FAULT_RATE = 0.12  # for each transfer
SECONDS = 1.0  # of leases and timeouts
HOST_SECONDS = 4.0  # with host staging, whose first handshake starts four agents at each end
SHAPES = [
    ("Sender", {"tp": 1}),
    ("Sender", {"tp": 2, "layout": "BLNHC", "block_size": 8}),
    ("Receiver", {"tp": 1, "layout": "NHD", "block_size": 6}),
    ("Receiver", {"tp": 2, "block_size": 16}),
]
FAULTS = ["kill", "stop", "abort", "withdraw", "expire", "flip bytes", "flip a message"]
MAX_GROWTH = 4 << 20  # after the first quarter. A sender remembers its used tickets


class Transfer(NamedTuple):
    prefill: ranks.Engine
    decode: ranks.Engine
    started: float
    late: tuple | None  # the arguments of a receive that is put off until the lease has ended
    steps: list  # what a stream has yet to publish


class Chaos:
    def __init__(self, seed, *, through_host=False):
        self.through_host = through_host
        self.seconds = HOST_SECONDS if through_host else SECONDS
        self.random, self.engines, self.flying = random.Random(seed), [], {}
        self.endings, self.faults, self.stopped = Counter(), Counter(), {}
        self.kinds = Counter()

    def run(self, count):
        try:
            for role, shape in SHAPES:
                options = {"timeout_seconds": self.seconds, "pool_tokens": 2048}
                options["through_host"] = self.through_host
                options |= {"lease_seconds": self.seconds} if role == "Sender" else {}
                self.engines.append(ranks.Engine(role, ranks.spec(**shape), **options))
            return self._run(count)
        finally:
            for engine in self.engines:
                engine.kill()

    def _run(self, count):
        survivors = [self.engines[n].ranks[0] for n in (0, 2)]
        self._calm("before")
        descriptors, memory = [rank.process.num_fds() for rank in survivors], []
        for part in (range(count // 4), range(count // 4, count)):
            self._storm(part)
            self._calm(f"after {part.stop}")
            for rank, before in zip(survivors, descriptors, strict=True):
                ranks.wait_for(lambda r=rank, n=before: r.process.num_fds() <= n, "files to close")
            memory.append([rank.ask("memory") for rank in survivors])
        growth = max(after - before for before, after in zip(*memory, strict=True))
        assert growth < MAX_GROWTH, f"a rank has grown by {growth} bytes"
        counts = {"kinds": self.kinds, "faults": self.faults, "receives": self.endings}
        return {name: dict(counter) for name, counter in counts.items()} | {"growth": growth}

    def _storm(self, numbers):
        schedule = []
        for number in numbers:
            ranks.wait_for(lambda: self._collect() < IN_FLIGHT, "a transfer to end")
            schedule = schedule or self.random.sample(FAULTS, len(FAULTS))  # each has its turn
            due = self.random.random() < FAULT_RATE
            self._begin(f"transfer {number}", schedule.pop() if due else None)
        ranks.wait_for(lambda: not self._collect() and not self.stopped, "the last transfers")

    def _calm(self, name):
        """With no more faults, every pair works and nothing is left over."""
        for engine in self.engines:
            engine.ask("cancel_faults")
        for engine in self.engines:
            engine.assert_nothing_leaks()
        for p, d in [(0, 2), (0, 3), (1, 2), (1, 3)]:
            ranks.move(self.engines[p], self.engines[d], f"{name} {p} {d}")

    def _begin(self, ticket, fault):
        draw = self.random
        prefill, decode = draw.choice(self.engines[:2]), draw.choice(self.engines[2:])
        count = draw.choice([1, 7, 16, 33, 64, 100, 150])
        receive = ticket, prefill.addresses, count
        first = draw.choice([0, 0, draw.randint(0, count)])
        self.faults.update([fault] if fault else [])
        victim = draw.choice(draw.choice([prefill, decode]).ranks)
        if fault == "flip bytes":
            draw.choice(prefill.ranks).tell("before_write", "flip")
        elif fault == "flip a message":
            victim.tell("flip_a_message")

        asks_first = fault != "expire" and draw.random() < 0.25
        if asks_first:
            decode.tell("receive", *receive, first=first)
        steps = self._steps(count) if draw.random() < 0.5 else []
        prefill.tell("begin" if steps else "offer", ticket, count)
        self.kinds[("streamed" if steps else "whole") + ", asked first" * asks_first] += 1
        if fault != "expire" and not asks_first:
            decode.tell("receive", *receive, first=first)
        late = receive if fault == "expire" else None
        self.flying[ticket] = Transfer(prefill, decode, time.monotonic(), late, steps)

        if fault:
            time.sleep(draw.uniform(0, 0.01))
        if fault in ("abort", "withdraw"):
            (decode if fault == "abort" else prefill).tell("forward", "abort", ticket)
        elif fault == "stop":
            victim.process.suspend()
            self.stopped[victim] = time.monotonic() + draw.uniform(0, 2 * self.seconds)
        elif fault == "kill":
            mortal = draw.choice([1, 3])
            self.engines[mortal] = self.engines[mortal].restarted()

    def _steps(self, count):
        """Earlier tokens go whole, and the last ones a layer at a time."""
        early = sorted(self.random.randint(1, count) for _ in range(self.random.randrange(3)))
        last = [(count, [layer]) for layer in self.random.sample([0, 1], 2)]
        steps = [(stop, [0, 1]) for stop in early] + last
        ending = self.random.choice(steps)  # after which the end is announced
        return [(*step, step is ending) for step in steps]

    def _collect(self):
        """Take in what has ended, and return how many transfers have not."""
        now = time.monotonic()
        for rank in [rank for rank, until in self.stopped.items() if now >= until]:
            del self.stopped[rank]
            if rank.listen() or not rank.dead:
                rank.process.resume()
        for ticket, transfer in list(self.flying.items()):
            assert now - transfer.started < ranks.WAIT / 2, f"{ticket} hangs"
            if transfer.steps:
                transfer.prefill.tell("publish", ticket, *transfer.steps.pop(0))
            sent, received = ([r.ending(ticket) for r in engine.ranks] for engine in transfer[:2])
            if transfer.late and all(sent):
                transfer.decode.tell("receive", *transfer.late)
                self.flying[ticket] = transfer._replace(late=None)
            elif all(sent) and all(received):
                del self.flying[ticket]
                hows = {ending.how for ending in received}
                assert "wrong" not in hows, f"{ticket} succeeded with wrong bytes"
                self.endings[min(hows - {"exact"}, default="exact")] += 1
        for engine in self.engines:
            assert not any(rank.dead for rank in engine.ranks), "a rank has died by itself"
        return len(self.flying)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--transfers", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--through-host", action="store_true", help="use host staging")
    arguments = parser.parse_args()
    print(Chaos(arguments.seed, through_host=arguments.through_host).run(arguments.transfers))
