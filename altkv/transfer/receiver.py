"""The decode side of a transfer."""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from altkv.cache.base import SectionedCache
from altkv.cache.tables import Blocks
from altkv.core.formats import FORMATS
from altkv.core.identity import Identity
from altkv.core.layout import Conversion
from altkv.core.spec import MAX_RANKS
from altkv.core.validate import check_type
from altkv.errors import AltKVError
from altkv.transfer.commands import RequestFuture
from altkv.transfer.control.addresses import is_loopback, resolve, split_address
from altkv.transfer.data.memory import StagingMemory
from altkv.transfer.data.nixl import open_agent
from altkv.transfer.data.options import NixlOptions
from altkv.transfer.data.path import ReceivePath
from altkv.transfer.data.receive_path import StagedReceivePath
from altkv.transfer.drivers import ReceiveDriver
from altkv.transfer.endpoint import TIMEOUT_SECONDS, Endpoint, check_digest, check_seconds
from altkv.transfer.protocol.claims import Claim
from altkv.transfer.protocol.handshake import describe
from altkv.transfer.protocol.health import PeerStatus
from altkv.transfer.protocol.messages import check_name
from altkv.transfer.protocol.peers import PeerSummary
from altkv.transfer.protocol.ranks import RankInfo
from altkv.transfer.protocol.requests import Request

logger = logging.getLogger(__name__)


class Receiver(Endpoint):
    """Fills one rank's cache from the ranks of any sending engine, on a thread of its own.

    Args:
        cache: Any kind. One that JAX holds moves only during calls to `serve`.
        model: Names the weights, or as an `Identity` also says how they are run. A sender that
            gives another refuses this receiver.
        allow_remote: Whether senders may be on other hosts. If not, NIXL uses loopback only.
        staging_bytes: The size of the staging: by default 512 MiB on a GPU, and 32 on the CPU.
        timeout_seconds: A sender that owes an answer and is silent for this long is given up.
        backend: The kernels that unpack, as in `altkv.reshard`.
        checksum: Whether chunks are checksummed. They are unless both sides say no.
        secret: If given, only senders with the same one are admitted. To rotate it, give one on
            each line, or the `Path` of such a file: the first is used, and all are accepted.
        allowed_peers: If given, the only IP addresses and networks that are connected to.
        nixl: NIXL's backends and their settings. The default is UCX.

    Raises:
        AltKVError: An argument is wrong, or NIXL does not start.
    """

    _driver: ReceiveDriver

    def __init__(
        self,
        cache: SectionedCache,
        *,
        model: str | Identity,
        allow_remote: bool = False,
        staging_bytes: int | StagingMemory | None = None,
        timeout_seconds: float = TIMEOUT_SECONDS,
        backend: str | None = None,
        checksum: bool = True,
        secret: str | Path | None = None,
        allowed_peers: Sequence[str] | None = None,
        nixl: NixlOptions | None = None,
    ) -> None:
        self._timeout = check_seconds("timeout_seconds", timeout_seconds)
        self._allow_remote = allow_remote
        super().__init__(
            "Receiver",
            cache,
            model=model,
            staging_bytes=staging_bytes,
            backend=backend,
            patience=timeout_seconds,
            checksum=checksum,
            secret=secret,
            allowed_peers=allowed_peers,
            nixl=nixl,
        )
        self._log = _FirstTransferLog(self._info)
        self._driver = self._loop.start(self._make_driver)
        self._state = self._driver.state
        self._described: tuple[tuple[PeerSummary, ...], tuple[PeerStatus, ...]] = (), ()

    def receive(
        self,
        ticket: str,
        senders: Sequence[str],
        blocks: Blocks,
        tokens: range,
        *,
        digest: str | Identity = "",
        after_queued_work: bool = True,
    ) -> Future[int]:
        """Fetch `tokens` of an offered request into `blocks`. Call it on every rank.

        What no sender has is zeroed: the rest of the last block, if `tokens` reaches the end of
        the offer; a draft layer that only this side has; and the start of a sliding window's first
        block, if the sender has dropped those tokens. Keep that block out of any prefix cache.

        Args:
            senders: The `address` of every rank of the sending engine.
            blocks: The request's block table from token 0, or for a `MixedCache` each group's.
            digest: Identifies what is wanted. The offer must have the same one.
            after_queued_work: Whether to wait for what is queued on the current CUDA stream.
                Pass False only if none of that touches the blocks.

        Returns:
            A future of the bytes received, or of an `AltKVError`. Either way nothing touches the
            blocks afterwards, and the ticket is released unless it is still held or being received.

        Raises:
            AltKVError: An argument is wrong, an unfinished receive writes the same slots, too many
                requests wait, or this receiver has stopped.
        """
        claim = self._claim(ticket, senders)
        identity = check_digest(digest)
        check_type("after_queued_work", after_queued_work, bool, "True or False")
        tables = self._prepare(blocks, tokens, written=True)
        future: RequestFuture[int] = RequestFuture()
        request = Request(claim, identity, tokens, tables, future)
        future.when_done(partial(self._log.note, request, time.monotonic()))
        guard = self._state.guard
        try:
            guard.reserve(request, [(number, table.held) for number, table in tables.items()])
            start = partial(self._state.start, request)
            self._submit(claim.ticket, start, future, fenced=after_queued_work)
        except AltKVError:
            guard.release(request)
            raise
        return future

    def hold(self, ticket: str, senders: Sequence[str]) -> None:
        """Keep renewing a request's lease, while it waits for blocks to be received into.

        Each `receive` or `release` of the ticket ends one hold, and every hold must be ended.

        Raises:
            AltKVError: An argument is wrong, too many requests wait, or this receiver has stopped.
        """
        claim = self._claim(ticket, senders)
        self._loop.check_room(len(self._state.claims.holds))
        self._submit(claim.ticket, partial(self._state.claims.hold, claim))

    def release(self, ticket: str, senders: Sequence[str]) -> None:
        """Tell the senders that this rank will not fetch a request. Call it on every rank.

        Raises:
            AltKVError: An argument is wrong, or this receiver has stopped.
        """
        claim = self._claim(ticket, senders)
        self._submit(claim.ticket, partial(self._state.claims.release, claim))

    def abort(self, ticket: str) -> None:
        """Fail the ticket's unfinished receives, as soon as no kernel writes their blocks.

        Raises:
            AltKVError: `ticket` cannot be one, or this receiver has stopped.
        """
        ticket = check_name("ticket", ticket)
        state = self._state
        self._submit(ticket, lambda now: state.abort(ticket))

    def peers(self) -> tuple[PeerStatus, ...]:
        """Return the address, state and transport of each sender rank that is in use, or stuck.

        It is the same object until something changes. NIXL does not report its transport, so that
        is worked out from what UCX goes by.
        """
        summaries = self._state.peers.summaries
        if summaries is not self._described[0]:
            transport = self._routes.transport
            statuses = (PeerStatus(str(s.address), s.state, transport(s)) for s in summaries)
            self._described = summaries, tuple(statuses)
        return self._described[1]

    def _claim(self, ticket: str, senders: Sequence[str]) -> Claim:
        ticket = check_name("ticket", ticket)
        if not isinstance(senders, list | tuple) or not 0 < len(senders) <= MAX_RANKS:
            raise AltKVError(
                f"senders must list each sender rank's address, and at most {MAX_RANKS}, "
                f"not {senders!r:.80}"
            )
        addresses = []
        for host, port in map(split_address, senders):
            if not is_loopback(host) and not self._allow_remote:
                raise AltKVError(
                    f"sender {host!r:.80} is not on loopback: pass allow_remote=True (in vLLM, set "
                    "VLLM_NIXL_SIDE_CHANNEL_HOST to this engine's own address)",
                    cause="denied",
                )
            address = resolve(host, port)
            self._admission.check_peer(address.ip)
            addresses.append(address)
        return Claim(ticket, tuple(sorted(addresses)))

    def _make_driver(self) -> ReceiveDriver:
        return ReceiveDriver(
            self._info,
            self._network,
            self._open_data_path(),
            self._allocator,
            self._loop.clock.read,
            self._timeout,
        )

    def _open_data_path(self) -> ReceivePath:
        new_agent = partial(
            open_agent, self._staging, self._nixl, loopback_only=not self._allow_remote
        )
        return StagedReceivePath(self._staging, new_agent, self._routes, self._loop.clock.read)


class _FirstTransferLog:
    """Logs the first transfer on each connection, and once each conversion that rounds."""

    def __init__(self, info: RankInfo) -> None:
        self._info = info
        self._rounded: set[tuple[str, str]] = set()

    def note(self, request: Request, started: float, future: Future[int]) -> None:
        unlogged = [peer for peer in request.sources if not peer.logged]
        if not unlogged or not request.nbytes or future.exception():
            return
        seconds = time.monotonic() - started
        for peer in unlogged:
            assert peer.info is not None
            formats = request.sources[peer]
            peer.logged = True
            logger.info(
                "altkv rank %d, first transfer from %s: %s%s. It took %.1f ms (%.3g GB/s), "
                "set-up included",
                self._info.rank,
                peer.address,
                describe(peer.info, self._info, formats),
                ", through host memory" if peer.to_host else "",
                seconds * 1e3,
                request.nbytes / seconds / 1e9,
            )
            for chunk_format in formats:
                if chunk_format.conversion:
                    self._note_conversion(chunk_format.conversion)

    def _note_conversion(self, conversion: Conversion) -> None:
        source, target = conversion.source, conversion.target
        widens = FORMATS[target].itemsize > FORMATS[source].itemsize
        if widens or (source, target) in self._rounded:
            return
        self._rounded.add((source, target))
        logger.warning(
            "altkv rank %d rounds the sender's %s values to its own cache's %s%s",
            self._info.rank,
            source,
            target,
            " scales" if source == target else "",
        )
