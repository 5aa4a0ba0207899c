"""Real vLLM engines on the CPU platform that load new weights while they run."""

import shutil

import pytest

import altkv
from altkv.harness.router import hand_over
from reloads import PROMPT, assert_transfers_follow_new_scales, reload_weights, run_scaled_pair
from serving import received, scored

pytestmark = pytest.mark.long

FLAGS = ["--enforce-eager", "--max-model-len", "128", "--kv-cache-memory-bytes", str(1 << 22)]
VARIABLES = {"ALTKV_CPU": "1", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reload")
    with run_scaled_pair(folder, [FLAGS, FLAGS], VARIABLES, {"staging_bytes": 1 << 22}) as started:
        yield started


def test_transfers_follow_new_fp8_scales(pair):
    model, engines = pair
    assert_transfers_follow_new_scales(model, *engines)


def test_a_reload_from_another_path_on_one_side_is_refused(pair, tmp_path):
    model, (prefill, decode) = pair
    reload_weights(decode, weights_path=str(shutil.copytree(model, tmp_path / "other")))
    try:
        with pytest.raises(altkv.AltKVError):
            hand_over(prefill, decode, **scored(PROMPT))
        assert "weights reloaded from" in decode.log.read_text()
    finally:
        reload_weights(decode, weights_path=model)
    assert received(hand_over(prefill, decode, **scored(PROMPT)))
