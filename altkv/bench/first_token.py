"""The client's time to first token, on real engines with each connector, and on one engine."""

import contextlib
import itertools
import math
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from altkv.bench import sglang_deployments
from altkv.bench.deployments import (
    MODELS,
    SETUPS,
    VOCABULARY,
    Contender,
    Deployment,
    TimedAnswer,
    connectors,
)
from altkv.bench.engines import PUSH, EngineSetup, save_model
from altkv.bench.report import CEILING, ONE_ENGINE, BenchReport, BenchRow, Timing
from altkv.bench.timing import Progress
from altkv.bench.traffic import arrange_pools
from altkv.bench.turns import dropped_on_failure
from altkv.bench.workload import BLOCK, free_blocks
from altkv.errors import TransferError
from altkv.harness.engine import log_folder, stop_all, wait_until_ready
from altkv.harness.sglang_engine import sglang_python, sglang_version
from altkv.vllm_plugin.compat.version import check_version

TURNS = 2  # of each contender in a case
ROUNDS = 5  # in a turn, after one that is not counted
SLOW_SECONDS = 1.0  # a round that takes longer is counted, and ends its turn
SETTLE_SECONDS = 0.005  # for the engines to go idle before a round

LOAD_SECONDS = 4.0  # of arrivals, in a turn
LOAD_RATES = {"cuda": 15, "cpu": 1}  # requests a second
LOAD_OUTPUT_TOKENS = 32
BURSTS = (2, 3, 4, 6, 16)  # requests at once, before SGLang is timed under load

CHANGED_FRACTION = 8  # the control's prompt differs in one token of this many
MARGIN = 3  # a pair must be this many times as close to one engine as the control is
METHOD = (
    "from the client's request to decode's first token; altkv and the push connector have both "
    "engines asked at once, and the others decode after prefill has answered"
)


class FirstTokenCase(NamedTuple):
    """One prompt's length or else a steady load, the state of both pools, and the link."""

    pool: str | None  # "fresh" or "used", or None to leave them as they are
    tokens: int | None
    tcp: bool = False
    quick: bool = False

    def __str__(self) -> str:
        if self.tokens is None:
            return "under load"
        pool = f"{self.pool} pool, " if self.pool else ""
        return f"{pool}{self.tokens} tokens" + (", over TCP" if self.tcp else "")


def cases(device: torch.device, quick: bool) -> Iterator[FirstTokenCase]:
    """Yield the cases for that device."""
    sizes = SETUPS[device.type].sizes
    if quick:
        yield from (FirstTokenCase("used", tokens, quick=True) for tokens in (sizes[0], sizes[-1]))
        return
    yield from itertools.starmap(FirstTokenCase, itertools.product(("fresh", "used"), sizes))
    yield FirstTokenCase("used", sizes[1] - 3)  # as most prompts do, it ends in a partial block
    yield FirstTokenCase("used", None)
    yield from (FirstTokenCase("used", tokens, tcp=True) for tokens in sizes)


def sglang_cases(device: torch.device, quick: bool) -> Iterator[FirstTokenCase]:
    """Yield the cases for SGLang, whose free pages cannot be put in an order."""
    sizes = SETUPS[device.type].sizes
    for tokens in (sizes[0], sizes[-1]) if quick else (*sizes, None):
        yield FirstTokenCase(None, tokens, quick=quick)


def measure(report: BenchReport, chosen: Sequence[FirstTokenCase], progress: Progress) -> None:
    """Add the rows of each case. A stock connector that fails is listed as missing.

    Raises:
        AltKVError: The engine is missing or of another version, or any other pair fails.
    """
    if report.engine == "sglang":
        version = sglang_version(sglang_python())
        report.remarks.append(f"SGLang {version}, {sglang_deployments.METHOD}")
    else:
        check_version()
        report.remarks.append(METHOD)
    with log_folder(report.missing.values()) as folder, contextlib.ExitStack() as stack:
        contest = Contest(report, stack, progress)
        contest.start(chosen, folder)
        contest.check(chosen)
        for number, case in enumerate(chosen):
            progress(f"{number + 1} of {len(chosen)}: {case}")
            report.rows += contest.time(case)


class Contest:
    """Every deployment that some cases need, taking turns on one device.

    Args:
        stack: Stops the engines when it closes.
    """

    def __init__(
        self, report: BenchReport, stack: contextlib.ExitStack, progress: Progress
    ) -> None:
        self.deployments: list[Deployment] = []
        self._report = report
        self._stack = stack
        self._progress = progress
        self._device = report.device.type
        setups = sglang_deployments.SETUPS if report.engine == "sglang" else SETUPS
        self._setup = setups[self._device]

    def start(self, chosen: Sequence[FirstTokenCase], folder: Path) -> None:
        """Start them all at once, with the model and their logs in `folder`, and let them sleep."""
        self._progress("Making a model")
        model = save_model(self._setup, folder / "model", self._device, **MODELS[self._device])
        torch.cuda.empty_cache()
        self.deployments += self._needed(chosen)
        everyone = list(self.deployments)
        self._stack.callback(lambda: stop_all([e for one in everyone for e in one.engines]))
        for deployment in everyone:
            deployment.start(self._stack, self._setup, model)

        def wait(deployment: Deployment) -> None:
            with self._dropped_on_failure(deployment):
                wait_until_ready(deployment.engines, self._progress)
                deployment.pause(True)

        threads = ThreadPoolExecutor(len(everyone))
        self._stack.callback(threads.shutdown, wait=False)
        list(threads.map(wait, everyone))

    def _needed(self, chosen: Sequence[FirstTokenCase]) -> Iterator[Deployment]:
        if self._report.engine == "sglang":
            yield from map(sglang_deployments.SglangDeployment, sglang_deployments.CONNECTORS)
            return
        links = {case.tcp for case in chosen}
        for tcp in (False, True):
            for connector in connectors(self._device, tcp=tcp):
                if chosen[0].quick and connector is PUSH:
                    self._report.missing[connector.name] = "--quick starts only one stock pair"
                elif tcp in links or connector.name == ONE_ENGINE:
                    yield Deployment(connector, tcp)

    def check(self, chosen: Sequence[FirstTokenCase]) -> None:
        """Require each pair to answer as one engine does, which also warms it up.

        Two compiled engines may round differently. So the measure is a control: one engine's answer
        to a prompt in which some tokens differ.
        """
        (alone,) = (one for one in self.deployments if one.connector.name == ONE_ENGINE)
        draw = random.Random(0)
        sizes = sorted({case.tokens or self._setup.sizes[1] for case in chosen})
        worst = 0.0
        # The first request also tells the router where prefill is, so it is not streamed.
        for size in (sizes[0], *sizes):
            self._progress(f"Checking {size} tokens")
            prompt = _new_prompt(draw, size)
            count = size // CHANGED_FRACTION
            changed = [*prompt[:count], *_new_prompt(draw, count), *prompt[2 * count :]]
            with alone.awake():
                expected = alone.contenders[0].logprobs(prompt)
                control = math.dist(alone.contenders[0].logprobs(changed), expected)
            for deployment in list(self.deployments):
                with self._dropped_on_failure(deployment), deployment.awake():
                    for contender in deployment.contenders:
                        ratio = math.dist(contender.logprobs(prompt), expected) / control
                        if contender.name == CEILING:
                            continue
                        if not ratio * MARGIN <= 1:
                            raise TransferError(
                                f"after {size} tokens, {deployment.connector.name}'s "
                                f"log-probabilities are off by {ratio:.0%} of what a changed "
                                "prompt does to them, so it is not timed"
                            )
                        worst = max(worst, ratio)
        self._report.remarks.append(
            f"log-probabilities differ from one engine's by at most {worst:.1%} of what changing "
            f"one token in {CHANGED_FRACTION} does to them"
        )

    def time(self, case: FirstTokenCase) -> list[BenchRow]:
        """Return a case's rows."""
        take_turn: Callable[[Contender, int], list[TimedAnswer]]
        if case.tokens is None:
            take_turn = partial(_under_load, self._setup, LOAD_RATES[self._device])
            if self._report.engine == "sglang":
                self._warm_up(take_turn)
        else:
            take_turn = partial(_one_at_a_time, self._setup, case.pool, case.tokens)
        answers: dict[str, list[TimedAnswer]] = defaultdict(list)
        for turn in range(TURNS):
            # The order alternates, so that drift favours none.
            for deployment in self.deployments[:: -1 if turn % 2 else 1]:
                if deployment.tcp == case.tcp or deployment.connector.name == ONE_ENGINE:
                    with self._dropped_on_failure(deployment), deployment.awake():
                        for contender in deployment.contenders:
                            answers[contender.name] += take_turn(contender, turn)
        left = {contender.name for one in self.deployments for contender in one.contenders}
        complete = {name: taken for name, taken in answers.items() if name in left}
        return summarise(case, self._setup, complete)

    def _warm_up(self, take_turn: Callable[[Contender, int], object]) -> None:
        """Have SGLang compile its attention for batches, or the first contender pays for all."""
        draw = random.Random(0)
        shortest = self._setup.sizes[0]
        for deployment in list(self.deployments):
            with self._dropped_on_failure(deployment), deployment.awake():
                (contender,) = deployment.contenders
                for count in BURSTS:
                    sizes = draw.choices(range(shortest // 2, 4 * shortest), k=count)
                    prompts = [_new_prompt(draw, size) for size in sizes]
                    with ThreadPoolExecutor(count) as threads:
                        list(threads.map(partial(contender.ask, max_tokens=2), prompts))
                take_turn(contender, TURNS)

    def _dropped_on_failure(self, deployment: Deployment) -> AbstractContextManager[None]:
        return dropped_on_failure(deployment, self.deployments, self._report.missing)


def _new_prompt(draw: random.Random, tokens: int) -> list[int]:
    return draw.choices(range(VOCABULARY), k=tokens)


def _one_at_a_time(
    setup: EngineSetup, pool: str | None, tokens: int, contender: Contender, turn: int
) -> list[TimedAnswer]:
    orders = [free_blocks(pool, setup.pool_tokens // BLOCK, seed) for seed in range(2) if pool]
    draw = random.Random(turn)
    answers = []
    with contender.accounted() as prompts:
        for _ in range(1 + ROUNDS):
            arrange_pools(contender.engines, orders)
            time.sleep(SETTLE_SECONDS)
            prompts.append(_new_prompt(draw, tokens))
            answers.append(contender.ask(prompts[-1], max_tokens=2, stream=True))
            if answers[-1].token_times[0] > SLOW_SECONDS:
                return answers
    return answers[1:]


def _under_load(
    setup: EngineSetup, rate: int, contender: Contender, turn: int
) -> list[TimedAnswer]:
    """Every contender gets the same arrivals: at random times, and evenly spread in log length."""
    draw = random.Random(turn)
    arrivals = sorted(draw.uniform(0, LOAD_SECONDS) for _ in range(round(rate * LOAD_SECONDS)))
    shortest, longest = setup.sizes[0] // 2, setup.sizes[-1] // 2
    ask = partial(contender.ask, max_tokens=LOAD_OUTPUT_TOKENS, stream=True)
    with contender.accounted() as prompts, ThreadPoolExecutor(len(arrivals)) as threads:
        for _ in arrivals:
            prompts.append(
                _new_prompt(draw, round(shortest * (longest / shortest) ** draw.random()))
            )
        start = time.perf_counter()
        asked = []
        for at, prompt in zip(arrivals, prompts, strict=True):
            time.sleep(max(0, start + at - time.perf_counter()))
            asked.append(threads.submit(ask, prompt))
        return [answer.result() for answer in asked]


def summarise(
    case: FirstTokenCase, setup: EngineSetup, answers: dict[str, list[TimedAnswer]]
) -> list[BenchRow]:
    """Return the rows of what each contender's clients saw in a case."""

    def micros(seconds: Callable[[TimedAnswer], list[float]]) -> dict[str, list[float]]:
        values = {
            name: [1e6 * value for answer in taken for value in seconds(answer)]
            for name, taken in answers.items()
        }
        return {name: each for name, each in values.items() if each}

    def row(suffix: str, values: dict[str, list[float]]) -> BenchRow:
        timings = {name: Timing.of(each) for name, each in values.items()}
        return BenchRow(f"{case}{suffix}", (case.tokens or 0) * setup.token_bytes, timings)

    first = micros(lambda answer: answer.token_times[:1])
    rows = [row("" if case.tokens else ": first token", first)]
    rows[0].facts["raw_microseconds"] = {
        name: list(map(round, each)) for name, each in first.items()
    }
    if case.tokens is None:
        gaps = micros(lambda answer: [b - a for a, b in itertools.pairwise(answer.token_times)])
        rows.append(row(": first token, 99th percentile", _tails(first)))
        rows.append(row(": between tokens", gaps))
        rows.append(row(": between tokens, 99th percentile", _tails(gaps)))
    elif case.tokens == setup.sizes[-1] and case.pool == "used":
        answered = micros(lambda answer: [answer.prefill_time] if answer.prefill_time else [])
        rows.append(row(": prefill's answer", answered))
    return rows


def _tails(values: dict[str, list[float]]) -> dict[str, list[float]]:
    return {
        name: statistics.quantiles(each, n=100, method="inclusive")[-1:]
        for name, each in values.items()
    }
