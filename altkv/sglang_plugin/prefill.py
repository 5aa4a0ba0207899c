"""A prefill rank: it announces each request, streams its cache, and hands over its first token.

A request is announced when it arrives, but its ticket is given out only with its first step. So
decode takes no pages for a request that is merely queued here, and neither can block the other.
"""

import hashlib
import threading
from collections.abc import Sequence
from typing import Any

from altkv.cache.tables import Blocks
from altkv.core.identity import Identity
from altkv.errors import AltKVError
from altkv.sglang_plugin.metrics import RankMetrics
from altkv.sglang_plugin.rank import OpenRequest, RankRequests
from altkv.sglang_plugin.routes import RequestRoute
from altkv.transfer.control.auth import Admission
from altkv.transfer.engine.push.announcer import Announcer
from altkv.transfer.engine.push.messages import request_key
from altkv.transfer.engine.rank import RankEndpoints
from altkv.transfer.engine.tickets import SignedTicket, write_params
from altkv.transfer.protocol.limits import MAX_REASON


class Prefilled(OpenRequest):
    """A request that this rank prefills.

    Attributes:
        listings: On rank 0, its numbers in the directory: the ticket's, then the first token's.
    """

    def __init__(self, number: int, endpoints: RankEndpoints, ticket: str) -> None:
        super().__init__(number)
        self.ticket = ticket
        self.listings: list[int] = []
        self._endpoints = endpoints

    @property
    def only_waits(self) -> bool:
        return self.outcome is None and self.error is None

    def publish(self, tables: Blocks, stop: int, layers: Sequence[str] | None = None) -> None:
        """Do `Stream.publish`. If that is refused, the request fails."""
        self._endpoints.publish(self.ticket, tables, stop, layers)

    def announce_end(self) -> None:
        """Likewise do `Stream.announce_end`."""
        self._endpoints.announce_end(self.ticket)

    def give_up(self) -> None:
        if self.under_way:
            self._endpoints.cancel(self.ticket)


class PrefillRank(RankRequests[Prefilled]):
    """The requests that one rank prefills for others.

    Args:
        senders: The address of each rank.
        ticket_key: Random bytes that the ranks share, so that each can derive the same tickets.
        announcer: On rank 0 alone.
    """

    def __init__(
        self,
        endpoints: RankEndpoints,
        news: threading.Event,
        metrics: RankMetrics | None,
        *,
        admission: Admission,
        senders: list[str],
        ticket_key: bytes,
        announcer: Announcer | None,
    ) -> None:
        super().__init__(endpoints, news, metrics)
        self._admission = admission
        self._senders = senders
        self._ticket_key = ticket_key
        self._announcer = announcer
        self._listed: dict[int, Prefilled] = {}  # by number in the directory

    def add(self, route: RequestRoute | AltKVError, prompt: Identity) -> Prefilled:
        """Take in a request that has arrived, or what is wrong with it."""
        number = next(self._numbers)
        ticket = hashlib.blake2b(b"%d" % number, key=self._ticket_key, digest_size=16).hexdigest()
        outgoing = self._add(Prefilled(number, self.endpoints, ticket))
        if isinstance(route, AltKVError):
            outgoing.fail(route)
            return outgoing

        keys = [route.key(prompt)]
        if route.rejection:
            outgoing.fail(
                AltKVError(f"it rejected the request ({route.rejection})", cause="aborted")
            )
            keys = [request_key(route.request_id, None)] * route.prompts
        elif route.hands_over_token:
            keys.append(route.token_key(prompt))
        if self._announcer:
            outgoing.listings = [self._announcer.announce(key) for key in keys]
            self._listed |= dict.fromkeys(outgoing.listings, outgoing)
        return outgoing

    def begin(self, outgoing: Prefilled, prompt: Identity, tokens: int, kept_from: int) -> None:
        """Start a request's stream and give out its ticket, unless it has one or has failed.

        Args:
            tokens, kept_from: As in `SignedTicket`.
        """
        if outgoing.started or outgoing.error:
            return
        outgoing.started = True
        self.endpoints.begin(str(outgoing.number), outgoing.ticket, tokens, prompt)
        if self._announcer:
            signed = SignedTicket(outgoing.ticket, self._senders, tokens, kept_from)
            self._announcer.offer(outgoing.listings[0], write_params(signed, self._admission))

    def hand_over_token(self, outgoing: Prefilled, token: dict[str, Any]) -> None:
        """Give decode what was sampled from the prompt."""
        if self._announcer and not outgoing.error:
            self._announcer.offer(outgoing.listings[1], token)

    def update(self) -> None:
        """Also take in the requests that decode has given up."""
        super().update()
        for listing in self._announcer.take_unwanted() if self._announcer else ():
            if outgoing := self._listed.get(listing):
                outgoing.fail(AltKVError("decode gave the request up", cause="aborted"))

    def close(self, transfer: Prefilled) -> None:
        """Also end its listings."""
        super().close(transfer)
        listings, transfer.listings = transfer.listings, []
        for listing in listings:
            assert self._announcer is not None
            del self._listed[listing]
            self._announcer.withdraw(listing, str(transfer.error or "")[:MAX_REASON])
