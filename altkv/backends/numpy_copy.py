"""A reshard in host memory that converts nothing: NumPy copies whole rows, all layers at once."""

import itertools
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from numpy.lib.stride_tricks import as_strided

from altkv.backends import Move, Regions
from altkv.backends.slots import AnySlots, expand_on_host
from altkv.bridge.pages import page_view
from altkv.core.layout import Region

Array: TypeAlias = npt.NDArray[Any]

# A run of tokens is copied in one pass, but costs a call. Shorter runs go through a buffer.
MIN_RUN_BYTES = 1 << 14
BUFFER_BYTES = 1 << 19  # which stays in the processor's cache


class _Stack(NamedTuple):
    """Some parts and layers as `[block, token, part, layer, head]`, with a row as one element."""

    rows: Array
    owners: object  # which keep the memory alive


def has_whole_rows(regions: Regions) -> bool:
    """Return whether each row's channels are adjacent, and no axis is split."""
    return all(
        strides.channel.stride == 1 and not strides.channel.run and not strides.token.run
        for strides in (region.strides for region in regions)
    )


def reshard(src: Regions, dst: Regions) -> Move:
    """`Kernels.reshard`, for regions that are on the CPU and have whole rows."""
    pairs = _stack_evenly(_rows_by_part_and_layer(src), _rows_by_part_and_layer(dst))

    def move(src_slots: AnySlots, dst_slots: AnySlots) -> None:
        sources, targets = expand_on_host(src_slots), expand_on_host(dst_slots)
        for (src_size, dst_size), alike in itertools.groupby(pairs, _block_sizes):
            places = np.array([*divmod(sources, src_size), *divmod(targets, dst_size)])
            runs = _runs(places)
            for source, target in alike:
                _copy(source.rows, target.rows, places, runs)

    return move


def _block_sizes(pair: tuple[_Stack, _Stack]) -> tuple[int, int]:
    source, target = pair
    return source.rows.shape[1], target.rows.shape[1]


def _copy(source: Array, target: Array, places: Array, runs: list[list[int]]) -> None:
    """`places` is the source's block and token, then the target's, for each token."""
    token_bytes, count = target[0, 0].nbytes, places.shape[1]
    if count * token_bytes >= MIN_RUN_BYTES * len(runs):
        for block, token, new_block, new_token, length in runs:
            run = source[block, token : token + length]
            target[new_block, new_token : new_token + length] = run
        return
    step = max(1, BUFFER_BYTES // token_bytes)
    for start in range(0, count, step):
        blocks, tokens, new_blocks, new_tokens = places[:, start : start + step]
        target[new_blocks, new_tokens] = source[blocks, tokens]


def _runs(places: Array) -> list[list[int]]:
    """The first place and the length of each run of tokens that are in a row on both sides."""
    next_in_a_run = [[0], [1], [0], [1]]  # the same blocks, and one token on in each
    breaks = (np.diff(places) != next_in_a_run).any(0).nonzero()[0] + 1
    edges = np.concatenate([[0], breaks, [places.shape[1]]])
    runs: list[list[int]] = np.vstack([places[:, edges[:-1]], np.diff(edges)]).T.tolist()
    return runs


def _rows_by_part_and_layer(regions: Regions) -> list[list[Array]]:
    return [[_rows(region, layer) for layer in range(len(region.memories))] for region in regions]


def _rows(region: Region[torch.Tensor], layer: int) -> Array:
    """`[block, token, head]`, with a row as one element."""
    view = page_view(region, layer).numpy()
    rows: Array = view.view(f"V{view.shape[-1] * view.itemsize}")[:, 0, :, :, 0, 0]
    return rows


def _stack_evenly(src: list[list[Array]], dst: list[list[Array]]) -> list[tuple[_Stack, _Stack]]:
    """Stack all `[part][layer]` if both sides allow, or else each part, or else each layer."""
    source = _stack(src)
    target = _stack(dst) if source else None
    if source and target:
        return [(source, target)]
    pairs = []
    if len(src) > 1:
        for src_part, dst_part in zip(src, dst, strict=True):
            pairs += _stack_evenly([src_part], [dst_part])
    else:
        for src_layer, dst_layer in zip(src[0], dst[0], strict=True):
            pairs += _stack_evenly([[src_layer]], [[dst_layer]])
    return pairs


def _stack(grid: list[list[Array]]) -> _Stack | None:
    """One view of `[part][layer]`, if they are alike and evenly spaced."""
    first = grid[0][0]
    every = list(itertools.chain(*grid))
    starts = np.array([[rows.ctypes.data - first.ctypes.data for rows in part] for part in grid])
    part_stride = int(starts[1, 0]) if len(grid) > 1 else 0
    layer_stride = int(starts[0, 1]) if len(grid[0]) > 1 else 0
    parts, layers = np.indices(starts.shape)
    forms = {(rows.dtype, rows.shape[1:], rows.strides) for rows in every}
    if len(forms) > 1 or (starts != parts * part_stride + layers * layer_stride).any():
        return None

    blocks = min(map(len, every))
    _, tokens, heads = first.shape
    block_stride, token_stride, head_stride = first.strides
    if tokens == 1 or block_stride == tokens * token_stride:
        # All slots are evenly spaced, as in one long block, so runs can cross blocks.
        token_stride = block_stride // tokens
        blocks, tokens = 1, blocks * tokens
    shape = blocks, tokens, *starts.shape, heads
    strides = block_stride, token_stride, part_stride, layer_stride, head_stride
    return _Stack(as_strided(first, shape, strides), every)
