"""One end of `altkv bench transfer`: the harness's rank, with the baseline on the same cache."""

import time

from altkv.bench.descriptors import DescriptorBaseline, RegisteredCache, Runs
from altkv.harness.ranks.rank import Rank

IDLE_SECONDS = 1.0


class BenchRank(Rank):
    """Like any `Rank`, it has a process of its own, and a `RankGroup` calls its methods."""

    def idle_percent(self) -> float:
        """Measure the percentage of a core that one endpoint takes with nothing to do."""
        started = time.process_time()
        time.sleep(IDLE_SECONDS)
        return 100 * (time.process_time() - started) / IDLE_SECONDS / len(self.endpoints)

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
