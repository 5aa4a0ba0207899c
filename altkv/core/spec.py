"""What an engine's cache is, and which shard of it each rank holds. Pure Python."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from altkv.core.formats import FORMATS, OPAQUE, NumberFormat, dtype_name
from altkv.core.layout import PACKED, Layout, Shape
from altkv.core.opaque import OpaquePages
from altkv.core.validate import (
    MAX_REQUEST_TOKENS,
    as_tuple,
    check_int,
    check_type,
    divisors,
    plain_text,
    suggest_number,
)
from altkv.errors import AltKVError

# Far above any real model. They bound the work that a spec from a peer can cause.
MAX_RANKS = 1024
LIMITS = {
    "layers": 4096,
    "kv_heads": 4096,
    "head_dim": 65536,
    "v_head_dim": 65536,
    "block_size": 1 << 20,
    "kernel_block": 1 << 20,
    "window": MAX_REQUEST_TOKENS,
    "attention_chunk": MAX_REQUEST_TOKENS,
    "tokens_per_slot": 1 << 20,
    "interleave": 1 << 20,
    "tp": MAX_RANKS,
    "pp": MAX_RANKS,
    "dcp": MAX_RANKS,
}
OPTIONAL = ("v_head_dim", "kernel_block", "window", "attention_chunk")


@dataclass(frozen=True)
class Shard:
    """Part of a model's cache: layers by name, and heads by their number in the model.

    `a & b` is what two shards have in common, with the layers in the order of `a`.
    """

    layers: tuple[str, ...]
    heads: range

    def __and__(self, other: "Shard") -> "Shard":
        names = set(other.layers)
        layers = tuple([name for name in self.layers if name in names])
        start = max(self.heads.start, other.heads.start)
        stop = min(self.heads.stop, other.heads.stop)
        return Shard(layers, range(start, max(start, stop)))

    def __bool__(self) -> bool:
        return bool(self.layers and self.heads)

    def locate(self, shard: "Shard") -> tuple[list[int], range]:
        """Return where the layers and heads of `shard` lie within this one, counting from 0."""
        index = {name: position for position, name in enumerate(self.layers)}
        first = shard.heads.start - self.heads.start
        return [index[name] for name in shard.layers], range(first, first + len(shard.heads))


@dataclass(frozen=True, kw_only=True)
class CacheSpec:
    """One engine's KV cache, or in a `MixedSpec` one group of its layers that are all alike.

    It is an immutable value that describes all of the engine's ranks, and holds no memory.

    Attributes:
        layers: Layers, over all pipeline stages.
        kv_heads: KV heads in the model, over all ranks. An MLA latent is one head.
        head_dim: Channels in a key, or in a latent.
        dtype: `float32`, `float16`, `bfloat16`, `fp8_e4m3` or `fp8_e5m2`; or a format with inline
            scales, such as `int8_per_token_head`, `nvfp4` or `fp8_ds_mla`.
        layout: The axis order in memory, or a name for one. It has no default.
        block_size: Tokens in a block of a block table.
        tp: Tensor-parallel ranks. Heads are replicated when there are more ranks than heads.
        v_head_dim: Channels in a value. Left out, it is `head_dim`. With 0 there is only a latent.
        layer_names: What layers are matched by. Left out, they are "0", "1", and so on.
        kernel_block: Tokens in a block of memory, if a table's block is several in a row.
        window: The tokens that a sliding-window layer attends to, the new one included.
        pp: Pipeline stages. Rank `stage * tp + r` is tensor-parallel rank `r` of that stage.
        stages: The number of layers in each stage. Left out, they are as even as can be.
        dcp: Decode context parallelism: this many neighbouring ranks hold the same heads and deal
            the tokens among themselves, `interleave` at a time.
        draft_layers: Names of layers that the other side need not have.
        attention_chunk: For chunked local attention, the tokens in each run that attends to itself.
        tokens_per_slot: For a compressed cache, the tokens that one slot stands for. `block_size`
            and `kernel_block` then count slots.
        opaque: For `dtype="opaque"`, what is known of the pages.

    Raises:
        AltKVError: A field is out of range, or the fields do not fit each other.
    """

    layers: int
    kv_heads: int
    head_dim: int
    dtype: str
    layout: str = ""
    block_size: int = 16
    tp: int = 1
    v_head_dim: int | None = None
    layer_names: Sequence[str] | None = None
    kernel_block: int | None = None
    window: int | None = None
    pp: int = 1
    stages: Sequence[int] | None = None
    dcp: int = 1
    interleave: int = 1
    draft_layers: Sequence[str] = ()
    attention_chunk: int | None = None
    tokens_per_slot: int = 1
    opaque: OpaquePages | None = None

    def __post_init__(self) -> None:
        for field, limit in LIMITS.items():
            value = getattr(self, field)
            if value is None and field in OPTIONAL:
                continue
            least = 0 if field == "v_head_dim" else 1
            set_field(self, field, check_int(field, value, least, limit))
        set_field(self, "dtype", dtype_name(self.dtype))
        layout = Layout.parse(self.layout)
        set_field(self, "layout", layout.name)
        if self.kernel_block and self.block_size % self.kernel_block:
            raise AltKVError(
                f"kernel_block={self.kernel_block} must divide the block size, {self.block_size}"
                + suggest_number(self.kernel_block, divisors(self.block_size))
            )
        self._check_format()
        self._check_kind()
        self._check_ranks()
        self._check_layers()
        layout.dense(self.shape(1))  # refuses sizes that the layout cannot hold

    def _check_format(self) -> None:
        number_format = self.number_format
        latent = number_format.latent_channels
        if latent and (self.head_dim, self.v_head_dim) != (latent, 0):
            raise AltKVError(
                f"{self.dtype} is for MLA latents: give head_dim={latent} and v_head_dim=0"
            )
        for channels in self.channels:
            if channels % number_format.channel_multiple:
                raise AltKVError(
                    f"{self.dtype} stores channels in groups of {number_format.channel_multiple}, "
                    f"so a head cannot have {channels}"
                )
        order = Layout.parse(self.layout).orders[0]
        if number_format.planar and (self.layout in PACKED or order.index("D") < order.index("K")):
            raise AltKVError(
                f"{self.dtype} has planes of different widths, which layout {self.layout} cannot "
                "hold: give an order with K before D, such as LBKHND"
            )

    def _check_kind(self) -> None:
        kinds = {
            "window": self.window,
            "attention_chunk": self.attention_chunk,
            "tokens_per_slot": self.tokens_per_slot > 1,
        }
        given = [field for field, value in kinds.items() if value]
        if len(given) > 1:
            raise AltKVError(f"a layer cannot have both {given[0]} and {given[1]}: leave one out")
        if self.tokens_per_slot > 1 and self.dcp > 1:
            raise AltKVError(f"a compressed cache needs dcp=1, not {self.dcp}")
        if self.opaque is None and self.dtype != OPAQUE:
            return
        check_type(f"with dtype={OPAQUE!r}, opaque", self.opaque, OpaquePages, "an OpaquePages")
        is_plain = self.dcp == self.tokens_per_slot == 1 and not self.kv_heads % self.tp
        if self.dtype != OPAQUE or not is_plain:
            raise AltKVError(
                f"opaque pages need dtype={OPAQUE!r}, dcp=1, tokens_per_slot=1, and kv_heads that "
                "are a multiple of tp, as each rank's pages are its own"
            )

    def _check_ranks(self) -> None:
        if self.ranks > MAX_RANKS:
            raise AltKVError(f"tp={self.tp} and pp={self.pp} make more than {MAX_RANKS} ranks")
        if self.tp % self.dcp:
            raise AltKVError(
                f"dcp={self.dcp} must divide tp={self.tp}, as it uses the same ranks"
                + suggest_number(self.dcp, divisors(self.tp))
            )
        heads = self.kv_heads
        head_shards = self.tp // self.dcp
        if heads % head_shards and head_shards % heads:
            fits = [divisor * self.dcp for divisor in divisors(heads)]
            step = heads * self.dcp
            raise AltKVError(
                f"tp={self.tp} does not fit {heads} KV heads: "
                f"use one of {', '.join(map(str, fits))}, or a multiple of {step}"
                + suggest_number(self.tp, [*fits, *range(step, MAX_RANKS + 1, step)])
            )

    def _check_layers(self) -> None:
        if self.layer_names is not None:
            names = as_tuple("layer_names", self.layer_names)
            all_text = all(isinstance(name, str) for name in names)
            if not all_text or not len(names) == len(set(names)) == self.layers:
                raise AltKVError(
                    f"layer_names must be {self.layers} different strings, not {names!r:.200}"
                )
            set_field(self, "layer_names", tuple([plain_text("a layer's name", n) for n in names]))
        drafts = as_tuple("draft_layers", self.draft_layers)
        set_field(self, "draft_layers", tuple([plain_text("a draft layer", n) for n in drafts]))
        known = set(self.names)
        for name in self.draft_layers:
            if name not in known:
                raise AltKVError(f"draft layer {name!r:.80} is not among the layers' names")
        if self.stages is not None:
            stages = as_tuple("stages", self.stages)
            stages = tuple(check_int("a stage's layers", n, 0, self.layers) for n in stages)
            if (len(stages), sum(stages)) != (self.pp, self.layers):
                raise AltKVError(
                    f"stages must be pp={self.pp} numbers that add up to the {self.layers} layers, "
                    f"not {stages!r:.200}"
                )
            set_field(self, "stages", stages)

    @property
    def number_format(self) -> NumberFormat:
        """How `dtype` stores a row."""
        return FORMATS[self.dtype]

    @property
    def itemsize(self) -> int:
        """Bytes in one stored element."""
        return self.number_format.itemsize

    @property
    def scaled(self) -> bool:
        """Whether a stored value is to be multiplied by its layer's K or V scale."""
        return self.number_format.scaled

    @property
    def channels(self) -> tuple[int, ...]:
        """The channels of K and then of V, or only of a latent."""
        value_dim = self.head_dim if self.v_head_dim is None else self.v_head_dim
        return (self.head_dim, value_dim) if value_dim else (self.head_dim,)

    @property
    def widths(self) -> tuple[int, ...]:
        """Elements in a head's row of each part of a page: K and then V, or only a latent.

        In a planar format, each plane of those is a part.
        """
        value_dim = self.head_dim if self.v_head_dim is None else self.v_head_dim
        return _row_widths(self.dtype, self.head_dim, value_dim)

    @property
    def row_widths(self) -> tuple[int, ...]:
        """Elements in a head's key and value, or in a latent, with all of their planes."""
        return tuple([self.number_format.row_elements(count) for count in self.channels])

    @property
    def scale_count(self) -> int:
        """How many scales a layer and head has: K's and V's, or a latent's one."""
        return 2 if self.opaque else len(self.channels)

    @property
    def ranks(self) -> int:
        """Ranks in the engine, over all pipeline stages."""
        return self.tp * self.pp

    @property
    def names(self) -> tuple[str, ...]:
        """The names of all the layers, whether they were given or are numbers."""
        return tuple(self.layer_names or map(str, range(self.layers)))

    def check_rank(self, rank: int) -> int:
        """Return `rank` as an int, or raise `AltKVError` if the engine has no such rank."""
        sizes = f"tp={self.tp}" + (f" and pp={self.pp}" if self.pp > 1 else "")
        return check_int(f"with {sizes}, rank", rank, 0, self.ranks - 1)

    def heads(self, rank: int) -> range:
        """Return the model's heads that `rank` holds."""
        tp_rank = self.check_rank(rank) % self.tp
        head_shards = self.tp // self.dcp  # `dcp` neighbouring ranks hold the same heads
        first = (tp_rank // self.dcp) * self.kv_heads // head_shards
        return range(first, first + max(1, self.kv_heads // head_shards))

    def stage_layers(self, rank: int) -> range:
        """Return the layers that `rank` holds, by their index in `names`."""
        stage = self.check_rank(rank) // self.tp
        if self.stages is None:
            return range(stage * self.layers // self.pp, (stage + 1) * self.layers // self.pp)
        return range(sum(self.stages[:stage]), sum(self.stages[: stage + 1]))

    def holding(self, rank: int) -> Shard:
        """Return the layers and heads that `rank` holds."""
        layers = self.stage_layers(rank)
        return Shard(self.names[layers.start : layers.stop], self.heads(rank))

    def shape(self, num_blocks: int, rank: int = 0) -> Shape:
        """Return the sizes in memory of the cache of `rank`, if it has `num_blocks` blocks."""
        kernel_block = self.kernel_block or self.block_size
        return Shape(
            layers=len(self.stage_layers(rank)),
            blocks=operator.index(num_blocks) * (self.block_size // kernel_block),
            heads=len(self.heads(rank)),
            block_size=kernel_block,
            widths=self.widths,
            itemsize=self.itemsize,
        )

    def token_bytes(self, holding: Shard) -> int:
        """Return the bytes that one token takes in the layers and heads of `holding`."""
        return len(holding.layers) * len(holding.heads) * sum(self.widths) * self.itemsize


@functools.lru_cache(maxsize=1024)
def _row_widths(dtype: str, *channels: int) -> tuple[int, ...]:
    return tuple(
        width for count in channels if count for width in FORMATS[dtype].part_widths(count)
    )


def set_field(spec: object, field: str, value: object) -> None:
    """Replace a field of a frozen spec with its checked form."""
    object.__setattr__(spec, field, value)
