"""Compare a cache with the oracle's, bit for bit, and say what went wrong in the cache's terms."""

from typing import NamedTuple

import torch

from altkv.check.causes import likely_cause, wrong_conversion
from altkv.check.numbers import one_nan
from altkv.check.scene import Scene


class Verdict(NamedTuple):
    """One case's failure."""

    symptom: str  # failures with the same one are reported together
    detail: str
    cause: str | None = None  # None if the memory alone does not suggest one


def judge(scene: Scene, image: torch.Tensor) -> Verdict | None:
    actual = image.cpu().flatten()
    if scene.case.converts:
        actual = one_nan(actual, scene.case.dtype)
    wrong = actual != scene.expected
    if not wrong.any():
        return None

    stray = wrong.index_fill(0, scene.places, False).nonzero().flatten()
    missed = wrong[scene.places].nonzero().flatten()
    converted = scene.case.quantises and not len(stray)
    if converted and (cause := wrong_conversion(scene, actual[scene.places])):
        symptom, lines = cause, [_misconverted(scene, actual, int(missed[0]))]
    else:
        symptom, cause = "misplaced", likely_cause(scene, actual)
        lines = [_misplaced(scene, actual, int(missed[0]))] if len(missed) else []
    if len(stray):
        place = int(stray[0])
        held = _number(scene, actual[place])
        lines.append(f"{scene.target.describe(place)} must not change, but now holds {held}")
    counts = [f"{len(missed):,} of {len(scene.places):,} values wrong"] * bool(len(missed))
    counts += [f"{len(stray):,} values changed that must not"] * bool(len(stray))
    lines.append(f"in all: {', '.join(counts)}")
    return Verdict(symptom, "\n".join(lines), cause)


def _misconverted(scene: Scene, actual: torch.Tensor, entry: int) -> str:
    layer, part, token, head, channel = scene.moved[entry].tolist()
    given, scale = scene.rows[part, token, head, channel], scene.target.scales[part, layer, head]
    return (
        f"{_name(scene, entry)} is {float(given):g} with scale {float(scale):g}, so "
        f"{_number(scene, scene.bits[entry])} must be stored, but "
        f"{_number(scene, actual[scene.places[entry]])} is"
    )


def _misplaced(scene: Scene, actual: torch.Tensor, entry: int) -> str:
    place, bits = int(scene.places[entry]), scene.bits[entry]
    untouched = actual == scene.target.before.flatten()
    found = "nothing was written" if untouched[place] else f"{_number(scene, actual[place])} is"
    text = (
        f"{_name(scene, entry)} ({_number(scene, bits)}) belongs in "
        f"{scene.target.describe(place)}, but {found} there"
    )
    # An fp8 value recurs too often to be traced alone, so its next channels must follow it.
    elsewhere = (actual == bits) & ~untouched & (actual != scene.expected)
    if scene.target.dtype.itemsize == 1:
        for step, later in enumerate(scene.bits[entry + 1 : entry + 4], start=1):
            elsewhere &= actual.roll(-step) == later
    if not elsewhere.any():
        return text
    return f"{text}\nit went to {scene.target.describe(int(elsewhere.nonzero()[0]))}"


def _name(scene: Scene, entry: int) -> str:
    layer, part, token, head, channel = scene.moved[entry].tolist()
    return f"{'KV'[part]} of layer {layer}, token {token}, head {head}, channel {channel}"


def _number(scene: Scene, bits: torch.Tensor) -> str:
    return f"{float(bits.view(scene.target.dtype)):g}"
