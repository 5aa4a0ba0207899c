"""The ports and the address on which an engine's ranks listen."""

import pytest

import altkv
from altkv.transfer.engine import listening
from altkv.transfer.engine.listening import PortRun, advertised_host
from altkv.transfer.protocol.links import Address

NAMES = {"prefill": "192.0.2.1", "debian": "127.0.1.1", "head": "192.0.2.9"}
OWN = {"192.0.2.1", "2001:db8::1", "127.0.1.1"}


@pytest.fixture(autouse=True)
def host(monkeypatch):
    """One with those addresses, which looks no name up."""
    monkeypatch.setattr(listening, "resolve", lambda name, _: Address(NAMES.get(name, name), 0))
    monkeypatch.setattr(listening, "_is_local", lambda address: address.ip in OWN)


@pytest.mark.parametrize("has_directory", [False, True])
def test_replicas_fill_one_run_of_ports(has_directory):
    run = PortRun(5700, ranks=4, has_directory=has_directory)
    ports = []
    for replica in range(3):
        ports += [run.rank_port(replica, rank) for rank in range(4)]
        ports += [run.directory_port(replica)] if has_directory else []
    assert ports == list(range(5700, 5700 + 3 * (4 + has_directory)))


def test_a_run_past_the_last_port_is_refused_on_every_rank():
    with pytest.raises(altkv.AltKVError, match="would need port 65536"):
        PortRun(65534, ranks=2, has_directory=True).rank_port(0, 0)


@pytest.mark.parametrize(
    ("given", "spans_nodes", "expected"),
    [
        ("localhost", False, "localhost"),
        ("0.0.0.0", False, "192.0.2.1"),
        ("::", False, "192.0.2.1"),
        ("prefill", False, "192.0.2.1"),
        ("[2001:db8::1]", False, "2001:db8::1"),
        ("head", True, "192.0.2.1"),  # Ray copies the first node's variables to the others
    ],
)
def test_the_address_that_is_advertised(given, spans_nodes, expected):
    assert advertised_host(given, "HOST", lambda: "192.0.2.1", spans_nodes=spans_nodes) == expected


@pytest.mark.parametrize(
    ("given", "spans_nodes", "problem"),
    [
        ("0.0.0.0", False, "no other was found"),
        ("head", False, "not an address of this host"),
        ("fe80::1", False, "link-local"),
        ("127.0.0.1", True, "spans nodes"),
        ("debian", True, "no other host can reach"),
    ],
)
def test_an_address_that_no_peer_could_reach_is_refused(given, spans_nodes, problem):
    with pytest.raises(altkv.AltKVError, match=f"{problem}.*set HOST to"):
        advertised_host(given, "HOST", lambda: "0.0.0.0", spans_nodes=spans_nodes)


def test_a_name_for_loopback_gets_a_warning(caplog):
    assert advertised_host("debian", "HOST", str, spans_nodes=False) == "127.0.1.1"
    assert "if decode is on another host, set HOST" in caplog.text


def test_a_transfer_from_an_ipv6_address(pair):
    ranks = pair(sender={"host": "::1", "secret": "s" * 16}, receiver={"secret": "s" * 16})
    assert ranks.addresses[0].startswith("[::1]:")
    assert ranks.move()
