"""Drafters in real engines. A drafter's cache changes no answer, so its own logits are compared."""

import json
from typing import NamedTuple

import pytest
import torch

from altkv.harness.router import hand_over
from engine_sides import COMMON, NHD, PROMPT, TOLERANCE, TP2, on_request, short
from models import save_drafter
from serving import (
    PUSH_MODE,
    answer,
    assert_same_answer,
    erasing,
    push,
    push_identity,
    received,
    run_pair,
)

pytestmark = pytest.mark.long


class Method(NamedTuple):
    """The drafter's layer follows the model's `layers`. `floats` is a token's at TP 1 and TP 2."""

    name: str
    model: str
    layers: int
    floats: tuple[int, int]

    def layer_bytes(self, decode):
        return len(PROMPT) * self.floats[decode] * 4


EAGLE = Method("eagle", "two-heads", 5, (2 * 64, 2 * 64))
MTP = Method("mtp", "mla-mtp", 2, (576, 2 * 576))


@pytest.fixture(
    scope="module", params=[EAGLE, pytest.param(MTP, marks=on_request)], ids=lambda one: one.name
)
def method(request):
    return request.param


@pytest.fixture(scope="module")
def engines(method, tmp_path_factory):
    """Two that speculate, of which the first is in push mode, and one that does not."""
    folder = tmp_path_factory.mktemp("drafter")
    drafter = {"method": method.name, "num_speculative_tokens": 2}
    if method is EAGLE:  # an MTP layer is in the model's own checkpoint
        drafter["model"] = save_drafter(method.model, folder / "drafter")
    settings = json.dumps(drafter, separators=(",", ":"))
    sides = (
        f"--speculative-config {settings} --block-size 16 {PUSH_MODE}",
        f"--speculative-config {settings} {TP2} --block-size 8 {NHD}",
        "--block-size 32",
    )
    with run_pair(folder, method.model, COMMON, sides, probed=True) as (_, engines):
        yield engines


def drafted(decode, prefill=None, pushes=None):
    """A response, and the drafter's log-probabilities over the first two steps after the prompt.

    Later ones are left out, as a step may still run after the response.
    """
    file = decode.log.with_suffix(".drafts")
    file.unlink(missing_ok=True)
    body = short(PROMPT, max_tokens=5)
    if pushes:
        response = push(prefill, decode, pushes, body)
    else:
        response = hand_over(prefill, decode, **body) if prefill else decode.complete(**body)
    *lines, _unfinished = file.read_text().split("\n")
    rows = {(position - step, step): row for position, step, row in map(json.loads, lines)}
    first = min(position for position, _ in rows if position >= len(PROMPT) - 1)
    wanted = [(position, step) for position in (first, first + 1) for step in (0, 1)]
    return response, torch.tensor([rows[key] for key in wanted])


@pytest.fixture(scope="module")
def expected(engines):
    response, drafts = drafted(engines[0])
    return answer(response), drafts


@pytest.mark.parametrize(("prefill", "decode"), [(0, 1), (1, 0)], ids=["pushed", "pulled back"])
def test_a_drafter_on_both_sides_drafts_as_in_one_engine(
    method, engines, expected, prefill, decode
):
    pushes = push_identity(*engines[:2]) if prefill == 0 else None
    response, drafts = drafted(engines[decode], engines[prefill], pushes)
    assert received(response) == (method.layers + 1) * method.layer_bytes(decode)
    assert_same_answer(response, expected[0], TOLERANCE, "a drafter on both sides")
    torch.testing.assert_close(drafts, expected[1], atol=TOLERANCE, rtol=0)


def test_a_drafter_on_decode_alone_starts_from_zeros_and_changes_no_answer(
    method, engines, expected
):
    """The first half is also the control: a drafter whose cache is erased drafts otherwise."""
    decode, speculating_prefill, plain_prefill = engines
    with erasing(decode, rf"layers\.{method.layers}\."):
        response, from_zeros = drafted(decode, speculating_prefill)
    assert_same_answer(response, expected[0], TOLERANCE, "an erased drafter")
    assert (from_zeros - expected[1]).abs().max() > 20 * TOLERANCE

    response, drafts = drafted(decode, plain_prefill)
    assert received(response) == method.layers * method.layer_bytes(0)
    assert_same_answer(response, expected[0], TOLERANCE, "a drafter on decode alone")
    torch.testing.assert_close(drafts, from_zeros, atol=TOLERANCE, rtol=0)
