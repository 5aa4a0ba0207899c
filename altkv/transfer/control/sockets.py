"""Messages over TCP, without blocking. One thread uses a `Network`; any thread may wake it.

Messages do not ride on NIXL's notifications, which have to be polled for. A socket lets an idle
rank sleep, and it closes when its peer dies.
"""

import contextlib
import ipaddress
import itertools
import logging
import selectors
import socket
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from altkv.core.validate import check_int
from altkv.errors import AltKVError, TransferError
from altkv.transfer.control.addresses import Address, is_loopback, resolve
from altkv.transfer.control.auth import Admission
from altkv.transfer.control.connection import Connection
from altkv.transfer.protocol.limits import MAX_CONNECTIONS, MAX_UNSENT_BYTES
from altkv.transfer.protocol.messages import Message, Refused

logger = logging.getLogger(__name__)

FLUSH_BYTES = 1 << 16
STRANGER_SECONDS = 30.0  # for a peer that has connected to be admitted
UNREACHABLE_SECONDS = 30  # of silence from another host's kernel, which answers for a frozen peer


class Broken(NamedTuple):
    """Nothing more that the peer says can be used, but it may still be there."""

    error: AltKVError


class Closed(NamedTuple):
    """The peer has closed the connection, or died, or its host cannot be reached."""

    error: AltKVError


Event: TypeAlias = Message | Broken | Closed


@dataclass
class _Link:
    socket: socket.socket
    connection: Connection
    address: Address  # the peer's
    since: float
    deaf: bool = False  # what arrives is thrown away
    watched: int = 0  # selector events; none once it is closed


class Network:
    """Connections to peers, each known by a number that is never reused.

    To a receiver, a connection that ends means that the sender will write no more. So once a peer
    is admitted, its socket stays open on this side, whatever happens, until `drop` is called.
    """

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._selector = selectors.DefaultSelector()
        self._links: dict[int, _Link] = {}
        self._unflushed: dict[int, _Link] = {}
        self._numbers = itertools.count()
        self._events: deque[tuple[int, Event]] = deque()
        self._listener: socket.socket | None = None
        self._now = 0.0
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        self._selector.register(self._alarm, selectors.EVENT_READ)

    def listen(self, host: str, port: int) -> Address:
        """Accept peers, and return the address that they should use."""
        address = resolve(host, check_int("port", port, 0, 65535))
        try:
            if ipaddress.ip_address(address.ip).is_unspecified:
                raise OSError("peers cannot connect to a wildcard address")
            self._listener = socket.create_server(address, family=address.family, backlog=1024)
        except OSError as error:
            raise AltKVError(
                f"cannot listen on host {host!r}, port {port} ({error}): "
                "give an address of this machine and a free port"
            ) from None
        self._listener.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ)
        return Address(*self._listener.getsockname()[:2])

    def connect(self, address: Address) -> int:
        """Start to connect. Messages may be sent at once; a failure arrives as `Closed`."""
        peer = next(self._numbers)
        if len(self._links) >= MAX_CONNECTIONS:
            self._events.append((peer, Closed(_too_many())))
            return peer
        try:
            connection = Connection(self._admission, address, accepted=False)
            link = self._add(peer, socket.socket(address.family), connection, address)
            with contextlib.suppress(BlockingIOError):
                link.socket.connect(address)
            self._flush(peer, link)
        except OSError as error:
            self._lose(peer, error)
        return peer

    def send(self, peer: int, message: Message) -> None:
        """Queue a message for the next `flush` or `poll`. One to a closed peer is dropped."""
        if not ((link := self._links.get(peer)) and link.watched):
            return
        if link.connection.unsent > MAX_UNSENT_BYTES:
            self._break(peer, link, TransferError("the peer has stopped reading", cause="limit"))
            return
        link.connection.send(message)
        self._unflushed[peer] = link
        if link.connection.unsent > FLUSH_BYTES:
            self._flush(peer, link)

    def flush(self) -> None:
        """Send each peer's messages together, as far as its socket has room. The rest follow."""
        while self._unflushed:
            self._flush(*self._unflushed.popitem())

    def hang_up(self, peer: int) -> None:
        """Say no more, and wait for the peer to close its side. `Closed` then follows."""
        self.flush()
        if link := self._links.get(peer):
            link.deaf = True
            link.connection.outgoing.clear()
            with contextlib.suppress(OSError):
                link.socket.shutdown(socket.SHUT_WR)

    def drop(self, peer: int) -> None:
        self.flush()
        if link := self._links.pop(peer, None):
            self._watch(peer, link, 0)
            link.socket.close()

    def poll(self, timeout: float) -> Iterator[tuple[int, Event]]:
        """Wait for up to `timeout` seconds, and yield what has happened."""
        self.flush()
        for key, events in self._selector.select(0 if self._events else timeout):
            if key.fileobj is self._alarm:
                self._alarm.recv(4096)
            elif self._listener and key.fileobj is self._listener:
                self._accept(self._listener)
            elif link := self._links.get(key.data):
                if events & selectors.EVENT_READ:
                    self._read(key.data, link)
                self._flush(key.data, link)
        while self._events:
            yield self._events.popleft()

    def tick(self, now: float) -> None:
        self._now = now
        for peer in self._strangers():
            if now - self._links[peer].since > STRANGER_SECONDS:
                self.drop(peer)
        if self._listener and self._listener not in self._selector.get_map():
            self._selector.register(self._listener, selectors.EVENT_READ)

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # it is full of wake-ups already, or closed
            self._bell.send(b"\0")

    def close(self) -> None:
        for peer in list(self._links):
            self.drop(peer)
        for other in (self._listener, self._alarm, self._bell, self._selector):
            if other:
                other.close()

    def _strangers(self) -> list[int]:
        return [peer for peer, link in self._links.items() if _is_stranger(link)]

    def _accept(self, listener: socket.socket) -> None:
        try:
            sock, source = listener.accept()
        except OSError:  # perhaps out of descriptors: trying again at once would only spin
            self._selector.unregister(listener)
            return
        peer, own = next(self._numbers), Address(*listener.getsockname()[:2])
        connection = Connection(self._admission, own, accepted=True)
        try:
            link = self._add(peer, sock, connection, Address(*source[:2]))
            self._admission.check_peer(link.address.ip)
            if len(self._links) > MAX_CONNECTIONS:  # strangers must not be able to keep others out
                oldest = self._strangers()[0]
                self._break(oldest, self._links[oldest], _too_many())
        except AltKVError as error:
            self._break(peer, self._links[peer], error)
        except OSError as error:
            self._lose(peer, error)

    def _add(self, peer: int, sock: socket.socket, connection: Connection, far: Address) -> _Link:
        link = self._links[peer] = _Link(sock, connection, far, self._now)
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if not is_loopback(far.ip):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, UNREACHABLE_SECONDS // 3)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, UNREACHABLE_SECONDS // 6)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREACHABLE_SECONDS * 1000)
        self._watch(peer, link, selectors.EVENT_READ)
        return link

    def _watch(self, peer: int, link: _Link, events: int) -> None:
        if events != link.watched:
            if link.watched:
                self._selector.unregister(link.socket)
            if events:
                self._selector.register(link.socket, events, peer)
            link.watched = events

    def _flush(self, peer: int, link: _Link) -> None:
        if not link.watched:
            return
        try:
            if outgoing := link.connection.outgoing:
                del outgoing[: link.socket.send(outgoing)]
        except BlockingIOError:
            pass
        except (BrokenPipeError, ConnectionResetError):
            outgoing.clear()  # reading will find the end, after the peer's last words
        except OSError as error:
            self._lose(peer, error)
            return
        self._watch(peer, link, selectors.EVENT_READ | (selectors.EVENT_WRITE if outgoing else 0))

    def _read(self, peer: int, link: _Link) -> None:
        try:
            if not (data := link.socket.recv(1 << 16)):
                raise OSError("the peer closed it")
            if not link.deaf:
                for message in link.connection.receive(data):
                    self._events.append((peer, message))
        except BlockingIOError:
            pass
        except OSError as error:
            self._lose(peer, error)
        except AltKVError as error:
            self._break(peer, link, error)

    def _break(self, peer: int, link: _Link, error: AltKVError) -> None:
        if _is_stranger(link):
            logger.warning("refused a connection from %s: %s", link.address, error)
            # The header of this answer also tells a peer of another version what is wrong.
            self.send(peer, Refused.of(error))
            self.drop(peer)
        elif not link.deaf:
            link.deaf = True
            self._events.append((peer, Broken(error)))

    def _lose(self, peer: int, error: OSError) -> None:
        link = self._links.get(peer)
        if link and _is_stranger(link):
            self.drop(peer)
            return
        if link:
            self._watch(peer, link, 0)
        lost = TransferError(f"no connection ({error.strerror or error})", cause="disconnected")
        self._events.append((peer, Closed(lost)))


def _is_stranger(link: _Link) -> bool:
    return link.connection.accepted and not link.connection.admitted


def _too_many() -> AltKVError:
    return TransferError(f"the limit is {MAX_CONNECTIONS} connections", cause="limit")
