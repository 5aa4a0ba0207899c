"""Decode's side of a directory."""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from altkv.errors import AltKVError, TransferError
from altkv.transfer.control.addresses import is_loopback
from altkv.transfer.control.auth import Admission
from altkv.transfer.engine.push.messages import (
    Ask,
    AskAgain,
    Cancel,
    Decline,
    DirectoryMessage,
    Found,
    Missing,
    Ping,
    Queued,
    RequestKey,
)
from altkv.transfer.engine.push.thread import DirectoryThread
from altkv.transfer.engine.tickets import SignedTicket, read_params
from altkv.transfer.protocol.claims import RENEW_SECONDS
from altkv.transfer.protocol.deadlines import Deadlines
from altkv.transfer.protocol.health import StuckPeers
from altkv.transfer.protocol.links import Address, fresh
from altkv.transfer.protocol.messages import broken


class Lookup(NamedTuple):
    """A question to a directory."""

    address: Address
    number: int


@dataclass(eq=False)
class _RemoteDirectory:
    peer: int
    address: Address
    connected_at: float
    heard_at: float
    pinged_at: float
    waiting: set[int] = field(default_factory=set)  # the lookups that it has yet to answer
    notes: set[int] = field(default_factory=set)  # those of them that are not for a ticket


class Finder(DirectoryThread):
    """Looks up tickets, for any number of prefill engines.

    A request that prefill has announced is waited for as long as its directory answers.

    Args:
        allow_remote: Whether a directory may be on another host.
        timeout: How long to wait for a request to be announced, and for a silent directory.
        on_answer: Called on its thread when a lookup has ended.
    """

    def __init__(
        self,
        admission: Admission,
        *,
        allow_remote: bool,
        timeout: float,
        on_answer: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(admission)
        self._on_answer = on_answer
        self._allow_remote = allow_remote
        self._timeout = timeout
        self._numbers = itertools.count()
        self._answers: deque[tuple[Lookup, SignedTicket | AltKVError]] = deque()
        self._notes: deque[tuple[Lookup, dict[str, Any] | AltKVError]] = deque()
        self._by_address: dict[Address, _RemoteDirectory] = {}
        self._by_peer: dict[int, _RemoteDirectory] = {}
        self._unannounced: Deadlines[Lookup] = Deadlines(timeout)
        self._stuck = StuckPeers(timeout)
        self._thread.start()

    def ask(self, address: Address, key: RequestKey) -> Lookup:
        """Start a lookup, which `take_answers` returns once unless it is cancelled.

        Raises:
            AltKVError: This engine may not connect to that address.
        """
        self._check_address(address)
        lookup = Lookup(address, next(self._numbers))
        self._submit(partial(self._ask, lookup, Ask(lookup.number, key)))
        return lookup

    def ask_note(self, address: Address, key: RequestKey) -> Lookup:
        """Do as `ask`, for a listing that holds no ticket. `take_notes` returns it, unread."""
        self._check_address(address)
        lookup = Lookup(address, next(self._numbers))
        self._submit(partial(self._ask_note, lookup, key))
        return lookup

    def ask_again(self, lookup: Lookup) -> None:
        """Start a lookup over, as its ticket has failed with the cause "preempted"."""
        self._submit(partial(self._ask, lookup, AskAgain(lookup.number)))

    def cancel(self, lookup: Lookup) -> None:
        """Tell prefill that a lookup's answer will not be used, even if it has come by now."""
        self._submit(lambda now: self._cancel(lookup))

    def decline(self, address: Address, key: RequestKey) -> None:
        """Tell prefill of a request that will not be asked for. It raises as `ask` does."""
        self._check_address(address)
        self._submit(lambda now: self._send(self._connect(address, now).peer, Decline(key)))

    def take_answers(self) -> list[tuple[Lookup, SignedTicket | AltKVError]]:
        """Return the lookups that have ended since the last call, each with its ticket or error."""
        self._check_running()
        return [self._answers.popleft() for _ in range(len(self._answers))]

    def take_notes(self) -> list[tuple[Lookup, dict[str, Any] | AltKVError]]:
        """Do as `take_answers`, for the lookups of `ask_note`."""
        return [self._notes.popleft() for _ in range(len(self._notes))]

    def _check_address(self, address: Address) -> None:
        if not is_loopback(address.ip) and not self._allow_remote:
            raise AltKVError(
                f"prefill's address {address} is not on loopback: set "
                "VLLM_NIXL_SIDE_CHANNEL_HOST to this engine's own address (in SGLang, "
                "SGLANG_HOST_IP)",
                cause="denied",
            )
        self._admission.check_peer(address.ip)

    def _connect(self, address: Address, now: float) -> _RemoteDirectory:
        if address not in self._by_address:
            remote = _RemoteDirectory(self._network.connect(address), address, now, now, now)
            self._by_address[address] = self._by_peer[remote.peer] = remote
            if address in self._stuck:
                self._send(remote.peer, Ping())  # any answer shows that it is well again
        return self._by_address[address]

    def _ask(self, lookup: Lookup, question: Ask | AskAgain, now: float) -> None:
        remote = self._connect(lookup.address, now)
        if not remote.waiting:
            remote.heard_at = now
        remote.waiting.add(lookup.number)
        self._unannounced.start(lookup, now)
        self._send(remote.peer, question)

    def _ask_note(self, lookup: Lookup, key: RequestKey, now: float) -> None:
        self._ask(lookup, Ask(lookup.number, key), now)
        self._by_address[lookup.address].notes.add(lookup.number)

    def _cancel(self, lookup: Lookup) -> None:
        self._unannounced.stop(lookup)
        if remote := self._by_address.get(lookup.address):
            remote.waiting.discard(lookup.number)
            remote.notes.discard(lookup.number)
            self._send(remote.peer, Cancel(lookup.number))

    def _handle(self, peer: int, message: DirectoryMessage, now: float) -> None:
        remote = self._by_peer[peer]
        remote.heard_at = now
        self._stuck.note_answer(remote.address)
        match message:
            case Queued(number):
                self._unannounced.stop(Lookup(remote.address, number))
            case Found(number, params):
                self._end(remote, number, params)
            case Missing(number, reason):
                self._end(remote, number, TransferError(reason, cause="aborted"))
            case Ping():
                pass
            case _:
                raise broken(f"sent a decode engine a {type(message).__name__}")

    def _read_ticket(self, params: dict[str, Any]) -> SignedTicket | AltKVError:
        try:
            return read_params(params, self._admission)
        except AltKVError as error:
            return fresh(error)

    def _on_lost(self, peer: int, error: AltKVError, now: float) -> None:
        if remote := self._by_peer.pop(peer, None):
            del self._by_address[remote.address]
            for number in list(remote.waiting):
                self._end(remote, number, error)

    def _tick(self, now: float) -> None:
        timeout = self._timeout
        self._stuck.forget_old(now)
        for remote in list(self._by_peer.values()):
            if stuck := self._stuck.refusal(remote.address, remote.connected_at, now):
                for number in list(remote.waiting):
                    self._end(remote, number, stuck)
                    self._cancel(Lookup(remote.address, number))
            elif remote.waiting and now - remote.heard_at >= timeout:
                reason = f"nothing arrived for {timeout:g} s: check that engine and the link"
                error = TransferError(reason, cause="timeout")
                self._stuck.note_silence(remote.address, error, now)
                self._lose(remote.peer, error, now)
            elif remote.waiting and now - remote.pinged_at >= min(RENEW_SECONDS, timeout / 4):
                remote.pinged_at = now
                self._send(remote.peer, Ping())
        for lookup in self._unannounced.take_expired(now):
            reason = (
                f"no request with this id and prompt was announced in {timeout:g} s: check that "
                "prefill accepted it, and that both engines get the same X-Request-Id, and "
                "tokenise and template it alike"
            )
            remote = self._by_address[lookup.address]
            self._end(remote, lookup.number, TransferError(reason, cause="ticket"))
            self._cancel(lookup)

    def _end(
        self, remote: _RemoteDirectory, number: int, answer: dict[str, Any] | AltKVError
    ) -> None:
        if number not in remote.waiting:
            return
        remote.waiting.remove(number)
        lookup = Lookup(remote.address, number)
        self._unannounced.stop(lookup)
        who = f"prefill {remote.address}"
        if number in remote.notes:
            remote.notes.remove(number)
            note = answer.blaming(who) if isinstance(answer, AltKVError) else answer
            self._notes.append((lookup, note))
        else:
            signed = answer if isinstance(answer, AltKVError) else self._read_ticket(answer)
            if isinstance(signed, AltKVError):
                signed = signed.blaming(who)
            self._answers.append((lookup, signed))
        self._on_answer()
