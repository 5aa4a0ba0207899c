"""Senders and receivers over real NIXL. Each rank has its own agent and thread."""

import itertools
import socket

import numpy as np
import psutil
import pytest
import torch

import altkv
import faults
import oracle
from altkv.transfer.data.receive_path import StagedReceivePath, abandoned_staging
from altkv.transfer.protocol import send_state
from pairs import WAIT, port_of


@pytest.mark.parametrize(
    ("heads", "src", "dst"),
    [
        pytest.param(4, {}, {"tp": 2, "layout": "BLNHC", "block_size": 6}, id="blocks-first"),
        pytest.param(4, {"layout": "LKBNHD"}, {"layout": "BKHLND", "block_size": 3}, id="cross"),
        pytest.param(2, {"tp": 4}, {"layout": "NHD"}, id="replicated-senders"),
        pytest.param(2, {}, {"tp": 4, "block_size": 16}, id="replicated-receivers"),
        pytest.param(12, {"tp": 3}, {"tp": 4, "layout": "DKNHBL"}, id="tp-that-does-not-divide"),
    ],
)
def test_engines_that_differ(pair, device, heads, src, dst):
    both = pair({"kv_heads": heads} | src, {"kv_heads": heads} | dst, device=device)
    plan = altkv.plan_transfer(both.src[0].spec, both.dst[0].spec, range(21))
    assert both.move() == plan.nbytes == 21 * 2 * 2 * max(heads, len(both.dst)) * 8 * 4


@pytest.mark.parametrize("dtype", ["bfloat16", "fp8_e4m3"])
def test_every_backend_packs_and_unpacks(pair, target, dtype):
    options = {"backend": target.backend}
    src, dst = {"dtype": dtype}, {"dtype": dtype, "layout": "NHD", "block_size": 8}
    pair(src, dst, device=target.device, sender=options, receiver=options).move()


@pytest.mark.gpu
@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")])
def test_between_host_and_gpu_memory(pair, devices):
    pair({}, {"tp": 2, "layout": "NHD"}, device=devices).move()


@pytest.mark.parametrize("transport", [None, "tcp"])
def test_request_many_times_the_staging(pair, monkeypatch, transport):
    if transport:
        monkeypatch.setenv("UCX_TLS", transport)
    both = pair({"tp": 2}, {"block_size": 7}, tokens=3000, receiver={"staging_bytes": 1 << 15})
    assert both.move() > 40 * both.receivers[0].staging_bytes


def test_prefix_hit_moves_only_the_missing_tokens(pair):
    both = pair({"block_size": 64}, {"block_size": 64, "layout": "NHD"}, tokens=2048)
    assert both.move(range(1984, 2048)) == 64 * 2 * 2 * 4 * 8 * 4


@pytest.mark.parametrize("tokens", [range(5, 14), range(18, 21), range(7, 7)])
def test_tail_is_cleared_only_after_the_final_token(pair, tokens):
    pair({}, {"block_size": 8}).move(tokens)


@pytest.mark.parametrize("layout", ["NHD", "DKNHBL", "LBKHDN"])
def test_the_unpack_clears_the_tail(pair, target, layout, monkeypatch):
    monkeypatch.delattr(StagedReceivePath, "clear")
    options = {"backend": target.backend}
    shapes = {"tp": 2}, {"block_size": 8, "layout": layout}
    pair(*shapes, device=target.device, sender=options, receiver=options).move()


def test_many_requests_at_once(pair):
    both = pair({"tp": 2}, {"layout": "NHD"}, tokens=400, receiver={"staging_bytes": 1 << 13})
    expected = both.expected(range(400))
    leases = [lease for n in range(20) for lease in both.offer(str(n))]
    received = [f for n in range(20) for f in both.receive(str(n), range(20 * n, 20 * n + 20))]
    assert {future.result(WAIT) for future in received} == {20 * 512}
    assert {lease.result(WAIT) for lease in leases} == {None}
    both.assert_holds(expected)


def test_two_receives_may_not_write_the_same_slots(pair):
    both = pair()
    expected = both.expected(range(21))
    (first,) = both.receive("first", range(6))
    for tokens in (range(21), range(5, 6)):
        with pytest.raises(altkv.AltKVError, match="another receive is still writing the same"):
            both.receive("second", tokens)
    both.offer("beside it")
    both.receive("beside it", range(6, 21))[0].result(WAIT)
    both.offer("first")
    first.result(WAIT)
    both.assert_holds(expected)
    both.move()


def test_slots_are_free_again_in_whatever_order_receives_end(pair):
    both, spans = pair(), [range(0, 6), range(6, 9), range(9, 21)]
    for order in itertools.permutations(range(3)):
        waiting = {n: both.receive(f"{order} {n}", spans[n])[0] for n in range(3)}
        for n in order:
            with pytest.raises(altkv.AltKVError, match="another receive"):
                both.receive("second", spans[n])
            both.receivers[0].abort(f"{order} {n}")
            assert waiting[n].exception(WAIT).cause == "aborted"
    both.move()


def test_receive_may_not_zero_slots_that_another_writes(pair):
    both = pair()
    both.receive("waits", range(22, 24))
    both.offer("t")
    both.assert_refused(both.receive("t"), "another receive is still writing the same")


@pytest.mark.parametrize("tokens", [range(21), range(5, 14)])
def test_draft_layer_that_no_sender_has_is_zeroed(pair, device, tokens):
    both = pair({"tp": 2}, {"layers": 3, "draft_layers": ["2"], "block_size": 8}, device=device)
    both.values = torch.cat([both.values, torch.zeros_like(both.values[:1])])
    both.move(tokens)


def test_bad_tickets_fail_and_change_nothing(pair, monkeypatch):
    monkeypatch.setattr(send_state, "EARLY_SECONDS", 0.2)
    impatient = pair(sender={"timeout_seconds": 0.2})
    impatient.assert_refused(impatient.receive("nobody"), "never offered", altkv.TransferError)

    both = pair()
    both.offer("a", digest="one prompt")
    both.assert_refused(both.receive("a", digest="another"), "another prompt")
    both.assert_refused(both.receive("a", digest="one prompt"), "released already")
    both.assert_refused(both.offer("a"), "has been used")

    both.offer("b")
    both.assert_refused(both.receive("b", range(23)), "23 tokens are wanted, but only 21")
    both.move()


def test_expired_lease_gives_a_failure_and_never_other_data(pair):
    both = pair(sender={"lease_seconds": 0.2})
    both.assert_refused(both.offer("t"), "lease ended after 0.2 s", altkv.TransferError)
    both.assert_refused(both.receive("t"), "lease ended", altkv.TransferError)


@pytest.mark.parametrize(
    ("dst", "receiver", "match"),
    [
        ({}, {"model": "other"}, "serves model 'm' and the receiver 'other'"),
        ({"kv_heads": 2}, {}, "kv_heads is 4 at the source and 2"),
        ({"head_dim": 16}, {}, "head_dim is 8 at the source and 16"),
        ({"layers": 3}, {}, "layer '2' is on one side only"),
        ({}, {"staging_bytes": 1024}, "one token takes 512 bytes.*raise staging"),
    ],
)
def test_handshake_refuses_and_the_sender_is_released(pair, dst, receiver, match):
    both = pair({}, dst, receiver=receiver)
    (lease,) = both.offer("t")
    both.assert_refused(both.receive("t"), match)
    assert lease.result(WAIT) is None


def test_numpy_strings_and_senders_in_any_order(pair):
    names = {"layer_names": np.array(["a", "b"])}
    both, ticket = pair(names | {"tp": 2}, names, receiver={"model": np.str_("m")}), np.str_("t")
    leases = both.offer(ticket, digest=ticket)
    both.receivers[0].hold(ticket, both.addresses[::-1])
    assert both.receive(ticket, digest=ticket)[0].result(WAIT) == 21 * 512
    assert [lease.result(5) for lease in leases] == [None] * 2


@pytest.mark.parametrize("how", ["hold", "release", "receive"])
def test_closing_a_receiver_releases_its_tickets_and_its_staging(pair, how):
    both = pair(tokens=2000, receiver={"staging_bytes": 1 << 13})
    (lease,), (receiver,), kept = both.offer("t"), both.receivers, len(abandoned_staging)
    if how == "receive":
        both.receive("t")
        while not receiver.stats().bytes_moved:
            pass
    else:
        getattr(receiver, how)("t", both.addresses)
    receiver.close()
    assert (lease.result(5), len(abandoned_staging)) == (None, kept)


def test_numpy_ranks(pair):
    both, spec = pair({"tp": 2}), oracle.spec()
    cache = altkv.PagedCache.allocate(spec, np.int64(0), num_blocks=np.int64(8))
    both.offer("t")
    with altkv.Receiver(cache, model="m", timeout_seconds=np.float64(30)) as receiver:
        assert receiver.receive("t", both.addresses, range(6), range(21)).result(WAIT) == 21 * 512


def test_every_sender_rank_must_be_named(pair):
    both = pair({"tp": 2})
    both.offer("t")
    both.addresses = both.addresses[:1]
    both.assert_refused(both.receive("t"), r"ranks \[0\] with tp \[2\]")


def test_bad_arguments_are_refused_at_the_call(pair):
    both = pair()
    (sender,), (receiver,) = both.senders, both.receivers
    for call, match in [
        (lambda: sender.offer("t", [99], 1), "block 99"),
        (lambda: sender.offer("t", [0], 5), "1 blocks of 4 tokens"),
        (lambda: sender.offer(7, [0], 1), "ticket must be"),
        (lambda: receiver.receive("t", both.addresses, [1, 1], range(8)), "block 1 twice"),
        (lambda: receiver.receive("t", both.addresses, [0], 4), r"range\(start, stop\)"),
        (lambda: receiver.receive("t", sender.address, [0], range(4)), "senders must list"),
        (lambda: receiver.receive("t", ["nowhere"], [0], range(4)), "host:port"),
        (lambda: receiver.release("t", ["prefill.invalid:1"]), "allow_remote"),
        (lambda: altkv.Sender(both.src[0], model="m", host="0.0.0.0"), "wildcard"),
        (lambda: altkv.Sender(both.src[0], model="m", port=port_of(sender)), "free port"),
        (lambda: altkv.Receiver(both.dst[0], model="m", timeout_seconds=0), "positive number"),
    ]:
        with pytest.raises(altkv.AltKVError, match=match):
            call()
    both.move()


def test_sender_that_goes_away_and_comes_back(pair):
    both = pair()
    both.move()
    (old,) = both.senders
    (lease,), received = both.offer("held"), both.receive("waiting")
    before = [oracle.contents(cache) for cache in both.dst]
    old.close()
    both.before = before
    both.assert_refused(received, "no connection", altkv.TransferError)
    both.assert_refused([lease], "was closed", altkv.TransferError)
    with pytest.raises(altkv.AltKVError, match="was closed"):
        both.offer("late")

    both.dst[0].buffer.fill_(1)
    with altkv.Sender(both.src[0], model="m", port=port_of(old)) as new:
        both.senders = [new]
        both.move()


def test_silent_sender_times_out(pair):
    both = pair(receiver={"timeout_seconds": 0.3})
    with socket.create_server(("127.0.0.1", 0)) as silent:
        both.addresses = [f"127.0.0.1:{silent.getsockname()[1]}"]
        both.assert_refused(both.receive("t"), "nothing arrived", altkv.TransferError)


def test_kernel_error_fails_the_request_instead_of_hanging(pair):
    both = pair()
    both.senders[0].faults.once("write", lambda chunk: 1 / 0)
    leases, received = both.offer("t"), both.receive("t")
    both.assert_refused(leases, "ZeroDivisionError", altkv.TransferError)
    both.assert_refused(received, "no connection", altkv.TransferError)


@pytest.mark.parametrize(("sender", "receiver"), [(True, False), (False, True), (False, False)])
def test_checksum_is_on_unless_both_sides_say_no(pair, sender, receiver):
    both = pair(sender={"checksum": sender}, receiver={"checksum": receiver})
    both.move()
    both.receivers[0].faults.once("unpack", faults.flip_a_bit)
    both.offer("t")
    error = both.receive("t")[0].exception(WAIT)
    assert (error and error.cause) == ("checksum" if sender or receiver else None)


def test_everything_listens_on_loopback_by_default(pair, monkeypatch):
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)
    pair().move()
    listening = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    assert len(listening) >= 3  # the sender's port, and UCX's on each side
    assert set(listening) <= {"127.0.0.1", "::1"}


@pytest.mark.gpu
def test_transfer_waits_for_work_queued_on_the_callers_stream(pair):
    both = pair({}, {"layout": "NHD"}, device="cuda")
    both.move()  # compiles, so that the kernels below would otherwise run at once
    (src,), (dst,) = both.src, both.dst
    dst.buffer.fill_(oracle.SENTINEL)
    expected, filled = both.expected(range(21)), src.buffer.clone()
    src.buffer.zero_()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        torch.cuda._sleep(300_000_000)
        src.buffer.copy_(filled)
        both.offer("t")
    torch.cuda._sleep(900_000_000)
    dst.buffer.fill_(oracle.SENTINEL)
    both.receive("t")[0].result(WAIT)
    torch.cuda.synchronize()
    both.assert_holds(expected)


@pytest.mark.gpu
def test_receive_can_overtake_queued_work(pair):
    both = pair({}, {"layout": "NHD"}, device="cuda")
    both.move()
    both.dst[0].buffer.fill_(oracle.SENTINEL)
    expected = both.expected(range(21))
    torch.cuda.synchronize()
    both.offer("t")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(3_000_000_000)
        both.receive("t", after_queued_work=False)[0].result(WAIT)
    assert not stream.query()
    both.assert_holds(expected)
