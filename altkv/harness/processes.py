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
    """A new process that runs `function(connection to the parent, *arguments)`.

    The child ignores Ctrl-C, and ends with all that it started when its parent does. One thread
    at a time may talk to it. Any thread may `stop` it, which ends a call that is under way.

    Attributes:
        connection: The parent's end of the pipe.
        pid: The child's process id.
    """

    def __init__(self, function: Callable[..., None], *arguments: object) -> None:
        # Children fork from one clean process that has imported torch but not touched a GPU.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([function.__module__])
        self.connection, child_end = context.Pipe()
        self._process = context.Process(
            target=_main, args=(function, child_end, arguments, dict(os.environ)), daemon=True
        )
        with _main_hidden():
            _start_fork_server()
            self._process.start()
        self.pid = self._process.pid
        child_end.close()

    def call(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        """Call a method in a child that runs `answer_calls`. It returns and raises as `answer`."""
        self.begin_call(method, *arguments)
        return self.answer(timeout)

    def begin_call(self, method: str, *arguments: object) -> None:
        """Start a `call` without waiting. `answer` gives its result, or reports a death."""
        with contextlib.suppress(ConnectionError):
            self.connection.send((method, *arguments))

    def answer(self, timeout: float | None = None) -> Any:
        """Return what the child sends next, waiting for at most `timeout` seconds.

        Raises:
            AltKVError: The child sent this error. It can still be called.
            ChildProcessError: It crashed or ran out of time, and has been stopped.
        """
        if timeout is not None and not self.connection.poll(timeout):
            self.stop()
            raise ChildProcessError(f"it hung: nothing happened for {timeout:g} s")
        try:
            answer = self.connection.recv()
        except (EOFError, OSError):
            status = self.wait()
            how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            raise ChildProcessError(f"the process crashed with {how}") from None
        if isinstance(answer, AltKVError):
            raise answer
        return answer

    def wait(self) -> int:
        """Return the exit status of a child that is ending: negative for a signal."""
        self._process.join(EXIT_SECONDS)
        self.stop()
        return self._process.exitcode or 0

    def kill(self) -> None:
        """Kill the child and all that it started, without waiting."""
        if self._process.is_alive():
            _kill_descendants(self._process.pid)
            self._process.kill()

    def stop(self) -> None:
        """Kill the child and all that it started, and wait until it has gone."""
        self.kill()
        self._process.join()


def answer_calls(parent: Connection, target: object) -> None:
    """In a child, answer `Child.call` with `target`'s methods until the parent goes away.

    An `AltKVError` is sent to the parent. Any other exception passes to the caller.
    """
    while True:
        method, *arguments = parent.recv()
        try:
            parent.send(getattr(target, method)(*arguments))
        except AltKVError as error:  # as a class that the parent is sure to have
            kind = TransferError if isinstance(error, TransferError) else AltKVError
            parent.send(kind(str(error), cause=error.cause))


_STARTING = threading.Lock()


@contextlib.contextmanager
def _main_hidden() -> Iterator[None]:
    """Hide the user's script, which multiprocessing would run again in each child."""
    with _STARTING:
        main = sys.modules["__main__"]
        sys.modules["__main__"] = ModuleType("__main__")
        try:
            yield
        finally:
            sys.modules["__main__"] = main


def _start_fork_server() -> None:
    """Start it with Ctrl-C blocked, so that none reaches a child before `_main` has begun."""
    resource_tracker.ensure_running()  # first, as starting this one unblocks it
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _kill_descendants(pid: int | None) -> None:
    """Kill what a process started, such as the compiler of a kernel under test."""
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
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        _kill_descendants(os.getpid())
        os._exit(1)
