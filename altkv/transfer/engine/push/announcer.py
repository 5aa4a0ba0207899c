"""Prefill's side of a directory."""

import itertools
import logging
from collections import deque
from functools import partial
from typing import Any

from altkv.errors import AltKVError
from altkv.transfer.control.addresses import resolve
from altkv.transfer.control.auth import Admission
from altkv.transfer.engine.push.directory import Directory
from altkv.transfer.engine.push.messages import (
    Announce,
    DirectoryMessage,
    Offered,
    RequestKey,
    Unwanted,
    Withdraw,
)
from altkv.transfer.engine.push.thread import DirectoryThread
from altkv.transfer.protocol.messages import broken

logger = logging.getLogger(__name__)

_SELF = -1  # the peer's number of the replica that runs the directory


class Announcer(DirectoryThread):
    """Lists a replica's requests in its engine's directory, which the first replica runs.

    Args:
        host, port: The directory's. Where it is run, port 0 takes a free one.
        runs_directory: Whether this replica is the first.
        timeout: How long after one side has given up the other is still told so.

    Attributes:
        address: The directory's.

    Raises:
        AltKVError: It cannot listen there.
    """

    def __init__(
        self, admission: Admission, host: str, port: int, *, runs_directory: bool, timeout: float
    ) -> None:
        super().__init__(admission)
        try:
            self.address = (self._network.listen if runs_directory else resolve)(host, port)
        except AltKVError:
            self._network.close()
            raise
        self._directory = Directory(self._answer, timeout) if runs_directory else None
        self._peer: int | None = None  # the directory, if another replica runs it
        self._numbers = itertools.count()
        self._unwanted: deque[int] = deque()
        self._thread.start()

    def announce(self, key: RequestKey) -> int:
        """List a request that has arrived, and return its number. `withdraw` must follow."""
        number = next(self._numbers)
        self._submit(partial(self._tell, Announce(number, key)))
        return number

    def offer(self, number: int, params: dict[str, Any] | None) -> None:
        """Give a request's ticket, as `write_params` does. None takes it back, if that can be."""
        self._submit(partial(self._tell, Offered(number, params)))

    def withdraw(self, number: int, reason: str) -> None:
        """End a listing. `reason` says what went wrong, if anything did."""
        self._submit(partial(self._tell, Withdraw(number, reason)))

    def take_unwanted(self) -> list[int]:
        """Return the requests that decode has given up since the last call."""
        self._check_running()
        return [self._unwanted.popleft() for _ in range(len(self._unwanted))]

    def _tell(self, message: DirectoryMessage, now: float) -> None:
        if self._directory is None:
            if self._peer is None:
                self._peer = self._network.connect(self.address)
            self._send(self._peer, message)
            return
        try:
            self._directory.handle(_SELF, message, now)
        except AltKVError as error:
            logger.error("altkv could not announce a request: %s", error)

    def _answer(self, peer: int, message: DirectoryMessage) -> None:
        if peer == _SELF:
            self._hear(message)
        else:
            self._send(peer, message)

    def _hear(self, message: DirectoryMessage) -> None:
        if not isinstance(message, Unwanted):
            raise broken(f"sent a prefill engine a {type(message).__name__}")
        self._unwanted.append(message.number)

    def _handle(self, peer: int, message: DirectoryMessage, now: float) -> None:
        if self._directory is None:
            self._hear(message)
        else:
            self._directory.handle(peer, message, now)

    def _on_lost(self, peer: int, error: AltKVError, now: float) -> None:
        if self._directory is not None:
            self._directory.remove_peer(peer, now)
        elif peer == self._peer:
            self._peer = None
            logger.error(
                "altkv could not announce requests to the first data-parallel replica, at %s: %s",
                self.address,
                error,
            )

    def _tick(self, now: float) -> None:
        if self._directory is not None:
            self._directory.tick(now)
