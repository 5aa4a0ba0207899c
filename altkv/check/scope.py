"""What may be asked of the code under test, and the rules that every case must keep."""

import itertools
import math
from collections.abc import Callable

import msgspec

from altkv.check.cases import FLOATS, FP8, INLINE_BYTES, PART_BYTES, CacheCase, Case
from altkv.core.formats import FLOAT_FORMATS
from altkv.core.layout import PACKED, VLLM_LAYOUTS, Layout
from altkv.errors import AltKVError

ENGINE_LAYOUTS = (*VLLM_LAYOUTS, "LKBNHD", "LKBHND", "LBKNHD", "LBKHND", "BLKNHD", "BKHLND")
ORDERS = tuple("".join(order).replace("KD", "C") for order in itertools.permutations("LBHNKD"))
ROW_FORMS = ("dense", "qkv", "sliced_v", "transposed")
FAR_BLOCKS = 5  # so that the last starts 2^32 bytes or more from the first
MAX_VALUES = 1 << 26  # in one cache, or in a write's new tokens
MAX_OTHER_SECTIONS = 8
MAX_DCP_PERIOD = 1024


class Scope(msgspec.Struct, frozen=True):
    """What cases are drawn from. The defaults are everything that altkv's operations take.

    Attributes:
        special_dtypes: With `features`, the formats that `altkv.check.kinds` draws.
        row_dtypes: What an fp8 cache is quantised from.
        head_sizes, block_sizes: A size that is listed twice is drawn twice as often.
        odd_head_sizes: Those of a second series of cases, which are no multiples of 16.
        v_head_sizes: If there are any, V has one of these, and lies right after K as in vLLM.
        optional_layouts: Those that are tried only if a kernel says that it takes them.
        optional_v_head_sizes: Whether a kernel may likewise ask for `v_head_sizes`.
        without: The names of the `altkv.check.limits.OMISSIONS` that no case may have.
        short_padding: The least padding after a block, or before a cache, in elements.
        reshards: Whether a case may be a reshard. Otherwise all are writes.
        gathers: Whether every case is a gather.
        latents: Whether every cache is of MLA latents.
        many_slots: Whether a cache may have slots that need more than 16 bits.
        features: Whether a case may gain what `altkv.check.features` adds.
        uneven_parts: Whether V may be of another size than K.
        jax_caches: Whether a case may ask for a `JaxCache`.
        int32_slots: Whether slots may be int32, as well as int64.
        stray_slots: Whether a slot to skip may be any outside the cache, and not only -1.
        transposed_rows: Whether a new token's channels may lie apart.
        head_scales: Whether each layer and head may have its own scale.
        allows: A further rule, which also holds for a case that is shrunk or replayed.
    """

    layouts: tuple[str, ...] = (*ORDERS, *PACKED)
    dtypes: tuple[str, ...] = (*FLOAT_FORMATS, *INLINE_BYTES)
    special_dtypes: tuple[str, ...] = tuple(PART_BYTES)
    row_dtypes: tuple[str, ...] = FLOATS
    head_sizes: tuple[int, ...] = (1, 7, 46, 64, 64, 80, 96, 128, 128, 128, 256, 576)
    block_sizes: tuple[int, ...] = (1, 3, 4, 16, 16, 17, 32)
    odd_head_sizes: tuple[int, ...] = ()
    v_head_sizes: tuple[int, ...] = ()
    optional_layouts: tuple[str, ...] = ()
    optional_v_head_sizes: bool = False
    without: tuple[str, ...] = ()
    short_padding: int = 5
    reshards: bool = True
    gathers: bool = False
    latents: bool = False
    many_slots: bool = True
    features: bool = True
    uneven_parts: bool = True
    jax_caches: bool = True
    int32_slots: bool = True
    stray_slots: bool = True
    transposed_rows: bool = True
    head_scales: bool = True
    allows: Callable[[Case], bool] | None = None


def parse_case(text: str, scope: Scope) -> Case:
    """Return the case that the JSON of `--case` gives.

    Raises:
        AltKVError: If it is not a case, or is one that `check_case` refuses.
    """
    try:
        case = msgspec.json.decode(text, type=Case)
        check_case(case, scope)
    except (msgspec.DecodeError, UnicodeError, AltKVError) as error:
        raise AltKVError(f"cannot replay the case ({error}): copy it from a report") from None
    return case


def is_valid(case: Case, scope: Scope) -> bool:
    """Return whether `check_case` accepts a case."""
    try:
        check_case(case, scope)
    except AltKVError:
        return False
    return True


def check_case(case: Case, scope: Scope) -> None:
    """Raise `AltKVError` for a case that breaks its operation's rules, and so proves nothing."""
    _check_names(case)
    for cache in case.caches:
        _check_cache(case, cache)
    _check_write(case)
    _check_scales(case)
    _check_reshard(case, scope)
    _check_gather(case, scope)
    if scope.allows is not None:
        _require(scope.allows(case), "a kernel with this signature is never given such a case")


def _require(holds: object, rule: str) -> None:
    if not holds:
        raise AltKVError(rule)


def _check_names(case: Case) -> None:
    dtypes = {case.dtype, case.source_dtype or case.dtype}
    known = (*FLOAT_FORMATS, *INLINE_BYTES, *PART_BYTES)
    _require(dtypes <= set(known), f"a dtype must be one of {', '.join(known)}")
    _require(len(dtypes) == 1 or dtypes <= set(FLOAT_FORMATS), "inline scales cannot be converted")
    _require(case.quantise_from in FLOATS, f"quantise_from must be one of {', '.join(FLOATS)}")
    _require(case.slot_dtype in ("int64", "int32"), "slot_dtype must be int64 or int32")
    _require(case.rows in ROW_FORMS, f"rows must be one of {', '.join(ROW_FORMS)}")


def _check_cache(case: Case, cache: CacheCase) -> None:
    spec = case.spec(cache)
    if spec.layout in PACKED:  # the oracle knows these by name, and not by their aliases
        _require(spec.layout == cache.layout, f"layout {cache.layout} is written {spec.layout}")
    period = cache.dcp * cache.interleave
    _require(period <= MAX_DCP_PERIOD, f"dcp times interleave may be at most {MAX_DCP_PERIOD}")
    _require(cache.rank < cache.tp, "rank must be below tp")
    _require(spec.stage_layers(cache.engine_rank), "the rank's stage must have layers")

    sizes = case.sizes(cache)
    outside_blocks = math.prod(sizes[axis] for axis in cache.order.partition("B")[0])
    values = Layout.parse(cache.layout).extent(spec.shape(cache.blocks, cache.engine_rank))
    values += outside_blocks * sizes["B"] * cache.padding
    values += math.prod(sizes[axis] for axis in "LKBNH") * cache.entry_padding
    _require(values <= MAX_VALUES, f"a cache may have at most {MAX_VALUES} values")
    if cache.entry_padding:
        usable = cache.layout not in PACKED and not cache.joined
        _require(usable, "this layout has no room for padding after an entry")
    if cache.joined:
        usable = cache.layout in VLLM_LAYOUTS and case.dtype in FLOAT_FORMATS
        _require(usable, "K and V are joined only in vLLM's layouts, and in a float format")
    if cache.far:
        _require(outside_blocks == 1, "a far cache must have its blocks outermost")
        _require(sizes["B"] == FAR_BLOCKS, f"a far cache has {FAR_BLOCKS} blocks")
    if case.source:
        start, stop = case.tokens
        _require(start <= stop <= cache.num_slots, "the tokens must fit in both caches")


def _check_write(case: Case) -> None:
    _require(case.layer < case.sizes(case.cache)["L"], "layer must be one of the rank's layers")
    _require(len(set(case.real_slots)) == len(case.real_slots), "slots must all differ")
    values = (len(case.slots) + case.spare_rows) * case.heads * max(case.widths)
    _require(values <= MAX_VALUES, f"the new tokens may have at most {MAX_VALUES} values")
    if case.slot_dtype == "int32":
        _require(all(abs(slot) < 1 << 31 for slot in case.slots), "the slots must fit in int32")


def _check_scales(case: Case) -> None:
    target_is_fp8 = case.dtype in FP8
    source_is_fp8 = (case.source_dtype or case.dtype) in FP8
    rule = "only an fp8 cache has scales"
    _require(target_is_fp8 or (case.k_scale, case.v_scale) == (1, 1), rule)
    _require(source_is_fp8 or case.source_scales == (1, 1), rule)
    _require(target_is_fp8 or source_is_fp8 or not case.head_scales, rule)
    if len(case.widths) == 1:
        _require(case.v_scale == case.source_scales[1] == 1, "a latent has no V scale")


def _check_gather(case: Case, scope: Scope) -> None:
    _require(bool(case.requests) == scope.gathers, "a gather has requests, and nothing else has")
    if case.requests:
        room = case.source.num_slots if case.source else 0
        fit = all(start + count <= room for start, count in case.requests)
        _require(fit, "each request must fit in the source")
        rows = case.gathered_tokens + case.spare_rows
        _require(rows <= case.cache.num_slots, "the requests must fit in the target")


def _check_reshard(case: Case, scope: Scope) -> None:
    if not case.source:
        fields = case.source_dtype, case.source_scales, case.window, case.groups, case.state
        _require(fields == (None, (1, 1), None, (), None), "this case needs a source")
        _require(not case.attention_chunk and case.tokens_per_slot == 1, "this case needs a source")
    if case.tokens_per_slot > 1:
        _require(not case.other_sections, "a compressed cache is checked by itself")
    if case.state:
        usable = (case.state.conv or case.state.heads) and set(case.state.dtypes) <= set(FLOATS)
        _require(usable, "state needs a conv section or SSM heads, and float dtypes")
    sections = case.other_sections
    limit = MAX_OTHER_SECTIONS
    _require(len(sections) <= limit, f"a case may have {limit} more sections")
    for section in sections.values():
        check_case(section, scope)
