"""Real engines whose attention backend keeps its pages in a format that altkv does not know."""

import re

import pytest

import altkv
from altkv.harness.router import hand_over
from engine_sides import PROMPT, Pair, run_site, short
from serving import PUSH_MODE, failing

pytestmark = pytest.mark.long

ALIKE = "SHUFFLED_PAGES=1 --block-size 16"
# Pages move whole, so the 310 tokens take 320 slots.
PAIR = Pair(
    "two-heads",
    (f"{ALIKE} {PUSH_MODE}", ALIKE, "SHUFFLED_PAGES=1 --block-size 32"),
    (5 * 320 * 2 * 64,) * 2,
    erased=(r"layers\.3\.",),
)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with run_site(PAIR, tmp_path_factory.mktemp("opaque")) as site:
        yield site


def test_each_engine_says_what_it_does_not_know(site):
    for engine in site.engines:
        assert re.search("as opaque pages.*ShuffledBackend", engine.log.read_text())


def test_like_engines_match_one_engine(site):
    site.check_against_transformers()
    site.check_transfers(decode=1)
    site.check_transfers(decode=0)
    site.check_prefix_hits(decode=1)


def test_a_layers_pages_would_be_missed(site):
    site.check_erasing_shows()


def test_another_block_size_is_refused_by_name(site):
    prefill, _, decode = site.engines
    with failing(decode, "refused"), pytest.raises(altkv.TransferError, match="Error 500"):
        hand_over(prefill, decode, **short(PROMPT))
    assert re.search("altkv could not load.*the block size.*16.*32", decode.log.read_text())
