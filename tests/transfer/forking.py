"""A process with a sender and a receiver forks. The children must neither hang nor harm it."""

import os
import socket
import sys

import pytest
import torch

import altkv

torch.set_num_threads(1)
spec = altkv.CacheSpec(layers=1, kv_heads=1, head_dim=8, dtype="float32", layout="NHD")
src, dst = (altkv.PagedCache.allocate(spec, num_blocks=2) for _ in range(2))
sender, receiver = altkv.Sender(src, model="m"), altkv.Receiver(dst, model="m")
senders = [sender.address]


def move(ticket):
    sender.offer(ticket, [0], 16)
    assert receiver.receive(ticket, senders, [0], range(16)).result(30)


move("before")
waiting = receiver.receive("never offered", senders, [1], range(16))
if not (busy_child := os.fork()):
    for call in (
        lambda: sender.offer("t", [0], 16),
        lambda: sender.abort("t"),
        lambda: receiver.receive("t", senders, [0], range(16)),
        lambda: receiver.hold("t", senders),
        waiting.result,
    ):
        with pytest.raises(altkv.AltKVError, match="forked from"):
            call()
    sender.close()
    sys.exit()  # with its exit handlers and destructors
assert os.waitpid(busy_child, 0)[1] == 0
move("after")

parents_end, childs_end = socket.socketpair()
if not os.fork():
    parents_end.close()
    childs_end.send(b"!")
    childs_end.recv(1)
    os._exit(0)
parents_end.recv(1)
sender.close()
assert waiting.exception(10).cause == "disconnected"
with altkv.Sender(src, model="m", port=int(sender.address.split(":")[1])) as sender:
    move("on the same port")
print("done")
