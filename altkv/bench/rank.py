"""One end of `altkv bench transfer`, in a process of its own. Its parent calls these methods."""

import time
from multiprocessing.connection import Connection
from typing import Any

import torch

from altkv.bench.descriptors import Direct
from altkv.cache.paged import PagedCache
from altkv.core.spec import CacheSpec
from altkv.harness.processes import answer_calls
from altkv.transfer.receiver import Receiver
from altkv.transfer.sender import Sender

IDLE_SECONDS = 1.0


class Rank:
    def start(self, spec: CacheSpec, pool: int, device: str, sending: bool) -> list[str]:
        """Two endpoints share the cache, without and with the checksum. Returns their addresses."""
        self._cache = PagedCache.allocate(spec, num_blocks=pool, device=device)
        self._sending, kind = sending, Sender if sending else Receiver
        if sending:
            self._cache.buffer.view(torch.int64).random_()
        self._ends: list[Any] = [
            kind(self._cache, model="bench", checksum=on) for on in (False, True)
        ]
        return [getattr(end, "address", "") for end in self._ends]

    def offer(self, checksum: bool, ticket: str, blocks: list[int]) -> None:
        self._ends[checksum].offer(ticket, blocks, len(blocks) * self._cache.spec.block_size)

    def receive(self, checksum: bool, ticket: str, blocks: list[int], address: str) -> float:
        tokens, started = range(len(blocks) * self._cache.spec.block_size), time.perf_counter()
        self._ends[checksum].receive(ticket, [address], blocks, tokens).result()
        return time.perf_counter() - started

    def idle_percent(self) -> float:
        started = time.process_time()
        time.sleep(IDLE_SECONDS)
        return 100 * (time.process_time() - started) / IDLE_SECONDS / len(self._ends)

    def open_direct(self, threads: int) -> object:
        """Its threads spin, so it exists only while it is being timed."""
        self._direct = Direct(self._cache.buffer, threads, receiving=not self._sending)
        return self._direct.describe()

    def direct(self, method: str, *arguments: Any) -> Any:
        return getattr(self._direct, method)(*arguments)

    def close_direct(self) -> None:
        del self._direct

    def wipe(self) -> None:
        self._cache.buffer.zero_()[0].item()  # which waits for the GPU

    def digest(self, blocks: list[int]) -> list[int]:
        """For each layer, a sum in which every word of the request has its own weight."""
        cache, spec = self._cache, self._cache.spec
        sizes = {"L": spec.layers, "B": cache.num_blocks, "N": spec.block_size, "H": spec.kv_heads}
        words = cache.buffer.view(torch.int64).view([sizes.get(axis, -1) for axis in spec.layout])
        layers = words.permute([spec.layout.index(axis) for axis in "LBNHC"])
        table = torch.tensor(blocks, device=cache.device)
        weights = torch.empty_like(layers[0][table], memory_format=torch.contiguous_format)
        weights.random_(generator=torch.Generator(cache.device).manual_seed(0)).bitwise_or_(1)
        return [int(layer[table].mul_(weights).sum()) for layer in layers]


def serve(parent: Connection) -> None:
    torch.set_num_threads(1)
    answer_calls(parent, Rank())
