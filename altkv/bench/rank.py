"""One end of `altkv bench transfer`: the harness's rank, with the baselines on the same cache."""

import itertools
import os
import time
from collections.abc import Sequence
from typing import Any

from altkv.bench.descriptors import DescriptorBaseline, RegisteredCache, Runs
from altkv.bench.sockets import SocketBaseline
from altkv.bench.workload import tcp_transports
from altkv.harness.ranks.rank import Rank

IDLE_SECONDS = 1.0


class BenchRank(Rank):
    """Like any `Rank`, it has a process of its own, and a `RankGroup` calls its methods."""

    def idle_percent(self) -> float:
        """Measure the percentage of a core that one endpoint takes with nothing to do."""
        started = time.process_time()
        time.sleep(IDLE_SECONDS)
        return 100 * (time.process_time() - started) / IDLE_SECONDS / len(self.endpoints)

    def use_tcp(self) -> None:
        """Hold UCX to TCP. Call it before any endpoint is opened."""
        os.environ["UCX_TLS"] = tcp_transports(self._device.type)

    def begin(self, ticket: str, endpoint: int) -> None:
        """Announce the request as a stream."""
        self._stream = self.endpoints[endpoint].begin(ticket, self._num_tokens)

    def publish(self, band_ends: Sequence[int], layer_seconds: float) -> float:
        """Publish the stream in bands of layers, at the pace of a prefill that uses no GPU.

        Returns:
            When the last band was published, on the monotonic clock.
        """
        for first, stop in itertools.pairwise([0, *band_ends]):
            if stop == band_ends[-1]:
                self._stream.announce_end()
            time.sleep((stop - first) * layer_seconds)
            published = time.monotonic()
            self._stream.publish(self._blocks, self._num_tokens, range(first, stop))
        self._stream.lease.result()
        return published

    def open_sockets(self, nbytes: int) -> None:
        """Make a `SocketBaseline` on the cache's first bytes."""
        self._sockets = SocketBaseline(self.holder.cache.buffer[:nbytes])

    def on_sockets(self, method: str, *arguments: object) -> Any:
        """Call a method of that `SocketBaseline`, and return its result."""
        return getattr(self._sockets, method)(*arguments)

    def open_baseline(self, threads: int) -> RegisteredCache:
        """Register the cache with a new agent, and return what `connect_baseline` takes."""
        self._baseline = DescriptorBaseline(
            self.holder.cache.buffer, threads, receiving=not self.config.sends
        )
        return self._baseline.describe()

    def connect_baseline(self, remote: RegisteredCache) -> None:
        """Call `DescriptorBaseline.connect`."""
        self._baseline.connect(remote)

    def prepare_baseline(self, runs: Runs) -> None:
        """Call `DescriptorBaseline.prepare`."""
        self._baseline.prepare(runs)

    def write_baseline(self) -> float:
        """Call `DescriptorBaseline.write`, and return its seconds."""
        return self._baseline.write()

    def close_baseline(self) -> None:
        """Destroy the agent. Its threads spin, so it exists only while it is being timed."""
        del self._baseline
