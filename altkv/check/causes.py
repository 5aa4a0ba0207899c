"""Likely causes. Each known fault is simulated, to see whether it leaves the same bytes."""

import torch

from altkv.cache.paged import TORCH_DTYPES
from altkv.check.cases import Case
from altkv.check.numbers import nearest_codes
from altkv.check.oracle import Oracle


def likely_cause(oracle: Oracle, actual: torch.Tensor) -> str | None:
    """For values in the wrong places, given the flat image."""
    case, before = oracle.case, oracle.target.before.flatten()
    if torch.equal(actual, before):
        return "nothing was written, or a copy of the cache was"
    if case.source or not len(oracle.moved):
        return None

    index, (size, heads, width) = oracle.target.index, oracle.target.index.shape[3:]
    layer, part, row, head, channel = oracle.moved.unbind(1)
    slot = torch.tensor(case.slots)[row]
    block, token, layout = slot // size, slot % size, case.cache.layout
    as_nhd, as_hnd = (token * heads + head) * width, (head * size + token) * width
    spread = 2 if layout.endswith("C") else 1  # K and V of a head lie side by side
    page_start = index[layer, part, block, 0, 0, channel]
    dense_start = index[layer, part, 0, 0, 0, channel] + block * size * heads * width
    dense_blocks = "blocks are taken to follow one another: use the cache's block stride"
    flat = "written as {}, though the cache is " + layout + ": index it by its own strides"
    faults = [
        ("K and V are swapped", index[layer, -1 - part, block, token, head, channel]),
        (dense_blocks, dense_start + oracle.places - page_start),
        (flat.format("NHD"), page_start + as_nhd),
        (flat.format("NHD"), page_start + as_nhd * spread),
        (flat.format("NHD"), dense_start + as_nhd),
        (flat.format("NHD"), index[layer, part, block, token, 0, channel] + head * width),
        (flat.format("HND"), page_start + as_hnd),
        (flat.format("HND"), page_start + as_hnd * spread),
        (flat.format("HND"), dense_start + as_hnd),
        ("tokens are stored by row number, not by slot", _by_row(oracle)),
    ]
    for cause, places in faults:
        if not torch.equal(places, oracle.places) and _explains(oracle, places, actual):
            return cause

    stored = actual[oracle.places]
    missed = stored != oracle.bits
    if (actual != before).index_fill(0, oracle.places, False).any():
        return None
    if (actual == before)[oracle.places][missed].all():
        for name, axis in (("V", part), ("head", head), ("channel", channel), ("token", row)):
            first = int(axis[missed].min())
            if first and (actual == before)[oracle.places][axis >= first].all():
                return "V is never written" if name == "V" else f"it stops before {name} {first}"
    elif not missed[part == 0].any() and torch.equal(*(stored[part == p] for p in (0, 1))):
        return "K is stored in place of V"
    return None


def wrong_conversion(oracle: Oracle, stored: torch.Tensor) -> str | None:
    """For fp8 values that are in the right places, given what is stored in each."""
    case, scales, wrong = oracle.case, oracle.target.scales, stored != oracle.bits
    layer, part, row, head, channel = oracle.moved.unbind(1)
    values = oracle.rows[part, row, head, channel].float()
    scale, others = scales[part, layer, head], scales[-1 - part, layer, head]

    # Rounding could blur any of these, so they are tried only on ordinary values, within a step.
    ordinary = (values / scale).abs().log2().abs() < 7
    other_format = "fp8_e5m2" if case.dtype == "fp8_e4m3" else "fp8_e4m3"
    if ((stored.int() - oracle.bits).abs() > 1)[ordinary].float().mean() > 0.25:
        for cause, divisor, dtype in [
            (f"stored as {other_format}, though the cache is {case.dtype}", scale, other_format),
            ("the scale is not applied", torch.ones_like(scale), case.dtype),
            ("multiplied by the scale instead of divided", 1 / scale, case.dtype),
            ("K's scale is used for V too", scales[0, layer, head], case.dtype),
            ("V's scale is used for K too", scales[-1, layer, head], case.dtype),
            ("the K and V scales are swapped", others, case.dtype),
        ]:
            near = (stored.int() - nearest_codes(values, divisor, dtype)).abs() <= 1
            if near[ordinary].float().mean() > 0.9:
                return cause
        return None

    overflows = (values / scale).abs() > torch.finfo(TORCH_DTYPES[case.dtype]).max
    if (wrong & overflows).any():
        return "no clamp: what overflows must become the largest finite value"
    if (wrong & values.isnan()).any():
        return "NaN does not stay NaN"
    if ((stored.int() - oracle.bits).abs() <= 1).all():
        return "rounding: divide exactly in float32, then round to nearest even"
    return None


def needed_feature(case: Case) -> str | None:
    """What a shrunk case could not do without, if that alone names the fault."""
    end = case.cache.num_slots
    if any(pool.far for pool in case.pools):
        return "32-bit offsets: it fails only where a block lies 2^31 bytes or more from the start"
    if needed := case.features:
        return f"it fails only with {' and '.join(needed)}"
    if case.source:
        return "the range of tokens is taken to start at 0" if case.tokens[0] else None
    for present, cause in [
        (min(case.slots, default=0) < 0, "a negative slot, such as -1, is padding: skip its row"),
        (max(case.slots, default=0) >= end, "a slot past the end of the cache is not skipped"),
        (case.spare_rows, "there may be more rows than slots: count the tokens by the slots"),
        (case.rows == "sliced_v", "key and value need not have the same strides: use each one's"),
        (case.extreme and not case.quantises, "NaNs, infinities and -0 must be copied bit for bit"),
        (case.rows != "dense", "key and value are taken to be contiguous: use their strides"),
    ]:
        if present:
            return cause
    return None


def last_resort(case: Case) -> str | None:
    """For a shrunk case whose failure suggests nothing more exact."""
    if case.quantises and not case.source:
        return "the cache is fp8: if the kernel has no fp8, pass --dtype bf16"
    return None


def _by_row(oracle: Oracle) -> torch.Tensor:
    layer, part, row, head, channel = oracle.moved.unbind(1)
    slots = oracle.target.index.flatten(2, 3)
    return slots[layer, part, row % slots.shape[2], head, channel]


def _explains(oracle: Oracle, places: torch.Tensor, actual: torch.Tensor) -> bool:
    """Whether storing each value at `places`, in some order, gives `actual`."""
    inside = (places >= 0) & (places < len(actual))
    places, bits = places[inside], oracle.bits[inside]
    stored = torch.zeros(len(actual), dtype=torch.bool).index_fill(0, places, True)
    matched = torch.zeros_like(stored).index_fill(0, places[actual[places] == bits], True)
    unchanged = actual == oracle.target.before.flatten()
    return bool(torch.where(stored, matched, unchanged).all())
