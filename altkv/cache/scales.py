"""The K and V scales of an fp8 cache. A stored value times its scale is the real value."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np
import numpy.typing as npt

from altkv.cache.indices import is_tensor
from altkv.core.layout import Conversion
from altkv.core.spec import CacheSpec, Shard
from altkv.errors import AltKVError

if TYPE_CHECKING:
    import torch

Scale: TypeAlias = Union[float, "torch.Tensor", Sequence["Scale"]]
Scales: TypeAlias = npt.NDArray[np.float32]  # [part, layer, head]


def scale_table(spec: CacheSpec, rank: int, k_scale: Scale, v_scale: Scale) -> Scales:
    """Spread the two scales over every layer and head that `rank` holds, in a read-only array.

    Raises:
        AltKVError: A scale has the wrong shape, is not positive and finite, or is not 1 where the
            cache has no such scale.
    """
    if not spec.stage_layers(rank):
        raise AltKVError(f"the pipeline stage of rank {rank} has none of this spec's layers")
    k_table = _spread("k_scale", k_scale, spec, rank)
    v_table = _spread("v_scale", v_scale, spec, rank)
    is_latent = spec.scale_count == 1
    if is_latent and (v_table != 1).any():
        raise AltKVError("a latent has one scale, k_scale: leave v_scale out")
    table = np.stack([k_table] if is_latent else [k_table, v_table])
    table.flags.writeable = False
    return table


def select_scales(scales: Scales, held: Shard, shard: Shard) -> Scales:
    """Narrow the scales of the layers and heads in `held` to those in `shard`."""
    layers, heads = held.locate(shard)
    return scales[:, layers, heads.start : heads.stop]


def conversion_between(
    src: CacheSpec, src_scales: Scales, dst: CacheSpec, dst_scales: Scales
) -> Conversion | None:
    """Return how values change from `src` to `dst`, or None if the same bits mean the same.

    Raises:
        AltKVError: The scales differ, and the format is one that altkv does not convert.
    """
    if src.dtype == dst.dtype and np.array_equal(src_scales, dst_scales):
        return None
    if src.number_format.opaque:
        where = tuple(np.argwhere(src_scales != dst_scales)[0])
        raise AltKVError(
            f"a {('k_scale', 'v_scale')[where[0]]} is {src_scales[where]} at the source and "
            f"{dst_scales[where]} at the destination: {src.dtype} values are never converted, so "
            "give both the same scales"
        )
    return Conversion(
        source=src.dtype,
        target=dst.dtype,
        source_scales=tuple(src_scales.ravel().tolist()),
        target_scales=tuple(dst_scales.ravel().tolist()),
    )


def _spread(name: str, scale: Scale, spec: CacheSpec, rank: int) -> Scales:
    """Return one scale as `[layer, head]`."""
    try:
        with np.errstate(over="ignore"):
            table = np.array(_without_tensors(scale), dtype=np.float32)
    except (TypeError, ValueError, RuntimeError):
        raise AltKVError(f"{name} must be a number or a table of numbers, not {scale!r}") from None

    stage = spec.stage_layers(rank)
    heads = spec.heads(rank)
    layers = len(stage)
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

    invalid = table[~(np.isfinite(table) & (table > 0))]
    if invalid.size:
        raise AltKVError(f"{name} must be positive and finite in float32, not {invalid[0]}")
    not_one = table[table != 1]
    if not_one.size and not spec.scaled:
        raise AltKVError(
            f"{name} is {not_one[0]}, but a {spec.dtype} cache has no scales: "
            "leave it out, or use an fp8 dtype"
        )
    return np.broadcast_to(table, (layers, len(heads)))


def _without_tensors(scale: Any) -> Any:
    if isinstance(scale, list | tuple):
        return [_without_tensors(entry) for entry in scale]
    return scale.tolist() if is_tensor(scale) else scale
