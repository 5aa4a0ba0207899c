"""Senders and a receiver against each other, over a link that reorders, repeats and loses."""

import dataclasses
import itertools
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import altkv
from altkv.transfer.protocol import messages as m
from altkv.transfer.protocol.allocator import StagingAllocator
from altkv.transfer.protocol.leases import REMEMBERED_ENDINGS, UsedTickets
from altkv.transfer.protocol.limits import MAX_CHUNKS
from simulation import END, ENGINES, LAYERS, OLDER, SECONDS, STATE_BYTES, TOKEN_BYTES, World, engine

ADDRESSES = [address for ranks in ENGINES for address in ranks]


class Protocol(RuleBasedStateMachine):
    @initialize(
        older=st.sampled_from([{}, {}, {}, {"senders": OLDER}, {"receiver": OLDER}]),
        through_host=st.sets(st.sampled_from(["senders", "receiver"])),
        hybrid=st.booleans(),
    )
    def start(self, older, through_host, hybrid):
        self.world = World(**older, through_host=through_host, hybrid=hybrid)
        self.tickets = (str(n) for n in itertools.count())

    @rule(
        senders=st.sampled_from(ENGINES),
        count=st.integers(1, 12),
        streamed=st.booleans(),
        asked_early=st.sampled_from([0, 0, 2, 5]),
        rounds=st.integers(0, 10),
    )
    def begin(self, senders, count, streamed, asked_early, rounds):
        ticket = next(self.tickets)
        self.world.receive(ticket, senders, count)
        self.go_on(asked_early, landing=True)
        self.world.offer(ticket, senders, count, streamed=streamed)
        self.go_on(rounds, landing=True)

    @rule(
        back=st.integers(1, 3),
        ranks=st.sampled_from([slice(None), slice(1), slice(1, 2)]),
        stop=st.integers(1, 16),
        layers=st.sampled_from([LAYERS, LAYERS[:1], LAYERS[1:]]),
        ending=st.booleans(),
        rounds=st.integers(0, 6),
    )
    def publish(self, back, ranks, stop, layers, ending, rounds):
        for request in self.world.requests[-back:][:1]:
            ticket, senders = request.claim
            self.world.publish(ticket, senders[ranks], stop, layers)
            if ending:
                self.world.announce_end(ticket, senders[ranks])
        self.go_on(rounds, landing=True)

    @rule(rounds=st.integers(1, 6), landing=st.booleans())
    def go_on(self, rounds, landing):
        for _ in range(rounds):
            self.world.step(landing=landing)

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

    @rule(address=st.sampled_from(ADDRESSES))
    def one_sender_runs_ahead(self, address):
        self.world.hosts[address].work()

    @rule(pick=st.integers(0, 9), fails=st.booleans())
    def one_write_lands_or_is_said_to_fail(self, pick, fails):
        if writes := self.world.writes:
            write = writes[pick % len(writes)]
            if fails:
                write.state = "failed"
            else:
                self.world.land(write)

    @rule(address=st.sampled_from(ADDRESSES), same_host=st.booleans())
    def sender_dies(self, address, same_host):
        self.world.kill(address, same_host=same_host)

    @rule(seconds=st.sampled_from([0.1, 0.5, 1, SECONDS]))
    def time_passes(self, seconds):
        self.world.tick(seconds)

    @rule(back=st.integers(1, 3), by_sender=st.booleans())
    def abort(self, back, by_sender):
        for request in self.world.requests[-back:][:1]:
            ticket, senders = request.claim
            if by_sender:
                self.world.hosts[senders[0]].driver.state.leases.abort(ticket)
            else:
                self.world.state.abort(ticket)

    @invariant()
    def success_means_its_own_bytes(self):
        for request in self.world.requests:
            if request.future.done() and not request.future.exception():
                self.world.assert_exact(request)

    def teardown(self):
        """Once the link behaves, everything ends in bounded time, and then works again.

        The writes that were under way land last of all, if they still can.
        """
        world = self.world
        for request in world.requests:
            world.publish(*request.claim, request.tokens.stop)
        late, world.writes = world.writes, []
        for _ in range(20 + SECONDS):
            world.run_dry()
            world.tick(1)
        world.writes += late
        world.run_dry()
        self.success_means_its_own_bytes()
        world.assert_nothing_is_left()
        assert world.move("last", ENGINES[1], 12) == 12 * TOKEN_BYTES + world.hybrid * STATE_BYTES


TestProtocol = Protocol.TestCase
TestProtocol.settings = settings(max_examples=150, stateful_step_count=40)


@pytest.mark.parametrize("senders", ENGINES)
def test_the_simulated_hybrid_sends_its_state_in_bundles(senders):
    world, sent = World(hybrid=True), []
    deliver = world.to_sender
    world.to_sender = lambda number, message: (sent.append(message), deliver(number, message))
    world.move("t", senders, 3)
    bundles = [one.bundle for one in sent if isinstance(one, m.Pull) and one.bundle]
    assert list(map(len, bundles)) == [2] * len(senders)


@pytest.mark.parametrize("same_host", [False, True])
def test_dead_senders_extents_come_back_only_when_its_writes_cannot_land(same_host):
    world = World()
    world.offer("t", ENGINES[0], 12)
    request = world.receive("t", ENGINES[0], 12)
    world.run_dry(landing=False)
    late, world.writes = world.writes, []
    assert len(late) == 3
    world.kill(ENGINES[0][0], same_host=same_host)
    world.run_dry()
    assert request.future.exception(0).cause == "disconnected"
    for write in late:
        assert world.allocator.used
        world.writes.append(write)
        world.land(write)
        world.tick(0.2)
    assert not world.allocator.used
    world.move("next", ENGINES[0], 12)


def test_request_under_way_keeps_the_agent_that_a_dead_sender_knew():
    world = World()
    for ticket, senders in zip("ab", ENGINES, strict=True):
        world.offer(ticket, senders, 12)
        survivor = world.receive(ticket, senders, 12)
        world.run_dry(landing=False)
    world.kill(ENGINES[0][0], same_host=False)
    world.run_dry(landing=False)
    world.tick(1)
    world.run_dry()
    world.assert_exact(survivor)
    assert world.allocator.used
    for _ in range(2):
        world.tick(0.1)
        world.run_dry()
    world.assert_nothing_is_left()


def test_sender_ends_a_stalled_write_before_it_hangs_up():
    world = World()
    world.offer("t", ENGINES[0], 2)
    request = world.receive("t", ENGINES[0], 2)
    world.run_dry(landing=False)
    first_agent = world.agents[0]
    while not world.links[0].dropped:
        assert first_agent.open
        world.tick(1)
        world.run_dry(landing=False)
    assert (first_agent.open, request.future.exception(0).cause) == (False, "timeout")


@pytest.mark.parametrize("written", [False, True])
def test_sender_replaces_its_agent_after_a_receiver_that_it_never_reached(written):
    world = World()
    if written:
        world.move("t", ENGINES[0], 2)
    else:
        world.receive("never offered", ENGINES[0], 2)
        world.run_dry()
    world.hang_up(0)
    for _ in range(2):
        world.run_dry()
        world.tick(SECONDS)
    assert world.agents[0].open == written
    assert world.move("next", ENGINES[0], 2)


def test_long_request_does_not_starve_short_ones():
    world, order = World(), []
    sizes = {"long": (0, 500), "short": (0, 2), "from another engine": (1, 2)}
    for ticket, (number, count) in sizes.items():
        world.offer(ticket, ENGINES[number], count)
        request = world.receive(ticket, ENGINES[number], count)
        request.future.add_done_callback(lambda _: order.append(world.requests[0].nbytes))
        for _ in range(10):
            world.step()
    world.run_dry()
    assert max(order[:2]) < 30 * TOKEN_BYTES  # of the long one
    assert order[2] == 500 * TOKEN_BYTES


def test_full_staging_means_waiting_for_longer_than_any_timeout():
    world = World()
    for n in range(40):
        world.offer(str(n), ENGINES[n % 2], 20)
        world.receive(str(n), ENGINES[n % 2], 20)
    while world.step():
        world.tick(0.01)
    assert world.now > 2 * SECONDS
    assert [request.future.result(0) for request in world.requests] == [20 * TOKEN_BYTES] * 40


def test_lone_sender_is_asked_at_once_and_an_older_ones_late_offers_hold_one_extent():
    world = World(senders=OLDER)
    late = [world.receive(str(n), ENGINES[0], 12) for n in range(3)]
    world.to_sender(0, world.links[0].there.pop())
    world.to_receiver(0, world.links[0].back.pop())
    assert [type(message) for message in world.links[0].there] == [m.Open, m.Pull, m.Open, m.Open]
    assert world.move("prompt", ENGINES[0], 12) == 12 * TOKEN_BYTES
    assert world.allocator.used == 2 * TOKEN_BYTES
    assert not world.state.expects_write(world.state.peers.by_number[0])

    world.offer("0", ENGINES[0], 11)
    world.offer("1", ENGINES[0], 12)
    world.run_dry()
    assert (late[0].future.exception(0).cause, world.received(late[0])) == ("ticket", {})
    assert (late[1].future.result(0), world.allocator.used) == (12 * TOKEN_BYTES, 0)


@pytest.mark.parametrize(("senders", "held"), [({}, 0), (OLDER, 1 / 4)])
def test_late_offers_of_many_senders_do_not_hold_up_a_ready_one(senders, held):
    *late, ready = engines = [engine(str(n)) for n in range(13)]
    world = World(engines, senders=senders)
    for n, ranks in enumerate(late):
        world.receive(str(n), ranks, 12)
        world.run_dry()
    assert world.allocator.used == world.allocator.size * held
    assert world.move("ready", ready, 12) == 12 * TOKEN_BYTES  # with no time passing
    for n, ranks in enumerate(late):
        world.offer(str(n), ranks, 12)
    world.run_dry()
    assert [request.future.result(0) for request in world.requests] == [12 * TOKEN_BYTES] * 13


@pytest.mark.parametrize(("offered_at", "cause"), [(14, None), (16, "ticket")])
def test_request_waits_fifteen_seconds_for_its_offer(offered_at, cause):
    world = World()
    request = world.receive("t", ENGINES[0], 5)
    while world.now < offered_at:
        world.run_dry()
        world.tick(0.5)
    world.offer("t", ENGINES[0], 5)
    world.run_dry()
    assert getattr(request.future.exception(0), "cause", None) == cause


def test_blocks_are_held_until_every_receiver_rank_releases():
    world = World(receiver={"tp": 2})
    (lease,) = world.offer("t", ENGINES[0], 5)
    request = world.receive("t", ENGINES[0], 5)
    world.run_dry()
    assert request.future.result(0)
    world.to_sender(0, m.Release("t"))
    assert not lease.done()

    other_rank = world.connect(ENGINES[0][0])
    staging = m.StagingInfo(b"", 0, None)
    world.to_sender(other_rank, dataclasses.replace(world.state.info, rank=1).hello(staging))
    world.to_sender(other_rank, m.Release("t"))
    assert lease.result(0) is None


def test_ticket_works_once_however_many_follow_it():
    world = World()
    world.move("first", ENGINES[0], 1)
    leases = world.hosts[ENGINES[0][0]].driver.state.leases
    for n in range(REMEMBERED_ENDINGS + 1):
        world.offer(str(n), ENGINES[0], 1)
        leases.abort(str(n))
    (again,) = world.offer("first", ENGINES[0], 1)
    assert "has been used" in str(again.exception(0))
    request = world.receive("first", ENGINES[0], 1)
    world.run_dry()
    assert "it works once" in str(request.future.exception(0))


def test_used_tickets_are_remembered_in_bounded_memory():
    used = UsedTickets(1000)
    for n in range(5500):
        assert str(n) not in used
        used.add(str(n))
    remembered = [n for n in range(5500) if str(n) in used]
    assert remembered == list(range(4000, 5500))


def lines_run(action):
    """A measure of work that no load on the machine changes."""
    count = itertools.count()

    def trace(frame, event, argument):
        next(count)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(previous)
    return next(count)


def test_work_does_not_grow_with_the_requests_that_wait():
    def costs(count):
        world = World()
        for n in range(count):
            world.receive(f"early {n}", ENGINES[0], 1)
            world.offer(f"unasked {n}", ENGINES[0], 1)
        world.run_dry()
        world.tick(0.1)
        tick = lines_run(lambda: world.tick(0.1))
        renewals = lines_run(lambda: [world.to_sender(0, m.Renew([])) for _ in range(count)])
        aborts = lines_run(lambda: [world.state.abort(f"early {n}") for n in range(count)])
        assert all(request.future.done() for request in world.requests)
        return tick, renewals / count, aborts / count

    assert costs(500) == pytest.approx(costs(50), rel=0.1)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 99), st.booleans()), max_size=60))
def test_extents_never_overlap_and_every_peer_finds_room(steps):
    allocator, taken = StagingAllocator(1 << 20), []

    def take(peer, wanted):
        size = (24, 100, 512)[peer % 3]
        return allocator.take(
            peer, wanted, token_bytes=size, chunk_tokens=(1 << 18) // size, ranks=1
        )

    for peer, wanted, frees in steps:
        if frees and taken:
            allocator.give_back(taken.pop(wanted % len(taken)))
        if extent := take(peer % 4, wanted**2):
            assert 0 < len(extent.tokens) <= wanted**2
            assert (extent.start % extent.token_bytes, extent.stop % extent.token_bytes) == (0, 0)
            taken.append(extent)
        edges = [edge for extent in sorted(taken) for edge in extent[:2]]
        assert edges == sorted(edges)
        assert max(edges, default=0) <= allocator.size
        assert allocator.used == sum(extent.stop - extent.start for extent in taken)
    assert take(7, 1000)


@pytest.mark.parametrize(
    ("pulls", "match"),
    [
        ([m.Pull(1, 0, 0, 0, 3)], "outside its request"),
        ([m.Pull(1, 0, 0, 5, 7)], "outside its request"),
        ([m.Pull(1, 0, 0, 4, 4)], "empty"),
        ([m.Pull(1, 0, 0, 2, 4, format_number=1)], "was not negotiated"),
        ([m.Pull(1, 0, 0, 2, 4, layers=(1, 3))], "which its chunk format does not have"),
        ([m.Pull(1, 0, 0, 2, 4, layers=(1, 1))], "which its chunk format does not have"),
        ([m.Pull(1, 0, 7, 2, 4)], "within its staging"),
        ([m.Pull(1, 0, 0, 2, 4)] * 2, "unexpected Pull"),
        ([m.Pull(n + 1, 0, 0, 2, 4) for n in range(MAX_CHUNKS + 1)], "the limit is 64 chunks"),
    ],
)
def test_no_pull_reaches_outside_its_request(pulls, match):
    world = World()
    world.offer("t", ENGINES[0], 10)
    world.state.peers.connect(ENGINES[0][0], 0)
    world.run_dry()
    state = world.links[0].host.driver.state
    for message in [m.Open(0, "t", "", 2, 6), *pulls[:-1]]:
        state.handle(0, message, 0)
    with pytest.raises(altkv.AltKVError, match=match):
        state.handle(0, pulls[-1], 0)
