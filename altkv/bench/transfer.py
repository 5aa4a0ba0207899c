"""A transfer between two processes, beside NIXL with descriptors and one WRITE of as many bytes."""

import contextlib
import itertools
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from altkv.bench.descriptors import Runs, contiguous_runs
from altkv.bench.rank import BenchRank
from altkv.bench.report import ALTKV, CEILING, BenchReport, BenchRow, Timing
from altkv.bench.timing import Progress, wrong_bytes_error
from altkv.bench.workload import BLOCK, LLAMA, free_blocks
from altkv.core.spec import CacheSpec
from altkv.harness.ranks.group import RankGroup
from altkv.harness.ranks.rank import RankConfig

Move: TypeAlias = Callable[[], float]  # moves the request, and returns the seconds that it took

MAX_TIMED_DESCRIPTORS = 1 << 18  # more take many seconds a round
ROUNDS = 21
FEWEST_ROUNDS = 3  # for a contender that has used up its time
CONTENDER_SECONDS = 0.5
BASELINE = "NIXL descriptors"
BASELINE_THREADS = 4
CHECKSUMS = False, True  # each rank has an endpoint for each, on the same cache


class TransferCase(NamedTuple):
    """One request of Llama-3-8B's cache."""

    layout: str  # the receiver's. The sender's is HND
    pool: str  # "fresh", "used" or "shuffled"
    tokens: int

    def __str__(self) -> str:
        return f"HND to {self.layout}, {self.pool} pool, {self.tokens} tokens"


def cases(device: torch.device, quick: bool) -> Iterator[TransferCase]:
    """Yield the cases for that device, with those of one layout together."""
    if quick:
        yield TransferCase("HND", "used", 1024)
        yield TransferCase("NHD", "shuffled", 16)
        yield TransferCase("NHD", "shuffled", 256)
        return
    sizes = [16, 128, 1024]
    if device.type == "cuda":
        sizes += [8192, 131072]
    for pool, tokens in itertools.product(("fresh", "used", "shuffled"), sizes):
        yield TransferCase("HND", pool, tokens)
    for tokens in sizes:
        yield TransferCase("NHD", "shuffled", tokens)


def measure(report: BenchReport, chosen: Sequence[TransferCase], progress: Progress) -> None:
    """Add a row for each case. Cases of one layout share a pair of processes.

    Raises:
        TransferError: A contender gave the wrong bytes, or a rank died.
    """
    for layout, same_layout in itertools.groupby(chosen, lambda case: case.layout):
        batch = list(same_layout)
        progress(f"Starting two ranks, for HND to {layout}")
        with _start_pair(layout, max(case.tokens for case in batch), report.device) as pair:
            runs = {case: pair.runs(case) for case in batch}
            rows = {}
            for case in batch:
                progress(f"{case}: altkv")
                rows[case] = _time_altkv(pair, case, runs[case])
            for threads in _baseline_threads(report.missing):
                with pair.baseline(threads):
                    for case, row in rows.items():
                        progress(f"{case}: {BASELINE}")
                        _time_ceiling(pair, row)
                        row.timings.update(
                            _time_baseline(pair, case, runs[case], threads, report.missing)
                        )
            report.rows.extend(rows.values())
            report.idle_percent = max(
                pair.on_sender("idle_percent"), pair.on_receiver("idle_percent")
            )


class _RankPair:
    """One sender rank and one receiver rank, as the parent's main thread drives them."""

    def __init__(
        self, group: RankGroup, specs: tuple[CacheSpec, CacheSpec], pool_blocks: int
    ) -> None:
        self._group = group
        self._specs = specs
        self._pool_blocks = pool_blocks
        self._tokens = range(0)
        self._addresses = []
        for checksum in CHECKSUMS:
            settings = {"model": "bench", "checksum": checksum}
            address, _ = group.call(group.senders + group.receivers, "open_endpoint", settings)
            self._addresses.append(address)

    def on_sender(self, method: str, *arguments: object) -> Any:
        """Call a method of the sending `BenchRank`, and return its result."""
        return self._group.call(self._group.senders, method, *arguments)[0]

    def on_receiver(self, method: str, *arguments: object) -> Any:
        """Call a method of the receiving `BenchRank`, and return its result."""
        return self._group.call(self._group.receivers, method, *arguments)[0]

    def runs(self, case: TransferCase) -> Runs:
        """Return the runs of bytes that the baseline would write for that case."""
        return contiguous_runs(self._specs, self._pool_blocks, self._tables(case))

    def set_request(self, case: TransferCase) -> None:
        """Make that case's request the one that later moves send and checks expect."""
        sender_table, receiver_table = self._tables(case)
        self.on_sender("set_request", [sender_table], case.tokens)
        self.on_receiver("set_request", [receiver_table], case.tokens)
        self._tokens = range(case.tokens)

    def move(self, checksum: bool) -> float:
        """Move the request with altkv, and return the seconds from `receive` to its result."""
        endpoint = CHECKSUMS.index(checksum)
        ticket = secrets.token_hex(16)
        senders = [self._addresses[endpoint]]
        self.on_sender("offer", ticket, endpoint)
        arrival = self.on_receiver("receive", ticket, senders, self._tokens, endpoint)
        return float(arrival.ended - arrival.started)

    def check(self, name: str, move: Move) -> None:
        """Run a move once, which also warms it up, and check every byte of the receiver's pool."""
        self.on_receiver("wipe")
        move()
        if self.on_receiver("wrong_bytes"):
            raise wrong_bytes_error(name)

    @contextlib.contextmanager
    def baseline(self, threads: int) -> Iterator[None]:
        """Keep a connected `DescriptorBaseline` on each rank, the sender's with those threads."""
        self.on_sender("open_baseline", threads)
        self.on_sender("connect_baseline", self.on_receiver("open_baseline", 0))
        yield
        self.on_sender("close_baseline")
        self.on_receiver("close_baseline")

    def _tables(self, case: TransferCase) -> tuple[list[int], list[int]]:
        count = case.tokens // BLOCK
        return (
            free_blocks(case.pool, self._pool_blocks, seed=0)[:count],
            free_blocks(case.pool, self._pool_blocks, seed=1)[:count],
        )


@contextlib.contextmanager
def _start_pair(layout: str, max_tokens: int, device: torch.device) -> Iterator[_RankPair]:
    specs = CacheSpec(**LLAMA), replace(CacheSpec(**LLAMA), layout=layout)
    pool_blocks = max_tokens // BLOCK * 5 // 4 + 16  # room to spare, so that tables have gaps
    configs = [
        RankConfig(role, 0, specs, (pool_blocks,), str(device)) for role in ("prefill", "decode")
    ]
    with RankGroup(configs, BenchRank) as group:
        yield _RankPair(group, specs, pool_blocks)


def _time_altkv(pair: _RankPair, case: TransferCase, runs: Runs) -> BenchRow:
    moves = {ALTKV: partial(pair.move, True), f"{ALTKV}, no checksum": partial(pair.move, False)}
    pair.set_request(case)
    for name, move in moves.items():
        pair.check(name, move)
    lengths = runs[:, 2]
    facts = {"longest_run_bytes": int(lengths.max()), "descriptors": len(lengths)}
    return BenchRow(str(case), int(lengths.sum()), _in_turns(moves), facts)


def _baseline_threads(missing: dict[str, str]) -> list[int]:
    if len(os.sched_getaffinity(0)) > 2 * BASELINE_THREADS:
        return [0, BASELINE_THREADS]
    missing[_baseline_name(BASELINE_THREADS)] = f"it needs more than {2 * BASELINE_THREADS} cores"
    return [0]


def _baseline_name(threads: int) -> str:
    return f"{BASELINE}, {threads} threads" if threads else BASELINE


def _time_ceiling(pair: _RankPair, row: BenchRow) -> None:
    """Time one WRITE of the row's bytes, and keep it if no other agent's was faster."""
    write = partial(pair.on_sender, "write_baseline")
    pair.on_sender("prepare_baseline", np.array([[0, 0, row.nbytes]]))
    write()
    ceiling = _in_turns({CEILING: write})[CEILING]
    row.timings[CEILING] = min(ceiling, row.timings.get(CEILING, ceiling))


def _time_baseline(
    pair: _RankPair, case: TransferCase, runs: Runs, threads: int, missing: dict[str, str]
) -> dict[str, Timing]:
    if len(runs) > MAX_TIMED_DESCRIPTORS:
        missing[f"{BASELINE}, {case}"] = f"it would take {len(runs):,} of them"
        return {}
    name = _baseline_name(threads)
    write = partial(pair.on_sender, "write_baseline")
    pair.set_request(case)
    pair.on_sender("prepare_baseline", runs)
    pair.check(name, write)
    return _in_turns({name: write})


def _in_turns(moves: Mapping[str, Move]) -> dict[str, Timing]:
    rounds: list[dict[str, float]] = []
    deadline = time.monotonic() + CONTENDER_SECONDS * len(moves)
    while len(rounds) < (ROUNDS if time.monotonic() < deadline else FEWEST_ROUNDS):
        rounds.append({name: move() * 1e6 for name, move in moves.items()})
    return {name: Timing.of([times[name] for times in rounds]) for name in moves}
