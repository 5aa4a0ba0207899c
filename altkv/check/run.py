"""A whole check: draw the cases, share them among workers, and shrink what fails."""

import contextlib
import os
import shlex
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import torch
from msgspec.structs import replace

from altkv.cache.paged import check_device, hardware_name
from altkv.check.cases import Case, Scope, parse_case
from altkv.check.causes import last_resort, needed_feature
from altkv.check.draw import draw_case
from altkv.check.judge import Verdict
from altkv.check.report import CheckFailed, Failure, Report, Tally
from altkv.check.shrink import shrink
from altkv.check.subjects import KernelSubject, name_of
from altkv.check.trial import Target, TrialResult, Trials
from altkv.check.worker import TrialProcess
from altkv.core.formats import dtype_name
from altkv.core.layout import Layout
from altkv.core.validate import check_int
from altkv.errors import AltKVError

BACKEND_CASES = 40
KERNEL_CASES = 200
MAX_CASES = 1_000_000
MAX_WORKERS = 16
CASES_A_WORKER = 25  # fewer would not repay its start
MAX_CRASHES = 5  # each costs a new process, so the run ends there
MAX_EXPLAINED = 4  # kinds of failure that are shrunk, for each subject

Runner: TypeAlias = TrialProcess | Trials
Results: TypeAlias = dict[int, tuple[Case, list[TrialResult]]]  # an outcome for each target


def check_kernel(
    kernel: Callable[..., object] | str,
    *,
    device: str | torch.device = "cpu",
    cases: int = KERNEL_CASES,
    seed: int = 0,
    dtypes: Sequence[object] = (),
    layouts: Sequence[str] = (),
) -> Report:
    """Test a function with the signature of vLLM's `reshape_and_cache_flash`, bit for bit.

    Args:
        kernel: The function, which runs in this process. Or `"module:function"`, which runs in
            another, so that even a segmentation fault or a hang is reported as a failure.
        dtypes, layouts: Try only these caches. Left out, all are tried.

    Raises:
        CheckFailed: An `AssertionError` that explains the smallest failing cases.
    """
    __tracebackhide__ = True
    loaded = None if isinstance(kernel, str) else KernelSubject(kernel)
    target = Target("kernel", kernel if isinstance(kernel, str) else name_of(kernel), loaded)
    report = run_check([target], device, cases=cases, seed=seed, dtypes=dtypes, layouts=layouts)
    if not report.ok:
        raise CheckFailed(report)
    return report


def run_check(
    targets: Sequence[Target],
    device: str | torch.device,
    *,
    cases: int,
    seed: int,
    dtypes: Sequence[object] = (),
    layouts: Sequence[str] = (),
    replay: str | None = None,
    progress: Callable[[str], None] = lambda message: None,
) -> Report:
    """Give the same cases to each of `targets`, which are all of one kind."""
    started, device = time.monotonic(), check_device(device)
    count = 1 if replay is not None else check_int("cases", cases, 1, MAX_CASES)
    check_int("seed", seed, 0, (1 << 63) - 1)
    wanted = _listed(dtypes, dtype_name), _listed(layouts, lambda name: Layout.parse(name).name)

    with _runners(targets[0], str(device), count) as (runners, threads):
        progress(f"Loading {', '.join(target.name for target in targets)}")
        list(threads.map(lambda runner: list(map(runner.scope, targets)), runners))
        scope = _narrowed(runners[0].scope(targets[0]), *wanted)
        given = None if replay is None else parse_case(replay, scope)
        drawn = [given or draw_case(seed, index, scope) for index in range(count)]
        results = _run_all(targets, drawn, runners, threads, progress)

        report = _tally(Report(seed, hardware_name(device)), targets, scope, results)
        for position, target in enumerate(targets):
            for failed in _alike(results, position)[:MAX_EXPLAINED]:
                progress(f"Shrinking a failure of {target.name}")
                failure = _explain(runners[0], target, device, None if given else scope, failed)
                _merge(report.failures, failure)
    report.seconds = time.monotonic() - started
    return report


def _listed(values: Sequence[object], parse: Callable[..., str]) -> tuple[str, ...]:
    several = isinstance(values, list | tuple | set)
    return tuple(dict.fromkeys(map(parse, values if several else [values])))


def _narrowed(scope: Scope, dtypes: tuple[str, ...], layouts: tuple[str, ...]) -> Scope:
    for kind, names, allowed in (
        ("dtype", dtypes, scope.dtypes),
        ("layout", layouts, scope.layouts),
    ):
        if unknown := [name for name in names if name not in allowed]:
            raise AltKVError(f"{kind} {unknown[0]} cannot be tried here: use {', '.join(allowed)}")
    return replace(scope, dtypes=dtypes or scope.dtypes, layouts=layouts or scope.layouts)


@contextlib.contextmanager
def _runners(
    target: Target, device: str, cases: int
) -> Iterator[tuple[Sequence[Runner], "ThreadPoolExecutor | _ThisThread"]]:
    if target.loaded is not None:
        # The tensors are small. On a busy machine, torch's threads would cost thirty times as much.
        torch_threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield [Trials(device)], _ThisThread()
        finally:
            torch.set_num_threads(torch_threads)
        return
    # Other people's kernels seldom compile for each case, and may be slow to import.
    most = min(len(os.sched_getaffinity(0)), MAX_WORKERS) if target.option == "backend" else 1
    workers = [TrialProcess(device) for _ in range(min(most, -(-cases // CASES_A_WORKER)))]
    with ThreadPoolExecutor(len(workers)) as threads:
        try:
            yield workers, threads
        finally:
            for worker in workers:
                worker.close()


class _ThisThread:
    """A caller's own function runs on the caller's thread, with its streams and modes."""

    map = staticmethod(map)


def _run_all(
    targets: Sequence[Target],
    cases: Sequence[Case],
    runners: Sequence[Runner],
    threads: "ThreadPoolExecutor | _ThisThread",
    progress: Callable[[str], None],
) -> Results:
    results: Results = {}
    counts: Counter[str] = Counter()
    # A far pool takes several GiB of a GPU, so only one runner in eight has any.
    is_far = [any(pool.far for pool in case.pools) for case in cases]
    far, near = (deque(n for n, kind in enumerate(is_far) if kind == k) for k in (True, False))
    lock, far_runners = threading.Lock(), runners[::8]

    def work(runner: Runner) -> None:
        while counts["crashes"] < (MAX_CRASHES if isinstance(runner, TrialProcess) else 1):
            with lock:
                # Alone, it keeps to the cases' order.
                far_first = far and (len(runners) > 1 or not near or far[0] < near[0])
                if not (waiting := far if runner in far_runners and far_first else near):
                    return
                case = cases[index := waiting.popleft()]
            outcomes = [runner.run(target, case) for target in targets]
            with lock:
                results[index] = case, outcomes
                counts["crashes"] += sum(outcome.fatal for outcome in outcomes)
                counts["failed"] += any(outcome.verdict for outcome in outcomes)
                progress(f"{len(results):,} of {len(cases):,} cases, {counts['failed']:,} failed")

    list(threads.map(work, runners))
    return dict(sorted(results.items()))


def _tally(report: Report, targets: Sequence[Target], scope: Scope, results: Results) -> Report:
    def label(target: Target, layout: str) -> str:
        return f"{target.name} {layout}" if target.option == "vllm-backend" else target.name

    tallies = {(name := label(t, layout)): Tally(name) for t in targets for layout in scope.layouts}
    lowerings: Counter[str] = Counter()
    for case, outcomes in results.values():
        for target, outcome in zip(targets, outcomes, strict=True):
            name = label(target, case.cache.layout)
            tally = tallies.setdefault(name, Tally(name))
            tally.failed += outcome.verdict is not None
            tally.not_run += outcome.not_run is not None
            tally.passed += outcome.verdict is None and outcome.not_run is None
            lowerings.update(outcome.lowerings)
            if outcome.not_run and outcome.not_run not in report.not_run:
                report.not_run.append(outcome.not_run)
    report.cases, report.results = len(results), list(tallies.values())
    report.lowerings = dict(lowerings.most_common())
    report.ok = not any(tally.failed for tally in report.results)
    if report.ok and not any(tally.passed for tally in report.results):
        raise AltKVError(f"no case could run: {report.not_run[0]}")
    return report


def _alike(results: Results, position: int) -> list[list[tuple[Case, TrialResult, Verdict]]]:
    """One target's failures, grouped by symptom. Misplaced values come first."""
    groups = defaultdict(list)
    for case, outcomes in results.values():
        if verdict := outcomes[position].verdict:
            groups[verdict.symptom].append((case, outcomes[position], verdict))
    return [groups[symptom] for symptom in sorted(groups, key=lambda name: name != "misplaced")]


def _explain(
    runner: Runner,
    target: Target,
    device: torch.device,
    scope: Scope | None,
    failed: Sequence[tuple[Case, TrialResult, Verdict]],
) -> Failure:
    """Shrink one of `failed` within `scope`. A replayed case has none, and stays as it is."""
    case, outcome, verdict = next((entry for entry in failed if entry[2].cause), failed[0])
    verdicts, minimal = {case: verdict}, False

    def fails(candidate: Case) -> bool:
        if found := runner.run(target, candidate).verdict:
            verdicts[candidate] = found
        return found is not None and found.symptom == verdict.symptom

    if scope and (isinstance(runner, TrialProcess) or not outcome.fatal):
        case, minimal = shrink(case, scope, fails)
    verdict = verdicts[case]
    cause = verdict.cause
    if minimal:
        cause = needed_feature(case) or cause or last_resort(case)
    command = ["altkv", "check", f"--{target.option}", target.name, "--device", device.type]
    replay = shlex.join([*command, "--case", case.to_json()])
    summary = case.describe()
    return Failure(target.name, len(failed), summary, verdict.detail, cause, case.to_json(), replay)


def _merge(failures: list[Failure], new: Failure) -> None:
    """Two symptoms of one cause are one failure."""
    for old in failures:
        if new.cause and (old.subject, old.cause) == (new.subject, new.cause):
            old.count += new.count
            return
    failures.append(new)
