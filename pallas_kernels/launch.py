"""`write` and `reshard` on JAX arrays: one launch for each array that changes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from altkv.core.layout import Conversion, Slots
from altkv.errors import AltKVError
from altkv.pallas_kernels import tiled_launch
from altkv.pallas_kernels.floats import Cast
from altkv.pallas_kernels.groups import Regions, groups_of
from altkv.pallas_kernels.operands import INDEX_LIMIT


def write(
    cache: Regions,
    rows: Regions,
    slots: Any,
    *,
    num_slots: int,
    cast: Cast | None = None,
    scales: Sequence[Any] = (),
) -> set[str]:
    """Store token `i` of `rows` in `slots[i]` of a one-layer cache. Return the lowerings used.

    Args:
        rows: The new tokens, as a cache whose blocks are one token each.
        slots: An array or an `ArrayAddress`: int32 `[tokens]`, or int64 as int32
            `[tokens, 2]`, low word first. One outside `range(num_slots)` is skipped.
        scales: With `cast`, for each part, the divisor: float32 `[]` or `[heads]`, as an array or
            an `ArrayAddress`.

    Raises:
        AltKVError: If Pallas cannot address the cache on its chip. Nothing is then written.
    """
    check_slot(num_slots - 1)
    targets = _as_table(slots)
    in_a_row = Slots(np.zeros(1, np.int64), INDEX_LIMIT, targets.tokens)
    tables = [scales] if cast else []
    return _launch_all(
        "write", rows, in_a_row, cache, targets, num_slots=num_slots, cast=cast, tables=tables
    )


def reshard(
    src: Regions, src_slots: Any, dst: Regions, dst_slots: Any, conversion: Conversion | None = None
) -> set[str]:
    """Copy every layer and head between two lists of slots. Return the lowerings used.

    Each list is a NumPy array, an int32 JAX one, or `Slots` whose blocks are in NumPy. A token with
    a negative slot is skipped.

    Raises:
        AltKVError: If Pallas cannot address either cache on its chip. Nothing is then written.
    """
    sources, targets = _as_table(src_slots), _as_table(dst_slots)
    for slots in sources, targets:
        if isinstance(slots.blocks, np.ndarray):
            last_token = min(slots.block_size, slots.tokens.stop) - 1
            check_slot(int(slots.blocks[slots.used].max()) * slots.block_size + last_token)
    cast, tables = None, []
    if conversion:
        shape = 2, len(src), len(src[0].memories), -1  # [source/target, part, layer, head]
        scales = np.array(conversion.scales, np.float32).reshape(shape)
        multiplies, divides = (scales != 1).any((1, 2, 3)).tolist()
        moderate = bool((np.abs(np.log2(scales[0])) <= 100).all())
        cast = Cast(conversion.source, conversion.target, multiplies, divides, moderate)
        tables = [scales[side] for side in cast.scales]
    return _launch_all(
        "reshard", src, sources, dst, targets, num_slots=INDEX_LIMIT - 1, cast=cast, tables=tables
    )


def check_slot(slot: int) -> None:
    """Raise `AltKVError` if Pallas cannot index this slot."""
    if slot >= INDEX_LIMIT - 1:
        raise AltKVError(
            f"slot {slot:,} is beyond the 32-bit indices of Pallas: use the triton backend"
        )


def _as_table(slots: Any) -> Slots[Any]:
    """A list of slots is a table of blocks of one token."""
    return slots if isinstance(slots, Slots) else Slots(slots, 1, range(slots.shape[0]))


def _launch_all(
    name: str,
    src: Regions,
    src_slots: Slots[Any],
    dst: Regions,
    dst_slots: Slots[Any],
    *,
    num_slots: int,
    cast: Cast | None,
    tables: Sequence[Any],
) -> set[str]:
    """Launch a kernel for each group of layers and parts, and return the lowerings used.

    A table has each part's scales: `[layer, head]`, or for one layer `[head]` or `[]`.
    """
    launch_all = tiled_launch.launch_all
    if dst[0].memories[0].chip == "gpu":
        from altkv.pallas_kernels import mosaic_launch

        launch_all = mosaic_launch.launch_all
    groups = groups_of(src, dst)
    return launch_all(
        name, groups, src_slots, dst_slots, num_slots=num_slots, cast=cast, tables=tables
    )
