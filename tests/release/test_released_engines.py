"""A real engine on the released code beside one on today's, as in a fleet that is half upgraded."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import altkv
from altkv.harness.engine import CPU_ENVIRONMENT, wait_until_ready
from altkv.harness.router import hand_over
from forked_engines import start_engine
from models import save_adapter
from serving import (
    SECRET,
    STORY,
    answer,
    assert_blocks_are_freed,
    assert_same_answer,
    counting,
    python_path,
    received,
    running,
    scored,
)

pytestmark = pytest.mark.long

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTER = "seeded"
TOKEN_BYTES = 30 * 2 * 3 * 64 * 4  # layers, K and V, heads, channels, bytes
TOLERANCE = 1e-4
CONNECTOR = {
    "kv_connector": "AltKVConnector",
    "kv_connector_module_path": "located_connector",
    "kv_role": "kv_both",
    "kv_load_failure_policy": "fail",
}
DIRECTIONS = [("released", "current"), ("current", "released")]


@pytest.fixture(scope="module")
def engines(released_package, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    adapter = save_adapter(MODEL, folder / "adapter")
    flags = ["--enforce-eager", "--dtype", "float32", "--attention-backend", "CUSTOM"]
    flags += ["--max-model-len", "512", "--max-num-seqs", "4"]
    flags += ["--enable-lora", "--lora-dtype", "bfloat16", "--lora-modules", f"{ADAPTER}={adapter}"]
    flags += ["--kv-transfer-config", json.dumps(CONNECTOR)]
    common = CPU_ENVIRONMENT | {"ALTKV_SECRET": SECRET, "OMP_NUM_THREADS": "1"}
    current_path = python_path(Path(__file__).parent)
    with running() as servers:
        for name, path, layout, block in [
            ("released", f"{released_package}{os.pathsep}{current_path}", "NHD", "32"),
            ("current", current_path, "HND", "16"),
        ]:
            env = common | {"PYTHONPATH": path, "VLLM_KV_CACHE_LAYOUT": layout}
            arguments = [*flags, "--block-size", block]
            servers.append(start_engine(name, MODEL, arguments, env, folder / f"{name}.log"))
        wait_until_ready(servers, lambda message: None)
        yield {server.name: server for server in servers}


def request(model):
    return scored(STORY, model=model, max_tokens=6)


@pytest.fixture(scope="module")
def expected(engines):
    """What the released engine answers alone, with and without the adapter."""
    released = engines["released"]
    return {model: answer(released.complete(**request(model))) for model in (MODEL, ADAPTER)}


def test_each_engine_runs_its_own_code(engines, released_package):
    folders = {"released": released_package / "altkv", "current": Path(altkv.__file__).parent}
    for name, engine in engines.items():
        loaded = re.findall(r"the (\w+) has loaded (.*)", engine.log.read_text())
        assert {role for role, _ in loaded} == {"SCHEDULER", "WORKER"}
        assert [file for _, file in loaded if not Path(file).is_relative_to(folders[name])] == []


def test_the_adapter_changes_the_answer(expected):
    assert (expected[MODEL][1] - expected[ADAPTER][1]).abs().max() > 100 * TOLERANCE


@pytest.mark.parametrize("model", [MODEL, ADAPTER], ids=["base", "adapter"])
@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
def test_pair_matches_the_released_engine_alone(engines, expected, source, target, model):
    prefill, decode = engines[source], engines[target]
    size = prefill.complete(prompt=STORY, max_tokens=1)["usage"]["prompt_tokens"] * TOKEN_BYTES
    with (
        counting(prefill, "altkv_bytes_total", size, direction="send"),
        counting(decode, "altkv_bytes_total", size, direction="receive"),
    ):
        response = hand_over(prefill, decode, **request(model))
    assert received(response) == size
    assert_same_answer(response, expected[model], TOLERANCE, f"{source} to {target}")
    assert_blocks_are_freed(prefill, decode)


@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
def test_a_cache_made_with_the_adapter_is_refused_without_it(engines, source, target):
    body = request(ADAPTER) | {"max_tokens": 1}
    offered = engines[source].complete(**body, kv_transfer_params={"do_remote_decode": True})
    body |= {"model": MODEL, "kv_transfer_params": offered["kv_transfer_params"]}
    with (
        counting(engines[target], "altkv_failures_total", 1, direction="receive", cause="ticket"),
        pytest.raises(altkv.TransferError, match="Error 500"),
    ):
        engines[target].complete(**body)


@pytest.mark.parametrize("peer", ["sender", "receiver"])
def test_one_warning_says_what_cannot_be_checked(engines, peer):
    """The current engine has both roles, and warns once in each."""
    for source, target in 2 * DIRECTIONS:
        hand_over(engines[source], engines[target], **request(ADAPTER) | {"max_tokens": 1})
    lines = engines["current"].log.read_text().splitlines()
    warnings = [line for line in lines if "cannot be checked" in line and f"a {peer} " in line]
    assert len(warnings) == 1, warnings
    assert re.search("WARNING.*adapters.*position encoding", warnings[0])


@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
def test_released_example_of_a_router(engines, released_source, source, target):
    script = released_source / "examples" / "route_request.py"
    command = [sys.executable, script, engines[source].url, engines[target].url, "Paris is"]
    printed = subprocess.check_output(command, text=True, env=os.environ | {"no_proxy": "*"})
    assert printed.endswith(f"\n{2 * TOKEN_BYTES} bytes transferred\n")
