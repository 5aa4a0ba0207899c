"""What a drawn case gains beyond plain attention. Each feature comes by itself, so any can meet."""

import random
from collections.abc import Callable

from msgspec.structs import replace

from altkv.check.cases import FLOATS, CacheCase, Case, GroupCase, Scope, StateCase, is_valid
from altkv.core.spec import ITEMSIZES

SCALES = (1.0, 0.5, 2.0, 7.0, 0.013)
SMALL_POOL = 1 << 17  # values in a layer's keys. Larger pools gain no layers


def add_features(case: Case, scope: Scope, draw: random.Random) -> Case:
    """One that breaks a rule in this case, such as a latent of several heads, is left out."""
    for chance, feature in _ANY + (_RESHARD if case.source else []):
        if draw.random() < chance and is_valid(richer := feature(case, scope, draw), scope):
            case = richer
    return case


def _each_pool(case: Case, draw: random.Random, change: Callable[[CacheCase], CacheCase]) -> Case:
    """Change one pool, or each."""
    both = ["cache", "source"]
    sides = draw.choice((both, both, ["cache"], ["source"])) if case.source else ["cache"]
    return replace(case, **{side: change(getattr(case, side)) for side in sides})


def _latent(case: Case, scope: Scope, draw: random.Random) -> Case:
    return replace(case, heads=1, v_head_size=0, v_scale=1.0)


def _kernel_blocks(case: Case, scope: Scope, draw: random.Random) -> Case:
    def split(pool: CacheCase) -> CacheCase:
        ratio = draw.randint(2, 3)
        return replace(pool, block_size=ratio * pool.block_size, kernel_block=pool.block_size)

    return _each_pool(case, draw, split) if _is_small(case) else case


def _pipeline(case: Case, scope: Scope, draw: random.Random) -> Case:
    shared = draw.randrange(3)  # a layer that both ranks hold

    def staged(pool: CacheCase) -> CacheCase:
        stages = draw.choice(((1, 2), (2, 1), (1, 1, 1), (2, 0, 1)))
        stage_of = [stage for stage, count in enumerate(stages) for _ in range(count)]
        return replace(pool, stages=stages, stage=stage_of[shared])

    return _each_pool(replace(case, layers=3, layer=0), draw, staged) if _is_small(case) else case


def _conversion(case: Case, scope: Scope, draw: random.Random) -> Case:
    floats = [dtype for dtype in scope.dtypes if dtype in ITEMSIZES]
    if case.dtype not in floats:
        return case
    source, scales = draw.choice(floats), draw.choices(SCALES, k=4)
    if case.v_head_size == 0:
        scales[1] = scales[3] = 1.0
    if case.dtype not in FLOATS:
        case = replace(case, k_scale=scales[0], v_scale=scales[1])
    if source not in FLOATS:
        case = replace(case, source_scales=(scales[2], scales[3]))
    by_head = not {source, case.dtype} <= set(FLOATS) and draw.random() < 0.5
    return replace(case, source_dtype=source, head_scales=by_head)


def _window(case: Case, scope: Scope, draw: random.Random) -> Case:
    return replace(case, window=draw.randint(2, 2 + case.tokens[1] // 2))


def _context_parallel(case: Case, scope: Scope, draw: random.Random) -> Case:
    """With enough tokens to be dealt several times."""
    if not case.source or not _is_small(case):
        return case
    cache, source = (
        pool if pool.far else replace(pool, blocks=max(pool.blocks, 48 // pool.block_size))
        for pool in (case.cache, case.source)
    )
    stop = max(case.tokens[1], min(cache.num_slots, source.num_slots) - draw.randrange(4))

    def dealt(pool: CacheCase) -> CacheCase:
        dcp, run = draw.randint(2, 4), draw.choice((1, 1, 2, 3, pool.block_size))
        last = (stop - 1) // run % dcp  # the rank with the last token, so that one moves
        return replace(pool, tp=pool.tp * dcp, rank=pool.rank * dcp + last, dcp=dcp, interleave=run)

    longer = replace(case, cache=cache, source=source, tokens=(case.tokens[0], stop))
    return _each_pool(longer, draw, dealt)


def _other_group(case: Case, scope: Scope, draw: random.Random) -> Case:
    heads, width, v_width = draw.choice(((12, 16, None), (12, 32, 16), (1, 48, 0)))
    group = GroupCase(
        heads, width, v_width, window=draw.choice((None, 5)), block_factor=draw.randint(1, 2)
    )
    return replace(case, groups=(group,)) if _is_small(case) else case


def _state(case: Case, scope: Scope, draw: random.Random) -> Case:
    heads, groups = 48, draw.choice((1, 48))  # which any drawn number of ranks can share
    state = StateCase(
        conv=((heads, draw.choice((2, 8))), (groups, 4), (groups, 4)),
        rows=draw.choice((3, 4)),
        heads=heads,
        width=draw.choice((6, 512)),
        orders=(draw.choice(("ND", "DN")), draw.choice(("ND", "DN"))),
        dtypes=(draw.choice(FLOATS), draw.choice(FLOATS)),
    )
    return replace(case, state=state) if _is_small(case) else case


def _is_small(case: Case) -> bool:
    slots = max(pool.num_slots for pool in case.pools)
    return slots < 1000 and slots * case.heads * case.head_size <= SMALL_POOL


_Feature = tuple[float, Callable[[Case, Scope, random.Random], Case]]
_ANY: list[_Feature] = [(0.15, _latent), (0.25, _kernel_blocks), (0.25, _pipeline)]
_RESHARD: list[_Feature] = [
    (0.7, _conversion),
    (0.35, _context_parallel),
    (0.3, _window),
    (0.15, _other_group),
    (0.15, _state),
]
