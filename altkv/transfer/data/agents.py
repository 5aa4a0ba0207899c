"""A transport's agents. One cannot cancel a write, so a write in doubt ends with its agent."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from altkv.transfer.protocol.allocator import Extent
from altkv.transfer.protocol.messages import HostStaging, StagingInfo


class Write(Protocol):
    """One extent on its way to a receiver's staging."""

    def start(self) -> None:
        """Begin to read the extent. Raises `TransferError` if that fails."""

    def landed(self) -> bool:
        """Return whether the bytes are there. Raises `TransferError` if it has failed."""

    def release(self) -> None:
        """Free what tracks the write. This does not cancel it."""


class Agent(Protocol):
    """A transport that reaches one rank's staging and nothing else. One thread makes every call."""

    def describe(self) -> StagingInfo:
        """Return how a sender can write through this agent."""

    def connect(self, peer: int, staging: StagingInfo) -> None:
        """Learn how to write to a receiver, if that is new. Raises `AltKVError` if it cannot."""

    def forget(self, peer: int) -> None:
        """Undo `connect`, if it was done. This cancels no write."""

    def prepare(self, extent: Extent, peer: int, offset: int) -> Write:
        """Return a write to `offset` in a peer's staging. Raises `TransferError` if it cannot."""

    def progress(self) -> None:
        """Let the transport run. Over TCP, a peer's write stalls unless this side calls it."""

    def close(self) -> None:
        """End every write that this agent makes, and every one that reaches it by a network."""


class RankAgent(Agent, Protocol):
    """An `Agent` that also reaches the rank's host staging, for the peers that go through it."""

    def describe_host(self, *, required: bool) -> HostStaging:
        """Return how a sender can write to the host staging."""

    def expect_host_writes(self) -> None:
        """Let writes to the host staging land at full speed, for a while."""


class Agents:
    """The agent in use, and older ones that are to be closed once their other work is done."""

    def __init__(self, new_agent: Callable[[], RankAgent]) -> None:
        self._new_agent = new_agent
        self.current = new_agent()
        self.retired: list[RankAgent] = []

    def __iter__(self) -> Iterator[RankAgent]:
        return iter([self.current, *self.retired])

    def retire(self, agents: Iterable[RankAgent]) -> bool:
        """Start no more work on these. Returns whether there is a new `current`."""
        if self.current not in agents:
            return False
        replacement = self._new_agent()
        self.retired.append(self.current)
        self.current = replacement
        return True

    def close(self, agent: RankAgent) -> None:
        """Close one that has been retired."""
        self.retired.remove(agent)
        agent.close()

    def close_all(self) -> None:
        for agent in self:
            agent.close()
