"""From prefill's answer to decode's first token, on real vLLM engines with each connector."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from altkv.bench.engines import (
    ALTKV,
    CONNECTORS,
    IPC,
    POOL_BLOCKS,
    PULL,
    SETUPS,
    Connector,
    Setup,
    save_model,
    start_engine,
)
from altkv.bench.pair import Counts, Pair, Round
from altkv.bench.pools import free_blocks
from altkv.bench.report import CEILING, OURS, Report, Row, Timing
from altkv.bench.timing import Progress
from altkv.bench.traffic import OTHERS, Others
from altkv.deploy.serve import ROLES
from altkv.errors import AltKVError
from altkv.harness.engine import Engine, log_folder, stop_all, wait_until_ready
from altkv.vllm_plugin.compat.version import check_version

ALONE, DECODE_BUSY, PREFILL_BUSY = "alone", f"beside {OTHERS} others", "prefill busy"
TURNS, ROUNDS = 3, 5  # each contender's turns in a case, and the most rounds in one
TURN_SECONDS = {ALONE: 0.3, DECODE_BUSY: 0.45, PREFILL_BUSY: 0.6}  # after which no round begins
SLOW_SECONDS = 2.0  # a peer whose handover takes longer has only one turn
METHOD = (
    "from prefill's answer to decode's first token, less one decode step; "
    "an early push has decode's request sent together with prefill's; a "
    "gap is the other requests' time between two tokens while the cache moves"
)


class Case(NamedTuple):
    pool: str  # "fresh" or "used"
    tokens: int
    load: str = ALONE
    quick: bool = False

    def __str__(self) -> str:
        return f"{self.pool} pool, {self.tokens} tokens, {self.load}"


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    sizes = SETUPS[device.type].sizes
    ends = sizes[0], sizes[-1]
    if quick:
        yield from (Case("used", tokens, quick=True) for tokens in ends)
        return
    yield from itertools.starmap(Case, itertools.product(("fresh", "used"), sizes))
    for tokens, load in itertools.product(ends, (DECODE_BUSY, PREFILL_BUSY)):
        yield Case("used", tokens, load)


def run_all(chosen: Sequence[Case], device: torch.device, progress: Progress) -> Report:
    check_version()
    report = Report("handover", device, [], {}, remarks=[METHOD])
    with log_folder(report.missing.values()) as folder:
        fill(report, chosen, folder, progress)
    return report


def fill(report: Report, chosen: Sequence[Case], folder: Path, progress: Progress) -> None:
    """Rows are added as they are measured. The model and the engines' logs go in `folder`."""
    setup = SETUPS[report.device.type]
    connectors = _connectors(report.device, chosen[0].quick, report.missing)
    sizes = sorted({case.tokens for case in chosen})
    with _running(connectors, setup, sizes, folder, report.missing, progress) as pairs:
        for number, case in enumerate(chosen):
            progress(f"{number + 1} of {len(chosen)}: {case}")
            samples = _measure(case, setup, pairs, report.missing)
            rows, remark = summarise(case, case.tokens * setup.token_bytes, samples)
            report.rows.extend(rows)
            report.remarks.append(remark)


def _connectors(device: torch.device, quick: bool, missing: dict[str, str]) -> list[Connector]:
    on_gpu = device.type == "cuda"
    for connector in CONNECTORS:
        if connector is IPC and not on_gpu:
            missing[connector.name] = "it needs a GPU"
        elif quick and connector not in (ALTKV, IPC if on_gpu else PULL):
            missing[connector.name] = "--quick starts only one stock pair"
    return [connector for connector in CONNECTORS if connector.name not in missing]


@contextlib.contextmanager
def _running(
    connectors: Sequence[Connector],
    setup: Setup,
    sizes: Sequence[int],
    folder: Path,
    missing: dict[str, str],
    progress: Progress,
) -> Iterator[list[Pair]]:
    """The pairs that have started and passed their check, asleep."""

    def prepare(pair: Pair) -> None:
        wait_until_ready([pair.prefill, pair.decode], progress)
        progress(f"Checking {pair.connector.name}")
        pair.check(sizes)
        pair.pause(True)

    progress("Making a model")
    model = save_model(setup, folder / "model")
    engines: list[Engine] = []
    pairs: list[Pair] = []
    with ThreadPoolExecutor(len(connectors)) as threads, contextlib.ExitStack() as stack:
        stack.callback(stop_all, engines)
        for connector in connectors:
            engines.extend(start_engine(stack, connector, role, setup, model) for role in ROLES)
            pairs.append(Pair(connector, setup, *engines[-2:]))
        for pair, prepared in [(pair, threads.submit(prepare, pair)) for pair in pairs]:
            with _dropped_on_failure(pair, pairs, missing):
                prepared.result()
        yield pairs


@contextlib.contextmanager
def _dropped_on_failure(pair: Pair, pairs: list[Pair], missing: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except AltKVError as error:
        if pair.connector is ALTKV:
            raise
        missing[pair.connector.name] = str(error)
        pairs.remove(pair)
        stop_all([pair.prefill, pair.decode])


@dataclass
class Samples:
    """One contender's rounds in one case."""

    rounds: list[Round] = field(default_factory=list)
    gaps: list[list[float]] = field(default_factory=list)  # the other requests', in each round
    counts: list[Counts] = field(default_factory=list)  # for each turn

    @property
    def seconds(self) -> list[float]:
        return [one.first_token - one.answered for one in self.rounds]


def _measure(
    case: Case, setup: Setup, pairs: list[Pair], missing: dict[str, str]
) -> dict[str, Samples]:
    samples: dict[str, Samples] = {}
    orders = [free_blocks(case.pool, POOL_BLOCKS, seed) for seed in range(2)]
    for turn in range(TURNS):
        for pair in pairs[:: -1 if turn % 2 else 1]:
            name = pair.connector.name
            if name != OURS and name in samples and min(samples[name].seconds) > SLOW_SECONDS:
                continue
            names = [name, *[CEILING] * (name == OURS), *[f"{name}, early"] * pair.connector.pushes]
            with _dropped_on_failure(pair, pairs, missing), pair.awake():
                for contender in names:
                    _take_turn(
                        case, pair, contender, orders, samples.setdefault(contender, Samples())
                    )
    return {name: found for name, found in samples.items() if found.counts}


def _take_turn(
    case: Case, pair: Pair, name: str, orders: list[list[int]], samples: Samples
) -> None:
    """Its rounds count only once the engines' metrics have borne them out."""
    busy, rounds, gaps = case.load == PREFILL_BUSY, [], []
    with Others(pair.decode) if case.load == DECODE_BUSY else contextlib.nullcontext() as others:
        deadline = time.monotonic() + TURN_SECONDS[case.load]
        for _ in range(ROUNDS):
            if name == CEILING:
                one = pair.repeat(busy=busy)
            else:
                pair.arrange(orders)
                one = pair.hand_over(case.tokens, early=name != pair.connector.name, busy=busy)
            if one.overtaken:
                continue
            rounds.append(one)
            if others:
                gaps.append(others.gaps(one.answered, one.first_token))
            if time.monotonic() > deadline:
                break
    if not rounds:
        raise pair.prefill.failure("it always ran the long prompt first")
    samples.counts.append(pair.settle())
    samples.rounds += rounds
    samples.gaps += gaps


def summarise(case: Case, nbytes: int, samples: dict[str, Samples]) -> tuple[list[Row], str]:
    """The case's rows, and a remark on them. Every contender has the same step taken off."""
    raw = {name: _micros(found.seconds) for name, found in samples.items()}
    step = _micros([one.step for one in samples[CEILING].rounds]).median
    details = {name: _details(found, nbytes) for name, found in samples.items()}
    runs = " and ".join(f"{count:g}" for count in details[OURS]["block_runs"])
    remark = f"{case}: the blocks lie in {runs} runs; a step takes {step:,.0f} µs"
    less = step
    if any(timing.low <= step for timing in raw.values()):
        less, remark = 0, f"{remark}, but varies too much to be taken off"
    timings = {name: Timing(*(t - less for t in timing)) for name, timing in raw.items()}
    facts = {"step_microseconds": step, "less_microseconds": less, "contenders": details}
    rows = [Row(str(case), nbytes, timings, facts)]
    if case.load == DECODE_BUSY:
        waits = {name: _micros(list(map(max, found.gaps))) for name, found in samples.items()}
        rows.append(Row(f"{case}: their longest gap", nbytes, waits))
    return rows, remark


def _details(samples: Samples, nbytes: int) -> dict[str, Any]:
    total = Counts(*map(sum, zip(*samples.counts, strict=True)))
    handovers = total.nbytes / nbytes
    details: dict[str, Any] = {"raw_microseconds": [round(s * 1e6) for s in samples.seconds]}
    if runs := [one.block_runs for one in samples.rounds if one.block_runs]:
        details["block_runs"] = [statistics.median(side) for side in zip(*runs, strict=True)]
        details["connector_microseconds"] = total.seconds * 1e6 / handovers
    if total.descriptors:
        details["descriptors"] = total.descriptors / handovers
    if samples.gaps:
        gaps = itertools.chain(*samples.gaps)
        details["others_mean_gap_microseconds"] = statistics.fmean(gaps) * 1e6
    return details


def _micros(seconds: Sequence[float]) -> Timing:
    return Timing.of([1e6 * value for value in seconds])
