"""Checks on the operations' arguments that hold whichever framework has the cache."""

from collections.abc import Sequence
from typing import Any

from altkv.cache.indices import Indices, host_indices
from altkv.cache.mixed import Sectioned
from altkv.cache.paged import Cache
from altkv.cache.scales import conversion_between, select_scales
from altkv.core.layout import Conversion, Region
from altkv.core.plan import Overlap, match_sections, overlaps
from altkv.core.validate import check_int, check_type
from altkv.errors import AltKVError


def check_layer(cache: Cache[Any], layer: int) -> int:
    hint = "a PagedCache or a JaxCache (wrap an engine's tensors with PagedCache.adopt)"
    check_type("cache", cache, Cache, hint)
    return check_int("layer", layer, 0, len(cache.holding.layers) - 1)


def new_rows(cache: Cache[Any], key: Any, value: Any) -> tuple[Any, ...]:
    """What `write` was given for each part of a page."""
    if len(cache.regions) == 2:
        return key, value
    if value is not None:
        raise AltKVError("this cache holds only latents: pass them as key, and None as value")
    return (key,)


def check_rows(
    regions: Sequence[Region[Any]],
    rows: Sequence[Any],
    num_slots: int,
    *,
    dtype: object,
    convertible: Sequence[object],
) -> None:
    """Refuse new keys and values that do not fit a cache of `dtype`, or their list of slots."""
    for name, array, region in zip(("key", "value"), rows, regions, strict=False):
        row = (region.strides.head.size, region.strides.channel.size)
        if array.shape[1:] != row:
            raise AltKVError(
                f"{name} has shape {tuple(array.shape)}, but this rank needs [tokens, {row[0]} "
                f"heads, {row[1]} channels]: new tokens are token-major whatever the cache's layout"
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


def check_not_past_end(cache: Cache[Any], slots: Indices) -> None:
    if (last := host_indices("slots", slots).max(initial=-1)) >= cache.num_slots:
        raise AltKVError(f"slot {last} is past the cache's last, {cache.num_slots - 1}")


def common_lanes(src: Sectioned, dst: Sectioned) -> list[tuple[Overlap, Conversion | None]]:
    """All that both hold, and how its values change on the way."""
    found = []
    for overlap in overlaps(match_sections(src.sections, dst.sections), src.rank, dst.rank):
        source, target = src.caches[overlap.match.source], dst.caches[overlap.match.target]
        ours, theirs = (select_scales(c.scales, c.holding, overlap.shard) for c in (source, target))
        found.append((overlap, conversion_between(source.spec, ours, target.spec, theirs)))
    return found
