"""The directory's state: it matches what prefill announces with what decode asks for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from altkv.errors import AltKVError
from altkv.transfer.engine.push.messages import (
    ANY_PROMPT,
    Announce,
    Ask,
    AskAgain,
    Cancel,
    Decline,
    DirectoryMessage,
    Found,
    Missing,
    Offered,
    Ping,
    Queued,
    RequestKey,
    Unwanted,
    Withdraw,
)
from altkv.transfer.protocol.deadlines import Deadlines
from altkv.transfer.protocol.limits import MAX_REQUESTS
from altkv.transfer.protocol.messages import broken

_GONE = "the request was aborted there, or its lease has ended"


class _Origin(NamedTuple):
    """A peer, and its number for a request."""

    peer: int
    number: int


@dataclass(eq=False)
class _Listing:
    """A request that prefill has announced, or decode has asked for, or both.

    Attributes:
        params: Its current ticket, if it has one.
        delivered: Whether decode has been given that one.
        awaited: Whether decode has a question that has not been answered.
    """

    key: RequestKey
    prefill: _Origin | None = None
    decode: _Origin | None = None
    params: dict[str, Any] | None = None
    delivered: bool = False
    awaited: bool = True


class Directory:
    """One engine's requests, over all of its data-parallel replicas. It does no I/O.

    Each announcement answers one `Ask`, the oldest first, so requests may share a key. A key with
    `ANY_PROMPT` matches every key of its request.

    Args:
        send: Queues a message for the peer of that number.
        seconds: How long it remembers that one side gave up before the other came.
    """

    def __init__(self, send: Callable[[int, DirectoryMessage], None], seconds: float) -> None:
        self._send = send
        self._announced: dict[_Origin, _Listing] = {}
        self._asked: dict[_Origin, _Listing] = {}
        self._unmatched: dict[str, list[_Listing]] = {}  # by request id
        self._withdrawn: Deadlines[RequestKey] = Deadlines(seconds)
        self._reasons: dict[str, dict[RequestKey, str]] = {}  # of those, by request id
        self._declined: Deadlines[RequestKey] = Deadlines(seconds)

    def __len__(self) -> int:
        return len(self._announced) + len(self._asked)

    def handle(self, peer: int, message: DirectoryMessage, now: float) -> None:
        """Act on a message from the peer of that number.

        Raises:
            AltKVError: The peer broke the protocol, or has too many requests.
        """
        match message:
            case Announce(number, key):
                self._announce(self._new_origin(peer, number, self._announced), key)
            case Ask(number, key):
                self._ask(self._new_origin(peer, number, self._asked), key)
            case AskAgain(number):
                self._ask_again(_Origin(peer, number))
            case Offered(number, params):
                if listing := self._announced.get(_Origin(peer, number)):
                    listing.params, listing.delivered = params, False
                    self._tell_decode(listing)
            case Withdraw(number, reason):
                if listing := self._announced.get(_Origin(peer, number)):
                    self._withdraw(listing, reason, now)
            case Cancel(number):
                if listing := self._asked.get(_Origin(peer, number)):
                    self._cancel(listing, now)
            case Decline(key):
                self._decline(key, now)
            case Ping():
                self._send(peer, message)
            case _:
                raise broken(f"sent a directory a {type(message).__name__}")

    def remove_peer(self, peer: int, now: float) -> None:
        """End a peer's requests. A ticket that it was given is left to its lease."""
        for origin, listing in list(self._announced.items()):
            if origin.peer == peer:
                self._withdraw(listing, "its data-parallel replica has gone", now)
        for origin, listing in list(self._asked.items()):
            if origin.peer == peer and (listing.awaited or not listing.delivered):
                self._cancel(listing, now)

    def tick(self, now: float) -> None:
        """Forget what has been remembered for long enough."""
        for key in self._withdrawn.take_expired(now):
            self._forget_withdrawal(key)
        self._declined.take_expired(now)

    def _announce(self, origin: _Origin, key: RequestKey) -> None:
        self._forget_withdrawal(key)
        listing = self._take_unmatched(key, announced=False)
        declined = key in self._declined or key._replace(prompt=ANY_PROMPT) in self._declined
        if listing is None and declined:
            self._declined.stop(key)
            self._send(origin.peer, Unwanted(origin.number))
            return
        listing = self._announced[origin] = listing or self._add_unmatched(key)
        listing.prefill = origin
        self._tell_decode(listing)

    def _ask(self, origin: _Origin, key: RequestKey) -> None:
        self._declined.stop(key)
        listing = self._take_unmatched(key, announced=True)
        if listing is None:
            for withdrawn, reason in self._reasons.get(key.request_id, {}).items():
                if _match(withdrawn, key):
                    if withdrawn.prompt == key.prompt:
                        self._forget_withdrawal(key)
                    self._send(origin.peer, Missing(origin.number, reason))
                    return
        listing = self._asked[origin] = listing or self._add_unmatched(key)
        listing.decode = origin
        self._tell_decode(listing)

    def _ask_again(self, origin: _Origin) -> None:
        if listing := self._asked.get(origin):
            listing.awaited = True
            self._tell_decode(listing)
        else:
            self._send(origin.peer, Missing(origin.number, _GONE))

    def _tell_decode(self, listing: _Listing) -> None:
        if not (listing.prefill and listing.decode and listing.awaited):
            return
        peer, number = listing.decode
        if listing.params is None or listing.delivered:
            self._send(peer, Queued(number))
        else:
            self._send(peer, Found(number, listing.params))
            listing.delivered, listing.awaited = True, False

    def _withdraw(self, listing: _Listing, reason: str, now: float) -> None:
        self._drop(listing)
        if listing.decode and listing.awaited:
            peer, number = listing.decode
            self._send(peer, Missing(number, reason or "another engine has had the request"))
        elif reason and not listing.decode:
            self._withdrawn.start(listing.key, now)
            self._reasons.setdefault(listing.key.request_id, {})[listing.key] = reason
            if len(self._withdrawn) > MAX_REQUESTS:
                self._forget_withdrawal(self._withdrawn.oldest())

    def _forget_withdrawal(self, key: RequestKey) -> None:
        self._withdrawn.stop(key)
        reasons = self._reasons.get(key.request_id, {})
        if reasons.pop(key, None) and not reasons:
            del self._reasons[key.request_id]

    def _cancel(self, listing: _Listing, now: float) -> None:
        self._drop_as_unwanted(listing)
        if not listing.prefill:
            _remember(self._declined, listing.key, now)

    def _decline(self, key: RequestKey, now: float) -> None:
        _remember(self._declined, key, now)
        for listing in list(self._unmatched.get(key.request_id, ())):
            if listing.prefill:
                self._drop_as_unwanted(listing)

    def _drop_as_unwanted(self, listing: _Listing) -> None:
        self._drop(listing)
        if listing.prefill:
            self._send(listing.prefill.peer, Unwanted(listing.prefill.number))

    def _drop(self, listing: _Listing) -> None:
        if listing.prefill:
            del self._announced[listing.prefill]
        if listing.decode:
            del self._asked[listing.decode]
        if not (listing.prefill and listing.decode):
            self._remove_unmatched(listing)

    def _add_unmatched(self, key: RequestKey) -> _Listing:
        listing = _Listing(key)
        self._unmatched.setdefault(key.request_id, []).append(listing)
        return listing

    def _take_unmatched(self, key: RequestKey, *, announced: bool) -> _Listing | None:
        for listing in self._unmatched.get(key.request_id, ()):
            if _match(listing.key, key) and bool(listing.prefill) == announced:
                self._remove_unmatched(listing)
                return listing
        return None

    def _remove_unmatched(self, listing: _Listing) -> None:
        listings = self._unmatched[listing.key.request_id]
        listings.remove(listing)
        if not listings:
            del self._unmatched[listing.key.request_id]

    @staticmethod
    def _new_origin(peer: int, number: int, taken: dict[_Origin, _Listing]) -> _Origin:
        origin = _Origin(peer, number)
        if origin in taken:
            raise broken(f"used number {number} twice")
        if len(taken) >= MAX_REQUESTS:
            raise AltKVError(f"the limit is {MAX_REQUESTS} requests that wait", cause="limit")
        return origin


def _match(first: RequestKey, second: RequestKey) -> bool:
    """Return whether two keys of one request id may be for the same prompt."""
    return first.prompt == second.prompt or ANY_PROMPT in (first.prompt, second.prompt)


def _remember(keys: Deadlines[RequestKey], key: RequestKey, now: float) -> None:
    keys.start(key, now)
    if len(keys) > MAX_REQUESTS:
        keys.stop(keys.oldest())
