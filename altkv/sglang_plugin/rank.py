"""What a prefill rank and a decode rank have in common. It all runs on the scheduler's thread."""

import itertools
import threading
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from altkv.errors import AltKVError
from altkv.sglang_plugin.metrics import RankMetrics
from altkv.transfer.engine.rank import Outcome, RankEndpoints

# An idle scheduler polls without a pause, which would keep the GIL from altkv's threads. So it
# waits for them. A request that arrives meanwhile starts up to this much later.
IDLE_WAIT_SECONDS = 0.001

ABORTED = AltKVError("the request was aborted", cause="aborted")
ON_ANOTHER_RANK = AltKVError("it failed on another rank: see that one's log", cause="aborted")


class OpenRequest(ABC):
    """One request on one rank, from its arrival until `close`.

    Attributes:
        number: Its place in the order of arrival, which is the same on every rank.
        started: Whether the rank's endpoint has been given it.
        outcome: How that ended, once no kernel touches its pages any more.
        error: Why the request has failed on this rank.
    """

    def __init__(self, number: int) -> None:
        self.number = number
        self.started = False
        self.outcome: Outcome | None = None
        self.error: AltKVError | None = None

    @property
    def under_way(self) -> bool:
        """Whether a kernel may touch its pages."""
        return self.started and self.outcome is None

    @property
    @abstractmethod
    def only_waits(self) -> bool:
        """Whether the scheduler has nothing to do for it until another thread has."""

    @abstractmethod
    def give_up(self) -> None:
        """Abort it, and tell the other engine."""

    def fail(self, error: AltKVError) -> None:
        """Note why it has failed, unless that is known. Its pages are not safe before `close`."""
        self.error = self.error or error


Kind = TypeVar("Kind", bound=OpenRequest)


class RankRequests(Generic[Kind]):
    """A rank's open requests.

    SGLang makes and closes each request on all ranks in the same order. Between those it polls
    them, and acts on the least advanced answer. So a failure need only be known to one rank.

    Args:
        news: Set when a transfer or a lookup has ended.
    """

    def __init__(
        self, endpoints: RankEndpoints, news: threading.Event, metrics: RankMetrics | None
    ) -> None:
        self.endpoints = endpoints
        self._news = news
        self._metrics = metrics
        self._numbers = itertools.count()
        self._open: dict[int, Kind] = {}

    def update(self) -> None:
        """Take in the transfers that have ended."""
        for ended in self.endpoints.take_ended() if self.endpoints.has_ended else ():
            transfer = self._open[int(ended.request_id)]
            transfer.outcome = ended.outcome
            if ended.outcome.failure:
                transfer.fail(AltKVError(ended.error, cause=ended.outcome.failure))

    def close(self, transfer: Kind) -> None:
        """End a request, unless that has been done. Return only when its pages may be freed."""
        if transfer.number not in self._open:
            return
        self.update()
        if transfer.outcome is None:
            transfer.fail(ABORTED)
        if transfer.error:
            transfer.give_up()
        self._wait_until_untouched(transfer)
        del self._open[transfer.number]
        if self._metrics:
            failed = Outcome(failure=transfer.error.cause) if transfer.error else None
            self._metrics.observe_outcome(failed or transfer.outcome or Outcome())
        self._observe_state()

    def abort_all(self, reason: str) -> None:
        """Fail and close every request. All ranks call this together."""
        for transfer in list(self._open.values()):
            transfer.fail(AltKVError(reason, cause="aborted"))
            self.close(transfer)

    def rest(self) -> None:
        """Wait a moment for news, if no request needs the scheduler before that."""
        if self._open and all(transfer.only_waits for transfer in self._open.values()):
            self._news.wait(IDLE_WAIT_SECONDS)
            self._news.clear()

    def _wait_until_untouched(self, transfer: Kind) -> None:
        while transfer.under_way:
            self.endpoints.wait_for_an_end(IDLE_WAIT_SECONDS)
            self.update()

    def _add(self, transfer: Kind) -> Kind:
        self._open[transfer.number] = transfer
        self._observe_state()
        return transfer

    def _observe_state(self) -> None:
        if self._metrics:
            self._metrics.observe_state(self.endpoints.stats(), len(self._open))
