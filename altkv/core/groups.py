"""Models whose layers differ, and their reduction to sections that are each a plain `CacheSpec`.

Plans, kernels and transfers see only sections. What differs between kinds of layer is a section's
`retention`.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

from altkv.core.formats import UNQUANTISED, dtype_name
from altkv.core.retention import (
    AllTokens,
    ChunkedAttention,
    Compressed,
    Retention,
    SlidingWindow,
    Snapshot,
    WholePages,
)
from altkv.core.spec import LIMITS, CacheSpec, set_field
from altkv.core.validate import as_tuple, check_int
from altkv.errors import AltKVError

MAX_SECTIONS = 1024
MAX_LAYERS = 1 << 15  # over all sections
# Rows are tokens, and a section's channels are its heads one after another.
CONV_LAYOUTS = {"ND": "LBNHC", "DN": "LBHCN"}
# A head's SSM state is cut into rows of at most this, so that it tiles and chunks as tokens do.
SSM_ROW = 256
MAX_SSM_WIDTH = 1 << 20


@dataclass(frozen=True)
class Section:
    """Layers of a cache that have one shape and one format, over all of an engine's ranks.

    Attributes:
        spec: Those layers.
        group: The group whose block table they use.
        state: Whether they are recurrent state, whose "tokens" are the rows of its one block.
    """

    spec: CacheSpec
    group: int = 0
    state: bool = False

    @cached_property
    def retention(self) -> Retention:
        """How much of a request it keeps."""
        spec = self.spec
        if self.state:
            return Snapshot(rows=spec.block_size)
        if spec.opaque:
            pages = spec.opaque
            tokens = _attention_retention(spec, step=pages.tokens or 1)
            return WholePages(tokens, pages.tokens, spec.block_size, pages.prefix_cached)
        step = spec.block_size
        if spec.dcp > 1:  # the number of tokens after which every rank starts a new block
            step = math.lcm(spec.block_size, spec.interleave) * spec.dcp
        return _attention_retention(spec, step)


def _attention_retention(spec: CacheSpec, step: int) -> Retention:
    if spec.window:
        return SlidingWindow(spec.window, step)
    if spec.attention_chunk:
        return ChunkedAttention(spec.attention_chunk, step)
    return Compressed(spec.tokens_per_slot) if spec.tokens_per_slot > 1 else AllTokens()


Sections: TypeAlias = tuple[Section, ...]


@dataclass(frozen=True, kw_only=True)
class StateSpec:
    """The state of recurrent layers, such as Mamba 2's or a delta net's: one block for a request.

    For layers with no conv state, as in plain linear attention, leave out the four `conv_` fields.
    For layers with only that, as in LFM2, leave out the three `ssm_` fields.

    Attributes:
        layers, layer_names, tp, pp, stages: As in `CacheSpec`.
        conv_sections: `(heads, channels in a head)` over all ranks, for each section of the conv
            state: x, B and C, or Q, K and V. Each is sharded by itself, or replicated.
        conv_rows: The past tokens that the conv state keeps.
        conv_dtype, ssm_dtype: `float32`, `float16` or `bfloat16`.
        conv_order: `"ND"` for `[rows, channels]`, or `"DN"` for the reverse. It has no default.
        ssm_heads: Heads of the SSM state, over all ranks.
        ssm_width: Elements in one head's state.

    Raises:
        AltKVError: A field is out of range, or the fields do not fit each other.
    """

    layers: int
    conv_sections: Sequence[tuple[int, int]] = ()
    conv_rows: int = 0
    conv_dtype: str = ""
    ssm_heads: int = 0
    ssm_width: int = 0
    ssm_dtype: str = ""
    conv_order: str = ""
    layer_names: Sequence[str] | None = None
    tp: int = 1
    pp: int = 1
    stages: Sequence[int] | None = None

    def __post_init__(self) -> None:
        set_field(self, "conv_sections", as_tuple("conv_sections", self.conv_sections))
        has_conv = bool(self.conv_sections or self.conv_rows)
        has_ssm = bool(self.ssm_heads or self.ssm_width)
        if not (has_conv or has_ssm):
            raise AltKVError(
                "a state needs conv_sections and conv_rows, or ssm_heads and ssm_width"
            )
        if has_conv:
            self._check_conv()
        if has_ssm:
            set_field(self, "ssm_width", check_int("ssm_width", self.ssm_width, 1, MAX_SSM_WIDTH))
            self._check_dtype("ssm_dtype")

        # Each CacheSpec checks the fields that it is made from, and has them as plain values.
        base = self._base()
        for field in ("layers", "layer_names", "tp", "pp", "stages"):
            set_field(self, field, getattr(base, field))
        convs = self.section_specs[: len(self.conv_sections)]
        set_field(self, "conv_sections", tuple((conv.kv_heads, conv.head_dim) for conv in convs))
        if has_ssm:
            set_field(self, "ssm_heads", self.section_specs[-1].kv_heads)

    def _check_conv(self) -> None:
        if not isinstance(self.conv_order, str) or self.conv_order not in CONV_LAYOUTS:
            raise AltKVError(
                f"conv_order must be 'ND' for [rows, channels] or 'DN' for the reverse, "
                f"not {self.conv_order!r}"
            )
        pairs = tuple(as_tuple("a conv section", pair) for pair in self.conv_sections)
        if not pairs or any(len(pair) != 2 for pair in pairs):
            raise AltKVError(f"conv_sections must be (heads, channels) pairs, not {pairs!r:.200}")
        set_field(self, "conv_sections", pairs)
        set_field(
            self, "conv_rows", check_int("conv_rows", self.conv_rows, 1, LIMITS["block_size"])
        )
        self._check_dtype("conv_dtype")

    def _check_dtype(self, field: str) -> None:
        given = getattr(self, field)
        name = dtype_name(given) if given else "left out"
        if name not in UNQUANTISED:
            raise AltKVError(f"{field} must be float32, float16 or bfloat16, not {name}")
        set_field(self, field, name)

    @property
    def ranks(self) -> int:
        """Ranks in the engine, over all pipeline stages."""
        return self.tp * self.pp

    @cached_property
    def section_specs(self) -> Sequence[CacheSpec]:
        """Each conv section and then the SSM state, with layers named as in "7:conv0"."""
        base = self._base()

        def section(part: str, **fields: Any) -> CacheSpec:
            names = [f"{name}:{part}" for name in base.names]
            try:
                return replace(base, layer_names=names, **fields)
            except AltKVError as error:
                raise error.blaming(f"the state's {part} section") from None

        convs = [
            section(
                f"conv{number}",
                kv_heads=heads,
                head_dim=channels,
                block_size=self.conv_rows,
                dtype=self.conv_dtype,
                layout=CONV_LAYOUTS[self.conv_order],
            )
            for number, (heads, channels) in enumerate(self.conv_sections)
        ]
        if not self.ssm_width:
            return convs
        row = math.gcd(self.ssm_width, SSM_ROW)
        rows = self.ssm_width // row
        ssm = section(
            "ssm", kv_heads=self.ssm_heads, head_dim=row, block_size=rows, dtype=self.ssm_dtype
        )
        return [*convs, ssm]

    def _base(self) -> CacheSpec:
        """What every section has in common, with the SSM state's layout."""
        return CacheSpec(
            layers=self.layers,
            kv_heads=1,
            head_dim=1,
            v_head_dim=0,
            dtype="float32",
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

    Raises:
        AltKVError: The groups differ in `tp` or `pp`, or a layer's name is in two of them.
    """

    groups: Sequence[CacheSpec | StateSpec]

    def __post_init__(self) -> None:
        set_field(self, "groups", as_tuple("groups", self.groups))
        if not all(isinstance(group, CacheSpec | StateSpec) for group in self.groups):
            raise AltKVError("each group must be a CacheSpec or a StateSpec")
        check_sections(sections_of(self))

    @property
    def ranks(self) -> int:
        """Ranks in the engine, over all pipeline stages."""
        return self.groups[0].ranks


AnySpec: TypeAlias = CacheSpec | StateSpec | MixedSpec


def groups_of(spec: AnySpec) -> Sequence[CacheSpec | StateSpec]:
    """Return a mixed spec's groups, or any other spec alone. Refuse what is not a spec."""
    if not isinstance(spec, AnySpec):
        raise AltKVError(
            f"a spec must be a CacheSpec, a StateSpec or a MixedSpec, not a {type(spec).__name__}"
        )
    return spec.groups if isinstance(spec, MixedSpec) else (spec,)


def sections_of(spec: AnySpec) -> Sections:
    """Return a spec's sections, in the order of its groups. Refuse what is not a spec."""
    sections = []
    for number, group in enumerate(groups_of(spec)):
        if isinstance(group, StateSpec):
            sections += [Section(part, number, state=True) for part in group.section_specs]
        else:
            sections.append(Section(group, number))
    return tuple(sections)


def has_layers(group: CacheSpec | StateSpec, rank: int) -> bool:
    """Return whether any of a group's layers are in the pipeline stage of `rank`."""
    return bool(sections_of(group)[0].spec.stage_layers(rank))


def check_sections(sections: Sections) -> None:
    """Refuse sections that cannot be one engine's."""
    layers = sum(section.spec.layers for section in sections)
    if not 0 < len(sections) <= MAX_SECTIONS or layers > MAX_LAYERS:
        raise AltKVError(
            f"a cache has 1 to {MAX_SECTIONS} sections, with at most {MAX_LAYERS} layers in all, "
            f"not {len(sections)} with {layers}"
        )
    shapes = sorted({(section.spec.tp, section.spec.pp) for section in sections})
    if len(shapes) > 1:
        raise AltKVError(f"the groups of one engine must have the same (tp, pp), not {shapes}")
    counts = Counter(name for section in sections for name in section.spec.names)
    name, count = counts.most_common(1)[0]
    if count > 1:
        raise AltKVError(f"layer {name!r} is in {count} groups: give each its own layer_names")


def fills_every_stage(sections: Sections) -> bool:
    """Return whether each pipeline stage has a layer among these."""
    spec = sections[0].spec
    first_rank_of_each_stage = range(0, spec.ranks, spec.tp)
    return all(
        any(section.spec.stage_layers(rank) for section in sections)
        for rank in first_rank_of_each_stage
    )
