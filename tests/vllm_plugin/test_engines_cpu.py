"""Real vLLM engines on the CPU platform, and a real router in front of them.

Engines are slow to start, so these tests share them. The last ones replace the prefill engine.
"""

import contextlib
import json
import os
import re
import secrets
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import altkv
from altkv.deploy.models import find_model
from altkv.deploy.sides import parse_side
from altkv.harness.engine import Engine, stop_all, wait_until_ready
from altkv.harness.router import hand_over
from altkv.harness.small_engines import small_arguments, small_environment
from altkv.transfer.control.auth import Admission
from altkv.transfer.engine.tickets import SignedTicket, write_params
from models import greedy_tokens
from serving import (
    assert_blocks_are_freed,
    at_once,
    frozen,
    impatient_client,
    kill,
    metric,
    received,
    start_router,
    wait_for,
)

pytestmark = pytest.mark.slow

MODEL = "distilbert/distilgpt2"
TOKEN_BYTES = 6 * 2 * 12 * 64 * 4
PROMPT = (
    "The lighthouse keeper climbed the stairs every evening at six, trimmed the wick, and wrote "
    "the weather in a green ledger. His sister Margaret sent oranges from Lisbon twice a year, "
    "and he kept the crates to store driftwood. In the winter of the great storm, a fishing boat "
    "called the Petrel ran onto the northern rocks, and he rowed out alone with a rope, a lantern "
    "and a flask of coffee. When the newspapers asked him about it afterwards, he said that"
)


GREEDY = {"temperature": 0, "return_token_ids": True, "max_tokens": 12}
SECRET = secrets.token_hex(16)


def start(folder, name, shape, role, policy, *flags, tokens=1024, env=None, port=0, **settings):
    model = find_model(MODEL)
    side = parse_side("decode", shape, model)
    connector = {
        "kv_connector": "AltKVConnector",
        "kv_connector_module_path": "spoiling_connector",
        "kv_role": role,
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": settings | {"allowed_peers": ["127.0.0.0/8"]},
    }
    arguments = small_arguments(side, tokens)
    arguments += [*flags, "--kv-transfer-config", json.dumps(connector)]
    env = small_environment(side, None) | (env or {})
    paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    env |= {"PYTHONPATH": os.pathsep.join(paths), "SPOIL_FLAG": str(folder / "spoil")}
    env |= {"ALTKV_SECRET": SECRET, "VLLM_LOG_STATS_INTERVAL": "3"}
    return Engine(name, MODEL, arguments, env, folder / f"{name}.log", port)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """`small` has room for two prompts, but not for the tokens that follow them."""
    folder, servers = tmp_path_factory.mktemp("engines"), []
    try:
        chunked = ["--max-num-batched-tokens", "64"]
        servers.append(
            start(folder, "prefill", "tp=2,layout=NHD,block=32", "kv_both", "fail", *chunked)
        )
        shape, role = "tp=3,layout=HND,block=16", ("kv_consumer", "recompute")
        servers.append(start(folder, "decode", shape, *role, staging_bytes=1 << 20))
        prompt, expected = greedy_tokens(MODEL, PROMPT, 12)
        shape, tokens = "layout=BLNHC,block=4", 2 * len(prompt)
        servers.append(start(folder, "small", shape, *role, "--async-scheduling", tokens=tokens))
        wait_until_ready(servers, lambda message: None)
        servers.append(start_router(folder / "router.log", servers[0], servers[1:]))
        yield SimpleNamespace(
            **{server.name: server for server in servers},
            servers=servers,
            folder=folder,
            prompt=prompt,
            expected=expected,
        )
    finally:
        stop_all(servers)


def body_of(site, **changes):
    """A new cache salt keeps every prefix cache out of it."""
    return GREEDY | {"prompt": site.prompt, "cache_salt": secrets.token_hex()} | changes


def tokens_of(response):
    return response["choices"][0]["token_ids"]


def complete(site, decode=None, **changes):
    response = hand_over(site.prefill, decode or site.decode, **body_of(site, **changes))
    return tokens_of(response), received(response)


def prefilled(site, **changes):
    """A request as a router would send it to decode."""
    body = body_of(site, **changes)
    first = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    return body | {
        "kv_transfer_params": site.prefill.complete(**body | first)["kv_transfer_params"]
    }


@contextlib.contextmanager
def counting(engine, name, by, **labels):
    before = metric(engine, name, **labels)
    yield
    wait_for(lambda: metric(engine, name, **labels) >= before + by, f"{name} {labels} to rise")
    assert metric(engine, name, **labels) == before + by


def failing(engine, cause, by=1):
    return counting(engine, "altkv_failures_total", by, direction="receive", cause=cause)


@contextlib.contextmanager
def spoiling(site, how):
    (site.folder / "spoil").write_text(how)
    try:
        yield
    finally:
        (site.folder / "spoil").unlink()


def test_same_tokens_as_transformers_and_the_figures_to_show_for_it(site):
    assert len(site.prompt) > 3 * 32
    size = len(site.prompt) * TOKEN_BYTES
    with (
        counting(site.prefill, "altkv_bytes_total", size, direction="send"),
        counting(site.decode, "altkv_bytes_total", size, direction="receive"),
        counting(site.decode, "altkv_receive_seconds_count", 1),
    ):
        assert complete(site) == (site.expected, size)
    assert_blocks_are_freed(site.prefill)
    assert metric(site.decode, "altkv_staging_bytes", default=None, rank="2") == 0

    # vLLM leaves its line out after an interval in which the engine made no token.
    def logged():
        complete(site, max_tokens=2)
        line = r"KV Transfer metrics: received requests=(\d+), received MB=(\S+), mean ms="
        found = re.findall(line, site.decode.log.read_text())
        return any(megabytes == f"{int(count) * size / 1e6:.1f}" for count, megabytes in found)

    wait_for(logged, "the line in decode's log")
    log = site.decode.log.read_text()
    assert "heads 4 to 5 of 6 layers go from rank 0 of 2 (LBNHC, block 32) to rank 1 of 3" in log
    assert log.count("first transfer from") == 4
    assert SECRET not in log


def test_spoiled_bytes_change_the_output_unless_the_checksum_sees_them(site):
    with spoiling(site, "behind the checksum's back"):
        assert complete(site, max_tokens=4)[0] != site.expected[:4]
    with spoiling(site, "in flight"), failing(site.decode, "checksum"):
        assert tokens_of(site.decode.complete(**prefilled(site, max_tokens=4))) == site.expected[:4]


def test_example_of_a_router(site):
    script = Path(__file__).parents[2] / "examples" / "route_request.py"
    command = [sys.executable, script, site.prefill.url, site.small.url, "Paris is"]
    printed = subprocess.check_output(command, text=True, env=os.environ | {"no_proxy": "*"})
    assert printed.endswith(f"\n{2 * TOKEN_BYTES} bytes transferred\n")


def test_decode_does_not_wait_for_prefills_next_step(site):
    with spoiling(site, "long step"):
        assert complete(site, max_tokens=2) == (site.expected[:2], len(site.prompt) * TOKEN_BYTES)
    assert_blocks_are_freed(site.prefill)


def test_prefix_hits_on_both_sides_move_only_the_rest(site):
    complete(site, cache_salt="shared", max_tokens=1)
    rest = (len(site.prompt) - 1) % 16 + 1
    with counting(site.prefill, "prefix_cache_hits_total", (len(site.prompt) - 1) // 32 * 32):
        answer = complete(site, cache_salt="shared", max_tokens=4)
    assert answer == (site.expected[:4], rest * TOKEN_BYTES)


def test_requests_that_are_preempted_or_wait_for_blocks(site):
    bodies = [prefilled(site) for _ in range(3)]
    responses = at_once(lambda body: site.small.complete(**body), bodies)
    assert [tokens_of(response) for response in responses] == [site.expected] * 3
    sizes = {received(response) for response in responses}
    assert sizes == {len(site.prompt) * TOKEN_BYTES}
    assert metric(site.small, "num_preemptions_total") > 0
    assert_blocks_are_freed(site.prefill, site.small)


def test_four_samples_take_one_transfer(site):
    # vLLM refuses n > 1 at temperature 0, and this one is as good as greedy.
    sampled = {"n": 4, "temperature": 0.01, "top_k": 1, "max_tokens": 2}
    with counting(site.small, "altkv_bytes_total", len(site.prompt) * TOKEN_BYTES):
        response = site.small.complete(**prefilled(site, **sampled))
    assert [choice["token_ids"] for choice in response["choices"]] == [site.expected[:2]] * 4
    assert_blocks_are_freed(site.prefill, site.small)


def test_ticket_for_another_prompt_or_salt_fails_and_nothing_is_cached(site):
    """The prefill engine has both roles, and the policy `fail`."""
    for change in [{"prompt": [13, *site.prompt[1:]]}, {"cache_salt": "another"}]:
        body = prefilled(site, max_tokens=1) | change
        with failing(site.prefill, "ticket"), pytest.raises(altkv.TransferError, match="Error 500"):
            site.prefill.complete(**body)
        with counting(site.prefill, "prefix_cache_hits_total", 0):
            site.prefill.complete(**body | {"kv_transfer_params": None})
    assert "for another prompt" in site.prefill.log.read_text()
    assert_blocks_are_freed(site.prefill)


def test_client_cannot_choose_where_decode_connects(site):
    body = prefilled(site, max_tokens=1)
    good = body.pop("kv_transfer_params")
    with socket.create_server(("127.0.0.1", 0)) as elsewhere:
        elsewhere.setblocking(False)
        forged = good["altkv"] | {"senders": [f"127.0.0.1:{elsewhere.getsockname()[1]}"]}
        for entry, cause in [(forged, "denied"), ([7], "refused")]:
            body["cache_salt"] += "x"
            with failing(site.small, cause):
                answer = site.small.complete(**body, kv_transfer_params=good | {"altkv": entry})
            assert tokens_of(answer) == site.expected[:1]
        with pytest.raises(BlockingIOError):
            elsewhere.accept()

    with pytest.raises(altkv.AltKVError, match="refused the request"):
        site.decode.complete(**body | {"max_tokens": 10**6}, kv_transfer_params=good)
    assert_blocks_are_freed(site.prefill)


def test_client_that_disconnects_in_mid_transfer(site):
    body = prefilled(site)
    with frozen(site.prefill):
        with failing(site.decode, "aborted"), impatient_client(site.decode, body):
            wait_for(lambda: metric(site.decode, "kv_cache_usage_perc"), "the transfer to start")
        assert_blocks_are_freed(site.decode)
    assert_blocks_are_freed(site.prefill)


def test_everything_listens_on_loopback_only(site):
    processes = psutil.Process().children(recursive=True)
    listening = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"}
    assert listening == {"127.0.0.1"}


def test_through_a_router_while_prefill_is_killed_and_restarted(site, request):
    decodes = site.decode, site.small
    prompts = [site.prompt[:length] for length in (40, 64, 65, 90)]
    alone = body_of(site, prompt=prompts, max_tokens=4)
    expected = [choice["token_ids"] for choice in site.prefill.complete(**alone)["choices"]]

    def serve_all():
        body = body_of(site, max_tokens=4)
        return at_once(lambda p: tokens_of(site.router.complete(**body | {"prompt": p})), prompts)

    def assert_served_by_transfers():
        with contextlib.ExitStack() as stack:
            for decode in decodes:
                stack.enter_context(counting(decode, "altkv_receive_seconds_count", 2))
            assert serve_all() == expected

    assert_served_by_transfers()
    assert_blocks_are_freed(site.prefill, *decodes)

    with (
        failing(site.decode, "disconnected", 2),
        failing(site.small, "disconnected", 2),
        ThreadPoolExecutor(1) as pool,
    ):
        with frozen(*decodes):
            with counting(site.prefill, "request_success_total", len(prompts)):
                answers = pool.submit(serve_all)
            kill(site.prefill)
        assert answers.result() == expected

    request.getfixturevalue("restarted")
    wait_for(site.router.has_every_worker, "the router to find the new engine")
    assert_served_by_transfers()


@pytest.fixture(scope="module")
def restarted(site):
    """Prefill in another shape, as two data-parallel engines. Gives their first port."""
    kill(site.prefill)
    taken = {connection.laddr.port for connection in psutil.net_connections()}
    first = next(port for port in range(15600, 20000) if not {port, port + 1} & taken)
    shape = "layout=HND", "kv_producer", "fail", "--data-parallel-size=2", "--api-server-count=1"
    options = {"env": {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(first)}, "port": site.prefill.port}
    site.prefill = start(site.folder, "restarted", *shape, **options, lease_seconds=5)
    site.servers.append(site.prefill)
    wait_until_ready([site.prefill], lambda message: None)
    return first


def test_lease_is_renewed_while_a_request_waits_for_blocks(site, restarted):
    """A request that waits on a silent sender takes the blocks, until its client hangs up."""
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor(1) as pool:
        senders = [f"127.0.0.1:{silent.getsockname()[1]}"]
        params = write_params(
            SignedTicket("t", senders, 2 * len(site.prompt)), Admission(SECRET, None)
        )
        hog = body_of(site, prompt=site.prompt * 2, max_tokens=1, kv_transfer_params=params)
        with impatient_client(site.small, hog):
            wait_for(lambda: metric(site.small, "kv_cache_usage_perc"), "the blocks to be taken")
            with counting(site.prefill, "altkv_failures_total", 1, cause="expired"):
                body = prefilled(site, max_tokens=1)
                waiting = pool.submit(lambda: site.small.complete(**body))
                prefilled(site)  # a later lease that nobody renews
            assert not waiting.done()
        assert received(waiting.result()) > 0


def test_data_parallel_producers_listen_on_consecutive_ports_and_do_not_receive(site, restarted):
    listening = {c.laddr.port for c in psutil.net_connections() if c.status == "LISTEN"}
    assert {restarted, restarted + 1} <= listening
    with pytest.raises(altkv.TransferError, match="this engine is a kv_producer"):
        site.prefill.complete(**prefilled(site))
