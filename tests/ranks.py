"""Senders and receivers in processes of their own, which can be frozen, killed and given faults.

A rank manages its blocks as an engine would. The moment a request ends they are overwritten and
given to the next, so a kernel or a write that comes too late cannot go unnoticed.
"""

import contextlib
import ctypes
import gc
import os
import queue
import random
import signal
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest import mock

import nixl
import psutil
import torch

import faults
import oracle
from altkv.harness.processes import Child
from altkv.transfer.control import connection
from altkv.transfer.data import cuda_ipc, host_agents
from altkv.transfer.data.memory import StagingMemory
from altkv.transfer.protocol import send_state

WAIT = 60
TOKEN_BYTES = 4096  # of the default spec
STAGING_BYTES = 64 * TOKEN_BYTES
M_MMAP_THRESHOLD = -3
FREE = 0x5A5A5A5A  # what a free block holds


def spec(**fields):
    return oracle.spec(**{"head_dim": 64} | fields)


class Ending(NamedTuple):
    """`how` is "exact", "wrong", "released", "died", or a failure's cause."""

    how: str
    nbytes: int = 0
    message: str = ""


class Tenant:
    """What runs in a rank's process. Its parent calls these methods by name."""

    def __init__(self, report):
        self._report = report
        self._trespassed = False
        self._frame = connection.frame

    def start(
        self, role, spec, rank, *, pool_tokens=1024, device="cpu", through_host=False, **options
    ):
        self.cache = oracle.blank(spec, rank, pool_tokens // spec.block_size, device)
        self._view = oracle.view(self.cache)
        self._view.fill_(FREE)
        self._free = random.Random(rank).sample(range(self.cache.num_blocks), self.cache.num_blocks)
        self._lock = threading.Lock()
        self._streams, self._publishing = {}, threading.Lock()
        options = {"model": "m", "staging_bytes": STAGING_BYTES} | options
        if through_host:
            size = options["staging_bytes"]
            options["staging_bytes"] = StagingMemory(self.cache.device, size, through_host=True)
        self.endpoint = getattr(faults, role)(self.cache, **options)
        return getattr(self.endpoint, "address", None)

    def offer(self, ticket, count, *, delay=0, **options):
        blocks, values = self._take(count), self._values(ticket, count)
        where = self._where(blocks, range(count))
        if delay:
            torch.cuda._sleep(delay)
        self._view[where] = values

        def end(future):
            self._give_back(blocks)
            self._report(ticket, _failure(future) or Ending("released"))

        self.endpoint.offer(ticket, blocks, count, **options).add_done_callback(end)

    def begin(self, ticket, count):
        """Blocks get their values only as `publish` says that they have."""
        blocks, stream = self._take(count), self.endpoint.begin(ticket, count)
        self._streams[ticket] = stream, blocks, self._values(ticket, count)

        def end(future):
            with self._publishing:
                del self._streams[ticket]
                self._give_back(blocks)
            self._report(ticket, _failure(future) or Ending("released"))

        stream.lease.add_done_callback(end)

    def publish(self, ticket, stop, layers, ending=False):
        with self._publishing:
            if ticket not in self._streams:
                return
            stream, blocks, values = self._streams[ticket]
            for layer in layers:
                self._view[(slice(layer, layer + 1), *self._where(blocks, range(stop))[1:])] = (
                    values[layer : layer + 1, :, :stop]
                )
        stream.publish(blocks, stop, layers)
        if ending:
            stream.announce_end()

    def receive(self, ticket, senders, count, *, first=0, delay=0, label=None, **options):
        blocks, values = self._take(count), self._values(ticket, count)
        where = self._where(blocks, range(len(blocks) * self.cache.spec.block_size))
        expected = self._view[where]
        if first < count:
            expected[:, :, first:count], expected[:, :, count:] = values[:, :, first:], 0
        if delay:  # the blocks' last owner has a write still to come
            stale = torch.full_like(expected, FREE)
            torch.cuda._sleep(delay)
            self._view[where] = stale

        def end(future):
            if delay:
                torch.cuda.synchronize()
            exact = torch.equal(self._view[where], expected)
            self._give_back(blocks)
            ending = _failure(future) or Ending("exact" if exact else "wrong", future.result())
            self._report(label or ticket, ending)

        tokens = range(first, count)
        self.endpoint.receive(ticket, senders, blocks, tokens, **options).add_done_callback(end)

    def forward(self, method, *arguments):
        getattr(self.endpoint, method)(*arguments)

    def leaks(self):
        """All zero once every request has ended and every late write is settled."""
        alive = [type(thing) for thing in gc.get_objects()]
        host_threads = sum("host-staging" in thread.name for thread in threading.enumerate())
        return {
            "blocks": self.cache.num_blocks - len(self._free),
            "stray writes": self._trespassed or bool((self._view[:, :, self._free] != FREE).any()),
            "staging": self.endpoint.stats().staging_used,
            "handles": alive.count(nixl.nixl_xfer_handle),
            "agents": alive.count(nixl.nixl_agent) - 1 - min(host_threads, host_agents.CONNECTIONS),
            "threads": max(0, host_threads - host_agents.CONNECTIONS),
        }

    def memory(self):
        """Resident bytes, less libraries' pages, garbage, and what malloc keeps for later."""
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        info = psutil.Process().memory_info()
        return info.rss - info.shared

    def staging_used(self):
        return self.endpoint.stats().staging_used

    def before_write(self, action, *, skip=0):
        """Do `action` once, when a chunk is packed and about to be written."""
        self.endpoint.faults.once("write", _fault(action), skip=skip)

    def before_unpack(self, action, *, skip=0):
        self.endpoint.faults.once("unpack", _fault(action), skip=skip)

    def flip_a_message(self):
        frame = connection.frame

        def damaged(message):
            connection.frame, data = frame, bytearray(frame(message))
            data[random.randrange(len(data))] ^= 1 << random.randrange(8)
            return data

        if frame.__name__ != "damaged":
            connection.frame = damaged

    def cancel_faults(self):
        self.endpoint.faults.cancel()
        connection.frame = self._frame

    def skew_clocks(self, seconds):
        for name in ("time", "monotonic"):
            setattr(time, name, lambda clock=getattr(time, name): clock() + seconds)  # noqa: B008

    def name_the_agent(self, name):
        mock.patch("uuid.uuid4", return_value=mock.Mock(hex=name)).start()

    def run(self, function, *arguments):
        return function(*arguments)

    def _values(self, ticket, count):
        values = oracle.model_values(self.cache.spec, count, zlib.crc32(ticket.encode()))
        heads = oracle.heads_of(self.cache.spec, self.cache.rank)
        return values[:, :, :, heads].to(self.cache.device)

    def _where(self, blocks, tokens):
        size, device = self.cache.spec.block_size, self.cache.device
        slots = torch.tensor(oracle.slots_of(self.cache.spec, blocks, tokens), device=device)
        return slice(None), slice(None), slots // size, slots % size

    def _take(self, count):
        with self._lock:
            blocks = [self._free.pop() for _ in range(0, count, self.cache.spec.block_size)]
        self._trespassed |= bool((self._view[:, :, blocks] != FREE).any())
        return blocks

    def _give_back(self, blocks):
        self._view[:, :, blocks] = FREE
        if self.cache.device.type == "cuda":
            torch.cuda.synchronize()
        with self._lock:
            self._free += blocks


_mapped = set()


def peer_mappings():
    """How many of the receivers' allocations that this process has opened are still mapped."""
    from cuda.bindings import driver

    _mapped.update(mapping.address for mapping in list(cuda_ipc.MAPPINGS._mappings.values()))
    torch.cuda.synchronize()  # gives this thread a context
    return sum(not driver.cuMemGetAddressRange(address)[0] for address in _mapped)


def _failure(future):
    return (error := future.exception()) and Ending(error.cause, message=str(error))


def _fault(action):
    if action == "flip":
        return faults.flip_a_bit
    number = {"freeze": signal.SIGSTOP, "die": signal.SIGKILL}[action]
    return lambda chunk: signal.raise_signal(number)


def _serve(parent):
    torch.set_num_threads(1)
    # Else glibc moves this threshold up, and keeps a closed agent's pools for the next one.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 128 << 10)
    random.seed(0)
    send_state.EARLY_SECONDS = 1
    host_agents.MIN_STRIPE_BYTES = TOKEN_BYTES + 1
    outbox = queue.SimpleQueue()  # so that the transfer thread never waits for the parent
    threading.Thread(target=lambda: list(map(parent.send, iter(outbox.get, None)))).start()
    tenant = Tenant(lambda ticket, ending: outbox.put((ticket, ending)))
    while True:
        name, args, kwargs, wanted = parent.recv()
        try:
            result = getattr(tenant, name)(*args, **kwargs)
        except Exception as error:
            result, wanted = error, True
        if wanted:
            outbox.put((None, result))


class Rank:
    """The parent's end of a rank."""

    def __init__(self):
        # The fork server can then import this module once for all its children.
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
            self._child = Child(_serve)
        self.process = psutil.Process(self._child.pid)
        self.endings, self._replies, self.dead = {}, [], False

    def tell(self, name, *args, **kwargs):
        """Do not wait, as the rank may be frozen. An error is raised by the next `listen`."""
        with contextlib.suppress(OSError):
            self._child.connection.send((name, args, kwargs, False))

    def ask(self, name, *args, **kwargs):
        self._child.connection.send((name, args, kwargs, True))
        wait_for(lambda: self.listen() or self._replies or self.dead, f"an answer to {name}")
        return self._replies.pop()

    def listen(self):
        try:
            while not self.dead and self._child.connection.poll():
                ticket, value = self._child.connection.recv()
                if isinstance(value, Exception):
                    raise RuntimeError("a rank raised an error") from value
                if ticket is None:
                    self._replies.append(value)
                else:
                    assert ticket not in self.endings, f"{ticket} has ended twice"
                    self.endings[ticket] = value
        except (EOFError, OSError):
            self.dead = True

    def ending(self, ticket):
        """How a request has ended, or None."""
        self.listen()
        return self.endings.get(ticket, Ending("died") if self.dead else None)

    def wait_until_frozen(self):
        wait_for(lambda: self.process.status() == psutil.STATUS_STOPPED, "the rank to freeze")

    def kill(self):
        self._child.stop()
        self.listen()
        self._child.connection.close()


class Engine:
    """The ranks of one side."""

    def __init__(self, role, spec, *, prepare=None, ports=None, **options):
        self.role, self.spec, self.options = role, spec, options
        self.ranks = [Rank() for _ in range(spec.tp)]

        def start(number):
            if prepare:
                prepare(self.ranks[number])
            port = {"port": ports[number]} if ports else {}
            return self.ranks[number].ask("start", role, spec, number, **options, **port)

        with ThreadPoolExecutor(spec.tp) as pool:
            self.addresses = list(pool.map(start, range(spec.tp)))

    def restarted(self, **changes):
        """Kill this engine, and start another on the same ports."""
        self.kill()
        ports = [int(address.rpartition(":")[2]) for address in self.addresses if address]
        return Engine(self.role, self.spec, ports=ports, **self.options | changes)

    def tell(self, name, *args, **kwargs):
        for rank in self.ranks:
            rank.tell(name, *args, **kwargs)

    def ask(self, name, *args, **kwargs):
        return [rank.ask(name, *args, **kwargs) for rank in self.ranks]

    def endings(self, ticket):
        wait_for(lambda: all(rank.ending(ticket) for rank in self.ranks), f"{ticket} to end")
        return [rank.ending(ticket) for rank in self.ranks]

    def ends(self, ticket):
        """The different ways in which the ranks end a request."""
        return {ending.how for ending in self.endings(ticket)}

    def assert_nothing_leaks(self):
        """The reading that ends the wait is judged, as an agent may be replaced just after it."""
        for rank in self.ranks:
            deadline = time.monotonic() + WAIT
            while any((leaks := rank.ask("leaks")).values()):
                assert time.monotonic() < deadline, leaks
                time.sleep(0.2)

    def kill(self):
        for rank in self.ranks:
            rank.kill()


def move(prefill, decode, ticket, count=50, **options):
    """One whole transfer that must succeed. Returns its bytes."""
    prefill.ask("offer", ticket, count)
    decode.tell("receive", ticket, prefill.addresses, count, **options)
    assert decode.ends(ticket) == {"exact"}, decode.endings(ticket)
    assert prefill.ends(ticket) == {"released"}, prefill.endings(ticket)
    return sum(ending.nbytes for ending in decode.endings(ticket))


def wait_for(condition, what, pause=0.002):
    deadline = time.monotonic() + WAIT
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {WAIT} s for {what}")
        time.sleep(pause)
