"""vLLM's schedulers, for engines whose pool of blocks must be in a known state.

A pool is fresh only once, and no two are used alike. So an untimed request may say in which order
the free blocks are handed out next, and a handover's responses say how its blocks really lay.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler


def arrange(pool: Any, order: Sequence[int]) -> None:
    """Sort a vLLM pool's free blocks into `order`, which names every block, free or not."""
    queue = pool.free_block_queue
    places = {block: place for place, block in enumerate(order)}
    free = queue.popleft_n(queue.num_free_blocks)
    queue.append_n(sorted(free, key=lambda block: places[block.block_id]))


def count_runs(blocks: Sequence[int]) -> int:
    """Count the runs of adjacent blocks in a table."""
    return 1 + sum(after != before + 1 for before, after in itertools.pairwise(blocks))


class ArrangedScheduler(Scheduler):
    """Reads `free_blocks` from a request's `vllm_xargs`, and answers with `block_runs`."""

    def add_request(self, request: Any) -> None:
        order = (request.sampling_params.extra_args or {}).get("free_blocks")
        if order:
            arrange(self.kv_cache_manager.block_pool, order)
        if "signal" in (request.kv_transfer_params or {}):
            self.skip_idle_steps = True  # for the ceiling, as altkv's connector sets it
        super().add_request(request)

    def _connector_finished(self, request: Any) -> tuple[bool, dict[str, Any] | None]:
        keep, params = super()._connector_finished(request)
        if request.kv_transfer_params:
            (blocks,) = self.kv_cache_manager.get_block_ids(request.request_id)
            runs = count_runs(blocks[: request.num_prompt_tokens // self.block_size])
            params = (params or {}) | {"block_runs": runs}
        return keep, params


class AsyncArrangedScheduler(ArrangedScheduler, AsyncScheduler):
    """The same with async scheduling, which is vLLM's default on a GPU."""
