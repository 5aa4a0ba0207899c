"""Model families with a kind of cache of their own, between real vLLM engines on the CPU platform.

For each kind, a control zeroes one such tensor on decode once it has arrived, and the answer must
change. That shows both that decode reads what it received, and that the comparison would notice.
The first engine of a pair streams its cache in push mode, and the second's is pulled.
"""

import re

import pytest

from engine_sides import NHD, TOLERANCE, TP2, Pair, on_request, run_site
from serving import PUSH_MODE

pytestmark = pytest.mark.long

OTHER_CONV_ORDER = "VLLM_SSM_CONV_STATE_LAYOUT=DS"
FP8_LATENTS = "--kv-cache-dtype fp8_ds_mla"

# All but the sparse models leave the last of the 310 tokens to decode.
PAIRS = {
    # A token has 656 bytes of latent and 132 of the indexer's key, and each rank needs them all.
    "deepseek-v3.2": Pair(
        "deepseek-v3.2",
        (
            f"{FP8_LATENTS} --block-size 128",
            f"{FP8_LATENTS} {TP2} --block-size 64 VLLM_KV_CACHE_LAYOUT=BLNHC",
        ),
        tuple(copies * 310 * (656 + 132) // 4 for copies in (1, 2)),
        erased=(r"indexer", r"self_attn\.attn"),
    ),
    # The live chunk begins at 288.
    "llama4": Pair(
        "llama4",
        ("--block-size 16", f"{TP2} --block-size 32 {NHD}"),
        ((2 * 309 + 2 * (309 - 288)) * 2 * 64,) * 2,
        erased=(r"layers\.2\.",),
    ),
    "gpt-oss": Pair(
        "gpt-oss",
        ("--block-size 16", f"{TP2} --block-size 8 {NHD}"),
        ((309 + (309 - 272)) * 2 * 128,) * 2,
        erased=(r"\.0\.attn", r"\.1\.attn"),
    ),
    "lfm2": Pair(
        "lfm2",
        ("--block-size 64", f"{TP2} --block-size 96 {NHD} {OTHER_CONV_ORDER}"),
        (2 * 2 * 256 + 309 * 2 * 64,) * 2,
        erased=(r"layers\.2\.",),
    ),
    "falcon-h1": Pair(
        "falcon-h1",
        ("--block-size 64", f"{TP2} --block-size 96 {NHD} {OTHER_CONV_ORDER}"),
        (2 * (3 * (256 + 2 * 2 * 32) + 8 * 32 * 32 + 309 * 2 * 128),) * 2,
        erased=(r"\.3\.mixer:0", r"\.3\.mixer:1", r"\.1\.attn"),
    ),
    # Each rank needs the whole latent. vLLM makes this model's blocks at least 128 tokens.
    "kimi-linear": Pair(
        "kimi-linear",
        ("--block-size 256", f"{TP2} --block-size 128 {NHD} {OTHER_CONV_ORDER}"),
        tuple(2 * (3 * 3 * 128 + 4 * 32 * 32) + copies * 309 * 576 for copies in (1, 2)),
        erased=(r"layers\.2\..*:0", r"layers\.2\..*:1", r"layers\.1\."),
    ),
    # Each rank needs the one group's B and C.
    "granite4": Pair(
        "granite4",
        ("--block-size 96", f"{TP2} --block-size 128 {NHD} {OTHER_CONV_ORDER}"),
        tuple(3 * (256 + copies * 2 * 32) + 8 * 32 * 32 + 309 * 2 * 64 for copies in (1, 2)),
        erased=(r"layers\.0\..*:0", r"layers\.0\..*:1"),
    ),
}
PAIRS["glm-5"] = PAIRS["deepseek-v3.2"]._replace(model="glm-5")
ON_REQUEST = ("granite4", "glm-5")  # whose kinds of cache others have
NAMES = [pytest.param(name, marks=[on_request] if name in ON_REQUEST else []) for name in PAIRS]


@pytest.fixture(scope="module", params=NAMES)
def site(request, tmp_path_factory):
    pair = PAIRS[request.param]
    pair = pair._replace(sides=(f"{pair.sides[0]} {PUSH_MODE}", pair.sides[1]))
    with run_site(pair, tmp_path_factory.mktemp(request.param)) as site:
        yield site


def test_vllm_kept_the_sides_apart(site):
    """It may overrule a flag, as when it enlarges a block to hold a recurrent state."""
    for field in ("layout", "block_size", "tp"):
        pattern = rf"holds its shard of CacheSpec.* {field}=(\S+),"
        first, second = (set(re.findall(pattern, one.log.read_text())) for one in site.engines)
        assert first
        assert second
        assert first.isdisjoint(second)


def test_nothing_goes_as_opaque_pages(site):
    assert not any("opaque pages" in engine.log.read_text() for engine in site.engines)


def test_engine_alone_is_right(site):
    """In fp8, transformers' other order of sums may round a value the other way."""
    site.check_against_transformers(0.01 if FP8_LATENTS in site.pair.sides[0] else TOLERANCE)


@pytest.mark.parametrize("decode", [1, 0], ids=["pushed", "pulled back"])
def test_pair_matches_one_engine(site, decode):
    site.check_transfers(decode)


def test_prefix_hits_before_and_after_a_transfer(site):
    site.check_prefix_hits(decode=1)


def test_each_kind_of_cache_would_be_missed(site):
    site.check_erasing_shows()
