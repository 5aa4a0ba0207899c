"""Real CPU engines that look alike but compute different caches, and a pair that pauses.

All serve one Llama with LongRoPE, and fail a request whose load fails. `like` is the control: it
differs from `base` in all that may differ.
"""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import altkv
from altkv.harness.engine import CPU_ENVIRONMENT, wait_until_ready
from altkv.harness.model import save_seeded
from altkv.harness.router import hand_over
from forked_engines import start_engine
from models import SMALL, save_adapter
from serving import (
    answer,
    assert_blocks_are_freed,
    assert_same_answer,
    connect,
    counting,
    failing,
    greedy,
    impatient_client,
    metric,
    received,
    running,
    scored,
    wait_for,
)

pytestmark = pytest.mark.long

ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": 64,
    "short_factor": [1.0] * 16,
    "long_factor": [4.0] * 16,
}
PROMPT = list(range(10, 50))
PREFILL = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
TOLERANCE = 1e-3


def start(folder, name, path, length, *flags, layout="HND", **settings):
    connector = {
        "kv_connector": "AltKVConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "fail",
        "kv_connector_extra_config": {"staging_bytes": 1 << 22} | settings,
    }
    arguments = [*flags, "--max-model-len", str(length), "--served-model-name", "llama"]
    arguments += ["--enforce-eager", "--dtype", "float32", "--max-num-seqs", "1"]
    arguments += ["--kv-cache-memory-bytes", str(1 << 22)]
    arguments += ["--chat-template", "{{ messages[-1]['content'] }}"]
    arguments += ["--kv-transfer-config", json.dumps(connector)]
    env = CPU_ENVIRONMENT | {
        "OMP_NUM_THREADS": "1",
        "VLLM_KV_CACHE_LAYOUT": layout,
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_SERVER_DEV_MODE": "1",  # for /pause
    }
    return start_engine(name, str(path), arguments, env, folder / f"{name}.log")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("identity")
    shape = SMALL | {"num_hidden_layers": 2, "num_key_value_heads": 2, "rope_parameters": ROPE}
    model = save_seeded("llama", shape, folder / "model")
    copy = shutil.copytree(model, folder / "copy")

    def adapters(name, **seeds):
        paths = [
            f"{adapter}={save_adapter(model, folder / f'{name}-{adapter}', seed)}"
            for adapter, seed in seeds.items()
        ]
        return ["--enable-lora", "--max-cpu-loras", "2", "--lora-modules", *paths]

    theta = ["--hf-overrides", json.dumps({"rope_parameters": ROPE | {"rope_theta": 50000.0}})]
    named = {"model": model}
    with running() as engines:
        flags = adapters("base", same=0, other=0)
        engines.append(start(folder, "base", model, 256, *flags, **named))
        flags = adapters("like", same=0, other=1)
        engines.append(start(folder, "like", copy, 2048, *flags, layout="NHD", **named))
        engines.append(start(folder, "theta", model, 256, *theta))
        engines.append(start(folder, "short", model, 64, **named))
        wait_until_ready(engines, lambda message: None)
        by_name = {engine.name: engine for engine in engines}
        yield SimpleNamespace(**by_name, folder=folder, model=model)


def request(**changes):
    return scored(PROMPT, max_tokens=2) | changes


def post(engine, path, **body):
    with connect(engine) as client:
        client.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = client.getresponse()
        text = response.read()
    assert response.status == 200, text
    return text


def assert_trades(prefill, decode, **changes):
    expected = answer(decode.complete(**request(**changes)))
    response = hand_over(prefill, decode, **request(**changes))
    assert_same_answer(response, expected, TOLERANCE, f"{prefill.name} to {decode.name}")


def assert_refuses(prefill, decode, cause, reason, **changes):
    """The engines must also really differ."""
    first, second = (answer(one.complete(**request(**changes)))[1] for one in (prefill, decode))
    assert (first - second).abs().max() > 10 * TOLERANCE
    logged = len(decode.log.read_text())
    with failing(decode, cause), pytest.raises(altkv.TransferError, match="Error 500"):
        hand_over(prefill, decode, **request(**changes))
    assert re.search(f"altkv could not load.*{reason}", decode.log.read_text()[logged:])


def test_like_engines_trade_though_their_paths_lengths_and_layouts_differ(site):
    assert_trades(site.base, site.like)
    assert_trades(site.like, site.base)


def test_another_rope_theta_is_refused(site):
    reason = r"rope_parameters\.rope_theta.*[15]0000.*[15]0000"
    assert_refuses(site.base, site.theta, "refused", reason)
    assert_refuses(site.theta, site.base, "refused", reason)


def test_lengths_on_either_side_of_long_ropes_original_one_are_refused(site):
    assert_refuses(site.base, site.short, "refused", "factors_in_use.*(long.*short|short.*long)")


def test_adapters_are_known_by_their_contents(site):
    assert_trades(site.base, site.like, model="same")
    assert_refuses(site.base, site.like, "ticket", "adapter weights", model="other")


def test_adapter_is_what_the_engine_loaded_also_after_a_reload_in_place(site):
    def overwrite(engine):
        return save_adapter(site.model, site.folder / f"{engine.name}-same", seed=2)

    def reload(engine):
        body = {"lora_name": "same", "lora_path": overwrite(engine), "load_inplace": True}
        post(engine, "/v1/load_lora_adapter", **body)

    assert_trades(site.base, site.like, model="same")
    overwrite(site.base)
    assert_trades(site.base, site.like, model="same")
    reload(site.base)
    assert_refuses(site.base, site.like, "ticket", "adapter weights", model="same")
    assert_refuses(site.like, site.base, "ticket", "adapter weights", model="same")
    reload(site.like)
    assert_trades(site.base, site.like, model="same")


def test_client_id_that_looks_like_a_samples_is_loaded_and_real_samples_load_once(site):
    body = {"input": "w1 w2 w3 w4", "request_id": "7_abc", "max_output_tokens": 1}
    params = {"do_remote_decode": True}
    for engine in (site.base, site.like):
        response = post(engine, "/v1/responses", **body, kv_transfer_params=params)
        params = json.loads(response)["kv_transfer_params"]
    assert params["bytes_transferred"] > 0

    body = request(n=3, temperature=1)
    first = site.base.complete(**body | PREFILL)
    with counting(site.like, "altkv_receive_seconds_count", 1):
        site.like.complete(**body, kv_transfer_params=first["kv_transfer_params"])
    assert_blocks_are_freed(site.base)


def test_prefill_can_pause_while_a_paused_decode_has_its_request_queued(site):
    prefill, decode = site.base, site.like
    expected = answer(decode.complete(**request()))
    body = request()
    first = prefill.complete(**body | PREFILL)
    with ThreadPoolExecutor(1) as pool:
        try:
            with impatient_client(decode, greedy(PROMPT, max_tokens=2000, ignore_eos=True)):
                wait_for(lambda: metric(decode, "num_requests_running"), "decode to be full")
                queued = pool.submit(
                    decode.complete, **body, kv_transfer_params=first["kv_transfer_params"]
                )
                wait_for(lambda: metric(decode, "num_requests_waiting"), "the request to queue")
                post(decode, "/pause?mode=keep&clear_cache=false")
                post(prefill, "/pause?mode=wait&clear_cache=false")
                assert_blocks_are_freed(prefill)
        finally:
            post(prefill, "/resume")
            post(decode, "/resume")
        assert received(queued.result()) == 0
    assert_same_answer(queued.result(), expected, TOLERANCE, "computed after the pause")
    assert_trades(prefill, decode)
