"""Real engines at TP 2 on two hosts, which are network namespaces, with a secret and push mode."""

import http.client
import json
import signal
import socket
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from namespaces import HOSTS, linked_hosts

from altkv.harness.engine import CPU_ENVIRONMENT, wait_until_ready
from altkv.harness.router import hand_over
from forked_engines import ForkedEngine
from models import save_model
from serving import (
    SECRET,
    greedy,
    metric,
    push,
    push_identity,
    python_path,
    received,
    running,
    send_signal,
    tokens_of,
    wait_for,
)

pytestmark = pytest.mark.long

FIRST_PORT = 5700
UCX_PORTS = range(5800, 5824)  # as many as the manual says for two ranks
PROMPT = [3 + 7 * number % 400 for number in range(70)]
LISTEN = "0A"


class RemoteEngine(ForkedEngine):
    """Its HTTP is on a socket file, which this process can reach from outside."""

    def __init__(self, name, host_pid, model, arguments, env, folder):
        self.host_pid = host_pid
        self._socket_file = str(folder / f"{name}.sock")
        arguments = [*arguments, "--uds", self._socket_file]
        through = ["namespaces", str(host_pid)]
        super().__init__(name, model, arguments, env, folder / f"{name}.log", through=through)

    def connection(self, timeout):
        connection = http.client.HTTPConnection("localhost", timeout=timeout)
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(timeout)
        try:
            connection.sock.connect(self._socket_file)
        except OSError:
            connection.close()
            raise
        return connection

    def sockets(self):
        """The state and the two ports of each TCP socket of its host that is not on loopback."""
        for table in ("tcp", "tcp6"):
            for line in Path(f"/proc/{self.host_pid}/net/{table}").read_text().splitlines()[1:]:
                _, own, far, state, *_ = line.split()
                if not own.split(":")[0].endswith(("7F", "01000000")):
                    yield state, int(own[-4:], 16), int(far[-4:], 16)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    model = save_model("two-heads", folder / "model")
    sides = {
        "prefill": ("kv_producer", "HND", 32, "0.0.0.0"),
        "decode": ("kv_consumer", "NHD", 16, HOSTS["decode"]),
    }
    with linked_hosts() as pids, running() as engines:
        for name, (role, layout, block_size, host) in sides.items():
            settings = {"staging_bytes": 1 << 22, "allowed_peers": ["192.0.2.0/24"]}
            settings |= {"first_port": FIRST_PORT, "transfer_mode": "push"}
            connector = {"kv_connector": "AltKVConnector", "kv_role": role}
            flags = f"--tensor-parallel-size 2 --block-size {block_size} --dtype float32"
            flags += " --max-model-len 256 --kv-cache-memory-bytes 4194304 --max-num-seqs 4"
            flags += " --enforce-eager --shutdown-timeout 100 --kv-transfer-config"
            config = json.dumps(connector | {"kv_connector_extra_config": settings})
            env = CPU_ENVIRONMENT | {
                "OMP_NUM_THREADS": "1",
                "PYTHONPATH": python_path(Path(__file__).parents[1]),
                "VLLM_KV_CACHE_LAYOUT": layout,
                "ALTKV_SECRET": SECRET,
                "VLLM_HOST_IP": HOSTS[name],
                "VLLM_NIXL_SIDE_CHANNEL_HOST": host,
                "UCX_TLS": "tcp",  # or UCX would find that the two share their memory
                "UCX_NET_DEVICES": name,
                "UCX_TCP_PORT_RANGE": f"{UCX_PORTS[0]}-{UCX_PORTS[-1]}",
            }
            arguments = [*flags.split(), config]
            engines.append(RemoteEngine(name, pids[name], model, arguments, env, folder))
        wait_until_ready(engines, lambda message: None)
        prefill, decode = engines
        expected = tokens_of(decode.complete(**request()))
        assert len(set(expected)) > 1
        yield SimpleNamespace(prefill=prefill, decode=decode, expected=expected)


def request():
    return greedy(PROMPT, max_tokens=6, ignore_eos=True)


def assert_right(site, response):
    assert received(response) > 0
    assert tokens_of(response) == site.expected


def test_the_pair_gives_one_engines_tokens(site):
    prefill, decode = site.prefill, site.decode
    assert_right(site, hand_over(prefill, decode, **request()))
    assert_right(site, push(prefill, decode, push_identity(prefill, decode), request()))
    wait_for(lambda: metric(prefill, "altkv_after_prefill_seconds_count") == 3, "three streams")
    assert metric(prefill, "altkv_pinned_blocks", default=None) == 0
    assert metric(decode, "altkv_peers", state="connected", transport="tcp") == 4


def test_only_the_documented_ports_are_used(site):
    own_ports = {FIRST_PORT, FIRST_PORT + 1, FIRST_PORT + 2}
    for engine, expected in [(site.prefill, own_ports), (site.decode, set())]:
        sockets = list(engine.sockets())
        listening = {port for state, port, _ in sockets if state == LISTEN}
        assert listening - set(UCX_PORTS) == expected
        assert listening & set(UCX_PORTS)
        connections = [{own, far} for state, own, far in sockets if state != LISTEN]
        assert connections
        assert all(ports & {*own_ports, *UCX_PORTS} for ports in connections)


def test_on_sigterm_prefill_serves_its_leases_and_then_exits(site):
    prefill, decode = site.prefill, site.decode
    body = request()
    offer = prefill.complete(
        **body | {"max_tokens": 1}, kv_transfer_params={"do_remote_decode": True}
    )
    wait_for(lambda: metric(prefill, "altkv_pinned_blocks") == 3, "the stream's blocks")
    send_signal(prefill, signal.SIGTERM)
    wait_for(lambda: "start mode=drain" in prefill.log.read_text(), "the engine to drain")
    time.sleep(1)  # in which an engine with no lease would have left its loop
    assert "request processing complete" not in prefill.log.read_text()
    assert_right(site, decode.complete(**body, kv_transfer_params=offer["kv_transfer_params"]))
    wait_for(lambda: not prefill.processes(), "prefill to exit")
    assert "request processing complete" in prefill.log.read_text()
