"""Real vLLM engines on one GPU, under settings that bear on staging and on fp8 scales."""

import pytest

from reloads import (
    assert_decode_holds_its_own_cache,
    assert_transfers_follow_new_scales,
    run_scaled_pair,
)

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

COMMON = [
    *("--max-model-len", "128"),
    *("--compilation-config", '{"mode":0,"cudagraph_mode":"FULL_DECODE_ONLY"}'),
]
# Only one engine measures free memory, so that the other's cache cannot spoil the measurement.
SIDES = [
    [*COMMON, "--kv-cache-memory-bytes", str(1 << 26), "--gpu-memory-utilization", "0.01"],
    [*COMMON, "--no-enable-extensible-kv-cache", "--gpu-memory-utilization", "0.1"],
]
VARIABLES = {
    "PYTORCH_ALLOC_CONF": "expandable_segments:True",  # vLLM refuses only the older variable
    "ALTKV_ATTENTION": "triton",
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with run_scaled_pair(tmp_path_factory.mktemp("settings"), SIDES, VARIABLES, {}) as started:
        yield started


def test_a_fixed_cache_among_expandable_segments(pair):
    _, (prefill, decode) = pair
    assert_decode_holds_its_own_cache(prefill, decode)
    log = decode.log.read_text()
    assert "altkv reserved" not in log  # so it was fitted beside vLLM's budget
    assert "altkv has 256 MiB of staging for each role" in log
    assert "Graph capturing finished" in log


def test_transfers_and_graphs_follow_new_fp8_scales(pair):
    model, engines = pair
    assert_transfers_follow_new_scales(model, *engines)
