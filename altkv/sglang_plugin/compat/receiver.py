"""SGLang's KV receiver, and the hooks that tell it of its request and of the scheduler's turns."""

from collections.abc import Callable
from typing import Any

from sglang.srt.disaggregation.base.conn import BaseKVReceiver, KVPoll

from altkv.cache.indices import HostIndices
from altkv.errors import AltKVError
from altkv.sglang_plugin.compat import last_token
from altkv.sglang_plugin.compat.manager import KVManager
from altkv.sglang_plugin.decode import DecodeRank
from altkv.sglang_plugin.rank import ABORTED, ON_ANOTHER_RANK

Original = Callable[..., Any]


class KVReceiver(BaseKVReceiver):
    """One request on one decode rank. It is of use only after `attach`."""

    # The scheduler reads these, though the base class does not declare them.
    require_staging = False
    abort_notified = False
    conclude_state = None

    def __init__(self, mgr: KVManager, bootstrap_room: int, **_: Any) -> None:
        assert isinstance(mgr.rank, DecodeRank)
        self.kv_mgr = mgr
        self._rank = mgr.rank
        self._room = bootstrap_room
        self._unwritten_row: int | None = None

    def attach(self, req: Any, *, is_resumed: bool) -> None:
        """Ask for the request's ticket.

        Args:
            is_resumed: Whether SGLang has dropped its cache, and wants prefill to compute it again.
        """
        route, self._prompt = self.kv_mgr.admit(req)
        if is_resumed:
            route = AltKVError(
                "the request was retracted by a pause, and altkv cannot have prefill compute it "
                "again: send it again, and pause with mode in_place or abort"
            )
        self._tokens = len(req.origin_input_ids) - last_token.is_pending(req)
        self._incoming = self._rank.add(route, self._room, self._prompt)

    @property
    def awaits_ticket(self) -> bool:
        """Whether it has no ticket, or none since `ask_again_if_preempted`."""
        return self._incoming.signed is None

    def ask_again_if_preempted(self) -> bool:
        """Do `DecodeRank.ask_again_if_preempted`."""
        return self._rank.ask_again_if_preempted(self._incoming)

    def init(self, prefill_dp_rank: int) -> None:
        """Do nothing: the ticket names prefill's ranks."""

    def send_metadata(
        self,
        kv_indices: HostIndices,
        aux_index: int,
        state_indices: Any = None,
        decode_prefix_len: int | None = None,
    ) -> None:
        """Start to receive. SGLang calls this once no forward pass can touch the pages."""
        self._unwritten_row = aux_index
        self.kv_mgr.follow_scales(self._incoming)
        pools = self.kv_mgr.pools
        if not self._tokens:  # so no state arrives, and the slot has that of its last request
            pools.clear_state(state_indices)
        tables = pools.tables(kv_indices, self._tokens, state_indices)
        self._incoming.receive(tables, range(decode_prefix_len or 0, self._tokens), self._prompt)

    def poll(self) -> int:
        """Return the request's state. It takes pages only once prefill has started on it."""
        self._rank.update()
        incoming = self._incoming
        if incoming.has_arrived and self._unwritten_row is not None:
            row, self._unwritten_row = self._unwritten_row, None
            try:
                self.kv_mgr.token_rows.write(row, self._room, incoming.token)
            except AltKVError as error:
                incoming.fail(error)
        if incoming.error:
            return int(KVPoll.Failed)
        if incoming.signed is None:
            return int(KVPoll.Bootstrapping)
        if not incoming.started:
            return int(KVPoll.WaitingForInput)
        return int(KVPoll.Success if incoming.has_arrived else KVPoll.Transferring)

    def abort(self) -> None:
        """Fail the request. SGLang may free its pages next, so this waits until none is written."""
        self._incoming.fail(ABORTED)
        self.clear()

    def failure_exception(self) -> None:
        """Do as `abort`, and raise the reason."""
        self._incoming.fail(ON_ANOTHER_RANK)
        self.clear()
        raise RuntimeError(f"altkv: {self._incoming.error}")

    def clear(self) -> None:
        """End the request."""
        self._rank.close(self._incoming)


def create_receiver(original: Original, self: Any, req: Any, is_rebootstrap: bool = False) -> Any:
    """Show a new receiver its request, which SGLang does not."""
    queued = original(self, req, is_rebootstrap)
    if isinstance(queued.kv_receiver, KVReceiver):  # and not a health check's
        queued.kv_receiver.attach(req, is_resumed=is_rebootstrap)
    return queued


def process_decode_queue(original: Original, self: Any, *arguments: Any, **options: Any) -> Any:
    """Take a turn at the requests that are on their way, with what the directories have said."""
    self.disagg_decode_prealloc_queue.kv_manager.rank.share_answers()
    return original(self, *arguments, **options)
