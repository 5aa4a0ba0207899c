"""A transfer between two processes, beside NIXL with descriptors, one WRITE, or plain sockets."""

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
from altkv.bench.sockets import SOCKETS
from altkv.bench.timing import Progress, wrong_bytes_error
from altkv.bench.workload import BLOCK, LLAMA, free_blocks
from altkv.core.spec import CacheSpec
from altkv.core.validate import cdiv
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
PLAIN_SOCKETS = f"{SOCKETS} plain sockets"
LAYERS = LLAMA["layers"]
LAYER_SECONDS = 0.002  # between a stream's layers
# For each way to publish a stream, the layer at which each band ends.
BAND_ENDS = {
    ALTKV: (LAYERS // 2, LAYERS - LAYERS // 16, LAYERS),  # as the vLLM plugin publishes them
    f"{ALTKV}, by layers": range(1, LAYERS + 1),
    f"{ALTKV}, all at once": (LAYERS,),
}
STREAM_METHOD = (
    f"a streamed row is what is left after the last layer is published, at {LAYER_SECONDS * 1e3:g} "
    "ms a layer"
)


class TransferCase(NamedTuple):
    """One request of Llama-3-8B's cache."""

    layout: str  # the receiver's. The sender's is HND
    pool: str  # "fresh", "used" or "shuffled"
    tokens: int
    streamed: bool = False
    tcp: bool = False

    def __str__(self) -> str:
        how = ["streamed"] * self.streamed + ["over TCP"] * self.tcp
        return f"HND to {self.layout}, {' '.join(how) or f'{self.pool} pool'}, {self.tokens} tokens"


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
    longest = min(sizes[-1], 8192)
    for pool, tokens in itertools.product(("fresh", "used", "shuffled"), sizes):
        yield TransferCase("HND", pool, tokens)
    for tokens in [*sizes, 13, 125, longest - 3]:  # the last three end in a partial block
        yield TransferCase("NHD", "shuffled", tokens)
    yield TransferCase("NHD", "shuffled", longest, streamed=True)
    for tokens, streamed in [(128, False), (longest, False), (longest, True)]:
        yield TransferCase("NHD", "shuffled", tokens, streamed, tcp=True)


def measure(report: BenchReport, chosen: Sequence[TransferCase], progress: Progress) -> None:
    """Add a row for each case. Cases of one layout and transport share a pair of processes.

    Raises:
        TransferError: A contender gave the wrong bytes, or a rank died.
    """
    if any(case.streamed for case in chosen):
        report.remarks.append(STREAM_METHOD)
    for (layout, tcp), alike in itertools.groupby(chosen, lambda case: (case.layout, case.tcp)):
        batch = list(alike)
        progress(f"Starting two ranks, for HND to {layout}")
        with _start_pair(layout, max(case.tokens for case in batch), report.device, tcp) as pair:
            runs = {case: pair.runs(case) for case in batch if not case.streamed and not tcp}
            rows = {}
            for case in batch:
                progress(f"{case}: altkv")
                rows[case] = _time_altkv(pair, case, runs.get(case))
            for threads in _baseline_threads(report.missing) if runs else ():
                with pair.baseline(threads):
                    for case in runs:
                        progress(f"{case}: {BASELINE}")
                        _time_ceiling(pair, rows[case])
                        rows[case].timings.update(
                            _time_baseline(pair, case, runs[case], threads, report.missing)
                        )
            report.rows.extend(rows.values())
            report.idle_percent = max(report.idle_percent or 0, *pair.on_both("idle_percent"))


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

    def on_both(self, method: str, *arguments: object) -> list[Any]:
        """Call a method of both at once, and return the sender's result and the receiver's."""
        return self._group.call(self._group.senders + self._group.receivers, method, *arguments)

    def nbytes(self, case: TransferCase) -> int:
        """Return the size of that case's request."""
        spec = self._specs[0]
        return case.tokens * spec.token_bytes(spec.holding(0))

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

    def stream(self, band_ends: Sequence[int]) -> float:
        """Stream it to a receiver that waits, and return the seconds after the last `publish`."""
        endpoint = CHECKSUMS.index(True)
        ticket = secrets.token_hex(16)
        senders = [self._addresses[endpoint]]
        receivers = self._group.receivers
        self.on_sender("begin", ticket, endpoint)
        self._group.begin_call(receivers, "receive", ticket, senders, self._tokens, endpoint)
        published = self.on_sender("publish", band_ends, LAYER_SECONDS)
        return float(self._group.collect(receivers)[0].ended - published)

    @contextlib.contextmanager
    def sockets(self, nbytes: int) -> Iterator[Move]:
        """Yield a move of that many bytes over plain sockets, which has been checked."""

        def move() -> float:
            self._group.begin_call(self._group.receivers, "on_sockets", "receive")
            started = self.on_sender("on_sockets", "send")
            return float(self._group.collect(self._group.receivers)[0] - started)

        self.on_both("open_sockets", nbytes)
        self.on_sender("on_sockets", "connect", self.on_receiver("on_sockets", "listen"))
        self.on_receiver("wipe")
        move()
        sent, received = self.on_both("on_sockets", "sums")
        if sent != received:
            raise wrong_bytes_error(PLAIN_SOCKETS)
        yield move
        self.on_both("on_sockets", "close")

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
        count = cdiv(case.tokens, BLOCK)
        return (
            free_blocks(case.pool, self._pool_blocks, seed=0)[:count],
            free_blocks(case.pool, self._pool_blocks, seed=1)[:count],
        )


@contextlib.contextmanager
def _start_pair(
    layout: str, max_tokens: int, device: torch.device, tcp: bool
) -> Iterator[_RankPair]:
    specs = CacheSpec(**LLAMA), replace(CacheSpec(**LLAMA), layout=layout)
    pool_blocks = max_tokens // BLOCK * 5 // 4 + 16  # room to spare, so that tables have gaps
    configs = [
        RankConfig(role, 0, specs, (pool_blocks,), str(device)) for role in ("prefill", "decode")
    ]
    with RankGroup(configs, BenchRank) as group:
        if tcp:
            group.call(configs, "use_tcp")
        yield _RankPair(group, specs, pool_blocks)


def _time_altkv(pair: _RankPair, case: TransferCase, runs: Runs | None) -> BenchRow:
    """Time altkv's ways to move the request, and over TCP the sockets in turns with them."""
    moves: dict[str, Move] = {ALTKV: partial(pair.move, True)}
    if case.streamed:
        moves = {name: partial(pair.stream, ends) for name, ends in BAND_ENDS.items()}
    elif not case.tcp:
        moves[f"{ALTKV}, no checksum"] = partial(pair.move, False)
    pair.set_request(case)
    for name, move in moves.items():
        pair.check(name, move)
    facts = {}
    if runs is not None:
        facts = {"longest_run_bytes": int(runs[:, 2].max()), "descriptors": len(runs)}
    with contextlib.ExitStack() as stack:
        if case.tcp and not case.streamed:
            moves[PLAIN_SOCKETS] = stack.enter_context(pair.sockets(pair.nbytes(case)))
        seconds = CONTENDER_SECONDS * (2 if case.tcp else 1)
        return BenchRow(str(case), pair.nbytes(case), _in_turns(moves, seconds), facts)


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
    # Descriptors move whole blocks, and clear nothing.
    pair.set_request(case._replace(tokens=cdiv(case.tokens, BLOCK) * BLOCK))
    pair.on_sender("prepare_baseline", runs)
    pair.check(name, write)
    return _in_turns({name: write})


def _in_turns(moves: Mapping[str, Move], seconds: float = CONTENDER_SECONDS) -> dict[str, Timing]:
    rounds: list[dict[str, float]] = []
    deadline = time.monotonic() + seconds * len(moves)
    while len(rounds) < (ROUNDS if time.monotonic() < deadline else FEWEST_ROUNDS):
        rounds.append({name: move() * 1e6 for name, move in moves.items()})
    return {name: Timing.of([times[name] for times in rounds]) for name in moves}
