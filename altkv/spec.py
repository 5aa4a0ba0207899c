"""What an engine's cache is, and which share of it each rank holds. Pure Python."""

from collections.abc import Sequence
from dataclasses import dataclass

from altkv.errors import AltKVError, check_int
from altkv.layout import Layout, Shape

ITEMSIZES = {"float32": 4, "float16": 2, "bfloat16": 2, "fp8_e4m3": 1, "fp8_e5m2": 1}
DTYPE_ALIASES = {
    "fp32": "float32",
    "float": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp8": "fp8_e4m3",
    "e4m3": "fp8_e4m3",
    "float8_e4m3fn": "fp8_e4m3",
    "e5m2": "fp8_e5m2",
    "float8_e5m2": "fp8_e5m2",
}

# Far above any real model. They bound the work that a spec from a peer can cause.
LIMITS = {
    "layers": 4096,
    "kv_heads": 4096,
    "head_dim": 65536,
    "v_head_dim": 65536,
    "block_size": 1 << 20,
    "tp": 1024,
}


def dtype_name(dtype: object) -> str:
    """Return altkv's name for a dtype, given that name, a short form or a torch dtype."""
    text = str(dtype).strip().lower().removeprefix("torch.")
    name = DTYPE_ALIASES.get(text, text)
    if name not in ITEMSIZES:
        raise AltKVError(f"unknown dtype {dtype!r}: use one of {', '.join(ITEMSIZES)}")
    return name


@dataclass(frozen=True)
class Holding:
    """A share of a model's cache: layers by name, and heads by their number in the model."""

    layers: tuple[str, ...]
    heads: range

    def __and__(self, other: "Holding") -> "Holding":
        names = set(other.layers)
        first = max(self.heads.start, other.heads.start)
        return Holding(
            tuple([name for name in self.layers if name in names]),
            range(first, max(first, min(self.heads.stop, other.heads.stop))),
        )

    def __bool__(self) -> bool:
        return bool(self.layers and self.heads)

    def locate(self, share: "Holding") -> tuple[list[int], range]:
        """Where the layers and heads of `share` lie within this holding, counting from 0."""
        index = {name: position for position, name in enumerate(self.layers)}
        first = share.heads.start - self.heads.start
        return [index[name] for name in share.layers], range(first, first + len(share.heads))


@dataclass(frozen=True, kw_only=True)
class CacheSpec:
    """One engine's KV cache.

    Attributes:
        layers: Layers in the model.
        kv_heads: KV heads in the model, over all ranks.
        head_dim: Channels in a key.
        dtype: `float32`, `float16`, `bfloat16`, `fp8_e4m3` or `fp8_e5m2`.
        layout: The axis order in memory, or a name for one. It has no default.
        block_size: Tokens in a block.
        tp: Tensor-parallel ranks. Heads are replicated when there are more ranks than heads.
        v_head_dim: Channels in a value. Left out, it is `head_dim`.
        layer_names: What layers are matched by. Left out, they are "0", "1", and so on.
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

    def __post_init__(self) -> None:
        def settle(field: str, value: object) -> None:
            object.__setattr__(self, field, value)

        for field, limit in LIMITS.items():
            if field != "v_head_dim" or self.v_head_dim is not None:
                settle(field, check_int(field, getattr(self, field), 1, limit))
        settle("dtype", dtype_name(self.dtype))
        layout = Layout.parse(self.layout)
        settle("layout", layout.name)

        heads, tp = self.kv_heads, self.tp
        if heads % tp and tp % heads:
            divisors = ", ".join(str(n) for n in range(1, heads + 1) if heads % n == 0)
            raise AltKVError(
                f"tp={tp} does not fit {heads} KV heads: "
                f"use one of {divisors}, or a multiple of {heads}"
            )
        if self.layer_names is not None:
            names = tuple(self.layer_names)
            all_text = all(isinstance(name, str) for name in names)
            if not all_text or not len(names) == len(set(names)) == self.layers:
                raise AltKVError(
                    f"layer_names must be {self.layers} different strings, not {names}"
                )
            settle("layer_names", names)
        layout.dense(self.shape(1))  # refuses sizes that the layout cannot hold

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def widths(self) -> tuple[int, int]:
        """Channels in each part of a page: K, then V."""
        return self.head_dim, self.v_head_dim or self.head_dim

    def heads(self, rank: int) -> range:
        """The model's heads that `rank` holds."""
        rank = check_int(f"with tp={self.tp}, rank", rank, 0, self.tp - 1)
        first = rank * self.kv_heads // self.tp
        return range(first, first + max(1, self.kv_heads // self.tp))

    def holding(self, rank: int) -> Holding:
        names = self.layer_names or map(str, range(self.layers))
        return Holding(tuple(names), self.heads(rank))

    def shape(self, num_blocks: int) -> Shape:
        """The sizes of one rank's cache of `num_blocks` blocks."""
        heads = len(self.heads(0))
        return Shape(self.layers, num_blocks, heads, self.block_size, self.widths, self.itemsize)

    def token_bytes(self, holding: Holding) -> int:
        """Bytes that one token takes in `holding`."""
        return len(holding.layers) * len(holding.heads) * sum(self.widths) * self.itemsize
