"""The connector in vLLM's scheduler: which requests are sent or received, and in which blocks."""

import secrets
from typing import Any

import msgspec
from vllm.logger import init_logger
from vllm.v1.request import RequestStatus

from altkv.vllm_plugin.metadata import Receive, Received, Remote, Send, Work, prompt_digest

logger = init_logger(f"vllm.{__name__}")

COMPLETED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


class Scheduler:
    def __init__(self) -> None:
        self.senders: list[str] = []  # empty unless this engine is a producer
        self._work = Work()
        self._waiting: dict[str, int] = {}  # by request not yet loaded: the tokens it has already
        self._nbytes: dict[str, int] = {}  # by request that was given to the workers

    def add(self, request: Any) -> None:
        # Kept here and not in the request's parameters, which the children of n > 1 may share.
        if _params(request).get("do_remote_prefill"):
            self._waiting[request.request_id] = 0

    def tokens_to_load(self, request: Any, num_computed_tokens: int) -> int:
        if request.request_id not in self._waiting:
            return 0
        self._waiting[request.request_id] = num_computed_tokens
        return max(0, int(request.num_prompt_tokens) - num_computed_tokens)

    def allocated(self, request: Any, blocks: list[int], num_tokens: int) -> None:
        """A request loads once. If that fails or it is preempted later, it is computed here."""
        if (first := self._waiting.pop(request.request_id, None)) is None:
            return
        if not num_tokens:
            self._work.releases.append(_params(request))
            return
        tokens = range(first, first + num_tokens)
        self._nbytes[request.request_id] = 0
        self._work.receives.append(
            Receive(request.request_id, _params(request), prompt_digest(request), blocks, tokens)
        )

    def received(self, report: Received) -> None:
        for request_id in report.nbytes.keys() & self._nbytes.keys():
            self._nbytes[request_id] += report.nbytes[request_id]

    def finished(self, request: Any, blocks: list[int]) -> tuple[bool, dict[str, Any] | None]:
        """Whether to keep the request's blocks, and the `kv_transfer_params` of its response."""
        if self._waiting.pop(request.request_id, None) is not None:
            self._work.releases.append(_params(request))
        nbytes = self._nbytes.pop(request.request_id, None)

        if _params(request).get("do_remote_decode") and request.status in COMPLETED:
            if self.senders:
                return True, self._offer(request, blocks)
            logger.warning(
                "do_remote_decode was asked of a kv_consumer: check the router's engines"
            )
        return False, None if nbytes is None else {"bytes_transferred": nbytes}

    def take_work(self) -> Work:
        work, self._work = self._work, Work()
        return work

    def _offer(self, request: Any, blocks: list[int]) -> dict[str, Any]:
        ticket, digest = secrets.token_hex(16), prompt_digest(request)
        num_tokens = min(request.num_prompt_tokens, request.num_computed_tokens)
        self._work.sends.append(Send(request.request_id, ticket, digest, blocks, num_tokens))
        remote = msgspec.to_builtins(Remote(ticket, self.senders))
        return {"do_remote_prefill": True, "do_remote_decode": False, "altkv": remote}


def _params(request: Any) -> dict[str, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, dict) else {}
