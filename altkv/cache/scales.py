"""The K and V scales of an fp8 cache. A stored value times its scale is the real value."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias, Union

import numpy as np
import numpy.typing as npt

from altkv.cache.indices import is_tensor
from altkv.core.layout import Conversion
from altkv.core.spec import CacheSpec, Shard
from altkv.errors import AltKVError

if TYPE_CHECKING:
    import torch

Scale: TypeAlias = Union[float, Sequence[float], Sequence[Sequence[float]], "torch.Tensor"]
Scales: TypeAlias = npt.NDArray[np.float32]  # [part, layer, head]


def scale_table(spec: CacheSpec, rank: int, k_scale: Scale, v_scale: Scale) -> Scales:
    """Spread the two scales over every layer and head that `rank` holds."""
    if not spec.stage_layers(rank):
        raise AltKVError(f"the pipeline stage of rank {rank} has none of this spec's layers")
    tables = [_spread("k_scale", k_scale, spec, rank), _spread("v_scale", v_scale, spec, rank)]
    if len(spec.widths) == 1 and (tables[1] != 1).any():
        raise AltKVError("a latent has one scale, k_scale: leave v_scale out")
    return np.stack(tables[: len(spec.widths)])


def _spread(name: str, scale: Scale, spec: CacheSpec, rank: int) -> Scales:
    stage, heads = spec.stage_layers(rank), spec.heads(rank)
    layers = len(stage)
    try:
        with np.errstate(over="ignore"):
            given = scale.tolist() if is_tensor(scale) else scale
            table = np.array(given, dtype=np.float32)
    except (TypeError, ValueError):
        raise AltKVError(f"{name} must be a number or a table of numbers, not {scale!r}") from None

    if table.shape[:1] == (spec.layers,):
        table = table[stage.start : stage.stop]
    if table.shape == (layers,):
        table = table[:, None]
    elif table.shape == (layers, spec.kv_heads):
        table = table[:, heads.start : heads.stop]
    elif table.shape not in ((), (layers, len(heads))):
        raise AltKVError(
            f"{name} has shape {table.shape}: give one number, one for each of the {layers} "
            f"layers, or a ({layers}, {len(heads)}) table of layers and heads"
        )
    if (bad := table[~(np.isfinite(table) & (table > 0))]).size:
        raise AltKVError(f"{name} must be positive and finite in float32, not {bad[0]}")
    if not spec.scaled and (other := table[table != 1]).size:
        raise AltKVError(
            f"{name} is {other[0]}, but a {spec.dtype} cache has no scales: "
            "leave it out, or use an fp8 dtype"
        )
    return np.broadcast_to(table, (layers, len(heads)))


def select_scales(scales: Scales, held: Shard, shard: Shard) -> Scales:
    """Narrow the scales of `held` to `share`."""
    layers, heads = held.locate(shard)
    return scales[:, layers, heads.start : heads.stop]


def conversion_between(
    src: CacheSpec, src_scales: Scales, dst: CacheSpec, dst_scales: Scales
) -> Conversion | None:
    """None where the same bits mean the same values."""
    if src.dtype == dst.dtype and np.array_equal(src_scales, dst_scales):
        return None
    source, target = (tuple(scales.ravel().tolist()) for scales in (src_scales, dst_scales))
    return Conversion(src.dtype, dst.dtype, source, target)
