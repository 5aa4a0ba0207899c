"""Messages over TCP, without blocking. One thread uses a `Network`; any thread may wake it.

Messages do not ride on NIXL's notifications, which have to be polled for. A socket lets an idle
rank sleep, and it closes when its peer dies.
"""

import contextlib
import ipaddress
import itertools
import selectors
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from altkv.errors import AltKVError, TransferError, check_int
from altkv.transfer.messages import Message, Refused, frame, take_message


class Closed(NamedTuple):
    """The last event of every connection."""

    error: AltKVError


@dataclass
class _Connection:
    socket: socket.socket
    incoming: bytearray = field(default_factory=bytearray)
    outgoing: bytearray = field(default_factory=bytearray)


class Network:
    """Connections to peers, each known by a number that is never reused."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._connections: dict[int, _Connection] = {}
        self._numbers = itertools.count()
        self._closed: list[tuple[int, Closed]] = []
        self._listener: socket.socket | None = None
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        self._selector.register(self._alarm, selectors.EVENT_READ)

    def listen(self, host: str, port: int) -> str:
        """Accept peers, and return the address that they should use."""
        port = check_int("port", port, 0, 65535)
        try:
            family, address = _resolve(host, port)
            if ipaddress.ip_address(address[0]).is_unspecified:
                raise OSError("peers cannot connect to a wildcard address")
            self._listener = socket.create_server(address, family=family, backlog=1024)
        except OSError as error:
            raise AltKVError(
                f"cannot listen on host {host!r}, port {port} ({error}): "
                "give an address of this machine and a free port"
            ) from None
        self._listener.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ)
        host, port = self._listener.getsockname()[:2]
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def connect(self, address: str) -> int:
        """Start to connect. Messages may be sent at once; a failure arrives as `Closed`."""
        peer = next(self._numbers)
        try:
            family, target = _resolve(*split_address(address))
            self._add(peer, socket.socket(family))
            with contextlib.suppress(BlockingIOError):
                self._connections[peer].socket.connect(target)
        except OSError as error:
            self._lose(peer, error)
        return peer

    def send(self, peer: int, message: Message) -> None:
        """Send now, or as soon as the socket has room. Messages to a closed peer are dropped."""
        if connection := self._connections.get(peer):
            connection.outgoing += frame(message)
            self._flush(peer, connection)

    def drop(self, peer: int, error: AltKVError) -> None:
        if connection := self._connections.pop(peer, None):
            self._selector.unregister(connection.socket)
            connection.socket.close()
        self._closed.append((peer, Closed(error)))

    def poll(self, timeout: float) -> Iterator[tuple[int, Message | Closed]]:
        """Wait for up to `timeout` seconds, and yield what has happened."""
        for key, events in self._selector.select(0 if self._closed else timeout):
            if key.fileobj is self._alarm:
                self._alarm.recv(4096)
            elif self._listener and key.fileobj is self._listener:
                with contextlib.suppress(OSError):
                    self._add(next(self._numbers), self._listener.accept()[0])
            else:
                if events & selectors.EVENT_WRITE and key.data in self._connections:
                    self._flush(key.data, self._connections[key.data])
                if events & selectors.EVENT_READ and key.data in self._connections:
                    yield from self._read(key.data, self._connections[key.data])
        while self._closed:
            yield self._closed.pop(0)

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # it is full of wake-ups already, or closed
            self._bell.send(b"\0")

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            assert isinstance(key.fileobj, socket.socket)
            key.fileobj.close()
        self._connections.clear()
        self._bell.close()
        self._selector.close()

    def _add(self, peer: int, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connections[peer] = _Connection(sock)
        self._selector.register(sock, selectors.EVENT_READ, peer)

    def _flush(self, peer: int, connection: _Connection) -> None:
        try:
            with contextlib.suppress(BlockingIOError):
                del connection.outgoing[: connection.socket.send(connection.outgoing)]
        except OSError as error:
            self._lose(peer, error)
            return
        writing = selectors.EVENT_WRITE if connection.outgoing else 0
        self._selector.modify(connection.socket, selectors.EVENT_READ | writing, peer)

    def _read(self, peer: int, connection: _Connection) -> Iterator[tuple[int, Message]]:
        try:
            if not (data := connection.socket.recv(1 << 16)):
                raise OSError("the peer closed it")
            connection.incoming += data
            while peer in self._connections and (message := take_message(connection.incoming)):
                yield peer, message
        except BlockingIOError:
            pass
        except OSError as error:
            self._lose(peer, error)
        except AltKVError as error:
            # The header of this answer also tells a peer of another version what is wrong.
            self.send(peer, Refused(str(error)))
            self.drop(peer, error)

    def _lose(self, peer: int, error: OSError) -> None:
        self.drop(peer, TransferError(f"no connection ({error.strerror or error})"))


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":") if isinstance(address, str) else ("", "", "")
    if not (host and port.isdecimal() and len(port) <= 5 and 0 < int(port) < 65536):
        raise AltKVError(
            f"an address reads 'host:port', as Sender.address does, not {address!r:.80}"
        )
    return host.strip("[]"), int(port)


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple[str, int]]:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (TypeError, ValueError) as error:
        raise OSError(f"not a host name: {error}") from None
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, (str(address[0]), port)
