"""Checks on the operations' arguments that hold whichever framework has the cache."""

from collections.abc import Sequence
from typing import Any

from altkv.cache import Cache
from altkv.errors import AltKVError, check_int, check_type
from altkv.layout import Region
from altkv.plan import check_compatible
from altkv.scales import check_same_scales, select_scales
from altkv.slots import HostSlots, Indices, host_indices, token_slots
from altkv.spec import Holding


def check_cache(name: str, cache: object) -> None:
    hint = "a PagedCache or a JaxCache (wrap an engine's tensors with PagedCache.adopt)"
    check_type(name, cache, Cache, hint)


def check_layer(cache: Cache[Any], layer: int) -> int:
    check_cache("cache", cache)
    return check_int("layer", layer, 0, len(cache.holding.layers) - 1)


def check_rows(
    regions: Sequence[Region[Any]],
    rows: Sequence[Any],
    num_slots: int,
    *,
    dtype: object,
    convertible: Sequence[object],
) -> None:
    """Refuse new keys and values that do not fit a cache of `dtype`, or their list of slots."""
    for name, array, region in zip(("key", "value"), rows, regions, strict=True):
        row = (region.strides.head.size, region.strides.channel.size)
        if array.shape[1:] != row:
            raise AltKVError(
                f"{name} has shape {tuple(array.shape)}, but this rank needs [tokens, {row[0]} "
                f"heads, {row[1]} channels]: new tokens are token-major whatever the cache's layout"
            )
        if array.dtype != dtype and array.dtype not in convertible:
            raise AltKVError(f"{name} is {array.dtype} and the cache is {dtype}: convert it first")
    key, value = rows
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


def cache_slots(
    name: str, cache: Cache[Any], blocks: Indices, tokens: range, *, distinct: bool
) -> HostSlots:
    size, count = cache.spec.block_size, cache.num_blocks
    return token_slots(name, blocks, tokens, block_size=size, num_blocks=count, distinct=distinct)


def common_share(src: Cache[Any], dst: Cache[Any]) -> Holding:
    """The layers and heads that both hold. Their bits must mean the same in both."""
    check_compatible(src.spec, dst.spec)
    if share := dst.holding & src.holding:
        ours, theirs = (select_scales(cache.scales, cache.holding, share) for cache in (src, dst))
        check_same_scales(ours, theirs, share)
    return share
