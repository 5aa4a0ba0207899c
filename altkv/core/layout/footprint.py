"""Which bytes a strided array takes up, and whether two such arrays have a byte in common."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from altkv.core.layout.strides import Strides
from altkv.core.validate import cdiv

# Views of one tensor are told apart in tens of steps. Past this many, they are taken to overlap.
MAX_SEARCH_STEPS = 100_000


class ByteAxis(NamedTuple):
    size: int
    stride: int  # in bytes


class Footprint(NamedTuple):
    """The bytes of one part of some evenly spaced layers.

    Attributes:
        start: The address of the first byte.
        layers: The layers.
        blocks: The blocks, as a block table counts them.
        page: The dimensions within one block of one layer, down to single bytes.
    """

    start: int
    layers: ByteAxis
    blocks: ByteAxis
    page: tuple[ByteAxis, ...]

    @property
    def dimensions(self) -> tuple[ByteAxis, ...]:
        return self.layers, self.blocks, *self.page

    @property
    def stop(self) -> int:
        """The address after the last byte."""
        return self.start + 1 + sum((size - 1) * stride for size, stride in self.dimensions)

    def split_first(self, field: str) -> tuple["Footprint", "Footprint"]:
        """Return the first of its `"layers"` or `"blocks"`, and the rest, which may be none."""
        size, stride = getattr(self, field)
        first = self._replace(**{field: ByteAxis(1, stride)})  # type: ignore[arg-type]
        rest = self._replace(**{field: ByteAxis(size - 1, stride)})  # type: ignore[arg-type]
        return first, rest._replace(start=self.start + stride)


def footprints(
    starts: Iterable[int], strides: Strides, *, itemsize: int, num_blocks: int, block_size: int
) -> list[Footprint]:
    """Describe one part of a cache in as few footprints as its layers' spacing allows.

    Args:
        starts: The address of each layer.
        strides: Those of the part, in elements of `itemsize` bytes.
        num_blocks, block_size: As a block table counts them: a block may be several in memory.
    """
    kernel_blocks = block_size // strides.token.size
    in_elements = [
        (kernel_blocks, strides.block),
        *strides.token.dimensions,
        *strides.head.dimensions,
        *strides.channel.dimensions,
    ]
    page = [ByteAxis(size, stride * itemsize) for size, stride in in_elements if size > 1]
    blocks = ByteAxis(num_blocks, kernel_blocks * strides.block * itemsize)
    return [
        Footprint(start, layers, blocks, (*page, ByteAxis(itemsize, 1)))
        for start, layers in _even_runs(sorted(starts))
    ]


def shares_bytes(first: Footprint, second: Footprint) -> bool:
    """Return whether a byte is in both. It is exact, short of `MAX_SEARCH_STEPS`."""
    dimensions = (*first.dimensions, *second.dimensions)
    if any(size == 0 for size, _ in dimensions):
        return False
    # Step forward from one's first byte, and backward from the other's last. They meet if steps
    # along the dimensions of both add up to the distance between those two bytes.
    most_steps: Counter[int] = Counter()
    for size, stride in dimensions:
        if stride:
            most_steps[stride] += size - 1
    strides = sorted(most_steps, reverse=True)
    reach = [sum(s * most_steps[s] for s in strides[level + 1 :]) for level in range(len(strides))]

    pending: list[tuple[int, int]] = [(0, second.stop - 1 - first.start)]
    budget = MAX_SEARCH_STEPS
    while pending:
        level, distance = pending.pop()
        if distance == 0:
            return True
        stride = strides[level]
        fewest = max(0, cdiv(distance - reach[level], stride))
        counts = range(fewest, min(most_steps[stride], distance // stride) + 1)
        budget -= len(counts)
        if budget < 0:
            return True
        pending.extend((level + 1, distance - count * stride) for count in counts)
    return False


def any_share_bytes(parts: Sequence[Footprint]) -> bool:
    """Return whether any two layers or parts among these have a byte in common."""
    if any(shares_bytes(*part.split_first("layers")) for part in parts):
        return True
    return any(shares_bytes(parts[i], parts[j]) for i, j in pairs_in_reach(parts))


def pairs_in_reach(parts: Sequence[Footprint]) -> Iterator[tuple[int, int]]:
    """Yield the indices of each two footprints of which one starts before the other has ended."""
    unfinished: list[tuple[int, int]] = []  # the index and the stop of each
    for index in sorted(range(len(parts)), key=lambda index: parts[index].start):
        unfinished = [(other, stop) for other, stop in unfinished if stop > parts[index].start]
        for other, _ in unfinished:
            yield other, index
        unfinished.append((index, parts[index].stop))


def _even_runs(addresses: Sequence[int]) -> Iterator[tuple[int, ByteAxis]]:
    """Cut sorted addresses into evenly spaced runs, and yield where each starts and its shape."""
    first = 0
    while first < len(addresses):
        stop = min(first + 2, len(addresses))
        spacing = addresses[stop - 1] - addresses[first]
        while stop < len(addresses) and addresses[stop] - addresses[stop - 1] == spacing:
            stop += 1
        yield addresses[first], ByteAxis(stop - first, spacing)
        first = stop
