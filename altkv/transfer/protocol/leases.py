"""A sender's tickets: for how long their blocks are held, and how each ended."""

import hashlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from altkv.cache.tables import Tables
from altkv.core.identity import Identity
from altkv.errors import AltKVError, Cause, TransferError
from altkv.transfer.protocol.deadlines import Deadlines
from altkv.transfer.protocol.limits import MAX_REQUESTS, REMEMBERED_TICKETS
from altkv.transfer.protocol.links import fresh

REMEMBERED_ENDINGS = 4096  # of the latest tickets, a sender can also say how each ended


class Offer(NamedTuple):
    """A request that a sender rank holds for a receiver.

    Attributes:
        scales: As in `RankInfo`, when the offer was made.
        future: Ends when the blocks may be reused.
        must_take_all: Whether some layer is right only after the last of the tokens.
        published: By layer, the tokens that are final. It is None once all of them are.
        ending: Whether the rest is about to be published.
    """

    tables: Tables
    num_tokens: int
    digest: Identity
    scales: tuple[bytes, ...]
    future: Future[None]
    must_take_all: bool = False
    published: Mapping[str, int] | None = None
    ending: bool = False


@dataclass(eq=False)
class Lease:
    """A ticket, from its first mention by either side.

    Attributes:
        released: The receiver ranks that are done with it, by the number of ranks in their engine.
        readers: The requests that have it open, each as a peer's number and the request's.
        packing: How many kernels are reading its blocks.
    """

    ticket: str
    offer: Offer | None = None
    released: defaultdict[int, set[int]] = field(default_factory=lambda: defaultdict(set))
    readers: set[tuple[int, int]] = field(default_factory=set)
    packing: int = 0
    ended: bool = False
    error: TransferError | None = None


class UsedTickets:
    """At least the last `capacity` tickets, in 8 bytes each and so in at most 16 times that."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._count = 0
        self._newer: dict[int, bytearray] = {}  # fingerprints, end to end, by bucket
        self._older: dict[int, bytearray] = {}

    def __contains__(self, ticket: str) -> bool:
        bucket, fingerprint = self._hash(ticket)
        return any(fingerprint in table.get(bucket, b"") for table in (self._newer, self._older))

    def add(self, ticket: str) -> None:
        if self._count == self._capacity:
            self._older, self._newer = self._newer, {}
            self._count = 0
        bucket, fingerprint = self._hash(ticket)
        self._newer.setdefault(bucket, bytearray()).extend(fingerprint)
        self._count += 1

    @staticmethod
    def _hash(ticket: str) -> tuple[int, bytes]:
        digest = hashlib.blake2b(ticket.encode(), digest_size=10).digest()
        return int.from_bytes(digest[8:]) % 4096, digest[:8]


class Leases:
    """Every ticket that a sender knows. Only the transfer thread uses it.

    Args:
        seconds: How long a lease lasts with no word from a receiver, once all of it is published.
        on_failure: Called when a lease ends early, to tell and close its readers.
    """

    def __init__(self, seconds: float, on_failure: Callable[[Lease], None]) -> None:
        self._seconds = seconds
        self._on_failure = on_failure
        self._leases: dict[str, Lease] = {}
        self._deadlines: Deadlines[Lease] = Deadlines(seconds)
        self._unoffered = 0
        self._used = UsedTickets(REMEMBERED_TICKETS)
        self._endings: OrderedDict[str, TransferError | None] = OrderedDict()

    def find(self, ticket: str, now: float) -> Lease:
        """Return the lease that a receiver names, which may be before it is offered.

        Raises:
            TransferError: The ticket has ended, or too many are waiting for an offer.
        """
        if ticket in self._leases:
            return self._leases[ticket]
        if ticket in self._used:
            used = TransferError("the ticket was released already: it works once", cause="ticket")
            raise fresh(self._endings.get(ticket) or used)
        if self._unoffered >= MAX_REQUESTS:
            reason = (
                f"the ticket is unknown, and the limit is {MAX_REQUESTS} that wait for an offer"
            )
            raise TransferError(reason, cause="limit")
        return self._add(ticket, now)

    def offer(self, ticket: str, offer: Offer, now: float) -> Lease | None:
        """Return the offer's lease. If the ticket has been used, fail the offer instead."""
        lease = self._leases.get(ticket)
        if lease is None and ticket not in self._used:
            lease = self._add(ticket, now)
        if lease is None or lease.offer:
            reason = f"ticket {ticket!r} has been used: give each request its own"
            offer.future.set_exception(AltKVError(reason, cause="ticket"))
            return None
        self._unoffered -= 1
        lease.offer = offer
        self._deadlines.stop(lease)
        self.renew(ticket, now)
        return lease

    def publish(self, ticket: str, offer: Offer, now: float) -> Lease | None:
        """Replace an offer with a later state of itself, and return its lease if that stands."""
        lease = self._leases.get(ticket)
        if not (lease and lease.offer and lease.offer.future is offer.future):
            return None
        lease.offer = offer
        self.renew(ticket, now)
        return lease

    def renew(self, ticket: str, now: float) -> None:
        lease = self._leases.get(ticket)
        if lease and lease.offer and lease.offer.published is None:
            self._deadlines.start(lease, now)

    def abort(self, ticket: str, *, preempted: bool = False) -> None:
        lease = self._leases.get(ticket)
        if lease and lease.offer:
            cause: Cause = "preempted" if preempted else "aborted"
            self._end(lease, TransferError(f"the sender {cause} the request", cause=cause))

    def fail(self, lease: Lease, error: TransferError) -> None:
        """End a lease early, unless it has ended."""
        if not lease.ended:
            self._end(lease, error)

    def end_if_released(self, lease: Lease) -> None:
        """End a lease once nobody reads it and every rank of some engine has released it."""
        if not lease.offer or lease.readers or lease.ended:
            return
        if any(len(ranks) == size for size, ranks in lease.released.items()):
            self._end(lease, None)

    def packed(self, lease: Lease) -> None:
        """Note that a kernel has finished reading the lease's blocks."""
        lease.packing -= 1
        self._free_if_idle(lease)

    def tick(self, now: float) -> None:
        """End the leases that nobody has renewed, and forget tickets that were never offered."""
        for lease in self._deadlines.take_expired(now):
            if lease.offer:
                reason = (
                    f"the lease ended after {self._seconds:g} s with no word from a receiver: "
                    "receive or hold it sooner, or raise lease_seconds"
                )
                self._end(lease, TransferError(reason, cause="expired"))
            elif lease.readers:
                self._deadlines.start(lease, now)
            else:
                del self._leases[lease.ticket]
                self._unoffered -= 1

    def _add(self, ticket: str, now: float) -> Lease:
        lease = self._leases[ticket] = Lease(ticket)
        self._deadlines.start(lease, now)
        self._unoffered += 1
        return lease

    def _end(self, lease: Lease, error: TransferError | None) -> None:
        lease.ended = True
        lease.error = error
        del self._leases[lease.ticket]
        self._deadlines.stop(lease)
        self._used.add(lease.ticket)
        self._endings[lease.ticket] = error
        if len(self._endings) > REMEMBERED_ENDINGS:
            self._endings.popitem(last=False)
        if error:
            self._on_failure(lease)
        self._free_if_idle(lease)

    def _free_if_idle(self, lease: Lease) -> None:
        if lease.offer and lease.ended and not lease.packing:
            if lease.error:
                lease.offer.future.set_exception(fresh(lease.error))
            else:
                lease.offer.future.set_result(None)
