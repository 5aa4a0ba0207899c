"""Decode's cache, sent back to prefill for a conversation's next turn: `bidirectional_kv_xfer`.

Decode offers all that it has computed of a request, and its response carries the ticket. A router
passes that to prefill with the next turn. The new prompt need not start with the old tokens, as a
chat template may drop or respell them. So the ticket comes with their hash, and prefill fetches
them only if its own prompt starts with the same.
"""

import secrets
from typing import Any, NamedTuple

from altkv.core.identity import Identity
from altkv.errors import AltKVError
from altkv.transfer.control.auth import Admission
from altkv.transfer.engine.tickets import SignedTicket, params_of_prompt, read_params, write_params
from altkv.vllm_plugin.compat.log import get_logger
from altkv.vllm_plugin.compat.requests import EngineRequest
from altkv.vllm_plugin.compat.scheduling import BlockTables
from altkv.vllm_plugin.metadata import Send, StepCommands
from altkv.vllm_plugin.prompt_rules import PromptRules

logger = get_logger(__name__)


class EarlierTurn(NamedTuple):
    """A ticket for the start of a prompt, and what that start's cache is computed from."""

    signed: SignedTicket
    digest: Identity


class Returns:
    """Both ends of that, for the scheduler's thread.

    Attributes:
        least_tokens: Prefill computes fewer than this itself.

    Raises:
        AltKVError: If the engine's cache cannot be offered as it is when a request ends.
    """

    def __init__(self, admission: Admission, rules: PromptRules, least_tokens: int) -> None:
        if rules.held_back or rules.written_late:
            raise AltKVError(
                "bidirectional_kv_xfer needs a model with full attention in every layer, and no "
                "speculative decoding: leave that setting out"
            )
        self._admission = admission
        self._rules = rules
        self.least_tokens = max(1, least_tokens)

    def offer(
        self,
        request: EngineRequest,
        blocks: BlockTables,
        senders: list[str],
        commands: StepCommands,
    ) -> dict[str, Any] | None:
        """On decode, offer a request that has completed, and return its `kv_transfer_params`.

        Returns None if prefill could not use it, and its blocks are then not held.
        """
        tokens = request.settled_tokens
        if tokens < self.least_tokens or not request.may_be_continued:
            return None
        digest = request.identify(tokens)
        signed = SignedTicket(secrets.token_hex(16), senders, tokens)
        tables = self._rules.tables(blocks, tokens)
        commands.sends.append(Send(request.id, signed.ticket, digest, tables, tokens))
        entry = write_params(signed, self._admission)["altkv"] | {"prefix": digest.name}
        return {"do_remote_prefill": False, "do_remote_decode": True, "altkv": entry}

    def accept(self, request: EngineRequest, commands: StepCommands) -> EarlierTurn | None:
        """On prefill, hold the ticket that a new request brings, or release it if it is no use."""
        params = params_of_prompt(request.params, request.prompt_index)
        if "altkv" not in params or request.id != request.first_sample_id:
            return None
        try:
            signed = read_params(params, self._admission)
        except AltKVError as error:
            logger.warning("altkv computes all of request %s: %s", request.id, error)
            return None
        if signed.tokens <= request.prompt_tokens:
            digest = request.identify(signed.tokens)
            if digest.name == params["altkv"].get("prefix"):
                commands.holds.append(signed)
                return EarlierTurn(signed, digest)
        logger.info(
            "altkv computes all of request %s, as it does not start with the last turn's %d tokens",
            *(request.id, signed.tokens),
        )
        commands.releases.append(signed)
        return None
