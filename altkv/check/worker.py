"""Trials in a process of their own, so that a kernel that crashes or hangs is only a failure."""

from multiprocessing.connection import Connection
from typing import Any

import torch

from altkv.check.cases import Case, Scope
from altkv.check.judge import Verdict
from altkv.check.trial import Target, TrialResult, Trials
from altkv.errors import AltKVError
from altkv.harness.processes import Child, answer_calls

LOAD_SECONDS = 900.0  # a module may build its kernels as it is imported
CASE_SECONDS = 120.0


class TrialProcess:
    """`Trials`, at arm's length. After a crash, the next call starts a new process."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._child: Child | None = None
        self._scopes: dict[Target, Scope] = {}
        self._closed = False

    def scope(self, target: Target) -> Scope:
        if target not in self._scopes:
            try:
                self._scopes[target] = self._ask(LOAD_SECONDS, "scope", target)
            except ChildProcessError as error:
                raise AltKVError(f"while {target.name} was loading, {error}") from None
        return self._scopes[target]

    def run(self, target: Target, case: Case) -> TrialResult:
        self.scope(target)
        try:
            outcome: TrialResult = self._ask(CASE_SECONDS, "run", target, case)
        except ChildProcessError as error:
            return TrialResult(Verdict("crashed", str(error)), fatal=True)
        if outcome.fatal:
            self._end_process()
        return outcome

    def close(self) -> None:
        """Another thread may call this, and a call that is under way then ends."""
        self._closed = True
        if child := self._child:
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
        self._child, self._scopes = None, {}


def _serve(parent: Connection, device: str) -> None:
    torch.set_num_threads(1)
    answer_calls(parent, Trials(device))
