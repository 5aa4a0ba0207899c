"""The receiver's end of the data path: unpack from staging, and shut out late writes."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import msgspec

from altkv.backends import Pending
from altkv.cache.tables import Place
from altkv.transfer.data.agents import Agents, RankAgent
from altkv.transfer.data.path import Outdated, Quiet, ReceiveEvent
from altkv.transfer.data.routes import HostRoutes
from altkv.transfer.data.staging import Staging
from altkv.transfer.protocol.grants import Grant
from altkv.transfer.protocol.handshake import NegotiatedFormat
from altkv.transfer.protocol.links import Address
from altkv.transfer.protocol.messages import StagingInfo

# A dying process may lose its sockets a moment before the GPU has stopped its last copy.
LAST_COPY_SECONDS = 0.5
REMEMBERED_ADDRESSES = 4096  # of senders that have not answered

# Staging that a silent sender might still write after a close. Freed, it could become a cache.
abandoned_staging: list[object] = []


class StagedReceivePath:
    """A `ReceivePath` through a transport's agents and this rank's staging.

    A sender on this host writes to memory directly, and has stopped soon after its connection has
    closed. What a sender has put on a network can land until the agent that it was meant for ends.
    So to shut a sender out, new connections go to a new agent, and the old one is closed once no
    peer in use needs it.

    Args:
        clock: Returns the time in seconds.
    """

    def __init__(
        self,
        staging: Staging,
        new_agent: Callable[[], RankAgent],
        routes: HostRoutes,
        clock: Callable[[], float],
    ) -> None:
        self._staging = staging
        self._agents = Agents(new_agent)
        self._routes = routes
        self._clock = clock
        self._invited: dict[int, RankAgent] = {}  # the agent that each peer writes through
        self._shut_out_at: dict[int, float] = {}
        self._instances: dict[str, str] = {}  # of the senders that know the current agent
        # How often each address has been told of that agent since it last answered.
        self._invitations: Counter[str] = Counter()
        self._has_stale_sockets = False

    def invite(self, peer: int, address: Address) -> StagingInfo:
        agent = self._invited[peer] = self._agents.current
        self._invitations[str(address)] += 1
        if len(self._invitations) > REMEMBERED_ADDRESSES:
            del self._invitations[next(iter(self._invitations))]
        if not self._routes.offers_to(address):
            return agent.describe()
        host = agent.describe_host(required=self._routes.insists)
        return msgspec.structs.replace(agent.describe(), host=host)

    def welcomed(self, peer: int, address: str, instance: str) -> None:
        # Each time that a living sender connects again, UCX opens a socket that it closes only
        # with the agent. It may also have connected in a handshake that then failed.
        if self._invited[peer] is self._agents.current:
            self._has_stale_sockets |= self._instances.get(address) == instance
            self._has_stale_sockets |= self._invitations.pop(address, 0) > 1
            self._instances[address] = instance

    def warm(self, formats: Sequence[NegotiatedFormat]) -> None:
        self._staging.warm(formats, packing=False)

    def progress(self) -> None:
        for agent in self._agents:
            agent.progress()

    def expect_host_writes(self) -> None:
        for agent in self._agents:
            agent.expect_host_writes()

    def unpack(self, grant: Grant) -> Pending:
        ticket = grant.request.claim.ticket
        unpack = partial(self._staging.unpack, from_host=grant.peer.to_host)
        return self._staging.together(
            [
                partial(unpack, form, extent, slots, seed=form.seed(ticket), first=first)
                for form, extent, slots, first in grant.moves
            ]
        )

    def clear(self, places: Sequence[Place]) -> Pending:
        return self._staging.clear(places)

    def forget(self, peer: int) -> None:
        self._invited.pop(peer, None)

    def shut_out(self, peer: int) -> None:
        self._shut_out_at.setdefault(peer, self._clock())

    def tick(self, in_use: Collection[int]) -> Iterator[ReceiveEvent]:
        writing = [peer for peer in self._invited if peer in in_use]
        unwanted = [self._invited[peer] for peer in self._shut_out_at]
        if self._has_stale_sockets:
            unwanted.append(self._agents.current)
        if self._agents.retire(unwanted):
            self._instances.clear()
            self._invitations.clear()
            self._has_stale_sockets = False
            yield from map(Outdated, writing)

        needed = [self._invited[peer] for peer in writing]
        for agent in list(self._agents.retired):
            if agent not in needed:
                self._agents.close(agent)

        for peer in list(self._shut_out_at):
            if self._invited[peer] not in self._agents and not self.could_outlast_close(peer):
                del self._shut_out_at[peer], self._invited[peer]
                yield Quiet(peer)

    def could_outlast_close(self, peer: int) -> bool:
        shut_out_at = self._shut_out_at.get(peer)
        return shut_out_at is None or self._clock() < shut_out_at + LAST_COPY_SECONDS

    def close(self, writers: Collection[int]) -> None:
        if any(map(self.could_outlast_close, writers)):
            abandoned_staging.append((self._staging.memory, self._staging.host))
        self._agents.close_all()
        self._invited.clear()
        del self._staging, self._agents
