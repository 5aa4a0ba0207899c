"""The prompt, flags and checks that the tests of each kind of model share."""

import contextlib
import os
import random
from typing import NamedTuple

import pytest
import torch

from altkv.harness.router import hand_over
from models import logprobs_of
from serving import (
    PUSH_MODE,
    answer,
    assert_blocks_are_freed,
    assert_same_answer,
    at_once,
    erasing,
    push,
    push_identity,
    received,
    run_pair,
    scored,
)

on_request = pytest.mark.skipif(
    os.getenv("ALTKV_ALL_ENGINES") != "1", reason="set ALTKV_ALL_ENGINES=1"
)

PROMPT = random.Random(0).choices(range(3, 512), k=310)
TOLERANCE = 1e-4
COMMON = (
    "--enforce-eager --attention-backend CUSTOM --dtype float32 --max-model-len 512 "
    "--max-num-batched-tokens 256 --kv-cache-memory-bytes 33554432 "
    "ALTKV_CPU=1 VLLM_WORKER_MULTIPROC_METHOD=fork"
)
TP2 = "--tensor-parallel-size 2"
NHD = "VLLM_KV_CACHE_LAYOUT=NHD"


def short(prompt, **changes):
    return scored(prompt, max_tokens=4) | changes


def assert_differs(response, expected, label):
    """For a control: the answer is far from the one that `assert_same_answer` would take."""
    distance = (answer(response)[1] - expected[1]).abs().max()
    print(f"{label}: off by {distance:.3g}")
    assert distance > 20 * TOLERANCE


class Pair(NamedTuple):
    """A side is its flags and variables. `floats` is what each side receives of `PROMPT`.

    `erased` names each tensor that a control zeroes, as `serving.erasing` takes it.
    """

    model: str
    sides: tuple[str, str]
    floats: tuple[int, int]
    erased: tuple[str, ...] = ()


@contextlib.contextmanager
def run_site(pair, folder):
    with run_pair(folder, pair.model, COMMON, pair.sides, probed=bool(pair.erased)) as started:
        yield Site(pair, *started)


class Site:
    """A running pair, held to the first engine alone. `decode` is an engine's index."""

    def __init__(self, pair, path, engines):
        self.pair = pair
        self.path = path
        self.engines = engines
        self._answers = {}
        self._pushes = push_identity(*engines[:2]) if PUSH_MODE in pair.sides[0] else None

    def alone(self, prompt):
        if tuple(prompt) not in self._answers:
            self._answers[tuple(prompt)] = answer(self.engines[0].complete(**short(prompt)))
        return self._answers[tuple(prompt)]

    def check(self, response, prompt):
        label = f"{self.pair.model}, {len(prompt)} tokens"
        assert_same_answer(response, self.alone(prompt), TOLERANCE, label)

    def hand_over(self, decode, body):
        """In push mode decode is given no ticket, so whatever it receives came by a stream."""
        if self._pushes and decode == 1:
            response = push(*self.engines[:2], self._pushes, body)
            assert received(response)
            return response
        return hand_over(self.engines[1 - decode], self.engines[decode], **body)

    def check_against_transformers(self, tolerance=TOLERANCE):
        tokens, logprobs = self.alone(PROMPT)
        expected = logprobs_of(self.path, PROMPT, tokens)
        print(f"{self.pair.model} and transformers: off by {(logprobs - expected).abs().max():.2g}")
        torch.testing.assert_close(logprobs, expected, atol=tolerance, rtol=0)

    def check_transfers(self, decode):
        """At 127 tokens the last one's window begins just before a block.

        193 is just past a block, and there a chunk begins.
        """
        prompts = [PROMPT, PROMPT[:127], PROMPT[:193], PROMPT[:2]]
        responses = at_once(lambda prompt: self.hand_over(decode, short(prompt)), prompts)
        for response, prompt in zip(responses, prompts, strict=True):
            self.check(response, prompt)
        assert received(responses[0]) == 4 * self.pair.floats[decode]
        assert_blocks_are_freed(*self.engines)

    def check_prefix_hits(self, decode):
        """Afterwards, a window's first block must not serve a hit if prefill freed its start."""
        body = short(PROMPT)
        for engine in self.engines:
            engine.complete(**body | {"prompt": PROMPT[:200], "max_tokens": 1})
        response = self.hand_over(decode, body)
        assert received(response) < 4 * self.pair.floats[decode]
        self.check(response, PROMPT)
        self.check(self.engines[decode].complete(**body), PROMPT)
        assert_blocks_are_freed(*self.engines)

    def check_erasing_shows(self):
        for pattern in self.pair.erased:
            with erasing(self.engines[0], pattern):
                response = self.hand_over(0, short(PROMPT))
            assert_differs(response, self.alone(PROMPT), f"{self.pair.model} without {pattern}")
