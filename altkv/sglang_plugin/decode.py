"""A decode rank: it gets each request's ticket, receives its cache, and takes its first token.

A directory answers each question once. So rank 0 asks, and passes the answers to the other ranks.
"""

import contextlib
import threading
from typing import Any, Literal, Protocol, TypeVar

from altkv.cache.tables import Blocks
from altkv.core.identity import Identity
from altkv.errors import AltKVError
from altkv.sglang_plugin.metrics import RankMetrics
from altkv.sglang_plugin.rank import ABORTED, OpenRequest, RankRequests
from altkv.sglang_plugin.routes import RequestRoute
from altkv.transfer.control.addresses import resolve
from altkv.transfer.control.auth import Admission
from altkv.transfer.engine.push.finder import Finder, Lookup
from altkv.transfer.engine.push.messages import request_key
from altkv.transfer.engine.push.params import names_a_directory, read_push_params
from altkv.transfer.engine.rank import RankEndpoints
from altkv.transfer.engine.tickets import SignedTicket, params_of_prompt, read_params
from altkv.transfer.protocol.links import Address

Question = Literal["ticket", "token"]
Answer = tuple[int, SignedTicket | dict[str, Any]]  # a request's number, and its ticket or token
Value = TypeVar("Value")


class Collectives(Protocol):
    """The ranks that share this one's requests. All of them make each call together."""

    def share(self, value: Value) -> Value:
        """Return rank 0's value."""

    def gather(self, value: Value) -> list[Value]:
        """Return every rank's value."""


class Awaited(OpenRequest):
    """A request that this rank receives.

    Attributes:
        signed: Its ticket, once that is known.
        token: What prefill sampled, once that is known and if it is handed over.
        unanswered: What it still needs from the directory. This is the same on every rank.
        lookups: On rank 0, all that has been asked for it. The first is for the ticket.
        is_listed: Whether its ticket comes from a directory, and not with the request.
    """

    def __init__(self, number: int, endpoints: RankEndpoints, finder: Finder | None) -> None:
        super().__init__(number)
        self.signed: SignedTicket | None = None
        self.token: dict[str, Any] | None = None
        self.unanswered: set[Question] = set()
        self.lookups: list[Lookup] = []
        self.is_listed = False
        self._endpoints = endpoints
        self._finder = finder

    @property
    def only_waits(self) -> bool:
        # The other ranks wait for rank 0's answers in a collective.
        is_asking = bool(self._finder and self.unanswered) and (self.started or not self.signed)
        return not self.error and (self.under_way or is_asking)

    @property
    def has_arrived(self) -> bool:
        """Whether all of it is on this rank."""
        return self.outcome is not None and not (self.unanswered or self.error)

    def take_ticket(self, signed: SignedTicket) -> None:
        """Note its ticket. The lease is renewed from now on, as it may wait for pages."""
        self.signed = signed
        self._endpoints.hold(signed)

    def receive(self, tables: Blocks, tokens: range, prompt: Identity) -> None:
        """Start to fill its pages, which no queued GPU work may touch."""
        assert self.signed is not None  # SGLang takes pages only once every rank has the ticket
        if not self.error:
            self.started = True
            number = str(self.number)
            self._endpoints.receive(
                number, self.signed, tables, tokens, prompt, after_queued_work=False
            )

    def give_up(self) -> None:
        for lookup in self.lookups:
            assert self._finder is not None
            self._finder.cancel(lookup)
        if self.signed and self.under_way:
            self._endpoints.abort_receive(self.signed)
        elif self.signed and not self.started:
            self._endpoints.release(self.signed)


class DecodeRank(RankRequests[Awaited]):
    """The requests that one rank receives.

    Args:
        finder: On rank 0 alone.
    """

    def __init__(
        self,
        endpoints: RankEndpoints,
        news: threading.Event,
        metrics: RankMetrics | None,
        *,
        admission: Admission,
        finder: Finder | None,
        ranks: Collectives,
    ) -> None:
        super().__init__(endpoints, news, metrics)
        self._admission = admission
        self._finder = finder
        self._ranks = ranks
        self._asking: dict[Lookup, Awaited] = {}

    def add(self, route: RequestRoute | AltKVError, room: int, prompt: Identity) -> Awaited:
        """Take in a request that has arrived, or what is wrong with it."""
        incoming = self._add(Awaited(next(self._numbers), self.endpoints, self._finder))
        if isinstance(route, AltKVError):
            incoming.fail(route)
            return incoming
        try:
            if route.rejection:
                incoming.fail(
                    AltKVError(f"the request was rejected ({route.rejection})", cause="aborted")
                )
                self._decline(route)
            elif route.params is None or names_a_directory(route.params):
                self._ask(incoming, route, prompt)
            else:
                params = params_of_prompt(route.params, max(0, room - route.first_room))
                incoming.take_ticket(read_params(params, self._admission))
        except AltKVError as error:
            incoming.fail(error.with_traceback(None))
        return incoming

    def share_answers(self) -> None:
        """Take in what the directories have said. Every rank calls this in each of its turns."""
        if not any(incoming.unanswered for incoming in self._open.values()):
            return
        for number, answer in self._ranks.share(self._take_answers()):
            incoming = self._open[number]
            if isinstance(answer, SignedTicket):
                incoming.unanswered.remove("ticket")
                incoming.take_ticket(answer)
            else:
                incoming.unanswered.remove("token")
                incoming.token = answer

    def ask_again_if_preempted(self, incoming: Awaited) -> bool:
        """Start a request over that has failed on some rank, if only a preemption was the cause.

        All ranks call this together. If it returns True, the request's pages may be freed.
        """
        own = (incoming.error.cause, str(incoming.error)) if incoming.error else None
        errors = dict(filter(None, self._ranks.gather(own)))
        for cause, text in errors.items():  # since the client hears only from rank 0
            incoming.fail(AltKVError(text, cause=cause))
        is_wanted = incoming.number in self._open  # or else it has been aborted meanwhile
        if not (is_wanted and incoming.is_listed and set(errors) == {"preempted"}):
            return False
        if incoming.under_way:
            assert incoming.signed is not None
            self.endpoints.abort_receive(incoming.signed)
        self._wait_until_untouched(incoming)
        incoming.signed = incoming.outcome = incoming.error = None
        incoming.started = False
        incoming.unanswered.add("ticket")
        if self._finder:
            self._finder.ask_again(incoming.lookups[0])
            self._asking[incoming.lookups[0]] = incoming
        return True

    def close(self, transfer: Awaited) -> None:
        """Also forget its lookups."""
        if transfer.unanswered:
            transfer.fail(ABORTED)
        super().close(transfer)
        for lookup in transfer.lookups:
            self._asking.pop(lookup, None)

    def _directory(self, route: RequestRoute) -> Address:
        if route.params is not None:
            return read_push_params(route.params, self._admission)[0]
        host, port = route.directory
        if not 0 < port < 65536:
            raise AltKVError(f"bootstrap_port must be prefill's, not {port}")
        return resolve(host.strip("[]"), port)

    def _ask(self, incoming: Awaited, route: RequestRoute, prompt: Identity) -> None:
        incoming.is_listed = True
        incoming.unanswered = {"ticket", "token"} if route.hands_over_token else {"ticket"}
        if self._finder:
            directory = self._directory(route)
            incoming.lookups.append(self._finder.ask(directory, route.key(prompt)))
            if route.hands_over_token:
                incoming.lookups.append(self._finder.ask_note(directory, route.token_key(prompt)))
            self._asking |= dict.fromkeys(incoming.lookups, incoming)

    def _decline(self, route: RequestRoute) -> None:
        """Have prefill free the pages of a request that was turned away here."""
        if route.params is not None and not names_a_directory(route.params):
            for index in range(route.prompts):
                with contextlib.suppress(AltKVError):
                    params = params_of_prompt(route.params, index)
                    self.endpoints.release(read_params(params, self._admission))
        elif self._finder and route.request_id:
            self._finder.decline(self._directory(route), request_key(route.request_id, None))

    def _take_answers(self) -> list[Answer]:
        """An error stays on rank 0, where it is enough to fail the request."""
        if self._finder is None:
            return []
        answers: list[Answer] = []
        for lookup, answer in [*self._finder.take_answers(), *self._finder.take_notes()]:
            if incoming := self._asking.pop(lookup, None):
                if isinstance(answer, AltKVError):
                    incoming.fail(answer)
                else:
                    answers.append((incoming.number, answer))
        return answers
