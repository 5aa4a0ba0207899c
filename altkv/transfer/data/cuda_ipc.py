"""Give back the GPU memory of a receiver that has died.

To write to a GPU on the same host, UCX maps the receiver's staging into the sender. It caches that
mapping for the life of the process, and CUDA frees no memory that is still mapped. So each restart
of a receiver would cost its GPU one staging. UCX's cache can only be turned off for the whole
process, which makes every other user of NIXL there wait for the GPU after each transfer.

CUDA gives one address for all openings of a handle, and counts them. A sender therefore opens the
handle too, learns the address, and closes UCX's opening once the receiver's process is gone.
"""

import contextlib
import ctypes
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from altkv.errors import AltKVError
from altkv.transfer.protocol.messages import GpuExport

CHECK_SECONDS = 0.25  # between looks at the processes of receivers that have disconnected
HANDLE_BYTES = 64


@dataclass(eq=False)
class PeerMapping:
    """A receiver's allocation, as this process has it mapped."""

    export: GpuExport
    owner: psutil.Process
    address: int
    buffer_id: int | None  # tells it from a later mapping at the same address
    openings: int = 0  # by altkv


def export(memory: torch.Tensor) -> GpuExport | None:
    """Describe the allocation that holds `memory`, or return None if CUDA has no handle for it."""
    if not (memory.is_cuda and torch.version.cuda):
        return None
    status, handle = _driver().cuIpcGetMemHandle(memory.data_ptr())
    if status:
        return None
    _, base, size = _driver().cuMemGetAddressRange(memory.data_ptr())
    handle_bytes = ctypes.string_at(handle.getPtr(), HANDLE_BYTES)
    return GpuExport(handle_bytes, int(base), size, os.getpid(), _pid_namespace())


def can_map(export: GpuExport) -> bool:
    """Return whether CUDA lets this process reach that allocation, by trying."""
    if export.pid == os.getpid() and export.pid_namespace == _pid_namespace():
        return True
    address = _open_handle(export) if export.pid_namespace.startswith(_boot_id()) else None
    if address is not None:
        _driver().cuIpcCloseMemHandle(address)
    return address is not None


class PeerMappings:
    """The receivers that this process has mapped. All its transfer threads share one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._mappings: dict[GpuExport, PeerMapping] = {}
        self._closed: list[GpuExport] = []  # UCX still has an entry for each
        self._next_check = 0.0

    def open(self, export: GpuExport) -> PeerMapping | None:
        """Map a receiver's staging, or return None if its memory or process is out of reach.

        Raises:
            AltKVError: UCX would take it for a dead receiver's, and write to a closed mapping.
        """
        if export.pid_namespace != _pid_namespace() or export.pid == os.getpid():
            return None
        with self._lock:
            if any(_collide(export, dead) for dead in self._closed):
                raise AltKVError(
                    "the receiver has the process id and GPU addresses of an earlier one, "
                    "which UCX cannot tell from it: start the receiver again"
                )
            try:
                owner = psutil.Process(export.pid)
            except psutil.Error:
                return None
            address = _open_handle(export)
            if address is None:
                return None
            mapping = self._mappings.get(export)
            if mapping is None or mapping.buffer_id != _buffer_id(address):
                mapping = PeerMapping(export, owner, address, _buffer_id(address))
                self._mappings[export] = mapping
            mapping.openings += 1
            return mapping

    def release(self, mapping: PeerMapping | None) -> None:
        """Undo one `open`. A living receiver may connect again, so UCX's opening stays."""
        if mapping is not None:
            with self._lock:
                _driver().cuIpcCloseMemHandle(mapping.address)
                mapping.openings -= 1

    def close_those_of_the_dead(self) -> None:
        """Close what UCX has left open. That waits for the GPU's queued work, but it is rare."""
        if not self._mappings or time.monotonic() < self._next_check:
            return
        with self._lock:
            self._next_check = time.monotonic() + CHECK_SECONDS
            for export, mapping in list(self._mappings.items()):
                if mapping.openings or _is_alive(mapping.owner):
                    continue
                del self._mappings[export]
                buffer_id = _buffer_id(mapping.address)
                if buffer_id is not None and buffer_id == mapping.buffer_id:
                    _driver().cuIpcCloseMemHandle(mapping.address)
                    self._closed.append(export)


MAPPINGS = PeerMappings()


def _driver() -> Any:
    """Return CUDA's driver API, which every CUDA build of torch installs."""
    from cuda.bindings import driver

    return driver


def _open_handle(export: GpuExport) -> int | None:
    handle = _driver().CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), export.ipc_handle, HANDLE_BYTES)
    flags = _driver().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    status, pointer = _driver().cuIpcOpenMemHandle(handle, flags)
    return None if status else int(pointer)


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _pid_namespace() -> str:
    return f"{_boot_id()} {os.readlink('/proc/self/ns/pid')}"


def _buffer_id(address: int) -> int | None:
    attribute = _driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID
    status, buffer_id = _driver().cuPointerGetAttribute(attribute, address)
    return None if status else int(buffer_id)


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _collide(first: GpuExport, second: GpuExport) -> bool:
    """UCX finds a mapping by the owner's process id and address."""
    ends = (first.base + first.size, second.base + second.size)
    return first.pid == second.pid and max(first.base, second.base) < min(ends)
