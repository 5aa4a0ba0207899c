"""What a scheduler does for the requests that it receives, from their tickets to their loads' end.

vLLM runs a request with `n` above 1 as that many samples, with the same `kv_transfer_params`.
Sample 0 uses the ticket, and the others wait for that and then take what they can from the prefix
cache. So the ticket is used once, however data parallelism has spread the samples.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from altkv.core.identity import Identity
from altkv.errors import AltKVError, TransferError
from altkv.transfer.control.auth import Admission
from altkv.transfer.engine.push.finder import Finder, Lookup
from altkv.transfer.engine.push.messages import request_key
from altkv.transfer.engine.push.params import names_a_directory, read_push_params
from altkv.transfer.engine.rank import Outcome
from altkv.transfer.engine.tickets import (
    LATER_PROMPTS,
    SignedTicket,
    params_of_prompt,
    prompt_count,
    read_params,
)
from altkv.vllm_plugin.compat.log import get_logger
from altkv.vllm_plugin.compat.requests import EngineRequest
from altkv.vllm_plugin.compat.scheduling import BlockManager, BlockTables
from altkv.vllm_plugin.compat.waiting import WaitingQueue
from altkv.vllm_plugin.metadata import Receive, StepCommands
from altkv.vllm_plugin.prompt_rules import PromptRules
from altkv.vllm_plugin.returns import EarlierTurn

logger = get_logger(__name__)


@dataclass
class _Incoming:
    """A request that is to be received, until its receive has ended on every rank."""

    request: EngineRequest
    signed: SignedTicket | AltKVError | Lookup  # or what is wrong with it, or the wait for it
    cached_tokens: int = 0  # that the prefix cache has
    started: bool = False
    restarted: bool = False  # after prefill had preempted it
    digest: Identity | None = None  # of the tokens on offer, if they are an earlier turn
    least_tokens: int = 1  # that are worth a fetch


class Loads:
    """The requests that this engine receives. It runs on the scheduler's thread.

    Methods that take `commands` add to those of the next step.

    Args:
        new_finder: Starts the thread that looks tickets up, when a request first needs that.

    Attributes:
        queue: vLLM's, which must be set before the first request.
    """

    queue: WaitingQueue

    def __init__(
        self, admission: Admission, rules: PromptRules, new_finder: Callable[[], Finder]
    ) -> None:
        self._admission = admission
        self._rules = rules
        self._new_finder = new_finder
        self._finder: Finder | None = None
        self._incoming: dict[str, _Incoming] = {}
        self._unanswered: dict[Lookup, _Incoming] = {}
        self._answered: dict[str, Lookup] = {}  # by request, until its ticket has been used
        self._received_bytes: dict[str, int] = {}  # for the responses
        self._paused = False

    def __contains__(self, request_id: str) -> bool:
        """Return whether a request has a receive ahead of it, or under way."""
        return request_id in self._incoming

    def add(self, request: EngineRequest, params: dict[str, Any], commands: StepCommands) -> None:
        """Take in sample 0 of a request. Its lease is renewed, as it may wait for blocks."""
        if LATER_PROMPTS in params:
            params = self._params_of_prompt(request, commands)
        try:
            if names_a_directory(params):
                self._look_up(request)
            else:
                signed = read_params(params, self._admission)
                self._incoming[request.id] = _Incoming(request, signed)
                commands.holds.append(signed)
        except AltKVError as error:
            self._incoming[request.id] = _Incoming(request, error.with_traceback(None))
        self._release_if_paused(request.id, commands)

    def add_earlier_turn(
        self, request: EngineRequest, turn: EarlierTurn, least_tokens: int, commands: StepCommands
    ) -> None:
        """Take in a request whose start comes back from decode, under a ticket that is held."""
        self._incoming[request.id] = _Incoming(
            request, turn.signed, digest=turn.digest, least_tokens=least_tokens
        )
        self._release_if_paused(request.id, commands)

    def tokens_to_load(
        self, request: EngineRequest, cached_tokens: int, commands: StepCommands
    ) -> int | None:
        """Return how many tokens to receive after `cached_tokens`, or None to be asked again."""
        incoming = self._incoming.get(request.id)
        if incoming is None:
            return None if request.first_sample_id in self._incoming else 0
        if incoming.restarted:
            self.queue.drop_reservation(request.id)
        if isinstance(incoming.signed, Lookup):
            self.take_answers(commands)
        if isinstance(incoming.signed, Lookup):
            return None  # blocks taken now could be those that a ready request needs
        incoming.cached_tokens = cached_tokens
        stop = request.prompt_tokens - self._rules.held_back
        if isinstance(incoming.signed, SignedTicket):
            stop = min(stop, incoming.signed.tokens)
        return stop - cached_tokens if stop - cached_tokens >= incoming.least_tokens else 0

    def start(
        self,
        request: EngineRequest,
        blocks: BlockTables,
        num_tokens: int,
        manager: BlockManager,
        commands: StepCommands,
    ) -> None:
        """Start to receive `num_tokens` of a request that has been given its blocks.

        If that fails, or this engine preempts the request later, it is computed here.
        """
        incoming = self._incoming.get(request.id)
        if incoming is None:
            return
        if not num_tokens:
            self._give_up(request.id, commands)
            return

        incoming.started = True
        self._received_bytes[request.id] = 0
        signed = incoming.signed
        assert not isinstance(signed, Lookup)  # it would have had no tokens to load
        tokens = range(incoming.cached_tokens, incoming.cached_tokens + num_tokens)
        tables = self._rules.tables(blocks, tokens.stop)
        digest = incoming.digest or request.identify()
        receive = Receive(request.id, signed, digest, tables, tokens, request.adapter)
        commands.receives.append(receive)
        if isinstance(signed, AltKVError):
            return
        # It has not had to wait after all, unless the workers have yet to hash its adapter.
        if signed in commands.holds and receive.adapter is None:
            commands.holds.remove(signed)
        for group, index in self._rules.incomplete_blocks(tokens.stop, signed.kept_from).items():
            manager.keep_out_of_prefix_cache(request.id, group, index + 1)

    def ended(self, request_id: str, outcome: Outcome | None, commands: StepCommands) -> None:
        """Note that every rank is done with a load. One with no outcome is another connector's.

        The workers do not tell vLLM of a failure with the cause "preempted". Such a request gives
        up its blocks, and waits for the ticket that prefill gives it when it runs again.
        """
        incoming = self._incoming.pop(request_id, None)
        lookup = self._answered.pop(request_id, None)
        if outcome is None:
            if incoming and incoming.started:
                logger.error("altkv computes request %s, as no rank reported on it", request_id)
                self.queue.restart(request_id)
        elif not outcome.failure:
            if request_id in self._received_bytes:
                self._received_bytes[request_id] = outcome.nbytes
        elif incoming and outcome.failure == "preempted":
            self._restart(incoming.request, lookup, commands)
        elif lookup and self._finder:
            self._finder.cancel(lookup)  # or prefill might keep a later ticket for it

    def forget(self, request_id: str, commands: StepCommands) -> int | None:
        """Note that a request has ended, and return the bytes that it received, if it loaded."""
        self._give_up(request_id, commands)
        return self._received_bytes.pop(request_id, None)

    def set_paused(self, paused: bool, commands: StepCommands) -> None:
        """Release the tickets of queued requests when the engine pauses.

        A prefill engine's own pause lasts until its offers have ended. Were their leases renewed,
        it would wait for this engine to resume.
        """
        self._paused = paused
        for request_id, incoming in list(self._incoming.items()):
            if not incoming.started and not incoming.request.awaits_load:
                self._release_if_paused(request_id, commands)

    def needs_a_step(self, commands: StepCommands) -> bool:
        """Return whether a paused engine must step, so that its workers end a lease."""
        if not self._paused:
            return False
        may_be_hashing = any(one.started and one.request.adapter for one in self._incoming.values())
        return bool(commands.releases or commands.aborts or commands.receives) or may_be_hashing

    def take_answers(self, commands: StepCommands) -> None:
        """Hold the tickets that have been found since the last call."""
        if not (self._finder and self._unanswered):
            return
        for lookup, answer in self._finder.take_answers():
            if incoming := self._unanswered.pop(lookup, None):
                incoming.signed = answer
                if isinstance(answer, SignedTicket):
                    self._answered[incoming.request.id] = lookup
                    commands.holds.append(answer)

    def close(self) -> None:
        """Stop the thread that looks tickets up."""
        if self._finder:
            self._finder.close()

    def _params_of_prompt(self, request: EngineRequest, commands: StepCommands) -> dict[str, Any]:
        """Return one prompt's of several. A request that was turned away stands for them all."""
        params = request.params
        if not request.rejected:
            return params_of_prompt(params, request.prompt_index)
        for index in range(1, prompt_count(params)):
            with contextlib.suppress(AltKVError):
                signed = read_params(params_of_prompt(params, index), self._admission)
                commands.releases.append(signed)
        return params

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
        self._incoming[request.id] = self._unanswered[lookup] = _Incoming(request, lookup)

    def _restart(
        self, request: EngineRequest, lookup: Lookup | None, commands: StepCommands
    ) -> None:
        self.queue.restart(request.id)
        error = TransferError("prefill has preempted the request: send it again", cause="aborted")
        incoming = self._incoming[request.id] = _Incoming(request, lookup or error, restarted=True)
        if lookup and self._finder:
            self._finder.ask_again(lookup)
            self._unanswered[lookup] = incoming
        self._release_if_paused(request.id, commands)

    def _release_if_paused(self, request_id: str, commands: StepCommands) -> None:
        incoming = self._incoming.get(request_id)
        # One whose ticket is wrong has no lease, and must still fail.
        if not self._paused or incoming is None or isinstance(incoming.signed, AltKVError):
            return
        logger.warning(
            "altkv released prefill's cache of request %s, as this engine is paused: "
            "it will compute that prompt itself",
            request_id,
        )
        self._received_bytes[request_id] = 0
        self._give_up(request_id, commands)

    def _give_up(self, request_id: str, commands: StepCommands) -> None:
        incoming = self._incoming.pop(request_id, None)
        if incoming is None or isinstance(incoming.signed, AltKVError):
            return
        if isinstance(incoming.signed, Lookup):
            assert self._finder is not None
            del self._unanswered[incoming.signed]
            self._finder.cancel(incoming.signed)
        elif incoming.started:
            commands.aborts.append(incoming.signed)
        else:
            self._answered.pop(request_id, None)
            commands.releases.append(incoming.signed)
