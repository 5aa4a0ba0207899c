"""What a drawn case gains beyond plain attention. Each feature comes by itself, so any can meet."""

import random
from collections.abc import Callable

from msgspec.structs import replace

from altkv.check.cases import FLOATS, FP8, CacheCase, Case, GroupCase, StateCase
from altkv.check.scope import Scope, is_valid
from altkv.core.formats import FLOAT_FORMATS

SCALES = (1.0, 0.5, 2.0, 7.0, 0.013)
SMALL_CACHE = 1 << 17  # values in a layer's keys. Larger caches gain no layers


def add_features(case: Case, scope: Scope, draw: random.Random) -> Case:
    """Return the case with some features, each drawn by its chance.

    One that would break a rule in this case, such as a latent of several heads, is left out.
    """
    for chance, feature in _RESHARD_FEATURES if case.source else _WRITE_FEATURES:
        if draw.random() < chance:
            richer = feature(case, scope, draw)
            if is_valid(richer, scope):
                case = richer
    return case


def _change_caches(
    case: Case, draw: random.Random, change: Callable[[CacheCase], CacheCase]
) -> Case:
    """Change one cache, or each."""
    both = ["cache", "source"]
    sides = draw.choice((both, both, ["cache"], ["source"])) if case.source else ["cache"]
    return replace(case, **{side: change(getattr(case, side)) for side in sides})


def _latent(case: Case, scope: Scope, draw: random.Random) -> Case:
    return replace(case, heads=1, v_head_size=0, v_scale=1.0)


def _kernel_blocks(case: Case, scope: Scope, draw: random.Random) -> Case:
    def split(cache: CacheCase) -> CacheCase:
        ratio = draw.randint(2, 3)
        return replace(cache, block_size=ratio * cache.block_size, kernel_block=cache.block_size)

    return _change_caches(case, draw, split) if _is_small(case) else case


def _pipeline(case: Case, scope: Scope, draw: random.Random) -> Case:
    shared = draw.randrange(3)  # a layer that both ranks hold

    def staged(cache: CacheCase) -> CacheCase:
        stages = draw.choice(((1, 2), (2, 1), (1, 1, 1), (2, 0, 1)))
        stage_of = [stage for stage, count in enumerate(stages) for _ in range(count)]
        return replace(cache, stages=stages, stage=stage_of[shared])

    return (
        _change_caches(replace(case, layers=3, layer=0), draw, staged) if _is_small(case) else case
    )


def _conversion(case: Case, scope: Scope, draw: random.Random) -> Case:
    floats = [dtype for dtype in scope.dtypes if dtype in FLOAT_FORMATS]
    if case.dtype not in floats:
        return case
    source_dtype = draw.choice(floats)
    k_scale, v_scale, source_k_scale, source_v_scale = draw.choices(SCALES, k=4)
    if case.v_head_size == 0:
        v_scale = source_v_scale = 1.0
    if case.dtype in FP8:
        case = replace(case, k_scale=k_scale, v_scale=v_scale)
    if source_dtype in FP8:
        case = replace(case, source_scales=(source_k_scale, source_v_scale))
    by_head = (source_dtype in FP8 or case.dtype in FP8) and draw.random() < 0.5
    return replace(case, source_dtype=source_dtype, head_scales=by_head)


def _window(case: Case, scope: Scope, draw: random.Random) -> Case:
    return replace(case, window=draw.randint(2, 2 + case.tokens[1] // 2))


def _context_parallel(case: Case, scope: Scope, draw: random.Random) -> Case:
    """With enough tokens to be dealt several times."""
    if not case.source or not _is_small(case):
        return case

    def lengthened(cache: CacheCase) -> CacheCase:
        if cache.far:
            return cache
        return replace(cache, blocks=max(cache.blocks, 48 // cache.block_size))

    target, source = lengthened(case.cache), lengthened(case.source)
    stop = max(case.tokens[1], min(target.num_slots, source.num_slots) - draw.randrange(4))

    def dealt(cache: CacheCase) -> CacheCase:
        dcp = draw.randint(2, 4)
        run = draw.choice((1, 1, 2, 3, cache.block_size))
        last = (stop - 1) // run % dcp  # the rank with the last token, so that one moves
        return replace(
            cache, tp=cache.tp * dcp, rank=cache.rank * dcp + last, dcp=dcp, interleave=run
        )

    longer = replace(case, cache=target, source=source, tokens=(case.tokens[0], stop))
    return _change_caches(longer, draw, dealt)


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
    slots = max(cache.num_slots for cache in case.caches)
    return slots < 1000 and slots * case.heads * case.head_size <= SMALL_CACHE


# Each with its chance.
_Feature = tuple[float, Callable[[Case, Scope, random.Random], Case]]
_WRITE_FEATURES: list[_Feature] = [(0.15, _latent), (0.25, _kernel_blocks), (0.25, _pipeline)]
_RESHARD_FEATURES: list[_Feature] = [
    *_WRITE_FEATURES,
    (0.7, _conversion),
    (0.35, _context_parallel),
    (0.3, _window),
    (0.15, _other_group),
    (0.15, _state),
]
