"""The number formats that a cache can store, as the rows of one table."""

from dataclasses import dataclass
from typing import Literal

from altkv.core.validate import cdiv, choose


@dataclass(frozen=True)
class Plane:
    """One kind of data that a format keeps for each token and head, such as values or scales.

    Attributes:
        name: What it holds.
        channel_bits: Bits that it takes for each channel.
        fixed_bytes: Bytes that it takes however many channels there are.
    """

    name: str
    channel_bits: int = 0
    fixed_bytes: int = 0

    def row_bytes(self, channels: int) -> int:
        """Return the bytes that it takes for one key, value or latent of `channels` channels."""
        return cdiv(channels * self.channel_bits, 8) + self.fixed_bytes


@dataclass(frozen=True)
class NumberFormat:
    """How a key, a value or a latent is stored.

    Attributes:
        name: altkv's name for it, as in `CacheSpec.dtype`.
        element: The torch and JAX dtype that holds a row. Kernels move rows as these elements.
        itemsize: Bytes in one element.
        planes: What a row holds, in order.
        scaling: Where its scales are: `"none"`; `"layer"`, for K and V scales that the cache keeps
            for each layer and head; or `"inline"`, for scales among the planes.
        aliases: Other names that are taken for it.
        latent_channels: If it stores only MLA latents of one size, that size.
    """

    name: str
    element: str
    itemsize: int
    planes: tuple[Plane, ...]
    scaling: Literal["none", "layer", "inline"] = "none"
    aliases: tuple[str, ...] = ()
    latent_channels: int | None = None

    @property
    def scaled(self) -> bool:
        """Whether a stored value is to be multiplied by its layer's K or V scale."""
        return self.scaling == "layer"

    @property
    def opaque(self) -> bool:
        """Whether altkv only moves its bytes, and so converts it to and from nothing else."""
        return self.scaling == "inline"

    def row_elements(self, channels: int) -> int:
        """Return the elements in the row of one key, value or latent of `channels` channels."""
        return sum(plane.row_bytes(channels) for plane in self.planes) // self.itemsize


_VALUES_32 = (Plane("values", channel_bits=32),)
_VALUES_16 = (Plane("values", channel_bits=16),)
_VALUES_8 = (Plane("values", channel_bits=8),)
_PER_TOKEN_HEAD = (*_VALUES_8, Plane("scale", fixed_bytes=4))
# 512 channels of fp8, a float32 scale for each 128 of them, and 64 RoPE channels of bfloat16.
_DEEPSEEK_LATENT = (
    Plane("values", fixed_bytes=512),
    Plane("scales", fixed_bytes=16),
    Plane("rope", fixed_bytes=128),
)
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
