"""A receiver's connections to senders: what each owes, and when to give up on one. No I/O.

A peer is in use, then perhaps given up, then closed. If it was granted slots that it never answered
for, it is then unsettled, until the caller has made sure that no write from it can still land.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from altkv.errors import AltKVError, TransferError
from altkv.transfer.control.addresses import Address
from altkv.transfer.protocol.allocator import Extent, StagingAllocator
from altkv.transfer.protocol.handshake import NegotiatedFormat
from altkv.transfer.protocol.messages import Message, RankInfo

WELCOME = -1  # the question that a Hello is


class Links(Protocol):
    def connect(self, address: Address) -> int:
        """Open a connection, and say Hello on it."""

    def send(self, peer: int, message: Message) -> None: ...
    def hang_up(self, peer: int) -> None: ...
    def drop(self, peer: int) -> None: ...


@dataclass(eq=False)
class Peer:
    number: int
    address: Address
    heard: float
    side: RankInfo | None = None  # once it has welcomed this rank
    wires: Sequence[NegotiatedFormat] = ()
    engine: Sequence[int] = ()  # the peers with which it has been found to be one whole engine
    lease_seconds: float = float("inf")
    owed: dict[int, float] = field(default_factory=dict)  # unanswered questions: their deadlines
    slots: dict[int, Extent] = field(default_factory=dict)  # that it may write, by question
    error: AltKVError | None = None  # with no `given_up`, a refusal: it still takes releases
    logged: bool = False
    given_up: bool = False
    closed_at: float | None = None


class Peers:
    def __init__(
        self,
        links: Links,
        pool: StagingAllocator,
        timeout: float,
        on_failure: Callable[[Peer], None],
    ) -> None:
        self._links, self._pool, self._timeout = links, pool, timeout
        self._on_failure = on_failure
        self.by_number: dict[int, Peer] = {}
        self._by_address: dict[Address, Peer] = {}
        self.unsettled: list[Peer] = []

    def __iter__(self) -> Iterator[Peer]:
        """Those in use."""
        return iter([peer for peer in self.by_number.values() if not peer.given_up])

    def meet(self, address: Address, now: float) -> Peer:
        if address not in self._by_address:
            peer = Peer(self._links.connect(address), address, now)
            peer.owed[WELCOME] = now + self._timeout
            self._by_address[address] = self.by_number[peer.number] = peer
        return self._by_address[address]

    def meet_all_afresh(self) -> None:
        """Leave the present connections to the requests that are using them."""
        self._by_address.clear()

    def refuse(self, peer: Peer, error: AltKVError) -> None:
        peer.error = peer.error or error.blaming(f"sender {peer.address}")
        self._on_failure(peer)
        peer.owed.clear()

    def give_up(self, peer: Peer, error: AltKVError) -> None:
        """The next request for its address meets whoever listens there by then."""
        if peer.given_up:
            return
        peer.given_up = True
        self.refuse(peer, error)
        if self._by_address.get(peer.address) is peer:
            del self._by_address[peer.address]
        if peer.slots:
            self._links.hang_up(peer.number)
        else:
            self._forget(peer)

    def closed(self, peer: Peer, error: AltKVError, now: float) -> None:
        self.give_up(peer, error)
        if peer.slots and peer.closed_at is None:
            peer.closed_at = now
            self.unsettled.append(peer)

    def settle(self, peer: Peer) -> None:
        self.unsettled.remove(peer)
        while peer.slots:
            self._pool.give_back(peer.slots.popitem()[1])
        self._forget(peer)

    def tick(self, now: float) -> None:
        for peer in self:
            if peer.error:  # its requests have released it by now, and the next may fare better
                self.give_up(peer, peer.error)
            elif peer.owed and now >= min(peer.owed.values()):
                reason = f"nothing arrived for {self._timeout:g} s: check the sender and the link"
                self.give_up(peer, TransferError(reason, cause="timeout"))

    def _forget(self, peer: Peer) -> None:
        del self.by_number[peer.number]
        self._links.drop(peer.number)
