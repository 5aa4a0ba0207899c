"""Adds an adapter's contents to a prompt's identity, which only a worker can do."""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import TypeVar

from altkv.core.identity import Identity
from altkv.errors import AltKVError
from altkv.transfer.engine.adapters import AdapterContents, unknown_facts
from altkv.transfer.engine.tickets import SignedTicket
from altkv.vllm_plugin.compat.adapters import AdapterWatch
from altkv.vllm_plugin.metadata import Receive, Send, StepCommands

Command = TypeVar("Command", Send, Receive)


class AdapterGate:
    """Holds back a send or a receive until its adapter has been hashed, so that no step waits.

    It runs on the worker's thread. vLLM keeps stepping while either is unfinished, and the
    scheduler keeps the lease of such a receive held.
    """

    def __init__(self, watch: AdapterWatch) -> None:
        self._watch = watch
        self._sends: list[tuple[Send, Future[AdapterContents]]] = []
        self._receives: list[tuple[Receive, Future[AdapterContents]]] = []

    def admit(self, commands: StepCommands) -> StepCommands:
        """Return what to do in this step: the commands that are ready, with whole identities."""
        self._watch.registry.step = commands.step
        ready = replace(commands, previews=[], sends=[], receives=[], releases=[*commands.releases])
        if self._receives:  # the step that zeroed their blocks may still be on the GPU
            ready.edits_blocks = True
        self._admit_previews(commands, ready)
        self._admit_sends(commands, ready)
        self._admit_receives(commands, ready)
        return ready

    def spoil_waiting(self, reason: str) -> None:
        """See to it that no receiver takes an offer that is being held back."""
        spoiled: Future[AdapterContents] = Future()
        spoiled.set_result(AdapterContents(unknown_facts(reason)))
        self._sends = [(send, spoiled) for send, _ in self._sends]

    def close(self) -> None:
        """Stop watching for adapters."""
        self._watch.close()

    def _admit_previews(self, commands: StepCommands, ready: StepCommands) -> None:
        """One that is not ready is dropped, and its send makes the offer."""
        for preview in commands.previews:
            if preview.adapter is None:
                ready.previews.append(preview)
            elif (contents := self._watch.last_used(preview.adapter)).done():
                facts = contents.result().facts_since(preview.first_step)
                ready.previews.append(_with_facts(preview, facts))

    def _admit_sends(self, commands: StepCommands, ready: StepCommands) -> None:
        for send in commands.sends:
            if send.adapter is None:
                ready.sends.append(send)
            else:
                self._sends.append((send, self._watch.last_used(send.adapter)))
        waiting, self._sends = self._sends, []
        for send, contents in waiting:
            if contents.done():
                facts = contents.result().facts_since(send.first_step)
                ready.sends.append(_with_facts(send, facts))
            else:
                self._sends.append((send, contents))

    def _admit_receives(self, commands: StepCommands, ready: StepCommands) -> None:
        for receive in commands.receives:
            if receive.adapter is None:
                ready.receives.append(receive)
            else:
                self._receives.append((receive, self._watch.next_used(receive.adapter)))
        waiting, self._receives = self._receives, []
        for receive, contents in waiting:
            if isinstance(receive.signed, SignedTicket) and receive.signed in commands.aborts:
                ready.releases.append(receive.signed)
                error = AltKVError("the request was aborted", cause="aborted")
                ready.receives.append(replace(receive, signed=error))
            elif contents.done():
                ready.receives.append(_with_facts(receive, contents.result().facts))
            else:
                self._receives.append((receive, contents))


def _with_facts(command: Command, facts: Mapping[str, str]) -> Command:
    prompt = command.digest
    return replace(command, digest=Identity(prompt.name, {**prompt.facts, **facts}))
