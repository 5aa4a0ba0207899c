"""What SGLang's HTTP server needs behind vllm-router, and to pass on what it rejects."""

import asyncio
import json
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from altkv.sglang_plugin.routes import MAX_ROOM, RequestRoute
from altkv.transfer.engine.push.params import transfer_id
from altkv.transfer.engine.tickets import prompt_count

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

PATHS = ("/v1/completions", "/v1/chat/completions", "/generate")
TRANSFER_FAILED = 500  # the scheduler's answer, by when the other engine knows
QUOTED_CHARACTERS = 1000  # of a rejection


class TransferParams:
    """ASGI middleware. It turns `kv_transfer_params` into SGLang's fields, and adds prefill's.

    When SGLang rejects a request, the other engine would wait for it until a timeout. So this
    then gives the scheduler a stand-in, which carries the reason there.

    Args:
        push_params: On prefill, returns a response's `kv_transfer_params` for a request's id.
            None on decode.
    """

    def __init__(self, app: App, push_params: Callable[[str], dict[str, Any]] | None) -> None:
        self._app = app
        self._push_params = push_params

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST" or scope["path"] not in PATHS:
            return await self._app(scope, receive, send)
        body = await _read_body(receive)
        if body is None:
            return None

        route = None
        if b'"kv_transfer_params"' in body:  # other requests are not parsed twice
            route, body = self._translate(scope, body)
        additions = None
        if route and self._push_params:
            additions = {"kv_transfer_params": self._push_params(route.request_id)}
        response = _Response(send, additions)
        await self._app(scope, _replay(body, receive), response.send)

        if response.status >= 400 and response.status != TRANSFER_FAILED:
            text = response.body.decode(errors="replace")[:QUOTED_CHARACTERS]
            for rejected in [route] if route else _routes_of_rooms(_parse(body)):
                await self._send_stand_in(scope, rejected, f"HTTP {response.status}, {text}")
        return None

    def _translate(self, scope: Message, body: bytes) -> tuple[RequestRoute | None, bytes]:
        """Return a request's route and its new body, if it asks for this engine's role."""
        fields = _parse(body)
        params = fields.pop("kv_transfer_params", None)
        role = "do_remote_decode" if self._push_params else "do_remote_prefill"
        if not isinstance(params, dict) or not params.get(role):
            return None, body

        if self._push_params:
            header = dict(scope["headers"]).get(b"x-request-id", b"").decode("latin-1")
            request_id = transfer_id(params) or header or secrets.token_hex(16)
            fields |= {"stream": False, "stream_options": None}
        else:
            request_id = transfer_id(params) or str(params.get("remote_request_id") or "")
        room = 1 + secrets.randbelow(MAX_ROOM // 2)
        prompts = max(_count_prompts(fields), prompt_count(params))
        route = RequestRoute(request_id, params, prompts=prompts, first_room=room)
        fields |= {"bootstrap_host": route.pack(), "bootstrap_port": 1, "bootstrap_room": room}
        return route, json.dumps(fields).encode()

    async def _send_stand_in(self, scope: Message, route: RequestRoute, reason: str) -> None:
        fields = {
            "input_ids": [0],
            "sampling_params": {"max_new_tokens": 1},
            "bootstrap_host": msgspec.structs.replace(route, rejection=reason).pack(),
            "bootstrap_port": 1,
            "bootstrap_room": 1 + secrets.randbelow(MAX_ROOM),
        }
        headers = [(b"content-type", b"application/json")]
        scope = scope | {"path": "/generate", "raw_path": b"/generate", "headers": headers}
        await self._app(scope, _replay(json.dumps(fields).encode(), _stay_connected), _discard)


class _Response:
    """Passes a response on. It keeps an error's text, and may add fields to a success's JSON.

    Attributes:
        status: For a stream that begins with an error, that of the error.
    """

    def __init__(self, send: Send, additions: dict[str, Any] | None) -> None:
        self.status = 0
        self.body = b""
        self._send = send
        self._additions = additions
        self._start: Message = {}
        self._is_first = True

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status, self._start = message["status"], message
        elif self._is_first and message.get("body"):
            self._is_first = False
            self.status = _status_of_event(message["body"]) or self.status
        if self.status != 200 or not self._additions:
            if self.status >= 400:
                self.body += message.get("body", b"")
            await self._send(message)
        elif message["type"] == "http.response.body":
            self.body += message.get("body", b"")
            if not message.get("more_body"):
                await self._send_with(self._additions)

    async def _send_with(self, additions: dict[str, Any]) -> None:
        fields = _parse(self.body)
        body = json.dumps(fields | additions).encode() if fields else self.body
        headers = [pair for pair in self._start["headers"] if pair[0] != b"content-length"]
        headers.append((b"content-length", str(len(body)).encode()))
        await self._send(self._start | {"headers": headers})
        await self._send({"type": "http.response.body", "body": body})


def _status_of_event(chunk: bytes) -> int | None:
    """Return the status of the error with which a stream begins, if it does."""
    if not chunk.startswith(b"data: ") or not (b'"error"' in chunk or b'"abort"' in chunk):
        return None
    match _parse(chunk.removeprefix(b"data: ").partition(b"\n")[0]):
        case {"error": {"code": int(status)}}:
            return status
        case {"meta_info": {"finish_reason": {"type": "abort", "status_code": int(status)}}}:
            return status
    return None


async def _read_body(receive: Receive) -> bytes | None:
    """Return None if the client hangs up first."""
    parts = []
    while (message := await receive())["type"] == "http.request":
        parts.append(message.get("body", b""))
        if not message.get("more_body"):
            return b"".join(parts)
    return None


def _replay(body: bytes, afterwards: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body}]

    async def receive() -> Message:
        return unread.pop() if unread else await afterwards()

    return receive


async def _stay_connected() -> Message:
    return await asyncio.Future[Message]()


async def _discard(message: Message) -> None:
    pass


def _parse(body: bytes) -> dict[str, Any]:
    """SGLang says what is wrong with a body that is not a JSON object."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def _count_prompts(fields: dict[str, Any]) -> int:
    prompt = fields.get("prompt") or fields.get("text") or fields.get("input_ids")
    is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return len(prompt) if is_batch else 1  # type: ignore[arg-type]


def _routes_of_rooms(fields: dict[str, Any]) -> list[RequestRoute]:
    """Return a route for each room of a request from sglang-router. A batch has a list of each."""
    given = [fields.get(f"bootstrap_{name}") for name in ("host", "port", "room")]
    columns = [value if isinstance(value, list) else [value] for value in given]
    return [
        RequestRoute.of_room(host, port, room)
        for host, port, room in zip(*columns, strict=False)
        if isinstance(host, str) and isinstance(port, int) and isinstance(room, int)
    ]
