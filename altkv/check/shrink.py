"""From a failing case to a small one that fails in the same way."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from altkv.check.cases import CacheCase, Case
from altkv.check.scope import Scope, is_valid

SHRINK_SECONDS = 20.0  # for one failure; after that it is reported as far as it has shrunk
PLAINEST_LAYOUTS = ("LKBNHD", "LKBHND", "LBNHC", "LBHNC")
PLAIN = Case()
FEW_SLOTS = 40  # up to which slots are also dropped one at a time


def shrink(case: Case, scope: Scope, fails: Callable[[Case], bool]) -> tuple[Case, bool]:
    """Return the smallest case found that `fails`, and whether every simpler one was tried."""
    deadline = time.monotonic() + SHRINK_SECONDS
    tried = {case}
    while True:
        for candidate in _simpler(case, scope):
            if candidate in tried or not is_valid(candidate, scope):
                continue
            if time.monotonic() > deadline:
                return case, False
            tried.add(candidate)
            if fails(candidate):
                case = candidate
                break
        else:
            return case, True


def _simpler(case: Case, scope: Scope) -> Iterator[Case]:
    """Cases that are one step simpler, with the steps that say most about a fault first."""
    yield from _without_a_feature(case, scope)
    yield from _plainer_caches(case, scope)
    yield from _smaller_cases(case, scope)
    # Dropping a row changes the others' values. A fault that depends on them would then seem to
    # need that row, so other values get their chance before it is blamed.
    for fewer_rows in (replace(case, slots=case.real_slots), replace(case, spare_rows=0)):
        if fewer_rows != case:
            yield from (replace(fewer_rows, seed=seed) for seed in range(1, 6))


def _without_a_feature(case: Case, scope: Scope) -> Iterator[Case]:
    def without(field: str) -> Case:
        return replace(case, **{field: getattr(PLAIN, field)})

    yield from map(without, ("state", "groups", "window", "attention_chunk", "tokens_per_slot"))
    for side, cache in _sides(case):
        yield _with_cache(case, side, far=False)
        if cache.far:  # whose gaps may be all that a fault needs
            yield _with_cache(case, side, far=False, padding=scope.short_padding)
        tp, rank = cache.tp // cache.dcp, cache.rank // cache.dcp
        yield _with_cache(case, side, dcp=1, interleave=1, tp=tp, rank=rank)
        yield _with_cache(case, side, stages=(), stage=0)
        yield _with_cache(case, side, kernel_block=None)
    yield replace(case, slots=case.real_slots)
    yield replace(case, tokens=(0, case.tokens[1] - case.tokens[0]))
    unscaled = replace(case, k_scale=1.0, v_scale=1.0, head_scales=False, source_scales=(1.0, 1.0))
    if case.dtype in scope.dtypes:
        yield replace(unscaled, source_dtype=None)
    if PLAIN.dtype in scope.dtypes:
        yield replace(
            unscaled, dtype=PLAIN.dtype, quantise_from=PLAIN.quantise_from, source_dtype=None
        )
    yield unscaled
    yield from map(without, ("spare_rows", "rows", "extreme", "jax", "head_scales", "v_head_size"))
    if case.v_head_size and scope.v_head_sizes:
        yield replace(case, head_size=case.v_head_size)
    if case.rows == "sliced_v":
        yield replace(case, rows="qkv")
    yield from map(without, ("slot_dtype", "k_scale", "v_scale", "source_scales", "seed"))
    if PLAIN.quantise_from in scope.row_dtypes:
        yield without("quantise_from")
    yield replace(case, layers=1, layer=0)


def _plainer_caches(case: Case, scope: Scope) -> Iterator[Case]:
    for side, cache in _sides(case):
        yield _with_cache(case, side, offset=0)
        yield _with_cache(case, side, padding=0)
        yield _with_cache(case, side, entry_padding=0)
        yield _with_cache(case, side, tp=1, rank=0)
        for layout in PLAINEST_LAYOUTS:
            if layout == cache.layout:
                break
            if layout in scope.layouts:
                yield _with_cache(case, side, layout=layout)


def _smaller_cases(case: Case, scope: Scope) -> Iterator[Case]:
    count = len(case.slots)
    if count > 1:
        yield from (replace(case, slots=case.slots[cut]) for cut in _cuts(count))
    start, stop = case.tokens
    if stop - start > 1:
        middle = (start + stop) // 2
        yield replace(case, tokens=(start, middle))
        yield replace(case, tokens=(middle, stop))
    yield from (replace(case, requests=requests) for requests in _simpler_requests(case))
    yield from (replace(case, heads=heads) for heads in _smaller_sizes(case.heads))
    head_sizes = scope.head_sizes + scope.odd_head_sizes
    sizes = {size for size in head_sizes if PLAIN.head_size <= size < case.head_size}
    yield from (replace(case, head_size=size) for size in sorted(sizes))
    for side, cache in _sides(case):
        sizes = {size for size in scope.block_sizes if size < cache.block_size}
        yield from (_with_cache(case, side, block_size=size) for size in sorted(sizes))
        yield from (_with_cache(case, side, blocks=n) for n in _smaller_sizes(cache.blocks))
    if count == 1:
        yield from (replace(case, slots=(slot,)) for slot in range(min(case.slots[0], 2)))


def _simpler_requests(case: Case) -> Iterator[tuple[tuple[int, int], ...]]:
    """A gather's requests with one of them dropped, started earlier or made shorter."""
    block_size = case.caches[-1].block_size
    for number, (start, count) in enumerate(case.requests):
        before, after = case.requests[:number], case.requests[number + 1 :]
        yield before + after
        for earlier in (0, start - start % block_size, min(start, 1)):
            yield (*before, (earlier, count), *after)
        yield from ((*before, (start, fewer), *after) for fewer in _smaller_sizes(count))


def _smaller_sizes(size: int) -> list[int]:
    """Those up to 4, a half, and three quarters."""
    return sorted({*range(1, min(size, 5)), size // 2, size * 3 // 4} - {0})


def _cuts(count: int) -> list[slice]:
    cuts = [slice(count // 2), slice(count // 2, None), slice(count * 3 // 4)]
    if count <= FEW_SLOTS:
        cuts += [slice(count - 1), slice(1, None)]
    return cuts


def _sides(case: Case) -> list[tuple[str, CacheCase]]:
    """Each cache, with the name of its field."""
    return list(zip(("cache", "source"), case.caches, strict=False))


def _with_cache(case: Case, side: str, **fields: Any) -> Case:
    """The case with one cache changed, and with each slot at a like place in the new one."""
    old: CacheCase = getattr(case, side)
    new = replace(old, **fields)
    if side == "source":
        return replace(case, source=new)

    def fitted(slot: int) -> int:
        if slot < 0 or slot > old.num_slots:
            return slot
        if slot == old.num_slots:
            return new.num_slots
        block, token = divmod(slot, old.block_size)
        return min(block, new.blocks - 1) * new.block_size + min(token, new.block_size - 1)

    return replace(case, cache=new, slots=tuple(map(fitted, case.slots)))
