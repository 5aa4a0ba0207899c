"""From a failing case to a small one that fails in the same way."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from altkv.check.cases import CacheCase, Case, Scope, is_valid

SECONDS = 20.0  # for one failure; after that it is reported as far as it has shrunk
PLAINEST_LAYOUTS = ("LKBNHD", "LKBHND", "LBNHC", "LBHNC")
PLAIN = Case()


def shrink(case: Case, scope: Scope, fails: Callable[[Case], bool]) -> tuple[Case, bool]:
    """Return the smallest case found, and whether every simpler one was tried."""
    deadline, tried = time.monotonic() + SECONDS, {case}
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
    """First without each special feature, then with a plainer layout, and then smaller."""
    sides = {"cache": case.cache} | ({"source": case.source} if case.source else {})

    def with_pool(side: str, **fields: Any) -> Case:
        return _moved(case, side, replace(sides[side], **fields))

    yield from (replace(case, state=None), replace(case, groups=()), replace(case, window=None))
    for side, pool in sides.items():
        yield with_pool(side, far=False)
        undealt = {"tp": pool.tp // pool.dcp, "rank": pool.rank // pool.dcp}
        yield with_pool(side, dcp=1, interleave=1, **undealt)
        yield with_pool(side, stages=(), stage=0)
        yield with_pool(side, kernel_block=None)
    unpadded = replace(case, slots=case.real_slots)
    yield unpadded
    yield replace(case, tokens=(0, case.tokens[1] - case.tokens[0]))
    unscaled = replace(case, k_scale=1.0, v_scale=1.0, head_scales=False, source_scales=(1.0, 1.0))
    yield replace(unscaled, source_dtype=None)
    if PLAIN.dtype in scope.dtypes:
        yield replace(
            unscaled, dtype=PLAIN.dtype, quantise_from=PLAIN.quantise_from, source_dtype=None
        )
    yield unscaled
    for field in ("spare_rows", "rows", "extreme", "jax", "head_scales", "v_head_size"):
        yield replace(case, **{field: getattr(PLAIN, field)})
    if case.rows == "sliced_v":
        yield replace(case, rows="qkv")
    for field in ("slot_dtype", "k_scale", "v_scale", "source_scales", "seed"):
        yield replace(case, **{field: getattr(PLAIN, field)})
    if PLAIN.quantise_from in scope.row_dtypes:
        yield replace(case, quantise_from=PLAIN.quantise_from)
    yield replace(case, layers=1, layer=0)

    for side, pool in sides.items():
        yield with_pool(side, offset=0)
        yield with_pool(side, padding=0)
        yield with_pool(side, tp=1, rank=0)
        for layout in PLAINEST_LAYOUTS:
            if layout == pool.layout:
                break
            if layout in scope.layouts:
                yield with_pool(side, layout=layout)

    count = len(case.slots)
    if count > 1:
        yield from (replace(case, slots=case.slots[cut]) for cut in _cuts(count))
    start, stop = case.tokens
    if stop - start > 1:
        middle = (start + stop) // 2
        yield from (replace(case, tokens=half) for half in ((start, middle), (middle, stop)))
    yield from (replace(case, heads=n) for n in _smaller(case.heads))
    sizes = {size for size in scope.head_sizes if PLAIN.head_size <= size < case.head_size}
    yield from (replace(case, head_size=size) for size in sorted(sizes))
    for side, pool in sides.items():
        sizes = {size for size in scope.block_sizes if size < pool.block_size}
        yield from (with_pool(side, block_size=size) for size in sorted(sizes))
        yield from (with_pool(side, blocks=n) for n in _smaller(pool.blocks))
    if count == 1:
        yield from (replace(case, slots=(n,)) for n in range(min(case.slots[0], 2)))

    # Dropping a row changes the others' values. A fault that depends on them would then seem to
    # need that row, so other values get their chance before it is blamed.
    for bare in (unpadded, replace(case, spare_rows=0)):
        if bare != case:
            yield from (replace(bare, seed=seed) for seed in range(1, 6))


def _smaller(size: int) -> list[int]:
    return sorted({*range(1, min(size, 5)), *(n for n in (size // 2, size * 3 // 4) if n)})


def _cuts(count: int) -> list[slice]:
    halves = [slice(count // 2), slice(count // 2, None), slice(count * 3 // 4)]
    return halves + [slice(count - 1), slice(1, None)] * (count <= 40)


def _moved(case: Case, side: str, pool: CacheCase) -> Case:
    """The case in another pool, with each slot at a like place in it."""
    old = case.cache

    def fitted(slot: int) -> int:
        if slot < 0:
            return slot
        if slot >= old.num_slots:
            return pool.num_slots if slot == old.num_slots else slot
        block, token = divmod(slot, old.block_size)
        return min(block, pool.blocks - 1) * pool.block_size + min(token, pool.block_size - 1)

    if side == "source":
        return replace(case, source=pool)
    return replace(case, cache=pool, slots=tuple(map(fitted, case.slots)))
