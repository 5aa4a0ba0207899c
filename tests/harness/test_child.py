"""Calling a child process: its answers, its errors, its death and its silence."""

import signal

import psutil
import pytest

import altkv
from altkv.harness.processes import Child, answer_calls


class Methods:
    add = staticmethod(int.__add__)
    hang = staticmethod(signal.pause)
    die = staticmethod(signal.raise_signal)

    def refuse(self):
        raise altkv.TransferError("too late", cause="expired")


def serve(parent):
    answer_calls(parent, Methods())


@pytest.fixture
def child():
    started = Child(serve)
    yield started
    started.stop()


def test_an_error_reaches_the_parent_and_the_child_goes_on(child):
    with pytest.raises(altkv.TransferError, match="too late") as raised:
        child.call("refuse")
    assert raised.value.cause == "expired"
    assert child.call("add", 2, 3, timeout=600) == 5


def test_a_crash_is_named_on_this_call_and_on_the_next(child):
    for _ in range(2):
        with pytest.raises(ChildProcessError, match="crashed with SIGKILL"):
            child.call("die", signal.SIGKILL)


def test_a_child_that_runs_out_of_time_is_stopped(child):
    with pytest.raises(ChildProcessError, match=r"nothing happened for 0\.01 s"):
        child.call("hang", timeout=0.01)
    assert not psutil.pid_exists(child.pid)
