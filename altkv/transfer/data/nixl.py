"""NIXL as the transport of the data path."""

import contextlib
import logging
import os
import uuid
from typing import Any, NamedTuple

import nixl
import torch

from altkv.errors import AltKVError, Cause, TransferError
from altkv.transfer.data import cuda_ipc
from altkv.transfer.data.host_agents import RoutingAgent
from altkv.transfer.data.options import NixlOptions
from altkv.transfer.data.staging import Staging
from altkv.transfer.protocol.allocator import Extent
from altkv.transfer.protocol.messages import StagingInfo

if "NIXL_LOG_LEVEL" not in os.environ:
    logging.getLogger("nixl").setLevel(logging.WARNING)  # it would greet on standard output

# NIXL's exceptions share no base class.
_ERRORS = (RuntimeError, *(getattr(nixl, name) for name in dir(nixl) if name.endswith("Error")))


def _failure(what: str, error: object, cause: Cause = "disconnected") -> AltKVError:
    kind = AltKVError if cause == "refused" else TransferError
    return kind(f"NIXL could not {what}: {error}", cause=cause)


class _RemoteAgent(NamedTuple):
    name: str
    staging: StagingInfo
    mapping: cuda_ipc.PeerMapping | None


class NixlWrite:
    """A `Write` that is one NIXL WRITE, of one descriptor."""

    def __init__(self, agent: Any, handle: Any) -> None:
        self._agent = agent
        self._handle = handle

    def start(self) -> None:
        try:
            self._agent.transfer(self._handle)
        except _ERRORS as error:
            raise _failure("start a write", error) from None

    def landed(self) -> bool:
        try:
            state = self._agent.check_xfer_state(self._handle)
        except _ERRORS as error:
            raise _failure("finish a write", error) from None
        if state == "ERR":
            raise _failure("finish a write", "the transfer is in an error state")
        return bool(state == "DONE")

    def release(self) -> None:
        with contextlib.suppress(*_ERRORS):
            self._handle.release()
        del self._agent, self._handle  # an agent ends only with the last reference to it


class NixlAgent:
    """An `Agent` on NIXL. It has no locks and no progress thread, which would spin on a whole core.

    Args:
        memory: The rank's staging. Nothing else is registered, so no peer can reach a live cache.
        loopback_only: Whether UCX is kept off every other network interface.

    Raises:
        AltKVError: A backend does not start.
    """

    def __init__(self, memory: torch.Tensor, options: NixlOptions, *, loopback_only: bool) -> None:
        self._address = memory.data_ptr()
        self._gpu: int | None = memory.device.index if memory.is_cuda else None
        self._export = cuda_ipc.export(memory)
        self._remotes: dict[int, _RemoteAgent] = {}
        config = nixl.nixl_agent_config(enable_prog_thread=False, backends=[])
        try:
            self._nixl = nixl.nixl_agent(f"altkv-{uuid.uuid4().hex}", config)
            for name in options.backends:
                parameters = _ucx_parameters(options, loopback_only) if name == "UCX" else {}
                self._nixl.create_backend(name, parameters)
            self._registration = self._nixl.register_memory(memory)
        except _ERRORS as error:
            variables = "UCX_* and FI_*" if options.has_libfabric else "UCX_*"
            names = " and ".join(options.backends)
            what = f"start its {names} backend (check the {variables} variables)"
            raise _failure(what, error, "refused") from None

    def describe(self) -> StagingInfo:
        return StagingInfo(self._nixl.get_agent_metadata(), self._address, self._gpu, self._export)

    def connect(self, peer: int, staging: StagingInfo) -> None:
        if peer in self._remotes:
            return
        mapping = None
        if self._export and staging.export:
            mapping = cuda_ipc.MAPPINGS.open(staging.export)
        try:
            name = self._nixl.add_remote_agent(staging.nixl_metadata)
        except _ERRORS as error:
            cuda_ipc.MAPPINGS.release(mapping)
            what = "reach the receiver (check backends, UCX_TLS and UCX_NET_DEVICES on both sides)"
            raise _failure(what, error, "refused") from None
        name = name.decode() if isinstance(name, bytes) else str(name)
        self._remotes[peer] = _RemoteAgent(name, staging, mapping)

    def forget(self, peer: int) -> None:
        remote = self._remotes.pop(peer, None)
        if remote is None:
            return
        # A receiver that reconnects, or that knows this rank by two addresses, has one name.
        if all(other.name != remote.name for other in self._remotes.values()):
            with contextlib.suppress(*_ERRORS):  # NIXL forgets a dead peer by itself
                self._nixl.remove_remote_agent(remote.name)
        cuda_ipc.MAPPINGS.release(remote.mapping)

    def prepare(self, extent: Extent, peer: int, offset: int) -> NixlWrite:
        name, staging, _ = self._remotes[peer]
        size = extent.nbytes
        try:
            source = self._descriptor(self._address + extent.start, size, self._gpu)
            target = self._descriptor(staging.address + offset, size, staging.gpu)
            return NixlWrite(self._nixl, self._nixl.initialize_xfer("WRITE", source, target, name))
        except _ERRORS as error:
            raise _failure("prepare a write", error) from None

    def progress(self) -> None:
        self._nixl.get_new_notifs()
        if self._export:  # so this thread has the GPU's context
            cuda_ipc.MAPPINGS.close_those_of_the_dead()

    def close(self) -> None:
        with contextlib.suppress(*_ERRORS):
            self._nixl.deregister_memory(self._registration)
        del self._nixl
        for remote in self._remotes.values():
            cuda_ipc.MAPPINGS.release(remote.mapping)

    def _descriptor(self, address: int, size: int, gpu: int | None) -> Any:
        kind = "DRAM" if gpu is None else "VRAM"
        return self._nixl.get_xfer_descs([(address, size, gpu or 0)], kind)


def open_agent(staging: Staging, options: NixlOptions, *, loopback_only: bool) -> RoutingAgent:
    """Return a `RankAgent` on NIXL, for a rank's staging and its host staging."""

    def new_host_agent() -> NixlAgent:
        if staging.gpu is not None:
            torch.cuda.set_device(staging.gpu)  # or this thread would open a context on GPU 0
        return NixlAgent(staging.host_memory(), options, loopback_only=loopback_only)

    direct = NixlAgent(staging.memory, options, loopback_only=loopback_only)
    return RoutingAgent(
        direct,
        new_host_agent,
        always_from_host=staging.always_through_host,
        connections=options.host_threads,
    )


def _ucx_parameters(options: NixlOptions, loopback_only: bool) -> dict[str, str]:
    """Return the user's parameters, with those of altkv's that the environment does not give."""
    settings = {"TCP_CONN_NB": "y"}  # or UCX would wait in connect() for a host that is down
    if loopback_only:
        settings["NET_DEVICES"] = "lo"
    unset = [f"{key}={value}" for key, value in settings.items() if f"UCX_{key}" not in os.environ]
    config = ",".join(filter(None, [*unset, options.ucx_params.get("engine_config")]))  # last wins
    return {**options.ucx_params, **({"engine_config": config} if config else {})}
