"""A prompt with an image, between real LLaVA engines."""

import base64
import io
import json
import random

import pytest
from PIL import Image

from altkv.harness.router import hand_over
from engine_sides import COMMON, NHD, PROMPT, TOLERANCE, TP2, assert_differs
from serving import (
    answer,
    assert_same_answer,
    connect,
    erasing,
    failing,
    greedy,
    received,
    run_pair,
)

pytestmark = pytest.mark.long

TEXT = {"type": "text", "text": " ".join(f"w{token}" for token in PROMPT[:20])}
TOKENS = 20 + 64


class Chat:
    """An engine whose `complete` takes a message's parts as the prompt."""

    def __init__(self, engine):
        self.engine = engine
        self.log = engine.log

    def post(self, prompt, **body):
        body |= {"messages": [{"role": "user", "content": prompt}], "logprobs": True}
        with connect(self.engine) as client:
            headers = {"Content-Type": "application/json"}
            client.request("POST", "/v1/chat/completions", json.dumps(body), headers)
            response = client.getresponse()
            return response.status, json.load(response)

    def complete(self, **body):
        status, response = self.post(**body)
        assert status == 200, response
        logprobs = response["choices"][0]["logprobs"]
        logprobs["token_logprobs"] = [token["logprob"] for token in logprobs["content"]]
        return response


def image(seed):
    file = io.BytesIO()
    Image.frombytes("RGB", (32, 32), random.Random(seed).randbytes(32 * 32 * 3)).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def asking(*parts):
    return greedy(parts, max_tokens=4, ignore_eos=True)


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    sides = "--block-size 16", f"{TP2} --block-size 8 {NHD}"
    folder = tmp_path_factory.mktemp("image")
    with run_pair(folder, "llava", COMMON, sides, probed=True) as (_, engines):
        yield [Chat(engine) for engine in engines]


@pytest.mark.parametrize("parts", [(image(0), TEXT), (TEXT, image(0))], ids=["first", "last"])
def test_pair_matches_one_engine(chats, parts):
    """With the image last, the token that decode runs again is one of the image's."""
    expected = answer(chats[0].complete(**asking(*parts)))
    for prefill, decode in (chats, reversed(chats)):
        response = hand_over(prefill, decode, **asking(*parts))
        assert received(response) == 5 * TOKENS * 2 * 64 * 4
        assert_same_answer(response, expected, TOLERANCE, "an image")


def test_another_image_or_an_erased_cache_would_show(chats):
    decode, prefill = chats
    expected = answer(decode.complete(**asking(image(0), TEXT)))
    response = hand_over(prefill, decode, **asking(image(1), TEXT))
    assert_differs(response, expected, "another image")
    with erasing(decode, r"layers\.0\."):
        response = hand_over(prefill, decode, **asking(image(0), TEXT))
    assert_differs(response, expected, "an erased layer")


def test_a_ticket_for_another_image_fails(chats):
    """The two prompts have the same token ids."""
    decode, prefill = chats
    body = asking(image(0), TEXT)
    to_decode = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    ticket = prefill.complete(**body | to_decode)["kv_transfer_params"]
    with failing(decode.engine, "ticket"):
        status, _ = decode.post(**body | {"prompt": [image(1), TEXT]}, kv_transfer_params=ticket)
    assert status == 500
    assert "the ticket is for another prompt (media is" in decode.log.read_text()
