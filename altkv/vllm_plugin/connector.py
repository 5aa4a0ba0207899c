"""`AltKVConnector`: vLLM's connector interface, passed on to `Scheduler` and `Worker`."""

from functools import partial
from typing import Any, ClassVar

import torch

from altkv.vllm_plugin.compat.version import check_version

check_version()

from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from altkv.errors import AltKVError
from altkv.transfer.control.addresses import is_loopback
from altkv.transfer.engine.push.announcer import Announcer
from altkv.transfer.engine.push.finder import Finder
from altkv.vllm_plugin.adapters import AdapterGate
from altkv.vllm_plugin.caches import EngineCache, adopt_cache
from altkv.vllm_plugin.compat import engine, hooks, neighbours, ranks, scheduling, weights
from altkv.vllm_plugin.compat.adapters import watch_adapters
from altkv.vllm_plugin.compat.completions import answer_for_every_prompt
from altkv.vllm_plugin.compat.engine import read_settings
from altkv.vllm_plugin.compat.hisparse import has_host_pages
from altkv.vllm_plugin.compat.identity import model_identity
from altkv.vllm_plugin.compat.log import forward_library_logs
from altkv.vllm_plugin.compat.requests import EngineRequest, keep_client_ids
from altkv.vllm_plugin.compat.support import check_supported
from altkv.vllm_plugin.compat.v034 import in_current_form
from altkv.vllm_plugin.compat.waiting import WaitingQueue
from altkv.vllm_plugin.metadata import RankAddress, StepCommands, WorkerReport
from altkv.vllm_plugin.metrics import ConnectorStats, PrometheusMetrics
from altkv.vllm_plugin.monitor import Monitor
from altkv.vllm_plugin.prompt_rules import PromptRules
from altkv.vllm_plugin.pushes import Pushes
from altkv.vllm_plugin.returns import Returns
from altkv.vllm_plugin.scheduler import Scheduler
from altkv.vllm_plugin.staging import StagingReservation
from altkv.vllm_plugin.worker import Worker

# The API server makes no connector, but imports this module to check its config.
answer_for_every_prompt()


class AltKVConnector(KVConnectorBase_V1, SupportsHMA):
    """Passes vLLM's calls on. Its base class says what each method takes and returns.

    vLLM makes one in the scheduler and one in each worker, and calls each from that process's main
    thread.

    Raises:
        AltKVError: If a setting is bad, or the engine has a feature that altkv refuses.
    """

    _cache_hit_source = CacheHitSource.P2P
    # vLLM asks the class for `kv_cache_access` before it makes the worker's instance.
    _staging: ClassVar[StagingReservation] = StagingReservation()

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        hooks.check_hooks(AltKVConnector)
        self._cache_plan = in_current_form(kv_cache_config)
        check_supported(vllm_config, self._cache_plan)
        neighbours.watch_multi_connector()
        settings = read_settings(self._kv_transfer_config)
        admission, timeout = settings.admission(), settings.timeout_seconds
        rules = PromptRules(scheduling.read_scheduling_config(vllm_config, self._cache_plan))
        allow_remote = not is_loopback(engine.side_channel_host())
        new_finder = partial(Finder, admission, allow_remote=allow_remote, timeout=timeout)
        self._scheduler = Scheduler(admission, rules, new_finder)
        if settings.bidirectional_kv_xfer:
            self._scheduler.returns = Returns(admission, rules, settings.kv_recompute_threshold)
        self._sends = engine.read_roles(self._kv_transfer_config).sends
        if role is KVConnectorRole.SCHEDULER and self._sends and settings.transfer_mode == "push":
            forward_library_logs()
            host, port, runs_here = engine.read_directory_config(vllm_config)
            announcer = Announcer(admission, host, port, runs_directory=runs_here, timeout=timeout)
            self._scheduler.pushes = Pushes(announcer, admission, rules)
        self._monitor = Monitor()
        self._cache: EngineCache | None = None
        self._worker: Worker | None = None
        self._is_replica = False  # of another worker's cache, so that it has nothing to send
        self._unsent: set[str] = set()  # a replica's requests, for which vLLM still waits
        gpu = engine.worker_gpu() if role is KVConnectorRole.WORKER else None
        self._step_bytes = engine.profiled_step_bytes(vllm_config, gpu) if gpu else 0

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """Only altkv's kernels touch the cache, so it may be any kind of allocation.

        By default vLLM gives its cache all the memory that is free, and makes the connector
        afterwards. This question is the only one that a worker asks before it measures that
        memory, so staging is set aside here.
        """
        settings = read_settings(kv_transfer_config)
        gpu = engine.worker_gpu()
        if gpu:
            roles = engine.read_roles(kv_transfer_config)
            cls._staging.reserve(gpu, settings.staging_sizes(roles, gpu.type))
        return KVCacheAccess.IN_PROCESS

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        """The cache wakes at the same addresses. NIXL knows only staging, which stays awake."""
        return True

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> ConnectorStats:
        return ConnectorStats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> PrometheusMetrics:
        return PrometheusMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        others = neighbours.in_scheduler(self, kv_cache_manager)
        self._scheduler.shares_requests = others.hand_over
        takes_turns = self._scheduler.returns and self._kv_transfer_config.is_kv_producer
        if takes_turns and not others.recompute_failed_loads:
            raise AltKVError(
                "with bidirectional_kv_xfer, a turn that comes after decode has dropped the last "
                'one\'s cache would fail: give prefill "kv_load_failure_policy": "recompute"'
            )
        self._scheduler.manager = scheduling.BlockManager(kv_cache_manager)
        receives = engine.read_roles(self._kv_transfer_config).receives
        self._scheduler.loads.queue = WaitingQueue(kv_cache_manager, receives=receives)
        scheduling.watch_pauses(kv_cache_manager, self._scheduler.set_paused)
        keep_client_ids()

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], RankAddress]
    ) -> None:
        """vLLM 0.34's `MultiConnector` gives every connector the metadata of just one of them."""
        if not self._sends:
            return
        workers = [metadata[rank] for rank in sorted(metadata)]
        if not workers or not all(isinstance(worker, RankAddress) for worker in workers):
            raise hooks.unsupported("it does not pass the workers' addresses to the scheduler")
        self._scheduler.senders = [worker.address for worker in workers]

    def on_new_request(self, request: Any) -> None:
        if self._sends and not self._scheduler.senders:
            raise hooks.unsupported("it has not asked the workers for their addresses")
        view = self._view(request)
        self._monitor.add(view)
        self._scheduler.add(view)

    def may_load_async(self, request: Any) -> bool:
        return request.request_id in self._scheduler.loads

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        count = self._scheduler.tokens_to_load(self._view(request), num_computed_tokens)
        return count, bool(count)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        """A load restores windows that vLLM would otherwise rebuild by replay."""
        return tuple(self._kv_cache_config.transfer_group_ids)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        tables = scheduling.read_block_tables(blocks)
        self._scheduler.allocated(self._view(request), tables, num_external_tokens)

    def has_pending_push_work(self) -> bool:
        """It is the one way to have a paused or idle engine take a step."""
        return self._scheduler.needs_a_step()

    def has_pending_block_frees(self) -> bool:
        """A preempted stream's blocks come free a little later, and no more need be preempted."""
        pushes = self._scheduler.pushes
        return pushes is not None and pushes.is_freeing_blocks

    def build_connector_meta(self, scheduler_output: Any) -> StepCommands:
        commands = self._scheduler.take_commands(scheduling.read_step(scheduler_output))
        self._monitor.scheduled(commands, ranks=len(self._scheduler.senders))
        return commands

    def update_connector_output(self, connector_output: Any) -> None:
        results = scheduling.read_results(connector_output)
        self._scheduler.update(results)
        self._monitor.update(results.report)

    def get_kv_connector_stats(self) -> ConnectorStats | None:
        """Workers have none: they report to the scheduler, which counts each request once."""
        return self._monitor.add_to(self._scheduler.take_stats())

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        view = self._view(request)
        keep_blocks, params = self._scheduler.finished(view, block_ids)
        return keep_blocks, self._monitor.finished(view, is_offered=keep_blocks) or params

    def _view(self, request: Any) -> EngineRequest:
        return EngineRequest(request, self._vllm_config, self._kv_cache_config)

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        place = ranks.worker_place(self._vllm_config.parallel_config)
        if place is None:
            self._is_replica = True
            return
        stage, tp_rank = place
        self._cache = adopt_cache(
            self._vllm_config, self._cache_plan, kv_caches, stage=stage, tp_rank=tp_rank
        )

    def on_kv_cache_ready(self) -> None:
        """The threads start only now, as their CUDA calls could spoil a graph capture."""
        if self._is_replica:
            return
        if self._cache is None:
            raise hooks.unsupported("it has not registered its cache")
        forward_library_logs()
        engine.exempt_transfers_from_jit_monitor()
        vllm_config, cache = self._vllm_config, self._cache.cache
        others = neighbours.in_worker(self)
        config = engine.read_worker_config(vllm_config, cache.rank, port_is_taken=others.hand_over)
        sizes = config.settings.staging_sizes(config.roles, cache.device.type)
        adapter_watch = watch_adapters(vllm_config)
        self._worker = Worker(
            config,
            self._cache,
            model=model_identity(vllm_config, config.settings.model),
            staging=self._staging.take(
                cache.device,
                sizes,
                self._step_bytes,
                buffer_device=engine.buffer_device(vllm_config),
            ),
            adapters=AdapterGate(adapter_watch) if adapter_watch else None,
            starts_late=has_host_pages(self._cache_plan),
        )
        weights.watch_weights(vllm_config, self._cache.layer_names, self._worker.on_weight_load)

    def unregister_kv_caches(self) -> None:
        """vLLM's pause waits for offers, but one that keeps its requests may leave a fetch."""
        if self._worker:
            self._worker.before_sleep()

    def get_handshake_metadata(self) -> RankAddress | None:
        """vLLM 0.34 has no `on_kv_cache_ready`, but this too comes after its graph captures."""
        if self._worker is None:
            self.on_kv_cache_ready()
        address = self._worker.address if self._worker else None
        return RankAddress(address) if address else None

    def bind_connector_metadata(self, connector_metadata: StepCommands) -> None:
        """This comes before the step's forward pass, so transfers do not queue behind that."""
        super().bind_connector_metadata(connector_metadata)
        if self._worker:
            self._worker.start(connector_metadata)
        elif self._is_replica:
            self._unsent.update(send.request_id for send in connector_metadata.sends)
        elif connector_metadata.receives or connector_metadata.sends or connector_metadata.begins:
            raise hooks.unsupported("it has not told the workers that their cache is ready")

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        if self._worker:
            self._worker.layer_done(layer_name)

    def finish_forward(self) -> None:
        if self._worker:
            self._worker.forward_done()

    def wait_for_save(self) -> None:
        if self._worker:
            self._worker.end_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = KVConnectorTransferResults(finished_sending=self._unsent)
        self._unsent = set()
        for ended in self._worker.take_ended() if self._worker else ():
            if ended.direction == "send":
                results.finished_sending.add(ended.request_id)
            else:
                results.finished_recving.add(ended.request_id)
                # `Loads` restarts a preempted one, whatever `kv_load_failure_policy` is.
                if ended.outcome.failure not in (None, "preempted"):
                    results.failed_recving.add(ended.request_id)
        return results

    def build_connector_worker_meta(self) -> WorkerReport | None:
        return self._worker.take_report() if self._worker else None

    def shutdown(self) -> None:
        self._scheduler.close()
        if self._worker:
            self._worker.close()

    # A request runs only once all of it has been received, so no forward pass waits for a load.

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass
