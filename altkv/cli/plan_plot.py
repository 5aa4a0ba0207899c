"""A plan as a picture: which heads go where, and one block's memory on each side.

Of a model whose layers differ, it shows the first kind that has attention.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Polygon, Rectangle
from rich.filesize import decimal

from altkv.cli.output import plain
from altkv.cli.plan_text import layer_spans
from altkv.core.groups import sections_of
from altkv.core.layout import Layout
from altkv.core.spec import CacheSpec
from altkv.core.validate import cdiv
from altkv.deploy.plan import PieceRow
from altkv.deploy.sides import Side
from altkv.errors import AltKVError
from altkv.harness.plots import save_figure

MAX_CELLS = 1 << 21  # in the picture of a block
MAX_DOTS = 1 << 12  # more cells are too small to mark
MAX_LABELS = 64  # in a row
GAP = 0.35  # between ranks, in heads
BOX = 0.16  # the height of a rank, of 1
LUMINANCE = (0.3, 0.6, 0.1)  # of red, green and blue

Array = npt.NDArray[np.int64]


def save_plan(pieces: Sequence[PieceRow], sides: tuple[Side, Side], path: Path) -> None:
    """Draw a plan into `path`. Raises `AltKVError` if a block is too large to draw."""
    src, dst = (
        min(sections_of(side.spec), key=lambda section: section.state).spec for side in sides
    )
    figure = Figure(figsize=(12, 8), layout="constrained")
    axes = figure.subplot_mosaic("HH;PD", height_ratios=(2, 3))
    _draw_heads(axes["H"], [piece for piece in pieces if piece.layers[0] in src.names], src, dst)
    for key, side, spec in zip("PD", sides, (src, dst), strict=True):
        _draw_block(axes[key], side.role, spec)
    title = f"{plain(sides[0].model.name)}: which rank sends which heads to which"
    axes["H"].set_title(title, parse_math=False, fontweight="bold")
    figure.supxlabel(
        "Memory runs left to right, then down. Colour is the head, and lighter is a later token.",
        fontsize=10,
    )
    save_figure(figure, path)


def _colours(heads: npt.ArrayLike, total: int) -> npt.NDArray[np.float64]:
    """The RGB colour of each of these heads, among `total`."""
    numbers = np.asarray(heads)
    if total <= 10:
        return np.asarray(colormaps["tab10"](numbers))[..., :3]
    return np.asarray(colormaps["turbo"]((numbers + 1) / (total + 1)))[..., :3]


def _draw_heads(axes: Axes, pieces: Sequence[PieceRow], src: CacheSpec, dst: CacheSpec) -> None:
    """Prefill's ranks above and decode's below, with a ribbon for each head that moves."""
    _draw_ranks(axes, src, above=True)
    _draw_ranks(axes, dst, above=False)
    for piece in pieces:
        for head in piece.heads:
            top_left, top_right = _edges(src, piece.sender, head)
            left, right = _edges(dst, piece.receiver, head)
            corners = [(top_left, 1 - BOX), (top_right, 1 - BOX), (right, BOX), (left, BOX)]
            colour = tuple(_colours(head, piece.model_heads))
            axes.add_patch(Polygon(corners, fc=colour, ec="white", alpha=0.35))
    axes.set(xlim=(0, 1), ylim=(-0.25, 1.25), xticks=[])
    axes.set_yticks((1 - BOX / 2, BOX / 2), ("prefill", "decode"))
    axes.tick_params(length=0)
    axes.set_frame_on(False)


def _draw_ranks(axes: Axes, spec: CacheSpec, *, above: bool) -> None:
    """A box for each head of each rank, with labels where there is room."""
    bottom, label_height, anchor = (1 - BOX, 1.03, "bottom") if above else (0, -0.03, "top")
    for rank in range(spec.ranks):
        for head in spec.heads(rank):
            left, right = _edges(spec, rank, head)
            colour = tuple(_colours(head, spec.kv_heads))
            axes.add_patch(Rectangle((left, bottom), right - left, BOX, fc=colour, ec="white"))
            if spec.ranks * len(spec.heads(rank)) <= MAX_LABELS:
                ink = "black" if np.dot(colour, LUMINANCE) > 0.6 else "white"
                centre = (left + right) / 2, bottom + BOX / 2
                axes.text(*centre, str(head), ha="center", va="center", color=ink, weight="bold")
        if spec.ranks <= MAX_LABELS:
            label = _rank_label(spec, rank)
            middle = (rank + 0.5) / spec.ranks
            axes.text(middle, label_height, label, ha="center", va=anchor, size=9)


def _edges(spec: CacheSpec, rank: int, head: int) -> tuple[float, float]:
    heads = spec.heads(rank)
    width = 1 / spec.ranks / (len(heads) + GAP)
    left = rank / spec.ranks + (GAP / 2 + head - heads.start) * width
    return left, left + width


def _rank_label(spec: CacheSpec, rank: int) -> str:
    crowded = spec.ranks > 8
    lines = [str(rank) if crowded else f"rank {rank}"]
    if 1 < spec.pp <= 8 and (not crowded or rank % spec.tp == spec.tp // 2):  # once for a stage
        lines.append(f"layers {layer_spans(spec.holding(rank).layers)}")
    if spec.dcp > 1 and not crowded:
        lines.append(f"token share {rank % spec.dcp + 1} of {spec.dcp}")
    return "\n".join(lines)


def block_cells(spec: CacheSpec) -> tuple[Array, int]:
    """Return the cells of one layer of a block, in memory order, and the elements in a cell.

    A cell is a run of one token's channels. Its row is `[offset, head, token, part]`.
    """
    rank = next(rank for rank in range(spec.ranks) if spec.stage_layers(rank))
    shape = spec.shape(2, rank)
    parts = Layout.parse(spec.layout).dense(shape)
    channels = [part.strides.channel for part in parts]
    unit = math.gcd(*((axis.run or axis.size) if axis.stride == 1 else 1 for axis in channels))
    count = shape.heads * shape.block_size * sum(shape.widths) // unit
    if count > MAX_CELLS:
        raise AltKVError(
            f"--plot would draw {count:,} cells for a block, and the limit is {MAX_CELLS:,}: "
            "use a smaller block"
        )
    rows = []
    for number, (starts, strides) in enumerate(parts):
        head, token, channel = np.indices(
            (shape.heads, shape.block_size, shape.widths[number] // unit)
        )
        offsets = strides.offset(token, head, channel * unit) + starts[0]
        rows.append(np.stack([offsets, head, token, np.full_like(head, number)], -1).reshape(-1, 4))
    cells = np.concatenate(rows)
    return cells[cells[:, 0].argsort()], unit


def _draw_block(axes: Axes, role: str, spec: CacheSpec) -> None:
    cells, unit = block_cells(spec)
    offsets, heads, tokens, parts = cells.T
    columns = 1 << math.ceil(math.log2(len(cells)) / 2)
    light = (0.7 * tokens / max(1, tokens.max()))[:, None]
    image = np.ones((cdiv(len(cells), columns) * columns, 3))
    image[: len(cells)] = _colours(heads, spec.kv_heads) * (1 - light) + light
    axes.imshow(image.reshape(-1, columns, 3), aspect="auto", interpolation="nearest")
    rows = len(image) // columns
    cell = unit * spec.itemsize
    stretches = 1 + int((np.diff(offsets) != unit).sum())
    key = f"a cell is {decimal(cell)}"
    if len(cells) <= MAX_DOTS:
        key += ", a dot marks V" if parts.any() else ""
        down, across = np.divmod(np.flatnonzero(parts), columns)
        axes.scatter(across, down, s=min(20, 4000 / len(cells)), c="black", linewidths=0)
        axes.hlines(np.arange(rows) - 0.5, -0.5, columns - 0.5, "white", linewidth=0.5)
        axes.vlines(np.arange(columns) - 0.5, -0.5, rows - 0.5, "white", linewidth=0.5)
    pieces = "one stretch" if stretches == 1 else f"{stretches:,} stretches"
    ticks = range(0, rows, max(1, rows // 4))
    axes.set_yticks(ticks, [f"{row * columns * cell:,}" for row in ticks])
    axes.set(xticks=[], ylabel="bytes", xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))
    axes.set_title(
        f"{role}: {spec.layout}, one layer of a {tokens.max() + 1}-token block on its first rank\n"
        f"{decimal(len(cells) * cell)} in {pieces}; {key}",
        fontsize=10,
    )
