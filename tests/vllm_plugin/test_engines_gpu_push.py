"""Push mode between real vLLM engines on one GPU, with torch.compile and piecewise graphs.

Two engines may compile to kernels that round differently. So each comparison is between runs in
which the same engine computes the same tokens.
"""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from altkv.harness.engine import Engine, wait_until_ready
from models import save_model
from serving import (
    alone,
    answer,
    assert_blocks_are_freed,
    assert_same_answer,
    connect,
    metric,
    push,
    push_bodies,
    push_identity,
    received,
    running,
    scored,
    wait_for,
)

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

# Two steps, the last long enough to go by bands. It is one token past a whole number of blocks, so
# that an engine which has run it finds all the others in its prefix cache.
PROMPT = random.Random(0).choices(range(3, 512), k=13 * 64 + 1)
PROMPT_BYTES = len(PROMPT) * 4 * 4 * 128 * 2  # layers, heads, channels of K and V, bf16
TOLERANCE = 1e-4
COMMON = [
    *("--kv-cache-memory-bytes", str(1 << 26), "--gpu-memory-utilization", "0.01"),
    *("--max-num-seqs", "4", "--max-num-batched-tokens", "512"),
    *("--compilation-config", '{"cudagraph_capture_sizes":[1,2,4,384,512]}'),
]
VARIABLES = {"ALTKV_ATTENTION": "flash", "OMP_NUM_THREADS": "1", "VLLM_SERVER_DEV_MODE": "1"}
# name: attention backend, layout, block size
ENGINES = {"prefill": ("FLASH_ATTN", "HND", 16), "decode": ("CUSTOM", "NHD", 64)}
CONNECTOR = {
    "kv_connector": "AltKVConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"transfer_mode": "push", "staging_bytes": 1 << 23},
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("push")
    model = save_model("llama", folder / "model")
    with running() as engines:
        for name, (backend, layout, block) in ENGINES.items():
            flags = [*COMMON, "--attention-backend", backend, "--block-size", str(block)]
            flags += ["--kv-transfer-config", json.dumps(CONNECTOR)]
            env = VARIABLES | {"VLLM_KV_CACHE_LAYOUT": layout}
            engines.append(Engine(name, model, flags, env, folder / f"{name}.log"))
        wait_until_ready(engines, lambda message: None)
        prefill, decode = engines
        yield SimpleNamespace(
            prefill=prefill, decode=decode, identity=push_identity(prefill, decode)
        )


def forget_prompts(engine):
    assert_blocks_are_freed(engine)
    with connect(engine) as client:
        client.request("POST", "/reset_prefix_cache")
        assert client.getresponse().status == 200


def test_a_streamed_cache_gives_one_engines_answer(site):
    """It is streamed to decode, which passes it back to prefill from its prefix cache."""
    prefill, decode = site.prefill, site.decode
    expected = alone(prefill, PROMPT)
    way_back = push_identity(decode, prefill)
    for _ in range(3):  # the first time, kernels are compiled, and so nothing overlaps
        body = scored(PROMPT)
        response = push(prefill, decode, site.identity, body | {"max_tokens": 1})
        assert received(response) == PROMPT_BYTES
        forget_prompts(prefill)
        response = push(decode, prefill, way_back, body)
        assert received(response) == PROMPT_BYTES
        assert_same_answer(response, expected, TOLERANCE, "there and back")

    _, changed = alone(prefill, [*PROMPT[:700], PROMPT[700] ^ 1, *PROMPT[701:]])
    assert (expected[1] - changed).abs().max() > 10 * TOLERANCE  # so a wrong token would show


def test_a_decode_that_asks_first_answers_as_if_the_cache_had_come_whole(site):
    prefill, decode = site.prefill, site.decode
    first, second = push_bodies(site.identity, scored(PROMPT))
    prefill.complete(**first | {"max_tokens": 2})  # which is not streamed
    expected = answer(decode.complete(**second))

    first, second = push_bodies(site.identity, scored(PROMPT))
    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(decode.complete, **second)
        wait_for(lambda: metric(decode, "num_requests_waiting") == 1, "decode to wait")
        prefill.complete(**first)
    assert received(response.result()) == PROMPT_BYTES
    assert_same_answer(response.result(), expected, TOLERANCE, "asked first")
    assert_blocks_are_freed(prefill, decode)


def test_the_last_step_goes_by_bands_between_graphs(site):
    push(site.prefill, site.decode, site.identity, scored(PROMPT))
    log = site.prefill.log.read_text()
    assert "Graph capturing finished" in log
    assert "altkv streams a prompt's last step in bands of layers" in log
