"""A sender's address, which is `host:port`."""

import functools
import ipaddress
import socket

from altkv.errors import AltKVError
from altkv.transfer.protocol.limits import MAX_CONNECTIONS
from altkv.transfer.protocol.links import Address


def family_of(address: Address) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address.ip else socket.AF_INET


def split_address(address: str) -> tuple[str, int]:
    """Return the host and the port of `"host:port"`, or raise `AltKVError`."""
    host, _, port = address.rpartition(":") if isinstance(address, str) else ("", "", "")
    if not (host and port.isdecimal() and len(port) <= 5 and 0 < int(port) < 65536):
        raise AltKVError(
            f"an address reads 'host:port', as Sender.address does, not {address!r:.80}"
        )
    return host.strip("[]"), int(port)


def is_loopback(host: str) -> bool:
    """Return whether `host` is "localhost" or a loopback address. No name is looked up."""
    ip = _ip_of(str(host))
    return host == "localhost" or (ip is not None and ip.is_loopback)


def resolve(host: str, port: int) -> Address:
    """Return the address of `host`, by IPv4 if it has both, or raise `AltKVError`.

    A name may take long to look up, so a transfer thread never calls this.
    """
    if isinstance(host, str) and _ip_of(host):
        return _look_up_once(host, port)
    return _look_up(host, port)


@functools.lru_cache(maxsize=MAX_CONNECTIONS)
def _ip_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _look_up(host: str, port: int) -> Address:
    try:
        entries = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, TypeError, ValueError) as error:
        raise AltKVError(f"cannot find host {host!r:.80} ({error}): give its IP address") from None
    *_, socket_address = min(entries, key=lambda entry: entry[0] != socket.AF_INET)
    return Address(str(socket_address[0]), port)


_look_up_once = functools.lru_cache(maxsize=MAX_CONNECTIONS)(_look_up)  # an IP address never moves
