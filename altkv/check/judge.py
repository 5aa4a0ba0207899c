"""Compare a cache with the oracle's, bit for bit, and say what went wrong in the cache's terms."""

from typing import NamedTuple

import torch

from altkv.check.causes import likely_cause, wrong_conversion
from altkv.check.numbers import one_nan
from altkv.check.oracle import Oracle


class Verdict(NamedTuple):
    """One case's failure."""

    symptom: str  # failures with the same one are reported together
    detail: str
    cause: str | None = None  # None if the memory alone does not suggest one


def judge(oracle: Oracle, image: torch.Tensor) -> Verdict | None:
    actual = image.cpu().flatten()
    if oracle.case.converts:
        actual = one_nan(actual, oracle.case.dtype)
    wrong = actual != oracle.expected
    if not wrong.any():
        return None

    stray = wrong.index_fill(0, oracle.places, False).nonzero().flatten()
    missed = wrong[oracle.places].nonzero().flatten()
    converted = oracle.case.quantises and not len(stray)
    if converted and (cause := wrong_conversion(oracle, actual[oracle.places])):
        symptom, lines = cause, [_misconverted(oracle, actual, int(missed[0]))]
    else:
        symptom, cause = "misplaced", likely_cause(oracle, actual)
        lines = [_misplaced(oracle, actual, int(missed[0]))] if len(missed) else []
    if len(stray):
        place = int(stray[0])
        held = _number(oracle, actual[place])
        lines.append(f"{oracle.target.describe(place)} must not change, but now holds {held}")
    counts = [f"{len(missed):,} of {len(oracle.places):,} values wrong"] * bool(len(missed))
    counts += [f"{len(stray):,} values changed that must not"] * bool(len(stray))
    lines.append(f"in all: {', '.join(counts)}")
    return Verdict(symptom, "\n".join(lines), cause)


def _misconverted(oracle: Oracle, actual: torch.Tensor, entry: int) -> str:
    layer, part, token, head, channel = oracle.moved[entry].tolist()
    given, scale = oracle.rows[part, token, head, channel], oracle.target.scales[part, layer, head]
    return (
        f"{_name(oracle, entry)} is {float(given):g} with scale {float(scale):g}, so "
        f"{_number(oracle, oracle.bits[entry])} must be stored, but "
        f"{_number(oracle, actual[oracle.places[entry]])} is"
    )


def _misplaced(oracle: Oracle, actual: torch.Tensor, entry: int) -> str:
    place, bits = int(oracle.places[entry]), oracle.bits[entry]
    untouched = actual == oracle.target.before.flatten()
    found = "nothing was written" if untouched[place] else f"{_number(oracle, actual[place])} is"
    text = (
        f"{_name(oracle, entry)} ({_number(oracle, bits)}) belongs in "
        f"{oracle.target.describe(place)}, but {found} there"
    )
    # An fp8 value recurs too often to be traced alone, so its next channels must follow it.
    elsewhere = (actual == bits) & ~untouched & (actual != oracle.expected)
    if oracle.target.dtype.itemsize == 1:
        for step, later in enumerate(oracle.bits[entry + 1 : entry + 4], start=1):
            elsewhere &= actual.roll(-step) == later
    if not elsewhere.any():
        return text
    return f"{text}\nit went to {oracle.target.describe(int(elsewhere.nonzero()[0]))}"


def _name(oracle: Oracle, entry: int) -> str:
    layer, part, token, head, channel = oracle.moved[entry].tolist()
    return f"{'KV'[part]} of layer {layer}, token {token}, head {head}, channel {channel}"


def _number(oracle: Oracle, bits: torch.Tensor) -> str:
    return f"{float(bits.view(oracle.target.dtype)):g}"
