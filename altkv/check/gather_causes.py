"""Likely causes of a wrong gather. As in `causes`, each known fault is simulated."""

import torch

from altkv.check.causes import DENSE_BLOCKS, DENSE_ENTRIES
from altkv.check.memory import GuardedMemory
from altkv.check.numbers import are_neighbours, converted
from altkv.check.oracle import Oracle

NOTHING_GATHERED = "nothing was written, or a copy of dst was"


def wrong_gather(oracle: Oracle, actual: torch.Tensor) -> str | None:
    """Name the fault that would leave the flat image `actual`, if just one does."""
    case, source = oracle.case, oracle.source
    untouched = actual == oracle.target.before.flatten()
    if source is None or untouched.all():
        return NOTHING_GATHERED
    stored = actual[oracle.positions]
    missed = stored != oracle.bits
    if not missed.any():
        return "it writes outside the first num_tokens rows of dst"

    memory = source.before.flatten()
    origins, faults = _reading_faults(oracle, source)
    fitting = {
        cause for cause, read in faults if torch.equal(stored, oracle.dequantised(memory[read]))
    }
    if fitting:
        return fitting.pop() if len(fitting) == 1 else None
    if untouched[oracle.positions][missed].all():
        return _incomplete_gather(oracle, source, missed.view(-1, case.head_size))
    return _wrong_conversion(oracle, memory[origins], stored)


def _tokens(oracle: Oracle) -> torch.Tensor:
    """For each row of dst: its request, and that request's first token and its own."""
    return torch.tensor(
        [
            (request, start, token)
            for request, (start, count) in enumerate(oracle.case.requests)
            for token in range(start, start + count)
        ]
    )


def _reading_faults(
    oracle: Oracle, source: GuardedMemory
) -> tuple[torch.Tensor, list[tuple[str, torch.Tensor]]]:
    """Where each value lies in the source's image, and where each known fault would read it."""
    index = source.index[oracle.case.layer, 0, :, :, 0]  # [block, token, channel]
    _, size, width = index.shape
    request, start, token = _tokens(oracle).unbind(1)

    def read(tokens: torch.Tensor, tables: torch.Tensor = oracle.tables) -> torch.Tensor:
        return index[tables[request, tokens // size], tokens % size]

    origins = read(token)
    block, place = oracle.tables[request, token // size, None], (token % size)[:, None]
    page_start = index[block, 0, 0]
    dense_entries = place * width + torch.arange(width)
    in_order = torch.arange(source.cache.blocks).expand_as(oracle.tables)
    faults = [
        ("seq_starts is ignored: a request may start after token 0", read(token - start)),
        ("seq_starts is rounded down to a block", read(token - start % size)),
        ("the block table is ignored", read(token, in_order)),
        (
            "every request uses the first block table",
            read(token, oracle.tables[0 * in_order[:, 0]]),
        ),
        (DENSE_ENTRIES, page_start + dense_entries),
        (DENSE_BLOCKS, index[0, 0, 0] + block * size * width + origins - page_start),
        (DENSE_BLOCKS, index[0, 0, 0] + block * size * width + dense_entries),
    ]
    return origins.flatten(), [(cause, wrong.flatten()) for cause, wrong in faults]


def _incomplete_gather(oracle: Oracle, source: GuardedMemory, missed: torch.Tensor) -> str | None:
    """Name the fault of a gather that only leaves values out. `missed` is `[row, channel]`."""
    rows, channels = missed.any(1), missed.any(0)
    request, _, token = _tokens(oracle).unbind(1)
    size = source.cache.block_size
    stops = torch.tensor([start + count for start, count in oracle.case.requests])[request]
    if torch.equal(rows, token >= stops - stops % size):
        return "a request's last block is left out unless it is full"
    for name, axis in (("channel", channels), ("row", rows)):
        first = int(axis.nonzero()[0])
        if first and axis[first:].all():
            return f"it stops before {name} {first} of {len(axis)}"
    return None


def _wrong_conversion(oracle: Oracle, read: torch.Tensor, stored: torch.Tensor) -> str | None:
    """Name the fault in values that come from the right places, given the fp8 `read` there."""
    dtype, fp8 = oracle.case.dtype, oracle.case.source_dtype
    if not fp8:
        return None
    scale, one = torch.tensor(oracle.case.source_scales[:1]), torch.ones(1)
    other = "fp8_e5m2" if fp8 == "fp8_e4m3" else "fp8_e4m3"
    for cause, bits in [
        ("the scale is not applied", converted(read, fp8, one, dtype, one)),
        ("divided by the scale instead of multiplied", converted(read, fp8, one, dtype, scale)),
        (f"read as {other}, though the cache is {fp8}", converted(read, other, scale, dtype, one)),
    ]:
        if torch.equal(stored, bits):
            return cause
    if (are_neighbours(stored, oracle.bits, dtype) | (stored == oracle.bits)).all():
        return "rounding: multiply in float32 and round once, or pass --tolerance 1"
    return None
