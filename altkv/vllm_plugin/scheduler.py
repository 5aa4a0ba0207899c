"""The connector in vLLM's scheduler: which requests are sent or received, and in which blocks.

vLLM runs a request with `n` above 1 as children named `0_ID`, `1_ID` and so on, with the same
`kv_transfer_params`. On prefill they make one offer. On decode child 0 uses it, and the others wait
for that and then take what they can from the prefix cache. So the ticket is used once, however
data parallelism has spread the children.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm.logger import init_logger
from vllm.v1.request import RequestStatus

from altkv.errors import AltKVError
from altkv.transfer.control.auth import Admission
from altkv.transfer.engine.rank import Outcome
from altkv.transfer.engine.tickets import (
    SignedTicket,
    first_child,
    prompt_digest,
    read_params,
    write_params,
)
from altkv.vllm_plugin.metadata import Receive, StepCommands, WorkerReport
from altkv.vllm_plugin.metrics import ConnectorStats
from altkv.vllm_plugin.offers import Offers
from altkv.vllm_plugin.prompt_rules import PromptRules

logger = init_logger(f"vllm.{__name__}")

Tables = Sequence[list[int]]

COMPLETED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


@dataclass
class Incoming:
    """A request that is to be received, until its receive has ended on every rank."""

    remote: SignedTicket | AltKVError
    cached: int = 0  # tokens that the prefix cache has
    started: bool = False


class Scheduler:
    def __init__(self, admission: Admission, spans: PromptRules) -> None:
        self.senders: list[str] = []  # empty unless this engine is a producer
        self.manager: Any = None  # vLLM's allocator
        self._admission, self._spans = admission, spans
        self._computing = False  # in the previous step, whose output may not be in yet
        self._work, self._figures = StepCommands(), ConnectorStats()
        self._loads: dict[str, Incoming] = {}
        self._offers = Offers(spans)
        self._outcomes: dict[tuple[str, str], Outcome] = {}  # over the ranks that have reported
        self._nbytes: dict[str, int] = {}  # for the responses of requests that were to be received

    def add(self, request: Any) -> None:
        """The lease is renewed from now on, as the request may wait long for its blocks."""
        params, request_id = _params(request), request.request_id
        if params.get("do_remote_prefill") and request_id == first_child(request_id):
            try:
                remote = read_params(params, self._admission)
            except AltKVError as error:
                self._loads[request_id] = Incoming(error.with_traceback(None))
            else:
                self._loads[request_id] = Incoming(remote)
                self._work.holds.append(remote)
        if params.get("do_remote_decode") and self.senders:
            self._offers.add(request)

    def will_load(self, request: Any) -> bool:
        return request.request_id in self._loads

    def tokens_to_load(self, request: Any, num_computed_tokens: int) -> int | None:
        """None means that vLLM should ask again later."""
        if (load := self._loads.get(request.request_id)) is None:
            return None if first_child(request.request_id) in self._loads else 0
        load.cached = num_computed_tokens
        stop: int = request.num_prompt_tokens - self._spans.held_back
        if isinstance(load.remote, SignedTicket):
            stop = min(stop, load.remote.tokens)
        return max(0, stop - num_computed_tokens)

    def allocated(self, request: Any, blocks: Tables, num_tokens: int) -> None:
        """A request loads once. If that fails or it is preempted later, it is computed here."""
        request_id = request.request_id
        if (load := self._loads.get(request_id)) is None:
            return
        if not num_tokens:
            self._give_up(request_id)
            return
        load.started, self._nbytes[request_id] = True, 0
        tokens, digest = range(load.cached, load.cached + num_tokens), prompt_digest(request)
        tables = self._spans.tables(blocks, tokens.stop)
        self._work.receives.append(Receive(request_id, load.remote, digest, tables, tokens))
        if isinstance(load.remote, SignedTicket):
            if load.remote in self._work.holds:  # it has not had to wait after all
                self._work.holds.remove(load.remote)
            # vLLM files in its prefix cache only the blocks after those that it counts as filed.
            unfilled = self._spans.unfilled_blocks(tokens.stop, load.remote.kept_from)
            for group, place in unfilled.items():
                filed = self.manager.coordinator.single_type_managers[group].num_cached_block
                filed[request_id] = max(filed.get(request_id, 0), place + 1)

    def update(self, output: Any) -> None:
        """Take in a step's `KVConnectorOutput`, which names a request once every rank is done."""
        report: WorkerReport = output.kv_connector_worker_meta or WorkerReport()
        for direction, outcomes in (("send", report.sends), ("receive", report.receives)):
            for request_id, outcome in outcomes:
                key = direction, request_id
                self._outcomes[key] = self._outcomes.get(key, Outcome()).join(outcome)
        if report.sent_bytes:
            self._figures.observe("sent_bytes", report.sent_bytes)
        for use in report.staging:
            self._figures.observe("staging", use)

        for request_id in output.finished_sending or ():
            self._offers.end(request_id)
            self._conclude("send", request_id)
        for request_id in output.finished_recving or ():
            self._loads.pop(request_id, None)
            outcome = self._conclude("receive", request_id)
            if request_id in self._nbytes and not outcome.failure:
                self._nbytes[request_id] = outcome.nbytes

    def finished(self, request: Any, blocks: Tables) -> tuple[bool, dict[str, Any] | None]:
        """Whether to keep the request's blocks, and the `kv_transfer_params` of its response."""
        self._give_up(request.request_id)
        nbytes = self._nbytes.pop(request.request_id, None)
        keep, params = False, None if nbytes is None else {"bytes_transferred": nbytes}
        asked = _params(request).get("do_remote_decode") and request.status in COMPLETED
        if asked and self.senders:
            keep, send = self._offers.make(request, blocks, self._work)
            kept_from = self._spans.kept_from(send.num_tokens)
            remote = SignedTicket(send.ticket, self.senders, send.num_tokens, kept_from)
            params = write_params(remote, self._admission)
        elif asked:
            logger.warning(
                "do_remote_decode was asked of a kv_consumer: check the router's engines"
            )
        self._offers.forget(request.request_id, self._work)
        return keep, params

    def take_commands(self, step: Any) -> StepCommands:
        """For the step that this `SchedulerOutput` describes."""
        work, self._work = self._work, StepCommands()
        self._offers.preview(step.num_scheduled_tokens, self.manager, work)
        # vLLM frees no block before the output of the last step that used it, but it may zero or
        # copy a load's blocks in this step.
        edited = step.new_block_ids_to_zero or step.kv_cache_block_copies
        work.edits_blocks = bool(edited) or self._spans.written_late
        work.idle = not (step.num_scheduled_tokens or self._computing)
        self._computing = bool(step.num_scheduled_tokens)
        return work

    def take_stats(self) -> ConnectorStats | None:
        figures, self._figures = self._figures, ConnectorStats()
        return None if figures.is_empty() else figures

    def _conclude(self, direction: str, request_id: str) -> Outcome:
        outcome = self._outcomes.pop((direction, request_id), Outcome())
        self._figures.observe_outcome(direction, outcome)
        return outcome

    def _give_up(self, request_id: str) -> None:
        if (load := self._loads.pop(request_id, None)) and isinstance(load.remote, SignedTicket):
            (self._work.aborts if load.started else self._work.releases).append(load.remote)


def _params(request: Any) -> dict[str, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, dict) else {}
