"""Requests to a sender that has timed out, over the simulated link."""

import pytest

from altkv.transfer.data.routes import HostRoutes
from altkv.transfer.protocol.health import FORGET_SECONDS, GRACE_SECONDS
from altkv.transfer.protocol.links import Address, Closed
from altkv.transfer.protocol.peers import PeerSummary
from simulation import END, ENGINES, SECONDS, World

SENDERS, OTHERS = ENGINES


def states(world):
    return {peer.address: peer.state for peer in world.state.peers.summaries}


def assert_did_not_wait(request):
    error = request.future.exception(0)
    assert (error.cause, "it is stuck" in str(error)) == ("timeout", True)


def ask(world, ticket):
    world.offer(ticket, SENDERS, 3)
    return world.receive(ticket, SENDERS, 3)


@pytest.fixture
def world():
    """One in which a request has timed out. Its sender is silent until the world takes a step."""
    world = World()
    request = ask(world, "first")
    assert states(world) == {SENDERS[0]: "connecting"}
    world.tick(SECONDS)
    assert "nothing arrived" in str(request.future.exception(0))
    assert states(world) == {SENDERS[0]: "stuck"}
    return world


def test_requests_to_a_silent_sender_fail_at_once_until_it_answers(world):
    probe = ask(world, "probe")
    world.tick(GRACE_SECONDS / 2)
    assert not probe.future.done()
    world.tick(GRACE_SECONDS / 2)
    assert_did_not_wait(probe)
    assert_did_not_wait(ask(world, "later"))

    world.run_dry()
    assert states(world) == {SENDERS[0]: "connected"}
    assert world.hosts[SENDERS[0]].offers["later"].future.result(0) is None
    world.move("mended", SENDERS, 3)
    world.assert_nothing_is_left()


def test_a_sender_that_is_well_again_loses_no_request(world):
    world.move("mended", SENDERS, 3)


def test_other_senders_are_waited_for_as_before(world):
    world.offer("other", OTHERS, 3)
    request = world.receive("other", OTHERS, 3)
    world.tick(SECONDS * 0.75)
    world.run_dry()
    world.assert_exact(request)


def test_an_address_that_is_no_longer_used_is_forgotten(world):
    world.tick(FORGET_SECONDS)
    assert states(world) == {}


@pytest.mark.parametrize("timed_out", [False, True])
def test_a_host_that_does_not_answer_is_stuck_and_one_that_refuses_is_not(world, timed_out):
    ask(world, "second")
    world.to_receiver(len(world.links) - 1, Closed(END.error, timed_out))
    assert states(world) == ({SENDERS[0]: "stuck"} if timed_out else {})


def test_a_sender_whose_writes_stall_twice_is_left_alone_for_a_while():
    world = World()

    def stall(ticket):
        request = ask(world, ticket)
        for _ in range(3 * SECONDS):
            if not request.future.done():
                world.tick(0.5)
                world.run_dry(landing=False)
        assert "a write was not finished" in str(request.future.exception(0))

    stall("first")
    assert "stuck" not in states(world).values()
    stall("second")
    assert states(world) == {SENDERS[0]: "stuck"}
    assert_did_not_wait(ask(world, "third"))

    for _ in range(SECONDS):
        world.run_dry()
        world.tick(1)
    world.move("mended", SENDERS, 3)
    assert states(world) == {SENDERS[0]: "connected"}


@pytest.mark.parametrize(
    ("routes", "tls", "ip", "offered_host", "to_host", "expected"),
    [
        (HostRoutes(False, False), "all", "127.0.0.1", False, False, "shm"),
        (HostRoutes(False, False), "tcp", "127.0.0.1", False, False, "tcp"),
        (HostRoutes(True, False), "all", "127.0.0.1", False, False, "cuda_ipc"),
        (HostRoutes(True, False), "^ib", "192.0.2.1", True, False, "cuda_ipc"),
        (HostRoutes(True, False), "^ib", "192.0.2.1", True, True, "tcp"),
        (HostRoutes(True, False, True), "all", "192.0.2.1", False, False, "libfabric"),
    ],
)
def test_a_peers_transport(monkeypatch, routes, tls, ip, offered_host, to_host, expected):
    monkeypatch.setenv("UCX_TLS", tls)
    peer = PeerSummary(Address(ip, 1), "connected", offered_host, to_host)
    assert routes.transport(peer) == expected
