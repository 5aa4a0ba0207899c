"""A conversation's next turn, `transfer_id` and sleep, between engines that the test steps."""

import contextlib

import pytest
from vllm.v1.request import RequestStatus

import altkv
from altkv.transfer.engine.trials import TRIAL_KEY
from altkv.vllm_plugin.metrics import ConnectorStats
from cache_plans import WINDOW
from ranks import wait_for
from stepped import BLOCK, SAMPLED, SteppedEngine, model_config

BOTH_WAYS = {"bidirectional_kv_xfer": True, "kv_recompute_threshold": 2 * BLOCK}
PREFILL = {"do_remote_decode": True}
PROMPT = list(range(100, 100 + 2 * BLOCK + 1))
ANSWER = [SAMPLED] * (3 * BLOCK)
NEW = [1, 2, 3]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_config(tmp_path_factory.mktemp("model"))


@pytest.fixture
def start(model):
    with contextlib.ExitStack() as stack:

        def start(role, settings, **options):
            engine = SteppedEngine(model, role, settings, **options)
            stack.callback(engine.close)
            return engine

        yield start


def run_until(condition, *engines):
    wait_for(lambda: [one.step() for one in engines] and condition(), "the engines", pause=0.001)


def turn(engines, name, prompt, params=PREFILL, **sampling):
    """Return decode's `kv_transfer_params`. Each step checks every token that it attends to."""
    for engine, options in zip(engines, ({}, {"max_tokens": len(ANSWER)} | sampling), strict=True):
        request = engine.add(name, prompt, params, **options)
        run_until(request.is_finished, *engines)
        assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
        params = engine.responses[name]
    return params


def pair(start, prefill=None, decode=None):
    first = start("kv_producer", BOTH_WAYS | (prefill or {}), policy="recompute")
    return first, start("kv_consumer", BOTH_WAYS | (decode or {}))


@pytest.mark.parametrize("mode", ["pull", "push"])
def test_prefill_computes_only_what_is_new_in_the_next_turn(start, mode):
    prefill, decode = engines = pair(start, {"transfer_mode": mode})
    params = turn(engines, "first", PROMPT)
    assert params["altkv"]["tokens"] == len(PROMPT + ANSWER) - 1
    turn(engines, "second", PROMPT + ANSWER + NEW, params, n=2)  # of which decode keeps nothing
    assert prefill.computed["second"] == 1 + len(NEW)
    assert prefill.responses["second"]["bytes_transferred"] > 0
    run_until(lambda: prefill.used_blocks == decode.used_blocks == 0, *engines)


@pytest.mark.parametrize(
    ("prompt", "threshold"),
    [([*PROMPT, 5, *ANSWER, *NEW], 0), (PROMPT + NEW, 0), (PROMPT + ANSWER + NEW, 4 * BLOCK)],
    ids=["other tokens", "shorter", "too few"],
)
def test_a_turn_that_is_no_use_is_released_at_once(start, prompt, threshold):
    prefill, decode = engines = pair(start, {"kv_recompute_threshold": threshold})
    turn(engines, "second", prompt, turn(engines, "first", PROMPT), n=2)
    assert prefill.computed["second"] == len(prompt) - 2 * BLOCK
    assert "bytes_transferred" not in prefill.responses["second"]
    run_until(lambda: prefill.used_blocks == decode.used_blocks == 0, *engines)


def test_a_turn_that_decode_has_dropped_is_computed(start):
    prefill, decode = engines = pair(start, decode={"decoder_kv_blocks_ttl": 0.05})
    params = turn(engines, "first", PROMPT)
    run_until(lambda: decode.used_blocks == 0, decode)
    turn(engines, "second", PROMPT + ANSWER + NEW, params)
    assert prefill.responses["second"]["bytes_transferred"] == 0


def test_a_returned_turn_counts_as_pinned_but_not_as_time_after_prefill(start, monkeypatch):
    timed = []
    monkeypatch.setattr(ConnectorStats, "observe_after_prefill", timed.append)
    prefill, decode = engines = pair(start)
    params = turn(engines, "first", PROMPT)
    decode.step()
    assert decode.scheduler.connector._monitor._pinned == decode.used_blocks > 0
    turn(engines, "second", PROMPT + ANSWER + NEW, params, n=2)
    run_until(lambda: prefill.used_blocks == decode.used_blocks == 0, *engines)
    assert len(timed) == 2


def test_the_doctors_request_is_not_kept_for_a_next_turn(start):
    prefill, decode = engines = pair(start)
    run_until(prefill.add("trial", PROMPT, PREFILL).is_finished, prefill)
    params = prefill.responses["trial"] | {TRIAL_KEY: "name"}
    run_until(decode.add("trial", PROMPT, params).is_finished, *engines)
    assert decode.responses["trial"].keys() == {"bytes_transferred"}


def test_engines_that_cannot_return_a_turn_are_refused(start):
    with pytest.raises(altkv.AltKVError, match='"kv_load_failure_policy": "recompute"'):
        start("kv_producer", BOTH_WAYS)
    with pytest.raises(altkv.AltKVError, match="full attention in every layer"):
        start("kv_consumer", BOTH_WAYS, layers={"ab": WINDOW})


def test_before_sleep_a_fetch_under_way_has_ended_and_the_engine_then_works_again(start):
    prefill = start("kv_producer", {"transfer_mode": "push"}, budget=BLOCK)
    decode = start("kv_consumer", {})
    turn((prefill, decode), "first", NEW)
    kept = ("do_remote_prefill", "remote_engine_id", "remote_host", "remote_port")
    identity = {key: prefill.responses["first"][key] for key in kept}

    def send(name, prompt):
        prefill.add(f"{name}-here", prompt, PREFILL | {"transfer_id": name})
        return decode.add(f"{name}-there", prompt, identity | {"transfer_id": name})

    request = send("cut", PROMPT)
    prefill.step()
    run_until(lambda: decode.worker._endpoints.is_receiving, decode)
    decode.connector.unregister_kv_caches()
    assert decode.worker._endpoints.has_ended
    run_until(request.is_finished, decode)
    assert request.status == RequestStatus.FINISHED_ERROR

    decode.connector.restore_kv_caches()
    run_until(send("whole", PROMPT[::-1]).is_finished, prefill, decode)
    assert decode.computed["whole-there"] == 1
    run_until(lambda: prefill.used_blocks == decode.used_blocks == 0, prefill, decode)
