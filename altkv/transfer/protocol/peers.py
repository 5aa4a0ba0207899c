"""A receiver's connections to senders: what each has yet to answer, and when to give up on one.

A peer is in use, then perhaps given up, then closed. If it was granted extents that it never
answered for, it is then quarantined, until the data path says that no write from it can still land.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from altkv.errors import AltKVError, TransferError
from altkv.transfer.protocol.allocator import Extent, StagingAllocator
from altkv.transfer.protocol.deadlines import Deadlines
from altkv.transfer.protocol.handshake import NegotiatedFormat
from altkv.transfer.protocol.health import PeerState, StuckPeers
from altkv.transfer.protocol.links import Address, Closed, Links
from altkv.transfer.protocol.ranks import RankInfo

if TYPE_CHECKING:
    from altkv.transfer.protocol.requests import Request

HELLO = -1  # its number among a peer's questions


class PeerSummary(NamedTuple):
    """What other threads may know of a peer. The last two fields are `RemoteSender`'s."""

    address: Address
    state: PeerState
    offered_host: bool = False
    to_host: bool = False


@dataclass(eq=False)
class RemoteSender:
    """A sender rank, for as long as its connection lasts.

    Attributes:
        unanswered: The deadlines of questions, by their numbers.
        info: Its description, once it has welcomed this rank.
        offered_host, to_host: Whether it was offered host staging, and whether it writes there.
        rescaled: The last scales that an offer of its had in place of those in `info`, and the
            formats for them.
        engine: The peers with which it has been found to make one whole engine.
        requests: Those that use this connection and have not ended.
        extents: The staging that it may write, by the number of the `Pull`.
        error: With no `given_up`, a refusal: it still takes releases.
        retiring: Whether new requests use another connection, so that this one ends when idle.
        suspect_since: When this connection began, if the address had timed out before, and until a
            write lands.
    """

    number: int
    address: Address
    heard_at: float
    unanswered: Deadlines[int]
    info: RankInfo | None = None
    formats: Sequence[NegotiatedFormat] = ()
    offered_host: bool = False
    to_host: bool = False
    rescaled: tuple[tuple[bytes, ...], Sequence[NegotiatedFormat]] = ((), ())
    engine: Sequence[int] = ()
    lease_seconds: float = math.inf
    requests: dict["Request", None] = field(default_factory=dict)
    extents: dict[int, Extent] = field(default_factory=dict)
    error: AltKVError | None = None
    logged: bool = False
    retiring: bool = False
    given_up: bool = False
    suspect_since: float | None = None


class Peers:
    """The senders that a receiver knows. Only the transfer thread uses it.

    Args:
        greet: Says `Hello` on a new connection.
        on_forget: Called with the number of a connection that has been dropped.
        on_failure: Called when a peer gets an `error`, to fail the requests that need it.

    Attributes:
        by_number: Every peer, those that were given up included.
        in_use: Those that have not been given up, by number.
        summaries: Of the peers that new requests would use. Any thread may read it, as it is
            replaced on each change, and before any request fails of that change.
    """

    def __init__(
        self,
        links: Links,
        allocator: StagingAllocator,
        timeout: float,
        greet: Callable[[RemoteSender], None],
        on_forget: Callable[[int], None],
        on_failure: Callable[[RemoteSender], None],
    ) -> None:
        self.by_number: dict[int, RemoteSender] = {}
        self.in_use: dict[int, RemoteSender] = {}
        self._by_address: dict[Address, RemoteSender] = {}  # for new requests
        self.summaries: tuple[PeerSummary, ...] = ()
        self._stuck = StuckPeers(timeout)
        self._links = links
        self._allocator = allocator
        self._timeout = timeout
        self._greet = greet
        self._on_forget = on_forget
        self._on_failure = on_failure

    def connect(self, address: Address, now: float) -> RemoteSender:
        """Return the peer at `address`, with a new connection if there is none to use."""
        if address not in self._by_address:
            number = self._links.connect(address)
            peer = RemoteSender(number, address, now, Deadlines(self._timeout))
            self._by_address[address] = self.by_number[number] = self.in_use[number] = peer
            try:
                self._greet(peer)
            except AltKVError as error:  # as when there is no room for host staging
                self.give_up(peer, error)
                return peer
            peer.unanswered.start(HELLO, now)
            peer.suspect_since = now if address in self._stuck else None
            self._summarise()
        return self._by_address[address]

    def welcomed(self, peer: RemoteSender) -> None:
        """Note that a peer has answered the `Hello`."""
        peer.unanswered.stop(HELLO)
        self._stuck.note_answer(peer.address)
        self._summarise()

    def clear_of_suspicion(self, peer: RemoteSender) -> None:
        """Note that a write of a suspect peer has landed."""
        peer.suspect_since = None
        self._stuck.note_write(peer.address)
        self._summarise()

    def refusal(self, peer: RemoteSender, now: float) -> AltKVError | None:
        """Return the error for a request that has yet to ask this peer, if it is stuck."""
        if peer.suspect_since is None:
            return None
        error = self._stuck.refusal(peer.address, peer.suspect_since, now)
        return error and error.blaming(f"sender {peer.address}")

    def turned_away(self, peer: RemoteSender, error: AltKVError, now: float) -> None:
        """Give up on a peer that has ended the connection with this error."""
        self._stuck.note_answer(peer.address)
        if error.cause == "timeout":
            self._stuck.note_stall(peer.address, error, now)
        self.give_up(peer, error)

    def closed(self, peer: RemoteSender, event: Closed, now: float) -> None:
        """Give up on a peer whose connection has ended."""
        if event.timed_out and not peer.given_up:
            self._stuck.note_silence(peer.address, event.error, now)
        elif not peer.given_up:  # it has gone, and requests find that out at once
            self._stuck.note_answer(peer.address)
        self.give_up(peer, event.error)

    def retire(self, peer: RemoteSender) -> None:
        """Leave this connection to the requests that are using it."""
        peer.retiring = True
        if self._by_address.get(peer.address) is peer:
            del self._by_address[peer.address]
        self._summarise()

    def refuse(self, peer: RemoteSender, error: AltKVError) -> None:
        """Fail the peer's requests, but keep the connection for their releases."""
        peer.error = peer.error or error.blaming(f"sender {peer.address}")
        self._on_failure(peer)
        peer.unanswered.clear()

    def give_up(self, peer: RemoteSender, error: AltKVError) -> None:
        """Fail its requests and hang up. The next request meets whoever listens there by then."""
        if peer.given_up:
            return
        peer.given_up = True
        del self.in_use[peer.number]
        self.retire(peer)
        self.refuse(peer, error)
        if peer.extents:
            self._links.hang_up(peer.number)
        else:
            self._forget(peer)

    def end_quarantine(self, peer: RemoteSender) -> None:
        """Take back the extents of a peer whose writes can no longer land."""
        for extent in peer.extents.values():
            self._allocator.give_back(extent)
        peer.extents.clear()
        self._forget(peer)

    def tick(self, now: float) -> None:
        """Give up on the peers that have refused, have gone silent, or are no longer needed."""
        for peer in list(self.in_use.values()):
            if peer.error:  # its requests have released it by now, and the next may fare better
                self.give_up(peer, peer.error)
            elif peer.unanswered.take_expired(now):
                reason = f"nothing arrived for {self._timeout:g} s: check the sender and the link"
                error = TransferError(reason, cause="timeout")
                self._stuck.note_silence(peer.address, error, now)
                self.give_up(peer, error)
            elif peer.retiring and not peer.unanswered and not peer.requests:
                self.give_up(peer, AltKVError("it was no longer needed"))
        if self._stuck.forget_old(now):
            self._summarise()

    def _summarise(self) -> None:
        summaries = {
            address: PeerSummary(
                address, "connected" if peer.info else "connecting", peer.offered_host, peer.to_host
            )
            for address, peer in self._by_address.items()
        }
        summaries |= {address: PeerSummary(address, "stuck") for address in self._stuck.addresses()}
        self.summaries = tuple(summaries.values())

    def _forget(self, peer: RemoteSender) -> None:
        del self.by_number[peer.number]
        self._links.drop(peer.number)
        self._on_forget(peer.number)
