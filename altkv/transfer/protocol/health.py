"""Which peers are stuck, so that requests to them do not each wait for a timeout."""

from typing import Literal, NamedTuple, TypeAlias

from altkv.errors import AltKVError, TransferError
from altkv.transfer.protocol.limits import MAX_CONNECTIONS
from altkv.transfer.protocol.links import Address

GRACE_SECONDS = 2.0  # for a peer that has been silent to answer a new connection
FORGET_SECONDS = 300.0  # after its last timeout, as nothing may ever use its address again

PeerState: TypeAlias = Literal["connecting", "connected", "stuck"]
Transport: TypeAlias = Literal["cuda_ipc", "shm", "rdma", "libfabric", "tcp", "none"]


class PeerStatus(NamedTuple):
    """A sender rank, as one receiver rank sees it. Unless connected, its transport is "none"."""

    address: str
    state: PeerState
    transport: Transport


class _Timeout(NamedTuple):
    reason: str
    at: float
    stalls: int  # writes that timed out in a row. With none, the peer was silent


class StuckPeers:
    """The addresses that have timed out, and have not worked since. One thread uses it.

    A peer that was silent is still connected to, and is well again as soon as it answers. A peer
    whose writes stall answers all the same, as when a firewall drops only the data path. One stall
    may have been this side's fault. After two it is left alone for `timeout`, and then tried again.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._timeouts: dict[Address, _Timeout] = {}  # the oldest first

    def __contains__(self, address: Address) -> bool:
        """Return whether a peer has timed out, even if that is not yet held against it."""
        return address in self._timeouts

    def addresses(self) -> list[Address]:
        """Return those that are stuck."""
        return [address for address, last in self._timeouts.items() if last.stalls != 1]

    def note_silence(self, address: Address, error: AltKVError, now: float) -> None:
        """Note that a peer has not answered in time."""
        self._add(address, _Timeout(str(error), now, stalls=0))

    def note_stall(self, address: Address, error: AltKVError, now: float) -> None:
        """Note that a peer has said that a write of its timed out."""
        last = self._timeouts.get(address)
        self._add(address, _Timeout(str(error), now, 1 + (last.stalls if last else 0)))

    def note_answer(self, address: Address) -> None:
        """Note that a peer, or its host, has answered."""
        if address in self._timeouts and not self._timeouts[address].stalls:
            del self._timeouts[address]

    def note_write(self, address: Address) -> None:
        """Note that a peer's write has landed."""
        self._timeouts.pop(address, None)

    def forget_old(self, now: float) -> bool:
        """Forget the peers that last timed out long ago, and return whether there were any."""
        old = [key for key, last in self._timeouts.items() if now - last.at >= FORGET_SECONDS]
        for address in old:
            del self._timeouts[address]
        return bool(old)

    def refusal(self, address: Address, connected_at: float, now: float) -> AltKVError | None:
        """Return the error for a request that needs this peer, if it is not to wait.

        Args:
            connected_at: When the current connection to it was started.
        """
        last = self._timeouts.get(address)
        if last is None:
            return None
        silent = not last.stalls and now - connected_at >= GRACE_SECONDS
        if silent or (last.stalls > 1 and now - last.at < self._timeout):
            reason = f"it is stuck, so this request did not wait. Before, {last.reason}"
            return TransferError(reason, cause="timeout")
        return None

    def _add(self, address: Address, timeout: _Timeout) -> None:
        self._timeouts.pop(address, None)
        self._timeouts[address] = timeout
        if len(self._timeouts) > MAX_CONNECTIONS:
            del self._timeouts[next(iter(self._timeouts))]
