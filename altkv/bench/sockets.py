"""What TCP can do for a cache on a GPU: a few plain sockets, with no layout and no protocol."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from altkv.errors import TransferError

SOCKETS = 4
PIECES = 32  # so that copies to and from the GPU overlap with the sockets' work


class SocketBaseline:
    """Moves the first bytes of one cache to the same place in another, by way of host memory.

    The receiving one calls `listen`, and the sending one `connect`. Then, for each move, they call
    `receive` and `send` at once.

    Args:
        memory: The bytes to send, or to overwrite. Their number is a multiple of `8 * PIECES`.
    """

    def __init__(self, memory: torch.Tensor) -> None:
        self._pieces = memory.view(PIECES, -1)
        self._host = torch.zeros(self._pieces.shape, dtype=torch.uint8, pin_memory=memory.is_cuda)
        self._threads = ThreadPoolExecutor(SOCKETS)
        self._sockets: list[socket.socket] = []

    def listen(self) -> int:
        """Return the loopback port that `connect` takes."""
        self._server = socket.create_server(("127.0.0.1", 0))
        return int(self._server.getsockname()[1])

    def connect(self, port: int) -> None:
        """Open the sockets."""
        self._sockets = [socket.create_connection(("127.0.0.1", port)) for _ in range(SOCKETS)]

    def send(self) -> float:
        """Send all the bytes, and return when that began, on the monotonic clock."""
        started = time.monotonic()
        copied = []
        for host, piece in zip(self._host, self._pieces, strict=True):
            host.copy_(piece, non_blocking=True)
            copied.append(torch.cuda.current_stream().record_event() if piece.is_cuda else None)

        def send_share(number: int) -> None:
            for index in range(number, PIECES, SOCKETS):
                if event := copied[index]:
                    event.synchronize()
                self._sockets[number].sendall(self._host[index].numpy().data)

        list(self._threads.map(send_share, range(SOCKETS)))
        return started

    def receive(self) -> float:
        """Receive all the bytes, and return when they were in place, on the monotonic clock.

        Raises:
            TransferError: The sender hung up.
        """
        if not self._sockets:
            with self._server:
                self._sockets = [self._server.accept()[0] for _ in range(SOCKETS)]

        def receive_share(number: int) -> None:
            for index in range(number, PIECES, SOCKETS):
                rest = self._host[index].numpy().data
                while rest:
                    count = self._sockets[number].recv_into(rest, 0, socket.MSG_WAITALL)
                    if not count:
                        raise TransferError("the sender closed its socket")
                    rest = rest[count:]
                self._pieces[index].copy_(self._host[index], non_blocking=True)

        list(self._threads.map(receive_share, range(SOCKETS)))
        if self._pieces.is_cuda:
            torch.cuda.synchronize()
        return time.monotonic()

    def sums(self) -> list[int]:
        """Return a sum of each piece, by which the two ends' bytes are compared."""
        return self._pieces.view(torch.int64).sum(1).tolist()

    def close(self) -> None:
        """Close the sockets, and end the threads."""
        self._threads.shutdown()
        for each in self._sockets:
            each.close()
