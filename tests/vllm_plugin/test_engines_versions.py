"""An engine of vLLM 0.35 with one of 0.34, on the CPU platform, in both directions."""

import json

import pytest

from altkv.errors import AltKVError
from altkv.harness.engine import reserve_port, wait_until_ready
from altkv.harness.router import hand_over
from engine_sides import NHD, PROMPT, TOLERANCE, Pair, on_request, run_site, short
from models import save_model
from serving import (
    PUSH_MODE,
    answer,
    assert_blocks_are_freed,
    assert_same_answer,
    get,
    metric,
    running,
    start_tiny,
    wait_for,
)

pytestmark = pytest.mark.long

OLDER = f"OLDER_VLLM=1 {NHD}"
PAIRS = {
    "windows": Pair(
        "gemma3",
        ("--block-size 8", f"{OLDER} --block-size 32"),
        ((2 * 309 + 3 * (309 - 272)) * 4 * 128,) * 2,
    ),
    "recurrent": Pair(
        "mamba",
        (f"{OLDER} --block-size 96 {PUSH_MODE}", "--block-size 64"),
        (3 * (3 * (256 + 4 * 32) + 8 * 32 * 32) + 2 * 309 * 2 * 128,) * 2,
    ),
    "mla": Pair(
        "mla",
        ("--block-size 16", f"{OLDER} --block-size 32 --tensor-parallel-size 2"),
        (3 * 310 * 576, 2 * 3 * 310 * 576),
    ),
}


def series(engine):
    return json.loads(get(engine, "/version"))["version"][:4]


@pytest.mark.parametrize("name", ["windows", "recurrent", pytest.param("mla", marks=on_request)])
def test_a_pair_matches_one_engines_log_probabilities(name, tmp_path):
    with run_site(PAIRS[name], tmp_path) as site:
        assert sorted(map(series, site.engines)) == ["0.34", "0.35"]
        for decode in (0, 1):
            site.check_transfers(decode)


@on_request
def test_an_older_engine_refuses_a_kind_of_cache_that_needs_the_newer(tmp_path):
    pair = Pair("llama4", (f"{OLDER} --block-size 16",), (0,))
    refusal = r"not this model's ChunkedLocalAttentionSpec: use vLLM 0\.35"
    with pytest.raises(AltKVError, match=refusal), run_site(pair, tmp_path):
        pass


@on_request
def test_an_older_decode_takes_caches_from_either_connector(tmp_path):
    model = save_model("two-layers", tmp_path / "model")

    def config(name, role):
        return {"kv_connector": name, "kv_role": role}

    names = "AltKVConnector", "NixlConnector"
    listed = {"connectors": [config(name, "kv_consumer") for name in names]}
    configs = [config(name, "kv_producer") for name in names]
    configs.append(config("MultiConnector", "kv_consumer") | {"kv_connector_extra_config": listed})
    with running() as engines, reserve_port() as first, reserve_port() as second:
        for number, (one, port) in enumerate(zip(configs, (None, first, second), strict=True)):
            env = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(port.getsockname()[1] if port else 0)}
            engines.append(
                start_tiny(tmp_path, str(number), model, one, env=env | {"OLDER_VLLM": "1"})
            )
        wait_until_ready(engines, lambda message: None)
        ours, theirs, decode = engines
        expected = answer(decode.complete(**short(PROMPT[:50])))
        response = hand_over(ours, decode, **short(PROMPT[:50]))
        assert_same_answer(response, expected, TOLERANCE, "from altkv")

        body = short(PROMPT[:50])
        asked = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        params = theirs.complete(**body | asked)["kv_transfer_params"]
        response = decode.complete(**body, kv_transfer_params=params)
        assert_same_answer(response, expected, TOLERANCE, "from NixlConnector")
        wait_for(lambda: metric(decode, "nixl_bytes_transferred_count") == 1, "its count")
        assert metric(decode, "altkv_receive_seconds_count") == 1
        assert_blocks_are_freed(*engines)
