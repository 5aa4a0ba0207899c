"""The connector in vLLM's scheduler: which requests are sent or received, and in which blocks."""

from collections.abc import Callable
from typing import Any

from altkv.transfer.control.auth import Admission
from altkv.transfer.engine.push.finder import Finder
from altkv.transfer.engine.push.params import names_a_directory
from altkv.transfer.engine.rank import Direction, Outcome
from altkv.transfer.engine.tickets import (
    SignedTicket,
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
from altkv.vllm_plugin.loads import Loads
from altkv.vllm_plugin.metadata import StepCommands
from altkv.vllm_plugin.metrics import ConnectorStats
from altkv.vllm_plugin.offers import Offers
from altkv.vllm_plugin.prompt_rules import PromptRules
from altkv.vllm_plugin.pushes import Pushes
from altkv.vllm_plugin.returns import Returns

logger = get_logger(__name__)


class Scheduler:
    """Turns what vLLM's scheduler decides into commands for the workers, and counts the results.

    It runs on the engine core's thread, and does no I/O.

    Args:
        new_finder: As for `Loads`.

    Attributes:
        senders: The address of each rank. It is empty unless this engine is a producer.
        manager: vLLM's allocator, which must be set before the first step.
        loads: The requests that are to be received.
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
        self.loads = Loads(admission, rules, new_finder)
        self._admission = admission
        self._rules = rules
        self._offers = Offers(rules)
        self._commands = StepCommands()  # for the next step
        self._was_computing = False  # in the previous step, whose output may not be in yet
        self._stats = ConnectorStats()
        self._outcomes: dict[tuple[Direction, str], Outcome] = {}  # over the ranks so far

    def add(self, request: EngineRequest) -> None:
        """Take in a new request."""
        params = request.params
        if self.shares_requests:
            if not self._is_own(params):
                return
            request.hide_params()
        if params.get("do_remote_prefill") and request.id == request.first_sample_id:
            self.loads.add(request, params, self._commands)
        if params.get("do_remote_decode") and self.senders:
            returns = None if request.id in self.loads else self.returns
            if returns and (turn := returns.accept(request, self._commands)):
                self.loads.add_earlier_turn(request, turn, returns.least_tokens, self._commands)
            outgoing = self._offers.add(request)
            if self.pushes:
                self.pushes.add(outgoing)

    def tokens_to_load(self, request: EngineRequest, cached_tokens: int) -> int | None:
        """Return how many tokens to receive after `cached_tokens`, or None to be asked again."""
        return self.loads.tokens_to_load(request, cached_tokens, self._commands)

    def allocated(self, request: EngineRequest, blocks: BlockTables, num_tokens: int) -> None:
        """Note that a request has been given its blocks, and is to receive `num_tokens`."""
        self._offers.admitted(request.id, self._commands.step)
        self.loads.start(request, blocks, num_tokens, self.manager, self._commands)

    def finished(
        self, request: EngineRequest, blocks: BlockTables
    ) -> tuple[bool, dict[str, Any] | None]:
        """Return whether to keep a request's blocks, and its response's `kv_transfer_params`."""
        nbytes = self.loads.forget(request.id, self._commands)
        params = None if nbytes is None else {"bytes_transferred": nbytes}
        keep_blocks = False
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
        """Note that the engine pauses or resumes.

        Args:
            halted: Whether its running requests have stopped too, and so their streams.
        """
        if halted and self.pushes:
            self.pushes.halt(self._commands)
        self.loads.set_paused(paused, self._commands)

    def needs_a_step(self) -> bool:
        """Return whether a paused or idle engine must step, so that its workers end a lease."""
        is_streaming = bool(self.pushes and self.pushes.holds_blocks)
        return is_streaming or self.loads.needs_a_step(self._commands)

    def take_commands(self, step: ScheduledStep) -> StepCommands:
        """Return the commands that go with a step."""
        self.loads.take_answers(self._commands)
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
            is_own = ("receive", request_id) in self._outcomes
            received = self._conclude("receive", request_id) if is_own else None
            self.loads.ended(request_id, received, self._commands)

    def take_stats(self) -> ConnectorStats | None:
        """Return what has been observed since the last call, if anything has."""
        stats, self._stats = self._stats, ConnectorStats()
        return None if stats.is_empty() else stats

    def close(self) -> None:
        """Stop the threads that push mode has started."""
        if self.pushes:
            self.pushes.close()
        self.loads.close()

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
