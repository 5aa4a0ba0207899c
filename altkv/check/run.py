"""A whole check: draw the cases, share them among processes, and shrink what fails."""

import contextlib
import os
import shlex
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias

import torch

from altkv.cache.paged import check_device, hardware_name
from altkv.check.cases import Case
from altkv.check.causes import last_resort, needed_feature
from altkv.check.exceptions import MISALIGNED, REFUSALS
from altkv.check.judge import MISPLACED, Verdict
from altkv.check.kinds import draw_cases
from altkv.check.limits import NO_LIMITS, Limits
from altkv.check.report import CheckFailed, Failure, Report, Tally
from altkv.check.scope import Scope, parse_case
from altkv.check.shrink import shrink
from altkv.check.signatures import DEFAULT_SIGNATURE, SIGNATURES
from altkv.check.subjects import KernelSubject, name_of
from altkv.check.trial import Target, TrialResult, Trials
from altkv.check.worker import TrialProcess
from altkv.core.validate import cdiv, check_int, choose
from altkv.errors import AltKVError

BACKEND_CASES = 40
KERNEL_CASES = 200
MAX_CASES = 1_000_000
MAX_PROCESSES = 16  # by default
MAX_JOBS = 256
CASES_PER_PROCESS = 25  # fewer would not repay its start
RUNNERS_PER_FAR_CACHE = 8  # a far cache takes several GiB of a GPU, so few runners have any
MAX_CRASHES = 5  # each costs a new process, so the run ends there
MAX_EXPLAINED = 4  # kinds of failure that are shrunk, for each subject

Runner: TypeAlias = TrialProcess | Trials
# Calls a function on every runner: `map`, or a thread pool's.
MapRunners: TypeAlias = Callable[[Callable[[Runner], Any], Sequence[Runner]], Iterator[Any]]
# In the order drawn, each case that was run and its result for each target.
Results: TypeAlias = list[tuple[Case, list[TrialResult]]]


class _FailedTrial(NamedTuple):
    case: Case
    verdict: Verdict
    fatal: bool


def check_kernel(
    kernel: Callable[..., object] | str,
    *,
    device: str | torch.device = "cpu",
    cases: int = KERNEL_CASES,
    seed: int = 0,
    dtypes: Sequence[object] = (),
    layouts: Sequence[str] = (),
    signature: str = DEFAULT_SIGNATURE,
    head_sizes: Sequence[int] = (),
    v_head_sizes: Sequence[int] = (),
    block_sizes: Sequence[int] = (),
    without: Sequence[str] = (),
    tolerance: int = 0,
    jobs: int | None = None,
) -> Report:
    """Test a kernel that writes or reads a paged cache, bit for bit.

    Args:
        kernel: The function, which runs in this process. Or `"module:function"`, which runs in
            another, so that even a segmentation fault or a hang is reported as a failure.
        cases: How many to try.
        seed: The same seed gives the same cases.
        signature: How it is called. `"flash"` is that of vLLM's `reshape_and_cache_flash`, `"mla"`
            of `concat_and_cache_mla` and `"gather"` of `gather_and_maybe_dequant_cache`. With
            `"jax"` it takes JAX arrays, and returns the new caches.
        dtypes, layouts, head_sizes, block_sizes: Try only these caches. Left out, all that the
            signature's callers use are tried, but for the layouts that must be named.
        v_head_sizes: For a kernel that takes V of another size than K, the sizes to try.
        without: What the kernel need not handle, such as `"padded-pages"` or all `"padding"`.
        tolerance: 1 lets a value that is converted to or from fp8 be off by one step.
        jobs: The processes that share the cases, for a kernel that is given by name.

    Returns:
        The report, if no case failed.

    Raises:
        CheckFailed: An `AssertionError` that explains the smallest failing cases.
        AltKVError: If the kernel cannot be loaded or called, or cannot run on this device.
    """
    __tracebackhide__ = True
    report = run_check(
        [kernel_target(kernel, signature)],
        device,
        cases=cases,
        seed=seed,
        limits=Limits.parse(
            dtypes=dtypes,
            layouts=layouts,
            head_sizes=head_sizes,
            v_head_sizes=v_head_sizes,
            block_sizes=block_sizes,
            without=without,
        ),
        tolerance=tolerance,
        jobs=jobs,
    )
    if not report.ok:
        raise CheckFailed(report)
    return report


def kernel_target(kernel: Callable[..., object] | str, signature: str) -> Target:
    """Return the target for a function or its name, or refuse an unknown `signature`."""
    signature = choose("signature", signature, SIGNATURES)
    if isinstance(kernel, str):
        return Target("kernel", kernel, signature=signature)
    subject = KernelSubject(kernel, SIGNATURES[signature])
    return Target("kernel", name_of(kernel), loaded=subject, signature=signature)


def run_check(
    targets: Sequence[Target],
    device: str | torch.device,
    *,
    cases: int,
    seed: int,
    limits: Limits = NO_LIMITS,
    tolerance: int = 0,
    jobs: int | None = None,
    replay: str | None = None,
    progress: Callable[[str], None] = lambda message: None,
) -> Report:
    """Give the same cases to each of `targets`, which are all of one kind, and report on them.

    The other arguments are those of `check_kernel`.

    Args:
        limits: What the targets say that they take.
        replay: One case as JSON, to run as it is in place of any that would be drawn.
        progress: Is told what is happening, from any thread.

    Raises:
        AltKVError: If an argument is wrong, or a target cannot be loaded or cannot run here.
    """
    started = time.monotonic()
    device = check_device(device)
    count = 1 if replay is not None else check_int("cases", cases, 1, MAX_CASES)
    check_int("seed", seed, 0, (1 << 63) - 1)
    tolerance = check_int("tolerance", tolerance, 0, 1)
    targets = [target._replace(tolerance=tolerance) for target in targets]
    processes = _count_processes(targets[0], count, jobs)

    with _runners(str(device), processes) as (runners, map_runners):
        progress(f"Loading {', '.join(target.name for target in targets)}")
        list(map_runners(lambda runner: [runner.scope(target) for target in targets], runners))
        whole = runners[0].scope(targets[0])
        scope = limits.narrow(whole)
        chosen = draw_cases(seed, count, scope) if replay is None else [parse_case(replay, whole)]
        results = _run_all(targets, chosen, runners, map_runners, progress)

        report = Report(seed, hardware_name(device), tolerance=tolerance)
        _tally(report, targets, scope, results)
        if report.ok:
            _require_a_full_run(targets, results)
        shrink_within = scope if replay is None else None
        for position, target in enumerate(targets):
            for failed in _by_symptom(results, position)[:MAX_EXPLAINED]:
                progress(f"Shrinking a failure of {target.name}")
                failure = _explain(runners[0], target, device, shrink_within, failed)
                _merge(report.failures, failure)
    report.seconds = time.monotonic() - started
    return report


def _count_processes(target: Target, cases: int, jobs: int | None) -> int:
    """Return how many share the cases, or 0 if they are to run in this one."""
    if jobs is not None:
        jobs = check_int("jobs", jobs, 1, MAX_JOBS)
    if target.loaded is not None:
        if jobs not in (None, 1):
            raise AltKVError(f"for {jobs} jobs, give the kernel by name, as 'module:function'")
        return 0
    if jobs is not None:
        return min(jobs, cases)
    if target.option != "backend":  # other people's kernels may build something as they load
        return 1
    return min(len(os.sched_getaffinity(0)), MAX_PROCESSES, cdiv(cases, CASES_PER_PROCESS))


@contextlib.contextmanager
def _runners(device: str, count: int) -> Iterator[tuple[Sequence[Runner], MapRunners]]:
    if not count:
        # The tensors are small. On a busy machine, torch's threads would cost thirty times as much.
        torch_threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            # A caller's own function runs on the caller's thread, with its streams and modes.
            yield [Trials(device)], map
        finally:
            torch.set_num_threads(torch_threads)
        return
    processes = [TrialProcess(device) for _ in range(count)]
    with ThreadPoolExecutor(len(processes)) as threads:
        try:
            yield processes, threads.map
        finally:
            for process in processes:
                process.close()


def _run_all(
    targets: Sequence[Target],
    cases: Sequence[Case],
    runners: Sequence[Runner],
    map_runners: MapRunners,
    progress: Callable[[str], None],
) -> Results:
    """Have each runner take the next case, until none is left or too many have crashed."""
    results: dict[int, list[TrialResult]] = {}
    counts: Counter[str] = Counter()
    far = deque(index for index, case in enumerate(cases) if case.far)
    near = deque(index for index, case in enumerate(cases) if not case.far)
    far_runners = runners[::RUNNERS_PER_FAR_CACHE]
    lock = threading.Lock()

    def next_index(runner: Runner) -> int | None:
        # Alone, a runner keeps to the cases' order.
        far_first = far and (len(runners) > 1 or not near or far[0] < near[0])
        waiting = far if far_first and runner in far_runners else near
        return waiting.popleft() if waiting else None

    def work(runner: Runner) -> None:
        max_crashes = MAX_CRASHES if isinstance(runner, TrialProcess) else 1
        while counts["crashes"] < max_crashes:
            with lock:
                index = next_index(runner)
            if index is None:
                return
            trials = [runner.run(target, cases[index]) for target in targets]
            with lock:
                results[index] = trials
                counts["crashes"] += sum(trial.fatal for trial in trials)
                counts["failed"] += any(trial.verdict for trial in trials)
                progress(f"{len(results):,} of {len(cases):,} cases, {counts['failed']:,} failed")

    list(map_runners(work, runners))
    return [(cases[index], results[index]) for index in sorted(results)]


def _tally(report: Report, targets: Sequence[Target], scope: Scope, results: Results) -> None:
    """Fill in all of a report but its failures and its time."""

    def label(target: Target, layout: str) -> str:
        return f"{target.name} {layout}" if target.option == "vllm-backend" else target.name

    names = (label(target, layout) for target in targets for layout in scope.layouts)
    tallies = {name: Tally(name) for name in names}
    lowerings: Counter[str] = Counter()
    for case, trials in results:
        for target, trial in zip(targets, trials, strict=True):
            name = label(target, case.cache.layout)
            tally = tallies.setdefault(name, Tally(name))
            if trial.verdict is not None:
                tally.failed += 1
            elif trial.not_run is not None:
                tally.not_run += 1
                if trial.not_run not in report.not_run:
                    report.not_run.append(trial.not_run)
            else:
                tally.passed += 1
            lowerings.update(trial.lowerings)
    report.cases = len(results)
    report.results = list(tallies.values())
    report.lowerings = dict(lowerings.most_common())
    report.ok = not any(tally.failed for tally in report.results)


def _require_a_full_run(targets: Sequence[Target], results: Results) -> None:
    """With no failure, refuse to call it a pass if a target could not run, or no case could."""
    for position, target in enumerate(targets):
        trials = [trials[position] for _, trials in results]
        stopped = [trial for trial in trials if trial.cannot_run]
        passed = sum(trial.not_run is None for trial in trials)
        if stopped:
            some = f" in {len(stopped):,} of its cases, and passed {passed:,}" if passed else ""
            raise AltKVError(f"{target.name} cannot run here{some}: {stopped[0].not_run}")
        if not passed:
            raise AltKVError(f"no case could run: {trials[0].not_run}")


def _by_symptom(results: Results, position: int) -> list[list[_FailedTrial]]:
    """Group the failures of the target at `position`. Misplaced values come first."""
    groups = defaultdict(list)
    for case, trials in results:
        trial = trials[position]
        if trial.verdict:
            groups[trial.verdict.symptom].append(_FailedTrial(case, trial.verdict, trial.fatal))
    return [groups[symptom] for symptom in sorted(groups, key=lambda name: name != MISPLACED)]


def _explain(
    runner: Runner,
    target: Target,
    device: torch.device,
    scope: Scope | None,
    failed: Sequence[_FailedTrial],
) -> Failure:
    """Shrink one of `failed` within `scope`. A replayed case has none, and stays as it is."""
    chosen = max(failed, key=lambda trial: (trial.verdict.certain, bool(trial.verdict.cause)))
    verdicts = {chosen.case: chosen.verdict}

    def fails(candidate: Case) -> bool:
        verdict = runner.run(target, candidate).verdict
        if verdict is None:
            return False
        verdicts[candidate] = verdict
        keeps_cause = not chosen.verdict.certain or verdict.cause == chosen.verdict.cause
        return verdict.symptom == chosen.verdict.symptom and keeps_cause

    case, minimal = chosen.case, False
    can_run_again = isinstance(runner, TrialProcess) or not chosen.fatal
    if scope and can_run_again:
        case, minimal = shrink(case, scope, fails)
    cause = verdicts[case].cause
    # Whatever shifts a pointer can misalign it, so what such a case needs would mislead.
    if scope and minimal and chosen.verdict.symptom != MISALIGNED:
        cause = (
            needed_feature(case, drawn_features=scope.features)
            or cause
            or last_resort(case, scope, refused=chosen.verdict.symptom in REFUSALS)
        )
    command = ["altkv", "check", f"--{target.option}", target.name, "--device", device.type]
    if target.signature != DEFAULT_SIGNATURE:
        command += ["--signature", target.signature]
    if target.tolerance:
        command += ["--tolerance", str(target.tolerance)]
    return Failure(
        subject=target.name,
        count=len(failed),
        summary=case.describe(),
        detail=verdicts[case].detail,
        cause=cause,
        case=case.to_json(),
        replay=shlex.join([*command, "--case", case.to_json()]),
    )


def _merge(failures: list[Failure], new: Failure) -> None:
    """Add a failure. Two symptoms of one cause are one failure."""
    for old in failures:
        if new.cause and (old.subject, old.cause) == (new.subject, new.cause):
            old.count += new.count
            return
    failures.append(new)
