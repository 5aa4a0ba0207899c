"""`altkv doctor --peer`, given what is not a pair of engines. Real ones are in the long tests."""

import contextlib
import http.server
import json
import threading

import pytest

from altkv.doctor.pair import examine_pair
from altkv.harness.engine import reserve_port

MODELS = json.dumps({"data": [{"id": "m", "max_model_len": 64}]})
TICKET = {"ticket": "t", "senders": ["127.0.0.1:1", "127.0.0.1:2"], "tokens": 32}


@contextlib.contextmanager
def server(status, text, params=None):
    """Give the URL of one that answers so to a GET, and to each POST with `params`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self, status, text):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            self.answer(status, text)

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.answer(200, json.dumps({"kv_transfer_params": params}))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{running.server_port}"
        finally:
            running.shutdown()


def findings_of(prefill, decode):
    diagnosis = examine_pair(prefill, decode, lambda message: None)
    assert not diagnosis.ok
    return {finding.check: finding for finding in diagnosis.findings}


@pytest.mark.parametrize("url", ["", "ftp://127.0.0.1", "http://127.0.0.1:port", "http://[::1"])
def test_a_bad_url_is_bad_input(run_here, url):
    status, _, errors = run_here("doctor", "--peer", url, url)
    assert status == 2
    assert "http://HOST:PORT" in errors


def test_an_engine_that_is_down(run_here):
    with reserve_port() as unused, server(200, MODELS) as url:
        down = f"127.0.0.1:{unused.getsockname()[1]}"
        status, output, _ = run_here("doctor", "--peer", f"{url}/v1/", down)
    assert status == 1
    assert "start the engine" in output
    assert "Problems: 1." in output


@pytest.mark.parametrize(
    ("status", "text", "remedy"),
    [
        (401, "", "VLLM_API_KEY"),
        (302, "", "the URL of the engine itself"),
        (200, "<html>", "the URL of the engine itself"),
        (200, '{"data": []}', "the URL of the engine itself"),
    ],
)
def test_a_server_that_does_not_answer_as_an_engine(status, text, remedy):
    with server(status, text) as url:
        assert remedy in findings_of(url, url)["prefill"].remedy


def test_an_sglang_server_is_not_tried():
    sglang = json.dumps({"data": [{"id": "m", "owned_by": "sglang"}]})
    with server(200, MODELS) as prefill, server(200, sglang) as decode:
        findings = examine_pair(prefill, decode, lambda message: None).findings
    assert [finding.status for finding in findings] == ["ok", "warning"]
    assert "no cache was moved" in findings[1].detail


def test_a_decode_of_the_last_release():
    with server(200, MODELS, {"altkv": TICKET}) as url:
        assert "later than 0.1.0" in findings_of(url, url)["decode"].remedy


def test_a_rank_that_cannot_be_reached_is_named():
    failure = {"rank": 0, "cause": "timeout", "message": "sender 127.0.0.1:2: nothing arrived"}
    with server(200, MODELS, {"altkv": TICKET, "altkv_doctor": {"failures": [failure]}}) as url:
        findings = findings_of(url, url)
    statuses = [findings[check].status for check in ("fit", "prefill rank 0", "prefill rank 1")]
    assert statuses == ["absent", "absent", "problem"]
    assert "first_port" in findings["prefill rank 1"].remedy
