"""The two state machines against each other, over a link that reorders, repeats and loses.

Memory is simulated a token at a time, and there is no checksum to cover for the protocol.
"""

import contextlib
import itertools
import random
from concurrent.futures import Future
from dataclasses import dataclass, field

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import altkv
import oracle
from altkv.cache.tables import read_table
from altkv.core.groups import sections_of
from altkv.transfer.control.addresses import Address
from altkv.transfer.control.auth import Admission
from altkv.transfer.control.connection import Connection
from altkv.transfer.protocol import messages as m
from altkv.transfer.protocol.allocator import StagingAllocator
from altkv.transfer.protocol.claims import Claim
from altkv.transfer.protocol.handshake import negotiate
from altkv.transfer.protocol.leases import Offer
from altkv.transfer.protocol.limits import MAX_CHUNKS
from altkv.transfer.protocol.receive_state import Grant, ReceiveState, Request
from altkv.transfer.protocol.send_state import SendState

STAGING, SECONDS, END = 8 * 512, 4, object()
ENGINES = [(Address("a", 1),), (Address("b", 1), Address("b", 2))]


def side(tp=1, rank=0):
    return m.RankInfo("m", sections_of(oracle.spec(tp=tp)), rank, [b""], STAGING, checksum=False)


def tables(count):
    where = {"section": side().sections[0], "rank": 0, "num_blocks": count}
    return {0: read_table("", range(count), range(count), **where, written=True, with_tail=True)}


@dataclass
class Link:
    """What is on its way in each direction. `END` is the end of a connection."""

    sender: "Host"
    there: list = field(default_factory=list)
    back: list = field(default_factory=list)
    dismissed: bool = False
    closed: bool = False


class Host:
    """A sender rank, doing for `Sending` what `Sender` does."""

    def __init__(self, world, side):
        self.side, self.pool, self.offers, self.loads = side, StagingAllocator(STAGING), {}, []
        self.state = SendState(lambda n, sent: world.links[n].back.append(sent), self.pool, SECONDS)


class World:
    """The receiver's links, and everything at the far end of them."""

    def __init__(self):
        self.now, self.links, self.pool = 0.0, [], StagingAllocator(STAGING)
        self.hosts = {a: Host(self, side(len(e), r)) for e in ENGINES for r, a in enumerate(e)}
        self.state = ReceiveState(side(), self, self.pool, SECONDS)
        self.staging, self.requests, self.caches = {}, [], {}

    def connect(self, address):
        number, host = len(self.links), self.hosts[address]
        self.links.append(Link(host, back=[m.Welcome(host.side, SECONDS)]))
        host.state.add_peer(number, side(), negotiate(host.side, side()), self.now)
        return number

    def send(self, number, message):
        self.links[number].there.append(message)

    def hang_up(self, number):
        self.links[number].there.append(END)

    drop = hang_up

    def offer(self, ticket, engine, count):
        for host in (self.hosts[address] for address in engine):
            offer = host.offers[ticket] = Offer(tables(count), count, "", Future())
            host.state.offer(ticket, offer, self.now)

    def receive(self, ticket, engine, count):
        request = Request(Claim(ticket, engine), "", range(count), tables(count), Future())
        self.requests.append(request)
        self.caches[request] = {}
        self.state.start(request, self.now)
        return request

    def to_sender(self, number, message):
        link = self.links[number]
        if not link.dismissed:
            with contextlib.suppress(altkv.AltKVError):
                if message is not END:
                    link.sender.state.handle(number, message, self.now)
                    return
            link.dismissed = True
            link.sender.state.remove_peer(number)

    def to_receiver(self, number, message):
        if peer := self.state.peers.by_number.get(number):
            if message is END:
                self.state.peers.closed(peer, altkv.TransferError("closed"), self.now)
            else:
                self.state.handle(peer, message, self.now)

    def work(self, host, index=0):
        """Take one load one step on: start it, pack it, or land its write."""
        if load := host.state.next_load(self.now):
            host.loads.append([load, False])
        elif host.loads:
            load, packed = entry = host.loads[index % len(host.loads)]
            if not packed:
                assert not load.lease.offer.future.done(), "packed from blocks that were reused"
                host.state.packed(load, 0)
                entry[1] = True
            else:
                self.land(load, host)
                host.loads[:] = [other for other in host.loads if other is not entry]
                host.state.ended(load)
        for number, link in enumerate(self.links):
            writing = any(other.peer.number == number for other, _ in link.sender.loads)
            if link.dismissed and not link.closed and not writing:
                link.closed = True
                link.back.append(END)
        return bool(load)

    def land(self, load, host):
        size, number = load.wire.token_bytes, load.peer.number
        granted = self.state.peers.by_number[number].slots[load.chunk.pull.number]
        assert granted.start <= load.offset <= granted.stop - len(load.slots) * size
        for n, token in enumerate(load.slots.tokens):
            self.staging[load.offset + n * size] = load.lease.ticket, host.side.rank, token

    def unpack(self):
        if not self.state.written:
            return False
        grant = self.state.written.popleft()
        assert not grant.request.future.done(), "unpacked into blocks that were reused"
        for n, token in enumerate(grant.slots.tokens if isinstance(grant, Grant) else ()):
            value = self.staging.pop(grant.slot.start + n * grant.wire.token_bytes)
            self.caches[grant.request][grant.peer.side.rank, token] = value
        self.state.unpacked(grant, 0, self.now)
        return True

    def tick(self, seconds):
        self.now += seconds
        for peer in list(self.state.peers.unsettled):
            self.state.peers.settle(peer)
        self.state.tick(self.now)
        for host in self.hosts.values():
            host.state.tick(self.now)

    def step(self):
        """One round in which nothing goes wrong. Returns whether anything happened."""
        happened = False
        for number, link in enumerate(self.links):
            for queue, deliver in ((link.there, self.to_sender), (link.back, self.to_receiver)):
                if queue:
                    happened = True
                    deliver(number, queue.pop(0))
        return any([happened, self.unpack(), *map(self.work, self.hosts.values())])

    def run_dry(self):
        while self.step() or self.step():
            pass


class Protocol(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world, self.tickets = World(), (str(n) for n in itertools.count())

    @rule(engine=st.sampled_from(ENGINES), count=st.integers(1, 12), rounds=st.integers(0, 8))
    def begin(self, engine, count, rounds):
        ticket = next(self.tickets)
        self.world.offer(ticket, engine, count)
        self.world.receive(ticket, engine, count)
        self.go_on(rounds)

    @rule(rounds=st.integers(1, 6))
    def go_on(self, rounds):
        for _ in range(rounds):
            self.world.step()

    @rule(how=st.sampled_from(["reorder", "repeat", "lose", "deliver"]), pick=st.integers(0, 99))
    def meddle(self, how, pick):
        world = self.world
        waiting = [
            (number, queue, index, deliver)
            for number, link in enumerate(world.links)
            for queue, deliver in ((link.there, world.to_sender), (link.back, world.to_receiver))
            for index, message in enumerate(queue)
            if message is not END
        ]
        if waiting:
            number, queue, index, deliver = waiting[pick % len(waiting)]
            if how == "repeat":
                queue.append(queue[index])
            elif how == "lose":
                del queue[index]
            else:
                deliver(number, queue.pop(index if how == "reorder" else 0))

    @rule(address=st.sampled_from([a for e in ENGINES for a in e]), index=st.integers(0, 3))
    def one_sender_runs_ahead(self, address, index):
        self.world.work(self.world.hosts[address], index)

    @rule(seconds=st.sampled_from([0.5, 1, SECONDS]))
    def time_passes(self, seconds):
        self.world.tick(seconds)

    @rule(back=st.integers(1, 3), by_sender=st.booleans())
    def abort(self, back, by_sender):
        for request in self.world.requests[-back:][:1]:
            if by_sender:
                self.world.hosts[request.claim.senders[0]].state.leases.abort(request.claim.ticket)
            else:
                self.world.state.abort(request.claim.ticket)

    @invariant()
    def success_means_its_own_bytes(self):
        for request in self.world.requests:
            if request.future.done() and not request.future.exception():
                places = itertools.product(range(len(request.claim.senders)), request.tokens)
                expected = {place: (request.claim.ticket, *place) for place in places}
                assert self.world.caches[request] == expected

    def teardown(self):
        """Once the link behaves, everything ends in bounded time, and then works again."""
        world = self.world
        for _ in range(20 + SECONDS):
            world.run_dry()
            world.tick(1)
        self.success_means_its_own_bytes()
        assert all(request.future.done() for request in world.requests)
        assert world.pool.used == 0
        for host in world.hosts.values():
            assert all(offer.future.done() for offer in host.offers.values())
            assert host.pool.used == 0
        self.begin(ENGINES[1], 12, 0)
        world.run_dry()
        assert world.requests[-1].future.result(0) == 12 * 512


TestProtocol = Protocol.TestCase
TestProtocol.settings = settings(max_examples=150, stateful_step_count=40)


def test_long_request_does_not_starve_short_ones():
    world, order = World(), []
    sizes = {"long": (0, 500), "short": (0, 2), "from another engine": (1, 2)}
    for ticket, (engine, count) in sizes.items():
        world.offer(ticket, ENGINES[engine], count)
        request = world.receive(ticket, ENGINES[engine], count)
        request.future.add_done_callback(lambda _: order.append(world.requests[0].nbytes // 512))
        for _ in range(10):
            world.step()
    world.run_dry()
    assert max(order[:2]) < 30  # tokens of the long one
    assert order[2] == 500


def test_full_pool_means_waiting_for_longer_than_any_timeout():
    world = World()
    for n in range(40):
        world.offer(str(n), ENGINES[n % 2], 20)
        world.receive(str(n), ENGINES[n % 2], 20)
    while world.step():
        world.tick(0.01)
    assert world.now > 2 * SECONDS
    assert [request.future.result(0) for request in world.requests] == [20 * 512] * 40


def test_lone_sender_is_asked_at_once_and_late_offers_hold_one_slot():
    world = World()
    late = [world.receive(str(n), ENGINES[0], 12) for n in range(3)]
    world.to_receiver(0, world.links[0].back.pop())
    assert [type(message) for message in world.links[0].there] == [m.Open, m.Pull, m.Open, m.Open]
    world.offer("prompt", ENGINES[0], 12)
    prompt = world.receive("prompt", ENGINES[0], 12)
    world.run_dry()
    assert (prompt.future.result(0), world.pool.used) == (12 * 512, 2 * 512)
    assert not world.state.expects_write(world.state.peers.by_number[0])

    world.offer("0", ENGINES[0], 11)
    world.offer("1", ENGINES[0], 12)
    world.run_dry()
    assert (late[0].future.exception(0).cause, world.caches[late[0]]) == ("ticket", {})
    assert (late[1].future.result(0), world.pool.used) == (12 * 512, 0)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 99), st.booleans()), max_size=60))
def test_slots_never_overlap_and_every_peer_finds_room(steps):
    pool, taken = StagingAllocator(1 << 20), []

    def take(peer, wanted):
        size = (24, 100, 512)[peer % 3]
        return pool.take(peer, wanted, token_bytes=size, chunk_tokens=(1 << 18) // size, ranks=1)

    for peer, wanted, frees in steps:
        if frees and taken:
            pool.give_back(taken.pop(wanted % len(taken)))
        if slot := take(peer % 4, wanted**2):
            assert 0 < len(slot.tokens) <= wanted**2
            assert (slot.start % slot.token_bytes, slot.stop % slot.token_bytes) == (0, 0)
            taken.append(slot)
        edges = [edge for slot in sorted(taken) for edge in slot[:2]]
        assert edges == sorted(edges)
        assert max(edges, default=0) <= pool.size
        assert pool.used == sum(slot.stop - slot.start for slot in taken)
    assert take(7, 1000)


@pytest.mark.parametrize(
    ("pulls", "match"),
    [
        ([m.Pull(1, 0, 0, 0, 3)], "outside its request"),
        ([m.Pull(1, 0, 0, 5, 7)], "outside its request"),
        ([m.Pull(1, 0, 0, 4, 4)], "empty"),
        ([m.Pull(1, 0, 0, 2, 4, wire=1)], "was not negotiated"),
        ([m.Pull(1, 0, 7, 2, 4)], "within its staging"),
        ([m.Pull(1, 0, 0, 2, 4)] * 2, "unexpected Pull"),
        ([m.Pull(n + 1, 0, 0, 2, 4) for n in range(MAX_CHUNKS + 1)], "the limit is 64 chunks"),
    ],
)
def test_no_pull_reaches_outside_its_request(pulls, match):
    world = World()
    world.offer("t", ENGINES[0], 10)
    sending = world.links[world.connect(ENGINES[0][0])].sender.state
    for message in [m.Open(0, "t", "", 2, 6), *pulls[:-1]]:
        sending.handle(0, message, 0)
    with pytest.raises(altkv.AltKVError, match=match):
        sending.handle(0, pulls[-1], 0)


SAMPLES = [
    m.Knock(b"n"),
    m.Challenge(b"n", b""),
    m.Answer(b""),
    m.Hello(side(), m.StagingInfo(b"nixl", 4096, None)),
    m.Welcome(side(2, 1), 1.5),
    m.Refused("denied", "no"),
    m.Open(1, "t", "d", 0, 5),
    m.Ready(1, 5),
    m.Pull(2, 1, 0, 0, 5),
    m.Pushed(2, 2**64 - 1),
    m.Failed(1, "expired", "late"),
    m.Close(1),
    m.Release("t"),
    m.Renew(["t"]),
    m.Busy([1, 2]),
]
ODD_VALUES = [None, -1, 0, 3, 2**64 - 1, 1e400, "", "x" * 300, "rocm", b"\xff", [], [[1]], {}, True]


def mutated(message, draw):
    """A well-framed message with one value replaced, or with some bytes changed."""
    body = bytearray(msgspec.msgpack.encode(message))
    if draw.random() < 0.5:
        node = tree = msgspec.msgpack.decode(body)
        while True:
            key = draw.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (isinstance(node[key], dict | list) and node[key] and draw.random() < 0.9):
                break
            node = node[key]
        node[key] = draw.choice(ODD_VALUES)
        return m.frame_body(msgspec.msgpack.encode(tree))
    start = draw.randrange(len(body))
    body[start : start + draw.randrange(3)] = draw.randbytes(draw.randrange(3))
    return m.frame_body(bytes(body))


def test_there_is_a_sample_of_every_message():
    assert {type(sample) for sample in SAMPLES} == set(m.Message.__args__)


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: type(sample).__name__)
def test_decoder_survives_fuzzing(sample):
    """Whatever does decode goes on to all that would act on it, and gets a clean answer too."""
    assert m.take_message(bytearray(m.frame(sample))) == sample
    draw, refused = random.Random(0), 0
    for _ in range(600):
        data = mutated(sample, draw)
        with contextlib.suppress(altkv.AltKVError):
            stranger = Connection(
                Admission(None, None), ENGINES[0][0], accepted=draw.random() < 0.5
            )
            assert not list(stranger.receive(data))
        try:
            message = m.take_message(bytearray(data))
        except altkv.AltKVError:
            refused += 1
            continue
        world = World()
        world.offer("t", ENGINES[0], 5)
        world.receive("t", ENGINES[0], 5)
        for _ in range(draw.randrange(4)):
            world.step()
        world.to_sender(0, message)
        world.to_receiver(0, message)
        with contextlib.suppress(altkv.AltKVError):
            isinstance(message, m.Hello) and negotiate(side(), message.side)
    assert refused > 200


def test_any_flipped_bit_in_a_frame_is_noticed():
    frame = m.frame(m.Ready(1, 5))
    for bit in range(8 * len(frame)):
        damaged = bytearray(frame)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(altkv.AltKVError):
            m.take_message(damaged + bytes(m.MAX_MESSAGE_BYTES if 32 <= bit < 64 else 0))
