"""A `vllm serve` process on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from altkv.errors import AltKVError, TransferError

START_SECONDS = 1800
REQUEST_SECONDS = 1800

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_PORT": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_COLOR": "0",
    "PYTHONUNBUFFERED": "1",
    # In altkv's checkout, vLLM would otherwise import our triton_kernels/ as OpenAI's.
    "PYTHONSAFEPATH": "1",
}

_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_LOG_PREFIX = re.compile(r"^(\(.*? pid=\d+\) *)*(\w+ [\d-]+ [\d:]+ \[.*?\] *)?")


class Server:
    """Starts at once. `stop` ends all its processes, and so does the death of this one."""

    def __init__(
        self, name: str, command: Sequence[str], env: Mapping[str, str], log: Path, port: int = 0
    ) -> None:
        self.name, self.log = name, log
        # Held open without listening, so that no other process is given this port meanwhile.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", port))
        port = self.port = self._reservation.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        serve = [*command, "--host", "127.0.0.1", "--port", str(port)]
        # A key meant for the user's own servers would lock this process out of these.
        inherited = {key: value for key, value in os.environ.items() if key != "VLLM_API_KEY"}
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "altkv.servers.leash", *serve],
                env=inherited | ENVIRONMENT | dict(env),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.pid = self._process.pid

    def is_ready(self) -> bool:
        if self._process.poll() is not None:
            raise AltKVError(f"the {self.name} engine did not start: {self._cause()}")
        try:
            _http.open(f"{self.url}/health", timeout=5).close()
        except OSError:
            return False
        return True

    def complete(self, **body: Any) -> Any:
        """Post to `/v1/completions`, and return the response's JSON."""
        headers = {"Content-Type": "application/json"}
        data = json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url}/v1/completions", data, headers)
        try:
            with _http.open(request, timeout=REQUEST_SECONDS) as response:
                return json.load(response)
        except OSError as error:
            if isinstance(error, urllib.error.HTTPError) and error.code == 400:
                reason = json.load(error)["error"]["message"]
                raise AltKVError(f"the {self.name} engine refused the request: {reason}") from None
            raise TransferError(
                f"the {self.name} engine failed ({error}): {self._cause()}"
            ) from None

    def last_log_line(self) -> str:
        return next(reversed(self._log_lines()), "importing vLLM")

    def begin_stop(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._reservation.close()

    def stop(self) -> None:
        self.begin_stop()
        self._process.wait()

    def _log_lines(self) -> list[str]:
        lines = self.log.read_text(errors="replace").splitlines()
        return [text for line in lines if (text := _LOG_PREFIX.sub("", line).strip())]

    def _cause(self) -> str:
        """The first error in the log: the later ones only report that a subprocess failed."""
        lines = self._log_lines()
        ours = [line for line in lines if re.match(r"altkv could not|altkv\.errors\.", line)]
        others = [
            line for line in lines if re.match(r"[\w.]*(Error|Exception): |Value error", line)
        ]
        return f"{next(iter(ours + others), self.last_log_line())} (its log is {self.log})"


class Engine(Server):
    def __init__(
        self,
        name: str,
        model: str,
        arguments: Sequence[str],
        env: Mapping[str, str],
        log: Path,
        port: int = 0,
    ) -> None:
        serve = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *arguments]
        super().__init__(name, serve, env, log, port)


def wait_until_ready(engines: Sequence[Server], progress: Callable[[str], None]) -> None:
    started = time.monotonic()
    while waiting := [engine for engine in engines if not engine.is_ready()]:
        if (elapsed := time.monotonic() - started) > START_SECONDS:
            late = waiting[0]
            raise AltKVError(
                f"the {late.name} engine is not up after {elapsed:.0f} s: see {late.log}"
            )
        progress("; ".join(f"{engine.name}: {engine.last_log_line()[:60]}" for engine in waiting))
        time.sleep(0.5)


def stop_all(engines: Sequence[Server]) -> None:
    for engine in engines:
        engine.begin_stop()
    for engine in engines:
        engine.stop()
