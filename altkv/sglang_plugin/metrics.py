"""A rank's figures, among SGLang's Prometheus metrics."""

from collections.abc import Mapping
from typing import Any, get_args

from altkv.errors import Cause
from altkv.transfer.endpoint import Stats
from altkv.transfer.engine.rank import Direction, Outcome

SECONDS_BUCKETS = [step * 10.0**power for power in range(-3, 2) for step in (1, 2.5, 5)]


class RankMetrics:
    """The `sglang:altkv_` metrics. SGLang's HTTP server gathers those of all its processes.

    Args:
        labels: What tells this rank from the others.
    """

    def __init__(self, direction: Direction, labels: Mapping[str, object]) -> None:
        # Only now, as SGLang first has to choose the folder that its processes share.
        from prometheus_client import Counter, Gauge, Histogram

        def define(kind: Any, name: str, text: str, *more: str, **options: Any) -> Any:
            return kind(f"sglang:altkv_{name}", text, [*labels, *more], **options)

        rank = list(labels.values())
        self._direction = direction
        self._sent_bytes = 0
        moved = define(Counter, "bytes", "Bytes of KV cache moved.", "direction")
        self._bytes = moved.labels(*rank, direction)
        failures = define(Counter, "failures", "Requests that failed.", "direction", "cause")
        self._failures = {  # an alert needs the 0 before a rise
            cause: failures.labels(*rank, direction, cause) for cause in get_args(Cause)
        }
        self._seconds = define(
            Histogram,
            "transfer_seconds",
            "Time from a transfer's start to its end, which includes waiting for prefill.",
            buckets=SECONDS_BUCKETS,
        ).labels(*rank)
        gauge = {"multiprocess_mode": "mostrecent"}
        self._staging = define(Gauge, "staging_bytes", "Staging in use.", **gauge).labels(*rank)
        self._open = define(
            Gauge, "open_requests", "Requests that altkv has yet to finish with.", **gauge
        ).labels(*rank)

    def observe_outcome(self, outcome: Outcome) -> None:
        """Count a request that has ended on this rank."""
        if outcome.failure:
            self._failures[outcome.failure].inc()
            return
        self._seconds.observe(outcome.seconds)
        if self._direction == "receive":
            self._bytes.inc(outcome.nbytes)

    def observe_state(self, stats: Stats, open_requests: int) -> None:
        """Note the endpoint's figures as they are now."""
        self._bytes.inc(stats.bytes_moved - self._sent_bytes)
        self._sent_bytes = stats.bytes_moved
        self._staging.set(stats.staging_used)
        self._open.set(open_requests)
