"""What crosses between a caller's thread and the transfer thread: commands, and futures."""

import itertools
import logging
import os
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, Self, TypeVar

from altkv.backends import Pending
from altkv.errors import AltKVError

logger = logging.getLogger(__name__)

FENCES_PER_TURN = 64  # so that a turn stays short however many tickets wait for the GPU

Result = TypeVar("Result")


class Command(NamedTuple):
    """Something for the transfer thread to do.

    Attributes:
        ticket: The request that it is about, if any.
        fence: GPU work that must be done first, if any.
        action: Takes the time.
    """

    ticket: str | None
    fence: Pending | None
    action: Callable[[float], None]


class CommandQueue:
    """Commands in the order given, except that only those of its own ticket wait behind a fence.

    Any thread may `put`. The rest is for the transfer thread.
    """

    def __init__(self) -> None:
        self._new: deque[Command] = deque()
        self._blocked: OrderedDict[str | None, deque[Command]] = OrderedDict()
        self._blocked_count = 0

    def __len__(self) -> int:
        return len(self._new) + self._blocked_count

    def put(self, command: Command) -> None:
        self._new.append(command)

    def run_due(self, now: float) -> bool:
        """Run the commands that no fence holds back, and return whether there were any."""
        ran = False
        if self._blocked:
            for ticket in list(itertools.islice(self._blocked, FENCES_PER_TURN)):
                ran |= self._run_blocked(ticket, now)
        while self._new:
            command = self._new.popleft()
            if command.ticket in self._blocked or not _is_due(command):
                self._blocked.setdefault(command.ticket, deque()).append(command)
                self._blocked_count += 1
            else:
                command.action(now)
                ran = True
        return ran

    def take_all(self) -> list[Command]:
        """Remove and return every command, those of each ticket in order."""
        commands = [*itertools.chain(*self._blocked.values()), *self._new]
        self._blocked.clear()
        self._blocked_count = 0
        self._new.clear()
        return commands

    def _run_blocked(self, ticket: str | None, now: float) -> bool:
        commands = self._blocked[ticket]
        ran = False
        while commands and _is_due(commands[0]):
            self._blocked_count -= 1
            commands.popleft().action(now)
            ran = True
        if commands:
            self._blocked.move_to_end(ticket)
        else:
            del self._blocked[ticket]
        return ran


def _is_due(command: Command) -> bool:
    return command.fence is None or command.fence.done()


class RequestFuture(Future[Result]):
    """The future of an offer or a receive. It cannot be cancelled: `abort` ends a request.

    Its callbacks run on the transfer thread, which all other requests need. So whatever one raises
    is only logged, `SystemExit` included.
    """

    def __init__(self) -> None:
        super().__init__()
        self._pid = os.getpid()
        self.set_running_or_notify_cancel()

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        def guarded(future: Future[Result]) -> None:
            try:
                fn(future)  # type: ignore[arg-type]
            except BaseException:
                logger.exception("a request's done-callback raised an error")

        if self.done():  # it runs here and now, on the caller's thread
            super().add_done_callback(fn)  # type: ignore[arg-type]
        else:
            super().add_done_callback(guarded)

    def when_done(self, callback: Callable[[Future[Result]], object]) -> None:
        """Add one of altkv's own callbacks, which need no guard."""
        super().add_done_callback(callback)

    def result(self, timeout: float | None = None) -> Result:
        self._check_process()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check_process()
        return super().exception(timeout)

    def _check_process(self) -> None:
        if os.getpid() != self._pid and not self.done():
            reason = "this request belongs to the process that this one was forked from: wait there"
            raise AltKVError(reason, cause="closed")
