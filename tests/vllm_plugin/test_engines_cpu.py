"""Real vLLM engines on the CPU platform.

Engines are slow to start, so these tests share them. Each leaves them running, with no block held.
"""

import contextlib
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import altkv
from altkv.harness.engine import wait_until_ready
from altkv.harness.router import hand_over
from altkv.transfer.control.auth import Admission
from altkv.transfer.engine.tickets import SignedTicket, write_params
from models import greedy_tokens
from serving import (
    GPT2,
    SECRET,
    STORY,
    assert_blocks_are_freed,
    at_once,
    counting,
    failing,
    frozen,
    greedy,
    impatient_client,
    metric,
    received,
    running,
    start_gpt2,
    tokens_of,
    wait_for,
)

pytestmark = pytest.mark.slow

TOKEN_BYTES = 6 * 2 * 12 * 64 * 4  # layers, K and V, heads, channels, bytes


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """`prefill` and `decode` have both roles, and `decode` alone schedules synchronously.

    `small` has room for two prompts, but not for the tokens that follow them.
    """
    folder = tmp_path_factory.mktemp("engines")
    prompt, expected = greedy_tokens(GPT2, STORY, 12)
    with running() as servers:
        prefill = start_gpt2(
            folder,
            "prefill",
            "tp=2,layout=NHD,block=32",
            role="kv_both",
            policy="fail",
            flags=["--max-num-batched-tokens", "64"],
        )
        servers.append(prefill)
        decode = start_gpt2(
            folder,
            "decode",
            "tp=3,layout=HND,block=16",
            role="kv_both",
            flags=["--no-async-scheduling"],
            settings={"staging_bytes": 2 << 20, "lease_seconds": 5},
        )
        servers.append(decode)
        small = start_gpt2(
            folder, "small", "layout=BLNHC,block=4", role="kv_consumer", tokens=2 * len(prompt)
        )
        servers.append(small)
        wait_until_ready(servers, lambda message: None)
        yield SimpleNamespace(
            prefill=prefill,
            decode=decode,
            small=small,
            folder=folder,
            prompt=prompt,
            expected=expected,
        )


def body_of(site, **changes):
    return greedy(site.prompt, max_tokens=12) | changes


def complete(site, decode=None, **changes):
    response = hand_over(site.prefill, decode or site.decode, **body_of(site, **changes))
    return tokens_of(response), received(response)


def prefilled(site, prefill=None, **changes):
    """A request as a router would send it to decode."""
    body = body_of(site, **changes)
    first = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    response = (prefill or site.prefill).complete(**body | first)
    return body | {"kv_transfer_params": response["kv_transfer_params"]}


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
        figures = re.findall(line, site.decode.log.read_text())
        return any(megabytes == f"{int(count) * size / 1e6:.1f}" for count, megabytes in figures)

    wait_for(logged, "the line in decode's log")
    log = site.decode.log.read_text()
    assert "heads 4 to 5 of 6 layers go from rank 0 of 2 (LBNHC, block 32) to rank 1 of 3" in log
    assert log.count("first transfer from") == 4
    assert SECRET not in log


def test_scheduling_is_async_unless_it_is_turned_off(site):
    """Only then does vLLM schedule a request's next step before its last token has come back."""
    for engine, is_async in [(site.prefill, True), (site.small, True), (site.decode, False)]:
        assert tokens_of(engine.complete(**body_of(site, max_tokens=3))) == site.expected[:3]
        assert ("scheduled ahead of its last token" in engine.log.read_text()) == is_async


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
    processes = [*site.prefill.processes(), *site.decode.processes(), *site.small.processes()]
    listening = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"}
    assert listening == {"127.0.0.1"}


def test_lease_is_renewed_while_a_request_waits_for_blocks(site):
    """A request that waits on a silent sender takes the blocks, until its client hangs up.

    Here `decode` prefills, as its leases are short.
    """
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor(1) as pool:
        senders = [f"127.0.0.1:{silent.getsockname()[1]}"]
        params = write_params(
            SignedTicket("t", senders, 2 * len(site.prompt)), Admission(SECRET, None)
        )
        hog = body_of(site, prompt=site.prompt * 2, max_tokens=1, kv_transfer_params=params)
        with impatient_client(site.small, hog):
            wait_for(lambda: metric(site.small, "kv_cache_usage_perc"), "the blocks to be taken")
            with counting(site.decode, "altkv_failures_total", 1, cause="expired"):
                body = prefilled(site, site.decode, max_tokens=1)
                waiting = pool.submit(lambda: site.small.complete(**body))
                prefilled(site, site.decode)  # a later lease that nobody renews
            assert not waiting.done()
        assert received(waiting.result()) > 0
