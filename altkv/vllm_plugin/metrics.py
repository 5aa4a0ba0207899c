"""The connector's figures, in vLLM's log line and among its Prometheus metrics."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, get_args

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from altkv.errors import Cause
from altkv.transfer.engine.rank import Direction, Outcome
from altkv.transfer.protocol.health import PeerStatus, Transport
from altkv.vllm_plugin.metadata import WorkerReport

SECONDS_BUCKETS = [step * 10.0**power for power in range(-3, 2) for step in (1, 2.5, 5)]
PEER_LABELS = [  # a state and a transport
    ("connecting", "none"),
    ("stuck", "none"),
    *(("connected", transport) for transport in get_args(Transport) if transport != "none"),
]


@dataclass
class ConnectorStats(KVConnectorStats):
    """Lists of observations by name, which is a form that vLLM can pass between processes.

    The scheduler fills it, and the API server reads it. The lists are `sent_bytes`, `receives` of
    (bytes, seconds), `failures` of (direction, cause), `staging` of (rank, in use, peak),
    `after_prefill` of seconds, `pinned` of blocks, and `peers` of counts by `PEER_LABELS`.
    """

    def observe_report(self, report: WorkerReport) -> None:
        """Add what the workers count by themselves."""
        if report.sent_bytes:
            self._observe("sent_bytes", report.sent_bytes)
        for use in report.staging:
            self._observe("staging", use)

    def observe_outcome(self, direction: Direction, outcome: Outcome) -> None:
        """Add a request that has ended on every rank."""
        if outcome.failure:
            self._observe("failures", (direction, outcome.failure))
        elif direction == "receive":
            self._observe("receives", (outcome.nbytes, outcome.seconds))

    def observe_after_prefill(self, seconds: float) -> None:
        """Add how long a request's transfer went on after its prefill had ended."""
        self._observe("after_prefill", seconds)

    def observe_pinned(self, blocks: int) -> None:
        """Note how many blocks leases hold now."""
        self._observe("pinned", blocks)

    def observe_peers(self, peers: Iterable[PeerStatus]) -> None:
        """Note the peers of all ranks, as they are now."""
        counts: Counter[tuple[str, str]] = Counter((peer.state, peer.transport) for peer in peers)
        self._observe("peers", [counts[labels] for labels in PEER_LABELS])

    def reset(self) -> None:
        """Drop every observation."""
        self.data: dict[str, Any] = {}

    def is_empty(self) -> bool:
        """Return whether nothing has been observed."""
        return not self.data

    def aggregate(self, other: "ConnectorStats") -> "ConnectorStats":
        """Return the observations of both."""
        names = self.data.keys() | other.data.keys()
        return ConnectorStats(
            {name: [*self.data.get(name, ()), *other.data.get(name, ())] for name in names}
        )

    def reduce(self) -> dict[str, int | float]:
        """Return the figures for vLLM's log line."""
        line: dict[str, int | float] = {}
        if "sent_bytes" in self.data:
            line["sent MB"] = round(sum(self.data["sent_bytes"]) / 1e6, 1)
        if "receives" in self.data:
            sizes, seconds = zip(*self.data["receives"], strict=True)
            line["received requests"] = len(sizes)
            line["received MB"] = round(sum(sizes) / 1e6, 1)
            line["mean ms"] = round(1e3 * sum(seconds) / len(seconds), 1)
            line["slowest ms"] = round(1e3 * max(seconds), 1)
        if "staging" in self.data:
            highest = max(peak for _, _, peak in self.data["staging"])
            line["peak staging MiB"] = round(highest / 2**20, 1)
        failures = self.data.get("failures", ())
        return line | Counter(f"failed {direction}s ({cause})" for direction, cause in failures)

    def _observe(self, name: str, value: object) -> None:
        self.data.setdefault(name, []).append(value)


class PrometheusMetrics(KVConnectorPromMetrics):
    """The `vllm:altkv_` metrics. vLLM makes and calls this in its API server."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)

        def define(kind: Any, name: str, text: str, *labels: str, **options: Any) -> Any:
            return kind(f"vllm:altkv_{name}", text, [*self._labelnames, *labels], **options)

        counter = self._counter_cls
        gauge = self._gauge_cls
        histogram = self._histogram_cls
        self._bytes = define(counter, "bytes", "Bytes of KV cache moved.", "direction")
        self._failures = define(counter, "failures", "Requests that failed.", "direction", "cause")
        self._seconds = define(
            histogram, "receive_seconds", "Time to receive a request.", buckets=SECONDS_BUCKETS
        )
        self._staging = define(
            gauge, "staging_bytes", "Staging in use.", "rank", multiprocess_mode="mostrecent"
        )
        self._after_prefill = define(
            histogram,
            "after_prefill_seconds",
            "Time from the end of a request's prefill until decode has all of its cache.",
            buckets=SECONDS_BUCKETS,
        )
        self._pinned = define(
            gauge, "pinned_blocks", "Blocks that leases hold.", multiprocess_mode="mostrecent"
        )
        self._peers = define(
            gauge,
            "peers",
            "Prefill ranks, counted by each decode rank that uses them.",
            "state",
            "transport",
            multiprocess_mode="mostrecent",
        )
        for engine in self.per_engine_labelvalues.values():  # an alert needs the 0 before a rise
            self._pinned.labels(*engine)
            for labels in PEER_LABELS:
                self._peers.labels(*engine, *labels)
            for direction, cause in itertools.product(get_args(Direction), get_args(Cause)):
                self._failures.labels(*engine, direction, cause)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        """Count the `data` of one engine's `ConnectorStats`."""
        data = transfer_stats_data
        engine = self.per_engine_labelvalues[engine_idx]
        for nbytes in data.get("sent_bytes", ()):
            self._bytes.labels(*engine, "send").inc(nbytes)
        for nbytes, seconds in data.get("receives", ()):
            self._bytes.labels(*engine, "receive").inc(nbytes)
            self._seconds.labels(*engine).observe(seconds)
        for direction, cause in data.get("failures", ()):
            self._failures.labels(*engine, direction, cause).inc()
        for rank, used, _ in data.get("staging", ()):
            self._staging.labels(*engine, rank).set(used)
        for seconds in data.get("after_prefill", ()):
            self._after_prefill.labels(*engine).observe(seconds)
        for blocks in data.get("pinned", ()):
            self._pinned.labels(*engine).set(blocks)
        for counts in data.get("peers", ()):
            for labels, count in zip(PEER_LABELS, counts, strict=True):
                self._peers.labels(*engine, *labels).set(count)
