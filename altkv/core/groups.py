"""Models whose layers differ, and their reduction to sections that are each a plain `CacheSpec`.

Plans, kernels and transfers see only sections, so no kind of layer has a path of its own.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from altkv.core.formats import UNQUANTISED, dtype_name
from altkv.core.retention import AllTokens, Retention, SlidingWindow, Snapshot
from altkv.core.spec import LIMITS, CacheSpec, settle
from altkv.core.validate import as_tuple, check_int
from altkv.errors import AltKVError

MAX_SECTIONS = 1024
MAX_LAYERS = 1 << 15  # over all sections
# Rows are tokens, and a section's channels are its heads one after another.
CONV_LAYOUTS = {"ND": "LBNHC", "DN": "LBHCN"}
SSM_ROW = 256  # at most. A head's state is cut into rows, so that it tiles and chunks as tokens do


@dataclass(frozen=True)
class Section:
    """Part of a cache. The "tokens" of a `state` section are the rows of its one block."""

    spec: CacheSpec
    group: int = 0  # whose block table it uses
    state: bool = False

    @cached_property
    def retention(self) -> Retention:
        """How much of a request it keeps."""
        spec = self.spec
        if self.state:
            return Snapshot(rows=spec.block_size)
        if spec.window is None:
            return AllTokens()
        step = spec.block_size
        if spec.dcp > 1:  # the number of tokens after which every rank starts a new block
            step = math.lcm(spec.block_size, spec.interleave) * spec.dcp
        return SlidingWindow(spec.window, step)


Sections: TypeAlias = tuple[Section, ...]


@dataclass(frozen=True, kw_only=True)
class StateSpec:
    """The recurrent state of Mamba 2 or gated delta net layers: one block for each request.

    Attributes:
        layers, layer_names, tp, pp, stages: As in `CacheSpec`.
        conv_sections: `(heads, channels in a head)` over all ranks, for each section of the conv
            state: x, B and C, or Q, K and V. Each is sharded by itself, or replicated.
        conv_rows: The past tokens that the conv state keeps.
        conv_order: `"ND"` for `[rows, channels]`, or `"DN"` for the reverse. It has no default.
        ssm_heads: Heads of the SSM state, over all ranks.
        ssm_width: Elements in one head's state.
    """

    layers: int
    conv_sections: Sequence[tuple[int, int]]
    conv_rows: int
    conv_dtype: str
    ssm_heads: int
    ssm_width: int
    ssm_dtype: str
    conv_order: str = ""
    layer_names: Sequence[str] | None = None
    tp: int = 1
    pp: int = 1
    stages: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.conv_order, str) or self.conv_order not in CONV_LAYOUTS:
            raise AltKVError(
                f"conv_order must be 'ND' for [rows, channels] or 'DN' for the reverse, "
                f"not {self.conv_order!r}"
            )
        pairs = tuple(
            as_tuple("a conv section", p) for p in as_tuple("conv_sections", self.conv_sections)
        )
        if not pairs or any(len(pair) != 2 for pair in pairs):
            raise AltKVError(f"conv_sections must be (heads, channels) pairs, not {pairs!r:.200}")
        settle(self, "conv_sections", pairs)
        check_int("conv_rows", self.conv_rows, 1, LIMITS["block_size"])
        check_int("ssm_width", self.ssm_width, 1, 1 << 20)
        for field in ("conv_dtype", "ssm_dtype"):
            settle(self, field, name := dtype_name(getattr(self, field)))
            if name not in UNQUANTISED:
                raise AltKVError(f"{field} must be float32, float16 or bfloat16, not {name}")
        base = self._base()
        settle(self, "layer_names", base.layer_names)
        settle(self, "stages", base.stages)
        _ = self.section_specs  # each checks its own sizes

    @property
    def ranks(self) -> int:
        return self.tp * self.pp

    @cached_property
    def section_specs(self) -> Sequence[CacheSpec]:
        """Each conv section and then the SSM state, with layers named as in "7:conv0"."""
        base, specs = self._base(), []
        row = math.gcd(self.ssm_width, SSM_ROW)
        conv = (self.conv_dtype, CONV_LAYOUTS[self.conv_order], self.conv_rows)
        for part, heads, width, dtype, layout, rows in (
            *((f"conv{n}", *pair, *conv) for n, pair in enumerate(self.conv_sections)),
            ("ssm", self.ssm_heads, row, self.ssm_dtype, "HND", self.ssm_width // row),
        ):
            names = [f"{name}:{part}" for name in base.names]
            try:
                sized = replace(base, kv_heads=heads, head_dim=width, block_size=rows)
                specs.append(replace(sized, dtype=dtype, layout=layout, layer_names=names))
            except AltKVError as error:
                raise error.blaming(f"the state's {part} section") from None
        return specs

    def _base(self) -> CacheSpec:
        return CacheSpec(
            layers=self.layers,
            kv_heads=1,
            head_dim=1,
            v_head_dim=0,
            dtype=self.ssm_dtype,
            layout="HND",
            layer_names=self.layer_names,
            tp=self.tp,
            pp=self.pp,
            stages=self.stages,
        )


@dataclass(frozen=True)
class MixedSpec:
    """An engine's cache as groups of layers, each with block tables of its own.

    Layers are matched by name, so two engines need not group them alike.
    """

    groups: Sequence[CacheSpec | StateSpec]

    def __post_init__(self) -> None:
        settle(self, "groups", groups := as_tuple("groups", self.groups))
        if not all(isinstance(group, CacheSpec | StateSpec) for group in groups):
            raise AltKVError("each group must be a CacheSpec or a StateSpec")
        check_sections(sections_of(self))

    @property
    def ranks(self) -> int:
        return self.groups[0].ranks


AnySpec: TypeAlias = CacheSpec | StateSpec | MixedSpec


def groups_of(spec: AnySpec) -> Sequence[CacheSpec | StateSpec]:
    if not isinstance(spec, AnySpec):
        raise AltKVError(
            f"a spec must be a CacheSpec, a StateSpec or a MixedSpec, not a {type(spec).__name__}"
        )
    return spec.groups if isinstance(spec, MixedSpec) else (spec,)


def sections_of(spec: AnySpec) -> Sections:
    return tuple(
        Section(one, number, state=isinstance(group, StateSpec))
        for number, group in enumerate(groups_of(spec))
        for one in (group.section_specs if isinstance(group, StateSpec) else (group,))
    )


def has_layers(group: CacheSpec | StateSpec, rank: int) -> bool:
    """Whether any of a group's layers are in the pipeline stage of `rank`."""
    return bool(sections_of(group)[0].spec.stage_layers(rank))


def check_sections(sections: Sections) -> None:
    """Refuse sections that cannot be one engine's."""
    layers = sum(section.spec.layers for section in sections)
    if not 0 < len(sections) <= MAX_SECTIONS or layers > MAX_LAYERS:
        raise AltKVError(
            f"a cache has 1 to {MAX_SECTIONS} sections, with at most {MAX_LAYERS} layers in all, "
            f"not {len(sections)} with {layers}"
        )
    if len(shapes := sorted({(section.spec.tp, section.spec.pp) for section in sections})) > 1:
        raise AltKVError(f"the groups of one engine must have the same (tp, pp), not {shapes}")
    counts = Counter(name for section in sections for name in section.spec.names)
    name, count = counts.most_common(1)[0]
    if count > 1:
        raise AltKVError(f"layer {name!r} is in {count} groups: give each its own layer_names")


def fills_every_stage(sections: Sections) -> bool:
    """Whether each pipeline stage has a layer among these."""
    spec = sections[0].spec
    firsts = range(0, spec.ranks, spec.tp)
    return all(any(section.spec.stage_layers(rank) for section in sections) for rank in firsts)
