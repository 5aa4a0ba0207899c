"""Requests to an engine that someone else has started."""

import contextlib
import http.client
import json
import os
from collections.abc import Mapping
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec

from altkv.errors import AltKVError, TransferError

CONNECT_SECONDS = 10
ANSWER_SECONDS = 300  # an engine may have a queue, and a first transfer compiles kernels
MAX_ANSWER_BYTES = 1 << 24

Reply = TypeVar("Reply")


class ServedModel(msgspec.Struct):
    """An entry of `/v1/models`."""

    id: str
    max_model_len: int | None = None
    owned_by: str | None = None  # each engine puts its own name here


class _ModelList(msgspec.Struct):
    data: list[ServedModel]


class _CompletionReply(msgspec.Struct):
    kv_transfer_params: dict[str, Any] | None = None


class EngineClient:
    """Talks to one URL and no other: it follows no redirect, and uses no proxy.

    It sends `VLLM_API_KEY`, if that is set. Its methods raise `TransferError` if there is no answer
    of the right kind, with the cause `disconnected`, `denied` or `protocol`.

    Args:
        url: As a router would be given it. The scheme may be left out, and `/v1` added.

    Raises:
        AltKVError: It is not a URL of HTTP.
    """

    def __init__(self, url: str) -> None:
        text = url.strip()
        try:
            parts = urlsplit(text if "://" in text else f"http://{text}")
            self._host, self._port = parts.hostname or "", parts.port
            if parts.scheme not in ("http", "https") or not self._host or parts.username:
                raise ValueError
        except ValueError:
            raise AltKVError(f"an engine's URL reads http://HOST:PORT, not {url!r:.80}") from None
        self._is_secure = parts.scheme == "https"
        self._prefix = parts.path.rstrip("/").removesuffix("/v1")
        self.url = f"{parts.scheme}://{parts.netloc}{self._prefix}"

    def model(self) -> ServedModel:
        """Return the model that it serves. vLLM lists that before any adapter."""
        models = self._exchange("/v1/models", None, {}, _ModelList).data
        if not models:
            raise TransferError("it lists no model", cause="protocol")
        return models[0]

    def complete(self, body: Mapping[str, Any], request_id: str) -> dict[str, Any]:
        """Post a completion to its first data-parallel replica, and return `kv_transfer_params`."""
        headers = {"X-Request-Id": request_id, "X-data-parallel-rank": "0"}
        answer = self._exchange("/v1/completions", json.dumps(body), headers, _CompletionReply)
        return answer.kv_transfer_params or {}

    def _exchange(
        self, path: str, body: str | None, headers: dict[str, str], kind: type[Reply]
    ) -> Reply:
        headers = headers | {"Content-Type": "application/json"}
        if key := os.environ.get("VLLM_API_KEY", "").strip():
            headers["Authorization"] = f"Bearer {key}"
        new = http.client.HTTPSConnection if self._is_secure else http.client.HTTPConnection
        try:
            with contextlib.closing(new(self._host, self._port, timeout=CONNECT_SECONDS)) as link:
                link.request("GET" if body is None else "POST", self._prefix + path, body, headers)
                link.sock.settimeout(CONNECT_SECONDS if body is None else ANSWER_SECONDS)
                response = link.getresponse()
                content = response.read(MAX_ANSWER_BYTES)
        except (OSError, http.client.HTTPException) as error:
            raise TransferError(f"no answer ({error})", cause="disconnected") from None
        except ValueError:  # whose message could quote the key
            problem = "its URL or VLLM_API_KEY has a character that HTTP cannot carry"
            raise TransferError(problem, cause="protocol") from None
        if response.status != http.HTTPStatus.OK:
            problem = f"HTTP {response.status} for {path}: {content.decode(errors='replace'):.200}"
            denied = response.status in (http.HTTPStatus.UNAUTHORIZED, http.HTTPStatus.FORBIDDEN)
            raise TransferError(problem, cause="denied" if denied else "protocol")
        try:
            return msgspec.json.decode(content, type=kind)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise TransferError(f"{path} is not vLLM's ({error})", cause="protocol") from None
