"""Real vLLM engines on one GPU, against the same model run alone."""

import json
import random
import re
import subprocess
import sys

import pytest

from altkv.core.layout import VLLM_LAYOUTS
from altkv.harness.engine import Engine, stop_all, wait_until_ready
from altkv.harness.router import hand_over
from models import save_model
from serving import (
    alone,
    assert_round_trip_is_exact,
    assert_same_answer,
    received,
    run_pair,
    scored,
)

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

# One token past a whole number of blocks. An engine that runs this alone for the second time finds
# all the others in its prefix cache, and so computes just what a decode engine does.
PROMPT = random.Random(0).choices(range(3, 512), k=6 * 64 + 1)
TOLERANCE = 1e-4

# name: attention backend, its attention kernel, layout, block size, cache dtype
ENGINES = {
    "custom-LBHNC": ("CUSTOM", "flash", "LBHNC", 16, "auto"),
    "custom-LBNHC": ("CUSTOM", "flash", "LBNHC", 64, "auto"),
    "custom-LHBNC": ("CUSTOM", "flash", "LHBNC", 32, "auto"),
    "custom-BLHNC": ("CUSTOM", "flash", "BLHNC", 16, "auto"),
    "custom-BLNHC": ("CUSTOM", "flash", "BLNHC", 64, "auto"),
    "custom-BHLNC": ("CUSTOM", "flash", "BHLNC", 32, "auto"),
    "custom-triton-LHBNC": ("CUSTOM", "triton", "LHBNC", 32, "auto"),
    "custom-triton-BLNHC": ("CUSTOM", "triton", "BLNHC", 16, "auto"),
    "custom-fp8": ("CUSTOM", "flash", "HND", 16, "fp8"),
    "flash-fp8": ("FLASH_ATTN", "flash", "NHD", 64, "fp8"),
    "flash-HND": ("FLASH_ATTN", "flash", "HND", 64, "auto"),
    "flash-NHD": ("FLASH_ATTN", "flash", "NHD", 16, "auto"),
    "triton-HND": ("TRITON_ATTN", "triton", "HND", 16, "auto"),
    "triton-NHD": ("TRITON_ATTN", "triton", "NHD", 64, "auto"),
    "alone-flash": ("FLASH_ATTN", "flash", "NHD", 16, "auto"),
    "alone-triton": ("TRITON_ATTN", "triton", "NHD", 16, "auto"),
}
EAGER_ENGINES = {"alone-triton": ENGINES["alone-triton"]} | {
    f"pallas-{layout}": ("CUSTOM", "triton", layout, 16 << n % 3, "auto")
    for n, layout in enumerate(VLLM_LAYOUTS)
}
NHD = "VLLM_KV_CACHE_LAYOUT=NHD --block-size 64"
KERNEL_BLOCKS = (
    "--block-size 128 ALTKV_KERNEL_BLOCK=16",
    "--block-size 192 ALTKV_KERNEL_BLOCK=64 VLLM_SSM_CONV_STATE_LAYOUT=DS",
)
BF16 = "--block-size 16"
FP8 = f"--kv-cache-dtype fp8 {NHD}"
INLINE_SCALES = {
    name: f"--attention-backend TRITON_ATTN --kv-cache-dtype {name}_per_token_head"
    for name in ("int8", "int4", "fp8")
}
# name: the model, the tokens that prefill leaves to decode, and each side's flags and variables
OTHER_CACHES = {
    "gemma3": ("gemma3", 1, "--block-size 16", f"--attention-backend FLASH_ATTN {NHD}"),
    "mla-flash": ("mla", 0, "ALTKV_ATTENTION=flash", f"--attention-backend FLASH_ATTN_MLA {NHD}"),
    "mla-triton": ("mla", 0, "ALTKV_ATTENTION=triton", f"--attention-backend TRITON_MLA {NHD}"),
    "mamba": ("mamba", 1, *KERNEL_BLOCKS),
    "delta-net": ("delta-net", 1, *(f"{s} --gdn-prefill-backend triton" for s in KERNEL_BLOCKS)),
    **{name: ("llama", 0, flags, f"{flags} {NHD}") for name, flags in INLINE_SCALES.items()},
}
SMALL_MEMORY = ["--kv-cache-memory-bytes", str(1 << 26), "--gpu-memory-utilization", "0.01"]
GRAPHS = ["--compilation-config", '{"mode":0,"cudagraph_mode":"FULL_DECODE_ONLY"}']
COMMON = " ".join([*SMALL_MEMORY, *GRAPHS, "--attention-backend CUSTOM"])
COMMON += " VLLM_TRITON_FORCE_FIRST_CONFIG=1"  # autotuning is slow, and may differ between engines
BOTH_ROLES = {"kv_role": "kv_both", "kv_connector_extra_config": {"staging_bytes": 1 << 21}}


def start(model, logs, name, backend, kernel, layout, block, dtype, *, flags, connector):
    arguments = ["--attention-backend", backend, "--block-size", str(block), *flags]
    arguments += ["--kv-cache-dtype", dtype, "--max-num-seqs", "4"]
    if connector:
        config = {"kv_connector": "AltKVConnector"} | connector
        arguments += ["--kv-transfer-config", json.dumps(config)]
    env = {"VLLM_KV_CACHE_LAYOUT": layout, "ALTKV_ATTENTION": kernel, "OMP_NUM_THREADS": "1"}
    env["ALTKV_BACKEND"] = "pallas" if name.startswith("pallas") else ""
    return Engine(name, model, arguments, env, logs / f"{name}.log")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model("llama", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def engines(model, tmp_path_factory):
    yield from run_all(ENGINES, model, tmp_path_factory.mktemp("logs"), SMALL_MEMORY + GRAPHS)


@pytest.fixture(scope="module")
def eager_engines(model, tmp_path_factory):
    flags = [*SMALL_MEMORY, "--enforce-eager"]
    yield from run_all(EAGER_ENGINES, model, tmp_path_factory.mktemp("logs"), flags)


def run_all(shapes, model, logs, flags):
    running = {}
    try:
        for name, shape in shapes.items():
            connector = None if name.startswith("alone") else BOTH_ROLES
            running[name] = start(model, logs, name, *shape, flags=flags, connector=connector)
        wait_until_ready(list(running.values()), lambda message: None)
        yield running
    finally:
        stop_all(list(running.values()))


def assert_matches(prefill, decode, reference):
    response = hand_over(prefill, decode, **scored(PROMPT))
    assert_same_answer(
        response, alone(reference, PROMPT), TOLERANCE, f"{prefill.name} to {decode.name}"
    )


@pytest.mark.parametrize(
    ("prefill", "decode", "reference"),
    [
        ("custom-LBHNC", "custom-LBNHC", "alone-flash"),
        ("custom-LBNHC", "custom-LHBNC", "alone-flash"),
        ("custom-LHBNC", "custom-BLHNC", "alone-flash"),
        ("custom-BLHNC", "custom-BLNHC", "alone-flash"),
        ("custom-BLNHC", "custom-BHLNC", "alone-flash"),
        ("custom-BHLNC", "custom-LBHNC", "alone-flash"),
        ("custom-triton-LHBNC", "custom-triton-BLNHC", "alone-triton"),
        ("custom-triton-BLNHC", "custom-triton-LHBNC", "alone-triton"),
        ("custom-fp8", "flash-fp8", "flash-fp8"),
        ("flash-fp8", "custom-fp8", "flash-fp8"),
        ("flash-HND", "flash-NHD", "alone-flash"),
        ("flash-NHD", "flash-HND", "alone-flash"),
        ("triton-HND", "triton-NHD", "alone-triton"),
        ("triton-NHD", "triton-HND", "alone-triton"),
        ("flash-HND", "custom-BLNHC", "alone-flash"),
    ],
)
def test_pair_matches_the_model_run_alone(engines, prefill, decode, reference):
    assert_matches(engines[prefill], engines[decode], engines[reference])
    assert "Graph capturing finished" in engines[decode].log.read_text()


@pytest.mark.parametrize("n", range(6), ids=VLLM_LAYOUTS)
def test_pallas_writes_an_engines_own_cache_in_place(eager_engines, n):
    """vLLM's attention reads the cache through torch, so it shows what torch sees."""
    prefill, decode = (eager_engines[f"pallas-{VLLM_LAYOUTS[i]}"] for i in (n - 1, n))
    assert_matches(prefill, decode, eager_engines["alone-triton"])
    reports = re.findall("altkv's Pallas kernel (.*)", decode.log.read_text())
    assert reports == ["(mosaic_gpu) writes the cache in place"]


def test_one_wrong_cached_token_would_show(engines):
    _, logprobs = alone(engines["alone-flash"], PROMPT)
    _, changed = alone(engines["alone-flash"], [*PROMPT[:100], PROMPT[100] ^ 1, *PROMPT[101:]])
    assert (logprobs - changed).abs().max() > 100 * TOLERANCE


def test_fp8_comes_back_from_bf16_unchanged(tmp_path):
    values = 4 * len(PROMPT) * 4 * 128  # layers, tokens, heads, channels of K and V
    with run_pair(tmp_path, "llama", COMMON, (FP8, BF16, FP8)) as (_, engines):
        assert_round_trip_is_exact(*engines, PROMPT, values, TOLERANCE)


def test_fp8_decode_holds_what_it_would_have_written_itself(tmp_path):
    """With one layer, no key or value depends on what was rounded before it."""
    with run_pair(tmp_path, "one-layer", COMMON, (BF16, FP8)) as (_, pair):
        assert_matches(*pair, pair[1])


@pytest.mark.parametrize("name", OTHER_CACHES)
def test_other_kinds_of_cache_match_prefill_run_alone(tmp_path, name):
    model, held_back, *sides = OTHER_CACHES[name]
    with run_pair(tmp_path, model, COMMON, sides) as (_, pair):
        for prefill, decode in (pair, pair[::-1]):
            response = hand_over(prefill, decode, **scored(PROMPT))
            label = f"{name}, {received(response)} bytes"
            assert_same_answer(response, alone(prefill, PROMPT, held_back), TOLERANCE, label)
            assert "Graph capturing finished" in decode.log.read_text()
            assert "opaque pages" not in decode.log.read_text()


def test_default_memory_settings(engines, model, tmp_path):
    """This engine takes all the memory that the others have left, so it starts after them."""
    shape, connector = ("CUSTOM", "", "NHD", 64, "auto"), {"kv_role": "kv_consumer"}
    engine = start(model, tmp_path, "default-memory", *shape, flags=GRAPHS, connector=connector)
    try:
        wait_until_ready([engine], lambda message: None)
        assert_matches(engines["custom-LBHNC"], engine, engines["alone-flash"])
        log = engine.log.read_text()
        assert re.search("altkv reserved 512 MiB of staging.*Memory after warmup", log, re.S)
    finally:
        engine.stop()


def test_generate_shares_one_gpu(model):
    prompt = " ".join(f"w{token}" for token in PROMPT)
    command = [sys.executable, "-m", "altkv", "generate", model, "--prompt", prompt, "--json"]
    command += ["--device", "cuda", "--decode", "layout=NHD,block=64", "--max-tokens", "5"]
    result = json.loads(subprocess.check_output(command))
    assert len(result["token_ids"]) == 5
    assert result["bytes_transferred"] == len(PROMPT) * 4 * 2 * 4 * 64 * 2
