"""The interface between the protocol and whatever carries the bytes. It has an end for each role.

A data path starts a chunk, says when it has landed, and makes sure that no write from a peer can
still land. Peers are known by the numbers of their connections. Only the transfer thread calls a
path, and no call waits for a peer.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from altkv.backends import Pending
from altkv.cache.tables import Place
from altkv.errors import AltKVError, TransferError
from altkv.transfer.protocol.grants import Grant
from altkv.transfer.protocol.handshake import NegotiatedFormat
from altkv.transfer.protocol.links import Address
from altkv.transfer.protocol.messages import StagingInfo
from altkv.transfer.protocol.readers import SubChunk

CLOSE_SECONDS = 1.0  # for writes that are under way when either side leaves


class Packed(NamedTuple):
    """The cache is no longer read for this sub-chunk. It is written after this has been handled."""

    sub_chunk: SubChunk
    checksum: int


class NotPacked(NamedTuple):
    """In place of `Packed`: its kernel was given up unstarted, so nothing will be written."""

    sub_chunk: SubChunk
    error: TransferError


class WriteEnded(NamedTuple):
    """The sub-chunk's extent is free. Unless it `landed`, it was not packed or its peer is gone."""

    sub_chunk: SubChunk
    landed: bool


class WriteFailed(NamedTuple):
    """The peer cannot be written to. It must be disconnected before the next event is taken."""

    peer: int
    error: AltKVError


class Outdated(NamedTuple):
    """New requests must use a new connection to this peer. The old one should end when idle."""

    peer: int


class Quiet(NamedTuple):
    """No write to or from this peer can still land, and the path has forgotten it."""

    peer: int


SendEvent: TypeAlias = Packed | NotPacked | WriteEnded | WriteFailed | Quiet
ReceiveEvent: TypeAlias = Outdated | Quiet


class SendPath(Protocol):
    """A sender's end. Each sub-chunk is `Packed` or `NotPacked`, and then always `WriteEnded`."""

    def connect(self, peer: int, staging: StagingInfo) -> bool:
        """Learn how to write to a receiver, and return whether that is to its host staging.

        Raises:
            AltKVError: It cannot be reached.
        """

    def warm(self, formats: Sequence[NegotiatedFormat]) -> None:
        """Compile what chunks in these formats will need."""

    def send(self, sub_chunk: SubChunk) -> None:
        """Start to pack a sub-chunk, and then to write it."""

    def disconnect(self, peer: int) -> None:
        """Start no more writes to a peer, whether or not it was connected. `Quiet` will follow.

        A receiver takes the end of its connection for the end of these writes, so keep that open
        until then.
        """

    def poll(self) -> Iterator[SendEvent]:
        """Move everything along, and yield what has happened. Call it on every turn."""

    def close(self) -> None:
        """End every write, and let go of the cache."""


class ReceivePath(Protocol):
    """A receiver's end."""

    def invite(self, peer: int, address: Address) -> StagingInfo:
        """Return how the sender on a new connection is to write."""

    def welcomed(self, peer: int, address: str, instance: str) -> None:
        """Note that this run of the sender at `address` has accepted the invitation."""

    def warm(self, formats: Sequence[NegotiatedFormat]) -> None:
        """Compile what chunks in these formats will need."""

    def progress(self) -> None:
        """Let writes land. Call it on every turn."""

    def expect_host_writes(self) -> None:
        """Let writes to host staging land too. Call it on every turn while one is due."""

    def unpack(self, grant: Grant) -> Pending:
        """Start to copy a chunk that has landed into the cache."""

    def clear(self, places: Sequence[Place]) -> Pending:
        """Start to zero some places in the cache."""

    def forget(self, peer: int) -> None:
        """Forget a peer that has no extent to write, if that has not been done."""

    def shut_out(self, peer: int) -> None:
        """Stop the writes of a peer whose connection has ended. `Quiet` will follow."""

    def tick(self, in_use: Collection[int]) -> Iterator[ReceiveEvent]:
        """Yield what has happened. Writes from the peers `in_use` must still be able to land."""

    def could_outlast_close(self, peer: int) -> bool:
        """Return whether a write from `peer` could land even after `close`."""

    def close(self, writers: Collection[int]) -> None:
        """Let go of the cache, and of the staging unless one of `writers` could still write it."""
