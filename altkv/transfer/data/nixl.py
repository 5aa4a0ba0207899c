"""A rank's NIXL agent. It has no locks and no progress thread: one thread makes every call."""

import contextlib
import logging
import os
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

import nixl

from altkv.errors import AltKVError, Cause, TransferError
from altkv.transfer.data.staging import Staging
from altkv.transfer.protocol.allocator import Extent
from altkv.transfer.protocol.messages import StagingInfo

if "NIXL_LOG_LEVEL" not in os.environ:
    logging.getLogger("nixl").setLevel(logging.WARNING)  # it would greet on standard output

# NIXL's exceptions share no base class.
_ERRORS = (RuntimeError, *(getattr(nixl, name) for name in dir(nixl) if name.endswith("Error")))


@contextlib.contextmanager
def _reporting(what: str, cause: Cause) -> Iterator[None]:
    try:
        yield
    except _ERRORS as error:
        kind = AltKVError if cause == "refused" else TransferError
        raise kind(f"NIXL could not {what}: {error}", cause=cause) from None


class Agent:
    """Only staging is registered, so no peer can reach a live cache."""

    def __init__(self, staging: Staging, *, loopback_only: bool) -> None:
        self._staging = staging
        self._names: dict[int, str] = {}  # of the agents of peers
        self._writers: dict[str, str] = {}  # the instance of a sender, by its address
        self.littered = False
        # NIXL's own progress thread would spin on a whole core.
        config = nixl.nixl_agent_config(enable_prog_thread=False, backends=[])
        # Left to itself, UCX would wait in connect() for a host that does not answer.
        settings = {"TCP_CONN_NB": "y"} | ({"NET_DEVICES": "lo"} if loopback_only else {})
        ours = [
            f"{key}={value}" for key, value in settings.items() if f"UCX_{key}" not in os.environ
        ]
        with _reporting("start its UCX backend (check the UCX_* variables)", "refused"):
            self._nixl = nixl.nixl_agent(f"altkv-{uuid.uuid4().hex}", config)
            self._nixl.create_backend("UCX", {"engine_config": ",".join(ours)} if ours else {})
            self._registration = self._nixl.register_memory(staging.memory)

    def describe(self) -> StagingInfo:
        staging = self._staging
        return StagingInfo(self._nixl.get_agent_metadata(), staging.memory.data_ptr(), staging.gpu)

    def welcomed_by(self, address: str, instance: str) -> None:
        """UCX keeps a socket for each time that a living sender meets an agent, until that ends."""
        self.littered |= self._writers.get(address) == instance
        self._writers[address] = instance

    def meet(self, peer: int, staging: StagingInfo) -> None:
        """Learn how to write to a receiver."""
        if peer not in self._names:
            hint = "reach the receiver (check UCX_TLS and UCX_NET_DEVICES on both sides)"
            with _reporting(hint, "refused"):
                name = self._nixl.add_remote_agent(staging.nixl_metadata)
            self._names[peer] = name.decode() if isinstance(name, bytes) else str(name)

    def forget(self, peer: int) -> None:
        # A receiver that reconnects, or that knows this rank by two addresses, has one name.
        if (name := self._names.pop(peer, None)) and name not in self._names.values():
            with contextlib.suppress(*_ERRORS):  # NIXL forgets a dead peer by itself
                self._nixl.remove_remote_agent(name)

    def write(self, slot: Extent, peer: int, staging: StagingInfo, offset: int) -> Any:
        """Start one WRITE of a slot, and return a handle for `finished`."""
        self.meet(peer, staging)
        own, size = self._staging, slot.stop - slot.start
        with _reporting("start a write", "disconnected"):
            handle = self._nixl.initialize_xfer(
                "WRITE",
                self._span(own.memory.data_ptr() + slot.start, size, own.gpu),
                self._span(staging.address + offset, size, staging.gpu),
                self._names[peer],
            )
            try:
                self._nixl.transfer(handle)
            except _ERRORS:
                self.release(handle)
                raise
        return handle

    def finished(self, handle: Any) -> bool:
        """Whether the bytes are in the receiver's memory."""
        with _reporting("finish a write", "disconnected"):
            if (state := self._nixl.check_xfer_state(handle)) == "ERR":
                raise RuntimeError("the transfer is in an error state")
        return bool(state == "DONE")

    def release(self, handle: Any) -> None:
        """Free a handle. This does not cancel a write that is under way, and nor does `forget`."""
        with contextlib.suppress(*_ERRORS):
            handle.release()

    def progress(self) -> None:
        """Let UCX run. Over TCP, a peer's write stalls unless this side calls it."""
        self._nixl.get_new_notifs()

    def close(self) -> None:
        """End every write that this agent makes, and every one that reaches it by a network."""
        with contextlib.suppress(*_ERRORS):
            self._nixl.deregister_memory(self._registration)
        del self._nixl

    def _span(self, address: int, size: int, gpu: int | None) -> Any:
        kind = "DRAM" if gpu is None else "VRAM"
        return self._nixl.get_xfer_descs([(address, size, gpu or 0)], kind)


class Agents:
    """The agent in use, and older ones that are waiting to be closed.

    NIXL cannot cancel a write. So when one is in doubt, new work goes to a new agent, and the old
    one is closed once its other work is done.
    """

    def __init__(self, staging: Staging, *, loopback_only: bool) -> None:
        self._staging, self._loopback_only = staging, loopback_only
        self.current = Agent(staging, loopback_only=loopback_only)
        self.retired: list[Agent] = []

    def __iter__(self) -> Iterator[Agent]:
        return iter([self.current, *self.retired])

    def retire(self, agents: Iterable[Agent]) -> bool:
        """Start no more work on these. Returns whether there is a new agent."""
        if replaced := self.current in agents:
            new = Agent(self._staging, loopback_only=self._loopback_only)
            self.retired.append(self.current)
            self.current = new
        return replaced

    def close(self, agent: Agent) -> None:
        self.retired.remove(agent)
        agent.close()
