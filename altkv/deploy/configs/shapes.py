"""A model, as far as its caches and the commands that serve it are concerned."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

# The layouts of vLLM in which a page is one run of bytes, so that unlike pages can share a pool.
BLOCK_COMPACT = ("LBHNC", "LBNHC", "BLHNC", "BLNHC")


@dataclass(frozen=True)
class Attention:
    """A cache that grows with a request: keys and values, a latent, or an indexer's keys.

    Attributes:
        kv_heads, head_dim, v_head_dim, window, attention_chunk, tokens_per_slot: As in `CacheSpec`.
        part: What tells it from its layer's other caches. The main one needs no name.
        dtype: Its format, if that does not follow `--kv-cache-dtype`.
        block: The tokens of its blocks, if those do not follow `--block-size`.
    """

    kv_heads: int
    head_dim: int
    v_head_dim: int | None = None
    window: int | None = None
    attention_chunk: int | None = None
    tokens_per_slot: int = 1
    part: str = ""
    dtype: str | None = None
    block: int | None = None

    @property
    def latent(self) -> bool:
        """Whether it holds one vector a token, as MLA does, in the place of keys and values."""
        return self.v_head_dim == 0

    def __str__(self) -> str:
        words = [f"{self.kv_heads} KV heads of {self.head_dim}"]
        if self.latent:
            words = [f"{self.part or 'a latent'} of {self.head_dim}"]
        if self.window:
            words.append(f"in a window of {self.window:,}")
        if self.attention_chunk:
            words.append(f"in chunks of {self.attention_chunk:,}")
        if self.tokens_per_slot > 1:
            words.append(f"for every {self.tokens_per_slot} tokens")
        return " ".join(words)


@dataclass(frozen=True)
class Recurrent:
    """One layer's conv state, SSM state or both. The fields are those of a `StateSpec`."""

    conv_sections: tuple[tuple[int, int], ...] = ()
    conv_rows: int = 0
    ssm_heads: int = 0
    ssm_width: int = 0
    ssm_dtype: str | None = None  # None means that of the model

    def __str__(self) -> str:
        if self.ssm_heads:
            return f"a state of {self.ssm_heads} heads"
        return f"a conv state of {sum(heads * width for heads, width in self.conv_sections)}"


Cache: TypeAlias = Attention | Recurrent
# A layer keeps one cache, several side by side, or none of its own.
Layer: TypeAlias = Cache | tuple[Cache, ...] | None


def caches_of(layer: Layer) -> tuple[Cache, ...]:
    """Return however many caches a layer keeps."""
    if isinstance(layer, tuple):
        return layer
    return () if layer is None else (layer,)


@dataclass(frozen=True)
class OwnKernels:
    """The attention kernels that vLLM has for one family, which `CUSTOM` cannot stand in for.

    Attributes:
        block: The tokens of a block in memory. A block of the table is one or more of those.
        dtypes: The formats that they read.
        layouts: The layouts that they read. The first is the default.
        spellings: The format that they store for a value of `--kv-cache-dtype`, if it is another.
        default_dtype: What `--kv-cache-dtype auto` stands for, whatever the checkpoint says.
    """

    block: int
    dtypes: tuple[str, ...]
    layouts: tuple[str, ...] = BLOCK_COMPACT
    spellings: Mapping[str, str] = field(default_factory=dict, hash=False)
    default_dtype: str | None = None


class Needs(NamedTuple):
    """What serving a model asks of an engine, apart from its caches."""

    gpu_for: str | None = None  # what it has that the CPU platform cannot run
    remote_code: bool = False  # transformers has no class for its config
    multimodal: bool = False
    wide_range: bool = False  # vLLM refuses to run it in float16
    kernels: OwnKernels | None = None
    unsharded: bool = False  # under TP, every rank keeps every KV head


class Model(NamedTuple):
    """A model as vLLM would run it with no flags.

    Attributes:
        name: What `vllm serve` would be given.
        heads: Query heads.
        dtype: The dtype that it computes in.
        layers: What each layer caches.
        quantised_cache: The dtype of its keys and values, if the checkpoint or the family has one.
        saved_in_float32: Whether `dtype` is vLLM's own choice, for weights that are not quantised
            and whose config names float32 or nothing.
        context: A length that vLLM accepts as `--max-model-len`, if the config gives one.
        needs: What else serving it takes.
    """

    name: str
    heads: int
    dtype: str
    layers: tuple[Layer, ...]
    quantised_cache: str | None = None
    saved_in_float32: bool = False
    context: int | None = None
    needs: Needs = Needs()

    @property
    def cache_dtype(self) -> str:
        """What `--kv-cache-dtype auto` stands for."""
        return self.quantised_cache or self.dtype

    @property
    def groups(self) -> dict[Cache, list[int]]:
        """Each kind of cache, and the numbers of the layers that keep one."""
        groups: dict[Cache, list[int]] = {}
        for number, layer in enumerate(self.layers):
            for cache in caches_of(layer):
                groups.setdefault(cache, []).append(number)
        return groups

    @property
    def attention(self) -> list[Attention]:
        """Each kind of attention cache that it has."""
        return [cache for cache in self.groups if isinstance(cache, Attention)]

    @property
    def recurrent(self) -> bool:
        """Whether any layer keeps a recurrent state."""
        return any(isinstance(cache, Recurrent) for cache in self.groups)

    def at_full_precision(self) -> "Model":
        """Return it in float32 if it was saved so, where vLLM by itself would choose bfloat16."""
        return self._replace(dtype="float32") if self.saved_in_float32 else self
