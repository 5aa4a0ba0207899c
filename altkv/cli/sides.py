"""A SIDE on the command line: `tp=2,layout=HND,block=16,dtype=bf16`."""

from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any

from altkv.cli.configs import Attention, Model, Recurrent
from altkv.errors import AltKVError, check_int
from altkv.groups import CONV_LAYOUTS, AnySpec, MixedSpec, StateSpec
from altkv.layout import Layout
from altkv.spec import UNQUANTISED, CacheSpec, dtype_name

NUMBERS = ("tp", "block", "kernel_block", "pp", "dcp", "interleave")
KEYS = ("tp", "layout", "block", "dtype", "backend", *NUMBERS[2:], "conv")
ALIASES = {"block_size": "block", "kernel_block_size": "kernel_block"}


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
        given = _fields(text)
        values: dict[str, Any] = {key: _number(key, given[key]) for key in NUMBERS if key in given}
        if "backend" in given:
            from altkv.backends import check_backend

            values["backend"] = check_backend(given["backend"].lower())
        side = Side(
            role,
            model,
            layout=Layout.parse(given.get("layout", "HND")).name,
            dtype=dtype_name(given.get("dtype", model.dtype)),
            conv=given.get("conv", "ND").upper(),
            **{"tp": values.get("dcp", 1), "block": 16} | values,
        )
        if side.conv not in CONV_LAYOUTS:
            raise AltKVError(f"conv must be ND or DN, not {given['conv']!r}")
        _ = side.spec  # refuses what the model cannot be
    except AltKVError as error:
        raise AltKVError(f"--{role}: {error}") from None
    return side


def _fields(text: str) -> dict[str, str]:
    given: dict[str, str] = {}
    for item in filter(None, map(str.strip, text.split(","))):
        key, _, value = map(str.strip, item.partition("="))
        key = ALIASES.get(key.lower(), key.lower())
        if key not in KEYS or not value:
            raise AltKVError(
                f"cannot read {item!r}: write key=value pairs such as tp=2,layout=HND,block=16, "
                f"with the keys {', '.join(KEYS)}"
            )
        if key in given:
            raise AltKVError(f"{key} is given twice, as {given[key]!r} and {value!r}: keep one")
        given[key] = value
    return given


def _number(key: str, text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise AltKVError(f"{key} must be a whole number, not {text!r}") from None
