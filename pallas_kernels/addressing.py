"""Addresses inside a kernel, with no 64-bit arithmetic.

A flat memory is folded into a matrix of cells, each a run of channels, so that one row further down
is one head further on. An address is then a row and a column, both of which fit int32, and a tile
is some rows of one column.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.experimental import pallas as pl

from altkv.core.layout import Axis, Strides
from altkv.errors import AltKVError
from altkv.pallas_kernels.operands import INDEX_LIMIT, MemoryView, split

# The largest tile, tuned on an H100. Both sides are powers of two, as the Triton lowering needs.
MAX_HEADS = 16
MAX_VALUES = 1024
MAX_COLUMNS = 4096  # tried for a memory with too many cells for one column


class Tile(NamedTuple):
    """The heads and channels of one token that move together. `channels` is one cell."""

    heads: int
    channels: int

    @property
    def size(self) -> int:
        return self.heads * self.channels


def largest_tile(src: MemoryView, dst: MemoryView) -> Tile:
    """Return the largest tile that divides a token's heads and channels, and suits both sides."""
    channels = math.gcd(MAX_VALUES, src.size, src.aligned_run, dst.size, dst.aligned_run)
    if not all(_folds_by_head(view, channels) for view in (src, dst)):
        return Tile(1, channels)
    return Tile(math.gcd(dst.strides.head.size, MAX_HEADS, MAX_VALUES // channels), channels)


@dataclass(frozen=True)
class FoldedMemory:
    """A flat memory as `[rows, columns, channels of a cell]`, with the cache's strides in it."""

    rows: int
    columns: int
    tile: Tile
    strides: Strides

    @staticmethod
    def fold(view: MemoryView, tile: Tile) -> "FoldedMemory":
        """Fold a memory for a tile from `largest_tile`.

        Raises:
            AltKVError: If no number of columns keeps its indices within int32.
        """
        cells = view.size // tile.channels
        if tile.heads > 1:
            columns = view.strides.head.stride // tile.channels
        else:
            columns = _fewest_columns(view, tile.channels)
        return FoldedMemory(cells // columns, columns, tile, view.strides)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.rows, self.columns, self.tile.channels

    def row_and_column(self, offset: int) -> tuple[int, int]:
        """Return the rows and columns that an offset, or a stride, of whole cells amounts to."""
        return divmod(offset // self.tile.channels, self.columns)

    def index(
        self, start: tuple[Any, Any], slot: jax.Array, head: jax.Array, cell: jax.Array
    ) -> tuple[Any, ...]:
        """Index the tile of `slot` that begins at `head` and holds the `cell`th run of channels.

        `start` is the row and column at which the part and layer begin.
        """
        strides, width = self.strides, self.tile.channels
        block, token = split(slot, strides.token.size)
        channel = strides.channel
        by_cell = Axis(0, channel.stride * width, channel.run // width, channel.run_stride)
        steps = [(block, strides.block), (head, strides.head.stride)]
        steps += _steps(token, strides.token) + _steps(cell, by_cell)

        row, column = start
        for count, stride in steps:
            down, across = self.row_and_column(stride)
            row = row + count * down if down else row
            column = column + count * across if across else column
        carry, column = split(column, self.columns)
        if self.tile.size == 1:
            return row + carry, column, 0
        return pl.ds(row + carry, self.tile.heads), column, slice(None)


def _steps(index: jax.Array, axis: Axis) -> list[tuple[jax.Array, int]]:
    """Return an index along an axis as counts and their strides: two, if the axis is split."""
    if not axis.run:
        return [(index, axis.stride)]
    return list(zip(split(index, axis.run), (axis.run_stride, axis.stride), strict=True))


def _folds_by_head(view: MemoryView, width: int) -> bool:
    """Whether a row can be one head's stride long, with cells of `width` channels."""
    stride = view.strides.head.stride
    return stride > 0 and view.size % stride == 0 and view.size // width < INDEX_LIMIT


def _fewest_columns(view: MemoryView, width: int) -> int:
    """The fewest columns that divide the cells evenly and keep every index within int32."""
    cells, strides = view.size // width, view.strides
    for columns in range(cells // INDEX_LIMIT + 1, MAX_COLUMNS):
        # Each axis adds less than a row's length to the column, for each step along it.
        blocks = view.size // strides.block if strides.block // width % columns else 0
        steps = blocks + strides.token.size + strides.head.size + strides.channel.size
        if cells % columns == 0 and (columns - 1) * steps < INDEX_LIMIT:
            return columns
    raise AltKVError(
        f"Pallas cannot address an allocation of {view.size:,} elements in runs of {width}: "
        "round its size up to a multiple of 4096, or use the triton backend"
    )
