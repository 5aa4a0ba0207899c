"""What a prefill engine's scheduler offers to decode, and when its workers hear of it.

A request ends in the scheduler, so the workers learn of that a step later, and the step may be
another long prompt. They therefore get a preview with the prompt's last chunk, and offer it as soon
as that has been computed. Its ticket is known to nobody until the response, so a preview that turns
out wrong is simply withdrawn.
"""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from vllm.logger import init_logger

from altkv.transfer.engine.tickets import first_child, prompt_digest
from altkv.vllm_plugin.metadata import Send, StepCommands
from altkv.vllm_plugin.prompt_rules import PromptRules

logger = init_logger(f"vllm.{__name__}")


class Offers:
    def __init__(self, spans: PromptRules) -> None:
        self._spans = spans
        self._shortened: dict[str, str] = {}  # the digests of their whole prompts
        self._watched: dict[str, Any] = {}  # requests that will end with their prompts
        self._previews: dict[str, Send] = {}
        self._standing: dict[str, Send] = {}  # whose leases last, by the id of child 0

    def add(self, request: Any) -> None:
        request_id, held_back = request.request_id, self._spans.held_back
        if held_back:
            digest = prompt_digest(request)
            if not self._spans.shorten(request):
                return
            self._shortened[request_id] = digest
        if request.max_tokens == 1 and request_id == first_child(request_id):
            self._watched[request_id] = request

    def preview(self, scheduled: Mapping[str, int], manager: Any, work: StepCommands) -> None:
        """`scheduled` has each request's tokens in the step that `work` goes with."""
        for request_id in self._watched.keys() & scheduled.keys():
            request = self._watched[request_id]
            stop, before = request.num_prompt_tokens, request.num_computed_tokens
            if before < stop <= before + scheduled[request_id]:
                self._withdraw(request_id, work)  # it was preempted since
                blocks = manager.get_block_ids_for_computed_tokens(request_id, stop)
                self._previews[request_id] = self._new_send(request, blocks, stop)
                work.previews.append(self._previews[request_id])

    def make(
        self, request: Any, blocks: Sequence[list[int]], work: StepCommands
    ) -> tuple[bool, Send]:
        """Whether this request's blocks are now held, and the offer that its response names.

        The response has the parameters of whichever child ends last, so all give the same.
        """
        request_id, family = request.request_id, first_child(request.request_id)
        stop = min(request.num_prompt_tokens, request.num_computed_tokens)
        stopped_short = request_id in self._shortened and stop == request.num_computed_tokens
        if declined := self._spans.held_back and not stopped_short:
            stop = 0
        send = self._new_send(request, blocks, stop)
        if (standing := self._standing.get(family)) and standing.digest == send.digest:
            return False, standing
        if declined:
            logger.info(
                "altkv offers nothing of request %s, so decode will compute it: prefill could "
                "not stop before the prompt's last token",
                request_id,
            )
        if (preview := self._previews.get(request_id)) and _holds(preview, send):
            send = self._previews.pop(request_id)
        self._standing[family] = send
        work.sends.append(send)
        return True, send

    def forget(self, request_id: str, work: StepCommands) -> None:
        """The request has ended, however that was."""
        self._shortened.pop(request_id, None)
        self._watched.pop(request_id, None)
        self._withdraw(request_id, work)

    def end(self, request_id: str) -> None:
        """Every rank is done with the request's offer."""
        self._standing.pop(first_child(request_id), None)

    def _new_send(self, request: Any, blocks: Sequence[list[int]], stop: int) -> Send:
        digest = self._shortened.get(request.request_id) or prompt_digest(request)
        tables = self._spans.tables(blocks, stop)
        return Send(request.request_id, secrets.token_hex(16), digest, tables, stop)

    def _withdraw(self, request_id: str, work: StepCommands) -> None:
        if preview := self._previews.pop(request_id, None):
            work.withdrawals.append(preview.ticket)


def _holds(preview: Send, send: Send) -> bool:
    """Blocks that have left a window since are now vLLM's null block, 0, and are never read."""
    return (preview.num_tokens, preview.digest) == (send.num_tokens, send.digest) and all(
        len(old) == len(new) and all(now in (0, then) for then, now in zip(old, new, strict=True))
        for old, new in zip(preview.blocks, send.blocks, strict=True)
    )
