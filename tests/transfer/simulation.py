"""The real drivers and data paths on a simulated network, transport, GPU and clock.

Nothing happens until a test makes it. Memory is simulated a token at a time, and there is no
checksum to cover for the protocol. A write that has started can land at any later time, even after
its sender has given up or died, until the receiver closes the agent that it was meant for.
"""

import functools
import itertools
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field

import altkv
import oracle
from altkv.backends.tracking import all_of
from altkv.cache.tables import read_table
from altkv.core.checksum import seed_of
from altkv.core.groups import sections_of
from altkv.transfer.data.receive_path import LAST_COPY_SECONDS, StagedReceivePath
from altkv.transfer.data.routes import HostRoutes
from altkv.transfer.data.send_path import StagedSendPath
from altkv.transfer.drivers import ReceiveDriver, SendDriver
from altkv.transfer.pace import Activity
from altkv.transfer.protocol.allocator import StagingAllocator
from altkv.transfer.protocol.claims import Claim
from altkv.transfer.protocol.leases import Offer
from altkv.transfer.protocol.links import Address, Closed
from altkv.transfer.protocol.messages import FEATURES, HostStaging, HostTarget, StagingInfo
from altkv.transfer.protocol.ranks import RankInfo
from altkv.transfer.protocol.requests import Request

TOKEN_BYTES, SECONDS = 512, 4
STAGING = 8 * TOKEN_BYTES
END = Closed(altkv.TransferError("closed", cause="disconnected"))
LAYERS = ("0", "1")
# What a hybrid model adds to each layer: two sections, whose rows do not divide a token's bytes.
STATE = {"conv_sections": [(4, 1)], "conv_rows": 3, "conv_dtype": "bf16", "conv_order": "ND"}
STATE |= {"ssm_heads": 4, "ssm_width": 3, "ssm_dtype": "bf16"}
STATE_BYTES = 96
OLDER = {"features": frozenset()}
NO_DIGEST = altkv.Identity("")


def engine(name, tp=1):
    return tuple(Address(name, rank) for rank in range(tp))


ENGINES = [engine("a"), engine("b", 2)]


def info(tp=1, rank=0, *, model=None, features=FEATURES, staging=STAGING, hybrid=False, **shape):
    spec = oracle.spec(tp=tp, **shape)
    if hybrid:
        state = altkv.StateSpec(layers=2, layer_names=["s0", "s1"], tp=tp, **STATE)
        spec = altkv.MixedSpec([spec, state])
    sections = sections_of(spec)
    scales = (b"",) * len(sections)
    return RankInfo(model or altkv.Identity("m"), sections, rank, scales, staging, False, features)


def tables(count, hybrid=False):
    def table(section):
        blocks = [0] if section.state else range(count)
        where = {"section": section, "rank": 0, "num_blocks": count}
        return read_table("", blocks, range(count), **where, written=True)

    return dict(enumerate(map(table, info(hybrid=hybrid).sections)))


def names(info, layers=LAYERS):
    """What every section calls these layers."""
    return [section.spec.names[int(layer)] for section in info.sections for layer in layers]


def rows(chunk_format, extent, slots):
    """The offset in staging of each layer of each token of a chunk, and what belongs there."""
    shard = chunk_format.overlap.shard
    tokens = slots.tokens[: len(extent.tokens)]  # the rest are zeroed
    places = [(layer, shard.heads.start, token) for token in tokens for layer in shard.layers]
    offsets = range(extent.start, extent.stop, extent.token_bytes // len(shard.layers))
    return zip(offsets, places, strict=True)


@dataclass
class Kernel:
    run: object
    finished: bool = False

    def done(self):
        return self.finished

    def checksum(self):
        return 0


class Gpu:
    """Stands for a rank's `Staging`. A token's value names its ticket, layer, head and position."""

    def __init__(self):
        self.memory, self.host, self.kernels = {}, {}, deque()
        self.tickets = {}  # by the seeds of their chunks
        self.futures, self.counts, self.caches, self.published = {}, {}, {}, {}  # by ticket

    def expect(self, ticket, future, count):
        formats_and_layers = itertools.product(range(3), range(len(LAYERS)))
        self.tickets |= {seed_of(ticket, *both): ticket for both in formats_and_layers}
        self.futures[ticket], self.counts[ticket] = future, count

    def pack(self, chunk_format, extent, slots, *, seed, first, to_host):
        def run():
            ticket = self.tickets[seed]
            assert not self.futures[ticket].done(), "packed from blocks that were reused"
            for offset, place in rows(chunk_format, extent, slots):
                layer, _, token = place
                if chunk_format.overlap.match.src.state:
                    token = self.counts[ticket] - 1
                assert token < self.published[ticket][layer], "packed what was not final"
                (self.host if to_host else self.memory)[offset] = ticket, *place

        return self._launch(run)

    def unpack(self, chunk_format, extent, slots, *, seed, first, from_host):
        def run():
            ticket = self.tickets[seed]
            assert not self.futures[ticket].done(), "unpacked into blocks that were reused"
            for offset, place in rows(chunk_format, extent, slots):
                assert place not in self.caches[ticket], "a token was written twice"
                self.caches[ticket][place] = (self.host if from_host else self.memory).pop(offset)

        return self._launch(run)

    def together(self, starts):
        return all_of([start() for start in starts])

    def clear(self, places):
        return self._launch(lambda: None)

    def warm(self, formats, *, packing):
        pass

    def run_one(self):
        if not self.kernels:
            return False
        kernel = self.kernels.popleft()
        kernel.run()
        kernel.finished = True
        return True

    def _launch(self, run):
        self.kernels.append(Kernel(run))
        return self.kernels[-1]


@dataclass(eq=False)
class Write:
    peer: int
    target: "Agent"
    start: object
    to_host: bool
    values: dict = None  # by offset in the receiver's staging
    state: str = "under way"
    direct_until: float = -1  # a copy between GPUs needs no agent, but ends soon after its process

    def landed(self):
        if self.state == "failed":
            raise altkv.TransferError("the write failed", cause="disconnected")
        return self.state == "landed"

    def release(self):
        pass


class Agent:
    def __init__(self, world, gpu, forced=False):
        self.world, self.gpu, self.targets, self.open = world, gpu, {}, True
        self.forced = forced
        world.agents.append(self)

    def describe(self):
        return StagingInfo(b"", self.world.agents.index(self), None)

    def describe_host(self, *, required):
        return HostStaging((HostTarget(b"", 0),), required)

    def expect_host_writes(self):
        pass

    def connect(self, peer, staging):
        if staging.address >= len(self.world.agents):
            raise altkv.AltKVError("there is no such agent")
        self.targets[peer] = self.world.agents[staging.address], bool(staging.host)

    def forget(self, peer):
        self.targets.pop(peer, None)

    def prepare(self, extent, peer, offset):
        def start():
            assert self.open
            source = self.gpu.host if to_host or self.forced else self.gpu.memory
            places = [place for place in source if extent.start <= place < extent.stop]
            write.values = {offset + place - extent.start: source.pop(place) for place in places}
            self.world.writes.append(write)

        target, to_host = self.targets[peer]
        write = Write(peer, target, start, to_host)
        return write

    def progress(self):
        assert self.open

    def close(self):
        self.open = False


@dataclass
class Link:
    """What is on its way in each direction."""

    host: "Host"
    there: list = field(default_factory=list)
    back: list = field(default_factory=list)
    dropped: bool = False  # by the sender


class Host:
    """A sender rank, and its end of the links."""

    def __init__(self, world, info):
        self.world, self.info, self.gpu, self.offers = world, info, Gpu(), {}
        self.allocator = StagingAllocator(info.staging_bytes)
        limits = {"pack_seconds": 2 * SECONDS, "write_seconds": SECONDS}
        routes = HostRoutes(on_gpu=False, forced="senders" in world.through_host)
        new_agent = functools.partial(Agent, world, self.gpu, routes.forced)
        path = StagedSendPath(self.gpu, new_agent, routes, world.clock, **limits)
        self.driver = SendDriver(info, self, path, self.allocator, world.clock, SECONDS, SECONDS)

    def send(self, number, message):
        if not self.world.links[number].dropped:
            self.world.links[number].back.append(message)

    def drop(self, number):
        self.send(number, END)
        self.world.links[number].dropped = True

    def flush(self):
        pass

    def work(self):
        ran = self.gpu.run_one()
        return self.driver.advance() is Activity.WORKED or ran


class World:
    """One receiver rank, its end of the links, and everything at the far end of them."""

    def __init__(self, engines=ENGINES, *, senders=None, receiver=None, through_host=(), **common):
        self.through_host, self.hybrid = through_host, common.get("hybrid", False)
        self.now, self.links, self.agents, self.writes, self.requests = 0.0, [], [], [], []
        self.hosts = {
            address: Host(self, info(len(ranks), rank, **common, **senders or {}))
            for ranks in engines
            for rank, address in enumerate(ranks)
        }
        own = info(**common, **receiver or {})
        self.gpu, self.allocator = Gpu(), StagingAllocator(own.staging_bytes)
        routes = HostRoutes(on_gpu=False, forced="receiver" in through_host)
        path = StagedReceivePath(self.gpu, lambda: Agent(self, self.gpu), routes, self.clock)
        self.driver = ReceiveDriver(own, self, path, self.allocator, self.clock, SECONDS)
        self.state = self.driver.state

    def clock(self):
        return self.now

    def connect(self, address):
        self.links.append(Link(self.hosts[address]))
        return len(self.links) - 1

    def send(self, number, message):
        self.links[number].there.append(message)

    def hang_up(self, number):
        self.send(number, END)

    drop = hang_up

    def flush(self):
        pass

    def offer(self, ticket, senders, count, digest=NO_DIGEST, *, streamed=False):
        futures = []
        for host in (self.hosts[address] for address in senders):
            offer = Offer(tables(count, self.hybrid), count, digest, host.info.scales, Future())
            host.offers[ticket] = offer._replace(published={} if streamed else None)
            host.gpu.expect(ticket, offer.future, count)
            host.gpu.published[ticket] = dict.fromkeys(names(host.info), 0 if streamed else count)
            host.driver.state.offer(ticket, host.offers[ticket], self.now)
            futures.append(offer.future)
        return futures

    def publish(self, ticket, senders, stop, layers=LAYERS):
        for host in (self.hosts[address] for address in senders):
            if offer := host.offers.get(ticket):
                stops = host.gpu.published[ticket]
                for name in names(host.info, layers):
                    stops[name] = min(max(stop, stops[name]), offer.num_tokens)
                published = None if min(stops.values()) == offer.num_tokens else dict(stops)
                host.driver.state.publish(ticket, offer._replace(published=published), self.now)

    def announce_end(self, ticket, senders):
        for host in (self.hosts[address] for address in senders):
            if ticket in host.offers:
                host.offers[ticket] = host.offers[ticket]._replace(ending=True)
        self.publish(ticket, senders, 0)

    def receive(self, ticket, senders, count, digest=NO_DIGEST):
        """Each request has a cache of its own."""
        own = tables(count, self.hybrid)
        request = Request(Claim(ticket, senders), digest, range(count), own, Future())
        self.requests.append(request)
        self.gpu.expect(ticket, request.future, count)
        self.gpu.caches[ticket] = {}
        self.state.start(request, self.now)
        return request

    def move(self, ticket, senders, count):
        self.offer(ticket, senders, count)
        request = self.receive(ticket, senders, count)
        self.run_dry()
        self.assert_exact(request)
        return request.future.result(0)

    def received(self, request):
        return self.gpu.caches[request.claim.ticket]

    def assert_exact(self, request):
        ticket, senders = request.claim
        places = [
            (name, section.spec.heads(info.rank).start, token)
            for info in (self.hosts[address].info for address in senders)
            for section in info.sections
            for name in section.spec.names
            for token in (range(section.spec.block_size) if section.state else request.tokens)
        ]
        assert self.received(request) == {place: (ticket, *place) for place in places}

    def to_sender(self, number, event):
        if not self.links[number].dropped:
            self.links[number].host.driver.handle(number, event)

    def to_receiver(self, number, event):
        self.driver.handle(number, event)

    def land(self, write):
        self.writes.remove(write)
        if not (write.target.open or self.now < write.direct_until):
            write.state = "failed"
            return
        peer = self.state.peers.by_number.get(write.peer)
        granted = peer.extents.values() if peer else ()
        for offset in write.values:
            assert any(e.start <= offset < e.stop for e in granted), "a write landed too late"
        (self.gpu.host if write.to_host else self.gpu.memory).update(write.values)
        if write.state == "under way":
            write.state = "landed"

    def kill(self, address, *, same_host):
        """The sender starts again at once. What it had begun to write is still on its way."""
        old = self.hosts[address]
        for number, link in enumerate(self.links):
            if link.host is old and not link.dropped:
                old.drop(number)
                for write in self.writes:
                    if write.peer == number and same_host:
                        write.direct_until = self.now + LAST_COPY_SECONDS
        for agent in self.agents:
            agent.open &= agent.gpu is not old.gpu
        self.hosts[address] = Host(self, old.info)

    def tick(self, seconds):
        self.now += seconds
        self.driver.tick()
        for host in self.hosts.values():
            host.driver.tick()

    def step(self, *, landing=True):
        """One round in which nothing goes wrong. Returns whether anything happened."""
        happened = False
        for number, link in enumerate(self.links):
            for queue, deliver in ((link.there, self.to_sender), (link.back, self.to_receiver)):
                if queue:
                    happened = True
                    deliver(number, queue.pop(0))
        if landing and self.writes:
            happened = True
            self.land(self.writes[0])
        happened |= self.gpu.run_one()
        happened |= self.driver.advance() is Activity.WORKED
        return any([happened, *(host.work() for host in self.hosts.values())])

    def run_dry(self, **options):
        while self.step(**options):
            pass

    def assert_nothing_is_left(self):
        assert all(request.future.done() for request in self.requests)
        assert self.allocator.used == 0
        for host in self.hosts.values():
            assert all(offer.future.done() for offer in host.offers.values())
            assert host.allocator.used == 0
        assert sum(agent.open for agent in self.agents) == 1 + len(self.hosts)
