"""The decode side of a transfer."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

from altkv.cache.base import SectionedCache
from altkv.cache.tables import Blocks
from altkv.core.checksum import seed_of
from altkv.core.spec import ITEMSIZES, MAX_RANKS
from altkv.core.validate import check_type
from altkv.errors import AltKVError
from altkv.transfer.control.addresses import Address, is_loopback, resolve, split_address
from altkv.transfer.control.sockets import Broken, Closed, Event, Network
from altkv.transfer.data.memory import StagingMemory
from altkv.transfer.data.nixl import Agent, Agents
from altkv.transfer.data.staging import Pending
from altkv.transfer.loop import (
    CLOSE_SECONDS,
    QUIET_SECONDS,
    TIMEOUT_SECONDS,
    Endpoint,
    check_seconds,
)
from altkv.transfer.pace import BUSY_SECONDS
from altkv.transfer.protocol.claims import Claim
from altkv.transfer.protocol.handshake import describe
from altkv.transfer.protocol.messages import Hello, RankInfo, Welcome, check_name
from altkv.transfer.protocol.peers import WELCOME
from altkv.transfer.protocol.receive_state import Clearing, Grant, ReceiveState, Request

logger = logging.getLogger(__name__)

# A dying process may lose its sockets a moment before the GPU has stopped its last copy.
SETTLE_SECONDS = 0.5

# Pools that a silent sender might still write after a close. Freed, one could become a cache.
_abandoned: list[object] = []


class _Links:
    """Each connection names one agent in its Hello, and is written to through that one."""

    agents: Agents

    def __init__(self, network: Network, side: RankInfo) -> None:
        self._network, self._side = network, side
        self.send, self.hang_up = network.send, network.hang_up
        self.agent_of: dict[int, Agent] = {}

    def connect(self, address: Address) -> int:
        peer = self._network.connect(address)
        agent = self.agent_of[peer] = self.agents.current
        self._network.send(peer, Hello(self._side, agent.describe()))
        return peer

    def drop(self, peer: int) -> None:
        del self.agent_of[peer]
        self._network.drop(peer)


class Receiver(Endpoint):
    """Fills one rank's cache from the ranks of any sending engine.

    Args:
        cache: Any kind. A `JaxCache` moves only during calls to `serve`.
        model: Names the weights. A sender that gives another name refuses this receiver.
        allow_remote: Whether senders may be on other hosts. If not, NIXL uses loopback only.
        staging_bytes: The size of the staging pool: by default 512 MiB on a GPU, 32 on the CPU.
        timeout_seconds: A sender that owes an answer and is silent for this long is given up.
        backend: The kernels that unpack, as in `altkv.reshard`.
        checksum: Whether chunks are checksummed. They are unless both sides say no.
        secret: If given, only senders with the same one are admitted.
        allowed_peers: If given, the only IP addresses and networks that are connected to.
    """

    _packs = False

    def __init__(
        self,
        cache: SectionedCache,
        *,
        model: str,
        allow_remote: bool = False,
        staging_bytes: int | StagingMemory | None = None,
        timeout_seconds: float = TIMEOUT_SECONDS,
        backend: str | None = None,
        checksum: bool = True,
        secret: str | None = None,
        allowed_peers: Sequence[str] | None = None,
    ) -> None:
        check_seconds("timeout_seconds", timeout_seconds)
        super().__init__(
            cache,
            model=model,
            staging_bytes=staging_bytes,
            backend=backend,
            patience=timeout_seconds,
            checksum=checksum,
            secret=secret,
            allowed_peers=allowed_peers,
        )
        self._allow_remote = allow_remote
        self._links = _Links(self._network, self._side)
        self._state = ReceiveState(self._side, self._links, self._pool, timeout_seconds)
        self._unpacking: deque[tuple[Pending, Grant | Clearing]] = deque()
        self._rounded: set[tuple[str, str]] = set()  # the conversions that have been logged
        self._start(loopback_only=not allow_remote)
        self._links.agents = self._agents

    def receive(
        self,
        ticket: str,
        senders: Sequence[str],
        blocks: Blocks,
        tokens: range,
        *,
        digest: str = "",
        after_queued_work: bool = True,
    ) -> Future[int]:
        """Fetch `tokens` of an offered request into `blocks`. Call it on every rank.

        The future gives the bytes received, or raises an `AltKVError`. Either way nothing touches
        the blocks afterwards, and the ticket is released unless it is still held or being received.
        If `tokens` reaches the end of the offer, the rest of the last block is zeroed. So is the
        start of a sliding window's first block, if the sender has dropped those tokens: keep that
        block out of any prefix cache.

        Args:
            senders: The `address` of every rank of the sending engine.
            blocks: The request's block table from token 0, or for a `MixedCache` each group's.
            after_queued_work: Whether to wait for what is queued on the current CUDA stream.
                Pass False only if none of that touches the blocks.
        """
        claim = self._claim(ticket, senders)
        digest = check_name("digest", digest)
        check_type("after_queued_work", after_queued_work, bool, "True or False")
        tables = self._tables(blocks, tokens, written=True)
        request = Request(claim, digest, tokens, tables, Future())
        request.future.add_done_callback(partial(self._log_first, request, time.monotonic()))
        self._submit(partial(self._state.start, request), request.future, fenced=after_queued_work)
        return request.future

    def hold(self, ticket: str, senders: Sequence[str]) -> None:
        """Keep renewing a request's lease, while it waits for blocks to be received into.

        Each `receive` or `release` of the ticket ends one hold, and every hold must be ended.
        """
        claim = self._claim(ticket, senders)
        self._check_room(len(self._state.claims.holds))
        self._submit(partial(self._state.claims.hold, claim))

    def release(self, ticket: str, senders: Sequence[str]) -> None:
        """Tell the senders that this rank will not fetch a request. Call it on every rank."""
        self._submit(partial(self._state.claims.release, self._claim(ticket, senders)))

    def abort(self, ticket: str) -> None:
        """Fail the ticket's unfinished receives, as soon as no kernel writes their blocks."""
        check_name("ticket", ticket)
        self._submit(lambda now: self._state.abort(ticket))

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
            addresses.append(resolve(host, port))
            self._admission.check_peer(addresses[-1].ip)
        return Claim(ticket, tuple(sorted(addresses)))

    def _log_first(self, request: Request, started: float, future: Future[int]) -> None:
        if future.exception() or not request.nbytes:
            return
        seconds = time.monotonic() - started
        for peer in request.peers:
            if peer.side and peer.wires and not peer.logged:
                peer.logged = True
                logger.info(
                    "altkv rank %d, first transfer from %s: %s. It took %.1f ms (%.3g GB/s), "
                    "set-up included",
                    *(self._side.rank, peer.address, describe(peer.side, self._side, peer.wires)),
                    *(seconds * 1e3, request.nbytes / seconds / 1e9),
                )
                for wire in peer.wires:
                    if wire.conversion:
                        self._log_rounding(wire.conversion.source, wire.conversion.target)

    def _log_rounding(self, source: str, target: str) -> None:
        if ITEMSIZES[target] <= ITEMSIZES[source] and (source, target) not in self._rounded:
            self._rounded.add((source, target))
            logger.warning(
                "altkv rank %d rounds the sender's %s values to its own cache's %s%s",
                *(self._side.rank, source, target, " scales" if source == target else ""),
            )

    def _handle(self, peer: int, event: Event, now: float) -> None:
        if (sender := self._state.peers.by_number.get(peer)) is None:
            return
        if isinstance(event, Closed):
            self._state.peers.closed(sender, event.error, now)
        elif isinstance(event, Broken):
            self._state.peers.give_up(sender, event.error)
        else:
            self._state.handle(sender, event, now)
            if isinstance(event, Welcome) and sender.wires and not sender.given_up:
                self._links.agent_of[peer].welcomed_by(str(sender.address), event.instance)
                self._staging.warm(sender.wires, packing=False)

    def _advance(self, now: float) -> bool:
        if self._state.written:
            grant = self._state.written.popleft()
            if isinstance(grant, Clearing):
                unpacking = self._staging.clear(grant.places)
            else:
                seed = seed_of(grant.request.claim.ticket, grant.wire.number)
                unpacking = self._staging.unpack(
                    grant.wire, grant.slot, grant.slots, seed=seed, first=grant.tokens.start
                )
            self._unpacking.append((unpacking, grant))
            self._pace.stir()
        while self._unpacking and self._unpacking[0][0].done():
            unpacking, grant = self._unpacking.popleft()
            if isinstance(grant, Grant):
                self._bytes_moved += grant.slot.stop - grant.slot.start
            self._state.unpacked(grant, unpacking.checksum(), self._clock.read())
            self._pace.stir()
        return bool(self._state.written or self._unpacking) or any(
            now - peer.heard < QUIET_SECONDS and self._state.expects_write(peer)
            for peer in self._state.peers
        )

    def _tick(self, now: float) -> None:
        if self._state.peers.unsettled or self._agents.retired or self._agents.current.littered:
            self._settle(now)
        self._state.tick(now)

    def _settle(self, now: float) -> None:
        """Take back the slots of senders that are gone.

        A sender on this host writes to memory directly, and has stopped once its connection has
        closed. What one has put on a network can land until the agent that it was meant for ends.
        """
        peers, agent_of = self._state.peers, self._links.agent_of
        littered = [agent for agent in self._agents if agent.littered]
        if self._agents.retire(littered + [agent_of[peer.number] for peer in peers.unsettled]):
            peers.meet_all_afresh()
        in_use = self._state.claims.in_use()
        for agent in list(self._agents.retired):
            users = [peer for peer in peers if agent_of[peer.number] is agent]
            if not any(peer.owed or peer in in_use for peer in users):
                for peer in users:
                    peers.give_up(peer, AltKVError("it was no longer needed"))
                self._agents.close(agent)
        for peer in list(peers.unsettled):
            assert peer.closed_at is not None
            if agent_of[peer.number] not in self._agents and now >= peer.closed_at + SETTLE_SECONDS:
                peers.settle(peer)

    def _wind_down(self) -> None:
        """Release every ticket, and give the senders a moment to answer for their slots."""
        assert self._stopped is not None
        while self._submitted:
            self._submitted.popleft()[1](self._clock.read())
        self._state.end_all(self._stopped, self._clock.read())
        deadline = time.monotonic() + CLOSE_SECONDS
        while time.monotonic() < deadline and (
            self._may_be_written() or any(WELCOME in peer.owed for peer in self._state.peers)
        ):
            time.sleep(BUSY_SECONDS)
            self._listen(0)

    def _may_be_written(self) -> bool:
        settled = self._clock.read() - SETTLE_SECONDS
        return any(
            peer.slots and (peer.closed_at is None or peer.closed_at > settled)
            for peer in self._state.peers.by_number.values()
        )

    def _disconnect(self) -> None:
        if self._may_be_written():
            _abandoned.append(self._staging.memory)
        super()._disconnect()
