"""A `vllm serve` process on loopback."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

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
# `vllm serve` would spawn, and each worker would then import vLLM all over again.
CPU_ENVIRONMENT = {"ALTKV_CPU": "1", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}

_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_LOG_PREFIX = re.compile(r"^(\(.*? pid=\d+\) *)*(\w+ [\d-]+ [\d:]+ \[.*?\] *)?")


def reserve_port(port: int = 0) -> socket.socket:
    """Held open without listening, so that no other process is given this port meanwhile."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", port))
    return reservation


@contextlib.contextmanager
def log_folder(messages: Iterable[str] = ()) -> Iterator[Path]:
    """It is kept only if an error, or by then one of `messages`, may point to it."""
    folder, keep = Path(tempfile.mkdtemp(prefix="altkv-")), False
    try:
        yield folder
    except AltKVError:
        keep = True
        raise
    finally:
        if not keep and not any(str(folder) in message for message in messages):
            shutil.rmtree(folder)


class Metrics:
    """An engine's Prometheus metrics at one moment."""

    def __init__(self, text: str) -> None:
        self._lines = text.splitlines()

    def values(self, name: str, **labels: str) -> list[float]:
        from prometheus_client.parser import text_string_to_metric_families

        text = "\n".join(line for line in self._lines if name in line)
        return [
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
        ]

    def total(self, name: str, **labels: str) -> float:
        return sum(self.values(name, **labels))


class Server:
    """Starts at once. `stop` ends all its processes, and so does the death of this one."""

    def __init__(
        self, name: str, command: Sequence[str], env: Mapping[str, str], log: Path, port: int = 0
    ) -> None:
        self.name, self.log = name, log
        self._reservation = reserve_port(port)
        self._paused: list[psutil.Process] = []
        port = self.port = self._reservation.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        serve = [*command, "--host", "127.0.0.1", "--port", str(port)]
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
            raise self.failure(str(error)) from None

    def metrics(self) -> Metrics:
        try:
            with _http.open(f"{self.url}/metrics", timeout=REQUEST_SECONDS) as response:
                return Metrics(response.read().decode())
        except OSError as error:
            raise self.failure(str(error)) from None

    def failure(self, symptom: str) -> TransferError:
        return TransferError(f"the {self.name} engine failed ({symptom}): {self._cause()}")

    def processes(self) -> list[psutil.Process]:
        """Without the leash, which must stay awake to end them."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process.poll() is None:
                return psutil.Process(self.pid).children(recursive=True)
        return []

    def pause(self, paused: bool) -> None:
        for process in self.processes() if paused else self._paused:
            with contextlib.suppress(psutil.NoSuchProcess):
                if paused:
                    self._paused.append(process)
                    process.suspend()
                else:
                    process.resume()
        if not paused:
            self._paused = []

    def last_log_line(self) -> str:
        return next(reversed(self._log_lines()), "importing vLLM")

    def begin_stop(self) -> None:
        assert self._process.stdin is not None
        self.pause(False)
        self._process.stdin.close()
        self._reservation.close()

    def stop(self) -> None:
        self.begin_stop()
        self._process.wait()

    def _log_lines(self, having: str = "") -> list[str]:
        lines = [
            line for line in self.log.read_text(errors="replace").splitlines() if having in line
        ]
        return [text for line in lines if (text := _LOG_PREFIX.sub("", line).strip())]

    def _cause(self) -> str:
        """The first error that vLLM logs as one: later ones only report that a subprocess failed.

        Failing that it is the last traceback, as an optional import that fails prints one too.
        """
        lines = self._log_lines()
        ours = [line for line in lines if re.match(r"altkv could not|altkv\.errors\.", line)]
        others = [
            line
            for line in [*self._log_lines(" ERROR "), *reversed(lines)]
            if re.match(r"[\w.]*(Error|Exception): (?!\d+ validation)|Value error", line)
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
