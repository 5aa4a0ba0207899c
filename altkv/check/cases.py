"""A test case as a value. Its fields are the JSON of `--case`, so their names must not change."""

import json
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec.structs import replace

from altkv.core.layout import PACKED, Layout
from altkv.core.spec import CacheSpec

FLOATS = ("bfloat16", "float16", "float32")
FP8 = ("fp8_e4m3", "fp8_e5m2")
# What a format with inline scales adds to a row of one byte for each channel. The oracle states
# this itself, apart from the table of formats.
INLINE_BYTES = {"int8_per_token_head": 4, "fp8_per_token_head": 4, "fp8_ds_mla": 80}
# For each other format, the bytes in each part that a row of so many channels takes.
PART_BYTES: dict[str, Callable[[int], tuple[int, ...]]] = {
    "int4_per_token_head": lambda channels: (channels // 2 + 4,),
    "nvfp4": lambda channels: (channels // 2, channels // 16),
    "nvfp4_ds_mla": lambda channels: (352,),
    "fp8_ds_mla_v4": lambda channels: (576, 8),
    "fp8_indexer": lambda channels: (channels, channels // 32),
    "mxfp8_indexer": lambda channels: (channels, channels // 32),
    "mxfp4_indexer": lambda channels: (channels // 2, channels // 32),
}

# For a latent of so many channels, those that are its positional part, `k_pe`. Most have 64.
ROPE_CHANNELS = {288: 32, 512: 0}

Size: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]
Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=1 << 20)]
Slot: TypeAlias = Annotated[int, msgspec.Meta(ge=-(1 << 62), le=1 << 62)]
Scale: TypeAlias = Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)]
ConvOrder: TypeAlias = Literal["ND", "DN"]


class CacheCase(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How one rank's cache lies in memory, and which rank that is."""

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
    entry_padding: Count = 0  # elements after each head's channels
    joined: bool = False  # whether K and V of different sizes lie side by side with no gap

    @property
    def engine_rank(self) -> int:
        """The rank, counted across all stages."""
        return self.stage * self.tp + self.rank

    @property
    def order(self) -> str:
        """The keys' axes, from outermost to innermost."""
        return Layout.parse(self.layout).orders[0]

    @property
    def num_slots(self) -> int:
        return self.blocks * self.block_size

    def describe(self) -> str:
        """Return its layout and what is unusual about it, for a report."""
        facts = [f"{self.blocks} x {self.block_size} slots"]
        if self.kernel_block:
            facts.append(f"kernel block {self.kernel_block}")
        if self.tp > 1:
            facts.append(f"rank {self.rank} of {self.tp}")
        if self.stages:
            facts.append(f"stage {self.stage} of {list(self.stages)}")
        if self.dcp > 1:
            facts.append(f"DCP {self.dcp} by {self.interleave}")
        if self.padding:
            facts.append(f"{self.padding} values of padding")
        if self.entry_padding:
            facts.append(f"{self.entry_padding} values after each entry")
        if self.far:
            facts.append("blocks far apart")
        return f"{self.layout} ({', '.join(facts)})"


class GroupCase(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """More attention layers, as many as the case has and in caches like the case's."""

    heads: Size = 1
    head_size: Size = 32
    v_head_size: Count | None = None
    window: Size | None = None
    block_factor: Size = 1  # of the block size


class StateCase(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Recurrent layers, as many as the case has. Each pair is for the source, then the target."""

    conv: tuple[tuple[Size, Size], ...] = ((1, 8),)  # each section's heads and channels
    rows: Size = 3
    heads: Count = 1  # of the SSM state, or 0 if there is none
    width: Size = 8
    orders: tuple[ConvOrder, ConvOrder] = ("ND", "ND")
    dtypes: tuple[str, str] = ("float32", "float32")  # of the SSM state; the conv state is bf16


class Case(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A write into `cache` or, if there is a `source`, a reshard. Each default is the simplest.

    With `requests` it is a gather, which reads them from `source` into the first slots of `cache`.
    A method that takes a cache must be given this case's own `cache` or `source`.
    """

    cache: CacheCase = CacheCase()
    dtype: str = "bfloat16"
    layers: Size = 1
    heads: Size = 1  # in the model
    head_size: Size = 32
    v_head_size: Count | None = None  # 0 for a latent
    extreme: bool = False  # NaNs, infinities, overflows and ties among the values
    jax: bool = False  # whether Pallas is given a JaxCache instead of torch tensors
    seed: Count = 0  # of the values and the block tables

    # For a write. The scales are also those of a reshard's target.
    layer: Count = 0
    slots: tuple[Slot, ...] = (0,)
    slot_dtype: str = "int64"
    rows: str = "dense"  # qkv: both are slices of one tensor; sliced_v: only V is
    spare_rows: Count = 0  # after the last slot
    quantise_from: str = "bfloat16"  # for an fp8 cache
    k_scale: Scale = 1.0
    v_scale: Scale = 1.0
    head_scales: bool = False  # whether each layer and head has a multiple of its own

    # For a reshard.
    source: CacheCase | None = None
    tokens: tuple[Count, Count] = (0, 1)
    source_dtype: str | None = None
    source_scales: tuple[Scale, Scale] = (1.0, 1.0)
    window: Size | None = None
    groups: tuple[GroupCase, ...] = ()
    state: StateCase | None = None
    attention_chunk: Size | None = None
    tokens_per_slot: Size = 1  # `tokens` then counts slots

    # For a gather, which also has a `layer` and `spare_rows`: each one's first token and count.
    requests: tuple[tuple[Count, Size], ...] = ()

    @property
    def caches(self) -> list[CacheCase]:
        """The target, and then the source if there is one."""
        return [self.cache, self.source] if self.source else [self.cache]

    @property
    def far(self) -> bool:
        """Whether either cache's blocks lie far apart."""
        return any(cache.far for cache in self.caches)

    @property
    def widths(self) -> tuple[int, ...]:
        """The elements in a row of each part."""
        v_head_size = self.head_size if self.v_head_size is None else self.v_head_size
        sizes = [size for size in (self.head_size, v_head_size) if size]
        if self.dtype in PART_BYTES:
            return tuple(width for size in sizes for width in PART_BYTES[self.dtype](size))
        return tuple(size + INLINE_BYTES.get(self.dtype, 0) for size in sizes)

    @property
    def planes(self) -> int:
        """The parts that a key, a value or a latent is in."""
        return len(self.widths) // (1 if self.v_head_size == 0 else 2)

    @property
    def request_tokens(self) -> range:
        """What a reshard is asked for. In a compressed cache, some of them fill no slot yet."""
        start, stop = (slot * self.tokens_per_slot for slot in self.tokens)
        return range(start, stop + self.seed % self.tokens_per_slot)

    @property
    def rope_size(self) -> int:
        """The channels at the end of a latent that an MLA writer is given apart."""
        return ROPE_CHANNELS.get(self.head_size, min(64, self.head_size // 2))

    @property
    def gathered_tokens(self) -> int:
        return sum(count for _, count in self.requests)

    def part_name(self, part: int) -> str:
        """Return a part's name, for a report."""
        side, plane = divmod(part, self.planes)
        name = "the latent" if self.v_head_size == 0 else "KV"[side]
        return name + ("'s scales" if plane else "")

    @property
    def real_slots(self) -> tuple[int, ...]:
        """The slots that a write must not skip."""
        return tuple(slot for slot in self.slots if 0 <= slot < self.cache.num_slots)

    @property
    def quantises(self) -> bool:
        """Whether this is a write into an fp8 cache."""
        return self.dtype in FP8 and not self.source

    @property
    def converts(self) -> bool:
        """Whether values may change on the way, so that a NaN's own bits are not defined."""
        scaled = self.head_scales or self.source_scales != (self.k_scale, self.v_scale)
        return self.quantises or scaled or self.source_dtype not in (None, self.dtype)

    @property
    def row_dtype(self) -> str:
        """The dtype of a write's new tokens."""
        return self.quantise_from if self.quantises else self.dtype

    @property
    def features(self) -> list[str]:
        """What it has beyond plain attention."""
        features = {
            "recurrent state": self.state,
            "several groups": self.groups,
            "DCP": any(cache.dcp > 1 for cache in self.caches),
            "a window": self.window,
            "pipeline stages": any(cache.stages for cache in self.caches),
            "kernel blocks": any(cache.kernel_block for cache in self.caches),
            "conversion": self.source and self.converts,
            "a packed layout": any(cache.layout in PACKED for cache in self.caches),
            "inline scales": self.dtype in INLINE_BYTES | PART_BYTES,
            "planes": self.planes > 1,
            "chunked attention": self.attention_chunk,
            "compression": self.tokens_per_slot > 1,
            "latents": self.v_head_size == 0,
        }
        return [name for name, present in features.items() if present]

    @property
    def other_sections(self) -> dict[str, "Case"]:
        """By name, a plain reshard for each other group, and then for each section of the state."""
        if not self.source:
            return {}
        sections = {
            f"group {number}": self._group_case(self.source, group, number)
            for number, group in enumerate(self.groups, start=1)
        }
        state = self.state
        if state:
            for number, (heads, width) in enumerate(state.conv):
                sections[f"conv section {number}"] = self._state_case(
                    self.source, heads, width, rows=state.rows, dtypes=("bfloat16", "bfloat16")
                )
            if state.heads:
                sections["SSM state"] = self._state_case(
                    self.source, state.heads, state.width, rows=1, dtypes=state.dtypes
                )
        return sections

    def dtype_of(self, cache: CacheCase) -> str:
        return self.dtype if cache is self.cache else self.source_dtype or self.dtype

    def spec(self, cache: CacheCase, prefix: str = "") -> CacheSpec:
        """Describe a cache to altkv, with `prefix` before each layer's name.

        Raises:
            AltKVError: If altkv takes no such cache.
        """
        return CacheSpec(
            layers=self.layers,
            layer_names=[f"{prefix}{layer}" for layer in range(self.layers)],
            kv_heads=self.heads,
            head_dim=self.head_size,
            v_head_dim=self.v_head_size,
            dtype=self.dtype_of(cache),
            layout=cache.layout,
            block_size=cache.block_size,
            kernel_block=cache.kernel_block,
            window=self.window,
            attention_chunk=self.attention_chunk,
            tokens_per_slot=self.tokens_per_slot,
            tp=cache.tp,
            pp=len(cache.stages) or 1,
            stages=cache.stages or None,
            dcp=cache.dcp,
            interleave=cache.interleave,
        )

    def sizes(self, cache: CacheCase) -> dict[str, int]:
        """Return the size of each axis in a cache's memory, where a block is a kernel block."""
        block_size = cache.kernel_block or cache.block_size
        return {
            "L": cache.stages[cache.stage] if cache.stages else self.layers,
            "K": len(self.widths),
            "B": cache.num_slots // block_size,
            "N": block_size,
            "H": max(1, self.heads * cache.dcp // cache.tp),
            "D": max(self.widths),
        }

    def describe(self) -> str:
        """Return the case as one line of a report."""
        shape = f"{self.dtype}, {self.heads} x {self.head_size} channels"
        if self.source_dtype:
            shape = f"{self.source_dtype} to {shape}"
        if self.v_head_size == 0:
            shape += " of latents"
        elif self.v_head_size:
            shape += f" for K and {self.v_head_size} for V"
        if self.window:
            shape += f", window {self.window}"
        if self.attention_chunk:
            shape += f", attention in chunks of {self.attention_chunk}"
        if self.tokens_per_slot > 1:
            shape += f", {self.tokens_per_slot} tokens in a slot"
        if self.other_sections:
            shape += f"; beside {', '.join(self.other_sections)}"
        target = self.cache.describe()
        if self.source and self.requests:
            spans = ", ".join(f"{start} to {start + count - 1}" for start, count in self.requests)
            return f"gather tokens {spans} from {self.source.describe()}; {shape}"
        if self.source:
            tokens = f"tokens {self.tokens[0]} to {self.tokens[1] - 1}"
            return f"reshard {tokens} from {self.source.describe()} to {target}; {shape}"
        slots = list(self.slots) if len(self.slots) <= 8 else f"for {len(self.slots):,} tokens"
        return f"write slots {slots} of {target}; {shape}"

    def to_json(self) -> str:
        """Return the text for `--case`, which leaves out every default."""
        return json.dumps(_without_defaults(self), separators=(",", ":"))

    def _group_case(self, source: CacheCase, group: GroupCase, number: int) -> "Case":
        def resized(cache: CacheCase) -> CacheCase:
            return replace(cache, block_size=group.block_factor * cache.block_size, far=False)

        return replace(
            self,
            cache=resized(self.cache),
            source=resized(source),
            heads=group.heads,
            head_size=group.head_size,
            v_head_size=group.v_head_size,
            window=group.window,
            attention_chunk=None,
            v_scale=1.0,  # since the group may be of latents
            source_scales=(self.source_scales[0], 1.0),
            groups=(),
            state=None,
            seed=self.seed ^ number,
        )

    def _state_case(
        self, source: CacheCase, heads: int, width: int, *, rows: int, dtypes: tuple[str, str]
    ) -> "Case":
        """A section of state moves as one block of latents, with its rows in place of tokens."""

        def same_rank(cache: CacheCase) -> CacheCase:
            return CacheCase(
                block_size=rows,
                blocks=3,
                tp=cache.tp,
                rank=cache.rank,
                stages=cache.stages,
                stage=cache.stage,
            )

        return Case(
            cache=same_rank(self.cache),
            source=same_rank(source),
            source_dtype=dtypes[0],
            dtype=dtypes[1],
            layers=self.layers,
            heads=heads,
            head_size=width,
            v_head_size=0,
            extreme=self.extreme,
            seed=self.seed,
            tokens=(0, rows if self.tokens[0] < self.tokens[1] else 0),
        )


def _without_defaults(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_without_defaults(entry) for entry in value]
    if not isinstance(value, msgspec.Struct):
        return value
    return {
        field.name: _without_defaults(getattr(value, field.name))
        for field in msgspec.structs.fields(value)
        if getattr(value, field.name) != field.default
    }
