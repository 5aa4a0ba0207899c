"""Seeded cases. Most are small and awkward, and every so often one is large in some direction.

A seed's cases depend on the order of the draws here and in `features`, so keep that order.
"""

import math
import random
from typing import NamedTuple

from msgspec.structs import replace

from altkv.check.cases import FP8, INLINE_BYTES, CacheCase, Case
from altkv.check.features import SCALES, add_features
from altkv.check.scope import ENGINE_LAYOUTS, FAR_BLOCKS, MAX_VALUES, ORDERS, Scope
from altkv.core.layout import PACKED, VLLM_LAYOUTS

MANY_SLOTS = 70_000  # so that a slot needs more than 16 bits
SMALL_ROW = 1024  # values in a token's keys
SMALL_LAYER = 1 << 15  # only such caches get several layers, which keeps cases quick


class CaseSizes(NamedTuple):
    """The sizes of one case, which are drawn before the rest."""

    heads: int
    head_size: int
    tidy: bool  # as an engine would have it, and so on a kernel's fastest path
    min_slots: int = 0  # in a cache
    tokens: int = 0  # 0 for a few


def draw_case(seed: int, index: int, scope: Scope, series: str = "") -> Case:
    """Return a valid case. The same arguments always give the same one."""
    draw = random.Random(f"{seed}/{index}{series}")
    case = _draw_plain(draw, scope, index)
    return add_features(case, scope, draw) if scope.features else case


def _draw_plain(draw: random.Random, scope: Scope, index: int) -> Case:
    dtype = _dtype_in_turn(scope, index)
    sizes = _draw_sizes(draw, scope, index)
    if dtype == "fp8_ds_mla":
        sizes = CaseSizes(1, 576, sizes.tidy)
    if scope.latents:
        sizes = sizes._replace(heads=1)
    resharding = scope.reshards and draw.random() < 0.6

    target = _draw_cache(draw, scope, sizes, index, sharded=resharding)
    source = None
    if resharding:
        source = _draw_cache(draw, scope, sizes, draw.randrange(len(ORDERS)), sharded=True)
    caches = [target, source] if source else [target]

    head_size, v_head_size = sizes.head_size, None
    parts_lie_apart = all(cache.order.index("K") < cache.order.index("D") for cache in caches)
    if scope.uneven_parts and parts_lie_apart and not sizes.tidy and draw.random() < 0.25:
        v_head_size = draw.choice((24, 64))
    if scope.v_head_sizes:
        v_head_size, target = draw.choice(scope.v_head_sizes), replace(target, joined=True)
    if scope.latents and not sizes.tidy and draw.random() < 0.3:
        target = replace(target, entry_padding=64)  # as where layers of two sizes share a pool
    if dtype == "fp8_ds_mla" or scope.latents:
        v_head_size = 0
    elif any(cache.layout.startswith("rocm") for cache in caches):  # whose keys lie in runs
        head_size += -(head_size + INLINE_BYTES.get(dtype, 0)) % 16

    any_far = any(cache.far for cache in caches)
    # A far cache has its blocks outermost, which a layer-major one has only with one layer.
    one_layer = any(cache.far and cache.order.startswith("L") for cache in caches)
    layer_values = max(cache.num_slots for cache in caches) * sizes.heads * sizes.head_size
    case = Case(
        cache=target,
        dtype=dtype,
        layers=1 if one_layer or layer_values > SMALL_LAYER else draw.randint(1, 3),
        heads=sizes.heads,
        head_size=head_size,
        v_head_size=v_head_size,
        extreme=draw.random() < 0.5,
        jax=scope.jax_caches and not any_far and draw.random() < 0.5,
        seed=draw.randrange(1 << 16),
    )
    if scope.gathers:
        return _draw_gather(draw, scope, sizes, case)
    if source:
        return _draw_reshard(draw, sizes, case, source)
    return _draw_write(draw, scope, sizes, case)


def _dtype_in_turn(scope: Scope, index: int) -> str:
    """Dtypes come in turn, as layouts do, so that a short run meets them all."""
    dtypes = scope.dtypes
    if scope.features:  # a format that is only bytes gains few of them, so it comes half as often
        dtypes += tuple(dtype for dtype in dtypes if dtype not in INLINE_BYTES)
    # Whenever both turns start over, skip a dtype, so that each comes to meet each layout.
    skipped = index // math.lcm(len(VLLM_LAYOUTS), len(dtypes))
    return dtypes[(index + skipped) % len(dtypes)]


def _draw_sizes(draw: random.Random, scope: Scope, index: int) -> CaseSizes:
    usual = [size for size in scope.head_sizes if size in (64, 128, 256)] or scope.head_sizes
    narrowest = min([size for size in scope.head_sizes if size >= 32] or scope.head_sizes)
    if index % 25 == 9:  # more than one tile to a token
        return CaseSizes(draw.choice((32, 40)), draw.choice(usual), tidy=True, tokens=1)
    # The padding of `tpu` would make a cache of many slots too large.
    fits = MANY_SLOTS * 2 * narrowest < MAX_VALUES and "tpu" not in _common_layouts(scope)
    if index % 100 == 19 and scope.many_slots and fits:
        return CaseSizes(1, narrowest, tidy=True, min_slots=MANY_SLOTS, tokens=3)
    if index % 100 == 29:  # more than one tile of tokens
        tokens = 1100 if index % 300 == 29 else 150
        return CaseSizes(2, narrowest, tidy=True, min_slots=tokens, tokens=tokens)
    tidy = draw.random() < 0.4
    head_size = draw.choice(usual if tidy else scope.head_sizes)
    counts = (1, 2, 4, 8) if tidy else (1, 2, 3, 4, 6, 8)
    heads = draw.choice([count for count in counts if count * head_size <= SMALL_ROW] or [1])
    return CaseSizes(heads, head_size, tidy)


def _common_layouts(scope: Scope) -> tuple[str, ...]:
    return tuple(layout for layout in ENGINE_LAYOUTS if layout in scope.layouts) or scope.layouts


def _draw_layout(draw: random.Random, scope: Scope, sizes: CaseSizes, turn: int) -> str:
    """The engines' layouts in turn, with any order among them, and a packed one every fifth."""
    common = _common_layouts(scope)
    packed = [name for name in PACKED if name in scope.layouts]
    layout = common[turn % len(common)]
    if len(scope.layouts) > len(common) and not sizes.tidy and draw.random() < 0.5:
        layout = draw.choice(scope.layouts)
    if packed and not sizes.min_slots and turn % 5 == 3:
        layout = packed[turn // 5 % len(packed)]
    return layout


def _draw_cache(
    draw: random.Random, scope: Scope, sizes: CaseSizes, turn: int, *, sharded: bool
) -> CacheCase:
    layout = _draw_layout(draw, scope, sizes, turn)
    far = layout.startswith(("B", "LB")) and not sizes.tokens and draw.random() < 0.1
    gaps: tuple[int, ...] = (0,) if sizes.tidy else (0, 0, scope.short_padding, 128)
    if layout not in PACKED and layout.replace("C", "D").index("D") < layout.index("B"):
        gaps = gaps[:3]  # a block is then a few values, which long padding would dwarf
    heads = sizes.heads if sharded else 1
    # Ranks either divide the heads, or replicate each of them equally.
    tp = draw.choice([n for n in (1, 2, 3, 4) if heads % n == 0 or (heads > 1 and n % heads == 0)])
    block_size = max(scope.block_sizes) if sizes.min_slots else draw.choice(scope.block_sizes)
    if layout == "rocm-shuffle":  # whose values lie in runs of tokens
        block_size += -block_size % 16
    return CacheCase(
        layout=layout,
        block_size=block_size,
        blocks=FAR_BLOCKS if far else sizes.min_slots // block_size + draw.randint(2, 4),
        padding=draw.choice(gaps),
        offset=draw.choice(gaps),
        far=far,
        tp=tp,
        rank=draw.randrange(tp),
    )


def _draw_reshard(draw: random.Random, sizes: CaseSizes, case: Case, source: CacheCase) -> Case:
    room = min(case.cache.num_slots, source.num_slots)
    stop = room if sizes.min_slots or draw.random() < 0.3 else draw.randint(1, room)
    start = stop - sizes.tokens if sizes.tokens else draw.choice((0, draw.randrange(stop)))
    # Ranks that hold the same head, so that something moves.
    source = replace(source, rank=case.cache.rank * source.tp // case.cache.tp)
    return replace(case, source=source, tokens=(start, stop))


def _draw_gather(draw: random.Random, scope: Scope, sizes: CaseSizes, case: Case) -> Case:
    """The cache that has been drawn becomes the source, and the target is plain rows."""
    source = case.cache
    room = source.num_slots
    requests = []
    for _ in range(draw.choice((1, 2, 3, 5))):
        # A later chunk of a context starts with a block, and a sliding window anywhere.
        start = draw.choice((0, draw.randrange(source.blocks) * source.block_size))
        if not sizes.tidy and draw.random() < 0.3:
            start = draw.randrange(room)
        requests.append((start, draw.randint(1, min(room - start, 80))))
    if source.far or sizes.min_slots:  # so that every block is read
        requests[-1] = (0, room)
    case = replace(
        case,
        source=source,
        layer=draw.randrange(case.layers),
        requests=tuple(requests),
        spare_rows=draw.choice((0, 3, source.block_size)),
    )
    case = replace(case, cache=CacheCase(blocks=case.gathered_tokens + case.spare_rows))
    if case.dtype not in FP8:
        return case
    return replace(
        case,
        dtype=draw.choice(scope.row_dtypes),
        source_dtype=case.dtype,
        source_scales=(draw.choice(SCALES), 1.0),
    )


def _draw_write(draw: random.Random, scope: Scope, sizes: CaseSizes, case: Case) -> Case:
    end = case.cache.num_slots
    slots = draw.sample(range(end), sizes.tokens or draw.randint(1, min(end, 24)))
    if case.cache.far or sizes.tokens or draw.random() < 0.3:
        slots = list(dict.fromkeys([*slots, end - 1, 0]))
    elif draw.random() < 0.05:  # as in an engine's warm-up
        slots = [-1] * len(slots)
    slot_dtype = draw.choice(("int64", "int32")) if scope.int32_slots else "int64"
    if draw.random() < 0.4:
        # Cut to 32 bits, the int64 one would be a real slot.
        beyond = (1 << 32) + draw.randrange(end) if slot_dtype == "int64" else (1 << 31) - 1
        for _ in range(draw.randint(1, 3)):
            skipped = draw.choice((-1, -1, -7, end, beyond)) if scope.stray_slots else -1
            slots.insert(draw.randint(0, len(slots)), skipped)
    odd_rows = "transposed" if scope.transposed_rows and not sizes.tidy else "dense"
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
        v_scale=1.0 if scope.latents else v_scale,
        quantise_from=draw.choice(scope.row_dtypes),
        head_scales=scope.head_scales and draw.random() < 0.3,
    )
