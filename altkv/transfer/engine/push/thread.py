"""The thread that speaks for a scheduler, which may itself be inside a long step."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

import msgspec

from altkv.errors import AltKVError
from altkv.transfer.control.auth import Admission
from altkv.transfer.control.sockets import Network
from altkv.transfer.engine.push.messages import DirectoryMessage
from altkv.transfer.pace import TICK_SECONDS, Clock
from altkv.transfer.protocol.framing import malformed
from altkv.transfer.protocol.links import Broken, Closed, Event, fresh
from altkv.transfer.protocol.messages import Envelope, Refused, unexpected

_decode = msgspec.msgpack.Decoder(DirectoryMessage).decode


class DirectoryThread(ABC):
    """Runs connections to or from a directory. Peers are admitted as they are between ranks.

    A subclass's public methods are for the scheduler's thread, and never block. They `_submit`
    their work to this thread, which runs everything else.
    """

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._network = Network(admission)
        self._actions: deque[Callable[[float], None]] = deque()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="altkv-directory", daemon=True)

    def close(self) -> None:
        """Stop the thread, and hang up on every peer."""
        self._closing = True
        self._network.wake()
        self._thread.join()

    @abstractmethod
    def _handle(self, peer: int, message: DirectoryMessage, now: float) -> None:
        """Act on a message, or raise `AltKVError` to end the connection."""

    @abstractmethod
    def _on_lost(self, peer: int, error: AltKVError, now: float) -> None:
        """Act on the end of a connection. This may come more than once."""

    @abstractmethod
    def _tick(self, now: float) -> None:
        """Enforce deadlines."""

    def _submit(self, action: Callable[[float], None]) -> None:
        self._actions.append(action)
        self._network.wake()

    def _check_running(self) -> None:
        """Requests would otherwise wait for ever."""
        if not self._thread.is_alive():
            raise AltKVError("altkv's directory thread has stopped: see the log", cause="closed")

    def _send(self, peer: int, message: DirectoryMessage) -> None:
        self._network.send(peer, Envelope(msgspec.msgpack.encode(message)))

    def _lose(self, peer: int, error: AltKVError, now: float) -> None:
        self._network.drop(peer)
        self._on_lost(peer, fresh(error), now)

    def _run(self) -> None:
        clock = Clock()
        try:
            while not self._closing:
                events = list(self._network.poll(TICK_SECONDS))
                now = clock.read()
                while self._actions:
                    self._actions.popleft()(now)
                lost = set()
                for peer, event in events:
                    if peer not in lost and not self._take(peer, event, now):
                        lost.add(peer)
                self._network.tick(now)
                self._tick(now)
        finally:
            self._network.close()

    def _take(self, peer: int, event: Event, now: float) -> bool:
        """Act on an event, and return whether its connection goes on."""
        if isinstance(event, Broken | Closed | Refused):
            self._lose(peer, event.error, now)
            return False
        try:
            if not isinstance(event, Envelope):
                raise unexpected(event)
            self._handle(peer, _unwrap(event), now)
        except AltKVError as error:
            self._network.send(peer, Refused.of(error))
            self._lose(peer, error, now)
            return False
        return True


def _unwrap(envelope: Envelope) -> DirectoryMessage:
    try:
        message: DirectoryMessage = _decode(envelope.body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise malformed(error) from None
    return message
