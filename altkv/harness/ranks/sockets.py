"""What Linux has counted on this process's sockets. UCX does not say which transport it chose."""

import contextlib
import socket
import struct

import psutil

_TCP_INFO = struct.Struct("128xQ")  # up to tcpi_bytes_received


def tcp_bytes_received() -> int:
    """Over all the TCP connections that are open."""
    total = 0
    for connection in psutil.Process().net_connections("tcp"):
        with (
            contextlib.suppress(OSError, struct.error),  # closed since, or a kernel with no count
            socket.fromfd(connection.fd, connection.family, connection.type) as copy,
        ):
            info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            total += _TCP_INFO.unpack(info)[0]
    return total
