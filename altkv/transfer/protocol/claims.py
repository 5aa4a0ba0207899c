"""The tickets that a receiver still wants: it renews their leases, and then releases them."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from altkv.transfer.protocol.limits import MAX_RENEWALS
from altkv.transfer.protocol.links import Address
from altkv.transfer.protocol.messages import Message, Release, Renew
from altkv.transfer.protocol.peers import Peers, RemoteSender

RENEW_SECONDS = 1.0  # at most. A renewal also tells each side that the other is alive


class Claim(NamedTuple):
    """A ticket, and the ranks of the engine that offers it."""

    ticket: str
    senders: tuple[Address, ...]


class Claims:
    """Counts the holds and the requests of each ticket. Only the transfer thread changes it."""

    def __init__(self, peers: Peers, send: Callable[[int, Message], None], timeout: float) -> None:
        self.holds: Counter[Claim] = Counter()
        self._requests: Counter[Claim] = Counter()
        self._latest_peers: dict[Claim, Sequence[RemoteSender]] = {}  # of those with requests
        self._peers = peers
        self._send = send
        self._timeout = timeout
        self._renewed_at = 0.0

    def hold(self, claim: Claim, now: float) -> None:
        """Renew the ticket until a request or a release takes the place of this hold."""
        self.holds[claim] += 1
        for peer in self._connect(claim, now):
            self._send(peer.number, Renew([claim.ticket]))

    def begin(self, claim: Claim, now: float) -> list[RemoteSender]:
        """Start a request, in the place of one hold if there is any, and return its peers."""
        _decrement(self.holds, claim)
        self._requests[claim] += 1
        peers = self._latest_peers[claim] = self._connect(claim, now)
        return peers

    def end(self, claim: Claim, peers: Sequence[RemoteSender]) -> None:
        """End a request, and release its ticket if nothing else wants that."""
        _decrement(self._requests, claim)
        if claim in self._requests:
            return
        del self._latest_peers[claim]
        if claim not in self.holds:
            for peer in peers:
                self._send(peer.number, Release(claim.ticket))

    def release(self, claim: Claim, now: float) -> None:
        """End a hold if there is any, and release the ticket if nothing else wants it."""
        self.end(claim, self.begin(claim, now))

    def tick(self, now: float) -> None:
        """Renew every ticket, if that is due."""
        in_use = self._peers.in_use.values()
        shortest = min([self._timeout, *(peer.lease_seconds for peer in in_use)])
        if now - self._renewed_at < min(RENEW_SECONDS, shortest / 4):
            return
        self._renewed_at = now
        # A peer that has questions to answer gets a renewal in any case, so that it says `Busy`.
        tickets: dict[RemoteSender, list[str]] = {peer: [] for peer in in_use if peer.unanswered}
        held = [(claim, self._connect(claim, now)) for claim in self.holds]
        for claim, peers in (*held, *self._latest_peers.items()):
            for peer in peers:
                tickets.setdefault(peer, []).append(claim.ticket)
        for peer, names in tickets.items():
            for start in range(0, len(names) or 1, MAX_RENEWALS):
                self._send(peer.number, Renew(names[start : start + MAX_RENEWALS]))

    def _connect(self, claim: Claim, now: float) -> list[RemoteSender]:
        return [self._peers.connect(address, now) for address in claim.senders]


def _decrement(counts: Counter[Claim], claim: Claim) -> None:
    if counts[claim] > 1:
        counts[claim] -= 1
    else:
        counts.pop(claim, None)
