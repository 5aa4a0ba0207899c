"""Requests to an engine: one whose tokens are timed, and others that keep the engine busy."""

import bisect
import contextlib
import http.client
import itertools
import select
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from altkv.harness.engine import Server

PATIENCE_SECONDS = 120
OTHERS, OTHERS_TOKENS = 32, 512


class Request:
    """A greedy completion. It connects before it is sent, as a router keeps its connections."""

    def __init__(self, engine: Server) -> None:
        self._engine = engine
        self.times: list[float] = []  # when each part of the response came
        self._connection = http.client.HTTPConnection("127.0.0.1", engine.port, PATIENCE_SECONDS)
        with self._failures():
            self._connection.connect()
        self._socket = self._connection.sock

    def send(self, **body: Any) -> "Request":
        data = msgspec.json.encode({"temperature": 0, "ignore_eos": True} | body)
        with self._failures():
            headers = {"Content-Type": "application/json"}
            self._connection.request("POST", "/v1/completions", data, headers)
        return self

    def is_unanswered(self) -> bool:
        return not select.select([self._socket], [], [], 0)[0]

    def result(self) -> Any:
        """The response, or the last part of a streamed one."""
        with self._failures(), contextlib.closing(self._connection):
            response, last = self._connection.getresponse(), b""
            for line in response:
                if (part := line.removeprefix(b"data: ")).startswith(b"{"):
                    self.times.append(time.perf_counter())
                    last = part
            answer = msgspec.json.decode(last)
        if "choices" not in answer or not answer["choices"][0]["finish_reason"]:
            raise self._engine.failure(f"it answered {answer!s:.200}")
        return answer

    def abort(self) -> None:
        """Another thread may be waiting for the result."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
            raise self._engine.failure(str(error)) from None


class Others(contextlib.ExitStack):
    """Keeps an engine decoding other requests.

    They all get a token at each step, so only one is streamed: with steps this short, streaming
    them all would time vLLM's HTTP server.
    """

    def __init__(self, engine: Server) -> None:
        super().__init__()
        self._engine, self._stopping = engine, False
        self._sent: dict[bool, list[Request]] = {True: [], False: []}  # by whether it is streamed

    def __enter__(self) -> "Others":
        with contextlib.ExitStack() as stack:
            threads = stack.enter_context(ThreadPoolExecutor(len(self._sent)))
            stack.callback(self._stop)
            self._loops = [threads.submit(self._keep_sending, stream) for stream in self._sent]
            wait_for(self._all_run, self._engine, f"{OTHERS} requests to run")
            self.push(stack.pop_all())
        return self

    def gaps(self, start: float, end: float) -> list[float]:
        """The seconds between their tokens during a handover, which ends with its first token."""

        def times() -> list[float]:
            self._raise_failures()
            return [at for request in self._sent[True] for at in request.times]

        wait_for(lambda: times()[-1] > end, self._engine, "the other requests' next token")
        return gaps_before_joining(times(), start, end)

    def _keep_sending(self, stream: bool) -> None:
        prompts = [[token] for token in range(1 if stream else OTHERS - 1)]
        # The streamed one outlasts the rest, as the wait for a new request's first token is long.
        tokens = OTHERS_TOKENS * (8 if stream else 1)
        while not self._stopping:
            request = Request(self._engine).send(prompt=prompts, max_tokens=tokens, stream=stream)
            self._sent[stream].append(request)
            if self._stopping:
                request.abort()
            request.result()

    def _all_run(self) -> bool:
        self._raise_failures()
        running = self._engine.metrics().total("num_requests_running")
        return running == OTHERS and any(len(request.times) > 2 for request in self._sent[True])

    def _raise_failures(self) -> None:
        for loop in self._loops:
            if loop.done():
                loop.result()

    def _stop(self) -> None:
        self._stopping = True
        for request in itertools.chain(*self._sent.values()):
            request.abort()


def gaps_before_joining(times: Sequence[float], start: float, end: float) -> list[float]:
    """The step that ends nearest to `end` is left out: the new request's attention slows that."""
    joined = min(range(len(times)), key=lambda step: abs(times[step] - end))
    first = min(bisect.bisect(times, start), joined - 1)
    return [b - a for a, b in itertools.pairwise(times[first - 1 : joined])]


def wait_for(condition: Callable[[], bool], engine: Server, what: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise engine.failure(f"waited {PATIENCE_SECONDS} s for {what}")
        time.sleep(0.005)
