"""Prefill context parallelism, in a real vLLM engine on the CPU platform, with a plain decode."""

import pytest

from altkv.harness.router import hand_over
from engine_sides import COMMON, PROMPT, TOLERANCE, short
from serving import (
    PRODUCER,
    PUSH_MODE,
    answer,
    assert_blocks_are_freed,
    assert_same_answer,
    push,
    push_identity,
    received,
    run_pair,
)

pytestmark = pytest.mark.long

SIDES = (
    f"--prefill-context-parallel-size 2 {PRODUCER} {PUSH_MODE} --block-size 16",
    "--block-size 32",
)


def test_one_replica_sends_and_both_free_their_blocks(tmp_path):
    with run_pair(tmp_path, "mla", COMMON, SIDES) as (_, (prefill, decode)):
        expected = answer(decode.complete(**short(PROMPT)))
        pulled = hand_over(prefill, decode, **short(PROMPT))
        pushed = push(prefill, decode, push_identity(prefill, decode), short(PROMPT))
        for response in (pulled, pushed):
            assert_same_answer(response, expected, TOLERANCE, "from two PCP ranks")
            assert received(response) == 3 * len(PROMPT) * 576 * 4
        assert_blocks_are_freed(prefill, decode)
        assert prefill.log.read_text().count("holds its shard") == 1
