"""Which of NIXL's backends carry the bytes, and their settings.

The rules for late writes need two things of a backend. A write that it reports as done has reached
the far side, and closing an agent ends every write that goes through it.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from altkv.core.validate import check_int
from altkv.errors import AltKVError
from altkv.transfer.data.host_agents import CONNECTIONS

MAX_HOST_THREADS = 64  # as many as a `Hello` can list
EFA_DEVICES = Path("/sys/bus/pci/drivers/efa")

USABLE = ("UCX", "LIBFABRIC")
_STORAGE = ("AZURE_BLOB", "GDS", "GDS_MT", "GUSLI", "HF3FS", "INFINIA", "OBJ", "POSIX")
_DELEGATES = "it leaves writes to a library of its own, which is not known to end them on closing"
_REASONS = {
    "GPUNETIO": "it never reports that a write has failed, nor disconnects from a peer",
    "Mooncake": _DELEGATES,
    "UCCL": _DELEGATES,
    **dict.fromkeys(_STORAGE, "it reaches storage, and not another process's memory"),
}


@dataclass(frozen=True)
class NixlOptions:
    """How a `Sender` or a `Receiver` sets up NIXL. The two need a backend in common.

    Attributes:
        backends: "UCX", "LIBFABRIC" for EFA, or both. NIXL picks among them for each peer.
        ucx_params: The parameters of NIXL's UCX backend.
        host_threads: How many connections carry host staging to each peer, each on a thread.

    Raises:
        AltKVError: A backend is not installed or is not safe to use, or a value is bad.
    """

    backends: Sequence[str] = ("UCX",)
    ucx_params: Mapping[str, str] = field(default_factory=dict)
    host_threads: int = CONNECTIONS

    def __post_init__(self) -> None:
        check_int("host_threads", self.host_threads, 1, MAX_HOST_THREADS)
        names = self.backends
        if not (isinstance(names, list | tuple) and names and all(type(n) is str for n in names)):
            raise AltKVError(f"backends must list names, such as ['UCX'], not {names!r:.80}")
        object.__setattr__(self, "backends", tuple(dict.fromkeys(names)))
        if self.backends != ("UCX",):  # which every build of NIXL has
            for name in self.backends:
                _check_backend(name)
        params = self.ucx_params
        if not (isinstance(params, Mapping) and all(type(x) is str for x in params.values())):
            raise AltKVError(f"UCX's parameters must map names to text, not {params!r:.80}")
        if params.get("num_threads", "0") != "0":
            raise AltKVError(
                "leave num_threads out of UCX's parameters: those threads would share out a "
                "write's descriptors, and altkv's writes have one each"
            )

    @property
    def has_libfabric(self) -> bool:
        """Whether some peers may be reached through LIBFABRIC."""
        return "LIBFABRIC" in self.backends

    def check_checksum(self, checksum: bool) -> None:
        """Raise `AltKVError` if these backends need the checksum, and it is off."""
        if self.has_libfabric and not checksum:
            raise AltKVError(
                "LIBFABRIC may report a write as done before its bytes are in place, which only "
                "the checksum would notice: leave the checksum on"
            )


@functools.cache
def installed_backends() -> tuple[str, ...]:
    """Return the names of NIXL's plugins. One may still lack a library that it needs."""
    import nixl

    config = nixl.nixl_agent_config(enable_prog_thread=False, backends=[])
    return tuple(sorted(nixl.nixl_agent("altkv-plugins", config).get_plugin_list()))


def _check_backend(name: str) -> None:
    installed = installed_backends()
    usable = " and ".join(each for each in USABLE if each in installed)
    if name not in installed:
        raise AltKVError(
            f"NIXL's backend {name!r:.80} is not installed. Those that are: "
            f"{', '.join(installed)}. Of these, altkv can use {usable}"
        )
    if name not in USABLE:
        reason = _REASONS.get(name, "it is not known whether its writes can land late")
        raise AltKVError(
            f"altkv cannot use NIXL's backend {name}, as {reason}. It can use {usable}"
        )
    if name == "LIBFABRIC" and not any(EFA_DEVICES.glob("*:*")):
        raise AltKVError(
            "altkv uses LIBFABRIC only with EFA, and this host has no EFA device. NIXL would fall "
            "back to libfabric's TCP, whose writes can land after they are reported done: use UCX"
        )
