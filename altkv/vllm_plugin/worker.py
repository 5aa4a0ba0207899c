"""The connector in a vLLM worker: one rank's sender and receiver, and their results."""

import contextlib
import os
import socket
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.logger import init_logger
from vllm.utils.network_utils import get_ip

from altkv.cache import PagedCache
from altkv.errors import AltKVError
from altkv.transfer.network import is_loopback
from altkv.transfer.receiver import Receiver
from altkv.transfer.sender import Sender
from altkv.vllm_plugin.cache_update import kernel_backend
from altkv.vllm_plugin.engine_cache import model_identity
from altkv.vllm_plugin.metadata import Receive, Received, Send, Work, read_remote
from altkv.vllm_plugin.settings import read_settings, staging_pools

logger = init_logger(f"vllm.{__name__}")

Finished = deque[tuple[str, Future[Any]]]  # by request id; the transfer threads append to it


class Worker:
    def __init__(self, vllm_config: Any, cache: PagedCache) -> None:
        transfer = vllm_config.kv_transfer_config
        settings = read_settings(transfer)
        common: dict[str, Any] = {
            "model": settings.model or model_identity(vllm_config),
            "staging_bytes": staging_pools(transfer, cache.device.type)[0],
            "backend": kernel_backend(),
        }
        host = os.environ.get("VLLM_NIXL_SIDE_CHANNEL_HOST", "127.0.0.1")
        self.sender: Sender | None = None
        self.receiver: Receiver | None = None
        if transfer.is_kv_producer:
            host, port = _listening_address(host, cache.rank, vllm_config.parallel_config)
            lease = settings.lease_seconds
            self.sender = Sender(cache, host=host, port=port, lease_seconds=lease, **common)
        if transfer.is_kv_consumer:
            remote, timeout = not is_loopback(host), settings.timeout_seconds
            self.receiver = Receiver(cache, allow_remote=remote, timeout_seconds=timeout, **common)
        self._sent: Finished = deque()
        self._received: Finished = deque()
        self._nbytes: dict[str, int] = {}
        logger.info(
            "altkv rank %d holds heads %s in %s, block %d, %s, with %d MiB of staging a role",
            cache.rank,
            list(cache.holding.heads),
            cache.spec.layout,
            cache.spec.block_size,
            cache.spec.dtype,
            common["staging_bytes"] >> 20,
        )

    def start(self, work: Work) -> None:
        for send in work.sends:
            _track(send.request_id, partial(self._send, send), self._sent)
        for receive in work.receives:
            _track(receive.request_id, partial(self._receive, receive), self._received)
        for params in work.releases:
            with contextlib.suppress(AltKVError):  # nothing is held for parameters that are no good
                remote = read_remote(params)
                self._receiver().release(remote.ticket, remote.senders)

    def results(self) -> Any:
        results = KVConnectorTransferResults()
        while self._sent:
            request_id, future = self._sent.popleft()
            results.finished_sending.add(request_id)
            if error := future.exception():
                logger.warning("altkv freed the blocks of request %s: %s", request_id, error)
        while self._received:
            request_id, future = self._received.popleft()
            results.finished_recving.add(request_id)
            if error := future.exception():
                results.failed_recving.add(request_id)
                logger.error("altkv could not load request %s: %s", request_id, error)
            else:
                self._nbytes[request_id] = future.result()
        return results

    def take_received(self) -> Received | None:
        nbytes, self._nbytes = self._nbytes, {}
        return Received(nbytes) if nbytes else None

    def close(self) -> None:
        for endpoint in (self.sender, self.receiver):
            if endpoint:
                endpoint.close()

    def _send(self, send: Send) -> Future[None]:
        assert self.sender is not None  # the scheduler offers only if it has senders' addresses
        return self.sender.offer(send.ticket, send.blocks, send.num_tokens, digest=send.digest)

    def _receive(self, receive: Receive) -> Future[int]:
        remote = read_remote(receive.params)
        return self._receiver().receive(
            remote.ticket, remote.senders, receive.blocks, receive.tokens, digest=receive.digest
        )

    def _receiver(self) -> Receiver:
        if self.receiver is None:
            raise AltKVError("this engine is a kv_producer: send the request to a kv_consumer")
        return self.receiver


def _track(request_id: str, start: Callable[[], Future[Any]], finished: Finished) -> None:
    """A request that is refused at once fails like any other, and the engine keeps serving."""
    try:
        future = start()
    except AltKVError as error:
        future = Future()
        future.set_exception(error)
    future.add_done_callback(lambda done: finished.append((request_id, done)))


def _listening_address(host: str, rank: int, parallel: Any) -> tuple[str, int]:
    """Rank 0 takes vLLM's side-channel port, if one is set. Tickets carry every rank's address."""
    if rank == 0:
        port = int(os.environ.get("VLLM_NIXL_SIDE_CHANNEL_PORT", 0))
        return host, port and port + parallel.data_parallel_index
    try:
        socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0]).close()
    except OSError:  # this rank is on another of the engine's nodes
        return (host if is_loopback(host) else get_ip()), 0
    return host, 0
