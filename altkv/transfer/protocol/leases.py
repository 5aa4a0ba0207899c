"""A sender's tickets: for how long their blocks are held, and how each ended. It does no I/O."""

from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from altkv.cache.tables import Tables
from altkv.errors import AltKVError, TransferError
from altkv.transfer.protocol.limits import MAX_REQUESTS

REMEMBERED_TICKETS = 4096


class Offer(NamedTuple):
    tables: Tables
    num_tokens: int
    digest: str
    future: Future[None]  # ends when the blocks may be reused


@dataclass(eq=False)
class Lease:
    """A ticket, from its first mention by either side."""

    ticket: str
    deadline: float
    offer: Offer | None = None
    released: set[tuple[int, int]] = field(default_factory=set)  # receivers: (ranks, rank)
    readers: set[tuple[int, int]] = field(default_factory=set)  # (peer, request) that have it open
    packing: int = 0  # kernels that are reading its blocks
    ended: bool = False
    error: TransferError | None = None


class Leases:
    def __init__(self, seconds: float, on_failure: Callable[[Lease], None]) -> None:
        self._seconds, self._on_failure = seconds, on_failure
        self._leases: dict[str, Lease] = {}
        self._unoffered = 0
        self._ended: OrderedDict[str, TransferError] = OrderedDict()

    def find(self, ticket: str, now: float) -> Lease:
        """For a receiver, which may be early. Raises `TransferError` if the ticket is no good."""
        if error := self._ended.get(ticket):
            raise TransferError(str(error), cause=error.cause)
        if ticket not in self._leases and self._unoffered >= MAX_REQUESTS:
            reason = (
                f"the ticket is unknown, and the limit is {MAX_REQUESTS} that wait for an offer"
            )
            raise TransferError(reason, cause="limit")
        return self._mention(ticket, now)

    def offer(self, ticket: str, offer: Offer, now: float) -> Lease | None:
        if ticket in self._ended or (lease := self._mention(ticket, now)).offer:
            reason = f"ticket {ticket!r} has been used: give each request its own"
            offer.future.set_exception(AltKVError(reason, cause="ticket"))
            return None
        self._unoffered -= 1
        lease.offer, lease.deadline = offer, now + self._seconds
        return lease

    def renew(self, ticket: str, now: float) -> None:
        if (lease := self._leases.get(ticket)) and lease.offer:
            lease.deadline = now + self._seconds

    def abort(self, ticket: str) -> None:
        if (lease := self._leases.get(ticket)) and lease.offer:
            self._end(lease, TransferError("the sender aborted the request", cause="aborted"))

    def end_if_released(self, lease: Lease) -> None:
        """A lease is over once every rank of some receiving engine has released it."""
        if lease.offer and not lease.readers and not lease.ended:
            sizes = [size for size, _ in lease.released]
            if any(sizes.count(size) == size for size in set(sizes)):
                self._end(lease, None)

    def packed(self, lease: Lease) -> None:
        lease.packing -= 1
        self._free_if_idle(lease)

    def tick(self, now: float) -> None:
        for lease in [lease for lease in self._leases.values() if now >= lease.deadline]:
            if lease.offer:
                reason = (
                    f"the lease ended after {self._seconds:g} s with no word from a receiver: "
                    "receive or hold it sooner, or raise lease_seconds"
                )
                self._end(lease, TransferError(reason, cause="expired"))
            elif not lease.readers:
                del self._leases[lease.ticket]
                self._unoffered -= 1

    def _mention(self, ticket: str, now: float) -> Lease:
        if ticket not in self._leases:
            self._leases[ticket] = Lease(ticket, now + self._seconds)
            self._unoffered += 1
        return self._leases[ticket]

    def _end(self, lease: Lease, error: TransferError | None) -> None:
        lease.ended, lease.error = True, error
        del self._leases[lease.ticket]
        # A copy, since the caller's will gather a traceback and all that it refers to.
        self._ended[lease.ticket] = TransferError(
            str(error or "the ticket was released already: it works once"),
            cause=error.cause if error else "ticket",
        )
        if len(self._ended) > REMEMBERED_TICKETS:
            self._ended.popitem(last=False)
        if error:
            self._on_failure(lease)
        self._free_if_idle(lease)

    def _free_if_idle(self, lease: Lease) -> None:
        if lease.offer and lease.ended and not lease.packing:
            if lease.error:
                lease.offer.future.set_exception(lease.error)
            else:
                lease.offer.future.set_result(None)
