"""Every kind of cache, between real vLLM engines of different shapes on the CPU platform.

Each engine has both roles, so a pair is tried in both directions. A pair takes about a minute on
two cores. A few that have every kind between them always run, and the rest only when asked for.
"""

import json
import subprocess
import sys

import pytest

from altkv.harness.router import hand_over
from engine_sides import (
    COMMON,
    NHD,
    PROMPT,
    TOLERANCE,
    TP2,
    Pair,
    assert_differs,
    on_request,
    run_site,
    short,
)
from models import greedy_tokens, save_model
from serving import (
    alone,
    assert_round_trip_is_exact,
    assert_same_answer,
    received,
    run_pair,
    scored,
)

pytestmark = pytest.mark.long

TP4 = "--tensor-parallel-size 4"
PP2 = "--pipeline-parallel-size 2"
DCP2 = "--decode-context-parallel-size 2"
BF16 = "--dtype bfloat16 --block-size 16"
FP8 = f"--dtype bfloat16 --kv-cache-dtype fp8 --block-size 32 {NHD}"


def mamba_floats(groups, kv_heads=2):
    """Three layers of three conv rows and an SSM state, and two of attention."""
    return 3 * (3 * (256 + 2 * groups * 32) + 8 * 32 * 32) + 2 * 309 * kv_heads * 128


# Of the 309 tokens that move with a window of 32, the live ones begin at 278.
PAIRS = {
    "gemma3-tp": Pair(
        "gemma3",
        ("--block-size 8", f"{TP2} --block-size 32 {NHD}"),
        ((2 * 309 + 3 * (309 - 272)) * 4 * 128,) * 2,
    ),
    "gemma4-tp": Pair(
        "gemma4",
        ("--block-size 16", f"{TP2} --block-size 8 {NHD}"),
        tuple(2 * 309 * copies * 192 + 2 * (309 - 272) * 4 * 64 for copies in (1, 2)),
    ),
    "mimo-tp": Pair(
        "mimo",
        ("--block-size 16", f"{TP2} --block-size 8 {NHD}"),
        tuple((309 * copies + 2 * (309 - 272) * 2) * 80 for copies in (1, 2)),
    ),
    "replicated-heads": Pair(
        "two-heads",
        ("--block-size 16", f"{TP4} --block-size 8 {NHD}"),
        (5 * 310 * 2 * 64, 5 * 310 * 4 * 64),
    ),
    "pp": Pair(
        "two-heads",
        ("--block-size 16", f"{PP2} --block-size 8 VLLM_KV_CACHE_LAYOUT=BLNHC"),
        (5 * 310 * 2 * 64,) * 2,
    ),
    "dcp": Pair(
        "two-heads",
        ("--block-size 16", f"{TP4} {DCP2} --cp-kv-cache-interleave-size 4 --block-size 8"),
        (5 * 310 * 2 * 64,) * 2,
    ),
    "mla-tp": Pair(
        "mla", ("--block-size 16", f"{TP2} --block-size 32"), (3 * 310 * 576, 2 * 3 * 310 * 576)
    ),
    "mla-pp-dcp": Pair(
        "mla", (f"{PP2} --block-size 16", f"{TP2} {DCP2} --block-size 8"), (3 * 310 * 576,) * 2
    ),
    "mamba-tp-kernel-blocks": Pair(
        "mamba",
        (
            "--block-size 64 ALTKV_KERNEL_BLOCK=16",
            f"{TP2} --block-size 96 ALTKV_KERNEL_BLOCK=32 VLLM_SSM_CONV_STATE_LAYOUT=DS",
        ),
        (mamba_floats(2),) * 2,
    ),
    "mamba-one-group-pp-tp": Pair(
        "mamba-one-group",
        (f"{PP2} --block-size 64", f"{TP2} --block-size 96 {NHD}"),
        (mamba_floats(1), mamba_floats(2)),
    ),
    "delta-net-tp": Pair(
        "delta-net",
        ("--block-size 48", f"{TP2} --block-size 80 VLLM_SSM_CONV_STATE_LAYOUT=DS"),
        (3 * (3 * 384 + 4 * 64 * 32) + 309 * 2 * 128,) * 2,
    ),
}
ALWAYS = ["gemma4-tp", "mimo-tp", "mla-pp-dcp", "mamba-tp-kernel-blocks", "delta-net-tp"]
OTHERS = [pytest.param(name, marks=on_request) for name in PAIRS if name not in ALWAYS]


@pytest.fixture(scope="module", params=ALWAYS + OTHERS)
def site(request, tmp_path_factory):
    with run_site(PAIRS[request.param], tmp_path_factory.mktemp(request.param)) as site:
        yield site


def test_engine_alone_is_right_and_one_wrong_token_would_show(site):
    if site.pair.model != "mimo":  # transformers always gives it attention sinks
        site.check_against_transformers()
    changed = site.engines[0].complete(**short([*PROMPT[:300], PROMPT[300] ^ 1, *PROMPT[301:]]))
    assert_differs(changed, site.alone(PROMPT), "one wrong token")


@pytest.mark.parametrize("decode", [1, 0], ids=["forth", "back"])
def test_pair_matches_one_engine(site, decode):
    site.check_transfers(decode)


@pytest.mark.parametrize("decode", [1, 0], ids=["forth", "back"])
def test_prefix_hits_before_and_after_a_transfer(site, decode):
    site.check_prefix_hits(decode)


@on_request
def test_fp8_comes_back_from_bf16_unchanged(tmp_path):
    values = 5 * 193 * 2 * 64  # layers, tokens, heads, channels of K and V
    with run_pair(tmp_path, "two-heads", COMMON, (FP8, BF16, FP8)) as (_, engines):
        assert_round_trip_is_exact(*engines, PROMPT[:193], values, TOLERANCE)


def test_fp8_decode_holds_what_it_would_have_written_itself(tmp_path):
    """With one layer, no key or value depends on what was rounded before it."""
    with run_pair(tmp_path, "one-layer", COMMON, (BF16, FP8)) as (_, (wide, narrow)):
        response = hand_over(wide, narrow, **scored(PROMPT[:193]))
        assert_same_answer(response, alone(narrow, PROMPT[:193]), TOLERANCE, "one layer to fp8")
        assert received(response) == 193 * 8 * 128  # a byte for each value
        assert "bfloat16 values to its own cache's fp8_e4m3" in narrow.log.read_text()


@on_request
@pytest.mark.parametrize(
    ("model", "prefill", "decode"),
    [
        ("mamba", "pp=2,block=64,kernel_block=16,conv=DN", "tp=2,layout=NHD"),
        ("mla", "block=8", "dcp=2,interleave=4"),
        ("gemma4", "block=8", "layout=NHD"),
    ],
)
def test_generate_tells_vllm_the_whole_side(tmp_path, model, prefill, decode):
    path = save_model(model, tmp_path)
    prompt = " ".join(f"w{token}" for token in PROMPT)
    command = [sys.executable, "-m", "altkv", "generate", path, "--prompt", prompt, "--json"]
    command += ["--prefill", f"{prefill},dtype=fp32", "--decode", f"{decode},dtype=fp32"]
    result = json.loads(subprocess.check_output([*command, "--device", "cpu", "--max-tokens", "4"]))
    assert result["token_ids"] == greedy_tokens(path, prompt, 4)[1]
    assert result["bytes_transferred"] > 0
