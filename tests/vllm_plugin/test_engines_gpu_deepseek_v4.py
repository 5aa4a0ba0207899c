"""DeepSeek V4 between two real vLLM engines on one GPU, against the first of them alone.

The first streams its cache in push mode, and the second's is pulled. For each kind of cache, a
control zeroes what has arrived, and the answer must change. Most of the time goes to vLLM's
compilers, so the flags give its kernels as few shapes as can be.
"""

import random
import re

import pytest
import torch

from altkv.harness.router import hand_over
from serving import PUSH_MODE, at_once, erasing, greedy, push, push_identity, received, run_pair

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

# An engine alone computes the last token in a step of its own, as decode does. What moves ends
# within a group of 4 tokens and within one of 128, and has twice the slots that the indexer picks.
STEP = 454
PROMPT = random.Random(0).choices(range(3, 512), k=9 * STEP + 1)
TOLERANCE = 0.006  # for a token's root mean square over the vocabulary. Logits are bf16

COMMON = (
    "--enforce-eager --skip-tokenizer-init --kv-cache-dtype fp8 --moe-backend triton "
    f"--max-logprobs 512 --max-model-len 4608 --max-num-batched-tokens {STEP} "
    f"--kv-cache-memory-bytes {1 << 29} --gpu-memory-utilization 0.05 VLLM_DEEP_GEMM_WARMUP=skip "
    "--sparse-indexer-topk-backend torch"  # the others list their choices in any order
)
SIDES = (
    f"--block-size 256 VLLM_KV_CACHE_LAYOUT=BLHNC {PUSH_MODE}",
    "--block-size 512 VLLM_KV_CACHE_LAYOUT=BLNHC",
)
# name: the layers that have it, as `serving.erasing` takes them
CACHES = {
    "windows": r"swa_cache",
    "latents of 128 tokens": r"\.0\.attn:",
    "their compressor's state": r"\.0\.attn\.compressor",
    "latents of 4 tokens": r"\.1\.attn:",
    "their compressor's overlapping state": r"\.1\.attn\.compressor",
    "the indexer's keys": r"indexer\.k_cache",
    "the indexer's compressor's state": r"indexer\.compressor",
}
# Each of those in turn. A window starts with the block of its first token.
BYTES = (
    2 * (4086 - 3904) * 584
    + 4086 // 128 * 584
    + (4086 - 3952) * 1024 * 4
    + 4086 // 4 * 584
    + (4086 - 4076) * 2048 * 4
    + 4086 // 4 * 132
    + (4086 - 4076) * 512 * 4
)


def request():
    """Tokens are drawn, as the likeliest may repeat, and would then attend to the same slots."""
    drawn = {"temperature": 2, "seed": 0, "max_tokens": 48, "ignore_eos": True}
    return greedy(PROMPT, **drawn, logprobs=512, return_tokens_as_token_ids=True)


def distance(response, expected, label):
    """How far apart two answers' log-probabilities are, at the token where that is furthest."""
    first, second = (
        torch.tensor([[step[f"token_id:{n}"] for n in range(512)] for step in steps])
        for steps in (one["choices"][0]["logprobs"]["top_logprobs"] for one in (response, expected))
    )
    assert first.std(1).min() > 0.1  # which neither NaN nor a model with no opinion has
    furthest = (first - second).square().mean(1).sqrt().max()
    print(f"{label}: off by {furthest:.3g}")
    return furthest


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek-v4")
    with run_pair(folder, "deepseek-v4", COMMON, SIDES, probed=True) as (_, pair):
        yield pair


@pytest.fixture(scope="module")
def alone(engines):
    """Each engine's own answer. They compile their remaining kernels side by side."""
    return at_once(lambda engine: engine.complete(**request()), engines)


def test_vllm_kept_the_sides_apart_and_nothing_goes_as_opaque_pages(engines):
    logs = [engine.log.read_text() for engine in engines]
    assert not any("opaque pages" in log for log in logs)
    pattern = r"holds its shard of CacheSpec.*'fp8_indexer'.* block_size=(\d+),"
    assert [re.findall(pattern, log) for log in logs] == [["64"], ["128"]]


def test_the_engines_agree_with_no_transfer(alone):
    assert distance(*alone, "each engine alone") < TOLERANCE


def test_a_pulled_cache_matches_one_engine(engines, alone):
    response = hand_over(*engines[::-1], **request())
    assert distance(response, alone[0], f"pulled, {received(response)} bytes") < TOLERANCE
    assert received(response) == BYTES


@pytest.mark.parametrize("cache", CACHES)
def test_each_kind_of_cache_would_be_missed(engines, alone, cache):
    with erasing(engines[0], CACHES[cache]):
        response = hand_over(*engines[::-1], **request())
    assert distance(response, alone[0], f"without {cache}") > 2 * TOLERANCE


def test_a_pushed_cache_matches_one_engine(engines, alone):
    response = push(*engines, push_identity(*engines), request())
    assert distance(response, alone[0], f"pushed, {received(response)} bytes") < TOLERANCE
    assert received(response) == BYTES
