"""A SIDE on the command line: `tp=2,layout=HND,block=16,dtype=bf16`."""

import re
import unicodedata
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any

from altkv.backends import check_backend
from altkv.core.chunks import CHUNKS, STAGING_BYTES
from altkv.core.formats import UNQUANTISED, dtype_name
from altkv.core.groups import AnySpec, MixedSpec, StateSpec, sections_of
from altkv.core.layout import Layout
from altkv.core.spec import CacheSpec, Shard
from altkv.core.validate import check_int, choose, folded, suggest, whole_number
from altkv.deploy.configs import Attention, Model, Recurrent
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
)
# With vLLM's own names for them.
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
CONV_NAMES = {"ND": "SD", "DN": "DS"}  # ours and vLLM's
# A key's words may be set apart by spaces, but not by what sets two items apart.
ITEM = re.compile(r"(?P<key>[^=:,;]+?)\s*[=:]\s*(?P<value>[^=:,;\s]+)(?:[,;\s]+|$)")


@dataclass(frozen=True)
class Side:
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

    def __str__(self) -> str:
        given = (f.name for f in fields(self)[2:] if getattr(self, f.name) != f.default)
        return ",".join(f"{key}={getattr(self, key)}" for key in given)

    @cached_property
    def spec(self) -> AnySpec:
        groups = [self._group(kind, layers) for kind, layers in self.model.groups.items()]
        return groups[0] if len(groups) == 1 else MixedSpec(groups)

    def _group(self, kind: Attention | Recurrent, layers: list[int]) -> CacheSpec | StateSpec:
        """The model's layers are dealt to the stages as evenly as can be, whatever they cache."""
        count = len(self.model.layers)
        stages = [0] * check_int("pp", self.pp, 1, count)
        for layer in layers:
            stages[layer * self.pp // count] += 1
        common: dict[str, Any] = asdict(kind) | {"tp": self.tp, "pp": self.pp, "stages": stages}
        common |= {"layers": len(layers), "layer_names": [str(layer) for layer in layers]}
        if isinstance(kind, Recurrent):
            dtype = self.dtype if self.dtype in UNQUANTISED else self.model.dtype
            common["ssm_dtype"] = kind.ssm_dtype or dtype
            return StateSpec(**common, conv_dtype=dtype, conv_order=self.conv)
        return CacheSpec(
            **common,
            dtype=self.dtype,
            layout=self.layout,
            block_size=self.block,
            kernel_block=self.kernel_block,
            dcp=self.dcp,
            interleave=self.interleave,
        )


def parse_side(role: str, text: str, model: Model) -> Side:
    try:
        given = _fields(text, model)
        usual = {
            "tp": given.get("dcp", 1),
            "layout": DEFAULT_LAYOUT,
            "block": DEFAULT_BLOCK,
            "dtype": model.dtype,
        }
        side = Side(role, model, **usual | given)
        _ = side.spec  # refuses what the model cannot be
    except AltKVError as error:
        raise error.blaming(f"--{role}") from None
    return side


def staging_bytes(sides: tuple[Side, Side], device: str) -> int:
    """A rank's pool: the default, unless the model's tokens are too large for that."""
    specs = [section.spec for side in sides for section in sections_of(side.spec)]
    widest = max(spec.token_bytes(Shard(spec.names, spec.heads(0))) for spec in specs)
    return max(STAGING_BYTES[device], 2 * CHUNKS * widest)


def _fields(text: str, model: Model) -> dict[str, Any]:
    given: dict[str, Any] = {}
    rest = re.sub(r"[\"']", "", unicodedata.normalize("NFKC", text)).strip().lstrip(",; ")
    while rest:
        if not (item := ITEM.match(rest)):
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
            return model.dtype if folded(text) == "auto" else dtype_name(text)
        case "backend":
            return check_backend(text)
        case "conv":
            for ours, theirs in CONV_NAMES.items():
                if text.upper() in (ours, theirs):
                    return ours
            raise AltKVError(f"conv must be ND or DN, not {text!r:.80}")
    return whole_number(key, text)


def _unreadable(item: str, guess: str = "") -> AltKVError:
    if not guess and (spaced := re.fullmatch(r"([a-zA-Z_-]+)\s*(\d{1,9})", item)):
        guess = suggest(item, [f"{key}={spaced[2]}" for key in KEYS])
    return AltKVError(
        f"cannot read {item!r:.80}: write key=value pairs such as tp=2,layout=HND,block=16, "
        f"with the keys {', '.join(KEYS)}{guess}"
    )
