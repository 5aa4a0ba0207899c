"""The manual's example in which vLLM prefills and plain JAX decodes, with the manual's command."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from altkv.harness.engine import CPU_ENVIRONMENT, wait_until_ready
from forked_engines import start_engine
from serving import STORY, assert_blocks_are_freed, running

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]
TOKEN_BYTES = 30 * 2 * 3 * 64 * 4


def test_a_jax_decoder_continues_with_vllms_tokens(tmp_path):
    """The prompt takes several of each side's blocks, and the decoder runs only its last token."""
    page = (ROOT / "docs" / "jax.md").read_text().replace("\\\n", "")
    model, *flags = shlex.split(re.search(r"^ALTKV_CPU=1 vllm serve (.*)", page, re.M)[1])
    env = CPU_ENVIRONMENT | {"OMP_NUM_THREADS": "1"}
    with running() as engines:
        engines.append(engine := start_engine("prefill", model, flags, env, tmp_path / "log"))
        wait_until_ready(engines, lambda message: None)
        command = [sys.executable, ROOT / "examples" / "jax_decoder.py", engine.url, STORY]
        printed = subprocess.check_output(
            command, text=True, env=os.environ | {"no_proxy": "127.0.0.1"}
        )
        assert_blocks_are_freed(engine)
        alone = engine.complete(prompt=STORY, max_tokens=24, temperature=0, ignore_eos=True)
    count, text = alone["usage"]["prompt_tokens"], alone["choices"][0]["text"]
    assert printed.splitlines() == [
        f"received {count * TOKEN_BYTES:,} bytes for {count} tokens",
        f"JAX  {text!r}",
        f"vLLM {text!r}",
        "all 24 tokens are the same",
    ]
