"""Likely causes. Each known fault is simulated, to see whether it leaves the same bytes."""

import torch
from msgspec.structs import replace

from altkv.cache.paged import torch_dtype
from altkv.check.cases import Case
from altkv.check.memory import GuardedMemory
from altkv.check.numbers import nearest_codes
from altkv.check.oracle import Oracle
from altkv.check.packed import RUN_BYTES
from altkv.check.scope import Scope, is_valid

ROUNDING = "rounding: divide exactly in float32 and round to nearest even, or pass --tolerance 1"
NOTHING_WRITTEN = "nothing was written, or a copy of the cache was"
DENSE_BLOCKS = "blocks are taken to follow one another: use the cache's block stride"
DENSE_ENTRIES = "entries are taken to follow one another: use the cache's token stride"


def likely_cause(oracle: Oracle, actual: torch.Tensor) -> str | None:
    """Name the fault that would put values where the flat image `actual` has them, if one does."""
    if torch.equal(actual, oracle.target.before.flatten()):
        return NOTHING_WRITTEN
    if oracle.case.source or not len(oracle.moved):
        return None
    for cause, positions in _addressing_faults(oracle) + _format_faults(oracle):
        if not torch.equal(positions, oracle.positions) and _explains(oracle, positions, actual):
            return cause
    return _incomplete_write(oracle, actual)


def wrong_conversion(oracle: Oracle, stored: torch.Tensor) -> str | None:
    """Name the fault in fp8 values that are in the right places, given what is stored in each."""
    case, scales = oracle.case, oracle.target.scales
    layer, part, row, head, channel = oracle.moved.unbind(1)
    values = oracle.rows[part, row, head, channel].float()
    scale = scales[part, layer, head]
    steps_off = (stored.int() - oracle.bits).abs()

    # Rounding could blur any of these, so they are tried only on ordinary values, within a step.
    ordinary = (values / scale).abs().log2().abs() < 7
    if case.v_head_size == 0 and case.rope_size:
        in_rope = channel >= case.head_size - case.rope_size
        unscaled = nearest_codes(values, torch.where(in_rope, 1, scale), case.dtype)
        if torch.equal(stored, unscaled):
            return "the scale is not applied to k_pe"
    if (steps_off > 1)[ordinary].any():
        other_format = "fp8_e5m2" if case.dtype == "fp8_e4m3" else "fp8_e4m3"
        for cause, divisor, dtype in [
            (f"stored as {other_format}, though the cache is {case.dtype}", scale, other_format),
            ("the scale is not applied", torch.ones_like(scale), case.dtype),
            ("multiplied by the scale instead of divided", 1 / scale, case.dtype),
            ("K's scale is used for V too", scales[0, layer, head], case.dtype),
            ("V's scale is used for K too", scales[-1, layer, head], case.dtype),
            ("the K and V scales are swapped", scales[-1 - part, layer, head], case.dtype),
        ]:
            near = (stored.int() - nearest_codes(values, divisor, dtype)).abs() <= 1
            if near[ordinary].float().mean() > 0.9:
                return cause
        return None

    wrong = stored != oracle.bits
    overflows = (values / scale).abs() > torch.finfo(torch_dtype(case.dtype)).max
    if (wrong & overflows).any():
        return "no clamp: what overflows must become the largest finite value"
    if (wrong & values.isnan()).any():
        return "NaN does not stay NaN"
    if (steps_off <= 1).all():
        return ROUNDING
    return None


def needed_feature(case: Case, *, drawn_features: bool = True) -> str | None:
    """Name what a shrunk case could not do without, if that alone names the fault.

    Without `drawn_features`, every case of the run had its `features`, which so explain nothing.
    """
    if case.far:
        return "32-bit offsets: it fails only where a block lies 2^31 bytes or more from the start"
    if case.features and drawn_features:
        return f"it fails only with {' and '.join(case.features)}"
    if case.source:
        return "the range of tokens is taken to start at 0" if case.tokens[0] else None
    end = case.cache.num_slots
    rows = "kv_c and k_pe" if case.v_head_size == 0 else "key and value"
    for present, cause in [
        (min(case.slots, default=0) < 0, "a negative slot, such as -1, is padding: skip its row"),
        (max(case.slots, default=0) >= end, "a slot past the end of the cache is not skipped"),
        (case.spare_rows, "there may be more rows than slots: count the tokens by the slots"),
        (case.rows == "sliced_v", f"{rows} need not have the same strides: use each one's"),
        (case.extreme and not case.quantises, "NaNs, infinities and -0 must be copied bit for bit"),
        (case.rows != "dense", f"{rows} are taken to be contiguous: use their strides"),
    ]:
        if present:
            return cause
    return None


def last_resort(case: Case, scope: Scope, *, refused: bool) -> str | None:
    """Give a hint for a shrunk case whose failure suggests nothing more exact."""
    cache = case.caches[-1]
    only_in_fp8 = case.converts and "bfloat16" in scope.dtypes  # as shrinking has then tried that
    evened = replace(case, head_size=case.v_head_size or case.head_size)
    only_if_uneven = evened != case and is_valid(evened, scope)  # likewise
    say = "if the kernel does not take that, pass"
    for present, hint in [
        (only_in_fp8, "the cache is fp8: if the kernel has no fp8, pass --dtype bf16"),
        (cache.padding, f"there are gaps between blocks: {say} --without padded-pages"),
        (cache.entry_padding, f"there are gaps between entries: {say} --without padded-entries"),
        (case.requests and case.spare_rows, "dst may have more rows than num_tokens"),
        (case.extreme, "NaNs, infinities and -0 must be copied bit for bit"),
        (only_if_uneven, "K and V differ in size: use each one's own"),
        (refused, "if it takes only some caches, say so: --head-size, --block-size, --dtype"),
    ]:
        if present:
            return hint
    return None


def _addressing_faults(oracle: Oracle) -> list[tuple[str, torch.Tensor]]:
    """Each known fault of a write, with where it would put each value that must move."""
    index, layout = oracle.target.index, oracle.case.cache.layout
    block_size, heads = index.shape[3:5]
    layer, part, row, head, channel = oracle.moved.unbind(1)
    width = torch.tensor(oracle.case.widths)[part]
    slot = torch.tensor(oracle.case.slots)[row]
    block, token = slot // block_size, slot % block_size

    page_start = index[layer, part, block, 0, 0, channel]
    dense_page_start = index[layer, part, 0, 0, 0, channel] + block * block_size * heads * width
    nhd_entry, hnd_entry = token * heads + head, head * block_size + token
    pitch = sum(oracle.case.widths) if layout.endswith("C") else width  # K and V lie side by side
    by_slot = oracle.target.index_by_slot
    by_row = by_slot[layer, part, row % by_slot.shape[2], head, channel]

    as_nhd, as_hnd = (_wrong_strides(oracle.case, order) for order in ("NHD", "HND"))
    return [
        ("K and V are swapped", index[layer, -1 - part, block, token, head, channel]),
        (DENSE_BLOCKS, dense_page_start + oracle.positions - page_start),
        (as_nhd, page_start + nhd_entry * width),
        (as_nhd, page_start + nhd_entry * pitch),
        (as_nhd, dense_page_start + nhd_entry * width),
        (as_nhd, index[layer, part, block, token, 0, channel] + head * width),
        (as_hnd, page_start + hnd_entry * width),
        (as_hnd, page_start + hnd_entry * pitch),
        (as_hnd, dense_page_start + hnd_entry * width),
        ("tokens are stored by row number, not by slot", by_row),
    ]


def _wrong_strides(case: Case, assumed: str) -> str:
    """Say what is wrong with writing each page as a contiguous `assumed`, "NHD" or "HND"."""
    cache = case.cache
    if case.v_head_size == 0:
        return DENSE_ENTRIES
    in_that_order = cache.order.index(assumed[0]) < cache.order.index(assumed[1])
    # With one head or one token in a page, nothing shows which order the kernel took.
    if not in_that_order and min(case.heads, cache.block_size) > 1:
        fault = f"written as {assumed}, though the cache is {cache.layout}"
    else:
        gaps = "K and V alternate" if cache.layout.endswith("C") else "its heads lie apart"
        fault = f"a page is taken to be contiguous, though in {cache.layout} {gaps}"
    return f"{fault}: index it by its own strides"


def _format_faults(oracle: Oracle) -> list[tuple[str, torch.Tensor]]:
    """The faults that only a latent or a ROCm page can have, as in `_addressing_faults`."""
    case, target = oracle.case, oracle.target
    layer, part, row, head, channel = oracle.moved.unbind(1)
    slot = torch.tensor(case.slots)[row]
    if case.v_head_size == 0:
        rolled = (channel + case.rope_size) % case.widths[0]
        swapped = target.index_by_slot[layer, part, slot, head, rolled]
        return [("k_pe is stored before kv_c, and belongs after it", swapped)]
    other = {"rocm": "rocm-shuffle", "rocm-shuffle": "rocm"}.get(case.cache.layout)
    if not other or case.cache.block_size * target.dtype.itemsize % RUN_BYTES:
        return []
    mistaken = replace(case, cache=replace(case.cache, layout=other))
    index = GuardedMemory(mistaken, mistaken.cache).index_by_slot
    cause = f"V is written as in {other}, though the cache is {case.cache.layout}"
    return [(cause, index[layer, part, slot, head, channel])]


def _explains(oracle: Oracle, positions: torch.Tensor, actual: torch.Tensor) -> bool:
    """Whether storing each value at `positions`, in some order, gives `actual`."""
    inside = (positions >= 0) & (positions < len(actual))
    positions, bits = positions[inside], oracle.bits[inside]
    stored = torch.zeros(len(actual), dtype=torch.bool).index_fill(0, positions, True)
    matched = torch.zeros_like(stored).index_fill(0, positions[actual[positions] == bits], True)
    unchanged = actual == oracle.target.before.flatten()
    return bool(torch.where(stored, matched, unchanged).all())


def _incomplete_write(oracle: Oracle, actual: torch.Tensor) -> str | None:
    """Name the fault of a write that touches only the right places, but does not fill them."""
    changed = actual != oracle.target.before.flatten()
    if changed.index_fill(0, oracle.positions, False).any():
        return None
    _, part, row, head, channel = oracle.moved.unbind(1)
    stored = actual[oracle.positions]
    untouched = ~changed[oracle.positions]
    missed = stored != oracle.bits
    if untouched[missed].all():
        case = oracle.case
        for name, axis in (("V", part), ("head", head), ("channel", channel), ("token", row)):
            first = int(axis[missed].min())
            if not (first and untouched[axis >= first].all()):
                continue
            if name == "V":
                return "V is never written"
            if (
                name == "channel"
                and case.v_head_size == 0
                and first + case.rope_size == case.head_size
            ):
                return "k_pe is never written"
            return f"it stops before {name} {first} of {int(axis.max()) + 1}"
    elif not missed[part == 0].any() and torch.equal(stored[part == 0], stored[part == 1]):
        return "K is stored in place of V"
    return None
