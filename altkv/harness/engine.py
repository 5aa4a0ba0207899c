"""Start, query and stop a `vllm serve` process, or another HTTP server, on loopback."""

import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from altkv.errors import AltKVError, TransferError

START_SECONDS = 1800
REQUEST_SECONDS = 1800
HEALTH_SECONDS = 5
JSON_HEADERS = {"Content-Type": "application/json"}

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
    # In altkv's checkout, vLLM would otherwise import its triton_kernels/ as OpenAI's.
    "PYTHONSAFEPATH": "1",
}
# `vllm serve` would spawn, and each worker would then import vLLM all over again.
CPU_ENVIRONMENT = {"ALTKV_CPU": "1", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}

# As in "(EngineCore pid=1) ERROR 01-01 00:00:00 [core.py:1] ", or "[2026-01-01 00:00:00 TP0] ".
_LOG_PREFIX = re.compile(
    r"^(\(.*? pid=\d+\) *)*(\w+ [\d-]+ [\d:]+ \[.*?\] *|\[[\d-]+ [\d:]+.*?\] *)?"
)
_ALTKV_ERROR = re.compile(r"altkv could not|altkv cannot|altkv\.errors\.")
# pydantic's count of errors says nothing: the cause follows it, as "Value error, ...".
_ANY_ERROR = re.compile(r"[\w.]*(Error|Exception): (?!\d+ validation)|Value error")


def reserve_port(port: int = 0) -> socket.socket:
    """Bind a loopback port without listening, so that no other process is given it meanwhile."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", port))
    return reservation


@contextlib.contextmanager
def log_folder(messages: Iterable[str] = ()) -> Iterator[Path]:
    """Yield a new folder, and delete it afterwards unless something may point the user to it.

    That is an `AltKVError` that passes through, or one of `messages`, which is read on leaving.
    """
    folder = Path(tempfile.mkdtemp(prefix="altkv-"))
    keep = False
    try:
        yield folder
    except AltKVError:
        keep = True
        raise
    finally:
        if not keep and not any(str(folder) in message for message in messages):
            shutil.rmtree(folder)


class MetricsSnapshot:
    """An engine's Prometheus metrics at one moment."""

    def __init__(self, text: str, prefix: str = "vllm") -> None:
        self._lines = text.splitlines()
        self._prefix = prefix

    def values(self, name: str, **labels: str) -> list[float]:
        """Return the samples of `<prefix>:<name>` that have these labels."""
        from prometheus_client.parser import text_string_to_metric_families

        text = "\n".join(line for line in self._lines if name in line)
        return [
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == f"{self._prefix}:{name}" and labels.items() <= sample.labels.items()
        ]

    def total(self, name: str, **labels: str) -> float:
        """Return the sum of those samples, which is 0 if there are none."""
        return sum(self.values(name, **labels))


class Server:
    """An HTTP server that starts at once, under a watchdog.

    `stop` ends all its processes, and so does the death of this one. Any number of threads may
    send it requests, and one thread pauses and stops it.

    Args:
        name: What messages call it.
        command: Its command line, to which `--host` and `--port` are added.
        env: Environment variables, over this process's and `ENVIRONMENT`.
        log: The file for its output.
        port: Its port on loopback, or 0 for any that is free.
    """

    product = "vLLM"  # in lower case, its metrics' names begin with this

    def __init__(
        self, name: str, command: Sequence[str], env: Mapping[str, str], log: Path, port: int = 0
    ) -> None:
        self.name = name
        self.log = log
        self._reservation = reserve_port(port)
        self._paused: list[psutil.Process] = []
        self.port = self._reservation.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        serve = [*command, "--host", "127.0.0.1", "--port", str(self.port)]
        # A key meant for the user's own servers would lock this process out of these.
        inherited = {key: value for key, value in os.environ.items() if key != "VLLM_API_KEY"}
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "altkv.harness.watchdog", *serve],
                env=inherited | ENVIRONMENT | dict(env),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.pid = self._process.pid

    def connection(self, timeout: float) -> http.client.HTTPConnection:
        """Return a new connection to it, not yet opened. It ignores any proxy settings."""
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout)

    def is_ready(self) -> bool:
        """Tell whether it answers its health check. Raises `AltKVError` if it has exited."""
        if self._process.poll() is not None:
            raise AltKVError(f"the {self.name} engine did not start: {self._cause()}")
        try:
            response, _ = self._exchange("/health", None, HEALTH_SECONDS)
        except (OSError, http.client.HTTPException):
            return False
        return response.status == http.HTTPStatus.OK

    def complete(self, **body: Any) -> Any:
        """Post to `/v1/completions`, and return the response's JSON.

        Raises:
            AltKVError: It refused the request.
            TransferError: It failed in any other way.
        """
        return json.loads(self._fetch("/v1/completions", json.dumps(body).encode()))

    def metrics(self) -> MetricsSnapshot:
        """Read its Prometheus metrics. Raises `TransferError` if it does not answer."""
        return MetricsSnapshot(self._fetch("/metrics").decode(), self.product.lower())

    def failure(self, symptom: str) -> TransferError:
        """Return an error that names the symptom, the cause in the log, and the log's path."""
        return TransferError(f"the {self.name} engine failed ({symptom}): {self._cause()}")

    def processes(self) -> list[psutil.Process]:
        """Return its processes, without the watchdog, which must stay awake to end them."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process.poll() is None:
                return psutil.Process(self.pid).children(recursive=True)
        return []

    def pause(self, paused: bool) -> None:
        """Suspend or resume its processes."""
        if paused:
            for process in self.processes():
                self._paused.append(process)
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
        else:
            for process in self._paused:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.resume()
            self._paused = []

    def last_log_line(self) -> str:
        """Return what it logged last, to show progress."""
        return next(reversed(self._log_lines()), f"importing {self.product}")

    def begin_stop(self) -> None:
        """Tell the watchdog to end it, without waiting."""
        assert self._process.stdin is not None
        self.pause(False)
        self._process.stdin.close()
        self._reservation.close()

    def stop(self) -> None:
        """End all its processes, and wait until they have gone."""
        self.begin_stop()
        self._process.wait()

    def _exchange(
        self, path: str, body: bytes | None, timeout: float
    ) -> tuple[http.client.HTTPResponse, bytes]:
        with contextlib.closing(self.connection(timeout)) as connection:
            connection.request("GET" if body is None else "POST", path, body, JSON_HEADERS)
            response = connection.getresponse()
            return response, response.read()

    def _fetch(self, path: str, body: bytes | None = None) -> bytes:
        try:
            response, content = self._exchange(path, body, REQUEST_SECONDS)
        except (OSError, http.client.HTTPException) as error:
            raise self.failure(str(error)) from None
        if response.status == http.HTTPStatus.BAD_REQUEST:
            refusal = json.loads(content)
            reason = refusal.get("error", refusal)["message"]  # SGLang's is not nested
            raise AltKVError(f"the {self.name} engine refused the request: {reason}")
        if response.status != http.HTTPStatus.OK:
            raise self.failure(f"HTTP Error {response.status}: {response.reason}")
        return content

    def _log_lines(self, having: str = "") -> list[str]:
        """Return the log's lines that have that text, without their prefixes."""
        lines = self.log.read_text(errors="replace").splitlines()
        texts = [_LOG_PREFIX.sub("", line).strip() for line in lines if having in line]
        return [text for text in texts if text]

    def _cause(self) -> str:
        """Find the line of the log that best explains a failure.

        That is altkv's first error, or else the first that vLLM logs as one: later ones only say
        that a subprocess failed. Failing both it is the last traceback, as an optional import
        that fails prints one too.
        """
        lines = self._log_lines()
        candidates = [
            *filter(_ALTKV_ERROR.match, lines),
            *filter(_ANY_ERROR.match, self._log_lines(" ERROR ")),
            *filter(_ANY_ERROR.match, reversed(lines)),
            self.last_log_line(),
        ]
        return f"{candidates[0]} (its log is {self.log})"


class Engine(Server):
    """A `Server` that runs `vllm serve MODEL ARGUMENTS...` with this process's Python."""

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
    """Wait until all are healthy, and meanwhile call `progress` with their latest log lines.

    Raises:
        AltKVError: One has exited, or is not up after `START_SECONDS`.
    """
    started = time.monotonic()
    while waiting := [engine for engine in engines if not engine.is_ready()]:
        elapsed = time.monotonic() - started
        if elapsed > START_SECONDS:
            late = waiting[0]
            raise AltKVError(
                f"the {late.name} engine is not up after {elapsed:.0f} s: see {late.log}"
            )
        progress("; ".join(f"{engine.name}: {engine.last_log_line()[:60]}" for engine in waiting))
        time.sleep(0.5)


def stop_all(engines: Sequence[Server]) -> None:
    """Stop them side by side, and wait until all have gone."""
    for engine in engines:
        engine.begin_stop()
    for engine in engines:
        engine.stop()
