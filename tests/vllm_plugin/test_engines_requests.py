"""What clients and routers really send, to real engines on the CPU platform."""

import json
import random
import secrets
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from altkv.errors import AltKVError
from altkv.harness.engine import wait_until_ready
from altkv.harness.router import hand_over
from models import save_model
from serving import (
    SECRET,
    answer,
    assert_blocks_are_freed,
    assert_same_answer,
    at_once,
    get,
    metric,
    push_identity,
    received,
    running,
    scored,
    send,
    start_router,
    start_tiny,
    tokens_of,
    wait_for,
)

pytestmark = pytest.mark.long

TOKEN_BYTES = 2 * 2 * 4 * 32 * 4  # layers, K and V, heads, channels, bytes
TOLERANCE = 1e-3
PROMPTS = [random.Random(seed).choices(range(500), k=18 + 7 * seed) for seed in range(3)]
PROMPT = PROMPTS[0]
PREFILL = {"do_remote_decode": True}
# Only the test of a next turn has requests that are long enough for decode to keep.
BOTH_WAYS = {"bidirectional_kv_xfer": True, "kv_recompute_threshold": 48}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("requests")
    model = save_model("two-layers", folder / "model")
    sides = {
        "prefill": ("kv_producer", BOTH_WAYS | {"kv_recompute_threshold": 0}, "recompute"),
        "pusher": ("kv_producer", {"transfer_mode": "push"}, "fail"),
        "decode": ("kv_consumer", BOTH_WAYS, "fail"),
    }
    env = {"ALTKV_SECRET": SECRET, "VLLM_SERVER_DEV_MODE": "1"}
    with running() as servers:
        for name, (role, settings, policy) in sides.items():
            config = {"kv_connector": "AltKVConnector", "kv_role": role}
            config |= {"kv_connector_extra_config": settings, "kv_load_failure_policy": policy}
            layout = {"VLLM_KV_CACHE_LAYOUT": "NHD" if name == "decode" else "HND"}
            servers.append(start_tiny(folder, name, model, config, env=env | layout))
        wait_until_ready(servers, lambda message: None)
        site = SimpleNamespace(**dict(zip(sides, servers, strict=True)))
        site.router = start_router(folder / "router.log", site.prefill, [site.decode])
        servers.append(site.router)
        site.expected = [answer(site.decode.complete(**request(prompt))) for prompt in PROMPTS]
        yield site


@pytest.fixture(autouse=True)
def no_block_stays_pinned(site):
    yield
    assert_blocks_are_freed(site.prefill, site.pusher, site.decode)


def request(prompt, **changes):
    return scored(prompt, **{"max_tokens": 4} | changes)


def prefill(engine, body, params=PREFILL):
    response = engine.complete(**body | {"max_tokens": 1, "kv_transfer_params": params})
    return response["kv_transfer_params"]


def assert_right(site, response):
    assert received(response) == len(PROMPT) * TOKEN_BYTES
    assert_same_answer(response, site.expected[0], TOLERANCE, "handed over")


@pytest.mark.parametrize("samples", [1, 2])
def test_a_batch_of_prompts_gives_one_engines_tokens(site, samples):
    sampling = {"n": samples, "temperature": 0.01, "top_k": 1}
    before = metric(site.decode, "altkv_bytes_total", direction="receive")
    response = site.router.complete(**request(PROMPTS, **sampling))
    expected = [tokens for tokens, _ in site.expected for _ in range(samples)]
    assert [choice["token_ids"] for choice in response["choices"]] == expected
    nbytes = sum(map(len, PROMPTS)) * TOKEN_BYTES
    assert metric(site.decode, "altkv_bytes_total", direction="receive") == before + nbytes
    assert samples > 1 or received(response) == nbytes


def test_a_batch_that_decode_rejects_frees_every_prompt(site):
    params = prefill(site.prefill, request(PROMPTS))
    assert metric(site.prefill, "kv_cache_usage_perc") > 0
    with pytest.raises(AltKVError, match="refused the request"):
        site.decode.complete(**request(PROMPTS, max_tokens=1000), kv_transfer_params=params)


def test_tickets_whose_integers_became_floats(site):
    body = request(PROMPT)
    params = json.loads(json.dumps(prefill(site.prefill, body)), parse_int=float)
    assert_right(site, site.decode.complete(**body, kv_transfer_params=params))


def test_a_transfer_id_joins_requests_that_share_no_other_id(site):
    identity = push_identity(site.pusher, site.decode)
    name = {"transfer_id": f"xfer-{secrets.token_hex()}"}
    body = request(PROMPT)
    posts = [
        lambda: prefill(site.pusher, body, PREFILL | name),
        lambda: site.decode.complete(**body, kv_transfer_params=identity | name),
    ]
    assert_right(site, at_once(lambda post: post(), posts)[1])


def test_decodes_cache_goes_back_to_prefill_for_the_next_turn(site):
    body = request(PROMPTS[2], max_tokens=20)
    first = hand_over(site.prefill, site.decode, **body)
    history = PROMPTS[2] + tokens_of(first)
    assert metric(site.decode, "kv_cache_usage_perc") > 0

    # Prefill has the first prompt's two blocks. The pusher computes it all.
    body |= {"prompt": history + PROMPT, "max_tokens": 1}
    response = site.prefill.complete(**body, kv_transfer_params=first["kv_transfer_params"])
    assert received(response) == (len(history) - 1 - 32) * TOKEN_BYTES
    expected = answer(site.pusher.complete(**body))
    assert_same_answer(response, expected, TOLERANCE, "prefill, from decode's cache")

    params = response["kv_transfer_params"]
    second = site.decode.complete(**body, kv_transfer_params=params)
    assert_same_answer(second, expected, TOLERANCE, "the next turn")

    # A turn that does not start with the last one is computed, and frees it.
    body = request(PROMPT)
    params = prefill(site.prefill, body, second["kv_transfer_params"])
    assert "bytes_transferred" not in params
    assert_right(site, site.decode.complete(**body, kv_transfer_params=params))


def test_both_engines_sleep_and_wake(site):
    def is_asleep(engine):
        return json.loads(get(engine, "/is_sleeping"))["is_sleeping"]

    body = request(PROMPT)
    params = prefill(site.prefill, body)
    send(site.decode, "POST", "/sleep?level=1")
    with ThreadPoolExecutor(2) as pool:
        asleep = pool.submit(send, site.prefill, "POST", "/sleep?level=1")
        wait_for(lambda: is_asleep(site.prefill), "prefill to pause")
        assert not asleep.done()  # it still has an offer
        queued = pool.submit(site.decode.complete, **body, kv_transfer_params=params)
        asleep.result()
        for engine in (site.prefill, site.decode):
            send(engine, "POST", "/wake_up")
    assert received(queued.result()) == 0
    assert_same_answer(queued.result(), site.expected[0], TOLERANCE, "computed after waking")
    assert_right(site, hand_over(site.prefill, site.decode, **request(PROMPT)))
