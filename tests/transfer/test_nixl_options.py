"""NIXL's backends, and their settings."""

import threading

import psutil
import pytest
import torch

import altkv
from altkv.transfer.data import options
from altkv.transfer.data.memory import StagingMemory
from altkv.transfer.data.routes import HostRoutes
from altkv.transfer.protocol.links import Address
from serving import free_ports


def test_a_backend_that_is_not_installed_is_refused_with_those_that_are():
    with pytest.raises(altkv.AltKVError, match=r"'ucx' is not installed. Those that are: .*POSIX"):
        altkv.NixlOptions(["ucx"])


@pytest.mark.parametrize(
    ("backend", "reason"),
    [("POSIX", "reaches storage"), ("GPUNETIO", "never reports"), ("LIBFABRIC", "no EFA device")],
)
def test_a_backend_whose_writes_could_land_late_is_refused(backend, reason, tmp_path, monkeypatch):
    monkeypatch.setattr(options, "EFA_DEVICES", tmp_path)
    with pytest.raises(altkv.AltKVError, match=reason):
        altkv.NixlOptions(["UCX", backend])


def test_libfabric_needs_the_checksum_and_no_host_staging(pair, tmp_path, monkeypatch):
    monkeypatch.setattr(options, "EFA_DEVICES", tmp_path)
    (tmp_path / "0000:10:1b.0").touch()
    with pytest.raises(altkv.AltKVError, match="leave the checksum on"):
        pair(sender={"nixl": altkv.NixlOptions(["LIBFABRIC"]), "checksum": False})
    monkeypatch.setenv("UCX_TLS", "tcp")
    for libfabric in (False, True):
        routes = HostRoutes(on_gpu=True, forced=False, libfabric=libfabric)
        assert routes.offers_to(Address("192.0.2.1", 1)) != libfabric


@pytest.mark.parametrize(
    "given",
    [
        {"backends": "UCX"},
        {"backends": []},
        {"ucx_params": {"num_workers": 2}},
        {"ucx_params": {"num_threads": "4"}},
        {"host_threads": 0},
    ],
    ids=str,
)
def test_bad_options(given):
    with pytest.raises(altkv.AltKVError):
        altkv.NixlOptions(**given)


def test_parameters_reach_ucx(pair):
    first = free_ports(2)
    config = f"TCP_PORT_RANGE={first}-{first + 1}"
    given = {"nixl": altkv.NixlOptions(ucx_params={"engine_config": config})}
    assert pair(sender=given, receiver=given).move()
    listening = {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}
    assert {("127.0.0.1", first), ("127.0.0.1", first + 1)} <= listening


def test_two_sides_may_differ_in_their_threads(pair):
    def side(threads):
        staging = StagingMemory(torch.device("cpu"), 1 << 16, through_host=True)
        return {"nixl": altkv.NixlOptions(host_threads=threads), "staging_bytes": staging}

    assert pair(sender=side(1), receiver=side(2)).move()
    assert sum(thread.name == "altkv-host-staging" for thread in threading.enumerate()) == 3
