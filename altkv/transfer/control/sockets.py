"""Messages over TCP, without blocking.

Messages do not ride on NIXL's notifications, which have to be polled for. A socket lets an idle
rank sleep, and it closes when its peer dies.
"""

import contextlib
import errno
import ipaddress
import itertools
import logging
import resource
import selectors
import socket
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from altkv.core.validate import check_int
from altkv.errors import AltKVError, TransferError
from altkv.transfer.control.addresses import family_of, is_loopback, resolve
from altkv.transfer.control.auth import Admission
from altkv.transfer.control.connection import Connection
from altkv.transfer.protocol.deadlines import Deadlines
from altkv.transfer.protocol.limits import MAX_CONNECTIONS, MAX_UNSENT_BYTES
from altkv.transfer.protocol.links import Address, Broken, Closed, Event, fresh
from altkv.transfer.protocol.messages import Message, Refused

logger = logging.getLogger(__name__)

FLUSH_BYTES = 1 << 16
STRANGER_SECONDS = 30.0  # for a peer that has connected to be admitted
UNREACHABLE_SECONDS = 30  # of silence from another host's kernel, which answers for a frozen peer


@dataclass
class _Link:
    socket: socket.socket
    connection: Connection
    address: Address  # the peer's
    discarding: bool = False  # what arrives is thrown away
    watched: int = 0  # selector events; none once it is closed


class Network:
    """The `Links` of a real endpoint. The transfer thread uses it, and any thread may `wake` it.

    To a receiver, a connection that ends means that the sender will write no more. So once a peer
    is admitted, its socket stays open on this side, whatever happens, until `drop` is called.
    """

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._selector = selectors.DefaultSelector()
        self._links: dict[int, _Link] = {}
        self._unflushed: dict[int, _Link] = {}
        self._strangers: Deadlines[int] = Deadlines(STRANGER_SECONDS)  # accepted, but not admitted
        self._numbers = itertools.count()
        self._events: deque[tuple[int, Event]] = deque()
        self._listener: socket.socket | None = None
        self._now = 0.0
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._selector.register(self._wake_reader, selectors.EVENT_READ)

    def listen(self, host: str, port: int) -> Address:
        """Accept peers, and return the address that they should use.

        Raises:
            AltKVError: The host is not this machine's, or the port is taken.
        """
        address = resolve(host, check_int("port", port, 0, 65535))
        try:
            if ipaddress.ip_address(address.ip).is_unspecified:
                raise OSError("peers cannot connect to a wildcard address")
            self._listener = socket.create_server(address, family=family_of(address), backlog=1024)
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
            self._events.append((peer, Closed(_too_many(MAX_CONNECTIONS, "connections"))))
            return peer
        try:
            connection = Connection(self._admission, address, accepted=False)
            link = self._add(peer, socket.socket(family_of(address)), connection, address)
            with contextlib.suppress(BlockingIOError):
                link.socket.connect(address)
            self._flush(peer, link)
        except OSError as error:
            self._lose(peer, error)
        return peer

    def send(self, peer: int, message: Message) -> None:
        """Queue a message for the next `flush` or `poll`. One to a closed peer is dropped."""
        link = self._links.get(peer)
        if not (link and link.watched):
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
            link.discarding = True
            link.connection.outgoing.clear()
            with contextlib.suppress(OSError):
                link.socket.shutdown(socket.SHUT_WR)

    def drop(self, peer: int) -> None:
        """Send what can be sent at once, and close the connection."""
        self.flush()
        self._strangers.stop(peer)
        if link := self._links.pop(peer, None):
            self._watch(peer, link, 0)
            link.socket.close()

    def poll(self, timeout: float) -> Iterator[tuple[int, Event]]:
        """Wait for up to `timeout` seconds, and yield what has happened."""
        self.flush()
        for key, events in self._selector.select(0 if self._events else timeout):
            if key.fileobj is self._wake_reader:
                self._wake_reader.recv(4096)
            elif self._listener and key.fileobj is self._listener:
                self._accept(self._listener)
            elif link := self._links.get(key.data):
                if events & selectors.EVENT_READ:
                    self._read(key.data, link)
                self._flush(key.data, link)
        while self._events:
            yield self._events.popleft()

    def tick(self, now: float) -> None:
        """Drop the peers that were not admitted in time."""
        self._now = now
        for peer in self._strangers.take_expired(now):
            self.drop(peer)
        if self._listener and self._listener not in self._selector.get_map():
            self._selector.register(self._listener, selectors.EVENT_READ)

    def wake(self) -> None:
        """End the wait of `poll`."""
        with contextlib.suppress(OSError):  # it is full of wake-ups already, or closed
            self._wake_writer.send(b"\0")

    def close(self) -> None:
        """Drop every peer, and stop listening."""
        for peer in list(self._links):
            self.drop(peer)
        self._close_own_files()

    def close_inherited(self) -> None:
        """In a forked child, close its copy of each socket, and do nothing that the parent sees.

        The selector is shared with the parent, so nothing may be taken off it.
        """
        for link in self._links.values():
            link.socket.close()
        self._close_own_files()

    def _close_own_files(self) -> None:
        for file in (self._listener, self._wake_reader, self._wake_writer, self._selector):
            if file:
                file.close()

    def _accept(self, listener: socket.socket) -> None:
        try:
            sock, source = listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE) and self._strangers:
                self._evict_stranger(TransferError("the sender is out of files", cause="limit"))
            else:  # trying again before the next tick would only spin
                self._selector.unregister(listener)
            return
        peer = next(self._numbers)
        self._strangers.start(peer, self._now)
        own_address = Address(*listener.getsockname()[:2])
        connection = Connection(self._admission, own_address, accepted=True)
        try:
            link = self._add(peer, sock, connection, Address(*source[:2]))
            self._admission.check_peer(link.address.ip)
        except AltKVError as error:
            self._break(peer, self._links[peer], error)
        except OSError as error:
            self._lose(peer, error)
        # Strangers must not keep others out, nor take the files that UCX and the engine need.
        open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if len(self._links) > MAX_CONNECTIONS and self._strangers:
            self._evict_stranger(_too_many(MAX_CONNECTIONS, "connections"))
        elif len(self._strangers) > open_files // 4:
            self._evict_stranger(_too_many(open_files // 4, "connections that are not admitted"))

    def _evict_stranger(self, error: AltKVError) -> None:
        oldest = self._strangers.oldest()
        self._break(oldest, self._links[oldest], error)

    def _add(self, peer: int, sock: socket.socket, connection: Connection, far: Address) -> _Link:
        link = self._links[peer] = _Link(sock, connection, far)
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
        outgoing = link.connection.outgoing
        try:
            if outgoing:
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
            data = link.socket.recv(1 << 16)
            if not data:
                raise OSError("the peer closed it")
            if not link.discarding:
                for message in link.connection.receive(data):
                    self._events.append((peer, message))
        except BlockingIOError:
            pass
        except OSError as error:
            self._lose(peer, error)
        except AltKVError as error:
            self._break(peer, link, error)
        if link.connection.admitted:
            self._strangers.stop(peer)

    def _break(self, peer: int, link: _Link, error: AltKVError) -> None:
        if _is_stranger(link):
            logger.warning("refused a connection from %s: %s", link.address, str(error))
            # The header of this answer also tells a peer of another version what is wrong.
            self.send(peer, Refused.of(error))
            self.drop(peer)
        elif not link.discarding:
            link.discarding = True
            self._events.append((peer, Broken(fresh(error))))

    def _lose(self, peer: int, error: OSError) -> None:
        link = self._links.get(peer)
        if link and _is_stranger(link):
            self.drop(peer)
            return
        if link:
            self._watch(peer, link, 0)
        lost = TransferError(f"no connection ({error.strerror or error})", cause="disconnected")
        self._events.append((peer, Closed(lost, timed_out=error.errno == errno.ETIMEDOUT)))


def _is_stranger(link: _Link) -> bool:
    return link.connection.accepted and not link.connection.admitted


def _too_many(limit: int, what: str) -> AltKVError:
    return TransferError(f"the limit is {limit} {what}", cause="limit")
