"""`AltKVConnector`: vLLM's connector interface, passed on to `Scheduler` and `Worker`."""

from typing import Any, ClassVar

import torch

from altkv.vllm_plugin.compat.version import check_version

check_version()

from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed import get_pp_group, get_tp_group, model_parallel_is_initialized
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA
from vllm.logger import init_logger

from altkv.transfer.data.memory import StagingMemory
from altkv.transfer.engine.settings import read_settings, staging_pools
from altkv.vllm_plugin.caches import EngineCache, adopt_cache
from altkv.vllm_plugin.compat.support import check_supported
from altkv.vllm_plugin.metadata import RankAddress, StepCommands, WorkerReport
from altkv.vllm_plugin.metrics import ConnectorStats, PrometheusMetrics
from altkv.vllm_plugin.prompt_rules import PromptRules
from altkv.vllm_plugin.scheduler import Scheduler
from altkv.vllm_plugin.worker import Worker

logger = init_logger(f"vllm.{__name__}")


class AltKVConnector(KVConnectorBase_V1, SupportsHMA):
    """vLLM makes one of these in the scheduler and one in each worker."""

    _early_staging: ClassVar[list[StagingMemory]] = []

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        check_supported(vllm_config, kv_cache_config)
        admission = read_settings(self._kv_transfer_config).admission()
        self._scheduler = Scheduler(admission, PromptRules(vllm_config, kv_cache_config))
        self._cache: EngineCache | None = None
        self._worker: Worker | None = None

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """Only altkv's kernels touch the cache, so it may be any kind of allocation.

        By default vLLM gives its cache all the memory that is free, and makes the connector
        afterwards. This question is the only one that a worker asks before it measures that
        memory, so staging is set aside here.
        """
        read_settings(kv_transfer_config)
        in_gpu_worker = torch.cuda.is_initialized() and model_parallel_is_initialized()
        if in_gpu_worker and not AltKVConnector._early_staging:
            device = torch.device("cuda", torch.cuda.current_device())
            for size in staging_pools(kv_transfer_config, "cuda"):
                AltKVConnector._early_staging.append(StagingMemory(device, size))
                logger.info("altkv reserved %d MiB of staging", size >> 20)
        return KVCacheAccess.IN_PROCESS

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return False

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
        self._scheduler.manager = kv_cache_manager

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], RankAddress]
    ) -> None:
        self._scheduler.senders = [metadata[rank].address for rank in sorted(metadata)]

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def may_load_async(self, request: Any) -> bool:
        return self._scheduler.will_load(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        count = self._scheduler.tokens_to_load(request, num_computed_tokens)
        return count, bool(count)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks.get_block_ids(), num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> StepCommands:
        return self._scheduler.take_commands(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.update(connector_output)

    def get_kv_connector_stats(self) -> ConnectorStats | None:
        """Workers have none: they report to the scheduler, which counts each request once."""
        return self._scheduler.take_stats()

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self._scheduler.finished(request, block_ids)

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._cache = adopt_cache(
            self._vllm_config,
            self._kv_cache_config,
            kv_caches,
            stage=get_pp_group().rank_in_group,
            tp_rank=get_tp_group().rank_in_group,
        )

    def on_kv_cache_ready(self) -> None:
        """The threads start only now, as their CUDA calls could spoil a graph capture."""
        assert self._cache is not None
        self._worker = Worker(self._vllm_config, self._cache, self._early_staging)

    def get_handshake_metadata(self) -> RankAddress | None:
        sender = self._worker.sender if self._worker else None
        return RankAddress(sender.address) if sender else None

    def bind_connector_metadata(self, connector_metadata: StepCommands) -> None:
        """This comes before the step's forward pass, so transfers do not queue behind that."""
        super().bind_connector_metadata(connector_metadata)
        if self._worker:
            self._worker.start(connector_metadata)

    def wait_for_save(self) -> None:
        if self._worker:
            self._worker.end_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        if self._worker:
            return self._worker.results()
        return super().get_transfer_results(finished_req_ids)

    def build_connector_worker_meta(self) -> WorkerReport | None:
        return self._worker.take_report() if self._worker else None

    def shutdown(self) -> None:
        if self._worker:
            self._worker.close()

    # Whole requests move between steps, so there is nothing to do within a forward pass.

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        pass
