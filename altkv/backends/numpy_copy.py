"""A reshard in host memory that converts nothing: NumPy copies whole rows, all layers at once."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from numpy.lib.stride_tricks import as_strided

from altkv.backends.slots import AnySlots, expand_on_host
from altkv.bridge.pages import page_view
from altkv.core.layout import Region

Regions: TypeAlias = Sequence[Region[torch.Tensor]]
Array: TypeAlias = npt.NDArray[Any]

# A run of tokens is copied in one pass, but costs a call. Shorter runs go through a buffer.
MIN_RUN_BYTES = 1 << 14
BUFFER_BYTES = 1 << 19  # which stays in the processor's cache


class _Stack(NamedTuple):
    """Some parts and layers as `[block, token, part, layer, head]`, with a row as one element."""

    rows: Array
    owners: object  # which keep the memory alive


def has_whole_rows(regions: Regions) -> bool:
    return all(
        s.channel.stride == 1 and not s.channel.run and not s.token.run
        for s in (region.strides for region in regions)
    )


def reshard(src: Regions, dst: Regions) -> Callable[[AnySlots, AnySlots], None]:
    """Both sides are on the CPU and have whole rows."""
    sides = [
        [[_rows(region, layer) for layer in range(len(region.memories))] for region in regions]
        for regions in (src, dst)
    ]
    pairs = _stack_evenly(*sides)

    def move(src_slots: AnySlots, dst_slots: AnySlots) -> None:
        slots = expand_on_host(src_slots), expand_on_host(dst_slots)
        for sizes, same in itertools.groupby(pairs, lambda pair: [s.rows.shape[1] for s in pair]):
            places = np.array([*divmod(slots[0], sizes[0]), *divmod(slots[1], sizes[1])])
            runs = _runs(places)
            for source, target in same:
                _copy(source.rows, target.rows, places, runs)

    return move


def _copy(source: Array, target: Array, places: Array, runs: list[list[int]]) -> None:
    """`places` is the source's block and token, then the target's, for each token."""
    token_bytes, count = target[0, 0].nbytes, places.shape[1]
    if count * token_bytes >= MIN_RUN_BYTES * len(runs):
        for block, token, new_block, new_token, length in runs:
            target[new_block, new_token : new_token + length] = source[
                block, token : token + length
            ]
        return
    step = max(1, BUFFER_BYTES // token_bytes)
    for start in range(0, count, step):
        blocks, tokens, new_blocks, new_tokens = places[:, start : start + step]
        target[new_blocks, new_tokens] = source[blocks, tokens]


def _runs(places: Array) -> list[list[int]]:
    """The first place and the length of each run of tokens that are in a row on both sides."""
    breaks = (np.diff(places) != [[0], [1], [0], [1]]).any(0).nonzero()[0] + 1
    edges = np.concatenate([[0], breaks, [places.shape[1]]])
    runs: list[list[int]] = np.vstack([places[:, edges[:-1]], np.diff(edges)]).T.tolist()
    return runs


def _rows(region: Region[torch.Tensor], layer: int) -> Array:
    """`[block, token, head]`, with a row as one element."""
    view = page_view(region, layer).numpy()
    rows: Array = view.view(f"V{view.shape[-1] * view.itemsize}")[:, 0, :, :, 0, 0]
    return rows


def _stack_evenly(src: list[list[Array]], dst: list[list[Array]]) -> list[tuple[_Stack, _Stack]]:
    """Stack all `[part][layer]` if both sides allow, or else each part, or else each layer."""
    if (source := _stack(src)) and (target := _stack(dst)):
        return [(source, target)]
    if len(src) > 1:
        smaller = [([ours], [theirs]) for ours, theirs in zip(src, dst, strict=True)]
    else:
        smaller = [([[ours]], [[theirs]]) for ours, theirs in zip(src[0], dst[0], strict=True)]
    return list(itertools.chain(*itertools.starmap(_stack_evenly, smaller)))


def _stack(grid: list[list[Array]]) -> _Stack | None:
    """One view of `[part][layer]`, if they are alike and evenly spaced."""
    first, every = grid[0][0], list(itertools.chain(*grid))
    starts = np.array([[rows.ctypes.data - first.ctypes.data for rows in part] for part in grid])
    steps = int(starts[:2, 0][-1]), int(starts[0, :2][-1])
    parts, layers = np.indices(starts.shape)
    forms = {(rows.dtype, rows.shape[1:], rows.strides) for rows in every}
    if len(forms) > 1 or (starts != parts * steps[0] + layers * steps[1]).any():
        return None
    blocks, (_, tokens, heads), (block, token, head) = (
        min(map(len, every)),
        first.shape,
        first.strides,
    )
    if tokens == 1 or block == tokens * token:  # all slots are evenly spaced, as in one long block
        blocks, tokens, token = 1, blocks * tokens, block // tokens
    shape = blocks, tokens, *starts.shape, heads
    return _Stack(as_strided(first, shape, (block, token, *steps, head)), every)
