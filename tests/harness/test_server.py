"""Starting and querying a server, and saying why it failed."""

import sys

import pytest

import altkv
from altkv.harness.engine import Server, log_folder, wait_until_ready

# It answers a POST with the status that the body asks for.
ECHO_SERVER = """
import http.server, json, sys

class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.answer(200, 'vllm:used{kind="a"} 2\\nvllm:used{kind="b"} 3\\n')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.answer(body["status"], json.dumps({"error": {"message": "too long"}} | body))

http.server.HTTPServer((sys.argv[2], int(sys.argv[4])), Handler).serve_forever()
"""


def test_a_refusal_is_told_from_a_failure(tmp_path):
    server = Server("test", [sys.executable, "-c", ECHO_SERVER], {}, tmp_path / "log")
    try:
        wait_until_ready([server], lambda message: None)
        assert server.complete(status=200)["status"] == 200
        assert (server.metrics().total("used"), server.metrics().total("used", kind="b")) == (5, 3)
        with pytest.raises(altkv.AltKVError, match="refused the request: too long") as refusal:
            server.complete(status=400)
        assert not isinstance(refusal.value, altkv.TransferError)
        with pytest.raises(altkv.TransferError, match=r"failed \(HTTP Error 500.*its log is"):
            server.complete(status=500)
    finally:
        server.stop()
    with pytest.raises(altkv.TransferError, match="Connection refused"):
        server.metrics()


@pytest.mark.parametrize(
    "ending",
    [
        "ValueError: the cause",
        "(EngineCore pid=1) ERROR 01-01 00:00:00 [core.py:1] ValueError: the cause\n"
        "RuntimeError: Engine core initialization failed",
    ],
)
def test_a_failed_start_names_its_cause_and_not_an_optional_import(tmp_path, ending):
    log = f"ModuleNotFoundError: No module named 'optional'\n{ending}"
    server = Server("test", [sys.executable, "-c", f"print({log!r})"], {}, tmp_path / "log")
    with pytest.raises(altkv.AltKVError, match="did not start: ValueError: the cause"):
        wait_until_ready([server], lambda message: None)
    server.stop()


def test_logs_are_kept_only_if_a_message_points_to_them(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    missing = {"one": "it needs a GPU"}
    with log_folder(missing.values()):
        pass
    with log_folder(missing.values()) as folder:
        missing["another"] = f"see {folder / 'its.log'}"
    assert list(tmp_path.iterdir()) == [folder]
