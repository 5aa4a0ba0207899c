"""Join the protocol's state to a network and a data path: one driver for each role.

A driver does no I/O of its own, so tests run it on a simulated link, late writes included.
"""

import logging
import secrets
from collections import deque
from collections.abc import Callable
from typing import Protocol

import msgspec

from altkv.backends import Pending
from altkv.errors import AltKVError, TransferError
from altkv.transfer.data.path import (
    NotPacked,
    Outdated,
    Packed,
    Quiet,
    ReceivePath,
    SendPath,
    WriteEnded,
    WriteFailed,
)
from altkv.transfer.pace import Activity
from altkv.transfer.protocol.allocator import StagingAllocator
from altkv.transfer.protocol.grants import Grant
from altkv.transfer.protocol.handshake import NegotiatedFormat, negotiate
from altkv.transfer.protocol.links import Broken, Closed, Event, Links
from altkv.transfer.protocol.messages import (
    HOST_STAGING,
    IDENTITY,
    SCALES,
    Hello,
    Refused,
    Welcome,
    unexpected,
)
from altkv.transfer.protocol.peers import HELLO, RemoteSender
from altkv.transfer.protocol.ranks import RankInfo
from altkv.transfer.protocol.readers import RemoteReceiver, SubChunk
from altkv.transfer.protocol.receive_state import Clearing, ReceiveState
from altkv.transfer.protocol.send_state import SendState

logger = logging.getLogger(__name__)

SILENT_SECONDS = 2.5  # a peer that has said nothing for this long is polled only at each tick


class Driver(Protocol):
    """What the transfer thread runs. No other thread may call it.

    Attributes:
        bytes_moved: The payload so far.
    """

    bytes_moved: int

    def handle(self, peer: int, event: Event) -> None:
        """React to a peer."""

    def advance(self) -> Activity:
        """Move chunks along."""

    def tick(self) -> None:
        """Enforce deadlines."""

    def change_scales(self, scales: tuple[bytes, ...]) -> None:
        """Take up the cache's new scales, given as in `RankInfo`."""

    def wind_down(self, reason: AltKVError) -> bool:
        """Start no more kernels, and return whether peers still have something to answer."""

    def close(self) -> None:
        """End the data path."""


class SendDriver:
    """The `Driver` of a sender."""

    def __init__(
        self,
        info: RankInfo,
        links: Links,
        path: SendPath,
        allocator: StagingAllocator,
        clock: Callable[[], float],
        lease_seconds: float,
        timeout: float,
    ) -> None:
        self.state = SendState(links.send, allocator, lease_seconds, timeout)
        self.bytes_moved = 0
        self._info = info
        self._links = links
        self._path = path
        self._clock = clock
        self._lease_seconds = float(lease_seconds)
        self._instance = secrets.token_hex(8)
        self._older_peers = _OlderPeers(info, "receiver")
        self._leaving: set[int] = set()  # peers that are kept only until their writes are over
        self._in_flight: set[SubChunk] = set()
        path.warm(_formats_for_a_twin(info))

    def handle(self, peer: int, event: Event) -> None:
        if peer in self._leaving:
            return
        try:
            if isinstance(event, Closed):
                self._dismiss(peer)
            elif isinstance(event, Broken):
                self._dismiss(peer, event.error)
            elif peer in self.state.peers:
                self.state.handle(peer, event, self._clock())
            elif isinstance(event, Hello):
                self._greet(peer, event)
            else:
                raise unexpected(event)
        except AltKVError as error:
            self._dismiss(peer, error)

    def advance(self) -> Activity:
        now = self._clock()
        # One at a time, so that on the CPU a chunk is on its way before the next is packed.
        next_one = self.state.next_sub_chunk(now)
        worked = next_one is not None
        if next_one:
            self._in_flight.add(next_one)
            self._path.send(next_one)
        for event in self._path.poll():
            worked = True
            if isinstance(event, Packed):
                self.state.packed(event.sub_chunk, event.checksum)
            elif isinstance(event, NotPacked):
                self.state.not_packed(event.sub_chunk, event.error)
            elif isinstance(event, WriteEnded):
                self._end_write(event)
            elif isinstance(event, WriteFailed):
                self._dismiss(event.peer, event.error)
            else:
                self._leaving.remove(event.peer)
                self._links.drop(event.peer)
        if worked:
            return Activity.WORKED
        for sub_chunk in self._in_flight:
            if not sub_chunk.is_packed or now - sub_chunk.peer.heard_at < SILENT_SECONDS:
                return Activity.WAITING
        return Activity.IDLE

    def tick(self) -> None:
        self.state.tick(self._clock())

    def change_scales(self, scales: tuple[bytes, ...]) -> None:
        self._info = self._info.with_scales(scales)
        for peer in list(self.state.peers.values()):
            if SCALES not in peer.info.features:  # it can learn them only from a `Welcome`
                self._dismiss(peer.number, AltKVError("the sender's fp8 scales have changed"))

    def wind_down(self, reason: AltKVError) -> bool:
        return False

    def close(self) -> None:
        self._path.close()

    def _greet(self, number: int, hello: Hello) -> None:
        receiver = self._info.peer_from(hello)
        staging = hello.staging
        if HOST_STAGING not in receiver.features:
            staging = msgspec.structs.replace(staging, host=None)
        try:
            formats = negotiate(self._info, receiver)
            to_host = bool(formats) and self._path.connect(number, staging)
        except AltKVError as error:
            logger.warning("refused a receiver: %s", str(error))
            self._links.send(number, Refused.of(error))
            formats = ()
        else:
            self._older_peers.warn_of(receiver)
            welcome = self._info.welcome(
                receiver, self._lease_seconds, self._instance, to_host=to_host
            )
            self._links.send(number, welcome)
        peer = RemoteReceiver(number, receiver, formats, self._info.scales, self._clock())
        self.state.add_peer(peer)
        self._links.flush()  # so that both sides compile at once
        self._path.warm(formats)

    def _end_write(self, event: WriteEnded) -> None:
        sub_chunk = event.sub_chunk
        assert event.landed or sub_chunk.peer.gone or sub_chunk.pending.error
        if event.landed:
            self.bytes_moved += sub_chunk.extent.nbytes
        self._in_flight.remove(sub_chunk)
        self.state.ended(sub_chunk)
        self._links.flush()

    def _dismiss(self, peer: int, error: AltKVError | None = None) -> None:
        if peer in self._leaving:
            return
        if error:
            # As text, since a log handler may keep the record, and the error's frames an agent.
            logger.warning("dropped a receiver: %s", str(error))
            self._links.send(peer, Refused.of(error))
        if peer in self.state.peers:
            self.state.remove_peer(peer)
        self._leaving.add(peer)
        self._path.disconnect(peer)


class ReceiveDriver:
    """The `Driver` of a receiver."""

    def __init__(
        self,
        info: RankInfo,
        links: Links,
        path: ReceivePath,
        allocator: StagingAllocator,
        clock: Callable[[], float],
        timeout: float,
    ) -> None:
        self.state = ReceiveState(info, links, path.invite, path.forget, allocator, timeout)
        self.bytes_moved = 0
        self._peers = self.state.peers
        self._links = links
        self._path = path
        self._clock = clock
        self._older_peers = _OlderPeers(info, "sender")
        self._unpacking: deque[tuple[Pending, Grant | Clearing]] = deque()
        path.warm(_formats_for_a_twin(info))

    def handle(self, peer: int, event: Event) -> None:
        sender = self._peers.by_number.get(peer)
        if sender is None:
            return
        if isinstance(event, Closed):
            self._peers.closed(sender, event, self._clock())
            if sender.extents:
                self._path.shut_out(peer)
        elif isinstance(event, Broken):
            self._peers.give_up(sender, event.error)
        else:
            self.state.handle(sender, event, self._clock())
            if isinstance(event, Welcome) and sender.info and not sender.given_up:
                self._older_peers.warn_of(sender.info)
                if sender.formats:
                    self._path.welcomed(peer, str(sender.address), event.instance)
                    self._path.warm(sender.formats)

    def advance(self) -> Activity:
        self._links.flush()  # a sender has more to do with a message than this rank has meanwhile
        worked = bool(self.state.to_unpack)
        if worked:
            item = self.state.to_unpack.popleft()
            if isinstance(item, Grant):
                self._unpacking.append((self._path.unpack(item), item))
            else:
                self._unpacking.append((self._path.clear(item.places), item))
        while self._unpacking and self._unpacking[0][0].done():
            worked = True
            kernel, item = self._unpacking.popleft()
            try:
                checksum = kernel.checksum()
            except TransferError as error:
                self.state.not_unpacked(item, error, self._clock())
                continue
            if isinstance(item, Grant):
                self.bytes_moved += item.extent.nbytes
            self.state.unpacked(item, checksum, self._clock())
        self._path.progress()
        writers = self._due_writers()
        if any(peer.to_host for peer in writers):
            self._path.expect_host_writes()
        if not (self.state.has_requests or self.state.to_unpack or self._unpacking or writers):
            return Activity.DONE
        if worked:
            return Activity.WORKED
        if self._unpacking or any(map(_may_write_over_tcp, writers)):
            return Activity.WAITING
        return Activity.LISTENING if writers else Activity.IDLE

    def tick(self) -> None:
        for event in self._path.tick(self._peers.in_use):
            peer = self._peers.by_number[event.peer]
            if isinstance(event, Outdated):
                self._peers.retire(peer)
            elif isinstance(event, Quiet):
                self._peers.end_quarantine(peer)
        self.state.tick(self._clock())

    def change_scales(self, scales: tuple[bytes, ...]) -> None:
        self.state.change_scales(scales)

    def wind_down(self, reason: AltKVError) -> bool:
        self.state.end_all(reason, self._clock())
        self._path.progress()
        self._path.expect_host_writes()
        # Releases wait behind the `Hello`, so a sender that has not answered that has had none.
        greeting = any(HELLO in peer.unanswered for peer in self._peers.in_use.values())
        return greeting or any(map(self._path.could_outlast_close, self._writers()))

    def close(self) -> None:
        self._unpacking.clear()
        self._path.close(self._writers())

    def _due_writers(self) -> list[RemoteSender]:
        return [
            peer
            for peer in self._peers.in_use.values()
            if peer.extents
            and self._clock() - peer.heard_at < SILENT_SECONDS
            and self.state.expects_write(peer)
        ]

    def _writers(self) -> list[int]:
        return [number for number, peer in self._peers.by_number.items() if peer.extents]


class _OlderPeers:
    """Says once that some peer compares only names."""

    def __init__(self, info: RankInfo, peer_role: str) -> None:
        self._info = info
        self._peer_role = peer_role
        self._has_warned = False

    def warn_of(self, peer: RankInfo) -> None:
        if self._has_warned or IDENTITY in peer.features:
            return
        self._has_warned = True
        fields = ", ".join(self._info.model.facts)
        logger.warning(
            "altkv rank %d has a %s of an older release, which compares only the model's name and "
            "each prompt's digest. Until it is upgraded, these cannot be checked: the contents of "
            "adapters and media, position encoding and the rest of the model's config%s",
            self._info.rank,
            self._peer_role,
            f" ({fields})" if fields else "",
        )


def _may_write_over_tcp(peer: RemoteSender) -> bool:
    """To a GPU, a sender that has host staging and does not use it writes by RDMA or CUDA IPC."""
    return peer.to_host or peer.info is None or HOST_STAGING not in peer.info.features


def _formats_for_a_twin(info: RankInfo) -> tuple[NegotiatedFormat, ...]:
    """Most peers need the same kernels as a rank like this one, so those compile at the start."""
    try:
        return negotiate(info, info)
    except AltKVError:  # the staging may suit only a peer with fewer heads
        return ()
