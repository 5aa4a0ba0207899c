"""The prefill side of a transfer."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from altkv.cache.base import SectionedCache
from altkv.cache.tables import Blocks, Tables
from altkv.core.identity import Identity
from altkv.core.validate import MAX_REQUEST_TOKENS, check_int
from altkv.errors import AltKVError
from altkv.transfer.commands import RequestFuture
from altkv.transfer.control.addresses import is_loopback
from altkv.transfer.data.memory import StagingMemory
from altkv.transfer.data.nixl import open_agent
from altkv.transfer.data.options import NixlOptions
from altkv.transfer.data.path import SendPath
from altkv.transfer.data.send_path import StagedSendPath
from altkv.transfer.drivers import SendDriver
from altkv.transfer.endpoint import TIMEOUT_SECONDS, Endpoint, check_digest, check_seconds
from altkv.transfer.protocol.leases import Offer
from altkv.transfer.protocol.messages import check_name
from altkv.transfer.stream import CheckedStream, LayerIndex, Progress, Stream

LEASE_SECONDS = 120.0


class Sender(Endpoint):
    """Serves one rank's cache to the ranks of any receiving engine, from a thread of its own.

    Args:
        cache: Any kind. One that JAX holds moves only during calls to `serve`.
        model: Names the weights, or as an `Identity` also says how they are run. A receiver that
            gives another is refused.
        host, port: Where to listen. Port 0 takes a free one.
        staging_bytes: The size of the staging: by default 512 MiB on a GPU, and 32 on the CPU.
        lease_seconds: How long an offer lasts with no word from a receiver.
        timeout_seconds: A receiver that takes this long over one write is dropped. One that asks
            for a ticket before it is offered or begun waits this long, but at least 15 s.
        backend: The kernels that pack, as in `altkv.reshard`.
        checksum: Whether chunks are checksummed. They are unless both sides say no.
        secret: If given, only receivers with the same one are admitted. To rotate it, give one on
            each line, or the `Path` of such a file: the first is used, and all are accepted.
        allowed_peers: If given, the IP addresses and networks that receivers may connect from.
        nixl: NIXL's backends and their settings. The default is UCX.

    Attributes:
        address: `"host:port"`, for `Receiver.receive`.

    Raises:
        AltKVError: An argument is wrong, the port is taken, or NIXL does not start.
    """

    _driver: SendDriver

    def __init__(
        self,
        cache: SectionedCache,
        *,
        model: str | Identity,
        host: str = "127.0.0.1",
        port: int = 0,
        staging_bytes: int | StagingMemory | None = None,
        lease_seconds: float = LEASE_SECONDS,
        timeout_seconds: float = TIMEOUT_SECONDS,
        backend: str | None = None,
        checksum: bool = True,
        secret: str | Path | None = None,
        allowed_peers: Sequence[str] | None = None,
        nixl: NixlOptions | None = None,
    ) -> None:
        self._lease_seconds = check_seconds("lease_seconds", lease_seconds)
        self._timeout = check_seconds("timeout_seconds", timeout_seconds)
        super().__init__(
            "Sender",
            cache,
            model=model,
            staging_bytes=staging_bytes,
            backend=backend,
            patience=lease_seconds,
            checksum=checksum,
            secret=secret,
            allowed_peers=allowed_peers,
            nixl=nixl,
        )
        try:
            address = self._network.listen(host, port)
        except AltKVError:
            self._network.close()
            raise
        self._layers = LayerIndex(self._cache)
        held = (self._cache.sections[number] for number in self._cache.held_sections)
        self._must_take_all = any(section.retention.must_end_at_offer for section in held)
        self.address = str(address)
        self._loopback_only = is_loopback(address.ip)
        self._driver = self._loop.start(self._make_driver)

    def offer(
        self, ticket: str, blocks: Blocks, num_tokens: int, *, digest: str | Identity = ""
    ) -> Future[None]:
        """Make a request's first `num_tokens` tokens available. Call it on every rank.

        They are read once the work queued on the current CUDA stream is done, and are taken to
        have the fp8 scales that the cache has now.

        Args:
            ticket: A new, unguessable name for the request, the same on every rank.
            blocks: The request's block table from token 0, or for a `MixedCache` each group's.
            digest: Identifies what was computed. A receiver must present the same one.

        Returns:
            The lease. Leave the blocks alone until it is done. It succeeds when every rank of the
            receiving engine has released the ticket, and fails if the lease ends first.

        Raises:
            AltKVError: An argument is wrong, too many offers stand, or this sender has stopped.
        """
        ticket = check_name("ticket", ticket)
        identity = check_digest(digest)
        num_tokens = check_int("num_tokens", num_tokens, 0, MAX_REQUEST_TOKENS)
        tables = self._prepare(blocks, range(num_tokens), written=False)
        return self._start(ticket, tables, num_tokens, identity, published=None).future

    def begin(self, ticket: str, num_tokens: int, digest: str | Identity = "") -> Stream:
        """Announce a request that is still to be computed. Call it on every rank.

        Receivers may ask for it from now on, and wait for as long as it lives. Nothing is read
        until the stream's `publish` says that it is final. `offer` does both in one step.

        Args:
            ticket, num_tokens, digest: As in `offer`.

        Raises:
            AltKVError: An argument is wrong, too many offers stand, or this sender has stopped.
        """
        ticket = check_name("ticket", ticket)
        identity = check_digest(digest)
        num_tokens = check_int("num_tokens", num_tokens, 0, MAX_REQUEST_TOKENS)
        self._check_cache(range(num_tokens))
        has_work = num_tokens and self._cache.held_sections
        offer = self._start(ticket, {}, num_tokens, identity, published={} if has_work else None)
        check_tables = partial(self._prepare, written=False)
        publish = partial(self._publish, ticket, offer)
        return CheckedStream(offer.future, num_tokens, self._layers, check_tables, publish)

    def abort(self, ticket: str, *, preempted: bool = False) -> None:
        """Withdraw an offer or a stream if it still stands. Its lease fails once nothing reads it.

        Args:
            preempted: Whether the request will be offered again under a new ticket. The cause of
                the failures is then "preempted", and not "aborted".

        Raises:
            AltKVError: `ticket` cannot be one, or this sender has stopped.
        """
        ticket = check_name("ticket", ticket)
        leases = self._driver.state.leases
        self._submit(ticket, lambda now: leases.abort(ticket, preempted=preempted))

    def _start(
        self,
        ticket: str,
        tables: Tables,
        num_tokens: int,
        digest: Identity,
        published: Mapping[str, int] | None,
    ) -> Offer:
        lease: RequestFuture[None] = RequestFuture()
        offer = Offer(
            tables=tables,
            num_tokens=num_tokens,
            digest=digest,
            scales=self._info.scales,
            future=lease,
            must_take_all=self._must_take_all,
            published=published,
        )
        start = partial(self._driver.state.offer, ticket, offer)
        self._submit(ticket, start, lease, fenced=bool(tables))
        return offer

    def _publish(self, ticket: str, offer: Offer, progress: Progress, fenced: bool) -> None:
        if offer.scales != self._info.scales:
            raise AltKVError(
                "the cache's fp8 scales have changed since this stream began: abort the ticket, "
                "and compute the request again"
            )
        offer = offer._replace(**progress._asdict())
        self._submit(ticket, partial(self._driver.state.publish, ticket, offer), fenced=fenced)

    def _make_driver(self) -> SendDriver:
        return SendDriver(
            self._info,
            self._network,
            self._open_data_path(),
            self._allocator,
            self._loop.clock.read,
            self._lease_seconds,
            self._timeout,
        )

    def _open_data_path(self) -> SendPath:
        return StagedSendPath(
            self._staging,
            partial(open_agent, self._staging, self._nixl, loopback_only=self._loopback_only),
            self._routes,
            self._loop.clock.read,
            pack_seconds=self._lease_seconds + self._timeout,
            write_seconds=self._timeout,
        )
