"""The connector in vLLM's scheduler: which requests are sent or received, and in which blocks.

vLLM runs a request with `n` above 1 as that many samples, with the same `kv_transfer_params`. On
prefill they make one offer. On decode sample 0 uses it, and the others wait for that and then take
what they can from the prefix cache. So the ticket is used once, however data parallelism has spread
the samples.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from altkv.core.identity import Identity
from altkv.errors import AltKVError
from altkv.transfer.control.auth import Admission
from altkv.transfer.engine.push.finder import Finder, Lookup
from altkv.transfer.engine.push.messages import request_key
from altkv.transfer.engine.push.params import names_a_directory, read_push_params
from altkv.transfer.engine.rank import Direction, Outcome
from altkv.transfer.engine.tickets import (
    LATER_PROMPTS,
    SignedTicket,
    params_of_prompt,
    prompt_count,
    read_params,
    write_params,
)
from altkv.transfer.engine.trials import TRIAL_KEY
from altkv.vllm_plugin.compat.log import get_logger
from altkv.vllm_plugin.compat.requests import EngineRequest
from altkv.vllm_plugin.compat.scheduling import (
    BlockManager,
    BlockTables,
    ScheduledStep,
    StepResults,
)
from altkv.vllm_plugin.metadata import Receive, StepCommands
from altkv.vllm_plugin.metrics import ConnectorStats
from altkv.vllm_plugin.offers import Offers
from altkv.vllm_plugin.prompt_rules import PromptRules
from altkv.vllm_plugin.pushes import Pushes
from altkv.vllm_plugin.returns import Returns

logger = get_logger(__name__)


@dataclass
class Incoming:
    """A request that is to be received, until its receive has ended on every rank."""

    request: EngineRequest
    signed: SignedTicket | AltKVError | Lookup  # or what is wrong with it, or the wait for it
    cached_tokens: int = 0  # that the prefix cache has
    started: bool = False
    digest: Identity | None = None  # of the tokens on offer, if they are an earlier turn
    least_tokens: int = 1  # that are worth a fetch


class Scheduler:
    """Turns what vLLM's scheduler decides into commands for the workers, and counts the results.

    It runs on the engine core's thread, and does no I/O.

    Args:
        new_finder: Starts the thread that looks tickets up, when a request first needs that.

    Attributes:
        senders: The address of each rank. It is empty unless this engine is a producer.
        manager: vLLM's allocator, which must be set before the first step.
        pushes: Set before the first request, if this engine is a producer in push mode.
        returns: Likewise, if it has `bidirectional_kv_xfer`.
        shares_requests: Whether another of the engine's connectors also hands caches over.
    """

    manager: BlockManager

    def __init__(
        self, admission: Admission, rules: PromptRules, new_finder: Callable[[], Finder]
    ) -> None:
        self.senders: list[str] = []
        self.pushes: Pushes | None = None
        self.returns: Returns | None = None
        self.shares_requests = False
        self._new_finder = new_finder
        self._finder: Finder | None = None
        self._lookups: dict[Lookup, Incoming] = {}  # that have yet to be answered
        self._admission = admission
        self._rules = rules
        self._offers = Offers(rules)
        self._incoming: dict[str, Incoming] = {}
        self._commands = StepCommands()  # for the next step
        self._was_computing = False  # in the previous step, whose output may not be in yet
        self._paused = False
        self._stats = ConnectorStats()
        self._outcomes: dict[tuple[Direction, str], Outcome] = {}  # over the ranks so far
        self._received_bytes: dict[str, int] = {}  # for the responses

    def add(self, request: EngineRequest) -> None:
        """Take in a new request. Its lease is renewed from now on, as it may wait for blocks."""
        params = request.params
        if self.shares_requests:
            if not self._is_own(params):
                return
            request.hide_params()
        if params.get("do_remote_prefill") and request.id == request.first_sample_id:
            if LATER_PROMPTS in params:
                params = self._params_of_prompt(request)
            try:
                if names_a_directory(params):
                    self._look_up(request)
                else:
                    signed = read_params(params, self._admission)
                    self._incoming[request.id] = Incoming(request, signed)
                    self._commands.holds.append(signed)
            except AltKVError as error:
                self._incoming[request.id] = Incoming(request, error.with_traceback(None))
            if self._paused and request.id in self._incoming:
                self._release_for_pause(request.id)
        if params.get("do_remote_decode") and self.senders:
            if self.returns and request.id not in self._incoming:
                self._take_earlier_turn(request, self.returns)
            outgoing = self._offers.add(request)
            if self.pushes:
                self.pushes.add(outgoing)

    def will_load(self, request: EngineRequest) -> bool:
        """Return whether a request has a receive ahead of it, or under way."""
        return request.id in self._incoming

    def tokens_to_load(self, request: EngineRequest, cached_tokens: int) -> int | None:
        """Return how many tokens to receive after `cached_tokens`, or None to be asked again."""
        incoming = self._incoming.get(request.id)
        if incoming is None:
            return None if request.first_sample_id in self._incoming else 0
        if isinstance(incoming.signed, Lookup):
            self._take_answers()
        if isinstance(incoming.signed, Lookup):
            return None  # blocks taken now could be those that a ready request needs
        incoming.cached_tokens = cached_tokens
        stop = request.prompt_tokens - self._rules.held_back
        if isinstance(incoming.signed, SignedTicket):
            stop = min(stop, incoming.signed.tokens)
        return stop - cached_tokens if stop - cached_tokens >= incoming.least_tokens else 0

    def allocated(self, request: EngineRequest, blocks: BlockTables, num_tokens: int) -> None:
        """Start to receive `num_tokens` of a request that has been given its blocks.

        A request loads once. If that fails or it is preempted later, it is computed here.
        """
        self._offers.admitted(request.id, self._commands.step)
        incoming = self._incoming.get(request.id)
        if incoming is None:
            return
        if not num_tokens:
            self._give_up(request.id)
            return

        incoming.started = True
        self._received_bytes[request.id] = 0
        signed = incoming.signed
        assert not isinstance(signed, Lookup)  # it would have had no tokens to load
        tokens = range(incoming.cached_tokens, incoming.cached_tokens + num_tokens)
        tables = self._rules.tables(blocks, tokens.stop)
        digest = incoming.digest or request.identify()
        receive = Receive(request.id, signed, digest, tables, tokens, request.adapter)
        self._commands.receives.append(receive)
        if isinstance(signed, AltKVError):
            return
        # It has not had to wait after all, unless the workers have yet to hash its adapter.
        if signed in self._commands.holds and receive.adapter is None:
            self._commands.holds.remove(signed)
        for group, index in self._rules.incomplete_blocks(tokens.stop, signed.kept_from).items():
            self.manager.keep_out_of_prefix_cache(request.id, group, index + 1)

    def finished(
        self, request: EngineRequest, blocks: BlockTables
    ) -> tuple[bool, dict[str, Any] | None]:
        """Return whether to keep a request's blocks, and its response's `kv_transfer_params`."""
        self._give_up(request.id)
        keep_blocks = False
        params = None
        if request.id in self._received_bytes:
            params = {"bytes_transferred": self._received_bytes.pop(request.id)}
        if request.completed and request.id in self._offers:
            keep_blocks, offered = self._offer(request, blocks)
            params = offered | params if params else offered
        elif self.returns and request.completed and self._is_own_decode(request.params):
            if returned := self.returns.offer(request, blocks, self.senders, self._commands):
                keep_blocks, params = True, returned | (params or {})
        elif request.completed and request.params.get("do_remote_decode") and self._only_receives:
            logger.warning(
                "do_remote_decode was asked of a kv_consumer: check the router's engines"
            )
        self._offers.forget(request.id, self._commands)
        if self.pushes:
            self.pushes.forget(request, self._commands)
        return keep_blocks, params

    def set_paused(self, paused: bool, halted: bool) -> None:
        """Release the tickets of queued requests when the engine pauses.

        A prefill engine's own pause lasts until its offers have ended. Were their leases renewed,
        it would wait for this engine to resume.

        Args:
            halted: Whether its running requests have stopped too, and so their streams.
        """
        self._paused = paused
        if halted and self.pushes:
            self.pushes.halt(self._commands)
        if paused:
            for request_id, incoming in list(self._incoming.items()):
                if not incoming.started and not incoming.request.awaits_load:
                    self._release_for_pause(request_id)

    def needs_a_step(self) -> bool:
        """Return whether a paused or idle engine must step, so that its workers end a lease."""
        if self.pushes and self.pushes.holds_blocks:
            return True
        if not self._paused:
            return False
        commands = self._commands
        may_be_hashing = any(one.started and one.request.adapter for one in self._incoming.values())
        return bool(commands.releases or commands.aborts or commands.receives) or may_be_hashing

    def take_commands(self, step: ScheduledStep) -> StepCommands:
        """Return the commands that go with a step."""
        self._take_answers()
        commands = self._commands
        self._commands = StepCommands(step=commands.step + 1)
        if self.pushes:
            if step.trusts_a_load:
                self.pushes.stop_streaming()
            self.pushes.plan(step.tokens, self.manager, self.senders, commands)
        self._offers.preview(step.tokens, self.manager, commands)
        # vLLM frees no block before the output of the last step that used it, but it may zero or
        # copy a load's blocks in this step.
        commands.edits_blocks = step.edits_blocks or self._rules.written_late
        commands.idle = not (step.tokens or self._was_computing)
        self._was_computing = bool(step.tokens)
        return commands

    def update(self, results: StepResults) -> None:
        """Take in what the workers reported after a step."""
        report = results.report
        for request_id, outcome in report.sends:
            self._join_outcome("send", request_id, outcome)
        for request_id, outcome in report.receives:
            self._join_outcome("receive", request_id, outcome)
        self._stats.observe_report(report)

        # Under `MultiConnector` vLLM also lists other connectors' transfers, which have no outcome.
        for request_id in results.sent:
            if ("send", request_id) not in self._outcomes:
                continue
            self._offers.end(request_id)
            outcome = self._conclude("send", request_id)
            if self.pushes:
                self.pushes.offer_ended(request_id, outcome)
        if self.pushes:
            for outcome in self.pushes.streams_ended(report.streams, self._commands):
                self._stats.observe_outcome("send", outcome)
        for request_id in results.received:
            self._incoming.pop(request_id, None)
            if ("receive", request_id) not in self._outcomes:
                continue
            outcome = self._conclude("receive", request_id)
            if request_id in self._received_bytes and not outcome.failure:
                self._received_bytes[request_id] = outcome.nbytes

    def take_stats(self) -> ConnectorStats | None:
        """Return what has been observed since the last call, if anything has."""
        stats, self._stats = self._stats, ConnectorStats()
        return None if stats.is_empty() else stats

    def close(self) -> None:
        """Stop the threads that push mode has started."""
        if self.pushes:
            self.pushes.close()
        if self._finder:
            self._finder.close()

    @property
    def _only_receives(self) -> bool:
        """Whether no connector of this engine can offer a cache."""
        return not (self.senders or self.shares_requests)

    def _is_own(self, params: dict[str, Any]) -> bool:
        """Return whether a request is altkv's, in an engine that has another such connector.

        A request for decode that names no prefill at all is. altkv fails just that request, where
        `NixlConnector` would stop the engine.
        """
        if not params.get("do_remote_prefill"):
            return bool(params.get("do_remote_decode") and self.senders)
        if "altkv" in params or names_a_directory(params):
            return True
        return not params.get("remote_engine_id")

    def _is_own_decode(self, params: dict[str, Any]) -> bool:
        is_own = not self.shares_requests or self._is_own(params)
        has_next_turn = TRIAL_KEY not in params  # as the doctor's requests do not
        return is_own and has_next_turn and bool(params.get("do_remote_prefill"))

    def _params_of_prompt(self, request: EngineRequest) -> dict[str, Any]:
        """Return one prompt's of several. A request that was turned away stands for them all."""
        params = request.params
        if not request.rejected:
            return params_of_prompt(params, request.prompt_index)
        for index in range(1, prompt_count(params)):
            with contextlib.suppress(AltKVError):
                signed = read_params(params_of_prompt(params, index), self._admission)
                self._commands.releases.append(signed)
        return params

    def _take_earlier_turn(self, request: EngineRequest, returns: Returns) -> None:
        if turn := returns.accept(request, self._commands):
            self._incoming[request.id] = Incoming(
                request, turn.signed, digest=turn.digest, least_tokens=returns.least_tokens
            )
            if self._paused:
                self._release_for_pause(request.id)

    def _look_up(self, request: EngineRequest) -> None:
        """Ask prefill's directory for a request's ticket."""
        directory, request_id = read_push_params(request.params, self._admission)
        self._finder = self._finder or self._new_finder()
        if request.rejected:
            if request_id:
                self._finder.decline(directory, request_key(request_id, None))
            return
        # Where vLLM drops the router's id, it has done so on prefill too.
        key = request_key(request_id if request.shared_id else "", request.identify())
        lookup = self._finder.ask(directory, key)
        self._incoming[request.id] = self._lookups[lookup] = Incoming(request, lookup)

    def _take_answers(self) -> None:
        if not (self._finder and self._lookups):
            return
        for lookup, answer in self._finder.take_answers():
            if incoming := self._lookups.pop(lookup, None):
                incoming.signed = answer
                if isinstance(answer, SignedTicket):
                    self._commands.holds.append(answer)

    def _offer(self, request: EngineRequest, blocks: BlockTables) -> tuple[bool, dict[str, Any]]:
        """Return what `finished` does, for a request that has completed and is to be sent."""
        pushes = self.pushes
        if pushes and not pushes.needs_offer(request):
            return False, pushes.response_params(request)
        keep_blocks, send = self._offers.make(request.id, blocks, self._commands)
        kept_from = self._rules.kept_from(send.num_tokens)
        signed = SignedTicket(send.ticket, self.senders, send.num_tokens, kept_from)
        params = write_params(signed, self._admission)
        if pushes:
            pushes.offered(request, signed)
            params |= pushes.response_params(request)
        return keep_blocks, params

    def _join_outcome(self, direction: Direction, request_id: str, outcome: Outcome) -> None:
        key = direction, request_id
        self._outcomes[key] = self._outcomes.get(key, Outcome()).join(outcome)

    def _conclude(self, direction: Direction, request_id: str) -> Outcome:
        outcome = self._outcomes.pop((direction, request_id))
        self._stats.observe_outcome(direction, outcome)
        return outcome

    def _release_for_pause(self, request_id: str) -> None:
        if isinstance(self._incoming[request_id].signed, AltKVError):
            return  # it has no lease, and must still fail
        logger.warning(
            "altkv released prefill's cache of request %s, as this engine is paused: "
            "it will compute that prompt itself",
            request_id,
        )
        self._received_bytes[request_id] = 0
        self._give_up(request_id)

    def _give_up(self, request_id: str) -> None:
        incoming = self._incoming.pop(request_id, None)
        if incoming is None or isinstance(incoming.signed, AltKVError):
            return
        if isinstance(incoming.signed, Lookup):
            assert self._finder is not None
            del self._lookups[incoming.signed]
            self._finder.cancel(incoming.signed)
        elif incoming.started:
            self._commands.aborts.append(incoming.signed)
        else:
            self._commands.releases.append(incoming.signed)
