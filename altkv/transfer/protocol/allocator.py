"""Who holds which bytes of a rank's staging. It does no I/O.

An engine's ranks together may hold three quarters of what the other peers leave. So one engine
alone has three full chunks in flight, several share the pool about evenly, and however long some
sit on their slots, there is room for the rest, in shorter chunks.
"""

import bisect
from collections import Counter
from typing import NamedTuple

from altkv.core.chunks import CHUNKS


class Extent(NamedTuple):
    """A place for some tokens of one wire format."""

    start: int  # in bytes, a multiple of `token_bytes`
    stop: int
    token_bytes: int
    peer: int

    @property
    def tokens(self) -> range:
        """Its place in the pool, when that is seen as one long chunk."""
        return range(self.start // self.token_bytes, self.stop // self.token_bytes)


class StagingAllocator:
    def __init__(self, size: int) -> None:
        self.size, self.used, self.peak = size, 0, 0
        self._slots: list[Extent] = []  # in order
        self._held: Counter[int] = Counter()  # bytes, by peer

    def take(
        self, peer: int, wanted: int, *, token_bytes: int, chunk_tokens: int, ranks: int
    ) -> Extent | None:
        """A slot for up to `wanted` tokens, or None if the peer must wait.

        Args:
            ranks: How many ranks of the peer's engine this rank exchanges chunks with.
        """
        held = self._held[peer]
        room = (self.size - self.used + held) * (CHUNKS - 1) // CHUNKS // ranks - held
        # Lengths only ever halve, as the Pallas kernels compile for each. A peer with a chunk in
        # flight does better to wait for that than to take a very short one.
        longest = chunk_tokens
        while longest >= (max(1, chunk_tokens // 2) if held else 1):
            size = min(wanted, longest) * token_bytes
            allowed = size <= room or (size == token_bytes and not held)
            if allowed and (start := self._gap(size, token_bytes)) is not None:
                bisect.insort(self._slots, slot := Extent(start, start + size, token_bytes, peer))
                self._held[peer] += size
                self.used += size
                self.peak = max(self.peak, self.used)
                return slot
            longest //= 2
        return None

    def give_back(self, slot: Extent) -> None:
        self._slots.remove(slot)
        self.used -= slot.stop - slot.start
        self._held -= {slot.peer: slot.stop - slot.start}

    def _gap(self, size: int, alignment: int) -> int | None:
        start = 0
        for slot in self._slots:
            if start + size <= slot.start:
                break
            start = -(-slot.stop // alignment) * alignment
        return start if start + size <= self.size else None
