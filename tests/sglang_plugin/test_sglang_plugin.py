"""The parts of the plugin that need no SGLang: its version check, routes, middleware and ranks."""

import asyncio
import contextlib
import json
import sys
import threading
from types import SimpleNamespace

import pytest

import altkv
from altkv import sglang_plugin
from altkv.sglang_plugin.decode import DecodeRank
from altkv.sglang_plugin.middleware import TransferParams
from altkv.sglang_plugin.routes import RequestRoute, read_route
from altkv.transfer.engine.identity import prompt_identity
from altkv.transfer.engine.rank import RankEndpoints
from altkv.transfer.engine.settings import Roles, Settings

FLAG = "--disaggregation-transfer-backend"
TO_PREFILL = {"prompt": "hello", "stream": True, "kv_transfer_params": {"do_remote_decode": True}}
TO_DECODE = {"do_remote_prefill": True, "remote_request_id": "abc"}


@pytest.mark.parametrize("version", ["0.5.23", "1.1.0", "1.01", "10.0.1"])
def test_another_series_stops_only_a_server_that_asks_for_altkv(monkeypatch, version):
    monkeypatch.setattr(sglang_plugin.metadata, "version", lambda name: version)
    monkeypatch.setattr(sys, "argv", ["sglang", "serve", FLAG, "nixl", "--model-path", "altkv"])
    sglang_plugin.register()
    for words in ([FLAG, "altkv"], [f"{FLAG}=altkv"]):
        monkeypatch.setattr(sys, "argv", ["sglang", "serve", *words])
        with pytest.raises(SystemExit, match=f"supports SGLang 1.0.x, and this is {version}"):
            sglang_plugin.register()


@pytest.mark.parametrize(
    ("host", "room", "problem"),
    [
        ("127.0.0.1", 0, "bootstrap_room must be from 1"),
        ("127.0.0.1", 2**63, "bootstrap_room must be from 1"),
        (RequestRoute("id").pack()[:-9], 1, "bootstrap_host is malformed"),
        (RequestRoute("id", prompts=0).pack(), 1, "bootstrap_host is malformed"),
        (RequestRoute("id").pack() + "é", 1, "bootstrap_host is malformed"),
    ],
)
def test_bad_bootstrap_fields_are_refused(host, room, problem):
    with pytest.raises(altkv.AltKVError, match=problem):
        read_route(host, 8998, room)


def serve(body, *, prefill, status=200, events=None):
    """Return the bodies that reach a server that answers `status`, and the client's response."""
    seen, sent = [], []
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    parts = [{"body": body[:5], "more_body": True}, {"body": body[5:]}]

    async def server(scope, receive, send):
        seen.append((await receive())["body"])
        await send({"type": "http.response.start", "status": status, "headers": []})
        *others, last = events or [b'{"text": ', b'"an answer"}']
        for chunk in others:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body", "body": last})

    async def receive():
        return {"type": "http.request"} | parts.pop(0)

    async def send(message):
        sent.append(message.get("body", b""))

    push_params = (lambda request_id: {"remote_request_id": request_id}) if prefill else None
    scope = {"type": "http", "method": "POST", "path": "/v1/completions"}
    scope["headers"] = [(b"x-request-id", b"abc")]
    asyncio.run(TransferParams(server, push_params)(scope, receive, send))
    return seen, sent[1:] if events else json.loads(b"".join(sent))


def route_of(body):
    fields = json.loads(body)
    return read_route(*(fields[f"bootstrap_{name}"] for name in ("host", "port", "room")))


def test_both_engines_get_one_key_and_prefill_answers_with_its_directory():
    (to_prefill,), answer = serve(TO_PREFILL, prefill=True)
    assert answer == {"text": "an answer", "kv_transfer_params": {"remote_request_id": "abc"}}
    assert json.loads(to_prefill)["stream"] is False
    (to_decode,), answer = serve(TO_PREFILL | {"kv_transfer_params": TO_DECODE}, prefill=False)
    assert answer == {"text": "an answer"}
    prompt = prompt_identity([1])
    assert route_of(to_prefill).key(prompt) == route_of(to_decode).key(prompt)
    assert not route_of(to_decode).hands_over_token


@pytest.mark.parametrize(
    "body",
    [
        b'{"prompt":  "hello"}',
        b'{"kv_transfer_params": ',
        b'["kv_transfer_params"]',
        b'{"kv_transfer_params": 7}',
        b'{"kv_transfer_params": {"do_remote_prefill": true}}',
    ],
)
def test_other_requests_reach_sglang_as_they_were_sent(body):
    assert serve(body, prefill=True) == ([body], {"text": "an answer"})


def test_a_rejection_reaches_the_client_and_the_scheduler():
    (_, stand_in), answer = serve(TO_PREFILL | {"prompt": ["a", "b"]}, prefill=True, status=400)
    assert answer == {"text": "an answer"}
    route = route_of(stand_in)
    assert (route.request_id, route.prompts) == ("abc", 2)
    assert route.rejection == 'HTTP 400, {"text": "an answer"}'

    rooms = {"bootstrap_host": ["h", "h"], "bootstrap_port": [1, 1], "bootstrap_room": [5, 9]}
    (_, *stand_ins), _ = serve(rooms, prefill=False, status=400)
    assert [route_of(one).request_id for one in stand_ins] == ["room 5", "room 9"]


@pytest.mark.parametrize(
    ("event", "is_rejection"),
    [
        ({"error": {"code": 400}}, True),
        ({"meta_info": {"finish_reason": {"type": "abort", "status_code": 503}}}, True),
        ({"error": {"code": 500}}, False),  # a transfer's failure, of which prefill knows
        ({"text": "error", "meta_info": {"finish_reason": None}}, False),
    ],
)
def test_a_stream_may_begin_with_a_rejection(event, is_rejection):
    events = [f"data: {json.dumps(event)}\n\n".encode(), b"data: [DONE]\n\n"]
    seen, sent = serve({"kv_transfer_params": TO_DECODE}, prefill=False, events=events)
    assert (len(seen), sent) == (1 + is_rejection, events)


@pytest.mark.parametrize("is_aborted", [False, True])
def test_a_preempted_request_starts_over_unless_it_was_aborted_meanwhile(is_aborted):
    spec = altkv.CacheSpec(layers=1, kv_heads=1, head_dim=8, dtype="float32", layout="NHD")
    endpoints = RankEndpoints(
        altkv.MixedCache.allocate(altkv.MixedSpec([spec]), num_blocks=1),
        Settings(),
        Roles(sends=False, receives=True),
        model="model",
        staging=[1 << 20],
        host="127.0.0.1",
        port=0,
        backend=None,
    )
    with contextlib.closing(endpoints):
        alone = SimpleNamespace(gather=lambda value: [value])
        rank = DecodeRank(
            endpoints, threading.Event(), None, admission=None, finder=None, ranks=alone
        )
        incoming = rank.add(RequestRoute.of_room("127.0.0.1", 8998, 1), 1, prompt_identity([1]))
        incoming.fail(altkv.TransferError("prefill preempted it", cause="preempted"))
        if is_aborted:
            rank.close(incoming)
        assert rank.ask_again_if_preempted(incoming) is not is_aborted
        assert (incoming.error is not None) is is_aborted
