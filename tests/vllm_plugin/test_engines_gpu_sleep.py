"""Sleep mode in real vLLM engines on one GPU, where it takes the cache's memory away."""

import json
import random

import pytest

from altkv.harness.engine import Engine, wait_until_ready
from altkv.harness.router import hand_over
from models import save_model
from serving import answer, assert_same_answer, received, running, scored, send

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

PROMPT = random.Random(0).choices(range(3, 512), k=193)
CONNECTOR = {
    "kv_connector": "AltKVConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"staging_bytes": 1 << 23},
}
FLAGS = [
    *("--kv-cache-memory-bytes", str(1 << 26), "--gpu-memory-utilization", "0.01"),
    *("--enable-sleep-mode", "--enforce-eager", "--kv-transfer-config", json.dumps(CONNECTOR)),
]


def test_a_pair_hands_over_as_before_once_both_have_slept(tmp_path):
    model = save_model("llama", tmp_path / "model")
    with running() as engines:
        for layout in ("HND", "NHD"):
            env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_KV_CACHE_LAYOUT": layout}
            engines.append(Engine(layout, model, FLAGS, env, tmp_path / f"{layout}.log"))
        wait_until_ready(engines, lambda message: None)
        before = hand_over(*engines, **scored(PROMPT))
        for engine in engines:  # one at a time, as vLLM measures the GPU's free memory meanwhile
            send(engine, "POST", "/sleep?level=1")
            send(engine, "POST", "/wake_up")
        after = hand_over(*engines, **scored(PROMPT))
        assert received(after) == received(before)
        assert_same_answer(after, answer(before), 1e-4, "after sleep")
