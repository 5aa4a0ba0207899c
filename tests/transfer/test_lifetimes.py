"""Ranks that die, freeze, restart and abort: real processes over real NIXL, on two transports.

The default transport copies at once, and from the sender's thread. Over TCP a write is under way
for a while, and needs both sides.
"""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import chaos
import ranks
from ranks import STAGING_BYTES, TOKEN_BYTES, move, wait_for

pytestmark = pytest.mark.slow

LONG = 600  # tokens: more than nine times the staging


@pytest.fixture(params=["default", "tcp"])
def transport(request, monkeypatch):
    if request.param == "tcp":
        monkeypatch.setenv("UCX_TLS", "tcp,cuda_copy" if torch.cuda.is_available() else "tcp")
    return request.param


@pytest.fixture
def engines(transport):
    """Engines that are still running at the end must have nothing left over."""
    running = []
    try:
        yield running
        for engine in running:
            if not any(rank.listen() or rank.dead for rank in engine.ranks):
                engine.assert_nothing_leaks()
    finally:
        for engine in running:
            engine.kill()


@pytest.fixture
def start(engines):
    def start_one(role, *, heads=4, tp=1, **options):
        shape = {"layout": "NHD", "block_size": 6} if role == "Receiver" else {}
        engines.append(ranks.Engine(role, ranks.spec(kv_heads=heads, tp=tp, **shape), **options))
        return engines[-1]

    return start_one


def begin(prefill, decode, ticket, count=LONG, *, answers=True):
    """A receiver that is set to freeze or die may do so before it `answers`."""
    prefill.ask("offer", ticket, count)
    (decode.ask if answers else decode.tell)("receive", ticket, prefill.addresses, count)


def test_replicated_heads_arrive_once_and_every_sender_is_released(start):
    prefill, decode = start("Sender", heads=2, tp=4), start("Receiver", heads=2)
    assert move(prefill, decode, "t", 50) == 50 * TOKEN_BYTES // 2


@pytest.mark.gpu
def test_transfer_waits_for_work_that_is_queued_on_the_gpu(start):
    prefill, decode = start("Sender", device="cuda"), start("Receiver", device="cuda")
    move(prefill, decode, "compiles")
    for ticket, forward_pass, last_owner in [("a", 10**9, 0), ("b", 0, 10**9)]:  # GPU cycles
        prefill.ask("offer", ticket, 50, delay=forward_pass)
        decode.ask("receive", ticket, prefill.addresses, 50, delay=last_owner)
        assert decode.ends(ticket) == {"exact"}


def test_one_sender_fails_at_once_and_one_finishes_late(start):
    prefill, other, decode = start("Sender", tp=4), start("Sender"), start("Receiver")
    dying, late = prefill.ranks[:2]
    late.ask("before_write", "freeze")
    dying.ask("before_write", "die", skip=1)
    begin(prefill, decode, "t")
    assert decode.ends("t") == {"disconnected"}

    # The next owners of the same blocks, and of the rest of staging, as the late write lands.
    late.wait_until_frozen()
    move(other, decode, "next", LONG)
    assert decode.ask("staging_used") != [0]
    begin(other, decode, "and another")
    late.process.resume()
    assert decode.ends("and another") == {"exact"}
    assert prefill.ends("t") == {"died", "released"}


def test_either_side_aborts_while_extents_are_held(start):
    prefill, decode = start("Sender", tp=2), start("Receiver")
    late, (receiver,) = prefill.ranks[1], decode.ranks
    late.ask("before_write", "freeze", skip=2)
    begin(prefill, decode, "by decode")
    late.wait_until_frozen()
    decode.ask("forward", "abort", "by decode")
    assert decode.ends("by decode") == {"aborted"}
    assert decode.ask("staging_used") != [0]
    late.process.resume()
    assert prefill.ends("by decode") == {"released"}

    receiver.ask("before_unpack", "freeze", skip=2)
    begin(prefill, decode, "by prefill", answers=False)
    receiver.wait_until_frozen()
    prefill.ask("forward", "abort", "by prefill")
    assert prefill.ends("by prefill") == {"aborted"}  # and its blocks are overwritten
    receiver.process.resume()
    assert decode.ends("by prefill") == {"aborted"}

    assert move(prefill, decode, "from mid-chunk", LONG, first=5) > 9 * STAGING_BYTES


def test_lease_that_ends_gives_a_failure_whatever_the_clocks_say(start):
    prefill = start("Sender", lease_seconds=1)
    decode = start("Receiver", prepare=lambda rank: rank.ask("skew_clocks", 3600))
    move(prefill, decode, "in time")

    prefill.ask("offer", "late", 50)
    assert prefill.ends("late") == {"expired"}
    prefill.ask("offer", "in its blocks", 50)
    decode.ask("receive", "late", prefill.addresses, 50)
    assert decode.ends("late") == {"expired"}

    decode.ask("before_unpack", "freeze", skip=2)
    begin(prefill, decode, "midway", answers=False)
    assert prefill.ends("midway") == {"expired"}
    decode.ranks[0].process.resume()
    assert decode.ends("midway") == {"expired"}


def test_every_way_for_a_lease_to_end(start):
    prefill, decode = start("Sender", tp=2, lease_seconds=1), start("Receiver", tp=2)
    senders = prefill.addresses
    move(prefill, decode, "full prefix hit", 48, first=48)

    prefill.ask("offer", "renewed", 50)
    for _ in range(4):
        decode.ask("forward", "hold", "renewed", senders)
    for ticket in ("left alone", "left alone too"):
        prefill.ask("offer", ticket, 50)
        assert prefill.ends(ticket) == {"expired"}
    for n in range(4):
        assert not any(rank.ending("renewed") for rank in prefill.ranks)
        decode.ask("receive", "renewed", senders, 50, label=f"sample {n}")
        assert decode.ends(f"sample {n}") == {"exact"}
    assert prefill.ends("renewed") == {"released"}

    decode.ask("forward", "release", "released early", senders)
    time.sleep(0.1)
    prefill.ask("offer", "released early", 50)
    prefill.ask("offer", "rejected", 50)
    decode.ask("forward", "hold", "rejected", senders)
    for _ in range(2):
        decode.ask("forward", "release", "rejected", senders)
    assert prefill.ends("released early") == prefill.ends("rejected") == {"released"}


@pytest.mark.parametrize("victim", ["Sender", "Receiver"])
def test_peer_is_killed_and_restarted(start, engines, victim):
    def named(name):
        return lambda rank: rank.ask("name_the_agent", name)

    sides = {  # a sender waits for the timeout before it says that it does not know a ticket
        role: start(role, prepare=named(role) if role == victim else None, timeout_seconds=15)
        for role in ("Sender", "Receiver")
    }
    survivor = sides["Receiver" if victim == "Sender" else "Sender"]
    move(*sides.values(), "first")
    descriptors = survivor.ranks[0].process.num_fds()
    for name in (victim, "another"):
        sides["Sender"].ask("offer", f"old {name}", 50)
        sides[victim].ask("before_write" if victim == "Sender" else "before_unpack", "die", skip=2)
        begin(*sides.values(), f"cut {name}", answers=False)
        assert sides[victim].ends(f"cut {name}") == {"died"}
        engines.append(sides[victim].restarted(prepare=named(name)))
        sides[victim] = engines[-1]
        if victim == "Sender":
            assert survivor.ends(f"cut {name}") == {"disconnected"}
            survivor.ask("receive", f"old {name}", sides["Sender"].addresses, 50)
            assert survivor.ends(f"old {name}") == {"ticket"}
        else:
            for ticket in (f"old {name}", f"cut {name}"):
                survivor.ask("forward", "abort", ticket)
        move(*sides.values(), f"next {name}", 300)
    survivor.assert_nothing_leaks()
    move(*sides.values(), "last")
    wait_for(lambda: survivor.ranks[0].process.num_fds() <= descriptors, "descriptors to close")


def test_other_weights_and_other_prompts_are_refused(start):
    prefill, decode = start("Sender", model="llama@v1"), start("Receiver", model="llama@v2")
    begin(prefill, decode, "t")
    (ending,) = decode.endings("t")
    assert ending.how == "refused"
    assert "'llama@v1' and the receiver 'llama@v2'" in ending.message
    assert prefill.ends("t") == {"released"}

    decode = start("Receiver", model="llama@v1")
    prefill.ask("offer", "u", 50, digest="one prompt")
    decode.ask("receive", "u", prefill.addresses, 50, digest="another")
    assert decode.ends("u") == {"ticket"}


def test_frozen_senders_do_not_hold_up_another(start):
    decode, healthy = start("Receiver", timeout_seconds=2), start("Sender")
    frozen = [start("Sender", tp=4), start("Sender")]
    for n, prefill in enumerate(frozen):
        prefill.ask("before_write", "freeze")
        begin(prefill, decode, f"stuck {n}", 200)
        for rank in prefill.ranks:
            rank.wait_until_frozen()
    move(healthy, decode, "meanwhile", 200)
    assert decode.ends("stuck 0") == decode.ends("stuck 1") == {"timeout"}
    move(healthy, decode, "afterwards", LONG)
    assert decode.ask("staging_used")[0] > STAGING_BYTES // 2

    # One wakes and writes what it had packed, and one is ended. Either way its extents come back.
    frozen[0].kill()
    begin(healthy, decode, "as it wakes")
    frozen[1].ranks[0].process.resume()
    assert decode.ends("as it wakes") == {"exact"}
    frozen[1].ask("forward", "abort", "stuck 1")
    move(frozen[1], decode, "met afresh")


def test_frozen_receiver_does_not_hold_up_another(start):
    """Chunks are too large for the kernel's socket buffers, so over TCP the writes stall."""
    large = {"staging_bytes": 1 << 25, "pool_tokens": 9000}
    prefill = start("Sender", timeout_seconds=1, lease_seconds=2, **large)
    frozen, healthy = start("Receiver", **large), start("Receiver")
    frozen.ask("before_unpack", "freeze")
    frozen.ask("forward", "hold", "stuck", prefill.addresses)  # while the test makes its values
    begin(prefill, frozen, "stuck", 8400, answers=False)
    frozen.ranks[0].wait_until_frozen()
    move(prefill, healthy, "meanwhile", 500)
    assert prefill.ends("stuck") == {"expired"}
    prefill.assert_nothing_leaks()
    frozen.ranks[0].process.resume()
    assert frozen.ends("stuck") <= {"expired", "timeout", "disconnected"}
    move(prefill, frozen, "met afresh")


def test_one_flipped_bit_fails_its_request_alone(start):
    prefill, decode = start("Sender", tp=2), start("Receiver")
    prefill.ranks[1].ask("before_write", "flip", skip=3)
    begin(prefill, decode, "flipped")
    assert decode.ends("flipped") == {"checksum"}
    move(prefill, decode, "next", 300)


def test_meeting_a_living_sender_again_leaves_no_socket_behind(start):
    prefill, decode = start("Sender", lease_seconds=1), start("Receiver", timeout_seconds=1)
    move(prefill, decode, "first")
    before = {rank: rank.process.num_fds() for rank in prefill.ranks + decode.ranks}
    for n in range(3):
        decode.ask("flip_a_message")
        begin(prefill, decode, f"dropped {n}", 50)
        assert decode.ends(f"dropped {n}") != {"exact"}
        move(prefill, decode, f"again {n}")
    wait_for(lambda: all(r.process.num_fds() <= n for r, n in before.items()), "sockets to close")


def test_strangers_cannot_use_up_a_senders_files(start):
    prefill, decode = start("Sender"), start("Receiver")
    prefill.ranks[0].process.rlimit(psutil.RLIMIT_NOFILE, (256, 256))
    host, port = prefill.addresses[0].split(":")
    with contextlib.ExitStack() as strangers:
        for _ in range(300):
            strangers.enter_context(socket.create_connection((host, int(port)), ranks.WAIT))
        move(prefill, decode, "t")
        assert prefill.ranks[0].process.num_fds() < 200


@pytest.mark.gpu
def test_gpu_memory_stays_flat_while_a_receiver_is_killed_and_restarted(start, engines, transport):
    """The sender's own mappings are counted, since other processes may share the GPU."""
    mappings = 0 if transport == "tcp" else 1  # over TCP, chunks go through host memory
    large = {"device": "cuda", "staging_bytes": 1 << 28}
    prefill, decode = start("Sender", **large), start("Receiver", **large)
    (sender,) = prefill.ranks
    for n in range(10):
        move(prefill, decode, f"transfer {n}")
        assert sender.ask("run", ranks.peer_mappings) == mappings
        decode.kill()
        wait_for(lambda: not sender.ask("run", ranks.peer_mappings), "the unmapping", pause=0.05)
        engines.append(decode := decode.restarted())
    move(prefill, decode, "last")


def test_forked_child_is_refused_and_keeps_nothing_open(transport):
    script = Path(__file__).with_name("forking.py")
    assert subprocess.check_output([sys.executable, script], timeout=ranks.WAIT).endswith(b"done\n")


def test_chaos(transport):
    result = chaos.Chaos(seed=0).run(150)
    assert set(result["faults"]) == set(chaos.FAULTS)
    assert len(result["kinds"]) == 4
    assert result["receives"]["exact"] > 50


def test_chaos_through_host_staging(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp,cuda_copy" if torch.cuda.is_available() else "tcp")
    result = chaos.Chaos(seed=0, through_host=True).run(100)
    assert result["receives"]["exact"] > 30


def test_link_between_two_hosts_is_cut_and_mended():
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c"]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    output = subprocess.check_output([*command, "import two_hosts; two_hosts.main()"], env=env)
    assert output.endswith(b"the link was cut and mended\n")
