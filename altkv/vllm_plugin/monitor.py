"""What a scheduler keeps only for operators: leases, peers and the doctor's trials."""

import itertools
import time
from dataclasses import dataclass, field
from typing import Any

import msgspec

from altkv.transfer.engine.tickets import SignedTicket
from altkv.transfer.engine.trials import TRIAL_KEY, TrialReport
from altkv.transfer.protocol.health import PeerStatus
from altkv.transfer.protocol.limits import MAX_NAME
from altkv.vllm_plugin.compat.requests import EngineRequest
from altkv.vllm_plugin.compat.scheduling import BlockTables
from altkv.vllm_plugin.metadata import StepCommands, WorkerReport
from altkv.vllm_plugin.metrics import ConnectorStats
from altkv.vllm_plugin.offers import NULL_BLOCK

MAX_TRIALS = 16  # whose reports have not been asked for. Past that, the oldest is forgotten


@dataclass(eq=False)
class _WatchedLease:
    """An offer or a stream, until it has ended on every rank."""

    ranks_left: int
    blocks: int = 0
    prefilled_at: float | None = None
    is_timed: bool = True  # unless it has failed, or is decode's offer for the next turn


@dataclass
class _Trial:
    request_id: str
    report: TrialReport = field(default_factory=TrialReport)
    senders: list[str] = field(default_factory=list)


class Monitor:
    """Watches what passes between the scheduler and its workers, and decides nothing.

    It runs on the scheduler's thread.
    """

    def __init__(self) -> None:
        self._offers: dict[str, _WatchedLease] = {}  # by request
        self._streams: dict[str, _WatchedLease] = {}  # by ticket
        self._computing: dict[
            str, _WatchedLease
        ] = {}  # the streams of unfinished requests, by request
        self._returned: set[str] = set()  # decoded requests, until their offers are scheduled
        self._pinned = 0
        self._reported_pinned = 0
        self._peers: dict[int, tuple[PeerStatus, ...]] = {}  # by rank
        self._trials: dict[str, _Trial] = {}  # by name
        self._stats = ConnectorStats()

    def add(self, request: EngineRequest) -> None:
        """Take in a new request, and start a report on it if it is a trial."""
        name = _trial_name(request)
        # After a failure, vLLM adds a request that only stands for the one that failed.
        if name and request.params.get("do_remote_prefill") and not request.rejected:
            self._trials[name] = _Trial(request.id)
            if len(self._trials) > MAX_TRIALS:
                del self._trials[next(iter(self._trials))]

    def scheduled(self, commands: StepCommands, ranks: int) -> None:
        """Take in a step's commands, which go to so many sender ranks."""
        for send in commands.sends:
            lease = _WatchedLease(ranks, prefilled_at=time.monotonic())
            if send.request_id in self._returned:
                self._returned.remove(send.request_id)
                lease.is_timed = False
            self._offers[send.request_id] = lease
            self._pin(lease, send.blocks)
        for begin in commands.begins:
            lease = _WatchedLease(ranks)
            self._streams[begin.ticket] = self._computing[begin.request_id] = lease
        for publication in commands.publications:
            if publication.ticket in self._streams:
                self._pin(self._streams[publication.ticket], publication.blocks)
        for trial in self._trials.values():
            for receive in commands.receives:
                if receive.request_id == trial.request_id and type(receive.signed) is SignedTicket:
                    trial.senders = receive.signed.senders

    def finished(self, request: EngineRequest, *, is_offered: bool) -> dict[str, Any] | None:
        """Note a request's end, and return the report that it asks for, if there is one."""
        if is_offered and request.params.get("do_remote_prefill"):
            self._returned.add(request.id)
        if lease := self._computing.pop(request.id, None):
            lease.prefilled_at = time.monotonic()
        if not self._trials or request.params.get("do_remote_prefill"):
            return None
        trial = self._trials.pop(_trial_name(request), None)
        if trial is None:
            return None
        trial.report.peers = {  # any client may ask, so it learns of no other engine
            rank: [peer for peer in peers if peer.address in trial.senders]
            for rank, peers in self._peers.items()
        }
        return {TRIAL_KEY: msgspec.json.decode(msgspec.json.encode(trial.report))}

    def update(self, report: WorkerReport) -> None:
        """Take in what the workers reported after a step."""
        for request_id, outcome in report.sends:
            self._end_on_a_rank(self._offers, request_id, failed=bool(outcome.failure))
        for ticket, outcome in report.streams:
            self._end_on_a_rank(self._streams, ticket, failed=bool(outcome.failure))
        if report.peers:
            self._peers.update(report.peers)
            self._stats.observe_peers(itertools.chain(*self._peers.values()))
        for trial in self._trials.values():
            summary = trial.report
            for request_id, outcome in report.receives:
                if request_id == trial.request_id:
                    summary.nbytes += outcome.nbytes
                    summary.seconds = max(summary.seconds, outcome.seconds)
            summary.failures += [why for name, why in report.failures if name == trial.request_id]

    def add_to(self, stats: ConnectorStats | None) -> ConnectorStats | None:
        """Return `stats`, with what has been observed here since the last call."""
        if self._pinned != self._reported_pinned:
            self._reported_pinned = self._pinned
            self._stats.observe_pinned(self._pinned)
        if self._stats.is_empty():
            return stats
        own, self._stats = self._stats, ConnectorStats()
        return own if stats is None else stats.aggregate(own)

    def _pin(self, lease: _WatchedLease, tables: BlockTables) -> None:
        blocks = sum(len(table) - table.count(NULL_BLOCK) for table in tables)
        self._pinned += blocks - lease.blocks
        lease.blocks = blocks

    def _end_on_a_rank(self, leases: dict[str, _WatchedLease], name: str, *, failed: bool) -> None:
        lease = leases.get(name)
        if lease is None:
            return
        lease.is_timed &= not failed
        lease.ranks_left -= 1
        if lease.ranks_left > 0:
            return
        del leases[name]
        self._pinned -= lease.blocks
        if lease.is_timed:  # a stream may end before its request does
            now = time.monotonic()
            self._stats.observe_after_prefill(now - (lease.prefilled_at or now))


def _trial_name(request: EngineRequest) -> str:
    name = request.params.get(TRIAL_KEY)
    return name if isinstance(name, str) and len(name) <= MAX_NAME else ""
