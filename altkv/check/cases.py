"""A test case as a value: written as JSON, replayed from that, and held to the rules."""

import itertools
import json
import math
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec.structs import replace

from altkv.core.layout import PACKED, VLLM_LAYOUTS, Layout
from altkv.core.spec import INLINE_BYTES, ITEMSIZES, CacheSpec
from altkv.errors import AltKVError

FLOATS = ("bfloat16", "float16", "float32")
ENGINE_LAYOUTS = (*VLLM_LAYOUTS, "LKBNHD", "LKBHND", "LBKNHD", "LBKHND", "BLKNHD", "BKHLND")
ORDERS = tuple("".join(o).replace("KD", "C") for o in itertools.permutations("LBHNKD"))
DTYPES = (*ITEMSIZES, *INLINE_BYTES)
ROWS = ("dense", "qkv", "sliced_v", "transposed")
FAR_BLOCKS = 5  # so that the last starts 2^32 bytes or more from the first
MAX_VALUES = 1 << 25  # in one pool
MAX_OTHERS = 8

Size: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]
Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=1 << 20)]
Slot: TypeAlias = Annotated[int, msgspec.Meta(ge=-(1 << 62), le=1 << 62)]
Scale: TypeAlias = Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)]
ConvOrder: TypeAlias = Literal["ND", "DN"]


class CacheCase(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One rank's cache."""

    layout: str = "LKBNHD"
    block_size: Size = 1
    blocks: Size = 1
    padding: Count = 0  # elements after each block
    offset: Count = 0  # elements of the allocation before the cache
    far: bool = False  # whether blocks lie a GiB or two apart
    tp: Size = 1
    rank: Count = 0  # within its stage
    kernel_block: Size | None = None
    stages: tuple[Count, ...] = ()  # the layers in each, under pipeline parallelism
    stage: Count = 0
    dcp: Size = 1
    interleave: Size = 1

    @property
    def engine_rank(self) -> int:
        return self.stage * self.tp + self.rank

    @property
    def order(self) -> str:
        return Layout.parse(self.layout).orders[0]

    @property
    def num_slots(self) -> int:
        return self.blocks * self.block_size


class GroupCase(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """More attention layers, as many as the case's own and in pools like its own."""

    heads: Size = 1
    head_size: Size = 32
    v_head_size: Count | None = None
    window: Size | None = None
    block_factor: Size = 1  # of the block size


class StateCase(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Recurrent layers, as many as the case's own. Each pair is for the source, then the cache."""

    conv: tuple[tuple[Size, Size], ...] = ((1, 8),)  # each section's heads and channels
    rows: Size = 3
    heads: Size = 1  # of the SSM state
    width: Size = 8
    orders: tuple[ConvOrder, ConvOrder] = ("ND", "ND")
    dtypes: tuple[str, str] = ("float32", "float32")  # of the SSM state; the conv state is bf16


class Case(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A write into `cache` or, if there is a `source`, a reshard. Each default is the simplest."""

    cache: CacheCase = CacheCase()
    dtype: str = "bfloat16"
    layers: Size = 1
    heads: Size = 1  # in the model
    head_size: Size = 32
    v_head_size: Count | None = None  # 0 for a latent
    extreme: bool = False  # NaNs, infinities, overflows and ties among the values
    jax: bool = False  # whether Pallas is given a JaxCache instead of torch tensors
    seed: Count = 0  # of the values and the block tables

    layer: Count = 0
    slots: tuple[Slot, ...] = (0,)
    slot_dtype: str = "int64"
    rows: str = "dense"  # qkv: both are slices of one tensor; sliced_v: only V is
    spare_rows: Count = 0  # after the last slot
    quantise_from: str = "bfloat16"  # for an fp8 cache
    k_scale: Scale = 1.0
    v_scale: Scale = 1.0
    head_scales: bool = False  # whether each layer and head has a multiple of its own

    source: CacheCase | None = None
    tokens: tuple[Count, Count] = (0, 1)
    source_dtype: str | None = None
    source_scales: tuple[Scale, Scale] = (1.0, 1.0)
    window: Size | None = None
    groups: tuple[GroupCase, ...] = ()
    state: StateCase | None = None

    @property
    def pools(self) -> list[CacheCase]:
        return [self.cache, self.source] if self.source else [self.cache]

    @property
    def widths(self) -> tuple[int, ...]:
        value = self.head_size if self.v_head_size is None else self.v_head_size
        return tuple(n + INLINE_BYTES.get(self.dtype, 0) for n in (self.head_size, value) if n)

    @property
    def real_slots(self) -> tuple[int, ...]:
        return tuple(slot for slot in self.slots if 0 <= slot < self.cache.num_slots)

    @property
    def quantises(self) -> bool:
        return is_fp8(self.dtype) and not self.source

    @property
    def converts(self) -> bool:
        """Whether values may change on the way, so that a NaN's own bits are not defined."""
        scaled = self.head_scales or self.source_scales != (self.k_scale, self.v_scale)
        return self.quantises or scaled or self.source_dtype not in (None, self.dtype)

    @property
    def row_dtype(self) -> str:
        return self.quantise_from if self.quantises else self.dtype

    @property
    def features(self) -> list[str]:
        """What it has beyond plain attention."""
        features = {
            "recurrent state": self.state,
            "several groups": self.groups,
            "DCP": any(pool.dcp > 1 for pool in self.pools),
            "a window": self.window,
            "pipeline stages": any(pool.stages for pool in self.pools),
            "kernel blocks": any(pool.kernel_block for pool in self.pools),
            "conversion": self.source and self.converts,
            "a packed layout": any(pool.layout in PACKED for pool in self.pools),
            "inline scales": self.dtype in INLINE_BYTES,
            "latents": self.v_head_size == 0,
        }
        return [name for name, present in features.items() if present]

    @property
    def others(self) -> dict[str, "Case"]:
        """A plain reshard for each other group, and then for each section of the state."""
        if not self.source:
            return {}
        others, pools = {}, {"source": self.source, "cache": self.cache}
        alone = replace(
            self, groups=(), state=None, v_scale=1.0, source_scales=(self.source_scales[0], 1.0)
        )
        for number, group in enumerate(self.groups, start=1):
            fields = msgspec.structs.asdict(group)
            factor = fields.pop("block_factor")
            for side, pool in pools.items():
                fields[side] = replace(pool, block_size=factor * pool.block_size, far=False)
            others[f"group {number}"] = replace(alone, **fields, seed=self.seed ^ number)
        if not (state := self.state):
            return others

        def section(heads: int, width: int, rows: int, dtypes: tuple[str, str]) -> Case:
            source, cache = (
                CacheCase(
                    block_size=rows, blocks=3, tp=p.tp, rank=p.rank, stages=p.stages, stage=p.stage
                )
                for p in pools.values()
            )
            moved = (0, rows if self.tokens[0] < self.tokens[1] else 0)
            case = Case(cache, dtypes[1], self.layers, heads, width, 0, self.extreme)
            return replace(
                case, seed=self.seed, source=source, source_dtype=dtypes[0], tokens=moved
            )

        for number, sizes in enumerate(state.conv):
            others[f"conv section {number}"] = section(*sizes, state.rows, ("bfloat16",) * 2)
        return others | {"SSM state": section(state.heads, state.width, 1, state.dtypes)}

    def dtype_of(self, pool: CacheCase) -> str:
        return self.dtype if pool is self.cache else self.source_dtype or self.dtype

    def spec(self, pool: CacheCase, prefix: str = "") -> CacheSpec:
        return CacheSpec(
            layers=self.layers,
            layer_names=[f"{prefix}{layer}" for layer in range(self.layers)],
            kv_heads=self.heads,
            head_dim=self.head_size,
            v_head_dim=self.v_head_size,
            dtype=self.dtype_of(pool),
            layout=pool.layout,
            block_size=pool.block_size,
            kernel_block=pool.kernel_block,
            window=self.window,
            tp=pool.tp,
            pp=len(pool.stages) or 1,
            stages=pool.stages or None,
            dcp=pool.dcp,
            interleave=pool.interleave,
        )

    def sizes(self, pool: CacheCase) -> dict[str, int]:
        """In memory, where a block is a kernel block."""
        layers = pool.stages[pool.stage] if pool.stages else self.layers
        size, heads = pool.kernel_block or pool.block_size, self.heads * pool.dcp // pool.tp
        outer = {"L": layers, "K": len(self.widths), "B": pool.num_slots // size, "N": size}
        return outer | {"H": max(1, heads), "D": max(self.widths)}

    def describe(self) -> str:
        def place(pool: CacheCase) -> str:
            facts = [f"{pool.blocks} x {pool.block_size} slots"]
            facts += [f"kernel block {pool.kernel_block}"] * bool(pool.kernel_block)
            facts += [f"rank {pool.rank} of {pool.tp}"] * (pool.tp > 1)
            facts += [f"stage {pool.stage} of {list(pool.stages)}"] * bool(pool.stages)
            facts += [f"DCP {pool.dcp} by {pool.interleave}"] * (pool.dcp > 1)
            facts += [f"{pool.padding} values of padding"] * (pool.padding > 0)
            facts += ["blocks far apart"] * pool.far
            return f"{pool.layout} ({', '.join(facts)})"

        shape = f"{self.source_dtype} to " * bool(self.source_dtype)
        shape += f"{self.dtype}, {self.heads} x {self.head_size} channels"
        shape += " of latents" * (self.v_head_size == 0)
        shape += f", window {self.window}" * bool(self.window)
        shape += f"; beside {', '.join(self.others)}" * bool(self.others)
        if self.source:
            tokens = f"tokens {self.tokens[0]} to {self.tokens[1] - 1}"
            return f"reshard {tokens} from {place(self.source)} to {place(self.cache)}; {shape}"
        slots = list(self.slots) if len(self.slots) <= 8 else f"for {len(self.slots):,} tokens"
        return f"write slots {slots} of {place(self.cache)}; {shape}"

    def to_json(self) -> str:
        return json.dumps(_without_defaults(self), separators=(",", ":"))


def is_fp8(dtype: str) -> bool:
    return ITEMSIZES.get(dtype) == 1


def _without_defaults(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_without_defaults, value))
    if not isinstance(value, msgspec.Struct):
        return value
    fields = ((f, getattr(value, f.name)) for f in msgspec.structs.fields(value))
    return {f.name: _without_defaults(given) for f, given in fields if given != f.default}


class Scope(msgspec.Struct, frozen=True):
    """What may be asked of the code under test."""

    layouts: tuple[str, ...] = (*ORDERS, *PACKED)
    dtypes: tuple[str, ...] = DTYPES
    row_dtypes: tuple[str, ...] = FLOATS
    head_sizes: tuple[int, ...] = (1, 7, 46, 64, 64, 80, 96, 128, 128, 128, 256, 576)
    block_sizes: tuple[int, ...] = (1, 3, 4, 16, 16, 17, 32)
    vllm_writer: bool = False  # only writes, and only what reshape_and_cache_flash is ever given


WRITER_SCOPE = Scope(
    layouts=ENGINE_LAYOUTS,
    dtypes=tuple(ITEMSIZES),
    head_sizes=(32, 64, 80, 96, 128, 256),
    block_sizes=(1, 4, 8, 16, 32, 48),
    vllm_writer=True,
)


def parse_case(text: str, scope: Scope) -> Case:
    try:
        case = msgspec.json.decode(text, type=Case)
        check_case(case, scope)
    except (msgspec.DecodeError, UnicodeError, AltKVError) as error:
        raise AltKVError(f"cannot replay the case ({error}): copy it from a report") from None
    return case


def is_valid(case: Case, scope: Scope) -> bool:
    try:
        check_case(case, scope)
    except AltKVError:
        return False
    return True


def check_case(case: Case, scope: Scope) -> None:
    """Refuse a case that breaks the rules of the operation, which would prove nothing."""

    def require(holds: object, rule: str) -> None:
        if not holds:
            raise AltKVError(rule)

    dtypes = {case.dtype, case.source_dtype or case.dtype}
    require(dtypes <= set(DTYPES), f"a dtype must be one of {', '.join(DTYPES)}")
    require(len(dtypes) == 1 or dtypes <= set(ITEMSIZES), "inline scales cannot be converted")
    require(case.quantise_from in FLOATS, f"quantise_from must be one of {', '.join(FLOATS)}")
    require(case.slot_dtype in ("int64", "int32"), "slot_dtype must be int64 or int32")
    require(case.rows in ROWS, f"rows must be one of {', '.join(ROWS)}")
    for pool in case.pools:
        spec = case.spec(pool)
        exact = spec.layout not in PACKED or spec.layout == pool.layout
        require(exact, f"layout {pool.layout} is written {spec.layout}")
        require(pool.dcp * pool.interleave <= 1024, "dcp times interleave may be at most 1024")
        require(pool.rank < pool.tp, "rank must be below tp")
        require(spec.stage_layers(pool.engine_rank), "the rank's stage must have layers")
        sizes, shape = case.sizes(pool), spec.shape(pool.blocks, pool.engine_rank)
        steps = math.prod(sizes[axis] for axis in pool.order.partition("B")[0])
        values = Layout.parse(pool.layout).extent(shape) + steps * sizes["B"] * pool.padding
        require(values <= MAX_VALUES, f"a pool may have at most {MAX_VALUES} values")
        require(not pool.far or steps == 1, "a far pool must have its blocks outermost")
        require(not pool.far or sizes["B"] == FAR_BLOCKS, f"a far pool has {FAR_BLOCKS} blocks")
        fits = case.tokens[0] <= case.tokens[1] <= pool.num_slots
        require(not case.source or fits, "the tokens must fit in both pools")

    real = case.real_slots
    row_values = (len(case.slots) + case.spare_rows) * case.heads * max(case.widths)
    scaled = {case.dtype} if (case.k_scale, case.v_scale) != (1, 1) else set()
    scaled |= {case.source_dtype or case.dtype} if case.source_scales != (1, 1) else set()
    moving = case.source_dtype, case.source_scales, case.window, case.groups, case.state
    narrow = all(abs(slot) < 1 << 31 for slot in case.slots)
    require(case.layer < case.sizes(case.cache)["L"], "layer must be one of the rank's layers")
    require(len(set(real)) == len(real), "slots must all differ")
    require(row_values <= MAX_VALUES, f"the new tokens may have at most {MAX_VALUES} values")
    require(case.slot_dtype == "int64" or narrow, "the slots must fit in int32")
    require(all(map(is_fp8, scaled)), "only an fp8 cache has scales")
    require(not case.head_scales or any(map(is_fp8, dtypes)), "only an fp8 cache has scales")
    one_scale = case.v_scale == case.source_scales[1] == 1
    require(len(case.widths) == 2 or one_scale, "a latent has no V scale")
    require(case.source or moving == (None, (1, 1), None, (), None), "this case needs a source")
    if case.state:
        require(
            case.state.conv and set(case.state.dtypes) <= set(FLOATS),
            "state needs a conv section, and float dtypes",
        )
    require(len(others := case.others) <= MAX_OTHERS, f"a case may have {MAX_OTHERS} more sections")
    for other in others.values():
        check_case(other, scope)
    if scope.vllm_writer:
        plain = not (case.source or case.head_scales) and case.v_head_size is None
        plain &= case.dtype in ITEMSIZES and case.cache.layout not in PACKED
        plain &= case.slot_dtype == "int64" and case.rows != "transposed"
        plain &= case.cache.order.endswith("D") and bool(case.slots)
        plain &= all(-1 <= slot < case.cache.num_slots for slot in case.slots)
        require(plain, "a writer with vLLM's signature is never given such a case")
