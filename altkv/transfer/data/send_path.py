"""The sender's end of the data path: pack into staging, write, and end the writes in doubt."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import msgspec

from altkv.backends import Pending
from altkv.backends.tracking import all_of
from altkv.errors import AltKVError, TransferError
from altkv.transfer.data.agents import Agents, RankAgent, Write
from altkv.transfer.data.path import (
    CLOSE_SECONDS,
    NotPacked,
    Packed,
    Quiet,
    SendEvent,
    WriteEnded,
    WriteFailed,
)
from altkv.transfer.data.routes import HostRoutes
from altkv.transfer.data.staging import Staging
from altkv.transfer.protocol.handshake import NegotiatedFormat
from altkv.transfer.protocol.messages import StagingInfo
from altkv.transfer.protocol.readers import SubChunk


@dataclass(eq=False)
class InFlight:
    """A sub-chunk in its extent: first being packed, and then being written by `agent`."""

    sub_chunk: SubChunk
    peer: int
    packing: Pending | None  # None once it is done
    deadline: float
    agent: RankAgent
    write: Write | None = None
    may_still_land: bool = False  # it has failed, and only the end of its agent will stop it

    def release_write(self) -> None:
        if self.write:
            self.write.release()
            self.write = None


class StagedSendPath:
    """A `SendPath` through this rank's staging and a transport's agents.

    When a write fails or stalls, new writes go to a new agent, and the old one is closed once its
    other writes have ended. Only then is the extent used again and the peer `Quiet`.

    UCX keeps the socket of a connection that it could not make until the agent ends. So the agent
    is also replaced, at most once in `write_seconds`, after a peer has left with nothing written.

    Args:
        clock: Returns the time in seconds.
        pack_seconds: How long a kernel may take to start and finish.
        write_seconds: How long a write may take.
    """

    def __init__(
        self,
        staging: Staging,
        new_agent: Callable[[], RankAgent],
        routes: HostRoutes,
        clock: Callable[[], float],
        *,
        pack_seconds: float,
        write_seconds: float,
    ) -> None:
        self._staging = staging
        self._agents = Agents(new_agent)
        self._routes = routes
        self._clock = clock
        self._pack_seconds = pack_seconds
        self._write_seconds = write_seconds
        self._receivers: dict[int, StagingInfo] = {}
        self._leaving: set[int] = set()  # disconnected, but not yet quiet
        self._in_flight: list[InFlight] = []
        self._unreached: set[int] = set()  # peers on which no write has landed
        self._replace_at: float | None = None  # when the agent goes, if it may have such a socket

    def connect(self, peer: int, staging: StagingInfo) -> bool:
        if not self._routes.accepts(staging):
            staging = msgspec.structs.replace(staging, host=None)
        self._unreached.add(peer)
        self._agents.current.connect(peer, staging)
        self._receivers[peer] = staging
        return staging.host is not None

    def warm(self, formats: Sequence[NegotiatedFormat]) -> None:
        self._staging.warm(formats, packing=True)

    def send(self, sub_chunk: SubChunk) -> None:
        peer = sub_chunk.peer.number
        ticket = sub_chunk.lease.ticket
        to_host = self._routes.forced or self._receivers[peer].host is not None
        pack = partial(self._staging.pack, to_host=to_host)
        starts = [
            partial(pack, form, extent, slots, seed=form.seed(ticket), first=first)
            for form, extent, slots, first in sub_chunk.moves
        ]
        packing = all_of([each() for each in starts]) if to_host else self._staging.together(starts)
        deadline = self._clock() + self._pack_seconds
        self._in_flight.append(InFlight(sub_chunk, peer, packing, deadline, self._agents.current))

    def disconnect(self, peer: int) -> None:
        self._receivers.pop(peer, None)
        self._leaving.add(peer)
        if peer in self._unreached and self._replace_at is None:
            self._replace_at = self._clock() + self._write_seconds
        for item in self._in_flight:
            if item.peer == peer:
                item.deadline = min(item.deadline, self._clock() + CLOSE_SECONDS)

    def poll(self) -> Iterator[SendEvent]:
        for item in list(self._in_flight):
            if item.packing:
                yield from self._poll_packing(item, item.packing)
            if item.write and not item.packing and not item.may_still_land:
                yield from self._poll_write(item, item.write)
        for agent in self._agents:
            agent.progress()
        if self._replace_at is not None and self._clock() >= self._replace_at:
            self._replace_at = None
            self._agents.retire([self._agents.current])
        if self._leaving or self._agents.retired:
            yield from self._end_writes_in_doubt()
            yield from self._forget_quiet_peers()

    def close(self) -> None:
        # A copy between GPUs runs on without its agent, so writes get a moment to finish.
        deadline = time.monotonic() + CLOSE_SECONDS
        for item in self._in_flight:
            if item.write:
                with contextlib.suppress(TransferError):
                    while not (item.packing or item.write.landed() or time.monotonic() > deadline):
                        time.sleep(1e-4)
                item.release_write()
        self._in_flight.clear()
        self._agents.close_all()
        del self._staging, self._agents

    def _poll_packing(self, item: InFlight, packing: Pending) -> Iterator[SendEvent]:
        if item.write is None and item.peer in self._receivers:
            # The host would otherwise only wait for the kernel.
            sub_chunk = item.sub_chunk
            try:
                item.agent.connect(item.peer, self._receivers[item.peer])
                item.write = item.agent.prepare(sub_chunk.extent, item.peer, sub_chunk.offset)
            except AltKVError as error:
                self._unreached.add(item.peer)
                yield WriteFailed(item.peer, error)
        if not packing.done():
            if self._clock() >= item.deadline and item.peer in self._receivers:
                late = TransferError("a kernel has not finished packing", cause="timeout")
                yield WriteFailed(item.peer, late)
            return
        item.packing = None
        try:
            checksum = packing.checksum()
        except TransferError as error:
            yield NotPacked(item.sub_chunk, error.with_traceback(None))
            yield from self._end(item, landed=False)
            return
        yield Packed(item.sub_chunk, checksum)
        if item.write is None or item.peer not in self._receivers:
            yield from self._end(item, landed=False)
            return
        item.deadline = self._clock() + self._write_seconds
        try:
            item.write.start()
        except TransferError as error:
            item.may_still_land = True
            yield WriteFailed(item.peer, error)

    def _poll_write(self, item: InFlight, write: Write) -> Iterator[SendEvent]:
        try:
            landed = write.landed()
            if not landed and self._clock() >= item.deadline:
                reason = f"a write was not finished after {self._write_seconds:g} s"
                raise TransferError(reason, cause="timeout")
        except TransferError as error:
            item.may_still_land = True
            yield WriteFailed(item.peer, error)
            return
        if landed:
            self._unreached.discard(item.peer)
            yield from self._end(item, landed=True)

    def _end_writes_in_doubt(self) -> Iterator[SendEvent]:
        in_doubt = [item.agent for item in self._in_flight if item.may_still_land]
        self._agents.retire(in_doubt)
        for agent in list(self._agents.retired):
            items = [item for item in self._in_flight if item.agent is agent]
            if all(item.may_still_land for item in items):
                for item in items:
                    item.release_write()
                self._agents.close(agent)
                for item in items:
                    yield from self._end(item, landed=False)

    def _forget_quiet_peers(self) -> Iterator[SendEvent]:
        for peer in self._leaving - {item.peer for item in self._in_flight}:
            for agent in self._agents:
                agent.forget(peer)
            self._leaving.remove(peer)
            self._unreached.discard(peer)
            yield Quiet(peer)

    def _end(self, item: InFlight, *, landed: bool) -> Iterator[SendEvent]:
        self._in_flight.remove(item)
        yield WriteEnded(item.sub_chunk, landed)
        item.release_write()  # afterwards, so that the receiver hears sooner
