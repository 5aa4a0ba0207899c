"""Who holds which bytes of a rank's staging."""

import bisect
from collections import Counter
from typing import NamedTuple

from altkv.core.chunks import CHUNKS
from altkv.core.validate import cdiv


class Extent(NamedTuple):
    """Bytes of staging for one chunk. But for a bundle, `start` is a multiple of `token_bytes`."""

    start: int
    stop: int
    token_bytes: int
    peer: int

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    @property
    def tokens(self) -> range:
        """Its place in the staging, when all of that is seen as one long chunk."""
        return range(self.start // self.token_bytes, self.stop // self.token_bytes)


class StagingAllocator:
    """Shares a rank's staging among its peers. Only the transfer thread allocates.

    A chunk uses at most a quarter of the staging, so that three can be in flight: one being packed,
    one in transit and one being unpacked. No engine may take more than three quarters of the space
    that others are not using. A peer that hangs therefore cannot block the others, which carry on
    with shorter chunks.

    Attributes:
        used: Bytes that are taken now.
        peak: The most that have been taken, since whoever reads this last reset it.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.used = 0
        self.peak = 0
        self._extents: list[Extent] = []  # in order
        self._held: Counter[int] = Counter()  # bytes, by peer

    def take(
        self,
        peer: int,
        wanted: int,
        *,
        token_bytes: int,
        chunk_tokens: int,
        ranks: int,
        alignment: int = 0,
    ) -> Extent | None:
        """Return an extent for up to `wanted` tokens, or None if the peer must wait.

        Args:
            chunk_tokens: The most tokens in a chunk.
            ranks: How many ranks of the peer's engine this rank exchanges chunks with.
            alignment: What the extent's start is a multiple of, if not of `token_bytes`.
        """
        held = self._held[peer]
        left_by_others = self.size - self.used + held
        room = left_by_others * (CHUNKS - 1) // CHUNKS // ranks - held
        # Lengths only ever halve, as the Pallas kernels compile for each. A peer with a chunk in
        # flight does better to wait for that than to take a very short one.
        shortest = max(1, chunk_tokens // 2) if held else 1
        longest = chunk_tokens
        while longest >= shortest:
            size = min(wanted, longest) * token_bytes
            allowed = size <= room or (size == token_bytes and not held)
            start = self._find_gap(size, alignment or token_bytes) if allowed else None
            if start is not None:
                return self._add(Extent(start, start + size, token_bytes, peer))
            longest //= 2
        return None

    def give_back(self, extent: Extent) -> None:
        self._extents.remove(extent)
        self.used -= extent.nbytes
        self._held[extent.peer] -= extent.nbytes
        if not self._held[extent.peer]:
            del self._held[extent.peer]

    def _add(self, extent: Extent) -> Extent:
        bisect.insort(self._extents, extent)
        self._held[extent.peer] += extent.nbytes
        self.used += extent.nbytes
        self.peak = max(self.peak, self.used)
        return extent

    def _find_gap(self, size: int, alignment: int) -> int | None:
        start = 0
        for extent in self._extents:
            if start + size <= extent.start:
                break
            start = cdiv(extent.stop, alignment) * alignment
        return start if start + size <= self.size else None
