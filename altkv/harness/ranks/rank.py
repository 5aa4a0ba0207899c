"""One rank of a local transfer: what runs in each process of a `RankGroup`."""

import contextlib
import socket
import struct
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil
import torch

from altkv.core.groups import AnySpec, MixedSpec, sections_of
from altkv.harness.ranks.holders import JaxHolder, TorchHolder
from altkv.harness.ranks.pattern import Pattern, slots_of
from altkv.transfer.receiver import Receiver
from altkv.transfer.sender import Sender

_TCP_INFO = struct.Struct("128xQ")  # Linux's tcp_info, up to tcpi_bytes_received


@dataclass(frozen=True)
class RankConfig:
    """What a rank allocates, and where it runs."""

    role: str  # "prefill" sends and "decode" receives
    rank: int
    specs: tuple[AnySpec, AnySpec]  # prefill's and decode's
    pool_blocks: tuple[int, ...]  # for each group
    device: str  # "cpu", or with an index, as in "cuda:0"
    backend: str | None = None
    threads: int = 1

    def __str__(self) -> str:
        return f"{self.role} rank {self.rank}"

    @property
    def sends(self) -> bool:
        """Whether this is a sender."""
        return self.role == "prefill"

    @property
    def spec(self) -> AnySpec:
        """The cache of this rank's side."""
        return self.specs[0 if self.sends else 1]


class Arrival(NamedTuple):
    """One timed receive, on the monotonic clock, which the processes of a host share."""

    started: float
    ended: float
    nbytes: int
    staging_bytes: int


class Rank:
    """A cache with one request in it, and the senders or receivers that share that cache.

    It lives on the main thread of a process of its own, and a `RankGroup` calls its methods.
    """

    def __init__(self, config: RankConfig) -> None:
        self.config = config
        self._device = torch.device(config.device)
        holder = JaxHolder if config.backend == "pallas" else TorchHolder
        self.holder = holder(
            config.spec, config.rank, config.pool_blocks, self._device, config.backend
        )
        self.endpoints: list[Any] = []
        self._leases: list[tuple[Sender, Future[Any]]] = []
        self._tables: Sequence[list[int]] = ()
        self._num_tokens = 0

    def open_endpoint(self, settings: Mapping[str, Any]) -> str | None:
        """Append a sender or receiver to `endpoints`, and return a sender's address."""
        kind = Sender if self.config.sends else Receiver
        endpoint = kind(self.holder.cache, backend=self.config.backend, **settings)
        self.endpoints.append(endpoint)
        return endpoint.address if isinstance(endpoint, Sender) else None

    def set_request(self, tables: Sequence[list[int]], num_tokens: int) -> None:
        """Wipe the cache, and note the request's blocks in each group. A sender fills them."""
        self._tables = tables
        self._num_tokens = num_tokens
        self.wipe()
        if not self.config.sends:
            return
        for section, pattern in enumerate(self._patterns()):
            spec = pattern.src.spec
            slots = slots_of(tables[pattern.src.group], spec.block_size, torch.device("cpu"))
            for layer, name in enumerate(spec.holding(self.config.rank).layers):
                parts = pattern.sent(self.config.rank, name)
                self.holder.write(section, layer, parts, slots[: len(parts[0])])
        self._synchronize()

    def wipe(self) -> None:
        """Fill the cache with the sentinel, so that an earlier move cannot hide a fault."""
        self.holder.wipe()
        self._synchronize()

    def offer(self, ticket: str, endpoint: int = 0) -> None:
        """Offer the request on one of the senders."""
        sender = self.endpoints[endpoint]
        self._leases.append((sender, sender.offer(ticket, self._blocks, self._num_tokens)))

    def serve_offers(self) -> None:
        """Return once every offer has ended. A JAX cache sends only during this call."""
        for sender, lease in self._leases:
            self.holder.wait(sender, lease)

    def receive(
        self, ticket: str, senders: Sequence[str], tokens: range, endpoint: int = 0
    ) -> Arrival:
        """Receive those tokens of the request, timed from the call of `receive` to its result."""
        receiver = self.endpoints[endpoint]
        blocks = self._blocks
        started = time.monotonic()
        nbytes = self.holder.wait(receiver, receiver.receive(ticket, senders, blocks, tokens))
        return Arrival(started, time.monotonic(), nbytes, receiver.staging_bytes)

    def wrong_bytes(self) -> int:
        """Count the bytes of a receiver's whole pool that differ from what the request leaves."""
        patterns = self._patterns()
        wrong = 0
        for section, name, parts in self.holder.layers():
            pattern = patterns[section]
            table = self._tables[pattern.dst.group]
            wrong += pattern.wrong_bytes(self.config.rank, name, parts, table)
        return wrong

    def tcp_bytes_received(self) -> int:
        """Return Linux's count for all open TCP connections. UCX does not name its transport."""
        total = 0
        for connection in psutil.Process().net_connections("tcp"):
            with (
                contextlib.suppress(OSError, struct.error),  # closed since, or no count is kept
                socket.fromfd(connection.fd, connection.family, connection.type) as copy,
            ):
                info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
                total += _TCP_INFO.unpack(info)[0]
        return total

    @property
    def _blocks(self) -> Any:
        """The request's tables as an endpoint takes them: a list of them only for a mixed cache."""
        return self._tables if isinstance(self.config.spec, MixedSpec) else self._tables[0]

    def _patterns(self) -> list[Pattern]:
        pairs = zip(*map(sections_of, self.config.specs), strict=True)
        return [Pattern(src, dst, self._num_tokens, self._device) for src, dst in pairs]

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()
