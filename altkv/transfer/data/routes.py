"""Whether a peer's chunks go through host memory.

UCX's TCP transport reads and writes GPU memory through a small bounce buffer, at a fraction of the
link's speed. So where it has neither RDMA nor CUDA IPC to a peer, altkv copies each chunk to pinned
host memory itself. NIXL does not say which transport it will use, so this is worked out from what
UCX goes by.
"""

import functools
import ipaddress
import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import psutil

from altkv.transfer.data import cuda_ipc
from altkv.transfer.protocol.health import Transport
from altkv.transfer.protocol.limits import MAX_CONNECTIONS
from altkv.transfer.protocol.links import Address
from altkv.transfer.protocol.messages import StagingInfo
from altkv.transfer.protocol.peers import PeerSummary

RDMA_DEVICES = Path("/sys/class/infiniband")
RDMA_FILES = Path("/dev/infiniband")  # which a container lacks unless it is given them
# As `UCX_TLS` spells them, up to any underscore.
RDMA_TRANSPORTS = ("ib", "rc", "dc", "ud", "srd")
IPC_TRANSPORTS = ("cuda", "cuda_ipc", "rocm", "rocm_ipc")
SHM_TRANSPORTS = ("sm", "shm", "mm", "posix", "sysv", "cma", "xpmem")


class HostRoutes(NamedTuple):
    """One rank's part in the choice. A receiver offers host staging, and a sender takes it or not.

    Attributes:
        on_gpu: Whether this rank's staging is in GPU memory.
        forced: Whether it uses host staging with every peer.
        libfabric: Whether NIXL has that backend, which altkv allows only where it is RDMA.
    """

    on_gpu: bool
    forced: bool
    libfabric: bool = False

    def offers_to(self, sender: Address) -> bool:
        """Return whether a receiver should give this sender host memory to write to."""
        if self.forced or not self.on_gpu:
            return self.forced
        return not (self.libfabric or has_rdma() or (_allows_ipc() and _is_own(sender.ip)))

    def accepts(self, staging: StagingInfo) -> bool:
        """Return whether a sender should write to the host memory that a receiver offers."""
        if staging.host is None:
            return False
        if self.forced or staging.host.required or not self.on_gpu:
            return True
        # Two containers of one host have different addresses, and may still share GPU memory.
        return not (_allows_ipc() and staging.export and cuda_ipc.can_map(staging.export))

    def transport(self, sender: PeerSummary) -> Transport:
        """Return what a receiver's chunks from this sender travel by, as far as can be told."""
        if sender.state != "connected":
            return "none"
        if self.on_gpu and not sender.to_host:
            if sender.offered_host or (_allows_ipc() and _was_own(sender.address.ip)):
                return "cuda_ipc"  # a sender declines host staging only for that
        elif _allows(SHM_TRANSPORTS) and _was_own(sender.address.ip):
            return "shm"
        if self.libfabric:
            return "libfabric"
        return "rdma" if has_rdma() else "tcp"

    @property
    def insists(self) -> bool:
        """Whether an offer must be taken even by a sender that could map this rank's GPU."""
        return self.forced or not _allows_ipc()


def _chosen_transports() -> tuple[bool, list[str]]:
    """Return whether `UCX_TLS` lists what is excluded, and the names in it."""
    text = os.environ.get("UCX_TLS", "all").strip().lower()
    if text in ("", "all"):
        return True, []
    names = [name.strip().partition(":")[0] for name in text.removeprefix("^").split(",")]
    return text.startswith("^"), names


def _allows(transports: Collection[str]) -> bool:
    excludes, names = _chosen_transports()
    return _any_of(names, transports) != excludes


def _allows_ipc() -> bool:
    return _allows(IPC_TRANSPORTS)


def has_rdma() -> bool:
    """Return whether UCX may use an RDMA device of this host."""
    excludes, names = _chosen_transports()
    families = [name.partition("_")[0] for name in names]
    allowed = "ib" not in names if excludes else _any_of(families, RDMA_TRANSPORTS)
    if not allowed or not RDMA_FILES.is_dir():
        return False
    devices = [path.name for path in RDMA_DEVICES.glob("*")]
    chosen = os.environ.get("UCX_NET_DEVICES", "all").strip()
    if chosen in ("", "all") or chosen.startswith("^"):
        return bool(devices)
    return _any_of([name.strip().partition(":")[0] for name in chosen.split(",")], devices)


def _any_of(names: Collection[str], wanted: Collection[str]) -> bool:
    return any(name in wanted for name in names)


def _is_own(ip: str) -> bool:
    interfaces = psutil.net_if_addrs().values()
    is_listed = any(entry.address == ip for entries in interfaces for entry in entries)
    return is_listed or ipaddress.ip_address(ip).is_loopback


_was_own = functools.lru_cache(maxsize=MAX_CONNECTIONS)(_is_own)  # good enough for a label
