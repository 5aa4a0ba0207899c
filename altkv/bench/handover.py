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
    ALTKV_CONNECTOR,
    CONNECTORS,
    IPC,
    POOL_BLOCKS,
    PULL,
    SETUPS,
    ConnectorChoice,
    EngineSetup,
    save_model,
    start_engine,
)
from altkv.bench.pair import EngineCounts, EnginePair, HandoverRound
from altkv.bench.report import ALTKV, CEILING, BenchReport, BenchRow, Timing
from altkv.bench.timing import Progress
from altkv.bench.traffic import BACKGROUND_REQUESTS, BackgroundLoad
from altkv.bench.turns import dropped_on_failure
from altkv.bench.workload import free_blocks
from altkv.deploy.serve import ROLES
from altkv.harness.engine import Engine, log_folder, stop_all, wait_until_ready
from altkv.vllm_plugin.compat.version import check_version

ALONE = "alone"
DECODE_BUSY = f"beside {BACKGROUND_REQUESTS} others"
PREFILL_BUSY = "prefill busy"
EARLY = ", early"
TURNS = 3  # of each contender in a case
ROUNDS = 5  # at most, in a turn
TURN_SECONDS = {ALONE: 0.3, DECODE_BUSY: 0.45, PREFILL_BUSY: 0.6}  # after which no round begins
SLOW_SECONDS = 2.0  # a peer whose handover takes longer has only one turn
METHOD = (
    "from prefill's answer to decode's first token, less one decode step; "
    "an early push has decode's request sent together with prefill's; a "
    "gap is the other requests' time between two tokens while the cache moves"
)


class HandoverCase(NamedTuple):
    """One prompt's length, the state of both pools, and what else the engines are doing."""

    pool: str  # "fresh" or "used"
    tokens: int
    load: str = ALONE
    quick: bool = False

    def __str__(self) -> str:
        return f"{self.pool} pool, {self.tokens} tokens, {self.load}"


def cases(device: torch.device, quick: bool) -> Iterator[HandoverCase]:
    """Yield the cases for that device."""
    sizes = SETUPS[device.type].sizes
    ends = sizes[0], sizes[-1]
    if quick:
        yield from (HandoverCase("used", tokens, quick=True) for tokens in ends)
        return
    yield from itertools.starmap(HandoverCase, itertools.product(("fresh", "used"), sizes))
    for tokens, load in itertools.product(ends, (DECODE_BUSY, PREFILL_BUSY)):
        yield HandoverCase("used", tokens, load)


def measure(report: BenchReport, chosen: Sequence[HandoverCase], progress: Progress) -> None:
    """Add the rows of each case. A stock connector that fails is listed as missing.

    Raises:
        AltKVError: vLLM is not a supported version, or altkv's own pair fails.
    """
    check_version()
    report.remarks.append(METHOD)
    with log_folder(report.missing.values()) as folder:
        fill(report, chosen, folder, progress)


def fill(
    report: BenchReport, chosen: Sequence[HandoverCase], folder: Path, progress: Progress
) -> None:
    """Do `measure`'s work, with the model and the engines' logs in `folder`."""
    setup = SETUPS[report.device.type]
    connectors = _connectors(report.device, chosen[0].quick, report.missing)
    sizes = sorted({case.tokens for case in chosen})
    with _running(connectors, setup, sizes, folder, report.missing, progress) as pairs:
        for number, case in enumerate(chosen):
            progress(f"{number + 1} of {len(chosen)}: {case}")
            samples = _take_turns(case, setup, pairs, report.missing)
            rows, remark = summarise(case, case.tokens * setup.token_bytes, samples)
            report.rows.extend(rows)
            report.remarks.append(remark)


def _connectors(
    device: torch.device, quick: bool, missing: dict[str, str]
) -> list[ConnectorChoice]:
    on_gpu = device.type == "cuda"
    for connector in CONNECTORS:
        if connector is IPC and not on_gpu:
            missing[connector.name] = "it needs a GPU"
        elif quick and connector not in (ALTKV_CONNECTOR, IPC if on_gpu else PULL):
            missing[connector.name] = "--quick starts only one stock pair"
    return [connector for connector in CONNECTORS if connector.name not in missing]


@contextlib.contextmanager
def _running(
    connectors: Sequence[ConnectorChoice],
    setup: EngineSetup,
    sizes: Sequence[int],
    folder: Path,
    missing: dict[str, str],
    progress: Progress,
) -> Iterator[list[EnginePair]]:
    """Yield the pairs that have started and passed their check, asleep."""

    def prepare(pair: EnginePair) -> None:
        wait_until_ready([pair.prefill, pair.decode], progress)
        progress(f"Checking {pair.connector.name}")
        pair.check(sizes)
        pair.pause(True)

    progress("Making a model")
    model = save_model(setup, folder / "model")
    engines: list[Engine] = []
    pairs: list[EnginePair] = []
    with ThreadPoolExecutor(len(connectors)) as threads, contextlib.ExitStack() as stack:
        stack.callback(stop_all, engines)
        for connector in connectors:
            engines.extend(start_engine(stack, connector, role, setup, model) for role in ROLES)
            pairs.append(EnginePair(connector, setup, *engines[-2:]))
        preparing = {pair: threads.submit(prepare, pair) for pair in pairs}
        for pair, prepared in preparing.items():
            with dropped_on_failure(pair, pairs, missing):
                prepared.result()
        yield pairs


@dataclass
class Samples:
    """One contender's rounds in one case."""

    rounds: list[HandoverRound] = field(default_factory=list)
    gaps: list[list[float]] = field(default_factory=list)  # the other requests', in each round
    counts: list[EngineCounts] = field(default_factory=list)  # for each turn

    @property
    def seconds(self) -> list[float]:
        """For each round, the time from prefill's answer to decode's first token."""
        return [one.first_token - one.answered for one in self.rounds]


def _take_turns(
    case: HandoverCase, setup: EngineSetup, pairs: list[EnginePair], missing: dict[str, str]
) -> dict[str, Samples]:
    samples: dict[str, Samples] = {}
    orders = [free_blocks(case.pool, POOL_BLOCKS, seed) for seed in range(2)]
    for turn in range(TURNS):
        # The order alternates, so that drift favours none. A copy, as a pair may be dropped.
        for pair in pairs[::-1] if turn % 2 else pairs.copy():
            name = pair.connector.name
            if name != ALTKV and name in samples and min(samples[name].seconds) > SLOW_SECONDS:
                continue
            contenders = [name]
            if name == ALTKV:
                contenders.append(CEILING)
            if pair.connector.pushes:
                contenders.append(name + EARLY)
            with dropped_on_failure(pair, pairs, missing), pair.awake():
                for contender in contenders:
                    taken = samples.setdefault(contender, Samples())
                    _take_turn(case, pair, contender, orders, taken)
    return {
        name: taken for name, taken in samples.items() if name.removesuffix(EARLY) not in missing
    }


def _take_turn(
    case: HandoverCase, pair: EnginePair, name: str, orders: list[list[int]], samples: Samples
) -> None:
    """Add one turn's rounds to `samples`, once the engines' metrics have borne them out."""
    busy = case.load == PREFILL_BUSY
    rounds = []
    gaps = []
    load = BackgroundLoad(pair.decode) if case.load == DECODE_BUSY else contextlib.nullcontext()
    with load as background:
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
            if background:
                gaps.append(background.gaps(one.answered, one.first_token))
            if time.monotonic() > deadline:
                break
    if not rounds:
        raise pair.prefill.failure("it always ran the long prompt first")
    samples.counts.append(pair.reconcile())
    samples.rounds += rounds
    samples.gaps += gaps


def summarise(
    case: HandoverCase, nbytes: int, samples: dict[str, Samples]
) -> tuple[list[BenchRow], str]:
    """Return the case's rows and a remark on them. Every contender has the same step taken off."""
    raw = {name: _micros(taken.seconds) for name, taken in samples.items()}
    step = _micros([one.step for one in samples[CEILING].rounds]).median
    details = {name: _details(taken, nbytes) for name, taken in samples.items()}
    runs = " and ".join(f"{count:g}" for count in details[ALTKV]["block_runs"])
    remark = f"{case}: the blocks lie in {runs} runs; a step takes {step:,.0f} µs"
    subtracted = step
    if any(timing.low <= step for timing in raw.values()):
        subtracted = 0
        remark += ", but varies too much to be taken off"
    timings = {name: Timing(*(t - subtracted for t in timing)) for name, timing in raw.items()}
    facts = {"step_microseconds": step, "less_microseconds": subtracted, "contenders": details}
    rows = [BenchRow(str(case), nbytes, timings, facts)]
    if case.load == DECODE_BUSY:
        waits = {name: _micros(list(map(max, taken.gaps))) for name, taken in samples.items()}
        rows.append(BenchRow(f"{case}: their longest gap", nbytes, waits))
    return rows, remark


def _details(samples: Samples, nbytes: int) -> dict[str, Any]:
    total = EngineCounts(*map(sum, zip(*samples.counts, strict=True)))
    handovers = total.nbytes / nbytes
    details: dict[str, Any] = {"raw_microseconds": [round(s * 1e6) for s in samples.seconds]}
    runs = [one.block_runs for one in samples.rounds if one.block_runs]
    if runs:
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
