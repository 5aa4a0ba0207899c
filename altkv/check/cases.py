"""A test case as a value: written as JSON, replayed from that, and held to the rules."""

import itertools
import json
import math
from typing import Annotated, Any, TypeAlias

import msgspec

from altkv.errors import AltKVError
from altkv.layout import VLLM_LAYOUTS, Layout
from altkv.spec import ITEMSIZES, CacheSpec

FLOATS = ("bfloat16", "float16", "float32")
ENGINE_LAYOUTS = (*VLLM_LAYOUTS, "LKBNHD", "LKBHND", "LBKNHD", "LBKHND", "BLKNHD", "BKHLND")
ALL_LAYOUTS = tuple("".join(o).replace("KD", "C") for o in itertools.permutations("LBHNKD"))
ROWS = ("dense", "qkv", "sliced_v", "transposed")
FAR_BLOCKS = 5  # so that the last starts 2^32 bytes or more from the first
MAX_VALUES = 1 << 25  # in one pool

Size: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]
Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=1 << 20)]
Slot: TypeAlias = Annotated[int, msgspec.Meta(ge=-(1 << 62), le=1 << 62)]
Scale: TypeAlias = Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)]


class Pool(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One rank's cache."""

    layout: str = "LKBNHD"
    block_size: Size = 1
    blocks: Size = 1
    padding: Count = 0  # elements after each block
    offset: Count = 0  # elements of the allocation before the cache
    far: bool = False  # whether blocks lie a GiB or two apart
    tp: Size = 1
    rank: Count = 0

    @property
    def order(self) -> str:
        return Layout.parse(self.layout).orders[0]

    @property
    def num_slots(self) -> int:
        return self.blocks * self.block_size


class Case(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A write into `cache` or, if there is a `source`, a reshard. Each default is the simplest."""

    cache: Pool = Pool()
    dtype: str = "bfloat16"
    layers: Size = 1
    heads: Size = 1  # in the model
    head_size: Size = 32
    v_head_size: Size | None = None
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

    source: Pool | None = None
    tokens: tuple[Count, Count] = (0, 1)

    @property
    def pools(self) -> list[Pool]:
        return [self.cache, self.source] if self.source else [self.cache]

    @property
    def widths(self) -> tuple[int, int]:
        return self.head_size, self.v_head_size or self.head_size

    @property
    def real_slots(self) -> tuple[int, ...]:
        return tuple(slot for slot in self.slots if 0 <= slot < self.cache.num_slots)

    @property
    def quantises(self) -> bool:
        return ITEMSIZES[self.dtype] == 1 and not self.source

    @property
    def row_dtype(self) -> str:
        return self.quantise_from if self.quantises else self.dtype

    def spec(self, pool: Pool) -> CacheSpec:
        return CacheSpec(
            layers=self.layers,
            kv_heads=self.heads,
            head_dim=self.head_size,
            v_head_dim=self.v_head_size,
            dtype=self.dtype,
            layout=pool.layout,
            block_size=pool.block_size,
            tp=pool.tp,
        )

    def sizes(self, pool: Pool) -> dict[str, int]:
        outer = {"L": self.layers, "K": 2, "B": pool.blocks, "N": pool.block_size}
        return outer | {"H": max(1, self.heads // pool.tp), "D": max(self.widths)}

    def describe(self) -> str:
        def place(pool: Pool) -> str:
            facts = [f"{pool.blocks} x {pool.block_size} slots"]
            facts += [f"rank {pool.rank} of {pool.tp}"] * (pool.tp > 1)
            facts += [f"{pool.padding} values of padding"] * (pool.padding > 0)
            facts += ["blocks far apart"] * pool.far
            return f"{pool.layout} ({', '.join(facts)})"

        shape = f"{self.dtype}, {self.heads} x {self.head_size} channels"
        if self.source:
            tokens = f"tokens {self.tokens[0]} to {self.tokens[1] - 1}"
            return f"reshard {tokens} from {place(self.source)} to {place(self.cache)}; {shape}"
        slots = list(self.slots) if len(self.slots) <= 8 else f"for {len(self.slots):,} tokens"
        return f"write slots {slots} of {place(self.cache)}; {shape}"

    def to_json(self) -> str:
        return json.dumps(_without_defaults(self), separators=(",", ":"))


def _without_defaults(value: Any) -> Any:
    if not isinstance(value, Case | Pool):
        return value
    fields = ((f, getattr(value, f.name)) for f in msgspec.structs.fields(value))
    return {f.name: _without_defaults(given) for f, given in fields if given != f.default}


class Scope(msgspec.Struct, frozen=True):
    """What may be asked of the code under test."""

    layouts: tuple[str, ...] = ALL_LAYOUTS
    dtypes: tuple[str, ...] = tuple(ITEMSIZES)
    row_dtypes: tuple[str, ...] = FLOATS
    head_sizes: tuple[int, ...] = (1, 7, 46, 64, 64, 80, 96, 128, 128, 128, 256, 576)
    block_sizes: tuple[int, ...] = (1, 3, 4, 16, 16, 17, 32)
    vllm_writer: bool = False  # only writes, and only what reshape_and_cache_flash is ever given


WRITER_SCOPE = Scope(
    layouts=ENGINE_LAYOUTS,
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


def check_case(case: Case, scope: Scope) -> None:
    """Refuse a case that breaks the rules of the operation, which would prove nothing."""

    def require(holds: object, rule: str) -> None:
        if not holds:
            raise AltKVError(rule)

    require(case.dtype in ITEMSIZES, f"dtype must be one of {', '.join(ITEMSIZES)}")
    require(case.quantise_from in FLOATS, f"quantise_from must be one of {', '.join(FLOATS)}")
    require(case.slot_dtype in ("int64", "int32"), "slot_dtype must be int64 or int32")
    require(case.rows in ROWS, f"rows must be one of {', '.join(ROWS)}")
    for pool in case.pools:
        case.spec(pool).heads(pool.rank)
        sizes = case.sizes(pool)
        steps = math.prod(sizes[axis] for axis in pool.order.partition("B")[0])
        values = math.prod(sizes.values()) + steps * pool.blocks * pool.padding
        require(values <= MAX_VALUES, f"a pool may have at most {MAX_VALUES} values")
        require(not pool.far or steps == 1, "a far pool must have its blocks outermost")
        require(not pool.far or pool.blocks == FAR_BLOCKS, f"a far pool has {FAR_BLOCKS} blocks")
        fits = case.tokens[0] <= case.tokens[1] <= pool.num_slots
        require(not case.source or fits, "the tokens must fit in both pools")

    real = case.real_slots
    row_values = (len(case.slots) + case.spare_rows) * case.heads * max(case.widths)
    scaled = case.head_scales or (case.k_scale, case.v_scale) != (1, 1)
    narrow = all(abs(slot) < 1 << 31 for slot in case.slots)
    require(case.layer < case.layers, "layer must be one of the layers")
    require(len(set(real)) == len(real), "slots must all differ")
    require(row_values <= MAX_VALUES, f"the new tokens may have at most {MAX_VALUES} values")
    require(case.slot_dtype == "int64" or narrow, "the slots must fit in int32")
    require(not scaled or ITEMSIZES[case.dtype] == 1, "only an fp8 cache has scales")
    if scope.vllm_writer:
        plain = not (case.source or case.v_head_size or case.head_scales)
        plain &= case.slot_dtype == "int64" and case.rows != "transposed"
        plain &= case.cache.order.endswith("D") and bool(case.slots)
        plain &= all(-1 <= slot < case.cache.num_slots for slot in case.slots)
        require(plain, "a writer with vLLM's signature is never given such a case")
