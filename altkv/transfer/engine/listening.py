"""Where an engine's ranks listen. Tickets carry these addresses, so peers must reach them."""

import ipaddress
import logging
import socket
from collections.abc import Callable
from typing import NamedTuple

from altkv.errors import AltKVError
from altkv.transfer.control.addresses import family_of, is_loopback, resolve
from altkv.transfer.protocol.links import Address

logger = logging.getLogger(__name__)

LAST_PORT = 65535


class PortRun(NamedTuple):
    """An engine's ports. Each data-parallel replica takes the next few.

    Attributes:
        first: The port of the first replica's rank 0.
        ranks: How many ranks a replica has.
        has_directory: Whether each replica's ranks are followed by a port for push mode.
    """

    first: int
    ranks: int
    has_directory: bool

    def rank_port(self, replica: int, rank: int) -> int:
        """Return a rank's port, or raise `AltKVError` if its replica's ports do not all exist."""
        return self._ports(replica)[rank]

    def directory_port(self, replica: int) -> int:
        """Return the port of the directory that a replica runs. It raises as `rank_port` does."""
        return self._ports(replica)[self.ranks]

    def _ports(self, replica: int) -> range:
        count = self.ranks + self.has_directory
        ports = range(self.first + replica * count, self.first + (replica + 1) * count)
        if ports[-1] > LAST_PORT:
            raise AltKVError(
                f"from first_port {self.first}, this engine would need port {ports[-1]}, and the "
                f"last is {LAST_PORT}: lower first_port"
            )
        return ports


def advertised_host(
    host: str, source: str, node_address: Callable[[], str], *, spans_nodes: bool
) -> str:
    """Return the address on which a rank listens.

    Args:
        host: The address or name that the user gave the engine.
        source: Where the user gave it, for messages.
        node_address: Returns the address that the engine itself uses on this node. It stands in
            for a wildcard, and for the address of another of the engine's nodes.
        spans_nodes: Whether the engine's ranks are on several nodes.

    Raises:
        AltKVError: No peer could connect there.
    """
    host = host.strip().strip("[]")
    remedy = f"set {source} to this host's IP address on the network that the engines share"
    if is_loopback(host):
        if spans_nodes:
            raise AltKVError(f"this engine spans nodes, so it cannot listen on {host}: {remedy}")
        return host
    try:
        address = resolve(host, 0)
    except AltKVError as error:
        raise error.blaming(source) from None
    ip = ipaddress.ip_address(address.ip)
    if ip.version == 6 and ip.is_link_local:
        raise AltKVError(f"{host!r} is link-local, so another host cannot name it: {remedy}")
    if ip.is_unspecified or (spans_nodes and not _is_local(address)):
        ip = ipaddress.ip_address(resolve(node_address(), 0).ip)
        if ip.is_unspecified:
            raise AltKVError(f"peers cannot connect to {host!r}, and no other was found: {remedy}")
        logger.info("altkv listens on %s, in the place of %s", ip, host)
    elif not _is_local(address):
        raise AltKVError(f"{host!r} is not an address of this host: {remedy}")
    if ip.is_loopback:
        problem = f"{host!r} stands for {ip} here, which no other host can reach"
        if spans_nodes:
            raise AltKVError(f"{problem}: {remedy}")
        logger.warning("%s: if decode is on another host, %s", problem, remedy)
    return str(ip)


def _is_local(address: Address) -> bool:
    try:
        with socket.socket(family_of(address)) as probe:
            probe.bind(address)
    except OSError:
        return False
    return True
