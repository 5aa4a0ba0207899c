"""Trials in a process of their own, so that a kernel that crashes or hangs is only a failure."""

from multiprocessing.connection import Connection
from typing import Any

import torch

from altkv.check.cases import Case
from altkv.check.judge import Verdict
from altkv.check.scope import Scope
from altkv.check.trial import Target, TrialResult, Trials
from altkv.errors import AltKVError
from altkv.harness.processes import Child, answer_calls

LOAD_SECONDS = 900.0  # a module may build its kernels as it is imported
CASE_SECONDS = 120.0


class TrialProcess:
    """`Trials` in a child process. After a crash, the next call starts a new one.

    One thread at a time may use it, and any other may `close` it.
    """

    def __init__(self, device: str) -> None:
        self._device = device
        self._child: Child | None = None
        self._scopes: dict[Target, Scope] = {}
        self._closed = False

    def scope(self, target: Target) -> Scope:
        """`Trials.scope`."""
        if target not in self._scopes:
            try:
                self._scopes[target] = self._ask(LOAD_SECONDS, "scope", target)
            except ChildProcessError as error:
                raise AltKVError(f"while {target.name} was loading, {error}") from None
        return self._scopes[target]

    def run(self, target: Target, case: Case) -> TrialResult:
        """`Trials.run`, for which a crash or a hang is a verdict too."""
        self.scope(target)
        try:
            result: TrialResult = self._ask(CASE_SECONDS, "run", target, case)
        except ChildProcessError as error:
            return TrialResult(Verdict("crashed", str(error)), fatal=True)
        if result.fatal:
            self._end_process()
        return result

    def close(self) -> None:
        """Stop the process. A call that is under way on another thread then ends."""
        self._closed = True
        child = self._child
        if child:
            child.stop()

    def _ask(self, seconds: float, method: str, *arguments: object) -> Any:
        child = self._child = self._child or Child(_serve, self._device)
        if self._closed:
            child.stop()
            raise AltKVError("the check was stopped")
        try:
            return child.call(method, *arguments, timeout=seconds)
        except ChildProcessError:
            self._end_process()
            raise

    def _end_process(self) -> None:
        if self._child:
            self._child.stop()
        self._child = None
        self._scopes = {}


def _serve(parent: Connection, device: str) -> None:
    torch.set_num_threads(1)
    answer_calls(parent, Trials(device))
