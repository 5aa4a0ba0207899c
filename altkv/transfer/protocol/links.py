"""What the protocol needs of a network. `control.sockets` provides it, and tests simulate it."""

from typing import NamedTuple, Protocol, TypeAlias

from altkv.errors import AltKVError
from altkv.transfer.protocol.messages import Message


class Address(NamedTuple):
    """Where a sender listens."""

    ip: str
    port: int

    def __str__(self) -> str:
        return f"[{self.ip}]:{self.port}" if ":" in self.ip else f"{self.ip}:{self.port}"


class Broken(NamedTuple):
    """Nothing more that the peer says can be used, but it may still be there."""

    error: AltKVError


class Closed(NamedTuple):
    """The peer has closed the connection, or died, or its host cannot be reached."""

    error: AltKVError
    timed_out: bool = False  # whether that took the kernel's whole patience to find out


Event: TypeAlias = Message | Broken | Closed


class Links(Protocol):
    """Connections to peers, each known by a number that is never reused. No call blocks."""

    def connect(self, address: Address) -> int:
        """Start to connect. Messages may be sent at once, and a failure arrives as `Closed`."""

    def send(self, peer: int, message: Message) -> None:
        """Queue a message. One to a closed peer is dropped."""

    def flush(self) -> None:
        """Send what is queued now, before some slow work."""

    def hang_up(self, peer: int) -> None:
        """Say no more, and wait for the peer to close its side. `Closed` then follows."""

    def drop(self, peer: int) -> None:
        """Close the connection and forget it."""


def fresh(error: AltKVError) -> AltKVError:
    """Return a copy of `error` to keep or to give to a future.

    An exception that has been raised refers to every frame on the stack, and so to the cache.
    """
    return type(error)(*error.args, cause=error.cause)
