"""A sender's address, which is `host:port`."""

import functools
import ipaddress
import socket
from typing import NamedTuple

from altkv.errors import AltKVError
from altkv.transfer.protocol.limits import MAX_CONNECTIONS


class Address(NamedTuple):
    ip: str
    port: int

    def __str__(self) -> str:
        return f"[{self.ip}]:{self.port}" if ":" in self.ip else f"{self.ip}:{self.port}"

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.ip else socket.AF_INET


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":") if isinstance(address, str) else ("", "", "")
    if not (host and port.isdecimal() and len(port) <= 5 and 0 < int(port) < 65536):
        raise AltKVError(
            f"an address reads 'host:port', as Sender.address does, not {address!r:.80}"
        )
    return host.strip("[]"), int(port)


def is_loopback(host: str) -> bool:
    return host == "localhost" or bool((ip := _ip_of(str(host))) and ip.is_loopback)


def resolve(host: str, port: int) -> Address:
    """A name may take long to look up, so a transfer thread never calls this."""
    return (_look_up_once if isinstance(host, str) and _ip_of(host) else _look_up)(host, port)


@functools.lru_cache(maxsize=MAX_CONNECTIONS)
def _ip_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _look_up(host: str, port: int) -> Address:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, TypeError, ValueError) as error:
        raise AltKVError(f"cannot find host {host!r:.80} ({error}): give its IP address") from None
    return Address(str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0]), port)


_look_up_once = functools.lru_cache(maxsize=MAX_CONNECTIONS)(_look_up)  # an IP address never moves
