"""The connector in a vLLM worker: it carries out the scheduler's commands, and reports back."""

from collections.abc import Sequence
from dataclasses import replace

from altkv.core.chunks import CHUNKS
from altkv.core.identity import Identity
from altkv.errors import AltKVError
from altkv.transfer.data.memory import StagingMemory
from altkv.transfer.engine.identity import NONE, fact_text
from altkv.transfer.engine.rank import EndedTransfer, RankEndpoints
from altkv.transfer.engine.trials import RankFailure
from altkv.transfer.protocol.health import PeerStatus
from altkv.vllm_plugin.adapters import AdapterGate
from altkv.vllm_plugin.attention.options import kernel_backend
from altkv.vllm_plugin.caches import EngineCache
from altkv.vllm_plugin.compat.engine import WorkerConfig
from altkv.vllm_plugin.compat.log import get_logger
from altkv.vllm_plugin.compat.weights import WeightLoad
from altkv.vllm_plugin.metadata import Receive, StepCommands, WorkerReport
from altkv.vllm_plugin.publisher import Publisher

logger = get_logger(__name__)

# An idle engine steps every millisecond, and holds the GIL for a good part of that. So it waits for
# a transfer that is under way. A request that arrives meanwhile starts this much later at most.
IDLE_WAIT_SECONDS = 0.004
_ROUTINE_CAUSES = ("aborted", "preempted")


class Worker:
    """One rank's part in each of the engine's steps. It runs on the thread that runs the model.

    A step calls `start`, queues its forward pass, which may call `layer_done`, and calls
    `forward_done`. After sampling it calls `end_step`, `take_ended` and `take_report`. vLLM may
    also call the last two between steps. None waits for the GPU or raises for a bad request.

    Args:
        model: What the cache is computed from.
        staging: For each of the engine's roles, the sender's first.
        adapters: For an engine that serves LoRA adapters.
        starts_late: Whether a step's commands wait for its end, and for all its work on the GPU.
            Until then, HiSparse may still be copying earlier steps' rows to their blocks.

    Raises:
        AltKVError: If an endpoint cannot start.
    """

    def __init__(
        self,
        config: WorkerConfig,
        engine_cache: EngineCache,
        *,
        model: str | Identity,
        staging: Sequence[StagingMemory],
        adapters: AdapterGate | None = None,
        starts_late: bool = False,
    ) -> None:
        cache = engine_cache.cache
        self._engine_cache = engine_cache
        self._adapters = adapters
        self._config = config
        self._starts_late = starts_late
        self._waiting: StepCommands | None = None  # for the end of their step
        self._reloaded_from = NONE  # as a fact: the weights' path, if it is not the first one
        self._endpoints = RankEndpoints(
            cache,
            config.settings,
            config.roles,
            model=model,
            staging=staging,
            host=config.host,
            port=config.port,
            backend=kernel_backend(),
        )
        self._publisher = Publisher(
            self._endpoints,
            engine_cache,
            chunk_bytes=len(staging[0].tensor) // CHUNKS,
            splits_batches=config.splits_batches,
        )
        self._commands = StepCommands()  # of the step that is under way
        self._report = WorkerReport()
        self._reported_sent_bytes = 0
        self._reported_staging_used = 0
        self._reported_peers: tuple[PeerStatus, ...] = ()
        self._reported_a_receive = False  # since the last step ended
        for group in cache.spec.groups:
            logger.info("altkv rank %d holds its shard of %s", cache.rank, group)
        logger.info("altkv has %d MiB of staging for each role", len(staging[0].tensor) >> 20)

    @property
    def address(self) -> str | None:
        """Where decode finds this rank. It is None in a `kv_consumer`."""
        return self._endpoints.address

    def start(self, commands: StepCommands) -> None:
        """Carry out those of a step's commands that do not wait for its forward pass."""
        if self._starts_late:
            self._waiting = replace(commands, edits_blocks=True)
        else:
            self._start(commands)

    def _start(self, commands: StepCommands) -> None:
        if self._adapters:
            commands = self._adapters.admit(commands)
        self._commands = commands
        endpoints = self._endpoints
        for ticket in commands.withdrawals:
            endpoints.withdraw(ticket)
        for send in commands.sends:
            tables = self._engine_cache.tables(send.blocks)
            digest = self._with_weights(send.digest)
            endpoints.send(send.request_id, send.ticket, tables, send.num_tokens, digest)
        for ticket in commands.cancellations:
            endpoints.cancel(ticket)
        for ticket in commands.preemptions:
            endpoints.cancel(ticket, preempted=True)
        for begin in commands.begins:
            digest = self._with_weights(begin.digest)
            endpoints.begin(begin.request_id, begin.ticket, begin.num_tokens, digest)
        self._publisher.start(commands.publications)
        for signed in commands.aborts:
            endpoints.abort_receive(signed)
        for signed in commands.holds:
            endpoints.hold(signed)
        for receive in commands.receives:
            self._receive(receive)
        for signed in commands.releases:
            endpoints.release(signed)

    def layer_done(self, name: str) -> None:
        """Note that a layer's attention op has been queued, which may complete a band."""
        self._publisher.layer_done(name)

    def forward_done(self) -> None:
        """Publish what the forward pass computes, so that it need not wait for sampling."""
        self._publisher.forward_done()

    def end_step(self) -> None:
        """Offer what the step computes. All of its work, if it has any, is queued by now."""
        if self._waiting:
            waiting, self._waiting = self._waiting, None
            self._start(waiting)
        self.forward_done()  # which not every model runner reports
        commands, self._commands = self._commands, StepCommands()
        for send in commands.previews:
            tables = self._engine_cache.tables(send.blocks)
            digest = self._with_weights(send.digest)
            self._endpoints.preview(send.ticket, tables, send.num_tokens, digest)

        # The last step's results reach the scheduler only once this one has returned.
        has_news = self._reported_a_receive or self._endpoints.has_ended
        self._reported_a_receive = False
        may_wait = commands.idle and self._config.steps_alone and not has_news
        if may_wait and (self._endpoints.is_receiving or self._note_stats()):
            self._endpoints.wait_for_an_end(IDLE_WAIT_SECONDS)

    def take_ended(self) -> list[EndedTransfer]:
        """Return the transfers that have ended since the last call, and add them to the report.

        A stream is only in the report. vLLM does not know of it, as altkv holds its blocks.
        """
        transfers = self._endpoints.take_ended()
        for direction, request_id, outcome, error, stream_ticket in transfers:
            if stream_ticket:
                self._report.streams.append((stream_ticket, outcome))
                if error:
                    logger.warning("altkv ended the stream of request %s: %s", request_id, error)
            elif direction == "send":
                self._report.sends.append((request_id, outcome))
                if error:
                    logger.warning("altkv freed the blocks of request %s: %s", request_id, error)
            else:
                self._report.receives.append((request_id, outcome))
                self._reported_a_receive = True
                if outcome.failure:
                    failure = RankFailure(self._engine_cache.cache.rank, outcome.failure, error)
                    self._report.failures.append((request_id, failure))
                    log = logger.info if outcome.failure in _ROUTINE_CAUSES else logger.error
                    log("altkv could not load request %s: %s", request_id, error)
        return [transfer for transfer in transfers if not transfer.stream_ticket]

    def take_report(self) -> WorkerReport | None:
        """Return what the scheduler has not been told yet, or None if there is nothing."""
        self._note_stats()
        if (peers := self._endpoints.peers()) is not self._reported_peers:
            self._reported_peers = peers
            self._report.peers.append((self._engine_cache.cache.rank, peers))
        report, self._report = self._report, WorkerReport()
        return None if report == WorkerReport() else report

    def on_weight_load(self, load: WeightLoad) -> None:
        """Give up what was computed under the old weights, and take up the layer's new scales.

        Raises:
            AltKVError: If a scale is not positive and finite.
        """
        reason = "the engine loaded new weights meanwhile"
        self._endpoints.abort_all(reason)
        if self._adapters:
            self._adapters.spoil_waiting(reason)
        if not self._config.settings.model:  # which stands for the weights, wherever they are
            moved = load.model_path != self._config.model_path
            self._reloaded_from = fact_text(load.model_path) if moved else NONE
        if load.scales:
            self._engine_cache.set_layer_scales(load.layer, load.scales)

    def before_sleep(self) -> None:
        """End every transfer, as vLLM is about to take the cache's memory away."""
        reason = "the engine gave up its cache's memory meanwhile"
        self._endpoints.drain(reason)
        if self._adapters:
            self._adapters.spoil_waiting(reason)

    def close(self) -> None:
        """Stop the transfers. Afterwards nothing touches the cache."""
        self._endpoints.close()
        if self._adapters:
            self._adapters.close()

    def _receive(self, receive: Receive) -> None:
        if isinstance(receive.signed, AltKVError):
            self._endpoints.refuse_receive(receive.request_id, receive.signed)
            return
        self._endpoints.receive(
            receive.request_id,
            receive.signed,
            self._engine_cache.tables(receive.blocks),
            receive.tokens,
            self._with_weights(receive.digest),
            after_queued_work=self._commands.edits_blocks,
        )

    def _with_weights(self, prompt: Identity) -> Identity:
        """The endpoints keep the model's identity from the start, so a new path is noted here."""
        return Identity(prompt.name, {**prompt.facts, "weights reloaded from": self._reloaded_from})

    def _note_stats(self) -> int:
        """Add the endpoints' figures to the next report, and return the staging that is in use."""
        sent_bytes, used, peak = self._endpoints.stats()
        self._report.sent_bytes += sent_bytes - self._reported_sent_bytes
        self._reported_sent_bytes = sent_bytes
        if used != self._reported_staging_used or peak != used:
            self._report.staging.append((self._engine_cache.cache.rank, used, peak))
            self._reported_staging_used = used
        return used
