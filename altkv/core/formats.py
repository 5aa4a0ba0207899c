"""The number formats that a cache can store, as the rows of one table."""

import math
from dataclasses import dataclass
from typing import Literal

from altkv.core.validate import cdiv, choose

OPAQUE = "opaque"  # the format of pages whose meaning altkv does not know


@dataclass(frozen=True)
class Plane:
    """One kind of data that a format keeps for each token and head, such as values or scales.

    Attributes:
        name: What it holds.
        channel_bits: Bits that it takes for each channel, or for each `group` of them.
        fixed_bytes: Bytes that it takes however many channels there are.
        group: The channels that share one entry, as they share a scale.
    """

    name: str
    channel_bits: int = 0
    fixed_bytes: int = 0
    group: int = 1

    def row_bytes(self, channels: int) -> int:
        """Return the bytes that it takes for one key, value or latent of `channels` channels."""
        return cdiv(channels // self.group * self.channel_bits, 8) + self.fixed_bytes


@dataclass(frozen=True)
class NumberFormat:
    """How a key, a value or a latent is stored.

    Attributes:
        name: altkv's name for it, as in `CacheSpec.dtype`.
        element: The torch and JAX dtype that holds a row. Kernels move rows as these elements.
        itemsize: Bytes in one element.
        planes: What a row holds, in order.
        scaling: Where its scales are: `"none"`; `"layer"`, for K and V scales that the cache keeps
            for each layer and head; `"inline"`, for scales among the planes; or `"both"`.
        aliases: Other names that are taken for it.
        latent_channels: If it stores only MLA latents of one size, that size.
        planar: Whether each plane is a part of the page by itself, as K and V are, so that a layout
            can put it apart from the others. If not, a row's planes lie one after another.
    """

    name: str
    element: str
    itemsize: int
    planes: tuple[Plane, ...]
    scaling: Literal["none", "layer", "inline", "both"] = "none"
    aliases: tuple[str, ...] = ()
    latent_channels: int | None = None
    planar: bool = False

    @property
    def scaled(self) -> bool:
        """Whether a stored value is to be multiplied by its layer's K or V scale."""
        return self.scaling in ("layer", "both")

    @property
    def opaque(self) -> bool:
        """Whether altkv only moves its bytes, and so converts it to and from nothing else."""
        return self.scaling in ("inline", "both")

    @property
    def channel_multiple(self) -> int:
        """The fewest channels that fill whole bytes in every plane."""
        return math.lcm(
            *(plane.group * 8 // math.gcd(plane.channel_bits, 8) for plane in self.planes)
        )

    def part_widths(self, channels: int) -> tuple[int, ...]:
        """Return the elements in each part that one key, value or latent lies in."""
        if not self.planar:
            return (self.row_elements(channels),)
        return tuple(plane.row_bytes(channels) // self.itemsize for plane in self.planes)

    def row_elements(self, channels: int) -> int:
        """Return the elements in the row of one key, value or latent of `channels` channels."""
        return sum(plane.row_bytes(channels) for plane in self.planes) // self.itemsize


_VALUES_32 = (Plane("values", channel_bits=32),)
_VALUES_16 = (Plane("values", channel_bits=16),)
_VALUES_8 = (Plane("values", channel_bits=8),)
_VALUES_4 = (Plane("values", channel_bits=4),)
_ROW_SCALE = Plane("scale", fixed_bytes=4)
_PER_TOKEN_HEAD = (*_VALUES_8, _ROW_SCALE)
_NVFP4 = (*_VALUES_4, Plane("scales", channel_bits=8, group=16))  # e4m3
_MX_SCALES = Plane("scales", channel_bits=8, group=32)  # powers of two
_INDEXER_KEY = (*_VALUES_8, Plane("scales", channel_bits=32, group=128))  # float32
# 512 channels of fp8, a float32 scale for each 128 of them, and 64 RoPE channels of bfloat16.
_DEEPSEEK_LATENT = (
    Plane("values", fixed_bytes=512),
    Plane("scales", fixed_bytes=16),
    Plane("rope", fixed_bytes=128),
)
# 512 channels of e2m1, 64 RoPE channels of fp8, and an fp8 scale for each 16 of the former.
_DEEPSEEK_LATENT_4 = (
    Plane("values", fixed_bytes=256),
    Plane("rope", fixed_bytes=64),
    Plane("scales", fixed_bytes=32),
)
# 448 channels of fp8 and 64 RoPE channels of bfloat16. Seven scales of a byte are padded to eight.
_DEEPSEEK_V4_LATENT = (Plane("values", fixed_bytes=576), Plane("scales", fixed_bytes=8))
_E4M3_ALIASES = ("fp8", "float8", "e4m3", "fp8_e4m3fn", "float8_e4m3fn")

FORMATS = {
    row.name: row
    for row in (
        NumberFormat("float32", "float32", 4, _VALUES_32, aliases=("fp32", "f32", "float")),
        NumberFormat("float16", "float16", 2, _VALUES_16, aliases=("fp16", "f16", "half")),
        NumberFormat("bfloat16", "bfloat16", 2, _VALUES_16, aliases=("bf16",)),
        NumberFormat("fp8_e4m3", "float8_e4m3fn", 1, _VALUES_8, "layer", _E4M3_ALIASES),
        NumberFormat("fp8_e5m2", "float8_e5m2", 1, _VALUES_8, "layer", ("e5m2", "float8_e5m2")),
        NumberFormat("int8_per_token_head", "uint8", 1, _PER_TOKEN_HEAD, "inline"),
        NumberFormat("fp8_per_token_head", "uint8", 1, _PER_TOKEN_HEAD, "inline"),
        NumberFormat("fp8_ds_mla", "uint8", 1, _DEEPSEEK_LATENT, "inline", latent_channels=576),
        NumberFormat("int4_per_token_head", "uint8", 1, (*_VALUES_4, _ROW_SCALE), "inline"),
        # 4over6 only chooses its scales otherwise, and is read in the same way.
        NumberFormat("nvfp4", "uint8", 1, _NVFP4, "both", ("nvfp4_4over6",), planar=True),
        NumberFormat("nvfp4_ds_mla", "uint8", 1, _DEEPSEEK_LATENT_4, "both", latent_channels=576),
        NumberFormat(
            "fp8_ds_mla_v4",
            "uint8",
            1,
            _DEEPSEEK_V4_LATENT,
            "inline",
            latent_channels=512,
            planar=True,
        ),
        NumberFormat("fp8_indexer", "uint8", 1, _INDEXER_KEY, "inline", planar=True),
        NumberFormat("mxfp8_indexer", "uint8", 1, (*_VALUES_8, _MX_SCALES), "inline", planar=True),
        NumberFormat("mxfp4_indexer", "uint8", 1, (*_VALUES_4, _MX_SCALES), "inline", planar=True),
        NumberFormat(OPAQUE, "uint8", 1, _VALUES_8, "both"),
    )
}
FLOAT_FORMATS = tuple(name for name, row in FORMATS.items() if not row.opaque)
UNQUANTISED = tuple(name for name, row in FORMATS.items() if row.scaling == "none")
_ALIASES = {alias: name for name, row in FORMATS.items() for alias in row.aliases}


def dtype_name(dtype: object) -> str:
    """Return altkv's name for a format, given that name, an alias, or a torch or JAX dtype.

    Raises:
        AltKVError: It names no format.
    """
    text = str(dtype).strip().lower().removeprefix("torch.")
    return choose("dtype", text, FORMATS, _ALIASES)
