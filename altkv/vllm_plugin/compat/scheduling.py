"""vLLM's scheduler, as the connector's sees it: cache groups, blocks, steps and pauses."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler as VllmScheduler
from vllm.v1.core.single_type_kv_cache_manager import CircularBufferManager

from altkv.core.retention import AllTokens, ChunkedAttention, Retention, SlidingWindow, Snapshot
from altkv.core.validate import MAX_REQUEST_TOKENS
from altkv.vllm_plugin.compat.hisparse import has_host_pages
from altkv.vllm_plugin.compat.support import has_one_block, local_attention
from altkv.vllm_plugin.metadata import WorkerReport

BlockTables = Sequence[list[int]]  # a request's, one for each of vLLM's cache groups

_MASKING_ALL2ALL = ("nixl_ep", "mooncake_ep")  # these mask a failed rank without being asked to


class CacheGroup(NamedTuple):
    """Layers that share a block table."""

    retention: Retention
    block_size: int


class SchedulingConfig(NamedTuple):
    """What decides which of a prompt's tokens move.

    Attributes:
        model_has_window: Whether it has windows or chunks, even if this engine keeps every token.
        recomputed_tokens: How many of a prompt's last tokens a drafter needs to run again.
        speculates: Whether the engine has speculative decoding.
        masks_faults: Whether a step goes on without the experts of a rank that has failed. vLLM
            learns only from the step's output that its values are wrong.
        has_host_pages: Whether pages are whole only in the step after the one that computes them.
    """

    groups: Sequence[CacheGroup]
    model_has_window: bool
    recomputed_tokens: int
    speculates: bool
    masks_faults: bool
    has_host_pages: bool


class ScheduledStep(NamedTuple):
    """A step that is about to go to the workers.

    Attributes:
        tokens: How many it computes, by request.
        edits_blocks: Whether it zeroes or copies blocks.
        trusts_a_load: Whether it computes from what another connector loads during it. If that
            load fails, vLLM learns only from the step's output that its values are wrong.
    """

    tokens: Mapping[str, int]
    edits_blocks: bool
    trusts_a_load: bool


class StepResults(NamedTuple):
    """What came back from a step. A request is in `sent` or `received` once every rank is done."""

    report: WorkerReport
    sent: Collection[str]
    received: Collection[str]


def read_scheduling_config(vllm_config: Any, kv_cache_config: Any) -> SchedulingConfig:
    """Return what the scheduler needs of a `VllmConfig` and a `KVCacheConfig`."""
    model = vllm_config.model_config
    chunk_size = getattr(model, "attention_chunk_size", None)
    groups = kv_cache_config.kv_cache_groups
    parallel = vllm_config.parallel_config
    return SchedulingConfig(
        groups=[CacheGroup(_retention(group), _block_tokens(group)) for group in groups],
        model_has_window=bool(model.get_sliding_window() or chunk_size),
        recomputed_tokens=max(0, vllm_config.num_prefill_lookahead_tokens - 1),
        speculates=vllm_config.speculative_config is not None,
        masks_faults=parallel.enable_fault_tolerance
        or parallel.all2all_backend in _MASKING_ALL2ALL,
        has_host_pages=has_host_pages(kv_cache_config),
    )


def _retention(group: Any) -> Retention:
    local = local_attention(group)
    if "window" in local:
        return SlidingWindow(size=local["window"], step=group.block_size)
    if "attention_chunk" in local:
        return ChunkedAttention(size=local["attention_chunk"], step=group.block_size)
    if has_one_block(group):
        return Snapshot(rows=1)  # a scheduler knows a state only as a whole
    return AllTokens()


def _block_tokens(group: Any) -> int:
    """A ring's one block serves every token."""
    is_ring = issubclass(group.manager_cls, CircularBufferManager)
    return MAX_REQUEST_TOKENS if is_ring else int(group.block_size)


def read_step(scheduler_output: Any) -> ScheduledStep:
    """Return what the connector needs of a `SchedulerOutput`."""
    edits = scheduler_output.new_block_ids_to_zero or scheduler_output.kv_cache_block_copies
    tokens = scheduler_output.num_scheduled_tokens
    return ScheduledStep(tokens, bool(edits), scheduler_output.has_sync_kv_loads)


def read_results(connector_output: Any) -> StepResults:
    """Return what the connector needs of a `KVConnectorOutput`."""
    return StepResults(
        report=connector_output.kv_connector_worker_meta or WorkerReport(),
        sent=connector_output.finished_sending or (),
        received=connector_output.finished_recving or (),
    )


def read_block_tables(kv_cache_blocks: Any) -> BlockTables:
    """Return the numbers of a `KVCacheBlocks`."""
    return list(kv_cache_blocks.get_block_ids())


class PinnedBlocks:
    """Blocks that vLLM gives to no other request, whatever becomes of the one that has them."""

    def __init__(self, kv_cache_manager: Any) -> None:
        self._manager = kv_cache_manager
        self._blocks: dict[int, Any] = {}  # by number

    def add(self, request_id: str, entries: Sequence[range]) -> None:
        """Pin these entries of a request's table for each group, unless they are pinned."""
        tables = self._manager.get_blocks(request_id).blocks
        new = {
            block.block_id: block
            for table, span in zip(tables, entries, strict=True)
            for block in table[span.start : span.stop]
            if block.block_id not in self._blocks
        }
        self._manager.block_pool.touch(list(new.values()))
        self._blocks |= new

    def release(self) -> None:
        """Unpin them all. As when vLLM frees a request, its last blocks are the first evicted."""
        self._manager.block_pool.free_blocks(reversed(self._blocks.values()))
        self._blocks = {}


class BlockManager:
    """vLLM's allocator, for the scheduler's thread."""

    def __init__(self, kv_cache_manager: Any) -> None:
        self._manager = kv_cache_manager

    def tables(self, request_id: str, num_tokens: int) -> BlockTables:
        """Return the blocks that hold a request's first `num_tokens`."""
        return list(self._manager.get_block_ids_for_computed_tokens(request_id, num_tokens))

    def pinned_blocks(self) -> PinnedBlocks:
        """Return a new, empty set of them."""
        return PinnedBlocks(self._manager)

    def keep_out_of_prefix_cache(self, request_id: str, group: int, num_blocks: int) -> None:
        """Keep the first `num_blocks` of a request's table from serving other requests."""
        # vLLM files only the blocks after those that it counts as filed.
        filed = self._manager.coordinator.single_type_managers[group].num_cached_block
        filed[request_id] = max(filed.get(request_id, 0), num_blocks)


_set_pause_state = VllmScheduler.set_pause_state


def watch_pauses(kv_cache_manager: Any, listener: Callable[[bool, bool], None]) -> None:
    """Call `listener` each time that the engine pauses or resumes.

    It is told whether the engine is paused, and whether even its running requests have stopped.
    vLLM has no hook for this, and its allocator is all that a connector is given of its scheduler.
    """

    def set_pause_state(scheduler: Any, pause_state: Any) -> None:
        _set_pause_state(scheduler, pause_state)
        tell = getattr(scheduler.kv_cache_manager, "_altkv_pause_listener", None)
        if tell is not None:
            tell(pause_state != PauseState.UNPAUSED, pause_state == PauseState.PAUSED_ALL)

    kv_cache_manager._altkv_pause_listener = listener
    VllmScheduler.set_pause_state = set_pause_state
