"""A model, as far as its caches and the commands that serve it are concerned."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias


@dataclass(frozen=True)
class Attention:
    """One layer's keys and values. The fields are those of a `CacheSpec`."""

    kv_heads: int
    head_dim: int
    v_head_dim: int | None = None  # 0 for an MLA latent
    window: int | None = None

    @property
    def latent(self) -> bool:
        """Whether it holds an MLA latent in the place of keys and values."""
        return self.v_head_dim == 0

    def __str__(self) -> str:
        if self.latent:
            return f"a latent of {self.head_dim}"
        window = f" in a window of {self.window:,}" if self.window else ""
        return f"{self.kv_heads} KV heads of {self.head_dim}{window}"


@dataclass(frozen=True)
class Recurrent:
    """One layer's conv state and SSM state. The fields are those of a `StateSpec`."""

    conv_sections: tuple[tuple[int, int], ...]
    conv_rows: int
    ssm_heads: int
    ssm_width: int
    ssm_dtype: str | None  # None means that of the conv state

    def __str__(self) -> str:
        return f"a state of {self.ssm_heads} heads"


# A layer keeps one cache, two side by side, or none of its own.
Layer: TypeAlias = Attention | Recurrent | tuple[Attention, Recurrent] | None


class Needs(NamedTuple):
    """What serving a model asks of an engine, apart from its caches."""

    gpu_for: str | None = None  # what it has that the CPU platform cannot run
    remote_code: bool = False  # transformers has no class for its config
    multimodal: bool = False
    wide_range: bool = False  # vLLM refuses to run it in float16
    one_rank: bool = False  # the connector cannot tell which of its heads a rank holds


class Model(NamedTuple):
    """A model as vLLM would run it with no flags.

    Attributes:
        name: What `vllm serve` would be given.
        heads: Query heads.
        dtype: The dtype that it computes in.
        layers: What each layer caches.
        quantised_cache: The dtype of its keys and values, if the checkpoint chooses one.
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
    def groups(self) -> dict[Attention | Recurrent, list[int]]:
        """Each kind of cache, and the numbers of the layers that keep one."""
        groups: dict[Attention | Recurrent, list[int]] = {}
        for number, layer in enumerate(self.layers):
            for cache in layer if isinstance(layer, tuple) else (layer,):
                if cache is not None:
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
