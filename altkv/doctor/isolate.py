"""A check in a process of its own, so that a crash or a hang is only a finding."""

import os
from collections.abc import Callable
from multiprocessing.connection import Connection

from altkv.doctor.finding import Finding, described
from altkv.errors import AltKVError
from altkv.harness.processes import Child

PATIENCE_SECONDS = 300


def isolated(check: Callable[..., Finding], *arguments: object) -> Finding:
    """Raises `AltKVError` if `check` does not return."""
    child = Child(_answer, check, arguments)
    try:
        finding: Finding = child.answer(PATIENCE_SECONDS)
        return finding
    except ChildProcessError as error:
        raise AltKVError(str(error)) from None
    finally:
        child.stop()


def _answer(
    parent: Connection, check: Callable[..., Finding], arguments: tuple[object, ...]
) -> None:
    os.dup2(quiet := os.open(os.devnull, os.O_WRONLY), 1)  # libraries log as they load
    os.dup2(quiet, 2)
    try:
        parent.send(check(*arguments))
    except Exception as error:  # a broken installation can raise anything
        parent.send(AltKVError(described(error)))
