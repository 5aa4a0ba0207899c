"""What a prefill engine's scheduler offers to decode, and when its workers hear of it.

A request ends in the scheduler, so the workers learn of that a step later, and the step may be
another long prompt. They therefore get a preview with the prompt's last chunk, and offer it as soon
as that has been computed. Its ticket is known to nobody until the response, so a preview that turns
out wrong is simply withdrawn.
"""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass

from altkv.core.identity import Identity
from altkv.vllm_plugin.compat.log import get_logger
from altkv.vllm_plugin.compat.requests import EngineRequest
from altkv.vllm_plugin.compat.scheduling import BlockManager, BlockTables
from altkv.vllm_plugin.metadata import Send, StepCommands
from altkv.vllm_plugin.prompt_rules import PromptRules

logger = get_logger(__name__)

NULL_BLOCK = 0  # what vLLM puts in a table for a block that has left its window


@dataclass
class Outgoing:
    """A request that is to be offered, from its arrival to its end."""

    request: EngineRequest
    identity: Identity  # of the whole prompt, which is what decode has
    shortened: bool
    wants_preview: bool
    first_step: int = 0  # in which it was last admitted
    preview: Send | None = None


class Offers:
    """The requests that this engine prefills for others. It runs on the scheduler's thread."""

    def __init__(self, rules: PromptRules) -> None:
        self._rules = rules
        self._outgoing: dict[str, Outgoing] = {}
        self._standing: dict[str, Send] = {}  # offers whose leases last, by first sample's id
        self._first_sample_ids: dict[str, str] = {}  # of the requests that made those

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._outgoing

    def add(self, request: EngineRequest) -> Outgoing:
        """Take in a new request, and make it end where decode is to take over."""
        identity = request.identify()
        held_back = self._rules.held_back
        stop = request.prompt_tokens - held_back
        shortened = held_back > 0 and request.can_end_at(stop)
        if shortened:
            request.end_at(stop)
        wants_preview = (
            self._rules.may_preview
            and (shortened or not held_back)
            and request.ends_with_prompt
            and request.id == request.first_sample_id
        )
        self._outgoing[request.id] = Outgoing(request, identity, shortened, wants_preview)
        return self._outgoing[request.id]

    def admitted(self, request_id: str, step: int) -> None:
        """Note the step from which a request is computed, at first or after a preemption."""
        if request_id in self._outgoing:
            self._outgoing[request_id].first_step = step

    def preview(
        self, scheduled: Mapping[str, int], manager: BlockManager, commands: StepCommands
    ) -> None:
        """Add a preview to `commands` for each prompt that their step finishes.

        Args:
            scheduled: How many tokens the step computes, by request.
        """
        for request_id in self._outgoing.keys() & scheduled.keys():
            outgoing = self._outgoing[request_id]
            start = outgoing.request.computed_tokens
            stop = outgoing.request.prompt_tokens
            if outgoing.wants_preview and start < stop <= start + scheduled[request_id]:
                _withdraw_preview(outgoing, commands)  # it has been preempted since that one
                outgoing.preview = self._new_send(outgoing, manager.tables(request_id, stop), stop)
                commands.previews.append(outgoing.preview)

    def make(
        self, request_id: str, blocks: BlockTables, commands: StepCommands
    ) -> tuple[bool, Send]:
        """Offer a request that has completed.

        A response has the parameters of whichever sample ends last, so all name the same offer.

        Returns:
            Whether this request's blocks are now held, and the offer that its response names.
        """
        outgoing = self._outgoing[request_id]
        request = outgoing.request
        standing = self._standing.get(request.first_sample_id)
        if standing and standing.digest == outgoing.identity:
            return False, standing

        stop = min(request.prompt_tokens, request.computed_tokens)
        stopped_short = outgoing.shortened and stop == request.computed_tokens
        if self._rules.held_back and not stopped_short:
            stop = 0
            logger.info(
                "altkv offers nothing of request %s, so decode will compute it: prefill could "
                "not stop before the prompt's last token",
                request_id,
            )
        send = self._new_send(outgoing, blocks, stop)
        if outgoing.preview and _still_holds(outgoing.preview, send):
            send = outgoing.preview
            outgoing.preview = None
        self._standing[request.first_sample_id] = send
        self._first_sample_ids[request_id] = request.first_sample_id
        commands.sends.append(send)
        return True, send

    def forget(self, request_id: str, commands: StepCommands) -> None:
        """Drop a request that has ended, however that was."""
        outgoing = self._outgoing.pop(request_id, None)
        if outgoing:
            _withdraw_preview(outgoing, commands)

    def end(self, request_id: str) -> None:
        """Drop a request's offer, as every rank is done with it."""
        if request_id in self._first_sample_ids:
            self._standing.pop(self._first_sample_ids.pop(request_id), None)

    def _new_send(self, outgoing: Outgoing, blocks: BlockTables, stop: int) -> Send:
        return Send(
            request_id=outgoing.request.id,
            ticket=secrets.token_hex(16),
            digest=outgoing.identity,
            blocks=self._rules.tables(blocks, stop),
            num_tokens=stop,
            adapter=outgoing.request.adapter,
            first_step=outgoing.first_step,
        )


def _withdraw_preview(outgoing: Outgoing, commands: StepCommands) -> None:
    if outgoing.preview:
        commands.withdrawals.append(outgoing.preview.ticket)
        outgoing.preview = None


def _still_holds(preview: Send, send: Send) -> bool:
    """Blocks may have left a window since the preview. Those are never read."""
    if preview.num_tokens != send.num_tokens:
        return False
    for before, after in zip(preview.blocks, send.blocks, strict=True):
        if len(before) != len(after):
            return False
        if any(new not in (old, NULL_BLOCK) for old, new in zip(before, after, strict=True)):
            return False
    return True
