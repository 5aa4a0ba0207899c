"""A transfer between two processes, beside NIXL with descriptors and one WRITE of as many bytes."""

import contextlib
import itertools
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from altkv.bench import rank
from altkv.bench.descriptors import Runs, contiguous_runs
from altkv.bench.pools import free_blocks
from altkv.bench.report import CEILING, OURS, Report, Row, Timing
from altkv.bench.shapes import BLOCK, LLAMA
from altkv.bench.timing import Progress
from altkv.core.spec import CacheSpec
from altkv.errors import TransferError
from altkv.harness.processes import Child

MAX_DESCRIPTORS = 1 << 18  # more take many seconds a round
ROUNDS, FEWEST_ROUNDS, SECONDS = 21, 3, 0.5  # a slow contender stops early
THREADS = 4
DIRECT = "NIXL descriptors"


class Case(NamedTuple):
    layout: str  # the receiver's. The sender's is HND
    pool: str  # "fresh", "used" or "shuffled"
    tokens: int

    def __str__(self) -> str:
        return f"HND to {self.layout}, {self.pool} pool, {self.tokens} tokens"


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    if quick:
        yield from (Case("HND", "used", 1024), Case("NHD", "shuffled", 16))
        yield Case("NHD", "shuffled", 256)
        return
    sizes = (16, 128, 1024, *((8192, 131072) if device.type == "cuda" else ()))
    for pool, tokens in itertools.product(("fresh", "used", "shuffled"), sizes):
        yield Case("HND", pool, tokens)
    yield from (Case("NHD", "shuffled", tokens) for tokens in sizes)


def run_all(chosen: Sequence[Case], device: torch.device, progress: Progress) -> Report:
    rows: list[Row] = []
    missing: dict[str, str] = {}
    for layout, same in itertools.groupby(chosen, lambda case: case.layout):
        group = list(same)
        progress(f"Starting two ranks, for HND to {layout}")
        with _Pair(layout, max(case.tokens for case in group), device) as pair:
            rows += _rows(pair, group, missing, progress)
            idle = max(pair.ask(number, "idle_percent") for number in range(2))
    return Report("transfer", device, rows, missing, idle)


def _rows(
    pair: "_Pair", group: list[Case], missing: dict[str, str], progress: Progress
) -> Iterator[Row]:
    def table(case: Case, seed: int) -> list[int]:
        return free_blocks(case.pool, pair.pool, seed)[: case.tokens // BLOCK]

    tables = {case: (table(case, 0), table(case, 1)) for case in group}
    rows, runs = {}, {}
    for case in group:
        progress(f"{case}: altkv")
        runs[case] = contiguous_runs(pair.specs, pair.pool, tables[case])
        moves = {
            name: partial(pair.move, checksum, tables[case])
            for name, checksum in ((OURS, True), (f"{OURS}, no checksum", False))
        }
        lengths = runs[case][:, 2]
        facts = {"longest_run_bytes": int(lengths.max()), "descriptors": len(lengths)}
        rows[case] = Row(str(case), int(lengths.sum()), pair.timed(moves, tables[case]), facts)

    write = partial(pair.ask, 0, "direct", "write")
    enough_cores = len(os.sched_getaffinity(0)) > 2 * THREADS
    if not enough_cores:
        missing[f"{DIRECT}, {THREADS} threads"] = f"it needs more than {2 * THREADS} cores"
    for threads in (0, THREADS)[: 1 + enough_cores]:
        with pair.direct(threads):
            for case, row in rows.items():
                progress(f"{case}: {DIRECT}")
                pair.prepare(np.array([[0, 0, row.nbytes]]))
                write()
                ceiling = pair.timed({CEILING: write}, None)[CEILING]
                row.timings[CEILING] = min(ceiling, row.timings.get(CEILING, ceiling))
                if len(runs[case]) > MAX_DESCRIPTORS:
                    missing[f"{DIRECT}, {case}"] = f"it would take {len(runs[case]):,} of them"
                    continue
                pair.prepare(runs[case])
                name = DIRECT + (f", {threads} threads" if threads else "")
                row.timings.update(pair.timed({name: write}, tables[case]))
    yield from rows.values()


class _Pair(contextlib.ExitStack):
    """Rank 0 sends Llama-3-8B's cache, and rank 1 receives it."""

    def __init__(self, layout: str, tokens: int, device: torch.device) -> None:
        super().__init__()
        self.specs = CacheSpec(**LLAMA), replace(CacheSpec(**LLAMA), layout=layout)
        self.pool, self._device = tokens // BLOCK * 5 // 4 + 16, str(device)

    def __enter__(self) -> "_Pair":
        with contextlib.ExitStack() as stack:
            self._ranks = [Child(rank.serve) for _ in range(2)]
            for number, child in enumerate(self._ranks):
                stack.callback(child.stop)
                child.connection.send(
                    ("start", self.specs[number], self.pool, self._device, not number)
                )
            self._addresses, _ = map(self._answer, range(2))
            self.push(stack.pop_all())
        return self

    def ask(self, number: int, method: str, *arguments: object) -> Any:
        with contextlib.suppress(OSError):  # `_answer` reports a death
            self._ranks[number].connection.send((method, *arguments))
        return self._answer(number)

    def move(self, checksum: bool, tables: tuple[list[int], list[int]]) -> float:
        ticket = secrets.token_hex(16)
        self.ask(0, "offer", checksum, ticket, tables[0])
        return float(self.ask(1, "receive", checksum, ticket, tables[1], self._addresses[checksum]))

    @contextlib.contextmanager
    def direct(self, threads: int) -> Iterator[None]:
        self.ask(0, "open_direct", threads)
        self.ask(0, "direct", "meet", *self.ask(1, "open_direct", 0))
        yield
        for number in range(2):
            self.ask(number, "close_direct")

    def prepare(self, runs: Runs) -> None:
        self.ask(0, "direct", "prepare", runs)

    def timed(
        self, moves: Mapping[str, Callable[[], float]], tables: tuple[list[int], list[int]] | None
    ) -> dict[str, Timing]:
        """Each move is checked once, which also warms it up, and then they take turns."""
        for name, move in moves.items():
            if tables:
                self.ask(1, "wipe")
                move()
                if self.ask(0, "digest", tables[0]) != self.ask(1, "digest", tables[1]):
                    raise TransferError(f"{name} gave the wrong bytes, so nothing is reported")
        rounds: list[dict[str, float]] = []
        deadline = time.monotonic() + SECONDS * len(moves)
        while len(rounds) < (ROUNDS if time.monotonic() < deadline else FEWEST_ROUNDS):
            rounds.append({name: move() * 1e6 for name, move in moves.items()})
        return {name: Timing.of([times[name] for times in rounds]) for name in moves}

    def _answer(self, number: int) -> Any:
        try:
            return self._ranks[number].answer()
        except (EOFError, OSError):
            raise TransferError(f"the {('sending', 'receiving')[number]} rank died") from None
