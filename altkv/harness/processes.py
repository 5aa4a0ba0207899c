"""Child processes that answer over a pipe, and that never outlive their parent."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

import psutil

from altkv.errors import AltKVError, TransferError

EXIT_SECONDS = 5  # for a child that has closed its pipe


class Child:
    """Runs `function(connection to the parent, *arguments)` in a new process."""

    def __init__(self, function: Callable[..., None], *arguments: object) -> None:
        # Children fork from one clean process that has imported torch but not touched a GPU.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([function.__module__])
        self.connection, theirs = context.Pipe()
        self._process = context.Process(
            target=_main, args=(function, theirs, arguments, dict(os.environ)), daemon=True
        )
        with _main_hidden():
            _start_fork_server()
            self._process.start()
        self.pid = self._process.pid
        theirs.close()

    def answer(self) -> Any:
        """What the child sends next, as in `answer_calls`. An `AltKVError` is raised."""
        answer = self.connection.recv()
        if isinstance(answer, AltKVError):
            raise answer
        return answer

    def wait(self) -> int:
        """The exit status of a child that is ending: negative for a signal."""
        self._process.join(EXIT_SECONDS)
        self.stop()
        return self._process.exitcode or 0

    def kill(self) -> None:
        if self._process.is_alive():
            _kill_descendants(self._process.pid)
            self._process.kill()

    def stop(self) -> None:
        self.kill()
        self._process.join()


def answer_calls(parent: Connection, target: object) -> None:
    """In a child, call `target`'s methods for ever. The parent sends `(name, *arguments)`."""
    while True:
        method, *arguments = parent.recv()
        try:
            parent.send(getattr(target, method)(*arguments))
        except AltKVError as error:  # as a class that the parent is sure to have
            kind = TransferError if isinstance(error, TransferError) else AltKVError
            parent.send(kind(str(error)))


_STARTING = threading.Lock()


@contextlib.contextmanager
def _main_hidden() -> Iterator[None]:
    """A child needs nothing from the user's script, which multiprocessing would run again."""
    with _STARTING:
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            yield
        finally:
            sys.modules["__main__"] = main


def _start_fork_server() -> None:
    """With Ctrl-C blocked, so that it cannot reach a child before `_main` has begun."""
    resource_tracker.ensure_running()  # first, as starting this one unblocks it
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _kill_descendants(pid: int | None) -> None:
    """Such as a compiler that someone's kernel has started."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def _main(
    function: Callable[..., None],
    parent: Connection,
    arguments: tuple[object, ...],
    environment: dict[str, str],
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C by ending its children
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.dup2(2, 1)  # libraries log to standard output, which belongs to the result
    os.environ.clear()
    os.environ.update(environment)  # the fork server's is as it was for the first child
    with contextlib.suppress(EOFError, BrokenPipeError):
        function(parent, *arguments)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        _kill_descendants(os.getpid())
        os._exit(1)
