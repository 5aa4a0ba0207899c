"""One case on one subject, in this process."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch

from altkv.backends.watch import watch_pallas
from altkv.check.backend import BackendSubject
from altkv.check.cases import Case
from altkv.check.exceptions import raised, why_it_cannot_run
from altkv.check.interpreter import interpret_like_a_gpu
from altkv.check.judge import Verdict, judge
from altkv.check.memory import NotRun
from altkv.check.oracle import DeviceInputs, Oracle
from altkv.check.scope import Scope
from altkv.check.signatures import DEFAULT_SIGNATURE, SIGNATURES
from altkv.check.subjects import KernelSubject, Subject, load_object

TRIALS_BETWEEN_CLEARS = 200  # JAX keeps every kernel that it has compiled


class Target(NamedTuple):
    """Names the code under test as the command's options do, so another process can load it."""

    option: Literal["backend", "kernel", "vllm-backend"]
    name: str
    loaded: Subject | None = None  # a caller's own function, which stays in its process
    signature: str = DEFAULT_SIGNATURE  # of a kernel
    tolerance: int = 0  # the steps by which a converted value may be off


class TrialResult(NamedTuple):
    """How one case went. It passed if it has neither a `verdict` nor a reason for `not_run`."""

    verdict: Verdict | None = None
    not_run: str | None = None  # the reason
    lowerings: tuple[str, ...] = ()
    fatal: bool = False  # whether the process can run no more
    cannot_run: bool = False  # whether it was the subject, and not the case, that could not run


class Trials:
    """Runs cases on the calling thread, and keeps each subject that it has loaded."""

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)
        self._count = 0
        self._subjects: dict[Target, Subject] = {}
        self._oracle: Oracle | None = None  # the last case's, which the next target reuses

    def scope(self, target: Target) -> Scope:
        """Load a target, and return what it may be asked. Raise `AltKVError` if it cannot load."""
        return self._subject(target).scope

    def run(self, target: Target, case: Case) -> TrialResult:
        """Run one case and judge it. An error in the target is a verdict, and is not raised."""
        subject = self._subject(target)
        if self._oracle is None or self._oracle.case != case:
            with _plain_defaults():
                self._oracle = Oracle(case)
        try:
            return self._attempt(target, subject, self._oracle)
        finally:
            self._tidy(case)

    def _attempt(self, target: Target, subject: Subject, oracle: Oracle) -> TrialResult:
        try:
            inputs = DeviceInputs(oracle, self._device)
            with watch_pallas() as runs:
                subject.run(oracle, inputs)
            self._synchronize()
        except NotRun as reason:
            return TrialResult(not_run=str(reason))
        except torch.OutOfMemoryError:
            return TrialResult(not_run=f"{self._device} ran out of memory")
        except (Exception, SystemExit) as error:
            obstacle = why_it_cannot_run(error, self._device)
            if obstacle and target.option != "backend":  # altkv's own refuse a device as they load
                return TrialResult(not_run=obstacle, cannot_run=True)
            return TrialResult(raised(error), fatal=not self._is_usable())
        with _plain_defaults():
            sections = zip([oracle, *oracle.others], [inputs, *inputs.others], strict=True)
            verdicts = (_verdict(*pair, target.tolerance) for pair in sections)
            verdict = next(filter(None, verdicts), None)
        return TrialResult(verdict, lowerings=tuple(run.lowering for run in runs))

    def _subject(self, target: Target) -> Subject:
        if target not in self._subjects:
            prepare = SIGNATURES[target.signature].prepare
            if prepare:
                prepare(self._device)
            self._subjects[target] = target.loaded or self._load(target)
        return self._subjects[target]

    def _load(self, target: Target) -> Subject:
        if target.option == "backend":
            return BackendSubject(target.name, self._device)
        if target.option == "vllm-backend":
            from altkv.check.vllm_backend import VllmBackendSubject

            return VllmBackendSubject(target.name, self._device)
        if self._device.type == "cpu":
            interpret_like_a_gpu()
        return KernelSubject(load_object(target.name), SIGNATURES[target.signature])

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _is_usable(self) -> bool:
        """After an illegal address, a process has lost its GPU for good."""
        try:
            self._synchronize()
        except RuntimeError:
            return False
        return True

    def _tidy(self, case: Case) -> None:
        """Give back the memory that a long run would otherwise pile up."""
        self._count += 1
        own_process = not any(target.loaded for target in self._subjects)
        if own_process and "jax" in sys.modules and self._count % TRIALS_BETWEEN_CLEARS == 0:
            sys.modules["jax"].clear_caches()
        if case.far and self._device.type == "cuda" and self._is_usable():
            gc.collect()  # which is when JAX lets go of what it was lent
            torch.cuda.empty_cache()


def _verdict(oracle: Oracle, inputs: DeviceInputs, tolerance: int) -> Verdict | None:
    verdict = judge(oracle, inputs.target, tolerance)
    changed = [] if verdict else inputs.changed()
    if changed:
        verdict = Verdict("input", f"{changed[0]} has changed", "it writes to its inputs")
    if verdict and oracle.name:
        return verdict._replace(detail=f"in {oracle.name}:\n{verdict.detail}")
    return verdict


@contextlib.contextmanager
def _plain_defaults() -> Iterator[None]:
    """Kernel test suites often change torch's default device and dtype."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        on_cpu = torch.get_default_device().type == "cpu"
        with contextlib.nullcontext() if on_cpu else torch.device("cpu"):
            yield
    finally:
        torch.set_default_dtype(dtype)
