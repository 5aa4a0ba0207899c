"""Requests that are served as they are computed: on a simulated link, and over real NIXL."""

import random
import time

import pytest
import torch

import altkv
import engines
import oracle
from altkv.core.groups import groups_of, sections_of
from altkv.transfer.pace import Activity
from altkv.transfer.protocol import messages as m
from faults import flip_a_bit
from pairs import WAIT
from ranks import wait_for
from simulation import ENGINES, OLDER, SECONDS, TOKEN_BYTES, World


def streaming(senders=ENGINES[0], count=6, **options):
    world = World(**options)
    leases = world.offer("t", senders, count, streamed=True)
    request = world.receive("t", senders, count)
    world.run_dry()
    return world, request, leases


@pytest.mark.parametrize("senders", ENGINES)
def test_receiver_waits_as_long_as_it_takes_with_no_staging_and_no_polling(senders):
    world, request, leases = streaming(senders)
    for stop in (0, 3):
        world.publish("t", senders, stop)
        for _ in range(50 * SECONDS):
            world.run_dry()
            assert (world.allocator.used, world.driver.advance()) == (0, Activity.IDLE)
            world.tick(1)
    world.publish("t", senders, 6)
    world.run_dry()
    world.assert_exact(request)
    assert [lease.result(0) for lease in leases] == [None] * len(senders)


def test_lease_runs_only_from_the_last_publication():
    world = World()
    (lease,) = world.offer("t", ENGINES[0], 6, streamed=True)
    world.publish("t", ENGINES[0], 5)
    world.tick(100 * SECONDS)
    world.publish("t", ENGINES[0], 6)
    world.tick(SECONDS - 1)
    assert not lease.done()
    world.tick(1)
    assert lease.exception(0).cause == "expired"


def test_each_band_leaves_at_once_and_does_not_wait_behind_another_request():
    world, request, _ = streaming()
    for stop, layers, rows in [(2, ["0", "1"], 4), (6, ["1"], 8), (3, ["0"], 9), (6, ["0"], 12)]:
        assert world.move(f"beside {rows}", ENGINES[0], 3)
        world.publish("t", ENGINES[0], stop, layers)
        world.run_dry()
        assert len(world.received(request)) == rows
    assert request.future.result(0) == 6 * TOKEN_BYTES


def test_receiver_that_asks_late_takes_whole_chunks():
    world = World()
    world.offer("t", ENGINES[0], 6, streamed=True)
    for layer in ("0", "1"):
        world.publish("t", ENGINES[0], 2, [layer])
    world.receive("t", ENGINES[0], 6)
    pulls = []
    while world.step():
        pulls += [sent for sent in world.links[0].there if isinstance(sent, m.Pull)]
    assert {(pull.start, pull.stop, pull.layers) for pull in pulls} == {(0, 2, None)}


def test_prefix_is_done_before_the_stream_is():
    world = World()
    (lease,) = world.offer("t", ENGINES[0], 12, streamed=True)
    request = world.receive("t", ENGINES[0], 4)
    world.publish("t", ENGINES[0], 5)
    world.run_dry()
    assert (request.future.result(0), lease.result(0)) == (4 * TOKEN_BYTES, None)
    world.publish("t", ENGINES[0], 12)


def test_nothing_moves_until_every_sender_has_begun():
    world, (first, second) = World(), ENGINES[1]
    request = world.receive("t", ENGINES[1], 6)
    world.offer("t", [first], 6, streamed=True)
    world.publish("t", [first], 4)
    world.run_dry()
    assert not world.received(request)
    world.offer("t", [second], 6, streamed=True)
    world.run_dry()
    assert len(world.received(request)) == 8


@pytest.mark.parametrize("cause", ["aborted", "disconnected", "timeout"])
def test_stream_that_ends_early_fails_its_receiver(cause):
    world, request, _ = streaming()
    world.publish("t", ENGINES[0], 3)
    world.run_dry()
    if cause == "aborted":
        world.links[0].host.driver.state.leases.abort("t")
    elif cause == "disconnected":
        world.kill(ENGINES[0][0], same_host=True)
    else:
        world.tick(SECONDS)
    world.run_dry()
    assert request.future.exception(0).cause == cause


def test_older_receiver_gets_a_stream_once_it_is_whole():
    world, request, _ = streaming(receiver=OLDER)
    world.publish("t", ENGINES[0], 5)
    for _ in range(10 * SECONDS):
        world.run_dry()
        world.tick(1)
    assert not world.received(request)
    world.publish("t", ENGINES[0], 6)
    world.run_dry()
    world.assert_exact(request)


@pytest.mark.parametrize("layers", [None, (1, 2)])
def test_no_pull_reaches_what_is_not_published(layers):
    world, _, _ = streaming()
    world.publish("t", ENGINES[0], 4, ["0"])
    state = world.links[0].host.driver.state
    state.handle(0, m.Pull(8, 0, 0, 0, 2, layers=(0, 1)), 0)
    with pytest.raises(altkv.AltKVError, match="before they were published"):
        state.handle(0, m.Pull(9, 0, 0, 0, 2, layers=layers), 0)


@pytest.mark.parametrize("senders", ENGINES)
@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("asks_first", [False, True])
def test_announced_end_leaves_with_no_round_trip(senders, hybrid, asks_first):
    world = World(hybrid=hybrid)
    world.offer("t", senders, 6, streamed=True)
    request = asks_first and world.receive("t", senders, 6)
    world.run_dry()
    world.publish("t", senders, 5)
    world.announce_end("t", senders)
    request = request or world.receive("t", senders, 6)
    for _ in range(10 * SECONDS):
        world.run_dry()
        assert world.driver.advance() is Activity.IDLE
        world.tick(1)
    assert world.move("beside it", senders, 12)
    assert request.nbytes == 5 * TOKEN_BYTES
    world.publish("t", senders, 6)
    world.to_sender = lambda number, message: None
    world.run_dry()
    world.assert_exact(request)


@pytest.mark.parametrize("senders", ENGINES)
def test_announced_ends_hold_at_most_one_chunk_of_staging(senders):
    world, requests = World(), {}
    for ticket, count in [("long", 3), ("a", 1), ("b", 1), ("c", 1)]:
        world.offer(ticket, senders, count, streamed=True)
        world.announce_end(ticket, senders)
        requests[ticket] = world.receive(ticket, senders, count)
        world.run_dry()
    assert [bool(one.granted) for one in requests.values()] == [False, True, True, False]
    assert world.allocator.used == world.allocator.size / 4
    world.state.abort("a")
    world.hosts[senders[0]].driver.state.leases.abort("b")
    world.run_dry()
    assert not world.allocator.used
    world.publish("long", senders, 1)
    world.run_dry()
    assert world.allocator.used == world.allocator.size / 4


@pytest.mark.parametrize(("receiver", "cause"), [({}, "preempted"), (OLDER, "aborted")])
def test_receiver_hears_of_a_preemption_in_words_that_it_knows(receiver, cause):
    world, request, (lease,) = streaming(receiver=receiver)
    world.links[0].host.driver.state.leases.abort("t", preempted=True)
    world.run_dry()
    assert (request.future.exception(0).cause, lease.exception(0).cause) == (cause, "preempted")


def test_bands_arrive_as_they_are_published(pair, target):
    options = {"backend": target.backend}
    dst = {"layers": 4, "layout": "NHD", "block_size": 8}
    both = pair({"layers": 4}, dst, device=target.device, sender=options, receiver=options)
    (sender,), (receiver,), (src,) = both.senders, both.receivers, both.src
    expected, filled = both.expected(range(21)), oracle.view(src).clone()
    src.buffer.zero_()
    (received,) = both.receive("t")
    stream = sender.begin("t", 21)
    for stop, layers, rows in [(8, None, 32), (21, [0, "1"], 58), (21, [3], 71), (21, None, 84)]:
        assert not received.done()
        for layer in map(int, layers or range(4)):
            blocks = both.src_blocks[: -(-stop // 4)]
            oracle.view(src)[layer, :, blocks] = filled[layer, :, blocks]
        stream.publish(blocks, stop, layers)
        if rows == 71:
            stream.announce_end()
        wait_for(lambda n=rows: receiver.stats().bytes_moved == n * 256, "the band")
    assert (received.result(WAIT), stream.lease.result(WAIT)) == (84 * 256, None)
    both.assert_holds(expected)


def layer_names(spec):
    states = [group for group in groups_of(spec) if isinstance(group, altkv.StateSpec)]
    names = [name for s in sections_of(spec) if not s.state for name in s.spec.names]
    return names + [name for group in states for name in group.layer_names]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2000, 2010))
def test_streams_with_every_feature_at_once(seed, device):
    *specs, tokens = engines.draw_specs(seed)
    src, dst = (engines.Engine(s, tokens.stop, seed=n, device=device) for n, s in enumerate(specs))
    expected, draw = dst.expected(src.fill(), tokens.start), random.Random(seed)
    with engines.connected(src.caches, dst.caches) as (senders, receivers):
        addresses = [sender.address for sender in senders]
        futures = [receiver.receive("t", addresses, dst.blocks, tokens) for receiver in receivers]
        streams = [sender.begin("t", tokens.stop) for sender in senders]
        names = layer_names(src.spec)
        steps = [(draw.randint(0, tokens.stop), draw.sample(names, 2)) for _ in range(3)]
        steps += [(tokens.stop, [name]) for name in draw.sample(names, len(names))]
        ending = draw.choice(steps)
        for stop, layers in steps:
            for stream in streams:
                if (stop, layers) == ending:
                    stream.announce_end()
                stream.publish(src.blocks, stop, layers)
            time.sleep(0.02)  # so that bands mostly leave one by one
        received = [future.result(WAIT) for future in futures]
        assert [stream.lease.result(WAIT) for stream in streams] == [None] * len(streams)
    dst.assert_holds(expected)
    assert sum(received) == altkv.plan_transfer(src.spec, dst.spec, tokens).nbytes


def test_state_leaves_only_at_the_end_and_from_its_last_block():
    state = altkv.StateSpec(
        layers=1,
        layer_names=["state"],
        conv_sections=[(2, 4)],
        conv_rows=3,
        conv_dtype="float32",
        conv_order="ND",
        ssm_heads=2,
        ssm_width=8,
        ssm_dtype="float32",
    )
    spec = altkv.MixedSpec([oracle.spec(), state])
    src, dst = (altkv.MixedCache.allocate(spec, num_blocks=4) for _ in range(2))
    with engines.connected([src], [dst]) as ((sender,), (receiver,)):
        stream = sender.begin("t", 8)
        received = receiver.receive("t", [sender.address], [[0, 1], [2]], range(8))
        stream.publish([[3, 2], [0]], 7)
        wait_for(lambda: receiver.stats().bytes_moved == 7 * 512, "the attention layers")
        src.groups[1].tensors[0][1][1] = 5
        stream.publish([[3, 2], [1]], 8, [0, 1, "state"])
        received.result(WAIT)
    assert dst.groups[1].tensors[0][1][2].unique().tolist() == [5]


def test_spoilt_band_is_caught(pair):
    both = pair()
    both.senders[0].faults.once("write", flip_a_bit)
    stream, (received,) = both.senders[0].begin("t", 21), both.receive("t")
    stream.publish(both.src_blocks, 21, [1])
    assert received.exception(WAIT).cause == "checksum"
    assert stream.lease.result(WAIT) is None
    stream.publish(both.src_blocks, 21)


def test_bad_publications_are_refused_and_publish_nothing(pair):
    both = pair({"dtype": "fp8_e4m3"}, {"dtype": "fp8_e4m3"})
    blocks, stream = both.src_blocks, both.senders[0].begin("t", 21)
    stream.publish(blocks[:2], 8)
    for arguments, match in [
        ((blocks, 22), "stop must be a whole number from 0 to 21"),
        ((blocks[:2], 9), "2 blocks of 4 tokens"),
        ((blocks, 9, [2]), "a layer must be a whole number from 0 to 1"),
        ((blocks, 9, ["x"]), "no layer named 'x'"),
        ((blocks, 9, "0"), "layers must be a list"),
        (([blocks[0], *blocks[2:]], 9), f"entry 1 of blocks was published as block {blocks[1]}"),
    ]:
        with pytest.raises(altkv.AltKVError, match=match):
            stream.publish(*arguments)
    both.src[0].set_scales(2.0, 2.0)
    with pytest.raises(altkv.AltKVError, match="scales have changed since this stream began"):
        stream.publish(blocks, 21)
    (received,) = both.receive("t")
    wait_for(lambda: both.receivers[0].stats().bytes_moved == 8 * 128, "what was published")
    both.senders[0].abort("t")
    assert received.exception(WAIT).cause == stream.lease.exception(WAIT).cause == "aborted"


def test_stream_under_a_used_ticket_cannot_publish_for_the_first(pair):
    both = pair()
    expected = both.expected(range(21))
    first, second = (both.senders[0].begin("t", 21) for _ in range(2))
    second.publish(both.src_blocks[::-1], 21)
    assert "has been used" in str(second.lease.exception(WAIT))
    (received,) = both.receive("t")
    first.publish(both.src_blocks, 21)
    received.result(WAIT)
    both.assert_holds(expected)


@pytest.mark.gpu
def test_band_waits_for_the_work_that_was_queued_before_it(pair):
    both = pair({}, {"layout": "NHD"}, device="cuda")
    (src,), (dst,) = both.src, both.dst
    expected, filled = both.expected(range(21)), oracle.view(src).clone()
    for ticket in ("compiles", "races"):
        src.buffer.zero_()
        dst.buffer.fill_(oracle.SENTINEL)
        stream, (received,) = both.senders[0].begin(ticket, 21), both.receive(ticket)
        for layer in range(2):
            torch.cuda._sleep(300_000_000)
            oracle.view(src)[layer] = filled[layer]
            stream.publish(both.src_blocks, 21, [layer])
        received.result(WAIT)
        both.assert_holds(expected)
