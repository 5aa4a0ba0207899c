"""Push mode between real vLLM engines on the CPU platform, behind the real vllm-router.

The tests share their engines, and the last one replaces prefill.
"""

import contextlib
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from altkv.harness.engine import wait_until_ready
from serving import (
    answer,
    assert_blocks_are_freed,
    assert_same_answer,
    at_once,
    failing,
    free_ports,
    greedy,
    impatient_client,
    kill,
    metric,
    push_bodies,
    push_identity,
    received,
    running,
    scored,
    start_gpt2,
    start_router,
    tokens_of,
    wait_for,
)

pytestmark = pytest.mark.long

LAYERS = 6
LAYER_BYTES = 2 * 12 * 64 * 4  # of one token: K and V, heads, channels, bytes
TOKEN_BYTES = LAYERS * LAYER_BYTES
STEP = 288  # tokens, which is enough for a last step to go by bands
PROMPT_TOKENS = 2 * STEP - 3
PROMPT = random.Random(0).choices(range(1000, 5000), k=PROMPT_TOKENS)
SHORT = PROMPT[:40]
TOLERANCE = 1e-3
STALL_SECONDS = 20
PUSH = {"transfer_mode": "push"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Decode computes a prompt whose load fails, so each test also checks what it received."""
    folder = tmp_path_factory.mktemp("push")
    with running() as servers:
        prefill = start_gpt2(
            folder,
            "prefill",
            "pp=2,layout=NHD,block=32",
            role="kv_producer",
            flags=["--max-num-batched-tokens", str(STEP)],
            settings=PUSH | {"staging_bytes": 1 << 24},  # a stage's step is more than a chunk
        )
        servers.append(prefill)
        decode = start_gpt2(
            folder,
            "decode",
            "tp=2,layout=HND,block=16",
            role="kv_consumer",
            settings={"timeout_seconds": STALL_SECONDS * 0.75},
        )
        servers.append(decode)
        wait_until_ready(servers, lambda message: None)
        router = start_router(folder / "router.log", prefill, [decode])
        servers.append(router)
        site = SimpleNamespace(
            prefill=prefill, decode=decode, router=router, folder=folder, servers=servers
        )
        site.expected = answer(decode.complete(**scored(PROMPT, max_tokens=4)))
        site.expected_short = tokens_of(decode.complete(**greedy(SHORT, max_tokens=4)))
        # The router sends its first request to one engine after the other, and drops its ticket.
        assert serve_short(site) == len(SHORT) * TOKEN_BYTES
        yield site


def serve_short(site):
    response = site.router.complete(**greedy(SHORT, max_tokens=4))
    assert tokens_of(response) == site.expected_short
    return received(response)


def assert_right(site, response, tokens=PROMPT_TOKENS):
    assert received(response) == tokens * TOKEN_BYTES
    assert_same_answer(response, site.expected, TOLERANCE, "pushed")


@contextlib.contextmanager
def fault(site, name):
    (site.folder / "spoil").write_text(name)
    try:
        yield
    finally:
        (site.folder / "spoil").unlink()


@contextlib.contextmanager
def stalled(site):
    """Give a function that waits until decode has all of `PROMPT` that prefill has computed."""

    def unpacked():
        return sum(map(int, re.findall(r"unpacked (\d+) bytes", site.decode.log.read_text())))

    def wait_for_the_rest():
        expected = before + len(PROMPT) * TOKEN_BYTES - (len(PROMPT) - STEP) * LAYER_BYTES
        wait_for(lambda: unpacked() >= expected, "all but the last step's last layer")
        assert unpacked() == expected

    before = unpacked()
    with fault(site, "stall"):
        yield wait_for_the_rest


def test_decode_has_all_but_the_last_band_while_prefill_stalls(site):
    """The stall is longer than decode's timeout, and a second request waits behind it."""
    answered = metric(site.prefill, "request_success_total")
    with ThreadPoolExecutor(2) as pool, stalled(site) as wait_for_the_rest:
        streamed = pool.submit(site.router.complete, **scored(PROMPT, max_tokens=4))
        wait_for_the_rest()
        behind = pool.submit(serve_short, site)
        time.sleep(STALL_SECONDS)
        assert metric(site.prefill, "request_success_total") == answered
        assert not streamed.done()
        (site.folder / "spoil").write_text("")
    assert_right(site, streamed.result())
    assert behind.result() == len(SHORT) * TOKEN_BYTES
    assert_blocks_are_freed(site.prefill, site.decode)


def test_prefix_hits_on_either_side(site):
    body = scored(PROMPT, max_tokens=4)
    site.prefill.complete(**body | {"prompt": PROMPT[:130], "max_tokens": 1})
    site.decode.complete(**body | {"prompt": PROMPT[:50], "max_tokens": 1})
    hits = metric(site.prefill, "prefix_cache_hits_total")
    assert_right(site, site.router.complete(**body), tokens=len(PROMPT) - 48)
    assert metric(site.prefill, "prefix_cache_hits_total") == hits + 128


def test_samples_several_prompts_and_requests_that_share_a_step(site):
    response = site.router.complete(**greedy(SHORT, max_tokens=4, n=2, temperature=0.01, top_k=1))
    assert [choice["token_ids"] for choice in response["choices"]] == [site.expected_short] * 2
    before = metric(site.decode, "altkv_bytes_total", direction="receive")

    response = site.router.complete(**greedy([SHORT, SHORT[::-1]], max_tokens=4))
    assert tokens_of(response) == site.expected_short
    assert at_once(serve_short, [site] * 4) == [len(SHORT) * TOKEN_BYTES] * 4
    assert metric(site.decode, "altkv_bytes_total", direction="receive") == (
        before + 6 * len(SHORT) * TOKEN_BYTES
    )
    assert metric(site.decode, "altkv_failures_total") == 0
    assert_blocks_are_freed(site.prefill, site.decode)


def test_a_client_that_hangs_up_during_the_stream_frees_both_engines(site):
    with failing(site.decode, "aborted"), stalled(site) as wait_for_the_rest:
        with impatient_client(site.router, scored(PROMPT, max_tokens=4)):
            wait_for_the_rest()
        wait_for(lambda: metric(site.decode, "kv_cache_usage_perc") == 0, "decode's blocks")
    assert_blocks_are_freed(site.prefill)


def test_a_spoiled_chunk_is_caught_and_would_have_shown(site):
    with failing(site.decode, "checksum"), fault(site, "in flight"):
        assert serve_short(site) == 0
    with fault(site, "behind the checksum's back"):
        response = site.router.complete(**greedy(SHORT, max_tokens=4))
    assert tokens_of(response) != site.expected_short
    assert_blocks_are_freed(site.prefill, site.decode)


def test_prefill_dies_and_comes_back_on_other_ports_as_two_replicas(site):
    first, second = push_bodies(
        push_identity(site.prefill, site.decode), scored(PROMPT, max_tokens=4)
    )
    with (
        failing(site.decode, "disconnected"),
        ThreadPoolExecutor(1) as pool,
        stalled(site) as wait_for_the_rest,
        impatient_client(site.prefill, first),
    ):
        response = pool.submit(site.decode.complete, **second)
        wait_for_the_rest()
        kill(site.prefill)
    assert_right(site, response.result(), tokens=0)

    restarted = start_gpt2(
        site.folder,
        "restarted",
        "layout=BLNHC,block=4",
        role="kv_producer",
        flags=["--data-parallel-size=2", "--api-server-count=1"],
        settings=PUSH | {"first_port": free_ports(4)},
        port=site.prefill.port,
    )
    site.servers.append(restarted)
    wait_until_ready([restarted], lambda message: None)
    wait_for(site.router.has_every_worker, "the router to find the new engine")
    serve_short(site)  # which may go to the old address

    def served_by_each():
        assert at_once(serve_short, [site] * 4) == [len(SHORT) * TOKEN_BYTES] * 4
        sent = restarted.metrics().values("altkv_bytes_total", direction="send")
        return len(sent) == 2 and all(sent)

    wait_for(served_by_each, "both replicas to have sent a request")
