"""The transfer thread. Each endpoint has one, which owns its sockets, its agents and its state."""

import atexit
import ctypes
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from altkv.errors import AltKVError, TransferError
from altkv.transfer.commands import Command, CommandQueue, RequestFuture
from altkv.transfer.control.sockets import Network
from altkv.transfer.data.path import CLOSE_SECONDS
from altkv.transfer.data.staging import Staging
from altkv.transfer.drivers import Driver
from altkv.transfer.pace import BUSY_SECONDS, TICK_SECONDS, Activity, Clock, Pace
from altkv.transfer.protocol.limits import MAX_REQUESTS
from altkv.transfer.protocol.links import fresh

logger = logging.getLogger(__name__)

AnyDriver = TypeVar("AnyDriver", bound=Driver)


class TransferLoop:
    """Runs a `Driver` on a thread of its own: messages, commands, deadlines and chunks, in turns.

    Other threads reach it only through `submit` and `close`. However it ends, it first waits for
    its kernels, and then fails every future that is unfinished.

    Args:
        role: "Sender" or "Receiver", for messages.
    """

    def __init__(self, role: str, network: Network, staging: Staging) -> None:
        self.clock = Clock()
        self._role = role
        self._network = network
        self._staging = staging
        self._pace = Pace(on_gpu=staging.gpu is not None)
        self._commands = CommandQueue()
        self._futures: set[Future[Any]] = set()
        self._lock = threading.Lock()  # so that nothing is submitted after the stop
        self._stopped: AltKVError | None = None
        self._forked = False
        self._thread: threading.Thread | None = None
        self._driver: Driver | None = None
        _loops.add(self)

    def start(self, make_driver: Callable[[], AnyDriver]) -> AnyDriver:
        """Start the thread, make the driver there, and return it. Raises what that raised."""
        started: Future[AnyDriver] = Future()
        name = f"altkv-{self._role.lower()}"
        self._thread = threading.Thread(
            target=self._run, args=(make_driver, started), name=name, daemon=True
        )
        self._thread.start()
        driver = started.result()
        atexit.register(self.close)
        return driver

    def check_running(self) -> None:
        """Raise `AltKVError` if the thread has stopped, or is in another process."""
        if self._stopped:
            raise AltKVError(f"{self._stopped}: make a new one", cause="closed")

    def check_process(self) -> None:
        """Raise `AltKVError` if the thread is in another process."""
        if self._forked:
            self.check_running()

    def check_room(self, waiting: int) -> None:
        """Raise `AltKVError` if `waiting` requests, or the queued commands, are at the limit."""
        if max(waiting, len(self._commands)) >= MAX_REQUESTS:
            reason = f"{MAX_REQUESTS} requests are waiting, which is the limit: let some end first"
            raise AltKVError(reason, cause="limit")

    def submit(self, command: Command, future: RequestFuture[Any] | None = None) -> None:
        """Queue a command. If the thread stops before it has ended `future`, that fails.

        Raises:
            AltKVError: The thread has stopped, or too many requests are waiting.
        """
        with self._lock:
            self.check_running()
            if future:
                self.check_room(len(self._futures))
                self._futures.add(future)
                future.when_done(self._futures.discard)
            self._commands.put(command)
        self._network.wake()

    def close(self) -> None:
        """Stop the thread, and wait for it unless this is that thread."""
        if self._forked:
            return
        self._stop(f"the {self._role} was closed")
        self._network.wake()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()
        atexit.unregister(self.close)

    def _stop(self, reason: str) -> None:
        with self._lock:
            self._stopped = self._stopped or TransferError(reason, cause="closed")
        self._staging.close()

    def _run(self, make_driver: Callable[[], AnyDriver], started: Future[AnyDriver]) -> None:
        try:
            with self._staging.own_stream():
                driver = self._driver = make_driver()
                started.set_result(driver)
                try:
                    self._take_turns(driver)
                    self._wind_down(driver)
                finally:
                    driver.close()
        except BaseException as error:
            self._stop(f"the {self._role} stopped: {error!r}")
            if started.done():
                logger.exception("the transfer thread stopped")
            else:
                started.set_exception(error)
        finally:
            assert self._stopped is not None
            self._network.close()
            self._commands.take_all()
            _loops.discard(self)
            for future in list(self._futures):
                future.set_exception(fresh(self._stopped))

    def _take_turns(self, driver: Driver) -> None:
        activity = Activity.IDLE
        next_tick = 0.0
        while not self._stopped:
            self._listen(driver, self._pace.rest(activity, fenced=bool(self._commands)))
            now = self.clock.read()
            if self._commands.run_due(now):
                self._pace.note_activity()
            if now >= next_tick:
                self._network.tick(now)
                driver.tick()
                next_tick = now + TICK_SECONDS
            activity = driver.advance()
            self._network.flush()

    def _listen(self, driver: Driver, timeout: float) -> None:
        for peer, event in self._network.poll(timeout):
            driver.handle(peer, event)
            self._pace.note_activity()

    def _wind_down(self, driver: Driver) -> None:
        """Give peers a moment for last words. No kernel starts now, so fences do not matter."""
        assert self._stopped is not None
        for command in self._commands.take_all():
            command.action(self.clock.read())
        deadline = time.monotonic() + CLOSE_SECONDS
        while driver.wind_down(self._stopped) and time.monotonic() < deadline:
            time.sleep(BUSY_SECONDS)
            self._listen(driver, 0)

    def _disown(self) -> None:
        """In a forked child, which has no transfer thread: leave everything to the parent."""
        self._forked = True
        self._lock = threading.Lock()
        reason = f"the {self._role} belongs to the process that this one was forked from"
        self._stopped = TransferError(reason, cause="closed")
        self._network.close_inherited()
        # Never freed, even at exit: NIXL's destructors would end the parent's connections.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._driver))


_loops: weakref.WeakSet[TransferLoop] = weakref.WeakSet()


def _disown_all() -> None:
    for loop in list(_loops):
        loop._disown()
    _loops.clear()


os.register_at_fork(after_in_child=_disown_all)
