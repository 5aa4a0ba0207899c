"""The exceptions altkv raises."""

from typing import Literal, Self, TypeAlias

Cause: TypeAlias = Literal[
    "refused",  # bad input, or two sides that do not fit
    "denied",  # the shared secret or the list of allowed peers
    "limit",  # past a stated limit on sizes or counts
    "ticket",  # unknown, used, or for another prompt
    "expired",  # the lease ran out
    "aborted",
    "preempted",  # the sender will compute it again, and offer it under a new ticket
    "timeout",
    "disconnected",
    "checksum",
    "protocol",  # a peer sent something that it must not
    "closed",  # the endpoint has stopped
]


class AltKVError(Exception):
    """altkv refused a request. The message names the values and the remedy.

    Attributes:
        cause: The kind of fault in one word, for programs and metrics.
    """

    def __init__(self, *args: object, cause: Cause = "refused") -> None:
        super().__init__(*args)
        self.cause = cause

    def blaming(self, who: str) -> Self:
        """Return the same error, with its message saying where it arose."""
        return type(self)(f"{who}: {self}", cause=self.cause)


class TransferError(AltKVError):
    """A transfer was accepted and then failed: a peer went away, or time ran out."""
