"""Chunks that go through pinned host memory, over several connections."""

import logging
import threading

import pytest
import torch

import faults
from altkv.doctor.transfer import describe_routes
from altkv.transfer.data import host_agents, routes, staging
from altkv.transfer.data.memory import StagingMemory, pinned_bytes
from altkv.transfer.protocol.links import Address
from pairs import WAIT
from ranks import wait_for
from simulation import ENGINES, OLDER, World

HERE, ELSEWHERE = Address("127.0.0.1", 1), Address("192.0.2.1", 1)


def host_threads():
    return sum("host-staging" in thread.name for thread in threading.enumerate())


def forced(device):
    memory = StagingMemory(torch.empty(0, device=device).device, 1 << 16, through_host=True)
    return {"staging_bytes": memory}


@pytest.mark.parametrize(
    ("variables", "has_card", "offered_to"),
    [
        ({}, False, [ELSEWHERE]),
        ({}, True, []),
        ({"UCX_TLS": "tcp,cuda_copy"}, True, [HERE, ELSEWHERE]),
        ({"UCX_TLS": "tcp, cuda"}, True, [ELSEWHERE]),
        ({"UCX_TLS": "rc_x,cuda_copy"}, True, []),
        ({"UCX_TLS": "^ib"}, True, [ELSEWHERE]),
        ({"UCX_TLS": "^cuda_ipc"}, False, [HERE, ELSEWHERE]),
        ({"UCX_NET_DEVICES": "eth0"}, True, [ELSEWHERE]),
        ({"UCX_NET_DEVICES": "eth0,mlx5_0:1"}, True, []),
    ],
)
def test_host_staging_is_offered_where_ucx_has_only_tcp(
    monkeypatch, tmp_path, variables, has_card, offered_to
):
    for name in ("UCX_TLS", "UCX_NET_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if has_card:
        (tmp_path / "mlx5_0").mkdir()
    monkeypatch.setattr(routes, "RDMA_DEVICES", tmp_path)
    monkeypatch.setattr(routes, "RDMA_FILES", tmp_path)
    for on_gpu, is_forced, expected in [
        (True, False, offered_to),
        (False, False, []),
        (True, True, [HERE, ELSEWHERE]),
    ]:
        offers_to = routes.HostRoutes(on_gpu, is_forced).offers_to
        assert list(filter(offers_to, [HERE, ELSEWHERE])) == expected
    told = ["by RDMA", "by TCP, through pinned host", "every peer goes through"][len(offered_to)]
    assert told in describe_routes("cuda")


@pytest.mark.parametrize(("senders", "to_host"), [({}, True), (OLDER, False)])
def test_only_a_sender_with_the_feature_writes_to_host_staging(senders, to_host):
    world = World(senders=senders, through_host=["receiver"])
    world.move("t", ENGINES[0], 12)
    assert world.state.peers.by_number[0].to_host == to_host


@pytest.mark.parametrize("sides", [("sender",), ("receiver",), ("sender", "receiver")])
def test_every_byte_arrives_in_stripes(pair, device, monkeypatch, caplog, sides):
    monkeypatch.setattr(host_agents, "MIN_STRIPE_BYTES", 1000)
    caplog.set_level(logging.INFO, "altkv")
    options = {side: forced(device) for side in sides}
    both = pair({}, {"layout": "NHD", "block_size": 6}, tokens=501, device=device, **options)
    both.move()
    assert ("through host memory" in caplog.text) == ("receiver" in sides)
    assert host_threads() == host_agents.CONNECTIONS * (2 if "receiver" in sides else 1)
    for endpoint in both.senders + both.receivers:
        endpoint.close()
    assert not host_threads()


def test_every_backend_uses_host_staging(pair, target):
    sender, receiver = (forced(target.device) | {"backend": target.backend} for _ in range(2))
    pair({}, {"layout": "NHD"}, device=target.device, sender=sender, receiver=receiver).move()


@pytest.mark.parametrize("side", ["sender", "receiver"])
def test_no_room_for_host_staging_fails_the_request_and_not_the_endpoint(pair, monkeypatch, side):
    both = pair(**{side: forced("cpu")})
    with monkeypatch.context() as patch:
        patch.setattr(staging, "pinned_bytes", lambda size, device: pinned_bytes(1 << 62, device))
        both.offer("t")
        assert "could not pin" in str(both.receive("t")[0].exception(WAIT))
    # A connection that was refused is kept until the receiver's next tick.
    wait_for(lambda: not both.receivers[0]._state.peers.in_use, "the connection to end")
    both.move()


def test_bit_flipped_in_host_staging_is_caught(pair, device):
    both = pair(device=device, sender=forced(device), receiver=forced(device))
    both.move()
    both.senders[0].faults.once("write", faults.flip_a_bit)
    both.offer("t")
    assert both.receive("t")[0].exception(WAIT).cause == "checksum"


@pytest.mark.gpu
@pytest.mark.parametrize(("transports", "threads"), [("tcp,cuda_copy", 8), (None, 0)])
def test_gpus_choose_host_staging_only_for_tcp(pair, monkeypatch, transports, threads):
    monkeypatch.setenv("UCX_TLS", transports or "all")
    pair({}, {"layout": "NHD"}, tokens=501, device="cuda").move()
    assert host_threads() == threads
