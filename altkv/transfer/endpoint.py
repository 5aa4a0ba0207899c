"""What a `Sender` and a `Receiver` have in common, on the caller's thread."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

from altkv.backends.tracking import Fence
from altkv.cache.base import SectionedCache
from altkv.cache.scales import Scales
from altkv.cache.tables import Blocks, Tables
from altkv.core.identity import Identity, as_identity
from altkv.core.validate import cdiv, check_tokens, check_type
from altkv.errors import AltKVError
from altkv.transfer.commands import Command, RequestFuture
from altkv.transfer.control.auth import Admission
from altkv.transfer.control.sockets import Network
from altkv.transfer.data.memory import StagingMemory
from altkv.transfer.data.options import NixlOptions
from altkv.transfer.data.routes import HostRoutes
from altkv.transfer.data.staging import InlineLauncher, make_staging
from altkv.transfer.drivers import Driver
from altkv.transfer.loop import TransferLoop
from altkv.transfer.protocol.allocator import StagingAllocator
from altkv.transfer.protocol.limits import MAX_REQUEST_BLOCKS
from altkv.transfer.protocol.messages import check_name
from altkv.transfer.protocol.ranks import SCALE_DTYPE, RankInfo

TIMEOUT_SECONDS = 30.0
_NO_DIGEST = Identity("")

Served = TypeVar("Served")
Until: TypeAlias = Future[Any] | Sequence[Future[Any]] | None


class Stats(NamedTuple):
    """An endpoint's figures, in bytes."""

    bytes_moved: int  # so far
    staging_used: int  # with what is kept for a late write
    staging_peak: int  # since the previous call of `stats`


class Endpoint:
    """One rank's end of its transfers. Any thread may call it.

    Its methods check their arguments, and pass a command to the transfer thread, which does the
    rest. That thread is not copied by `fork`, so in a child every call is refused.
    """

    _driver: Driver

    def __init__(
        self,
        role: str,
        cache: SectionedCache,
        *,
        model: str | Identity,
        staging_bytes: int | StagingMemory | None,
        backend: str | None,
        patience: float,
        checksum: bool,
        secret: str | Path | None,
        allowed_peers: Sequence[str] | None,
        nixl: NixlOptions | None,
    ) -> None:
        if not isinstance(model, Identity):
            check_type("model", model, str, "a string that names the weights")
        check_type("checksum", checksum, bool, "True or False")
        self._nixl = NixlOptions() if nixl is None else nixl
        check_type("nixl", self._nixl, NixlOptions, "a NixlOptions")
        self._nixl.check_checksum(checksum)
        self._admission = Admission(secret, allowed_peers)
        self._staging = make_staging(cache, staging_bytes, backend, patience)
        self._cache = self._staging.cache
        self._scales_lock = threading.Lock()
        self._scale_tables = _scale_tables(self._cache)
        self._info = describe_rank(self._cache, model, self.staging_bytes, checksum)
        self._allocator = StagingAllocator(self.staging_bytes)
        self._routes = HostRoutes(
            self._staging.gpu is not None,
            self._staging.always_through_host,
            self._nixl.has_libfabric,
        )
        self._network = Network(self._admission)
        self._loop = TransferLoop(role, self._network, self._staging)

    @property
    def staging_bytes(self) -> int:
        """The size of this rank's staging. It does not depend on any request."""
        return len(self._staging.memory)

    def stats(self) -> Stats:
        """Return the figures, and start a new period for `staging_peak`."""
        allocator = self._allocator
        peak, allocator.peak = allocator.peak, allocator.used
        return Stats(self._driver.bytes_moved, allocator.used, peak)

    def serve(self, cache: Served, until: Until = None) -> Served:
        """For a cache that JAX holds: do `altkv.serve` for this endpoint alone."""
        return serve(cache, [self], until)

    def close(self) -> None:
        """Stop, and fail what is unfinished. Afterwards nothing touches the cache."""
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare(self, blocks: Blocks, tokens: range, *, written: bool) -> Tables:
        """Do `_check_cache`, and return a request's block tables, checked."""
        self._check_cache(tokens)
        return self._cache.tables("blocks", blocks, tokens, written=written, with_tail=written)

    def _check_cache(self, tokens: range) -> None:
        """Check a request's size and the cache's memory, and take up any new scales."""
        self._loop.check_running()
        check_tokens(tokens)
        for section in self._cache.sections:
            count = cdiv(tokens.stop, section.spec.block_size * section.spec.dcp)
            if count > MAX_REQUEST_BLOCKS and section.retention.counts_tokens:
                reason = f"the request has {count} blocks, and the limit is {MAX_REQUEST_BLOCKS}"
                raise AltKVError(reason, cause="limit")
        self._cache.check_memory()
        if self._scale_tables:
            self._follow_scales()

    def _follow_scales(self) -> None:
        """A cache gives the same arrays of scales until they change."""
        with self._scales_lock:
            tables = _scale_tables(self._cache)
            if all(tables[number] is old for number, old in self._scale_tables.items()):
                return
            self._scale_tables = tables
            scales = _scale_bytes(self._cache, tables)
            if scales != self._info.scales:
                self._info = self._info.with_scales(scales)
                driver = self._driver
                self._submit(None, lambda now: driver.change_scales(scales))

    def _submit(
        self,
        ticket: str | None,
        action: Callable[[float], None],
        future: RequestFuture[Any] | None = None,
        *,
        fenced: bool = False,
    ) -> None:
        """Run `action(now)` on the transfer thread, after the ticket's earlier commands.

        If `fenced`, it also waits for the GPU work that the caller has queued so far. NIXL knows
        nothing of CUDA streams. This is what keeps a send after the forward pass that filled its
        blocks, and a receive after the last kernel that used them.
        """
        fence = Fence(self._staging.device) if fenced else None
        self._loop.submit(Command(ticket, fence, action), future)


def serve(cache: Served, endpoints: Sequence[Endpoint], until: Until = None) -> Served:
    """Run, on this thread, the kernels that are due for a cache that JAX holds. Return the cache.

    Call this from one thread, at every step of an engine or with futures to wait for.

    Args:
        cache: The cache as it now is. Go on with the result: a receiver consumes this one.
        endpoints: Senders and receivers of this cache, or if it is sharded, of its ranks.
        until: A future, or a list of them, to wait for. Their errors are not raised, so the cache
            always comes back.

    Raises:
        AltKVError: `cache` is not a later state of each endpoint's cache.
    """
    check_type("endpoints", endpoints, Sequence, "a list of senders and receivers")
    for endpoint in endpoints:
        check_type("each of endpoints", endpoint, Endpoint, "a Sender or a Receiver")
        endpoint._loop.check_process()
    futures = until if isinstance(until, Sequence) else [] if until is None else [until]
    for future in futures:
        check_type("until", future, Future, "a future from offer or receive, or a list of them")
    launchers: list[Any] = [endpoint._staging.launcher for endpoint in endpoints]
    if not launchers:
        raise AltKVError("endpoints is empty: list the senders and receivers of this cache")
    if any(isinstance(launcher, InlineLauncher) for launcher in launchers):
        raise AltKVError("serve() is for a JaxCache: any other cache moves in the background")
    from altkv.transfer.data import jax_launcher

    served: Served = jax_launcher.serve(cache, launchers, futures)
    return served


def describe_rank(
    cache: SectionedCache, model: str | Identity, staging_bytes: int, checksum: bool
) -> RankInfo:
    """Return what the rank that holds `cache` tells its peers."""
    return RankInfo(
        model=as_identity("model", model),
        sections=cache.sections,
        rank=cache.rank,
        scales=_scale_bytes(cache, _scale_tables(cache)),
        staging_bytes=staging_bytes,
        checksum=checksum,
    )


def check_digest(digest: str | Identity) -> Identity:
    """Return a `digest` argument as an identity that a message can carry, or refuse it."""
    if isinstance(digest, Identity):
        check_name("digest", digest.name)
        return digest
    name = check_name("digest", digest)
    return Identity(name) if name else _NO_DIGEST


def check_seconds(name: str, value: float) -> float:
    """Return `value`, or refuse it unless it is a positive, finite number."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise AltKVError(f"{name} must be a positive number of seconds, not {value!r}")
    return value


def _scale_tables(cache: SectionedCache) -> dict[int, Scales]:
    return {number: held.scales for number, held in cache.held_sections.items() if held.spec.scaled}


def _scale_bytes(cache: SectionedCache, tables: dict[int, Scales]) -> tuple[bytes, ...]:
    return tuple(
        tables[number].astype(SCALE_DTYPE).tobytes() if number in tables else b""
        for number in range(len(cache.sections))
    )
