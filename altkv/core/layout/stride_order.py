"""Conversion to and from the logical shape and stride order that older vLLM backends declare."""

import operator
from collections.abc import Sequence

from altkv.core.layout.orders import PACKED, Layout
from altkv.errors import AltKVError

# K/V first, blocks first, MLA, and packed K/V; each for one layer, or with a leading L for all.
SHAPES = ("KBNHD", "BKNHD", "BND", "BHNC")


def layout_from_stride_order(shape: Sequence[str | int], stride_order: Sequence[int]) -> str:
    """Name the layout that a logical shape has when its dimensions lie in `stride_order`.

    `shape` names each dimension, as in `("B", 2, "N", "H", "D")` or `"B2NHD"`: sizes alone do not
    say which is which. With the stride order `(0, 1, 3, 2, 4)` that shape is `"BKHND"`.

    Raises:
        AltKVError: The shape is none that vLLM has used, or the order does not fit it.
    """
    axes = _axes(shape)
    try:
        dims = [operator.index(dim) for dim in stride_order]
    except TypeError:
        dims = []
    if sorted(dims) != list(range(len(axes))):
        raise AltKVError(
            f"the stride order {tuple(stride_order)} does not fit the shape {axes}: "
            f"it must hold each of 0 to {len(axes) - 1} once"
        )
    name = "".join(axes[dim] for dim in dims)
    Layout.parse(name)
    return name


def stride_order_of(layout: str, shape: Sequence[str | int]) -> tuple[int, ...]:
    """Return the stride order that gives the logical `shape` this layout: the inverse.

    Raises:
        AltKVError: The layout or the shape is unknown, or no order of that shape has that layout.
    """
    axes = _axes(shape)
    parsed = Layout.parse(layout)
    order = parsed.orders[0]
    if "K" not in axes:
        order = order.replace("KD", "C") if "H" in axes else order.replace("HKD", "D")
    if "L" not in axes:
        order = order.removeprefix("L")
    if parsed.name in PACKED or sorted(order) != sorted(axes):
        raise AltKVError(
            f"no stride order gives the shape {axes} the layout {layout}: "
            f"use a shape with the axes {order}"
        )
    return tuple(axes.index(letter) for letter in order)


def _axes(shape: Sequence[str | int]) -> str:
    axes = "".join("K" if str(dim) == "2" else str(dim).upper() for dim in shape)
    if axes.removeprefix("L") not in SHAPES:
        raise AltKVError(
            f"unknown logical shape {tuple(shape)}: name its dimensions as one of "
            f"{', '.join(SHAPES)}, with a leading L for a cross-layer cache"
        )
    return axes
