"""Checks on what callers pass, and the nearest valid value to offer for one that is wrong.

A `name` is the caller's word for the value. Whatever refuses raises `AltKVError`.
"""

import difflib
import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from altkv.errors import AltKVError

MAX_REQUEST_TOKENS = 1 << 40
ALIKE = 0.6  # of 1: how like a choice a word must be for that choice to be offered

Item = TypeVar("Item")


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
    check_int("the end of tokens", tokens.stop, 0, MAX_REQUEST_TOKENS)


def plain_text(name: str, value: object) -> str:
    """Return `value` as a str proper, or refuse it unless it is text that can be sent to a peer."""
    try:
        return str.encode(value).decode()  # type: ignore[arg-type]
    except (TypeError, UnicodeError):
        raise AltKVError(f"{name} must be a string of valid Unicode, not {value!r:.80}") from None


def as_tuple(name: str, values: Iterable[Item]) -> tuple[Item, ...]:
    """Return `values` as a tuple, or refuse what is not a collection. A string is not one."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise AltKVError(f"{name} must be a list, not {values!r:.80}")
    return tuple(values)


def cdiv(dividend: int, divisor: int) -> int:
    """Divide, rounding up."""
    return -(-dividend // divisor)


def folded(text: str) -> str:
    """Return `text` without case, spaces, hyphens and underscores, which tell no names apart."""
    return re.sub(r"[\s_-]", "", text).casefold()


def choose(
    what: str, given: object, choices: Iterable[str], aliases: Mapping[str, str] | None = None
) -> str:
    """Return the one of `choices` that `given` spells, itself or by one of `aliases`.

    Raises:
        AltKVError: It spells none. The message calls it a `what`, and offers the nearest choice.
    """
    names = {choice: choice for choice in choices}
    spellings = {**names, **(aliases or {})}
    if isinstance(given, str):
        if given in spellings:
            return spellings[given]
        for spelling, choice in spellings.items():
            if folded(spelling) == folded(given):
                return choice
    raise AltKVError(
        f"unknown {what} {given!r:.80}: use one of {', '.join(names)}{suggest(given, spellings)}"
    )


def nearest(given: object, choices: Iterable[str], alike: float = ALIKE) -> list[str]:
    """Return up to three choices that are most like `given`, if they are `alike` enough."""
    word = folded(str(given)[:80])
    scores = {}
    for choice in choices:
        matcher = difflib.SequenceMatcher(None, word, folded(choice))
        # quick_ratio ignores order, so letters in the wrong order count for half.
        scores[choice] = (matcher.ratio() + matcher.quick_ratio()) / 2
    best = max([alike, *scores.values()])
    return [choice for choice, score in scores.items() if score == best][:3]


def suggest(given: object, choices: Iterable[str], alike: float = ALIKE) -> str:
    """Return a question to end a message with, or nothing if no choice is near."""
    return _question(nearest(given, choices, alike))


def suggest_number(given: int, valid: Iterable[int]) -> str:
    """Return a question that offers the valid numbers just below `given` and just above."""
    numbers = sorted(valid)
    below = [number for number in numbers if number < given]
    above = [number for number in numbers if number > given]
    return _question(below[-1:] + above[:1])


def divisors(number: int) -> list[int]:
    """Return all that divide `number`, in rising order."""
    return [n for n in range(1, number + 1) if number % n == 0]


def _question(guesses: Iterable[object]) -> str:
    listed = " or ".join(map(str, guesses))
    return f". Did you mean {listed}?" if listed else ""


def whole_number(name: str, text: str) -> int:
    """Parse digits, which may be grouped in threes. "8k" is refused, as it has two meanings."""
    digits = text.strip()
    if re.fullmatch(r"[-+]?(\d{1,30}|\d{1,3}([,_\s]\d{3}){1,9})", digits):
        return int(re.sub(r"[,_\s]", "", digits))
    guess = ""
    abbreviated = re.fullmatch(r"(\d{1,9})\s*([kKmM])", digits)
    if abbreviated:
        count = int(abbreviated[1])
        power = 1 if abbreviated[2] in "kK" else 2
        guess = _question([count * 1000**power, count * 1024**power])
    raise AltKVError(f"{name} must be a whole number, not {text!r:.80}{guess}")


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 block" and "1,024 blocks"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
