"""The tickets that a receiver still wants: it renews their leases, then releases them. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from altkv.transfer.control.addresses import Address
from altkv.transfer.protocol.limits import MAX_RENEWALS
from altkv.transfer.protocol.messages import Message, Release, Renew
from altkv.transfer.protocol.peers import Peer, Peers

RENEW_SECONDS = 1.0  # at most. A renewal also tells each side that the other is alive


class Claim(NamedTuple):
    ticket: str
    senders: tuple[Address, ...]


class Claims:
    def __init__(self, peers: Peers, send: Callable[[int, Message], None], timeout: float) -> None:
        self._peers, self._send, self._timeout = peers, send, timeout
        self.holds: Counter[Claim] = Counter()
        self._requests: dict[Claim, list[Sequence[Peer]]] = defaultdict(list)
        self._renewed = 0.0

    def hold(self, claim: Claim, now: float) -> None:
        self.holds[claim] += 1
        for peer in self._meet(claim, now):
            self._send(peer.number, Renew([claim.ticket]))

    def begin(self, claim: Claim, now: float) -> list[Peer]:
        """A request starts, in the place of one hold if there is any. Returns its peers."""
        if (count := self.holds.pop(claim, 0)) > 1:
            self.holds[claim] = count - 1
        self._requests[claim].append(peers := self._meet(claim, now))
        return peers

    def end(self, claim: Claim, peers: Sequence[Peer]) -> None:
        self._requests[claim].remove(peers)
        if not self._requests[claim]:
            del self._requests[claim]
            if claim not in self.holds:
                for peer in peers:
                    self._send(peer.number, Release(claim.ticket))

    def release(self, claim: Claim, now: float) -> None:
        self.end(claim, self.begin(claim, now))

    def in_use(self) -> set[Peer]:
        return {peer for lists in self._requests.values() for peers in lists for peer in peers}

    def tick(self, now: float) -> None:
        shortest = min([self._timeout, *(peer.lease_seconds for peer in self._peers)])
        if now - self._renewed < min(RENEW_SECONDS, shortest / 4):
            return
        self._renewed = now
        tickets: dict[Peer, list[str]] = {peer: [] for peer in self._peers if peer.owed}
        for claim, peers in [
            *((claim, self._meet(claim, now)) for claim in self.holds),
            *((claim, lists[-1]) for claim, lists in self._requests.items()),
        ]:
            for peer in peers:
                tickets.setdefault(peer, []).append(claim.ticket)
        for peer, names in tickets.items():
            for start in range(0, len(names) or 1, MAX_RENEWALS):
                self._send(peer.number, Renew(names[start : start + MAX_RENEWALS]))

    def _meet(self, claim: Claim, now: float) -> list[Peer]:
        return [self._peers.meet(address, now) for address in claim.senders]
