"""Real vLLM engines on the CPU platform: TP 2, NHD, block 32 to TP 3, HND, block 16."""

import json
import re
import secrets
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import altkv
from altkv.cli.engine import Engine, stop_all, wait_until_ready
from altkv.cli.generate import hand_over, serve_arguments, serve_environment
from altkv.cli.models import find_model
from altkv.cli.sides import parse_side
from models import greedy_tokens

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


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("engines"), find_model(MODEL)
    spoiler = {
        "kv_connector": "AltKVConnector",
        "kv_connector_module_path": "spoiling_connector",
        "kv_role": "kv_consumer",
        "kv_connector_extra_config": {"staging_bytes": 1 << 20},  # many chunks to a prompt
    }
    engines = []
    try:
        for role, text, flags in [
            ("prefill", "tp=2,layout=NHD,block=32", ["--max-num-batched-tokens", "64"]),
            ("decode", "tp=3,layout=HND,block=16", ["--kv-transfer-config", json.dumps(spoiler)]),
        ]:
            side = parse_side(role, text, model)
            env = serve_environment(side, None)
            env |= {"PYTHONPATH": str(Path(__file__).parent), "SPOIL_FLAG": str(folder / "spoil")}
            arguments = serve_arguments(model, side, 1024) + flags
            engines.append(Engine(role, MODEL, arguments, env, folder / f"{role}.log"))
        prompt, expected = greedy_tokens(MODEL, PROMPT, 12)
        wait_until_ready(engines, lambda message: None)
        yield SimpleNamespace(
            prefill=engines[0],
            decode=engines[1],
            prompt=prompt,
            expected=expected,
            flag=folder / "spoil",
        )
    finally:
        stop_all(engines)


def complete(pair, salt=None):
    """A new cache salt keeps both prefix caches out of it."""
    request = {"prompt": pair.prompt, "max_tokens": 12, "cache_salt": salt or secrets.token_hex()}
    response = hand_over(pair.prefill, pair.decode, **request)
    return response["choices"][0]["token_ids"], response["kv_transfer_params"]["bytes_transferred"]


def assert_blocks_are_freed(engine):
    """The lease is far longer than this wait, so only a release can free them."""
    for _ in range(100):
        metrics = urllib.request.urlopen(f"{engine.url}/metrics").read().decode()
        usage = float(re.search(r"^vllm:kv_cache_usage_perc\S* (\S+)", metrics, re.M)[1])
        if usage == 0:
            return
        time.sleep(0.2)
    raise AssertionError(f"{engine.name} still holds {usage:.0%} of its blocks")


def test_same_tokens_as_transformers(pair):
    assert len(pair.prompt) > 3 * 32
    assert complete(pair) == (pair.expected, len(pair.prompt) * TOKEN_BYTES)
    assert_blocks_are_freed(pair.prefill)


def test_spoiled_bytes_change_the_output(pair):
    pair.flag.touch()
    try:
        tokens, _ = complete(pair)
    finally:
        pair.flag.unlink()
    assert tokens != pair.expected


def test_prefix_hit_on_decode_moves_only_the_rest(pair):
    complete(pair, salt="shared")
    rest = (len(pair.prompt) - 1) % 16 + 1
    assert complete(pair, salt="shared") == (pair.expected, rest * TOKEN_BYTES)


def test_concurrent_requests(pair):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: complete(pair)[0], range(3)))
    assert results == [pair.expected] * 3
    assert_blocks_are_freed(pair.prefill)


def test_bad_requests_fail_and_the_engines_keep_serving(pair):
    asked = {"prompt": pair.prompt, "max_tokens": 1, "cache_salt": "bad"}
    good = pair.prefill.complete(**asked, kv_transfer_params={"do_remote_decode": True})
    another_prompt = asked | {"prompt": [13, *pair.prompt[1:]]}
    for engine, request, params, logged in [
        (pair.decode, another_prompt, good["kv_transfer_params"], "for another prompt"),
        (pair.decode, asked, {"do_remote_prefill": True}, "no usable 'altkv' entry"),
        (pair.prefill, asked, good["kv_transfer_params"], "this engine is a kv_producer"),
    ]:
        with pytest.raises(altkv.TransferError, match="HTTP Error 500"):
            engine.complete(**request, kv_transfer_params=params)
        assert logged in engine.log.read_text()
    assert_blocks_are_freed(pair.prefill)
    assert_blocks_are_freed(pair.decode)
    assert complete(pair)[0] == pair.expected


def test_engines_listen_on_loopback_only(pair):
    processes = psutil.Process().children(recursive=True)
    listening = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"}
    assert listening == {"127.0.0.1"}
