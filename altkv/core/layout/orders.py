"""Layouts as axis orders, their names, and the strides of a dense cache in each."""

import functools
import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

from altkv.core.layout.strides import Axis, Part, Strides
from altkv.core.validate import cdiv, check_type, folded, suggest
from altkv.errors import AltKVError

AXES = "LBHNKD"
VLLM_LAYOUTS = ("LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")
# What a misspelt layout is compared with.
COMMON_NAMES = ("HND", "NHD", *VLLM_LAYOUTS, "LKBNHD", "LKBHND", "LBKNHD", "LBKHND")

ALIASES = {
    "HND": "LBHNC",
    "NHD": "LBNHC",
    # An MLA latent is one head of one part.
    "BND": "LBNHC",
    "LBND": "LBNHC",
    "BLND": "BLNHC",
}

RUN_BYTES = 16


class Shape(NamedTuple):
    """The sizes of one rank's cache."""

    layers: int
    blocks: int
    heads: int
    block_size: int
    widths: tuple[int, ...]  # elements in a row of each part: K and V, a latent, or their planes
    itemsize: int

    @property
    def elements(self) -> int:
        """How many values it holds, not counting padding."""
        return self.layers * self.blocks * self.heads * self.block_size * sum(self.widths)


@dataclass(frozen=True)
class Layout:
    """The order of the axes in memory, outermost first, for each part of a page.

    The two orders agree up to the K axis, and a page of one part takes the first. In a planar
    format the K axis steps over planes. An N or a D that appears twice is split, and its inner half
    is `RUN_BYTES` long.
    """

    name: str
    orders: tuple[str, str]
    row_multiple: int = 0  # every row is padded to the first multiple of this that holds the widest
    word_bytes: int = 0  # heads are padded until one channel of their K and V fills whole words

    @staticmethod
    def parse(text: str) -> "Layout":
        """Read an order or a name. An order with no L describes layers that follow one another.

        Raises:
            AltKVError: It is neither.
        """
        check_type("layout", text, str, "a string such as 'HND' or 'LKBNHD'")
        return _parse(text)

    @property
    def separates_kv(self) -> bool:
        """Whether a layer's keys and values are separate regions, not interleaved by block."""
        order = self.orders[0]
        return order.index("K") < order.index("B")

    @property
    def contiguous_heads(self) -> bool:
        """Whether one head's keys for one block are in one piece, with no other head between."""
        return all(
            min(order.index("N"), order.index("D")) > max(map(order.index, "LBH"))
            for order in self.orders
        )

    def extent(self, shape: Shape) -> int:
        """Return the elements that `dense` takes, with any padding that is part of the layout."""
        return self.padded(shape).elements

    def padded(self, shape: Shape) -> Shape:
        """Return the sizes that `shape` takes up in memory."""
        if self.row_multiple:
            width = cdiv(max(shape.widths), self.row_multiple) * self.row_multiple
            shape = shape._replace(widths=(width,) * len(shape.widths))
        heads_in_word = self.word_bytes // (2 * shape.itemsize)
        if len(shape.widths) == 2 and heads_in_word:
            shape = shape._replace(heads=cdiv(shape.heads, heads_in_word) * heads_in_word)
        return shape

    def page_shapes(self, shape: Shape) -> list[tuple[int, ...]]:
        """Of a packed layout, return the shape of a block in each of a layer's tensors."""
        room = self.padded(shape)
        run = RUN_BYTES // shape.itemsize
        if not self.separates_kv:
            packing = self.word_bytes // shape.itemsize if len(shape.widths) == 2 else 1
            words = room.heads * len(room.widths) // packing
            return [(room.block_size, words, packing, room.widths[0])]
        shapes = []
        for order, width in zip(self.orders, room.widths, strict=False):
            sizes = {"H": room.heads, "N": room.block_size, "D": width}
            *outer_axes, inner_axis = list(order.partition("B")[2])
            inner_size = sizes[inner_axis]
            if inner_axis in outer_axes:  # it is split, and its outer half counts the runs
                sizes[inner_axis] //= run
                inner_size = run
            shapes.append((*(sizes[axis] for axis in outer_axes), inner_size))
        return shapes

    def dense(self, shape: Shape) -> tuple[Part, ...]:
        """Lay out the parts from element 0, in `extent(shape)` elements.

        Raises:
            AltKVError: This layout cannot hold those sizes.
        """
        outer = self.orders[0].partition("K")[0]
        room = self.padded(shape)
        if "D" in outer and shape.widths[0] != shape.widths[-1]:
            raise AltKVError(
                f"layout {self.name} interleaves K and V by channel, so they cannot have "
                f"{shape.widths[0]} and {shape.widths[1]} channels: put K before D"
            )
        sizes = {"L": shape.layers, "B": shape.blocks, "H": room.heads, "N": shape.block_size}
        run = RUN_BYTES // shape.itemsize

        # The axes inside K belong to one part each. Those outside step over both parts at once.
        insides = []
        starts = []
        end = 0
        for order, width in zip(itertools.cycle(self.orders), room.widths):
            axes, extent = self._nest(order.partition("K")[2], sizes | {"D": width}, run, 1)
            insides.append(axes)
            starts.append(end)
            end += extent
        outside, _ = self._nest(outer, sizes | {"D": room.widths[0]}, run, end)

        parts = []
        for inside, start, width in zip(insides, starts, shape.widths, strict=True):
            axes = inside | outside
            offsets = tuple(start + axes["L"].offset(layer) for layer in range(shape.layers))
            head = replace(axes["H"], size=shape.heads)
            channel = replace(axes["D"], size=width)
            parts.append(Part(offsets, Strides(axes["B"].stride, axes["N"], head, channel)))
        return tuple(parts)

    def _nest(
        self, order: str, sizes: dict[str, int], run: int, stride: int
    ) -> tuple[dict[str, Axis], int]:
        """Nest the axes of `order` around `stride` elements; return them and their extent."""
        axes: dict[str, Axis] = {}
        for letter in reversed(order):
            size = sizes[letter]
            if letter in axes:  # the outer half of a split axis
                axes[letter] = Axis(size, axes[letter].stride, run, stride)
                stride *= size // run
            elif order.count(letter) == 1:
                axes[letter] = Axis(size, stride)
                stride *= size
            elif size % run:
                raise AltKVError(
                    f"layout {self.name} stores {'channels' if letter == 'D' else 'tokens'} in "
                    f"runs of {RUN_BYTES} bytes, so {'a head' if letter == 'D' else 'a block'} "
                    f"must have a multiple of {run}, not {size}"
                )
            else:  # the inner half
                axes[letter] = Axis(run, stride)
                stride *= run
        return axes, stride


PACKED = {
    layout.name: layout
    for layout in (
        Layout("rocm", ("LKBHDND", "LKBHDN")),
        Layout("rocm-shuffle", ("LKBHDND", "LKBHNDN")),
        Layout("tpu", ("LBNHKD", "LBNHKD"), row_multiple=128, word_bytes=4),
    )
}


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Layout:
    name = folded(text).upper()
    for layout in PACKED.values():
        if folded(layout.name).upper() == name:
            return layout
    order = ALIASES.get(name, name).replace("C", "KD")
    if "L" not in order:
        order = "L" + order
    if sorted(order) != sorted(AXES):
        problem = f"unknown layout {text!r:.80}" if name else "no layout is declared"
        raise AltKVError(
            f"{problem}: give HND, NHD, {', '.join(PACKED)}, or the axes outermost first, "
            "such as LKBNHD (L layer, B block, H head, N token in block, K key/value, D channel; "
            f"C is short for KD){suggest(text, [*COMMON_NAMES, *PACKED])}"
        )
    return Layout(order.replace("KD", "C"), (order, order))
