"""Checks on the operations' arguments that hold whichever framework has the cache."""

import itertools
from collections.abc import Sequence
from typing import Any

from altkv.cache.base import Cache, SectionedCache
from altkv.cache.indices import Indices, host_indices
from altkv.cache.scales import conversion_between, select_scales
from altkv.core.groups import MixedSpec
from altkv.core.layout import Conversion, Region
from altkv.core.plan import Overlap, match_sections, overlaps
from altkv.core.validate import check_int, check_type
from altkv.errors import AltKVError


def check_layer(cache: Cache[Any], layer: int) -> int:
    """Return `layer` as an int. Refuse a cache of several sections, or a layer that it lacks."""
    # The usual case takes no call, since every `write` asks.
    if isinstance(cache, Cache) and type(layer) is int and 0 <= layer < len(cache.holding.layers):
        return layer
    hint = "a PagedCache or a JaxCache (wrap an engine's tensors with PagedCache.adopt)"
    if isinstance(getattr(cache, "spec", None), MixedSpec):
        hint = "a PagedCache or a JaxCache, such as one of a mixed cache's groups"
    check_type("cache", cache, Cache, hint)
    return check_int("layer", layer, 0, len(cache.holding.layers) - 1)


def new_rows(cache: Cache[Any], key: Any, value: Any) -> tuple[Any, ...]:
    """Return what `write` was given as K and V, or as a latent. Refuse a value for a latent."""
    if cache.spec.v_head_dim != 0:
        return key, value
    if value is not None:
        raise AltKVError("this cache holds only latents: pass them as key, and None as value")
    return (key,)


def split_planes(cache: Cache[Any], rows: Sequence[Any]) -> list[list[Any]]:
    """Return each plane of a planar format's new rows. Refuse rows of another width."""
    spec = cache.spec
    planes = []
    for name, array, channels in zip(("key", "value"), rows, spec.channels, strict=False):
        *starts, width = itertools.accumulate(spec.number_format.part_widths(channels), initial=0)
        shape = tuple(getattr(array, "shape", ()))
        if shape[2:] != (width,):
            raise AltKVError(
                f"{name} has shape {shape}, but {spec.dtype} needs [tokens, heads, {width} bytes]: "
                "each row's planes, one after another"
            )
        planes.append([array[..., a:b] for a, b in itertools.pairwise([*starts, width])])
    return [list(plane) for plane in zip(*planes, strict=True)]


def check_rows(
    regions: Sequence[Region[Any]],
    rows: Sequence[Any],
    num_slots: int,
    *,
    dtype: object,
    convertible: Sequence[object],
) -> None:
    """Refuse new keys and values that do not fit a cache, or that are too few for their slots.

    Args:
        regions: The cache.
        rows: An array for each region.
        num_slots: The length of the list of slots.
        dtype: The cache's.
        convertible: The other dtypes that the cache takes.
    """
    for name, array, region in zip(("key", "value"), rows, regions, strict=False):
        heads = region.strides.head.size
        channels = region.strides.channel.size
        if array.shape[1:] != (heads, channels):
            raise AltKVError(
                f"{name} has shape {tuple(array.shape)}, but this rank needs [tokens, {heads} "
                f"heads, {channels} channels]: "
                "new tokens are token-major whatever the cache's layout"
            )
        if array.dtype != dtype and array.dtype not in convertible:
            raise AltKVError(f"{name} is {array.dtype} and the cache is {dtype}: convert it first")
    key, value = rows[0], rows[-1]
    if key.dtype != value.dtype or key.shape[0] != value.shape[0]:
        raise AltKVError(
            f"key has {key.shape[0]} tokens of {key.dtype} and value has {value.shape[0]} of "
            f"{value.dtype}: they must agree"
        )
    if num_slots > key.shape[0]:
        raise AltKVError(
            f"there are {num_slots} slots for {key.shape[0]} tokens: give at most one slot for each"
        )


def check_real_values(cache: Cache[Any], dtype: object) -> None:
    """Refuse to read as a `dtype`, if one is given, a format whose bytes altkv only moves."""
    if dtype is not None and cache.spec.number_format.opaque:
        raise AltKVError(
            f"altkv does not interpret {cache.spec.dtype}: leave dtype out for its bytes"
        )


def check_not_past_end(cache: Cache[Any], slots: Indices) -> None:
    """Refuse a slot that is past the cache's last."""
    highest = host_indices("slots", slots).max(initial=-1)
    if highest >= cache.num_slots:
        raise AltKVError(f"slot {highest} is past the cache's last, {cache.num_slots - 1}")


def common_overlaps(
    src: SectionedCache, dst: SectionedCache
) -> list[tuple[Overlap, Conversion | None]]:
    """Return all that both ranks hold, and how its values change on the way.

    Two ranks of one model may hold nothing in common, and the list is then empty.

    Raises:
        AltKVError: The two specs have no layer in common, or one that cannot be moved exactly.
    """
    matches = match_sections(src.sections, dst.sections)
    if not matches:
        src_name, dst_name = (cache.sections[0].spec.names[0] for cache in (src, dst))
        raise AltKVError(
            f"src and dst have no layer in common: src's are named like {src_name!r:.80} and "
            f"dst's like {dst_name!r:.80}. Layers are matched by name, so give both specs the same "
            "layer_names"
        )
    result = []
    for overlap in overlaps(matches, src.rank, dst.rank):
        source = src.held_sections[overlap.match.source]
        target = dst.held_sections[overlap.match.target]
        src_scales = select_scales(source.scales, source.holding, overlap.shard)
        dst_scales = select_scales(target.scales, target.holding, overlap.shard)
        conversion = conversion_between(source.spec, src_scales, target.spec, dst_scales)
        result.append((overlap, conversion))
    return result
