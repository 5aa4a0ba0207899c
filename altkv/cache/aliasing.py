"""Caches that lie in the same memory, and which of their blocks then collide.

vLLM's groups share one buffer, and a cache may be resharded into itself. Both are safe as long as
no block that is written has bytes of another block that the same call uses.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from altkv.cache.indices import HostIndices
from altkv.cache.tables import Tables
from altkv.core.layout.footprint import Footprint, pairs_in_reach, shares_bytes
from altkv.errors import AltKVError

FootprintPair: TypeAlias = tuple[Footprint, Footprint]


class SharedMemory:
    """The memory that two sections have in common."""

    def __init__(self, pairs: Sequence[FootprintPair]) -> None:
        self._pairs = pairs
        self._numbered_alike = all(_numbered_alike(*pair) for pair in pairs)

    def collides(self, first_blocks: set[int], second_blocks: set[int]) -> bool:
        """Return whether some blocks of the first section lie on some blocks of the second."""
        if self._numbered_alike or not (first_blocks and second_blocks):
            return not first_blocks.isdisjoint(second_blocks)
        for first, second in self._pairs:
            first_starts, first_length = _byte_ranges(first, first_blocks)
            second_starts, second_length = _byte_ranges(second, second_blocks)
            # For each range of the second, count the first's that start within reach of it.
            too_early = first_starts.searchsorted(second_starts - first_length, side="right")
            not_too_late = first_starts.searchsorted(second_starts + second_length, side="left")
            if (not_too_late > too_early).any():
                return True
        return False


def find_shared_memory(
    sections: Sequence[Sequence[Footprint]], *, split: int | None = None
) -> dict[tuple[int, int], SharedMemory]:
    """Return what each two sections have in common, by their indices, the lower one first.

    Args:
        sections: The footprints of each section.
        split: If given, sections before this index are compared only with those from it on.
    """
    owners = [index for index, section in enumerate(sections) for _ in section]
    parts = [part for section in sections for part in section]
    shared = defaultdict(list)
    for pair in pairs_in_reach(parts):
        first, second = sorted(pair)
        lower, higher = owners[first], owners[second]
        compared = lower != higher if split is None else lower < split <= higher
        if compared and shares_bytes(parts[first], parts[second]):
            shared[lower, higher].append((parts[first], parts[second]))
    return {indices: SharedMemory(pairs) for indices, pairs in shared.items()}


def check_groups_apart(
    name: str, tables: Tables, shared: Mapping[tuple[int, int], SharedMemory]
) -> None:
    """Refuse tables, called `name`, that would make two sections write the same bytes."""
    used = {index: table.used_blocks() for index, table in tables.items()}
    for (first, second), memory in shared.items():
        if memory.collides(used[first], used[second]):
            raise AltKVError(
                f"groups {tables[first].section.group} and {tables[second].section.group} share "
                f"memory, and {name} gives them blocks that lie on each other: "
                "give each group blocks of its own"
            )


def _numbered_alike(first: Footprint, second: Footprint) -> bool:
    """Whether a block of one has bytes of no block of the other but the one with its number."""
    first_block, first_rest = first.split_first("blocks")
    second_block, second_rest = second.split_first("blocks")
    return (
        first.blocks.stride == second.blocks.stride
        and not shares_bytes(first_block, second_rest)
        and not shares_bytes(second_block, first_rest)
    )


def _byte_ranges(part: Footprint, blocks: set[int]) -> tuple[HostIndices, int]:
    """Return the sorted starts, and the one length, of ranges of bytes that cover `blocks`."""
    starts = part.start + np.fromiter(blocks, np.int64) * part.blocks.stride
    length = 1
    for size, stride in (part.layers, *part.page):
        if stride >= part.blocks.stride > 0:  # other blocks lie between its indices
            starts = np.add.outer(starts, np.arange(size) * stride).ravel()
        else:
            length += (size - 1) * stride
    return np.sort(starts), length
