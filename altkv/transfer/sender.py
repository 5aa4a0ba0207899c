"""The prefill side of a transfer."""

import contextlib
import logging
import secrets
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from altkv.cache.base import SectionedCache
from altkv.cache.tables import Blocks
from altkv.core.validate import MAX_REQUEST_TOKENS, check_int
from altkv.errors import AltKVError, TransferError
from altkv.transfer.control.addresses import is_loopback
from altkv.transfer.control.sockets import Broken, Closed, Event
from altkv.transfer.data.memory import StagingMemory
from altkv.transfer.data.nixl import Agent
from altkv.transfer.data.staging import Pending
from altkv.transfer.loop import (
    CLOSE_SECONDS,
    QUIET_SECONDS,
    TIMEOUT_SECONDS,
    Endpoint,
    check_seconds,
)
from altkv.transfer.pace import BUSY_SECONDS
from altkv.transfer.protocol.handshake import negotiate
from altkv.transfer.protocol.leases import Offer
from altkv.transfer.protocol.messages import (
    Hello,
    Refused,
    StagingInfo,
    Welcome,
    check_name,
    unexpected,
)
from altkv.transfer.protocol.send_state import Load, SendState

logger = logging.getLogger(__name__)

LEASE_SECONDS = 120.0


@dataclass(eq=False)
class Job:
    """A load in its staging slot: first being packed, then being written."""

    load: Load
    packing: Pending
    deadline: float
    agent: Agent | None = None
    handle: Any = None
    doubtful: bool = False  # only the end of its agent can tell that its write is over


class Sender(Endpoint):
    """Serves one rank's cache to the ranks of any receiving engine.

    Args:
        cache: Any kind. A `JaxCache` moves only during calls to `serve`.
        model: Names the weights. A receiver that gives another name is refused.
        host, port: Where to listen. Port 0 takes a free one.
        staging_bytes: The size of the staging pool: by default 512 MiB on a GPU, 32 on the CPU.
        lease_seconds: How long an offer lasts with no word from a receiver.
        timeout_seconds: A receiver that takes this long over one write is dropped.
        backend: The kernels that pack, as in `altkv.reshard`.
        checksum: Whether chunks are checksummed. They are unless both sides say no.
        secret: If given, only receivers with the same one are admitted.
        allowed_peers: If given, the IP addresses and networks that receivers may connect from.

    Attributes:
        address: `"host:port"`, for `Receiver.receive`.
    """

    _packs = True

    def __init__(
        self,
        cache: SectionedCache,
        *,
        model: str,
        host: str = "127.0.0.1",
        port: int = 0,
        staging_bytes: int | StagingMemory | None = None,
        lease_seconds: float = LEASE_SECONDS,
        timeout_seconds: float = TIMEOUT_SECONDS,
        backend: str | None = None,
        checksum: bool = True,
        secret: str | None = None,
        allowed_peers: Sequence[str] | None = None,
    ) -> None:
        self._lease_seconds = check_seconds("lease_seconds", lease_seconds)
        self._timeout = check_seconds("timeout_seconds", timeout_seconds)
        super().__init__(
            cache,
            model=model,
            staging_bytes=staging_bytes,
            backend=backend,
            patience=lease_seconds,
            checksum=checksum,
            secret=secret,
            allowed_peers=allowed_peers,
        )
        self._state = SendState(self._network.send, self._pool, lease_seconds)
        self._instance = secrets.token_hex(8)
        self._remotes: dict[int, StagingInfo] = {}
        self._leaving: set[int] = set()  # peers that are kept only until their writes are over
        self._jobs: list[Job] = []
        try:
            address = self._network.listen(host, port)
        except AltKVError:
            self._network.close()
            raise
        self.address = str(address)
        self._start(loopback_only=is_loopback(address.ip))

    def offer(
        self, ticket: str, blocks: Blocks, num_tokens: int, *, digest: str = ""
    ) -> Future[None]:
        """Make a request's first `num_tokens` tokens available. Call it on every rank.

        Leave the blocks alone until the future is done. It succeeds when every rank of the
        receiving engine has released the ticket, and fails if the lease ends first.

        Args:
            ticket: A new, unguessable name for the request, the same on every rank.
            blocks: The request's block table from token 0, or for a `MixedCache` each group's.
            digest: Identifies what was computed. A receiver must present the same one.
        """
        check_name("ticket", ticket)
        check_name("digest", digest)
        tokens = range(check_int("num_tokens", num_tokens, 0, MAX_REQUEST_TOKENS))
        offer = Offer(self._tables(blocks, tokens, written=False), len(tokens), digest, Future())
        self._submit(lambda now: self._state.offer(ticket, offer, now), offer.future, fenced=True)
        return offer.future

    def abort(self, ticket: str) -> None:
        """Withdraw an offer if it still stands. Its future fails once no kernel reads it."""
        check_name("ticket", ticket)
        self._submit(lambda now: self._state.leases.abort(ticket))

    def _handle(self, peer: int, event: Event, now: float) -> None:
        if peer in self._leaving:
            return
        try:
            if isinstance(event, Closed):
                self._dismiss(peer)
            elif isinstance(event, Broken):
                self._dismiss(peer, event.error)
            elif peer in self._remotes:
                self._state.handle(peer, event, now)
            elif isinstance(event, Hello):
                self._greet(peer, event, now)
            else:
                raise unexpected(event)
        except AltKVError as error:
            self._dismiss(peer, error)

    def _greet(self, peer: int, hello: Hello, now: float) -> None:
        try:
            if wires := negotiate(self._side, hello.side):
                self._agents.current.meet(peer, hello.staging)
            self._network.send(
                peer, Welcome(self._side, float(self._lease_seconds), self._instance)
            )
        except AltKVError as error:
            logger.warning("refused a receiver: %s", error)
            self._network.send(peer, Refused.of(error))
            wires = ()
        self._remotes[peer] = hello.staging
        self._state.add_peer(peer, hello.side, wires, now)
        self._network.flush()  # so that both sides compile at once
        self._staging.warm(wires, packing=True)

    def _dismiss(self, peer: int, error: AltKVError | None = None) -> None:
        if peer in self._leaving:
            return
        if error:
            logger.warning("dropped a receiver: %s", str(error))  # its frames hold an agent
            self._network.send(peer, Refused.of(error))
        if self._remotes.pop(peer, None):
            self._state.remove_peer(peer)
        self._leaving.add(peer)
        for job in self._jobs:
            if job.load.peer.number == peer:
                job.deadline = min(job.deadline, self._clock.read() + CLOSE_SECONDS)

    def _advance(self, now: float) -> bool:
        # One at a time, so that on the CPU a chunk is on its way before the next is packed.
        if load := self._state.next_load(now):
            packing = self._staging.pack(
                load.wire, load.slot, load.slots, seed=load.seed, first=load.tokens.start
            )
            self._jobs.append(Job(load, packing, now + self._lease_seconds + self._timeout))
            self._pace.stir()
        for job in [job for job in self._jobs if not job.doubtful]:
            try:
                self._advance_job(job, self._clock.read())
            except AltKVError as error:
                if job.agent is None and not isinstance(error, TransferError):
                    raise  # a kernel's, and no fault of the peer's
                self._dismiss(job.load.peer.number, error)
                job.doubtful = job.agent is not None
        if self._leaving:
            self._tidy()
        moving = (
            job.agent is None or now - job.load.peer.heard < QUIET_SECONDS for job in self._jobs
        )
        return any(moving)

    def _advance_job(self, job: Job, now: float) -> None:
        load, peer = job.load, job.load.peer.number
        if job.agent is None:
            if not job.packing.done():
                if now >= job.deadline:
                    raise TransferError("a kernel has not finished packing", cause="timeout")
                return
            self._state.packed(load, job.packing.checksum())
            if peer not in self._remotes:
                self._end(job)
                return
            job.agent, job.deadline = self._agents.current, now + self._timeout
            job.handle = job.agent.write(load.slot, peer, self._remotes[peer], load.offset)
            self._pace.stir()
        if job.agent.finished(job.handle):
            self._bytes_moved += load.slot.stop - load.slot.start
            self._end(job)
        elif now >= job.deadline:
            reason = f"a write was not finished after {self._timeout:g} s"
            raise TransferError(reason, cause="timeout")

    def _end(self, job: Job) -> None:
        if job.agent and job.handle:
            job.agent.release(job.handle)
        job.handle = None  # it refers to its agent, which must be able to end
        self._jobs.remove(job)
        self._state.ended(job.load)
        self._pace.stir()

    def _tidy(self) -> None:
        """End the writes that are in doubt, and only then the connections that they belong to."""
        self._agents.retire([job.agent for job in self._jobs if job.doubtful and job.agent])
        for agent in list(self._agents.retired):
            jobs = [job for job in self._jobs if job.agent is agent]
            if all(job.doubtful for job in jobs):
                for job in jobs:
                    self._end(job)
                self._agents.close(agent)
        for peer in self._leaving - {job.load.peer.number for job in self._jobs}:
            for agent in self._agents:
                agent.forget(peer)
            self._network.drop(peer)
            self._leaving.remove(peer)

    def _tick(self, now: float) -> None:
        self._state.tick(now)

    def _disconnect(self) -> None:
        """A copy between GPUs runs on without its agent, so writes get a moment to finish."""
        deadline = time.monotonic() + CLOSE_SECONDS
        for job in self._jobs:
            if job.agent and job.handle:
                with contextlib.suppress(TransferError):
                    while not job.agent.finished(job.handle) and time.monotonic() < deadline:
                        time.sleep(BUSY_SECONDS)
                job.agent.release(job.handle)
                job.handle = None
        super()._disconnect()
