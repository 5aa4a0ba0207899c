"""The prefill side of a transfer."""

import logging
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from altkv.arguments import cache_slots
from altkv.cache import Cache
from altkv.errors import AltKVError, TransferError, check_int
from altkv.slots import Indices
from altkv.transfer.endpoint import BUSY_SECONDS, Endpoint, check_seconds
from altkv.transfer.handshake import negotiate
from altkv.transfer.messages import (
    Hello,
    Message,
    Pushed,
    Refused,
    StagingInfo,
    Welcome,
    check_name,
)
from altkv.transfer.network import Closed, is_loopback, split_address
from altkv.transfer.sending import Chunk, Offer, Sending
from altkv.transfer.staging import NUM_SLOTS, Pending

logger = logging.getLogger(__name__)

LEASE_SECONDS = 120.0
WRITE_SECONDS = 30.0  # a receiver that takes longer over one chunk is dropped
CLOSE_SECONDS = 2.0  # for writes that are under way at close


class Remote(NamedTuple):
    name: str | None  # of its NIXL agent, if it is ever written to
    staging: StagingInfo


@dataclass
class Job:
    """A chunk in a staging slot: first being packed, then being written."""

    chunk: Chunk
    packed: Pending
    handle: Any = None
    deadline: float = 0.0


class Sender(Endpoint):
    """Serves one rank's cache to the ranks of any receiving engine.

    Args:
        cache: A `PagedCache`, or a `JaxCache`, which moves only during calls to `serve`.
        model: Names the weights. A receiver that gives another name is refused.
        host, port: Where to listen. Port 0 takes a free one.
        staging_bytes: The size of the staging pool: by default 512 MiB on a GPU, 32 on the CPU.
        lease_seconds: How long an offer lasts while nobody reads it.
        backend: The kernels that pack, as in `altkv.reshard`.

    Attributes:
        address: `"host:port"`, for `Receiver.receive`.
    """

    def __init__(
        self,
        cache: Cache[Any],
        *,
        model: str,
        host: str = "127.0.0.1",
        port: int = 0,
        staging_bytes: int | None = None,
        lease_seconds: float = LEASE_SECONDS,
        backend: str | None = None,
    ) -> None:
        check_seconds("lease_seconds", lease_seconds)
        super().__init__(
            cache, model=model, staging_bytes=staging_bytes, backend=backend, patience=lease_seconds
        )
        self._state = Sending(self._network.send, lease_seconds)
        self._remotes: dict[int, Remote] = {}
        self._jobs: dict[int, Job] = {}  # by staging slot
        try:
            self.address = self._network.listen(host, port)
        except AltKVError:
            self._network.close()
            raise
        self._start(loopback_only=is_loopback(split_address(self.address)[0]))

    def offer(
        self, ticket: str, blocks: Indices, num_tokens: int, *, digest: str = ""
    ) -> Future[None]:
        """Make a request's first `num_tokens` tokens available. Call it on every rank.

        Leave the blocks alone until the future is done. It succeeds when every rank of the
        receiving engine has released the ticket, and fails if the lease ends first.

        Args:
            ticket: A new, unguessable name for the request, the same on every rank.
            digest: Identifies what was computed. A receiver must present the same one.
        """
        check_name("ticket", ticket)
        check_name("digest", digest)
        tokens = range(check_int("num_tokens", num_tokens, 0, 1 << 40))
        slots = cache_slots("blocks", self._cache, blocks, tokens, distinct=False)
        offer = Offer(slots, digest, Future())
        self._submit(offer.future, lambda now: self._state.offer(ticket, offer, now))
        return offer.future

    def _handle(self, peer: int, event: Message | Closed, now: float) -> None:
        try:
            if isinstance(event, Closed):
                self._forget(peer)
            elif peer in self._remotes:
                self._state.handle(peer, event, now)
            elif isinstance(event, Hello):
                self._greet(peer, event)
            else:
                raise AltKVError(f"the peer began with {type(event).__name__}, not Hello")
        except AltKVError as error:
            self._drop(peer, error)

    def _greet(self, peer: int, hello: Hello) -> None:
        wire = name = None
        try:
            if agreed := negotiate(self._side, hello.side):
                wire, name = agreed, self._agent.meet(hello.staging)
        except AltKVError as error:
            logger.warning("refused a receiver: %s", error)
            self._network.send(peer, Refused(str(error)))
        else:
            self._network.send(peer, Welcome(self._side))
        self._remotes[peer] = Remote(name, hello.staging)
        self._state.add_peer(peer, hello.side, wire, len(hello.staging.addresses))

    def _drop(self, peer: int, error: AltKVError) -> None:
        logger.warning("dropped a receiver: %s", error)
        self._network.send(peer, Refused(str(error)))
        self._forget(peer)
        self._network.drop(peer, error)

    def _forget(self, peer: int) -> None:
        if (remote := self._remotes.pop(peer, None)) is None:
            return
        self._state.remove_peer(peer)
        for slot, job in list(self._jobs.items()):
            if job.chunk.peer == peer and job.handle is not None:
                self._agent.release(self._jobs.pop(slot).handle)
        # A receiver that reconnects, or that knows this rank by two addresses, has one name.
        if remote.name and all(other.name != remote.name for other in self._remotes.values()):
            self._agent.forget(remote.name)

    def _advance(self, now: float) -> bool:
        for slot in range(NUM_SLOTS):
            if slot not in self._jobs and (chunk := self._state.next_chunk(now)):
                self._jobs[slot] = Job(chunk, self._staging.pack(chunk.wire, slot, chunk.slots))
            if job := self._jobs.get(slot):
                try:
                    self._advance_job(slot, job, now)
                except TransferError as error:
                    # The write may have begun, so only closing the connection is a true answer.
                    self._drop(job.chunk.peer, error)
                    self._jobs.pop(slot, None)
        return bool(self._jobs) or self._state.has_pulls

    def _advance_job(self, slot: int, job: Job, now: float) -> None:
        chunk = job.chunk
        if job.handle is None:
            if not job.packed.passed():
                return
            self._state.packed(chunk)
            if (remote := self._remotes.get(chunk.peer)) is None or remote.name is None:
                del self._jobs[slot]
                return
            size = len(chunk.slots) * chunk.wire.token_bytes
            job.handle = self._agent.write(slot, size, remote.name, remote.staging, chunk.pull.slot)
            job.deadline = time.monotonic() + WRITE_SECONDS
        if self._agent.finished(job.handle):
            self._agent.release(self._jobs.pop(slot).handle)
            self._network.send(chunk.peer, Pushed(chunk.pull.slot))
        elif now >= job.deadline:
            raise TransferError(f"a write was not finished after {WRITE_SECONDS:g} s")

    def _tick(self, now: float) -> None:
        self._state.tick(now)

    def _disconnect(self) -> None:
        """Receivers take a closed connection to mean that no write is coming, so wait for them."""
        deadline = time.monotonic() + CLOSE_SECONDS
        for job in self._jobs.values():
            try:
                while job.handle and not self._agent.finished(job.handle):
                    if time.monotonic() >= deadline:
                        break
                    time.sleep(BUSY_SECONDS)
            except TransferError:
                continue
        for peer in list(self._remotes):
            self._forget(peer)
        super()._disconnect()
