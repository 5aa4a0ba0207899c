"""A side: one engine's choices, as in `tp=2,layout=HND,block=16,dtype=bf16`."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any

from altkv.backends import check_backend
from altkv.core.chunks import CHUNKS, STAGING_BYTES
from altkv.core.formats import FORMATS, OPAQUE, UNQUANTISED, dtype_name
from altkv.core.groups import AnySpec, MixedSpec, StateSpec, fills_every_stage, sections_of
from altkv.core.layout import Layout
from altkv.core.spec import CacheSpec, Shard
from altkv.core.validate import check_int, choose, folded, suggest, whole_number
from altkv.deploy.configs import Attention, Cache, Model, Recurrent
from altkv.deploy.configs.shapes import BLOCK_COMPACT
from altkv.errors import AltKVError

KEYS = (
    "tp",
    "layout",
    "block",
    "dtype",
    "backend",
    "kernel_block",
    "pp",
    "dcp",
    "interleave",
    "conv",
    "engine",
)
ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
# With the engines' own names for them.
ALIASES = {
    "block_size": "block",
    "page_size": "block",
    "kernel_block_size": "kernel_block",
    "tp_size": "tp",
    "pp_size": "pp",
    "dcp_size": "dcp",
    "tensor_parallel_size": "tp",
    "pipeline_parallel_size": "pp",
    "decode_context_parallel_size": "dcp",
    "cp_kv_cache_interleave_size": "interleave",
    "kv_cache_layout": "layout",
    "kv_cache_dtype": "dtype",
}
DEFAULT_LAYOUT = "LBHNC"
DEFAULT_BLOCK = 16
SGLANG_LAYOUT = "LKBNHD"  # its only one: K and V apart in each layer, and a row for each token
SGLANG_CONV = "DN"
CONV_NAMES = {"ND": "SD", "DN": "DS"}  # altkv's names, and vLLM's
# A key's words may be set apart by spaces, but not by what sets two items apart.
ITEM = re.compile(r"(?P<key>[^=:,;]+?)\s*[=:]\s*(?P<value>[^=:,;\s]+)(?:[,;\s]+|$)")


@dataclass(frozen=True)
class Side:
    """One engine, with all its ranks: a model, and the choices that shape its cache.

    Each field after `model` is a key of the command line, which docs/commands.md describes.
    """

    role: str  # "prefill" or "decode"
    model: Model
    tp: int
    layout: str
    block: int
    dtype: str
    backend: str | None = None
    kernel_block: int | None = None
    pp: int = 1
    dcp: int = 1
    interleave: int = 1
    conv: str = "ND"  # the order of a recurrent layer's conv state
    engine: str = "vllm"

    def __str__(self) -> str:
        """The side as it could be typed, without the optional keys that are at their defaults."""
        keys = [
            field.name for field in fields(self)[2:] if getattr(self, field.name) != field.default
        ]
        return ",".join(f"{key}={getattr(self, key)}" for key in keys)

    @property
    def compute_dtype(self) -> str:
        """The dtype that the model runs in, which is also that of a conv state."""
        return self.dtype if self.dtype in UNQUANTISED else self.model.dtype

    @cached_property
    def spec(self) -> AnySpec:
        """The engine's cache. Raises `AltKVError` if the model cannot be split this way."""
        if self.model.needs.unsharded and self.tp > 1:
            raise AltKVError(
                "vLLM keeps all of this model's KV heads on every rank, and altkv can size only "
                "heads that are sharded: use tp=1"
            )
        groups = [self._group(cache, layers) for cache, layers in self.model.groups.items()]
        is_plain = len(groups) == 1 and fills_every_stage(sections_of(groups[0]))
        return groups[0] if is_plain else MixedSpec(groups)

    def _group(self, cache: Cache, layers: list[int]) -> CacheSpec | StateSpec:
        stage_of = _layer_stages(len(self.model.layers), self.pp)
        stages = [0] * self.pp
        for layer in layers:
            stages[stage_of[layer]] += 1
        common: dict[str, Any] = {
            "layers": len(layers),
            "tp": self.tp,
            "pp": self.pp,
            "stages": stages,
        }
        if isinstance(cache, Recurrent):
            return StateSpec(**common, **self._state(cache), layer_names=list(map(str, layers)))
        names = [f"{layer}:{cache.part}" if cache.part else str(layer) for layer in layers]
        return CacheSpec(**common, **self._pages(cache), layer_names=names)

    def _state(self, cache: Recurrent) -> dict[str, Any]:
        state = asdict(cache) | {"ssm_dtype": cache.ssm_dtype or self.compute_dtype}
        return state | {"conv_dtype": self.compute_dtype, "conv_order": self.conv}

    def _pages(self, cache: Attention) -> dict[str, Any]:
        dtype = cache.dtype or self.dtype
        block, kernel_block = (cache.block, None) if cache.block else self._blocks
        ratio = cache.tokens_per_slot
        for key, tokens in (("block", block), ("kernel_block", kernel_block or 0)):
            if tokens % ratio:
                raise AltKVError(
                    f"{key}={tokens} must be a multiple of {ratio}, as some of the model's layers "
                    "compress that many tokens into one slot"
                )
        return {
            "kv_heads": cache.kv_heads,
            "head_dim": cache.head_dim,
            "v_head_dim": cache.v_head_dim,
            "window": cache.window,
            "attention_chunk": cache.attention_chunk,
            "tokens_per_slot": ratio,
            "dtype": dtype,
            "layout": _with_planes(self.layout) if FORMATS[dtype].planar else self.layout,
            "block_size": block // ratio,
            "kernel_block": kernel_block and kernel_block // ratio,
            "dcp": self.dcp,
            "interleave": self.interleave,
        }

    @property
    def _blocks(self) -> tuple[int, int | None]:
        """The tokens of a table's block, and of one in memory if vLLM or the user splits it."""
        kernels = self.model.needs.kernels
        if kernels and not self.kernel_block and self.block % kernels.block == 0:
            return self.block, kernels.block
        return self.block, self.kernel_block


def _with_planes(layout: str) -> str:
    """Within a page, vLLM keeps each plane of a format whole: all the values, then the scales."""
    return f"{layout[:2]}K{layout[2:4]}D" if layout in BLOCK_COMPACT else layout


def _layer_stages(layers: int, pp: int) -> list[int]:
    """Each layer's pipeline stage. vLLM gives the odd layers to the stages before the last."""
    each, odd = divmod(layers, check_int("pp", pp, 1, layers))
    longer = range(pp - 1 - odd, pp - 1)
    return [stage for stage in range(pp) for _ in range(each + 1 if stage in longer else each)]


def parse_side(role: str, text: str, model: Model) -> Side:
    """Return the side that `text` describes, for the role "prefill" or "decode".

    Raises:
        AltKVError: A key or a value is unknown, or the model cannot be split that way.
    """
    try:
        given = _fields(text, model)
        kernels = model.needs.kernels
        defaults = {
            "tp": given.get("dcp", 1),
            "layout": kernels.layouts[0] if kernels else DEFAULT_LAYOUT,
            "block": kernels.block if kernels else DEFAULT_BLOCK,
            "dtype": model.cache_dtype,
        }
        if given.get("engine") == "sglang":
            defaults |= {"layout": SGLANG_LAYOUT, "block": 1}
            if model.recurrent:
                defaults["conv"] = SGLANG_CONV
            if given.get("layout") == Layout.parse("NHD").name:  # which SGLang calls its own
                del given["layout"]
        side = Side(role, model, **defaults | given)
        _ = side.spec  # refuses what the model cannot be
    except AltKVError as error:
        raise error.blaming(f"--{role}") from None
    return side


def parse_sides(
    model: Model, prefill: Iterable[str] | None, decode: Iterable[str] | None
) -> tuple[Side, Side]:
    """Return prefill's side and decode's, each from every use of its option. See `parse_side`."""
    return (
        parse_side("prefill", ",".join(prefill or ()), model),
        parse_side("decode", ",".join(decode or ()), model),
    )


def staging_bytes(sides: tuple[Side, Side], device: str) -> int:
    """Return the staging of each rank: the default, unless a token is too large for that."""
    specs = [section.spec for side in sides for section in sections_of(side.spec)]
    widest = max(spec.token_bytes(Shard(spec.names, spec.heads(0))) for spec in specs)
    return max(STAGING_BYTES[device], 2 * CHUNKS * widest)


def _fields(text: str, model: Model) -> dict[str, Any]:
    given: dict[str, Any] = {}
    rest = re.sub(r"[\"']", "", unicodedata.normalize("NFKC", text)).strip().lstrip(",; ")
    while rest:
        item = ITEM.match(rest)
        if not item:
            raise _unreadable(re.split("[,;]", rest)[0].strip())
        try:
            key = choose("key", item["key"], KEYS, ALIASES)
        except AltKVError:
            guess = suggest(item["key"], [*KEYS, *ALIASES])
            if folded(item["key"]) in ("dp", "dataparallelsize"):  # near dcp, but another thing
                guess = ". Leave dp out: each data-parallel engine is a side of its own"
            raise _unreadable(item[0].rstrip(",; "), guess) from None
        value = _value(key, item["value"], model)
        if given.setdefault(key, value) != value:
            raise AltKVError(f"{key} is given twice, as {given[key]} and {value}: keep one")
        rest = rest[item.end() :]
    return given


def _value(key: str, text: str, model: Model) -> str | int:
    match key:
        case "layout":
            return Layout.parse(text).name
        case "dtype":
            dtype = model.cache_dtype if folded(text) == "auto" else dtype_name(text)
            if dtype == OPAQUE:
                raise AltKVError("only a running engine knows its opaque pages: name a format")
            stored = model.needs.kernels.spellings if model.needs.kernels else {}
            return stored.get(text.lower()) or stored.get(dtype, dtype)
        case "backend":
            return check_backend(text)
        case "engine":
            return choose("engine", text, tuple(ENGINES))
        case "conv":
            for order, vllm_name in CONV_NAMES.items():
                if text.upper() in (order, vllm_name):
                    return order
            raise AltKVError(f"conv must be ND or DN, not {text!r:.80}")
    return whole_number(key, text)


def _unreadable(item: str, guess: str = "") -> AltKVError:
    without_equals = re.fullmatch(r"[a-zA-Z_-]+\s*(\d{1,9})", item)
    if without_equals and not guess:
        guess = suggest(item, [f"{key}={without_equals[1]}" for key in KEYS])
    return AltKVError(
        f"cannot read {item!r:.80}: write key=value pairs such as tp=2,layout=HND,block=16, "
        f"with the keys {', '.join(KEYS)}{guess}"
    )
