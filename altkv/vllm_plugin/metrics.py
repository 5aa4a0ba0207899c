"""The connector's figures, in vLLM's log line and among its Prometheus metrics."""

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Any, get_args

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from altkv.errors import Cause
from altkv.transfer.engine.rank import Outcome

SECONDS_BUCKETS = [step * 10.0**power for power in range(-3, 2) for step in (1, 2.5, 5)]


@dataclass
class ConnectorStats(KVConnectorStats):
    """Lists of observations by name, which is a form that vLLM can pass between processes."""

    def observe(self, name: str, value: Any) -> None:
        self.data.setdefault(name, []).append(value)

    def observe_outcome(self, direction: str, outcome: Outcome) -> None:
        if outcome.failure:
            self.observe("failures", (direction, outcome.failure))
        elif direction == "receive":
            self.observe("receives", (outcome.nbytes, outcome.seconds))

    def reset(self) -> None:
        self.data: dict[str, Any] = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "ConnectorStats") -> "ConnectorStats":
        names = self.data.keys() | other.data.keys()
        return ConnectorStats({n: [*self.data.get(n, ()), *other.data.get(n, ())] for n in names})

    def reduce(self) -> dict[str, int | float]:
        line: dict[str, int | float] = {}
        if sent := self.data.get("sent_bytes"):
            line["sent MB"] = round(sum(sent) / 1e6, 1)
        if receives := self.data.get("receives"):
            sizes, seconds = zip(*receives, strict=True)
            line["received requests"] = len(receives)
            line["received MB"] = round(sum(sizes) / 1e6, 1)
            line["mean ms"] = round(1e3 * sum(seconds) / len(seconds), 1)
            line["slowest ms"] = round(1e3 * max(seconds), 1)
        failures = Counter(f"failed {d}s ({cause})" for d, cause in self.data.get("failures", ()))
        if staging := self.data.get("staging"):
            line["peak staging MiB"] = round(max(peak for _, _, peak in staging) / 2**20, 1)
        return line | failures


class PrometheusMetrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)

        def define(kind: Any, name: str, text: str, *labels: str, **options: Any) -> Any:
            return kind(f"vllm:altkv_{name}", text, [*self._labelnames, *labels], **options)

        counter, gauge, histogram = self._counter_cls, self._gauge_cls, self._histogram_cls
        self._bytes = define(counter, "bytes", "Bytes of KV cache moved.", "direction")
        self._failures = define(counter, "failures", "Requests that failed.", "direction", "cause")
        self._seconds = define(
            histogram, "receive_seconds", "Time to receive a request.", buckets=SECONDS_BUCKETS
        )
        self._staging = define(
            gauge, "staging_bytes", "Staging in use.", "rank", multiprocess_mode="mostrecent"
        )
        for engine in self.per_engine_labelvalues.values():  # an alert needs the 0 before a rise
            for direction, cause in itertools.product(("send", "receive"), get_args(Cause)):
                self._failures.labels(*engine, direction, cause)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        data, engine = transfer_stats_data, self.per_engine_labelvalues[engine_idx]
        for nbytes in data.get("sent_bytes", ()):
            self._bytes.labels(*engine, "send").inc(nbytes)
        for nbytes, seconds in data.get("receives", ()):
            self._bytes.labels(*engine, "receive").inc(nbytes)
            self._seconds.labels(*engine).observe(seconds)
        for direction, cause in data.get("failures", ()):
            self._failures.labels(*engine, direction, cause).inc()
        for rank, used, _ in data.get("staging", ()):
            self._staging.labels(*engine, rank).set(used)
