"""Compare a cache with the oracle's, bit for bit, and say what went wrong in the cache's terms."""

import math
from typing import NamedTuple

import torch

from altkv.check.cases import FP8
from altkv.check.causes import likely_cause, wrong_conversion
from altkv.check.gather_causes import NOTHING_GATHERED, wrong_gather
from altkv.check.numbers import are_neighbours, one_nan
from altkv.check.oracle import Oracle

MISPLACED = "misplaced"


class Verdict(NamedTuple):
    """One case's failure."""

    symptom: str  # failures with the same one are reported together
    detail: str
    cause: str | None = None  # None if the memory alone does not suggest one
    certain: bool = False  # whether no other known fault fits, so that shrinking must keep it


def judge(oracle: Oracle, image: torch.Tensor, tolerance: int = 0) -> Verdict | None:
    """Return what is wrong with the target's image after a run, or None if nothing is.

    With a `tolerance` of 1, a value converted to or from fp8 may be the right one's neighbour.
    """
    actual = image.cpu().flatten()
    if oracle.case.converts:
        actual = one_nan(actual, oracle.case.dtype)
    as_left = actual  # in which a known fault is looked for, since a stray value may be near too
    in_fp8 = oracle.case.dtype in FP8 or oracle.case.source_dtype in FP8
    if tolerance and in_fp8 and oracle.case.converts:
        near = are_neighbours(actual[oracle.positions], oracle.bits, oracle.case.dtype)
        actual = actual.index_put((oracle.positions[near],), oracle.bits[near])
    wrong = actual != oracle.expected
    if not wrong.any():
        return None

    stray = wrong.index_fill(0, oracle.positions, False).nonzero().flatten()
    missed = wrong[oracle.positions].nonzero().flatten()
    converted = oracle.case.quantises and not len(stray)
    cause = wrong_conversion(oracle, actual[oracle.positions]) if converted else None
    if cause:
        symptom, lines = cause, [_misconverted(oracle, actual, int(missed[0]))]
    else:
        explain = wrong_gather if oracle.case.requests else likely_cause
        symptom, cause = MISPLACED, explain(oracle, as_left)
        lines = [_misplaced(oracle, actual, int(missed[0]))] if len(missed) else []
    if len(stray):
        position = int(stray[0])
        held = _number(oracle, actual[position])
        lines.append(f"{oracle.target.describe(position)} must not change, but now holds {held}")
    counts = []
    if len(missed):
        counts.append(f"{len(missed):,} of {len(oracle.positions):,} values wrong")
    if len(stray):
        counts.append(f"{len(stray):,} values changed that must not")
    lines.append(f"in all: {', '.join(counts)}")
    certain = bool(oracle.case.requests) and cause not in (None, NOTHING_GATHERED)
    return Verdict(symptom, "\n".join(lines), cause, certain)


def _misconverted(oracle: Oracle, actual: torch.Tensor, entry: int) -> str:
    """Say what an entry of `oracle.moved` should have been quantised to."""
    layer, part, token, head, channel = oracle.moved[entry].tolist()
    given = oracle.rows[part, token, head, channel]
    scale = oracle.target.scales[part, layer, head]
    return (
        f"{_name(oracle, entry)} is {float(given):g} with scale {float(scale):g}, so "
        f"{_number(oracle, oracle.bits[entry])} must be stored, but "
        f"{_number(oracle, actual[oracle.positions[entry]])} is"
    )


def _misplaced(oracle: Oracle, actual: torch.Tensor, entry: int) -> str:
    """Say where an entry of `oracle.moved` belongs and, if it can be traced, where it went."""
    position, bits = int(oracle.positions[entry]), oracle.bits[entry]
    untouched = actual == oracle.target.before.flatten()
    finding = (
        "nothing was written" if untouched[position] else f"{_number(oracle, actual[position])} is"
    )
    text = (
        f"{_name(oracle, entry)} ({_number(oracle, bits)}) belongs in "
        f"{oracle.target.describe(position)}, but {finding} there"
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
    for request, (start, count) in enumerate(oracle.case.requests):
        if token < count:
            return f"request {request}, token {start + token}, channel {channel}"
        token -= count
    name = oracle.case.part_name(part)
    return f"{name} of layer {layer}, token {token}, head {head}, channel {channel}"


def _number(oracle: Oracle, bits: torch.Tensor) -> str:
    value = float(bits.view(oracle.target.dtype))
    if math.isnan(value) and not oracle.case.converts:  # whose own bits must be copied
        return f"nan {int(bits) % 256 ** bits.element_size():#x}"
    return f"{value:g}"
