"""vLLM on one side and SGLang on the other, through the commands and the harness."""

import contextlib
import json
import math
import os
import random

import pytest

from altkv.bench import sglang_deployments
from altkv.deploy.models import find_model
from altkv.deploy.sides import parse_side
from altkv.doctor.sglang import check_sglang
from altkv.harness import generate
from altkv.harness.engine import stop_all, wait_until_ready
from altkv.harness.model import save_seeded
from altkv.harness.router import hand_over
from altkv.harness.sglang_engine import PYTHON_VARIABLE, SglangEngine
from altkv.harness.small_engines import small_environment
from forked_engines import ForkedSglang, start_engine, start_sglang
from models import MODELS, greedy_tokens

pytestmark = pytest.mark.sglang

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA = {
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "hidden_size": 1024,
    "intermediate_size": 256,
    "initializer_range": 0.02,
}
TOKEN_BYTES = 4 * 8 * 128 * 2 * 2
MARGIN = 3  # a pair must be this many times as close to one engine as the control is
on_request = pytest.mark.skipif(
    os.getenv("ALTKV_ALL_ENGINES") != "1", reason="set ALTKV_ALL_ENGINES=1"
)
with_gpu_build = pytest.mark.skipif(
    not os.getenv(PYTHON_VARIABLE), reason=f"name an SGLang for GPUs in {PYTHON_VARIABLE}"
)


@pytest.fixture(autouse=True)
def forked_engines(monkeypatch):
    monkeypatch.setattr(generate, "Engine", start_engine)
    monkeypatch.setattr(generate, "SglangEngine", start_sglang)


@pytest.mark.parametrize(
    ("prefill", "decode", "start"),
    [
        ("tp=3,layout=BLHNC", "engine=sglang,block=2", SglangEngine),  # as it does for a user
        ("engine=sglang", "layout=NHD", start_sglang),
    ],
)
def test_generate_gives_the_tokens_of_transformers(run_here, monkeypatch, prefill, decode, start):
    monkeypatch.setattr(generate, "SglangEngine", start)
    prompt = "The capital of France is a city on the Seine, and its name is"
    sides = ["--prefill", f"{prefill},dtype=fp32", "--decode", f"{decode},dtype=fp32"]
    options = ["--prompt", prompt, "--max-tokens", "6", "--device", "cpu", "--json"]
    status, output, errors = run_here("generate", SMOL, *sides, *options)
    assert not status, errors
    result = json.loads(output)
    prompt_ids, expected = greedy_tokens(SMOL, prompt, 6)
    assert (result["prompt_tokens"], result["token_ids"]) == (len(prompt_ids), expected)
    tokens_moved = result["bytes_transferred"] / (30 * 3 * 64 * 2 * 4)
    assert tokens_moved in (len(prompt_ids) - 1, len(prompt_ids))


@on_request
@pytest.mark.parametrize("name", ["lfm2", "gemma3"])
def test_generate_sizes_the_pools_of_states_and_windows(run_here, tmp_path, name):
    kind, settings = MODELS[name]
    tied = {"tie_word_embeddings": True}  # as SGLang's Gemma 3 always is
    model = save_seeded(kind, settings | tied, tmp_path / "model")
    prompt = " ".join(f"w{n}" for n in range(3, 103))
    sides = ["--prefill", "engine=sglang,dtype=fp32", "--decode", "engine=sglang,dtype=fp32"]
    options = ["--prompt", prompt, "--max-tokens", "4", "--device", "cpu", "--json"]
    status, output, errors = run_here("generate", model, *sides, *options)
    assert not status, errors
    assert json.loads(output)["token_ids"] == greedy_tokens(model, prompt, 4)[1]


def test_doctor_finds_the_backend():
    finding = check_sglang("cpu")
    assert (finding.status, "SGLang 1.0." in finding.detail) == ("ok", True), finding


def next_words(response):
    (top,) = response["choices"][0]["logprobs"]["top_logprobs"]
    return {word.strip(): logprob for word, logprob in top.items()}


def distance(found, expected):
    """A word that is not among the likeliest is at most as likely as the last of them."""
    least = min(found.values())
    return math.dist([found.get(word, least) for word in expected], list(expected.values()))


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=on_request),
        pytest.param("cuda", marks=[pytest.mark.gpu, with_gpu_build]),
    ],
)
def test_vllm_and_sglang_trade_a_cache_in_both_directions(device, tmp_path):
    """The two engines round bf16 differently, so the measure is what a changed prompt does."""
    model = find_model(save_seeded("llama", LLAMA, tmp_path / "model"))
    draw = random.Random(0)
    prompt = draw.choices(range(512), k=299)
    changed = [*prompt[:32], *draw.choices(range(512), k=32), *prompt[64:]]
    sides = {
        "vLLM prefill": "layout=HND",
        "SGLang decode": "engine=sglang,block=4",
        "SGLang prefill": "engine=sglang",
        "vLLM decode": "layout=NHD,block=32",
    }
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[:1] if device == "cuda" else None
    engines = []
    with contextlib.ExitStack() as stack:
        stack.callback(stop_all, engines)
        for name, text in sides.items():
            side = parse_side(name.split()[1], text, model)
            log = tmp_path / f"{name.replace(' ', '-')}.log"
            env = small_environment(side, gpus)
            engines.append(generate.start_side(side, 512, device, env, log, None))
        wait_until_ready(engines, lambda message: None)

        body = {"max_tokens": 1, "temperature": 0, "logprobs": 20}
        expected, control = (
            next_words(engines[-1].complete(prompt=tokens, cache_salt="alone", **body))
            for tokens in (prompt, changed)
        )
        ratios = {}
        for prefill, decode in (engines[:2], engines[2:]):
            response = hand_over(prefill, decode, prompt=prompt, **body)
            tokens_moved = response["kv_transfer_params"]["bytes_transferred"] / TOKEN_BYTES
            assert tokens_moved in (len(prompt) - 1, len(prompt))
            ratio = distance(next_words(response), expected) / distance(control, expected)
            ratios[f"{prefill.product} to {decode.product}"] = ratio
            print(f"{prefill.product} to {decode.product}: off by {ratio:.1%} of the control")
    assert max(ratios.values()) * MARGIN <= 1, ratios


@on_request
def test_first_token_times_both_backends_after_checking_them(run_here, monkeypatch):
    monkeypatch.setattr(sglang_deployments, "SglangEngine", ForkedSglang)
    options = ["--engine", "sglang", "--case", "128", "--case", "load", "--device", "cpu", "--json"]
    status, output, errors = run_here("bench", "first-token", *options)
    assert not status, errors
    report = json.loads(output)
    row, *under_load = report["rows"]
    assert (report["missing"], row["best_peer"]) == ({}, "SGLang's NIXL")
    assert set(row["microseconds"]) == {"altkv", "SGLang's NIXL", "one engine"}
    assert [set(one["microseconds"]) for one in under_load] == [set(row["microseconds"])] * 4
