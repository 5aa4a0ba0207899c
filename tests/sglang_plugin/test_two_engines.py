"""Real SGLang and vLLM engines on the CPU, behind the real routers.

The tests share their engines, and the last two replace SGLang's prefill and kill its decode.
"""

import contextlib
import http.client
import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from two_engines import (
    PROMPT,
    STEP,
    TOLERANCE,
    WAYS,
    ask,
    assert_every_page_is_free,
    assert_same,
    body_for,
    fault,
    gap,
    hand_over,
    healthy_workers,
    post,
    receiver_of,
    run_site,
    save_with_text,
    start_side,
    text_of,
)

from altkv.harness.engine import wait_until_ready
from serving import (
    STORY,
    assert_blocks_are_freed,
    at_once,
    counting,
    failing,
    impatient_client,
    kill,
    metric,
    wait_for,
)

pytestmark = pytest.mark.sglang

TOKEN_BYTES = 2 * 2 * 4 * 32 * 4  # layers, K and V, heads, channels, bytes
LEASE_SECONDS = 20


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sglang")
    with run_site(
        folder,
        save_with_text("two-layers", folder / "model"),
        f"--page-size=4 --chunked-prefill-size={STEP}",
        "--tp-size=2 --page-size=1 --disaggregation-decode-enable-radix-cache",
        f"--max-num-batched-tokens={2 * STEP}",
        settings={"lease_seconds": LEASE_SECONDS},
    ) as site:
        site.expected = ask(site.vllm, body_for(site, PROMPT))
        yield site


@pytest.fixture
def pushing(site):
    """vllm-router asks both engines at once only when it has had an answer from prefill."""
    for router in site.routers.values():
        ask(router, body_for(site, PROMPT[:1], max_tokens=1))


def moved_tokens(way, prompt):
    """SGLang's decode leaves out the last token if it has to run it."""
    return len(prompt) - (way == "from vLLM")


def receiving(site, way, tokens):
    engine = receiver_of(site, way)
    return counting(engine, "altkv_bytes_total", tokens * TOKEN_BYTES, direction="receive")


@pytest.mark.parametrize("way", WAYS)
def test_log_probabilities_are_one_engines_unless_the_bytes_are_spoiled(site, way):
    """vllm-router asks one engine after the other at first, and then both at once."""
    router = site.routers[way]
    for _ in range(2):
        with receiving(site, way, moved_tokens(way, PROMPT)):
            assert_same(ask(router, body_for(site, PROMPT)), site.expected)
    with fault(site, "behind the checksum's back"):
        assert gap(ask(router, body_for(site, PROMPT)), site.expected) > 100 * TOLERANCE


SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "colour": {"enum": ["red", "green", "blue"]}},
    "required": ["ok", "colour"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("way", WAYS)
def test_requests_of_every_kind_get_one_engines_answer(site, way):
    words = ask(site.vllm, body_for(site, STORY))["choices"][0]["logprobs"]["tokens"]
    for prompt, changes in [
        (STORY, {"stop": [words[4]]}),
        (STORY, {"stop": [words[0]]}),
        (PROMPT, {"max_tokens": 1}),
        (PROMPT[:1], {}),
        (PROMPT[:2], {}),
        (PROMPT[:17], {"logprobs": 3}),
    ]:
        body = body_for(site, prompt, **changes)
        expected = ask(site.vllm, body | {"cache_salt": "alone"})
        assert_same(ask(site.routers[way], body), expected)

    status, text = post(site.routers[way], body_for(site, PROMPT, stream=True))
    assert status == 200
    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
    streamed = "".join(choice["text"] for event in events for choice in event["choices"])
    assert streamed == site.expected["choices"][0]["text"]

    prompts = [STORY, STORY[:50], STORY.upper()]
    several = ask(site.routers[way], body_for(site, prompts))["choices"]
    alone = ask(site.vllm, body_for(site, prompts))["choices"]
    assert [choice["text"] for choice in several] == [choice["text"] for choice in alone]


def test_penalties_are_sglangs_own_when_it_runs_the_last_token(site):
    """The two engines apply them differently, so the measure is SGLang's own handover."""
    body = body_for(site, PROMPT[:17], repetition_penalty=1.5, frequency_penalty=1)
    expected = ask(site.routers["SGLang only"], body)
    assert gap(expected, ask(site.routers["SGLang only"], body_for(site, PROMPT[:17]))) > TOLERANCE
    assert_same(ask(site.routers["from vLLM"], body | {"cache_salt": "penalties"}), expected)


@pytest.mark.parametrize("way", WAYS)
def test_chat_under_a_json_grammar(site, way):
    body = {
        "model": site.model,
        "messages": [{"role": "user", "content": STORY}],
        "temperature": 0,
        "max_tokens": 12,
        "logprobs": True,
    }
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    for changes in ({}, {"response_format": schema}):
        expected, given = (
            ask(server, body | changes | {"cache_salt": salt}, "/v1/chat/completions")["choices"][0]
            for server, salt in [(site.vllm, "alone"), (site.routers[way], way)]
        )
        assert given["message"]["content"] == expected["message"]["content"]
    assert given["message"]["content"].startswith("{")


@pytest.mark.parametrize("way", WAYS)
def test_prefix_hits_on_either_side(site, way):
    """A prompt that comes again makes SGLang's prefill free pages that it has just published."""
    router, salt = site.routers[way], {"cache_salt": way}
    shared = 64
    ask(router, body_for(site, (*PROMPT[:shared], "night"), **salt))
    with receiving(site, way, moved_tokens(way, PROMPT) - shared):
        assert_same(ask(router, body_for(site, PROMPT, **salt)), site.expected)
    for response in at_once(lambda _: ask(router, body_for(site, PROMPT, **salt)), range(3)):
        assert_same(response, site.expected)
    if way == "SGLang only":  # all at once, so that each finds the others' pages after its step
        salt = {"cache_salt": "at once"}
        for response in at_once(lambda _: ask(router, body_for(site, PROMPT, **salt)), range(4)):
            assert_same(response, site.expected)
    if way != "from vLLM":
        assert metric(site.prefill, "cached_tokens_total") >= shared


def test_a_ticket_from_vllms_response_serves_and_a_forged_one_does_not(site):
    def ticket_for(body):
        first = body | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        params = ask(site.vllm, first)["kv_transfer_params"]
        return {"do_remote_prefill": True, "altkv": params["altkv"]}

    body = body_for(site, PROMPT)
    params = ticket_for(body)
    forged = params | {"altkv": params["altkv"] | {"tokens": 5}}
    status, text = post(site.decode, body | {"kv_transfer_params": forged})
    assert status == 500
    assert "no usable 'altkv' entry" in text
    assert_same(ask(site.decode, body | {"kv_transfer_params": params}), site.expected)

    # Decode rejects this one before its scheduler sees it, and still frees prefill's blocks.
    body = body_for(site, PROMPT)
    status, _ = post(site.decode, body | {"n": 2, "kv_transfer_params": ticket_for(body)})
    assert status == 400
    assert_blocks_are_freed(site.vllm)


@pytest.mark.parametrize("way", WAYS)
def test_a_prompt_that_is_tokenised_differently_is_refused(site, way):
    prefill, decode = site.vllm if way == "from vLLM" else site.prefill, receiver_of(site, way)
    for prompt in (PROMPT[:9], PROMPT[::-1]):
        body = body_for(site, PROMPT, max_tokens=1)
        if way == "SGLang only":
            body |= {"bootstrap_host": "127.0.0.1", "bootstrap_port": prefill.bootstrap_port}
            body |= {"bootstrap_room": random.randrange(1, 2**60)}
            with ThreadPoolExecutor(1) as pool:
                pool.submit(post, prefill, body)
                status, text = post(decode, body | {"prompt": text_of(prompt)})
        else:
            status, text = hand_over(prefill, decode, body, prompt=text_of(prompt))
        assert status == 500
        message = decode.log.read_text() if decode is site.vllm else text
        assert "tokenise or template it differently" in message
    assert_every_page_is_free(site.prefill, site.decode)


@pytest.mark.parametrize("way", ["to vLLM", "SGLang only"])
def test_prefills_error_reaches_the_client_and_decode_does_not_wait(site, pushing, way):
    """Decode would give up only after 30 s, and with another cause."""
    ranks = 1 if way == "to vLLM" else 2  # each of SGLang's counts for itself
    with failing(receiver_of(site, way), "aborted", by=ranks), fault(site, "reject"):
        status, text = post(site.routers[way], body_for(site, PROMPT))
    assert status >= 400
    assert "too long for this test" in text


def test_what_decode_turns_away_is_freed_on_prefill_at_once(site):
    """Its lease would end with another cause."""
    tokens = list(range(10, 40))
    for path, changes, reason in [
        ("/v1/completions", {"echo": True}, "the prompt's log-probabilities"),
        ("/generate", {"input_ids": tokens * 20, "stream": True}, "context length"),
    ]:
        body = body_for(site, tokens, max_tokens=1)
        params = ask(site.prefill, body | {"kv_transfer_params": {"do_remote_decode": True}})
        body |= changes | {"kv_transfer_params": params["kv_transfer_params"]}
        with counting(site.prefill, "altkv_failures_total", 1, cause="aborted"):
            assert reason in post(site.decode, body, path)[1]


def test_a_spoiled_chunk_fails_its_request(site):
    with fault(site, "in flight"):
        status, text = post(site.routers["SGLang only"], body_for(site, PROMPT))
    assert status == 500
    assert "checksum" in text
    assert metric(site.decode, "altkv_failures_total", cause="checksum") >= 1
    assert_every_page_is_free(site.prefill, site.decode)


@contextlib.contextmanager
def stalled(site, engine, how="stall", tokens=2 * STEP):
    """Give a function that waits until `engine` has what a stalled prefill sends of `PROMPT`.

    That is vLLM's first step, or SGLang's first two: its overlap scheduler takes in a step's result
    only once it has launched the next.
    """

    def unpacked():
        return sum(map(int, re.findall(r"unpacked (\d+) bytes", engine.log.read_text())))

    before = unpacked()
    with fault(site, how):
        yield lambda: wait_for(
            lambda: unpacked() == before + tokens * TOKEN_BYTES, "the first steps"
        )


@pytest.mark.parametrize("way", ["to vLLM", "SGLang only"])
def test_chunks_arrive_while_prefill_is_still_at_work(site, pushing, way):
    with ThreadPoolExecutor(1) as pool, stalled(site, receiver_of(site, way)) as wait_for_steps:
        response = pool.submit(ask, site.routers[way], body_for(site, PROMPT))
        wait_for_steps()
        assert not response.done()
    assert_same(response.result(), site.expected)


def test_a_client_that_hangs_up_during_the_stream_frees_both_engines(site):
    with stalled(site, site.decode) as wait_for_steps:
        with impatient_client(site.routers["SGLang only"], body_for(site, PROMPT)):
            wait_for_steps()
        assert_every_page_is_free(site.decode)
    assert_every_page_is_free(site.prefill)


def test_an_abort_returns_only_when_no_page_is_being_written(site):
    start = len(site.decode.log.read_text())

    def wait_on_both_ranks(words):
        wait_for(lambda: site.decode.log.read_text()[start:].count(words) >= 2, words)

    with fault(site, "long unpack"):
        with impatient_client(site.routers["SGLang only"], body_for(site, PROMPT)):
            wait_on_both_ranks("an unpack has begun")
        wait_on_both_ranks("an abort has begun")
        time.sleep(0.5)
        assert "an abort has returned" not in site.decode.log.read_text()[start:]
    wait_on_both_ranks("an abort has returned")
    assert_every_page_is_free(site.prefill, site.decode)


@pytest.mark.parametrize("way", ["from vLLM", "SGLang only"])
def test_requests_that_decode_retracts_give_the_same_answers(site, way):
    long = {"max_tokens": 24, "ignore_eos": True}
    prompts = [text_of(PROMPT[start : start + 9]) for start in range(4)]
    expected = ask(site.vllm, body_for(site, prompts, **long))["choices"]
    before = metric(site.decode, "num_retracted_requests_total")
    responses = at_once(lambda one: ask(site.routers[way], body_for(site, one, **long)), prompts)
    assert metric(site.decode, "num_retracted_requests_total") > before
    assert [one["choices"][0]["text"] for one in responses] == [one["text"] for one in expected]
    assert_every_page_is_free(site.prefill, site.decode)


def test_a_request_that_vllm_preempts_in_its_stream_is_received_again(site, pushing):
    with ThreadPoolExecutor(1) as pool, stalled(site, site.decode, "preempt") as wait_for_step:
        response = pool.submit(ask, site.routers["from vLLM"], body_for(site, PROMPT))
        wait_for_step()
    assert_same(response.result(), site.expected)
    assert "was preempted, and waits" in site.decode.log.read_text()
    assert_every_page_is_free(site.decode)
    assert_blocks_are_freed(site.vllm)


def test_200_requests_with_disconnects_and_a_prefill_that_is_killed(site):
    draw = random.Random(0)
    prompts = [PROMPT[:1], PROMPT[:20], PROMPT[:STEP], PROMPT[: 2 * STEP + 1], PROMPT]
    expected = [ask(site.vllm, body_for(site, prompt)) for prompt in prompts]
    requests = [
        (draw.choice(WAYS), draw.randrange(len(prompts)), draw.choice([None, draw.random() ** 2]))
        for _ in range(200)
    ]

    def run(request):
        """Return whether the request was answered, or None if its client hung up."""
        way, index, patience = request
        body = body_for(site, prompts[index], cache_salt=draw.choice("abcdefgh"))
        if patience is not None:
            with impatient_client(site.routers[way], body | {"stream": index % 2 == 0}):
                time.sleep(patience)
            return None
        try:
            status, text = post(site.routers[way], body)
        except http.client.HTTPException:
            return False
        if status == 200:
            assert_same(json.loads(text), expected[index])
        return status == 200

    with ThreadPoolExecutor(6) as pool:
        assert False not in list(pool.map(run, requests[:80]))
        with stalled(site, site.decode) as wait_for_steps:
            caught = pool.submit(post, site.routers["SGLang only"], body_for(site, PROMPT))
            wait_for_steps()
            during = pool.map(run, requests[80:110])
            kill(site.prefill)
        assert caught.result()[0] >= 500
        assert False in list(during)

        ports = {"port": site.prefill.port, "bootstrap_port": site.prefill.bootstrap_port}
        site.prefill = start_side(
            site.folder,
            "prefill",
            site.model,
            f"--tp-size=2 --page-size=16 --chunked-prefill-size={STEP} --disable-overlap-schedule",
            name="restarted",
            settings={"lease_seconds": LEASE_SECONDS},
            **ports,
        )
        site.servers.append(site.prefill)
        wait_until_ready([site.prefill], lambda message: None)
        for router in site.routers.values():
            wait_for(lambda r=router: healthy_workers(r) == 2, "a router to find the new engine")
        assert False not in list(pool.map(run, requests[110:]))

    assert metric(site.prefill, "altkv_bytes_total")
    assert metric(site.decode, "altkv_failures_total", cause="aborted")
    assert_every_page_is_free(site.prefill, site.decode)
    assert_blocks_are_freed(site.vllm)


def test_a_decode_that_is_killed_leaves_no_page_on_prefill(site):
    """The new prefill has no overlap scheduler, so it has sent all steps but the last."""
    with ThreadPoolExecutor(1) as pool, stalled(site, site.decode, tokens=3 * STEP) as wait:
        response = pool.submit(post, site.routers["SGLang only"], body_for(site, PROMPT))
        wait()
        kill(site.decode)
    assert response.result()[0] >= 500
    assert_every_page_is_free(site.prefill)
