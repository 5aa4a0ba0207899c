"""Agents for host staging. One TCP connection is limited by a core, so several run side by side."""

import operator
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from altkv.core.validate import cdiv
from altkv.errors import AltKVError, TransferError
from altkv.transfer.data.agents import Agent, Write
from altkv.transfer.protocol.allocator import Extent
from altkv.transfer.protocol.links import fresh
from altkv.transfer.protocol.messages import HostStaging, HostTarget, StagingInfo

CONNECTIONS = 4  # by default, for each peer, each with a thread on both sides
MIN_STRIPE_BYTES = 1 << 20
IDLE_SECONDS = 0.05  # between polls while no write is expected
POLL_SECONDS = 0.1  # of polling after each word that a write is expected
EMPTY_TURN_SECONDS = 2e-5  # a turn this short moved nothing, and is followed by as long a sleep

Result = TypeVar("Result")


class AgentThread:
    """Runs one agent on a thread of its own. The transfer thread calls its methods."""

    def __init__(self, new_agent: Callable[[], Agent]) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._writes: dict[Write, Future[None]] = {}
        self._poll_until = 0.0
        self._ended: Future[None] = Future()
        started: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(new_agent, started), name="altkv-host-staging", daemon=True
        )
        self._thread.start()
        started.result()

    def call(self, function: Callable[[Agent], Result]) -> Result:
        """Run `function` on the agent, and wait for its result."""
        result: Future[Result] = Future()

        def job() -> None:
            try:
                result.set_result(function(self._agent))
            except AltKVError as error:
                result.set_exception(fresh(error))

        self._jobs.put(job)
        while True:
            try:
                return result.result(IDLE_SECONDS)
            except TimeoutError:
                self.check()

    def write(self, extent: Extent, peer: int, offset: int) -> Future[None]:
        """Start a write. The future ends when it has landed, or with a `TransferError`."""
        landed: Future[None] = Future()

        def job() -> None:
            try:
                write = self._agent.prepare(extent, peer, offset)
                self._writes[write] = landed
                write.start()
            except TransferError as error:
                landed.set_exception(fresh(error))

        self._jobs.put(job)
        return landed

    def expect_writes(self) -> None:
        """Poll without pause for a while."""
        now = time.monotonic()
        was_idle = now >= self._poll_until
        self._poll_until = now + POLL_SECONDS
        if was_idle:
            self._jobs.put(lambda: None)

    def check(self) -> None:
        """Raise whatever has stopped the thread."""
        if not self._thread.is_alive():
            self._ended.result()

    def close(self) -> None:
        """Close the agent, and wait until that is done."""
        self._jobs.put(None)
        self._thread.join()

    def _run(self, new_agent: Callable[[], Agent], started: Future[None]) -> None:
        try:
            self._agent = new_agent()
        except BaseException as error:
            started.set_exception(error)
            return
        started.set_result(None)
        try:
            while self._take_jobs():
                self._poll()
            self._ended.set_result(None)
        except BaseException as error:
            self._ended.set_exception(error)
        finally:
            while self._writes:
                self._writes.popitem()[0].release()
            self._agent.close()

    def _take_jobs(self) -> bool:
        """Return whether to go on."""
        idle = not self._writes and time.monotonic() >= self._poll_until
        try:
            job = self._jobs.get(timeout=IDLE_SECONDS) if idle else self._jobs.get_nowait()
        except queue.Empty:
            return True
        if job:
            job()
        return job is not None

    def _poll(self) -> None:
        started = time.monotonic()
        self._agent.progress()
        for write, landed in list(self._writes.items()):
            try:
                if not landed.done() and write.landed():
                    landed.set_result(None)
            except TransferError as error:
                landed.set_exception(fresh(error))
            if landed.done():
                del self._writes[write]
                write.release()
        if time.monotonic() - started < EMPTY_TURN_SECONDS:
            time.sleep(EMPTY_TURN_SECONDS)


class StripedWrite:
    """A `Write` whose extent is cut into stripes, one for each connection."""

    def __init__(
        self, threads: Sequence[AgentThread], extent: Extent, peer: int, offset: int
    ) -> None:
        self._threads = threads
        self._extent = extent
        self._peer = peer
        self._offset = offset
        self._stripes: list[Future[None]] = []

    def start(self) -> None:
        whole = self._extent
        size = max(MIN_STRIPE_BYTES, cdiv(whole.nbytes, len(self._threads)))
        for thread, start in zip(self._threads, range(whole.start, whole.stop, size), strict=False):
            stripe = Extent(start, min(start + size, whole.stop), 1, whole.peer)
            offset = self._offset + start - whole.start
            self._stripes.append(thread.write(stripe, self._peer, offset))

    def landed(self) -> bool:
        done = [stripe for stripe in self._stripes if stripe.done()]
        for stripe in done:
            stripe.result()
        return len(done) == len(self._stripes)

    def release(self) -> None:
        """Each thread frees its own stripe, when that ends or the thread does."""


class RoutingAgent:
    """An `Agent` that reaches some peers from the staging itself, and others from host staging.

    Args:
        direct: The agent on the staging itself.
        new_host_agent: Makes an agent on the host staging. None is made until a peer needs it.
        always_from_host: Whether writes leave from host staging whatever they land in.
        connections: How many agents the host staging gets.
    """

    def __init__(
        self,
        direct: Agent,
        new_host_agent: Callable[[], Agent],
        *,
        always_from_host: bool,
        connections: int,
    ) -> None:
        self._connections = connections
        self._direct = direct
        self._new_host_agent = new_host_agent
        self._always_from_host = always_from_host
        self._threads: list[AgentThread] = []
        self._threads_of: dict[int, list[AgentThread]] = {}  # by peer

    def describe(self) -> StagingInfo:
        return self._direct.describe()

    def describe_host(self, *, required: bool) -> HostStaging:
        """Return how a sender can write to this rank's host staging."""
        infos = [thread.call(lambda agent: agent.describe()) for thread in self._start_threads()]
        targets = tuple(HostTarget(info.nixl_metadata, info.address) for info in infos)
        return HostStaging(targets, required)

    def connect(self, peer: int, staging: StagingInfo) -> None:
        if not (staging.host or self._always_from_host):
            self._direct.connect(peer, staging)
            return
        if peer in self._threads_of:
            return
        targets = [staging]
        if staging.host:
            targets = [StagingInfo(t.nixl_metadata, t.address, None) for t in staging.host.targets]
        pairs = list(zip(self._start_threads(), targets, strict=False))
        try:
            for thread, target in pairs:
                thread.call(operator.methodcaller("connect", peer, target))
        except AltKVError:
            self._forget_on([thread for thread, _ in pairs], peer)
            raise
        self._threads_of[peer] = [thread for thread, _ in pairs]

    def forget(self, peer: int) -> None:
        self._direct.forget(peer)
        self._forget_on(self._threads_of.pop(peer, []), peer)

    def prepare(self, extent: Extent, peer: int, offset: int) -> Write:
        if peer in self._threads_of:
            return StripedWrite(self._threads_of[peer], extent, peer, offset)
        return self._direct.prepare(extent, peer, offset)

    def progress(self) -> None:
        self._direct.progress()
        for thread in self._threads:
            thread.check()

    def expect_host_writes(self) -> None:
        """Let writes to host staging land at full speed, for a while."""
        for thread in self._threads:
            thread.expect_writes()

    def close(self) -> None:
        while self._threads:
            self._threads.pop().close()
        self._direct.close()
        del self._new_host_agent  # which refers to the staging, and so to the cache

    def _start_threads(self) -> list[AgentThread]:
        while len(self._threads) < self._connections:
            self._threads.append(AgentThread(self._new_host_agent))
        return self._threads

    @staticmethod
    def _forget_on(threads: Sequence[AgentThread], peer: int) -> None:
        for thread in threads:
            thread.call(lambda agent: agent.forget(peer))
