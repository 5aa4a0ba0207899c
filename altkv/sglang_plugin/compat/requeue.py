"""Puts a request back into decode's queue when vLLM's prefill has preempted it during its stream.

It gives up its pages meanwhile, since prefill may first need decode to take other requests.
"""

import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.decode import DecodeRequest
from sglang.srt.managers.scheduler_components.request_list import move
from sglang.srt.mem_cache import common

from altkv.sglang_plugin.compat.receiver import KVReceiver

logger = logging.getLogger(__name__)

Original = Callable[..., Any]


def poll_transfers(original: Original, self: Any) -> list[int]:
    """Return the state of each transfer over all ranks. A preempted one has not failed."""
    polls: list[int] = original(self)
    for index, queued in enumerate(self.queue.items() if KVPoll.Failed in polls else ()):
        receiver = queued.kv_receiver
        is_ours = isinstance(receiver, KVReceiver)
        if polls[index] == KVPoll.Failed and is_ours and receiver.ask_again_if_preempted():
            polls[index] = KVPoll.Bootstrapping
    return polls


def move_transferred(original: Original, self: Any, dst: Any) -> Any:
    """Pass on the requests that have arrived, and send back those that await another ticket."""
    arrived = original(self, dst)
    for queued in list(self.queue.items()):
        if isinstance(queued.kv_receiver, KVReceiver) and queued.kv_receiver.awaits_ticket:
            _requeue(self, queued)
    return arrived


def _requeue(transfers: Any, queued: Any) -> None:
    req = queued.req
    logger.info("altkv: request %s was preempted, and waits for prefill to run it again", req.rid)
    common.release_kv_cache(req, transfers.tree_cache, checkpoint=False)
    req.reset_for_retract()
    transfers.req_to_metadata_buffer_idx_allocator.free(queued.metadata_buffer_index)
    waiting = transfers.scheduler.disagg_decode_prealloc_queue.queue
    move([DecodeRequest(req, queued.kv_receiver)], waiting, at=0)
