"""The connector in a vLLM worker: one rank's sender and receiver, and their results."""

import contextlib
import logging
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.logger import init_logger
from vllm.utils.network_utils import get_ip

from altkv.errors import AltKVError
from altkv.transfer.control.addresses import is_loopback
from altkv.transfer.engine.settings import read_settings, staging_pools
from altkv.transfer.receiver import Receiver
from altkv.transfer.sender import Sender
from altkv.vllm_plugin.attention.cache_update import kernel_backend
from altkv.vllm_plugin.caches import EngineCache, model_identity
from altkv.vllm_plugin.metadata import Outcome, Receive, Send, StepCommands, WorkerReport

logger = init_logger(f"vllm.{__name__}")

# An idle engine steps every millisecond, and holds the GIL for a good part of that. So it waits for
# a transfer that is under way. A request that arrives meanwhile starts this much later at most.
IDLE_WAIT_SECONDS = 0.004


class Ended(NamedTuple):
    request_id: str
    outcome: Outcome
    error: str


class Worker:
    def __init__(self, vllm_config: Any, engine_cache: EngineCache, early: list[Any]) -> None:
        logging.getLogger("altkv").parent = logging.getLogger("vllm")  # for its handler and level
        transfer, cache = vllm_config.kv_transfer_config, engine_cache.cache
        settings = read_settings(transfer)
        staging = early or staging_pools(transfer, cache.device.type)
        common: dict[str, Any] = {
            "model": settings.model or model_identity(vllm_config),
            "backend": kernel_backend(),
            "timeout_seconds": settings.timeout_seconds,
            "checksum": settings.checksum,
            "secret": settings.secret,
            "allowed_peers": settings.allowed_peers,
        }
        host = os.environ.get("VLLM_NIXL_SIDE_CHANNEL_HOST", "127.0.0.1")
        self.sender: Sender | None = None
        self.receiver: Receiver | None = None
        if transfer.is_kv_producer:
            host, port = _listening_address(host, cache.rank, vllm_config.parallel_config)
            lease = settings.lease_seconds
            self.sender = Sender(
                cache, host=host, port=port, lease_seconds=lease, staging_bytes=staging[0], **common
            )
        if transfer.is_kv_consumer:
            self.receiver = Receiver(
                cache, allow_remote=not is_loopback(host), staging_bytes=staging[-1], **common
            )
        self._rank, self._tables = cache.rank, engine_cache.tables
        self._sent: deque[Ended] = deque()  # the transfer threads append to these
        self._received: deque[Ended] = deque()
        self._report, self._sent_bytes, self._staging_used = WorkerReport(), 0, 0
        self._work, self._previews = StepCommands(), dict[str, Future[None]]()
        self._receiving: set[Future[int]] = set()
        self._has_ended, self._reported = threading.Event(), False
        # With either, an empty step here can be part of other ranks' real one.
        parallel = vllm_config.parallel_config
        self._may_wait = parallel.pipeline_parallel_size == parallel.data_parallel_size == 1
        for group in cache.spec.groups:
            logger.info("altkv rank %d holds its share of %s", cache.rank, group)

    def start(self, work: StepCommands) -> None:
        self._work = work
        for ticket in work.withdrawals:
            if self._previews.pop(ticket, None) and self.sender:
                with contextlib.suppress(AltKVError):  # it has stopped, and so has the offer
                    self.sender.abort(ticket)
        for send in work.sends:
            self._track(send.request_id, partial(self._send, send), self._sent)
        for remote in work.aborts:
            self._tell(Receiver.abort, remote.ticket)
        for remote in work.holds:
            self._tell(Receiver.hold, remote.ticket, remote.senders)
        for receive in work.receives:
            future = self._track(
                receive.request_id, partial(self._receive, receive), self._received
            )
            self._receiving.add(future)
            future.add_done_callback(self._receiving.discard)
        for remote in work.releases:
            self._tell(Receiver.release, remote.ticket, remote.senders)

    def end_step(self) -> None:
        """The step's forward pass, if it has one, is queued."""
        work, self._work = self._work, StepCommands()
        for send in work.previews:
            with contextlib.suppress(AltKVError):  # its send tries again, and reports that
                self._previews[send.ticket] = self._send(send)
        # The last step's results reach the scheduler only once this one has returned.
        reported, self._reported = self._reported, False
        if work.idle and self._may_wait and not reported:
            self._has_ended.clear()
            if not (self._sent or self._received) and (self._receiving or self._note_staging()):
                self._has_ended.wait(IDLE_WAIT_SECONDS)

    def results(self) -> Any:
        results = KVConnectorTransferResults()
        while self._sent:
            request_id, outcome, error = self._sent.popleft()
            results.finished_sending.add(request_id)
            self._report.sends.append((request_id, outcome))
            if error:
                logger.warning("altkv freed the blocks of request %s: %s", request_id, error)
        while self._received:
            request_id, outcome, error = self._received.popleft()
            results.finished_recving.add(request_id)
            self._reported = True
            self._report.receives.append((request_id, outcome))
            if error:
                results.failed_recving.add(request_id)
                log = logger.info if outcome.failure == "aborted" else logger.error
                log("altkv could not load request %s: %s", request_id, error)
        return results

    def take_report(self) -> WorkerReport | None:
        self._note_staging()
        report, self._report = self._report, WorkerReport()
        return None if report == WorkerReport() else report

    def close(self) -> None:
        for endpoint in (self.sender, self.receiver):
            if endpoint:
                endpoint.close()

    def _send(self, send: Send) -> Future[None]:
        if previewed := self._previews.pop(send.ticket, None):
            return previewed
        assert self.sender is not None  # the scheduler offers only if it has senders' addresses
        tables = self._tables(send.blocks)
        return self.sender.offer(send.ticket, tables, send.num_tokens, digest=send.digest)

    def _receive(self, receive: Receive) -> Future[int]:
        if isinstance(remote := receive.remote, AltKVError):
            raise remote
        tables = self._tables(receive.blocks)
        try:
            return self._receiver().receive(
                remote.ticket,
                remote.senders,
                tables,
                receive.tokens,
                digest=receive.digest,
                after_queued_work=self._work.edits_blocks,
            )
        except AltKVError:
            self._tell(Receiver.release, remote.ticket, remote.senders)
            raise

    def _tell(self, method: Callable[..., None], *arguments: Any) -> None:
        """What is wrong here is wrong for the request's receive too, and is reported with that."""
        with contextlib.suppress(AltKVError):
            method(self._receiver(), *arguments)

    def _receiver(self) -> Receiver:
        if self.receiver is None:
            raise AltKVError("this engine is a kv_producer: send the request to a kv_consumer")
        return self.receiver

    def _note_staging(self) -> int:
        """Add the endpoints' figures to the next report, and return the bytes in use."""
        stats = [endpoint.stats() for endpoint in (self.sender, self.receiver) if endpoint]
        if self.sender:
            self._report.sent_bytes += stats[0].bytes_moved - self._sent_bytes
            self._sent_bytes = stats[0].bytes_moved
        used, peak = sum(s.staging_used for s in stats), sum(s.staging_peak for s in stats)
        if not used == peak == self._staging_used:
            self._report.staging.append((self._rank, used, peak))
            self._staging_used = used
        return used

    def _track(
        self, request_id: str, start: Callable[[], Future[Any]], ended: deque[Ended]
    ) -> Future[Any]:
        """A request that is refused at once fails like any other, and the engine keeps serving."""
        started = time.monotonic()

        def end(future: Future[Any]) -> None:
            if isinstance(error := future.exception(), AltKVError):
                ended.append(Ended(request_id, Outcome(failure=error.cause), str(error)))
            else:
                outcome = Outcome(future.result() or 0, time.monotonic() - started)
                ended.append(Ended(request_id, outcome, ""))
            self._has_ended.set()

        try:
            future = start()
        except AltKVError as error:
            future = Future()
            future.set_exception(error)
        future.add_done_callback(end)
        return future


def _listening_address(host: str, rank: int, parallel: Any) -> tuple[str, int]:
    """Rank 0 takes vLLM's side-channel port, if one is set. Tickets carry every rank's address."""
    if rank == 0:
        text = os.environ.get("VLLM_NIXL_SIDE_CHANNEL_PORT") or "0"
        if not text.strip().isdecimal():
            raise AltKVError(f"VLLM_NIXL_SIDE_CHANNEL_PORT must be a port's number, not {text!r}")
        port = int(text)
        return host, port and port + parallel.data_parallel_index
    try:
        socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0]).close()
    except OSError:  # this rank is on another of the engine's nodes
        return (host if is_loopback(host) else get_ip()), 0
    return host, 0
