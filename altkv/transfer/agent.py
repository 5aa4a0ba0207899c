"""A rank's NIXL agent. It has no locks and no progress thread: one thread makes every call."""

import contextlib
import logging
import os
import uuid
from collections.abc import Iterator
from typing import Any

import nixl

from altkv.errors import AltKVError, TransferError
from altkv.transfer.messages import StagingInfo
from altkv.transfer.staging import Staging

if "NIXL_LOG_LEVEL" not in os.environ:
    logging.getLogger("nixl").setLevel(logging.WARNING)  # it would greet on standard output

# NIXL's exceptions share no base class.
_ERRORS = (RuntimeError, *(getattr(nixl, name) for name in dir(nixl) if name.endswith("Error")))


@contextlib.contextmanager
def _reporting(what: str, kind: type[AltKVError] = TransferError) -> Iterator[None]:
    try:
        yield
    except _ERRORS as error:
        raise kind(f"NIXL could not {what}: {error}") from error


class Agent:
    """Only staging is registered, so no peer can reach a live cache."""

    def __init__(self, staging: Staging, *, loopback_only: bool) -> None:
        self._staging = staging
        # NIXL's own progress thread would spin on a whole core.
        config = nixl.nixl_agent_config(enable_prog_thread=False, backends=[])
        confined = loopback_only and "UCX_NET_DEVICES" not in os.environ
        with _reporting("start its UCX backend (check the UCX_* variables)", AltKVError):
            self._nixl = nixl.nixl_agent(f"altkv-{uuid.uuid4().hex}", config)
            self._nixl.create_backend(
                "UCX", {"engine_config": "NET_DEVICES=lo"} if confined else {}
            )
            self._registration = self._nixl.register_memory(staging.memory)

    def describe(self) -> StagingInfo:
        addresses = [slot.data_ptr() for slot in self._staging.slots]
        return StagingInfo(self._nixl.get_agent_metadata(), addresses, self._staging.gpu)

    def meet(self, staging: StagingInfo) -> str:
        """Learn how to write to a receiver, and return its agent's name."""
        with _reporting("reach the receiver (check UCX_TLS and UCX_NET_DEVICES on both sides)"):
            name = self._nixl.add_remote_agent(staging.nixl_metadata)
        return name.decode() if isinstance(name, bytes) else str(name)

    def forget(self, name: str) -> None:
        with contextlib.suppress(*_ERRORS):  # NIXL forgets a dead peer by itself
            self._nixl.remove_remote_agent(name)

    def write(self, slot: int, size: int, name: str, staging: StagingInfo, remote_slot: int) -> Any:
        """Start one WRITE from the start of a slot, and return a handle for `finished`."""
        with _reporting("start a write"):
            handle = self._nixl.initialize_xfer(
                "WRITE",
                self._span(self._staging.slots[slot].data_ptr(), size, self._staging.gpu),
                self._span(staging.addresses[remote_slot], size, staging.gpu),
                name,
            )
            self._nixl.transfer(handle)
        return handle

    def finished(self, handle: Any) -> bool:
        """Whether the bytes are in the receiver's memory."""
        with _reporting("finish a write"):
            if (state := self._nixl.check_xfer_state(handle)) == "ERR":
                raise RuntimeError("the transfer is in an error state")
        return bool(state == "DONE")

    def release(self, handle: Any) -> None:
        """Free a handle. This does not cancel a write that is under way."""
        with contextlib.suppress(*_ERRORS):
            handle.release()

    def progress(self) -> None:
        """Let UCX run. Over TCP, a peer's write stalls unless this side calls it."""
        self._nixl.get_new_notifs()

    def close(self) -> None:
        with contextlib.suppress(*_ERRORS):
            self._nixl.deregister_memory(self._registration)
        del self._nixl

    def _span(self, address: int, size: int, gpu: int | None) -> Any:
        kind = "DRAM" if gpu is None else "VRAM"
        return self._nixl.get_xfer_descs([(address, size, gpu or 0)], kind)
