"""vLLM's queue of requests that wait for a load. vLLM gives a connector no hold on it."""

import weakref
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler as VllmScheduler

_add_request = VllmScheduler.add_request


class WaitingQueue:
    """For the scheduler's thread. It finds vLLM's scheduler when that is first given a request.

    With async scheduling, an engine that has nothing to compute keeps two empty steps in flight,
    and sleeps for a millisecond after each. The second only delays the news that a load has ended.
    vLLM 0.35 leaves it out for pipelines, and here for any engine that receives, unless it has data
    parallelism, whose replicas step together.

    Args:
        receives: Whether the engine's role includes that.
    """

    _scheduler: Any

    def __init__(self, kv_cache_manager: Any, *, receives: bool) -> None:
        self._receives = receives
        kv_cache_manager._altkv_unbound_queue = self
        VllmScheduler.add_request = _bind_and_add_request

    def restart(self, request_id: str) -> None:
        """Have vLLM free the blocks of a load that has just ended, and ask about it again.

        That is what it does with a failed load if `kv_load_failure_policy` is `recompute`.
        """
        scheduler = self._scheduler
        recomputes = scheduler.recompute_kv_load_failures
        scheduler.recompute_kv_load_failures = True
        scheduler._handle_failed_recving({request_id})
        scheduler.recompute_kv_load_failures = recomputes

    def drop_reservation(self, request_id: str) -> None:
        """Let other loads have the blocks that vLLM has set aside for a restarted request."""
        request = self._scheduler.requests[request_id]
        self._scheduler._unreserve_parked(request)
        self._scheduler._inflight_prefills.discard(request)

    def _bind(self, scheduler: Any) -> None:
        self._scheduler = weakref.proxy(scheduler)
        if self._receives and scheduler.parallel_config.data_parallel_size == 1:
            scheduler.skip_idle_steps = True


def _bind_and_add_request(scheduler: Any, request: Any) -> None:
    if queue := vars(scheduler.kv_cache_manager).pop("_altkv_unbound_queue", None):
        queue._bind(scheduler)
    _add_request(scheduler, request)
