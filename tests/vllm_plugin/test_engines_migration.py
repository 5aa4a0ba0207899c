"""From NixlConnector to altkv and back, by the manual's steps, in real engines on the CPU platform.

The engines that a step retires keep running, and are the ones that the way back returns to.
"""

import contextlib
import json
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import pytest

from altkv.errors import TransferError
from altkv.harness.engine import reserve_port, wait_until_ready
from altkv.harness.router import hand_over
from models import save_model
from serving import (
    assert_blocks_are_freed,
    failing,
    greedy,
    metric,
    running,
    send,
    start_router,
    start_tiny,
    tokens_of,
    wait_for,
)

pytestmark = pytest.mark.long

MANUAL = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text()
STEPS = [
    (kind.lower(), json.loads(config))
    for kind, config in re.findall(r"\d\. \*\*(\w+)\*\*.*?```json(.*?)```", MANUAL, re.S)
]
NIXL = {"kv_connector": "NixlConnector"}
PROMPTS = [random.Random(seed).choices(range(500), k=20 + 17 * seed) for seed in range(2)]
ALTKV_LOADS, NIXL_LOADS = "altkv_receive_seconds_count", "nixl_bytes_transferred_count"


def with_both_roles(config):
    return json.loads(json.dumps(config).replace("kv_consumer", "kv_both"))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("migration")
    model = save_model("two-layers", folder / "model")
    # NixlConnector's leases must outlast the wait for blocks, so that only a release frees them.
    lease = {"kv_connector_extra_config": {"kv_lease_duration": 3600}}
    configs = {
        "prefill": NIXL | {"kv_role": "kv_producer"} | lease,
        "decode": NIXL | {"kv_role": "kv_consumer"},
        **{f"step-{number}": config for number, (_, config) in enumerate(STEPS, 1)},
        "both": with_both_roles(STEPS[0][1]),
    }
    with running() as servers, contextlib.ExitStack() as ports:
        for name, config in configs.items():
            port = ports.enter_context(reserve_port()).getsockname()[1]
            env = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(port)}
            servers.append(start_tiny(folder, name, model, config, env=env))
        wait_until_ready(servers, lambda message: None)
        engines = dict(zip(configs, servers, strict=True))
        decode = engines["decode"]
        expected = [tokens_of(decode.complete(**request(prompt))) for prompt in PROMPTS]
        assert expected[0] != expected[1]
        yield SimpleNamespace(folder=folder, servers=servers, engines=engines, expected=expected)


def request(prompt):
    return greedy(prompt, max_tokens=3, ignore_eos=True)


class Traffic:
    """A client for each prompt, which asks `router` again as soon as it has checked an answer."""

    def __init__(self, router, expected, pool):
        self.router = router
        self.answered = [0] * len(PROMPTS)
        self.stopped = threading.Event()
        self.clients = [pool.submit(self._ask, *client) for client in enumerate(expected)]

    def _ask(self, index, expected):
        while not self.stopped.is_set():
            assert tokens_of(self.router.complete(**request(PROMPTS[index]))) == expected
            self.answered[index] += 1
            self.stopped.wait(0.2)  # which leaves the cores to a router that is starting

    def wait_until(self, condition, what):
        def holds():
            for client in self.clients:
                if client.done():
                    client.result()
            return condition()

        wait_for(holds, what)

    def wait_for_requests_under_way(self):
        before = list(self.answered)
        self.wait_until(lambda: all(map(int.__gt__, self.answered, before)), "answers")


def route_to(site, fleet):
    first, *others = fleet["prefill"]
    flags = ["--disable-retries", *(f"--prefill={engine.url}" for engine in others)]
    log = site.folder / f"router-{len(site.servers)}.log"
    site.servers.append(start_router(log, first, fleet["decode"], *flags))
    return site.servers[-1]


def replace(site, traffic, fleet, kind, new):
    """Do what the manual says under "Replacing an engine"."""
    (old,) = fleet[kind]
    fleet[kind].append(new)
    served = metric(new, "request_success_total")
    old_router, traffic.router = traffic.router, route_to(site, fleet)
    traffic.wait_for_requests_under_way()
    old_router.begin_stop()
    traffic.wait_until(lambda: metric(new, "request_success_total") > served, f"{new.name}'s turn")

    fleet[kind].remove(old)
    send(traffic.router, "DELETE", f"/workers/{quote(old.url, safe='')}")
    traffic.wait_for_requests_under_way()
    assert_blocks_are_freed(old)
    served = metric(old, "request_success_total")
    traffic.wait_for_requests_under_way()
    assert metric(old, "request_success_total") == served
    return old


def test_a_fleet_moves_to_altkv_and_back_under_steady_requests(site):
    assert [kind for kind, _ in STEPS] == ["decode", "prefill", "decode", "prefill"]
    engines = site.engines
    fleet = {kind: [engines[kind]] for kind in ("prefill", "decode")}
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        traffic = Traffic(route_to(site, fleet), site.expected, pool)
        try:
            traffic.wait_for_requests_under_way()
            retired = [
                (kind, replace(site, traffic, fleet, kind, engines[f"step-{number}"]))
                for number, (kind, _) in enumerate(STEPS, 1)
            ]
            for kind, engine in reversed(retired):
                replace(site, traffic, fleet, kind, engine)
        finally:
            traffic.stopped.set()
    for client in traffic.clients:
        client.result()
    assert_blocks_are_freed(*engines.values())

    # Every request was loaded, and each load was counted by the connector that made it, once.
    def count(name, *which):
        return sum(metric(engines[one], name) for one in which)

    by_nixl = count("request_success_total", "prefill")
    by_altkv = count("request_success_total", "step-2", "step-4")
    assert by_nixl + by_altkv == sum(traffic.answered)
    wait_for(lambda: count(NIXL_LOADS, "decode", "step-1") == by_nixl, "NixlConnector's count")
    assert count(ALTKV_LOADS, "step-1", "step-3") == by_altkv
    assert count(ALTKV_LOADS, "step-1") > 0 < count(NIXL_LOADS, "step-1")
    assert count("altkv_failures_total", *engines) == 0


def test_an_engine_with_both_roles_sends_by_altkv_and_receives_by_either(site):
    both, decode = site.engines["both"], site.engines["step-1"]
    assert tokens_of(hand_over(both, decode, **request(PROMPTS[0]))) == site.expected[0]

    body = request(PROMPTS[1])
    asked = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    params = site.engines["prefill"].complete(**body | asked)["kv_transfer_params"]
    assert tokens_of(both.complete(**body, kv_transfer_params=params)) == site.expected[1]
    wait_for(lambda: metric(both, NIXL_LOADS) == 1, "NixlConnector's count")
    assert metric(both, ALTKV_LOADS) == 0
    assert_blocks_are_freed(*site.engines.values())


def test_a_request_that_names_no_prefill_fails_alone(site):
    """It would fail an assertion in NixlConnector, and stop the engine."""
    decode = site.engines["step-1"]
    with failing(decode, "refused"), pytest.raises(TransferError, match="500"):
        decode.complete(**request(PROMPTS[0]), kv_transfer_params={"do_remote_prefill": True})
    assert tokens_of(decode.complete(**request(PROMPTS[0]))) == site.expected[0]
