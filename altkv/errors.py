"""The exceptions altkv raises, and the checks that many modules share."""

import operator
from typing import Any, Literal, Self, TypeAlias

MAX_TOKENS = 1 << 40

Cause: TypeAlias = Literal[
    "refused",  # bad input, or two sides that do not fit
    "denied",  # the shared secret or the list of allowed peers
    "limit",
    "ticket",  # unknown, used, or for another prompt
    "expired",
    "aborted",
    "timeout",
    "disconnected",
    "checksum",
    "protocol",
    "closed",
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
        """The same error, with its message saying where it arose."""
        return type(self)(f"{who}: {self}", cause=self.cause)


class TransferError(AltKVError):
    """A transfer was accepted and then failed: a peer went away, or time ran out."""


def check_int(name: str, value: Any, low: int, high: int) -> int:
    """Return `value` as an int, or refuse it unless it is a whole number in `[low, high]`."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or not low <= number <= high:
        raise AltKVError(f"{name} must be a whole number from {low} to {high}, not {value!r:.80}")
    return number


def check_type(name: str, value: object, kind: type, hint: str) -> None:
    """Refuse `value` unless it is a `kind`; `hint` says what to pass."""
    if not isinstance(value, kind):
        raise AltKVError(f"{name} must be {hint}, not a {type(value).__name__}")


def check_tokens(tokens: range) -> None:
    """Refuse anything but a run of consecutive token positions."""
    if not (isinstance(tokens, range) and tokens.step == 1 and 0 <= tokens.start <= tokens.stop):
        raise AltKVError(
            f"tokens must be range(start, stop) with 0 <= start <= stop, not {tokens!r}"
        )
    check_int("the end of tokens", tokens.stop, 0, MAX_TOKENS)


def plain_text(name: str, value: object) -> str:
    """Return `value` as a str proper, or refuse it unless it is text that can be sent to a peer."""
    try:
        return str.encode(value).decode()  # type: ignore[arg-type]
    except (TypeError, UnicodeError):
        raise AltKVError(f"{name} must be a string of valid Unicode, not {value!r:.80}") from None
