"""What a check found, and how to run one so that a crash or a hang is only a finding."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Literal, Self

from altkv.errors import AltKVError
from altkv.harness.processes import Child

PATIENCE_SECONDS = 300
MAX_DETAIL_CHARACTERS = 400


@dataclass(frozen=True)
class Finding:
    """One line of `altkv doctor`. The fields are its JSON keys.

    With a `warning` altkv works, but slowly or untested. `absent` is for what is optional.
    """

    check: str
    status: Literal["ok", "absent", "warning", "problem"]
    detail: str
    remedy: str | None = None  # for every status but ok


@dataclass(frozen=True)
class Diagnosis:
    """What `altkv doctor` reports. The fields are its JSON keys."""

    ok: bool  # whether no finding is a problem
    findings: list[Finding]

    @classmethod
    def of(cls, findings: Iterable[Finding]) -> Self:
        """Return the diagnosis that these make."""
        findings = list(findings)
        return cls(all(finding.status != "problem" for finding in findings), findings)


def describe_error(error: BaseException) -> str:
    """Return its message on one line, with its type unless it is altkv's."""
    text = " ".join(str(error).split())[:MAX_DETAIL_CHARACTERS]
    return text if isinstance(error, AltKVError) else f"{type(error).__name__}: {text}"


def run_isolated(check: Callable[..., Finding], *arguments: object) -> Finding:
    """Return `check(*arguments)`, run in a process of its own whose output is discarded.

    Raises:
        AltKVError: The check raised anything, crashed or hung.
    """
    child = Child(_answer, check, arguments)
    try:
        finding: Finding = child.answer(PATIENCE_SECONDS)
    except ChildProcessError as error:
        raise AltKVError(str(error)) from None
    finally:
        child.stop()
    return finding


def _answer(
    parent: Connection, check: Callable[..., Finding], arguments: tuple[object, ...]
) -> None:
    nowhere = os.open(os.devnull, os.O_WRONLY)  # libraries log as they load
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    try:
        parent.send(check(*arguments))
    except Exception as error:  # a broken installation can raise anything
        parent.send(AltKVError(describe_error(error)))
