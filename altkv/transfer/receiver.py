"""The decode side of a transfer."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from altkv.arguments import cache_slots
from altkv.cache import Cache
from altkv.errors import AltKVError, check_tokens
from altkv.slots import Indices
from altkv.spec import LIMITS
from altkv.transfer.endpoint import Endpoint, check_seconds
from altkv.transfer.messages import Hello, Message, check_name
from altkv.transfer.network import Closed, is_loopback, split_address
from altkv.transfer.receiving import Grant, Peer, Receiving, Request
from altkv.transfer.staging import NUM_SLOTS, Pending

TIMEOUT_SECONDS = 30.0

# Pools that a sender might still write after a close. Freed, one could become a cache.
_abandoned: list[object] = []


class Receiver(Endpoint):
    """Fills one rank's cache from the ranks of any sending engine.

    Args:
        cache: A `PagedCache`, or a `JaxCache`, which moves only during calls to `serve`.
        model: Names the weights. A sender that gives another name refuses this receiver.
        allow_remote: Whether senders may be on other hosts. If not, NIXL uses loopback only.
        staging_bytes: The size of the staging pool: by default 512 MiB on a GPU, 32 on the CPU.
        timeout_seconds: A request fails after this long with no progress.
        backend: The kernels that unpack, as in `altkv.reshard`.
    """

    def __init__(
        self,
        cache: Cache[Any],
        *,
        model: str,
        allow_remote: bool = False,
        staging_bytes: int | None = None,
        timeout_seconds: float = TIMEOUT_SECONDS,
        backend: str | None = None,
    ) -> None:
        check_seconds("timeout_seconds", timeout_seconds)
        super().__init__(
            cache,
            model=model,
            staging_bytes=staging_bytes,
            backend=backend,
            patience=timeout_seconds,
        )
        self._allow_remote = allow_remote
        self._state = Receiving(self._side, self._network.send, NUM_SLOTS, timeout_seconds)
        self._peers: dict[int, Peer] = {}
        self._by_address: dict[str, Peer] = {}
        self._unpacking: deque[tuple[Pending, Grant]] = deque()
        self._start(loopback_only=not allow_remote)

    def receive(
        self,
        ticket: str,
        senders: Sequence[str],
        blocks: Indices,
        tokens: range,
        *,
        digest: str = "",
    ) -> Future[int]:
        """Fetch `tokens` of an offered request into `blocks`. Call it on every rank.

        The future gives the bytes received, or raises an `AltKVError`. Either way the ticket has
        been released and nothing touches the blocks afterwards. If `tokens` reaches the end of the
        offer, the rest of the last block is zeroed.

        Args:
            senders: The `address` of every rank of the sending engine.
            blocks: The request's block table, from token 0.
        """
        senders = self._check(ticket, senders)
        check_name("digest", digest)
        check_tokens(tokens)
        spare = -tokens.stop % self._cache.spec.block_size if tokens else 0
        whole = range(tokens.start, tokens.stop + spare)
        slots = cache_slots("blocks", self._cache, blocks, whole, distinct=True)
        request = Request(ticket, digest, tokens, slots, Future())
        self._submit(
            request.future, lambda now: self._state.start(request, self._meet(senders), now)
        )
        return request.future

    def release(self, ticket: str, senders: Sequence[str]) -> None:
        """Tell the senders that this rank will not fetch a request. Call it on every rank."""
        senders = self._check(ticket, senders)
        sent: Future[None] = Future()

        def send(now: float) -> None:
            self._state.release(ticket, self._meet(senders))
            sent.set_result(None)

        self._submit(sent, send)

    def _check(self, ticket: str, senders: Sequence[str]) -> tuple[str, ...]:
        check_name("ticket", ticket)
        if not isinstance(senders, list | tuple) or not 0 < len(senders) <= LIMITS["tp"]:
            raise AltKVError(f"senders must list each sender rank's address, not {senders!r:.80}")
        for address in senders:
            if not is_loopback(split_address(address)[0]) and not self._allow_remote:
                raise AltKVError(
                    f"sender {address} is not on loopback: pass allow_remote=True (in vLLM, set "
                    "VLLM_NIXL_SIDE_CHANNEL_HOST to this engine's own address)"
                )
        return tuple(senders)

    def _meet(self, senders: Sequence[str]) -> list[Peer]:
        for address in senders:
            if address not in self._by_address:
                peer = Peer(self._network.connect(address), address)
                self._by_address[address] = self._peers[peer.number] = peer
                self._network.send(peer.number, Hello(self._side, self._agent.describe()))
        return [self._by_address[address] for address in senders]

    def _handle(self, peer: int, event: Message | Closed, now: float) -> None:
        if (sender := self._peers.get(peer)) is None:
            return
        if isinstance(event, Closed):
            # The next request to this address meets whoever listens there by then.
            del self._peers[peer], self._by_address[sender.address]
            self._state.lose(sender, event.error, now)
            return
        try:
            self._state.handle(sender, event, now)
        except AltKVError as error:
            self._network.drop(peer, error)

    def _advance(self, now: float) -> bool:
        while self._state.written:
            grant = self._state.written.popleft()
            fence = self._staging.unpack(grant.wire, grant.slot, grant.slots, tail=grant.tail)
            self._unpacking.append((fence, grant))
        while self._unpacking and self._unpacking[0][0].passed():
            self._state.unpacked(self._unpacking.popleft()[1], now)
        return self._state.expects_writes or bool(self._unpacking)

    def _tick(self, now: float) -> None:
        self._state.tick(now)

    def _disconnect(self) -> None:
        if self._state.has_grants:
            _abandoned.append(self._staging.memory)
        super()._disconnect()
