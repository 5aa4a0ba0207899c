"""Real vLLM engines on the CPU platform that load new weights while they run."""

import pytest

from reloads import assert_transfers_follow_new_scales, run_scaled_pair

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
