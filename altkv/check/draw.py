"""Seeded cases. Most are small and awkward, and every so often one is large in some direction."""

import math
import random
from typing import NamedTuple

from msgspec.structs import replace

from altkv.check.cases import ENGINE_LAYOUTS, FAR_BLOCKS, CacheCase, Case, Scope
from altkv.check.features import SCALES, add_features
from altkv.core.layout import PACKED
from altkv.core.spec import INLINE_BYTES

SMALL_ROW = 1024  # values in a token's keys
SMALL_LAYER = 1 << 15  # only such pools get several layers, which keeps cases quick


class CaseSizes(NamedTuple):
    """The sizes of one case."""

    heads: int
    head_size: int
    tidy: bool  # as an engine would have it, and so on a kernel's fastest path
    min_slots: int = 0  # in a pool
    tokens: int = 0  # 0 for a few


def draw_case(seed: int, index: int, scope: Scope) -> Case:
    """The same seed, index and scope always give the same case."""
    draw = random.Random(f"{seed}/{index}")
    case = _draw_plain(draw, scope, index)
    return case if scope.vllm_writer else add_features(case, scope, draw)


def _draw_plain(draw: random.Random, scope: Scope, index: int) -> Case:
    # Layouts and dtypes come in turn, so that a short run meets them all.
    ours, dtypes = not scope.vllm_writer, scope.dtypes
    if ours:  # a format that is only bytes comes half as often
        dtypes += tuple(dtype for dtype in dtypes if dtype not in INLINE_BYTES)
    dtype = dtypes[(index + index // math.lcm(6, len(dtypes))) % len(dtypes)]
    build = _draw_build(draw, scope, index)
    if dtype == "fp8_ds_mla":
        build = CaseSizes(1, 576, build.tidy)
    resharding = ours and draw.random() < 0.6

    cache = _draw_pool(draw, scope, build, index, sharded=resharding)
    source = None
    if resharding:
        source = _draw_pool(draw, scope, build, draw.randrange(720), sharded=True)
    pools = [cache, source] if source else [cache]
    one_layer = any(pool.far and pool.order.startswith("L") for pool in pools)
    largest = max(pool.num_slots for pool in pools) * build.heads * build.head_size
    k_first = all(pool.order.index("K") < pool.order.index("D") for pool in pools)
    uneven = ours and k_first and not build.tidy and draw.random() < 0.25
    width, v_width = build.head_size, draw.choice((24, 64)) if uneven else None
    if dtype == "fp8_ds_mla":
        v_width = 0
    elif any(pool.layout.startswith("rocm") for pool in pools):  # whose keys lie in runs
        width += -(width + INLINE_BYTES.get(dtype, 0)) % 16
    case = Case(
        cache=cache,
        dtype=dtype,
        layers=1 if one_layer or largest > SMALL_LAYER else draw.randint(1, 3),
        heads=build.heads,
        head_size=width,
        v_head_size=v_width,
        extreme=draw.random() < 0.5,
        jax=ours and not any(pool.far for pool in pools) and draw.random() < 0.5,
        seed=draw.randrange(1 << 16),
    )
    if not source:
        return _draw_write(draw, scope, build, case)
    room = min(pool.num_slots for pool in pools)
    stop = room if build.min_slots or draw.random() < 0.3 else draw.randint(1, room)
    start = stop - build.tokens if build.tokens else draw.choice((0, draw.randrange(stop)))
    # Ranks that hold the same head, so that something moves.
    source = replace(source, rank=cache.rank * source.tp // cache.tp)
    return replace(case, source=source, tokens=(start, stop))


def _draw_build(draw: random.Random, scope: Scope, index: int) -> CaseSizes:
    usual = [size for size in scope.head_sizes if size in (64, 128, 256)] or scope.head_sizes
    narrowest = min(size for size in scope.head_sizes if size >= 32)
    if index % 25 == 9:  # more than one tile to a token
        return CaseSizes(draw.choice((32, 40)), draw.choice(usual), tidy=True, tokens=1)
    if index % 100 == 19 and "tpu" not in _common_layouts(
        scope
    ):  # slots that need more than 16 bits
        return CaseSizes(1, narrowest, tidy=True, min_slots=70_000, tokens=3)
    if index % 100 == 29:  # more than one tile of tokens
        tokens = 1100 if index % 300 == 29 else 150
        return CaseSizes(2, narrowest, tidy=True, min_slots=tokens, tokens=tokens)
    tidy = draw.random() < 0.4
    size = draw.choice(usual if tidy else scope.head_sizes)
    counts = (1, 2, 4, 8) if tidy else (1, 2, 3, 4, 6, 8)
    return CaseSizes(draw.choice([n for n in counts if n * size <= SMALL_ROW]), size, tidy)


def _common_layouts(scope: Scope) -> tuple[str, ...]:
    return tuple(layout for layout in ENGINE_LAYOUTS if layout in scope.layouts) or scope.layouts


def _draw_pool(
    draw: random.Random, scope: Scope, build: CaseSizes, turn: int, *, sharded: bool
) -> CacheCase:
    common, packed = _common_layouts(scope), [name for name in PACKED if name in scope.layouts]
    layout = common[turn % len(common)]
    if len(scope.layouts) > len(common) and not build.tidy and draw.random() < 0.5:
        layout = draw.choice(scope.layouts)
    if packed and not build.min_slots and turn % 5 == 3:
        layout = packed[turn // 5 % len(packed)]
    far = layout.startswith(("B", "LB")) and not build.tokens and draw.random() < 0.1
    gaps: tuple[int, ...] = (0,) if build.tidy else (0, 0, 16 if scope.vllm_writer else 5, 128)
    if layout not in PACKED and layout.replace("C", "D").index("D") < layout.index("B"):
        gaps = gaps[:3]  # a block is then a few values, which long padding would dwarf
    heads = build.heads if sharded else 1
    tp = draw.choice([n for n in (1, 2, 3, 4) if heads % n == 0 or (heads > 1 and n % heads == 0)])
    size = max(scope.block_sizes) if build.min_slots else draw.choice(scope.block_sizes)
    if layout == "rocm-shuffle":  # whose values lie in runs of tokens
        size += -size % 16
    return CacheCase(
        layout=layout,
        block_size=size,
        blocks=FAR_BLOCKS if far else build.min_slots // size + draw.randint(2, 4),
        padding=draw.choice(gaps),
        offset=draw.choice(gaps),
        far=far,
        tp=tp,
        rank=draw.randrange(tp),
    )


def _draw_write(draw: random.Random, scope: Scope, build: CaseSizes, case: Case) -> Case:
    ours, end = not scope.vllm_writer, case.cache.num_slots
    slots = draw.sample(range(end), build.tokens or draw.randint(1, min(end, 24)))
    if case.cache.far or build.tokens or draw.random() < 0.3:
        slots = list(dict.fromkeys([*slots, end - 1, 0]))
    elif draw.random() < 0.05:  # as in an engine's warm-up
        slots = [-1] * len(slots)
    slot_dtype = draw.choice(("int64", "int32")) if ours else "int64"
    if draw.random() < 0.4:
        beyond = (1 << 32) + draw.randrange(end) if slot_dtype == "int64" else (1 << 31) - 1
        for _ in range(draw.randint(1, 3)):
            skipped = draw.choice((-1, -1, -7, end, beyond)) if ours else -1
            slots.insert(draw.randint(0, len(slots)), skipped)
    odd_rows = "transposed" if ours and not build.tidy else "dense"
    case = replace(
        case,
        layer=draw.randrange(case.layers),
        slots=tuple(slots),
        slot_dtype=slot_dtype,
        rows=draw.choice(("dense", "qkv", "qkv", "sliced_v", odd_rows)),
        spare_rows=draw.choice((0, 0, 3)),
    )
    if not case.quantises:
        return case
    k_scale, v_scale = draw.sample(SCALES, 2)
    return replace(
        case,
        k_scale=k_scale,
        v_scale=v_scale,
        quantise_from=draw.choice(scope.row_dtypes),
        head_scales=ours and draw.random() < 0.3,
    )
