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

from altkv.harness.engine import JSON_HEADERS, Server

PATIENCE_SECONDS = 120
BACKGROUND_REQUESTS = 32
BACKGROUND_TOKENS = 512  # that each of them generates


class TimedRequest:
    """A greedy completion. It connects before it is sent, as a router keeps its connections.

    If the engine fails or does not answer in time, its methods raise `TransferError`.

    Attributes:
        sent_at: When it was sent, by `perf_counter`.
        times: When each part of the response came.
    """

    def __init__(self, engine: Server) -> None:
        self._engine = engine
        self.sent_at = 0.0
        self.times: list[float] = []
        self._connection = engine.connection(PATIENCE_SECONDS)
        with self._failures():
            self._connection.connect()
        self._socket = self._connection.sock

    def send(self, **body: Any) -> "TimedRequest":
        """Post `body` without waiting for the answer, and return this request."""
        data = msgspec.json.encode({"temperature": 0, "ignore_eos": True} | body)
        self.sent_at = time.perf_counter()
        with self._failures():
            self._connection.request("POST", "/v1/completions", data, JSON_HEADERS)
        return self

    def is_unanswered(self) -> bool:
        """Tell whether no byte of the response has come yet."""
        return not select.select([self._socket], [], [], 0)[0]

    def result(self) -> Any:
        """Wait for the response, and return its JSON, or the last part of a streamed one."""
        with self._failures(), contextlib.closing(self._connection):
            last = b""
            for line in self._connection.getresponse():
                part = line.removeprefix(b"data: ")
                if part.startswith(b"{"):
                    self.times.append(time.perf_counter())
                    last = part
            answer = msgspec.json.decode(last)
        if "choices" not in answer or not answer["choices"][0]["finish_reason"]:
            raise self._engine.failure(f"it answered {answer!s:.200}")
        return answer

    def abort(self) -> None:
        """Hang up. Another thread may be waiting for the result, and then fails."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
            raise self._engine.failure(str(error)) from None


class BackgroundLoad(contextlib.ExitStack):
    """While entered, keeps an engine decoding other requests, from two threads of its own.

    They all get a token at each step, so only one is streamed: with steps this short, streaming
    them all would time vLLM's HTTP server.
    """

    def __init__(self, engine: Server) -> None:
        super().__init__()
        self._engine = engine
        self._stopping = False
        # By whether they are streamed.
        self._sent: dict[bool, list[TimedRequest]] = {True: [], False: []}

    def __enter__(self) -> "BackgroundLoad":
        with contextlib.ExitStack() as stack:
            threads = stack.enter_context(ThreadPoolExecutor(len(self._sent)))
            stack.callback(self._stop)
            self._loops = [threads.submit(self._keep_sending, stream) for stream in self._sent]
            wait_for(self._all_run, self._engine, f"{BACKGROUND_REQUESTS} requests to run")
            self.push(stack.pop_all())
        return self

    def gaps(self, start: float, end: float) -> list[float]:
        """Return the seconds between their tokens, from a handover's start to its first token."""

        def times() -> list[float]:
            self._raise_failures()
            return [at for request in self._sent[True] for at in request.times]

        wait_for(lambda: times()[-1] > end, self._engine, "the other requests' next token")
        return gaps_before_joining(times(), start, end)

    def _keep_sending(self, stream: bool) -> None:
        prompts = [[token] for token in range(1 if stream else BACKGROUND_REQUESTS - 1)]
        # The streamed one outlasts the rest, as the wait for a new request's first token is long.
        tokens = BACKGROUND_TOKENS * (8 if stream else 1)
        while not self._stopping:
            request = TimedRequest(self._engine).send(
                prompt=prompts, max_tokens=tokens, stream=stream
            )
            self._sent[stream].append(request)
            if self._stopping:
                request.abort()
            request.result()

    def _all_run(self) -> bool:
        self._raise_failures()
        running = self._engine.metrics().total("num_requests_running")
        streaming = any(len(request.times) > 2 for request in self._sent[True])
        return running == BACKGROUND_REQUESTS and streaming

    def _raise_failures(self) -> None:
        for loop in self._loops:
            if loop.done():
                loop.result()

    def _stop(self) -> None:
        self._stopping = True
        for request in itertools.chain(*self._sent.values()):
            request.abort()


def push_address(params: dict[str, Any]) -> dict[str, Any]:
    """Return what a router keeps of prefill's `kv_transfer_params`, to ask decode early."""
    kept = ("engine_id", "request_id", "host", "port")
    keys = {"do_remote_prefill", "tp_size", *(f"remote_{name}" for name in kept)}
    return {key: params[key] for key in params.keys() & keys}


def arrange_pools(engines: Sequence[Server], orders: Sequence[Sequence[int]]) -> None:
    """Put each engine's free blocks in its order. It must have an `ArrangedScheduler`."""
    requests = [
        TimedRequest(engine).send(prompt=[0], max_tokens=1, vllm_xargs={"free_blocks": order})
        for engine, order in zip(engines, orders, strict=False)
    ]
    for request in requests:
        request.result()


def gaps_before_joining(times: Sequence[float], start: float, end: float) -> list[float]:
    """Return the gaps between `times` from `start` on, until a new request joins the batch.

    That is in the step that ends nearest to `end`, which is left out: its attention slows that.
    """
    joined = min(range(len(times)), key=lambda step: abs(times[step] - end))
    first = min(bisect.bisect(times, start), joined - 1)
    return [later - earlier for earlier, later in itertools.pairwise(times[first - 1 : joined])]


def wait_for(condition: Callable[[], bool], engine: Server, what: str) -> None:
    """Poll `condition`. After `PATIENCE_SECONDS`, raise a `TransferError` that names `what`."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise engine.failure(f"waited {PATIENCE_SECONDS} s for {what}")
        time.sleep(0.005)
