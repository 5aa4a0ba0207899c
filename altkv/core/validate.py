"""Names as people type them, and the nearest valid value to offer for one that is wrong."""

import difflib
import re
from collections.abc import Iterable, Mapping

from altkv.errors import AltKVError

ALIKE = 0.6  # of 1: how like a choice a word must be for that choice to be offered


def folded(text: str) -> str:
    """Without letter case, spaces, hyphens and underscores, none of which tells two names apart."""
    return re.sub(r"[\s_-]", "", text).casefold()


def choose(
    what: str, given: object, choices: Iterable[str], aliases: Mapping[str, str] | None = None
) -> str:
    """The one of `choices` that `given` spells, itself or by an alias. A guess is only offered."""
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
    """The choices most like `given`. Letters in the wrong order count for half."""
    word, scores = folded(str(given)[:80]), {}
    for choice in choices:
        matcher = difflib.SequenceMatcher(None, word, folded(choice))
        scores[choice] = (matcher.ratio() + matcher.quick_ratio()) / 2
    best = max([alike, *scores.values()])
    return [choice for choice, score in scores.items() if score == best][:3]


def suggest(given: object, choices: Iterable[str], alike: float = ALIKE) -> str:
    """A question to end a message with, or nothing if no choice is near."""
    return _question(nearest(given, choices, alike))


def suggest_number(given: int, valid: Iterable[int]) -> str:
    """The same for a number: the valid ones just below it and just above."""
    numbers = sorted(valid)
    return _question([n for n in numbers if n < given][-1:] + [n for n in numbers if n > given][:1])


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _question(guesses: Iterable[object]) -> str:
    listed = " or ".join(map(str, guesses))
    return f". Did you mean {listed}?" if listed else ""


def whole_number(name: str, text: str) -> int:
    """Digits, which may be grouped in threes. "8k" is refused, as it has two meanings."""
    digits = text.strip()
    if re.fullmatch(r"[-+]?(\d{1,30}|\d{1,3}([,_\s]\d{3}){1,9})", digits):
        return int(re.sub(r"[,_\s]", "", digits))
    guess = ""
    if short := re.fullmatch(r"(\d{1,9})\s*([kKmM])", digits):
        count, power = int(short[1]), 1 if short[2] in "kK" else 2
        guess = _question([count * 1000**power, count * 1024**power])
    raise AltKVError(f"{name} must be a whole number, not {text!r:.80}{guess}")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
