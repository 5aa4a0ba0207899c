"""What a prefill engine's scheduler does in push mode: it announces requests, and streams them.

A request is announced when it arrives. Its stream begins with its first step, and only then is its
ticket given out. A stream keeps its blocks from vLLM until every rank has stopped reading them, as
vLLM may zero or copy over a preempted request's blocks before any worker is told.

A request that cannot be streamed gets an ordinary offer when it ends, and decode waits for that.
"""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from altkv.transfer.control.auth import Admission
from altkv.transfer.engine.push.announcer import Announcer
from altkv.transfer.engine.push.messages import request_key
from altkv.transfer.engine.push.params import write_push_params
from altkv.transfer.engine.rank import Outcome
from altkv.transfer.engine.tickets import SignedTicket, write_params
from altkv.vllm_plugin.compat.log import get_logger
from altkv.vllm_plugin.compat.requests import EngineRequest
from altkv.vllm_plugin.compat.scheduling import BlockManager, PinnedBlocks
from altkv.vllm_plugin.metadata import Begin, Publication, StepCommands
from altkv.vllm_plugin.offers import Outgoing
from altkv.vllm_plugin.prompt_rules import PromptRules

logger = get_logger(__name__)


@dataclass(eq=False)
class _Push:
    """A client's request, with all of its samples. Sample 0 is the one that is sent."""

    request: EngineRequest
    outgoing: Outgoing
    number: int  # in the directory
    streams: bool
    samples: set[str]  # those on this replica that have not ended
    signed: SignedTicket | None = None  # its latest stream or offer
    stream: "_OpenStream | None" = None
    closed: bool = False  # whether nothing more is to be sent


@dataclass(eq=False)
class _OpenStream:
    """A stream, until it has ended on every rank."""

    push: _Push
    signed: SignedTicket
    pinned: PinnedBlocks
    preemptions: int  # of its request, when it began
    published: int = 0  # tokens, by the steps scheduled so far
    cancelled: bool = False
    outcomes: list[Outcome] = field(default_factory=list)  # of the ranks on which it has ended

    @property
    def complete(self) -> bool:
        return self.published == self.signed.tokens

    @property
    def preempted(self) -> bool:
        """A complete stream goes on, as it holds all of its blocks and needs no further step."""
        return self.push.request.preemptions != self.preemptions and not self.complete


class Pushes:
    """The requests that this engine prefills in push mode. It runs on the scheduler's thread.

    Methods that take `commands` add to those of the next step.
    """

    def __init__(self, announcer: Announcer, admission: Admission, rules: PromptRules) -> None:
        self._announcer = announcer
        self._admission = admission
        self._rules = rules
        self._may_stream = rules.may_stream
        self._pushes: dict[str, _Push] = {}  # by sample 0's id, until closed and all have ended
        self._by_number: dict[int, _Push] = {}  # until closed
        self._streams: dict[str, _OpenStream] = {}  # by ticket

    @property
    def holds_blocks(self) -> bool:
        """Whether the engine must keep stepping, to hear of a stream's end."""
        return bool(self._streams)

    @property
    def is_freeing_blocks(self) -> bool:
        """Whether blocks will come free in a few steps, whatever any other engine does."""
        return any(stream.cancelled or stream.preempted for stream in self._streams.values())

    def add(self, outgoing: Outgoing) -> None:
        """Announce a request that has arrived, unless it is a later sample of one."""
        request = outgoing.request
        if request.id != request.first_sample_id:
            if push := self._pushes.get(request.first_sample_id):
                push.samples.add(request.id)
            return
        # Whether an adapter was replaced under a prompt is known only once that has been computed.
        streams = outgoing.wants_preview and request.adapter is None and self._may_stream
        if streams:
            outgoing.wants_preview = False
        number = self._announcer.announce(request_key(request.shared_id, outgoing.identity))
        push = _Push(request, outgoing, number, streams, samples={request.id})
        self._pushes[request.id] = self._by_number[number] = push

    def plan(
        self,
        scheduled: Mapping[str, int],
        manager: BlockManager,
        senders: list[str],
        commands: StepCommands,
    ) -> None:
        """Begin, publish and end the streams of a step that has been scheduled.

        Args:
            scheduled: How many tokens the step computes, by request.
            senders: The address of each rank.
        """
        for number in self._announcer.take_unwanted():
            if push := self._by_number.get(number):
                self._abort(push, "decode gave it up", commands)
        for stream in self._streams.values():
            if stream.preempted and not stream.cancelled:
                self._take_back(stream)
                stream.cancelled = True
                commands.preemptions.append(stream.signed.ticket)
        for request_id, count in scheduled.items():
            push = self._pushes.get(request_id)
            if push and not (push.stream or self._may_stream):
                push.streams = False
            if push and push.streams and not push.closed:
                stream = push.stream or self._begin(push, manager, senders, commands)
                self._publish(stream, push.request.computed_tokens + count, manager, commands)

    def stop_streaming(self) -> None:
        """Begin no more streams, as any request may share blocks whose load is yet to fail."""
        if self._may_stream:
            self._may_stream = False
            logger.warning(
                "altkv sends each request only when it has ended from now on, as another "
                "connector loads caches during steps, and such a load may fail"
            )

    def halt(self, commands: StepCommands) -> None:
        """End the streams that wait for a step, as none will be run for some time.

        A load that has begun fails, since the engine may resume with other weights.
        """
        for stream in self._streams.values():
            if not stream.complete:
                self._take_back(stream)
                self._cancel(stream, commands)

    def needs_offer(self, request: EngineRequest) -> bool:
        """Return whether a request that has completed is to get an ordinary offer."""
        push = self._push_of(request)
        return push is None or (request.id == push.request.id and not (push.streams or push.closed))

    def offered(self, request: EngineRequest, signed: SignedTicket) -> None:
        """Give out the ticket of a request's ordinary offer."""
        if push := self._push_of(request):
            push.signed = signed
            self._announcer.offer(push.number, write_params(signed, self._admission))

    def response_params(self, request: EngineRequest) -> dict[str, Any]:
        """Return a completed request's `kv_transfer_params`, for either kind of router.

        A response has those of whichever sample ends last, and by then sample 0 has its ticket.
        """
        params = write_push_params(self._announcer.address, request.shared_id, self._admission)
        push = self._push_of(request)
        if push and push.signed:
            params |= write_params(push.signed, self._admission)
        return params

    def forget(self, request: EngineRequest, commands: StepCommands) -> None:
        """Note that a request has ended, however that was."""
        if push := self._push_of(request):
            push.samples.remove(request.id)
            if request.id == push.request.id and not request.completed:
                self._abort(push, "the request was aborted there", commands)
            self._drop_if_over(push)

    def offer_ended(self, request_id: str, outcome: Outcome) -> None:
        """Note that every rank is done with an ordinary offer."""
        if push := self._pushes.get(request_id):
            self._close(push, _reason(outcome))

    def streams_ended(
        self, ended: Sequence[tuple[str, Outcome]], commands: StepCommands
    ) -> list[Outcome]:
        """Take in the ranks' reports, and return the outcomes of streams that have ended on all."""
        concluded = []
        for ticket, outcome in ended:
            stream = self._streams[ticket]
            stream.outcomes.append(outcome)
            if not stream.cancelled:
                self._close(stream.push, _reason(outcome))
                if outcome.failure or not stream.complete:  # the other ranks would wait for more
                    self._cancel(stream, commands)
            if len(stream.outcomes) == len(stream.signed.senders):
                del self._streams[ticket]
                stream.pinned.release()
                concluded.append(reduce(Outcome.join, stream.outcomes))
        return concluded

    def close(self) -> None:
        """Stop answering decode engines."""
        self._announcer.close()

    def _push_of(self, request: EngineRequest) -> _Push | None:
        push = self._pushes.get(request.first_sample_id)
        return push if push and request.id in push.samples else None

    def _begin(
        self, push: _Push, manager: BlockManager, senders: list[str], commands: StepCommands
    ) -> _OpenStream:
        request = push.request
        tokens = request.prompt_tokens
        signed = SignedTicket(secrets.token_hex(16), senders, tokens, self._rules.kept_from(tokens))
        stream = _OpenStream(push, signed, manager.pinned_blocks(), request.preemptions)
        self._streams[signed.ticket] = push.stream = stream
        commands.begins.append(Begin(request.id, signed.ticket, push.outgoing.identity, tokens))
        self.offered(request, signed)
        return stream

    def _publish(
        self, stream: _OpenStream, stop: int, manager: BlockManager, commands: StepCommands
    ) -> None:
        """Even the tokens of a prefix hit wait for the step, which may be what computes them."""
        request_id = stream.push.request.id
        tokens = stream.signed.tokens
        stop = min(stop, tokens)
        if stop <= stream.published:
            return
        stream.pinned.add(request_id, self._rules.readable_blocks(stop, tokens))
        publication = Publication(
            ticket=stream.signed.ticket,
            blocks=self._rules.tables(manager.tables(request_id, stop), stop),
            start=stream.published,
            stop=stop,
            is_last=stop == tokens,
        )
        commands.publications.append(publication)
        stream.published = stop

    def _take_back(self, stream: _OpenStream) -> None:
        """Its request streams again when it next runs, under a new ticket."""
        push = stream.push
        if push.stream is stream and not push.closed:
            push.stream = None
            self._announcer.offer(push.number, None)

    def _abort(self, push: _Push, reason: str, commands: StepCommands) -> None:
        if push.stream:
            self._cancel(push.stream, commands)
        elif push.signed and not push.streams:
            commands.cancellations.append(push.signed.ticket)
        self._close(push, reason)

    def _cancel(self, stream: _OpenStream, commands: StepCommands) -> None:
        if not stream.cancelled:
            stream.cancelled = True
            commands.cancellations.append(stream.signed.ticket)

    def _close(self, push: _Push, reason: str) -> None:
        if not push.closed:
            push.closed = True
            del self._by_number[push.number]
            self._announcer.withdraw(push.number, reason)
            self._drop_if_over(push)

    def _drop_if_over(self, push: _Push) -> None:
        if push.closed and not push.samples and self._pushes.get(push.request.id) is push:
            del self._pushes[push.request.id]


def _reason(outcome: Outcome) -> str:
    return f"its offer has failed ({outcome.failure})" if outcome.failure else ""
