"""SGLang's KV sender, and the hooks that tell it of its request's steps.

SGLang calls `send` with each chunk's pages, once the forward pass that wrote them is done and the
radix cache can no longer swap them for others. For the last chunk that is late: the scheduler first
takes in the step's result, and may launch another step before it. So where it is safe, the last
chunk is published as soon as its step has been launched, behind that step's work on the GPU.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from sglang.srt.disaggregation.base.conn import BaseKVSender, KVPoll, KVTransferMetric
from sglang.srt.managers.req_types import FINISH_LENGTH
from sglang.srt.mem_cache.common import kv_to_page_indices
from sglang.srt.runtime_context import get_schedule

from altkv.cache.indices import HostIndices
from altkv.sglang_plugin.compat.manager import KVManager
from altkv.sglang_plugin.prefill import PrefillRank
from altkv.sglang_plugin.rank import ABORTED, ON_ANOTHER_RANK
from altkv.sglang_plugin.routes import RequestRoute

Original = Callable[..., Any]


class KVSender(BaseKVSender):
    """One request on one prefill rank. It is of use only after `attach`.

    Attributes:
        published_early: Whether its last chunk left before SGLang's `send`.
    """

    # SGLang sets this when a forward pass in flight may still write the next `send`'s pages.
    _next_send_wait_event: Any = None

    def __init__(self, mgr: KVManager, bootstrap_room: int, **_: Any) -> None:
        assert isinstance(mgr.rank, PrefillRank)
        self.kv_mgr = mgr
        self.bootstrap_room = bootstrap_room
        self.published_early = False
        self._rank = mgr.rank
        self._pages: HostIndices = np.zeros(0, np.int64)  # those published so far
        self._is_computed = False

    def attach(self, req: Any) -> None:
        """Announce the request, and make it end where decode is to take over."""
        route, self._prompt = self.kv_mgr.admit(req)
        self._req = req
        self._outgoing = self._rank.add(route, self._prompt)
        self._hands_over_token = isinstance(route, RequestRoute) and route.hands_over_token
        self._tokens = len(req.origin_input_ids)  # that are on offer
        # Decode runs the last token, which recurrent state must not take in twice, and which
        # reaches one further back than a window is kept.
        if self.kv_mgr.pools.keeps_only_an_end and not self._hands_over_token:
            self._tokens -= 1
            if self._tokens:
                req.origin_input_ids = req.origin_input_ids[:-1]
                req.logprob_start_len = min(req.logprob_start_len, self._tokens)

    def init(self, num_kv_indices: int, aux_index: int | None = None) -> None:
        """Note the request's row for its first token."""
        self._row = aux_index

    def begin(self) -> None:
        """Give decode the ticket, as one of the request's steps is about to be launched."""
        self.kv_mgr.follow_scales(self._outgoing)
        kept_from = self.kv_mgr.pools.kept_from(self._tokens)
        self._rank.begin(self._outgoing, self._prompt, self._tokens, kept_from)
        if self._req.extend_end >= self._tokens:
            self._outgoing.announce_end()

    def publish_early(self) -> None:
        """Publish the rest of the prompt, if the step that has just been launched completes it.

        Only a request whose decode waits for the first token does so, since SGLang may yet discard
        the step's output. A window's pages and a state's slot are known only later.
        """
        req, manager = self._req, self.kv_mgr
        scheduler, pools = manager.scheduler, manager.pools
        tree = scheduler.tree_cache
        can_hold_pages = hasattr(tree, "defer_device_frees") or not tree.supports_prefix_sharing()
        is_last = req.extend_end >= self._tokens
        if not (is_last and self._hands_over_token and can_hold_pages) or pools.keeps_only_an_end:
            return
        start = len(self._pages) * pools.page_size
        slots = scheduler.req_to_token_pool.req_to_token[req.kv.req_pool_idx, start : self._tokens]
        # This copy is on the scheduler's stream, which does not yet wait for the new step.
        self._pages = np.concatenate([self._pages, kv_to_page_indices(slots, pools.page_size)])
        self.published_early = True
        overlaps = get_schedule().launches_before_result
        with scheduler.forward_stream_ctx if overlaps else contextlib.nullcontext():
            self._outgoing.publish(pools.tables(self._pages, self._tokens), self._tokens)

    def send(
        self, kv_indices: HostIndices, state_indices: Any = None, num_kv_tokens: int | None = None
    ) -> None:
        """Publish the next pages. With the last come a window or a state, and the first token."""
        event, self._next_send_wait_event = self._next_send_wait_event, None
        is_last = state_indices is not None
        if not self.published_early and self._tokens:
            self._pages = np.concatenate([self._pages, kv_indices])
            pools = self.kv_mgr.pools
            stop = self._tokens if is_last else len(self._pages) * pools.page_size
            tables = pools.tables(self._pages, stop, state_indices)
            with self._after(event):
                self._outgoing.publish(tables, stop, None if is_last else pools.full_layers)
        if is_last:
            self._is_computed = True
            if self._hands_over_token:
                assert self._row is not None
                self._rank.hand_over_token(self._outgoing, self.kv_mgr.token_rows.read(self._row))
            else:
                self._answer_now()

    def poll(self) -> int:
        """Return the request's state. Prefill never waits for decode before it computes."""
        self._rank.update()
        if self._outgoing.error:
            return int(KVPoll.Failed)
        if not self._is_computed:
            return int(KVPoll.WaitingForInput)
        return int(KVPoll.Transferring if self._outgoing.outcome is None else KVPoll.Success)

    def abort(self) -> None:
        """Fail the request. SGLang may free its pages next, so this waits until none is read."""
        self._outgoing.fail(ABORTED)
        self.clear()

    def failure_exception(self) -> None:
        """Do as `abort`, and raise the reason."""
        self._outgoing.fail(ON_ANOTHER_RANK)
        self.clear()
        raise RuntimeError(f"altkv: {self._outgoing.error}")

    def failed_by_requested_abort(self) -> bool:
        """Return whether the client or decode ended it. A router then reports decode's error."""
        return self._outgoing.error is not None and self._outgoing.error.cause == "aborted"

    def clear(self) -> None:
        """End the request."""
        self._rank.close(self._outgoing)

    def get_transfer_metric(self) -> Any:
        """Return nothing: a transfer has no time of its own, as it runs during prefill."""
        return KVTransferMetric()

    def _after(self, event: Any) -> Any:
        """Return a context whose stream is behind `event`, which the scheduler's must not be."""
        if event is None:
            return contextlib.nullcontext()
        stream = self.kv_mgr.side_stream
        stream.wait_event(event)
        return self.kv_mgr.scheduler.device_module.stream(stream)

    def _answer_now(self) -> None:
        """Send the client its response, as a router may ask decode only once it has that.

        SGLang would answer after the transfer. The request stays in its queue until then, and is
        not answered twice.
        """
        req = self._req
        if req.finished() or self._outgoing.error:
            return
        req.finished_reason = FINISH_LENGTH(length=len(req.output_ids))
        self.kv_mgr.scheduler.output_streamer.stream_output([req], req.return_logprob)
        req.finished_reason = req.finished_len = None


def create_sender(original: Original, self: Any, req: Any, num_kv_heads: int) -> None:
    """Show a new sender its request, which SGLang does not."""
    original(self, req, num_kv_heads)
    if isinstance(req.disagg_kv_sender, KVSender):  # and not a health check's
        req.disagg_kv_sender.attach(req)


def run_batch(original: Original, self: Any, batch: Any, *arguments: Any, **options: Any) -> Any:
    """Launch a step, between its requests' `begin` and `publish_early`."""
    senders = [req.disagg_kv_sender for req in batch.reqs]
    senders = [sender for sender in senders if isinstance(sender, KVSender)]
    for sender in senders:
        sender.begin()
    result = original(self, batch, *arguments, **options)
    for sender in senders:
        sender.publish_early()
    return result


def checkpoint(original: Original, self: Any, req: Any) -> None:
    """Put a request into the radix cache, which frees those of its pages that it has already.

    Pages that were published early are still being read. SGLang frees those with the request.
    """
    tree = self.tree_cache
    is_read = getattr(req.disagg_kv_sender, "published_early", False)
    if not (is_read and tree.supports_prefix_sharing()):
        original(self, req)
        return
    held = vars(self).setdefault("disagg_prefill_deferred_frees", {})
    with tree.defer_device_frees(held.setdefault(req, [])):
        original(self, req)
