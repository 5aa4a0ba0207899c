"""Small sections of recurrent state that travel as one chunk.

A hybrid model has a few sections of state in each of several groups, and most are far too small to
be worth a chunk's fixed cost. A *bundle* holds whole sections one after another, with no gaps. It
has one `Pull`, one extent, one write and one checksum, which is the sum of its members'.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from altkv.cache.indices import HostSlots
from altkv.cache.tables import Tables
from altkv.transfer.protocol.allocator import Extent
from altkv.transfer.protocol.handshake import NegotiatedFormat
from altkv.transfer.protocol.limits import MAX_BUNDLED

REMEMBERED = 64  # bundles, and ways to make them. Most requests to a peer need the same ones


class Move(NamedTuple):
    """What one call of a kernel packs or unpacks: all of a chunk, or a member of a bundle.

    Attributes:
        first: The ordinal of its first token among those that go in its format.
    """

    chunk_format: NegotiatedFormat
    extent: Extent
    slots: HostSlots
    first: int


@dataclass(frozen=True)
class Bundle:
    """To staging and the protocol it is a format of its own, whose one token is all of it."""

    members: tuple[NegotiatedFormat, ...]

    chunk_tokens = 1

    @functools.cached_property
    def token_bytes(self) -> int:
        return sum(map(_state_bytes, self.members))

    @functools.cached_property
    def alignment(self) -> int:
        """Kernels see staging as a run of a member's rows, so each must begin at one of those."""
        return math.lcm(*(member.token_bytes for member in self.members))

    @functools.cached_property
    def on_the_wire(self) -> tuple[tuple[int, int, int], ...]:
        """Its members, as a `Pull` lists them."""
        bands = [one.band_of or range(len(one.overlap.shard.layers)) for one in self.members]
        return tuple(
            (member.number, band.start, band.stop)
            for member, band in zip(self.members, bands, strict=True)
        )

    @property
    def senders(self) -> int:
        return self.members[0].senders

    @property
    def receivers(self) -> int:
        return self.members[0].receivers

    @functools.cached_property
    def is_valid(self) -> bool:
        """Whether the members are aligned, and fit wherever a chunk of full size would."""
        start = 0
        for member in self.members:
            if not member.overlap.match.src.state or start % member.token_bytes:
                return False
            start += _state_bytes(member)
        full_chunk = min(member.chunk_tokens * member.token_bytes for member in self.members)
        return len(self.members) <= MAX_BUNDLED and 2 * max(start, self.alignment) <= full_chunk

    def moves(self, extent: Extent, tables: Tables, *, packing: bool) -> list[Move]:
        """Return each member's move, given the bundle's extent and the request's tables."""
        moves = []
        start = extent.start
        for member in self.members:
            overlap = member.overlap
            table = tables[overlap.match.source if packing else overlap.match.target]
            own = Extent(start, start + _state_bytes(member), member.token_bytes, extent.peer)
            moves.append(Move(member, own, table.slots(overlap.stripes, rows_of(member)), 0))
            start = own.stop
        return moves


ChunkKind: TypeAlias = NegotiatedFormat | Bundle
bundle_of = functools.lru_cache(REMEMBERED)(Bundle)


def bundled(pieces: Sequence[tuple[NegotiatedFormat, range]]) -> list[tuple[ChunkKind, range]]:
    """Return the pieces, with those that are small and whole sections of state in bundles."""
    alone: list[tuple[ChunkKind, range]] = []
    states = []
    for chunk_format, tokens in pieces:
        if chunk_format.overlap.match.src.state and tokens == rows_of(chunk_format):
            states.append(chunk_format)
        else:
            alone.append((chunk_format, tokens))
    return [*alone, *_fill_bundles(tuple(states))]


@functools.lru_cache(REMEMBERED)
def _fill_bundles(states: tuple[NegotiatedFormat, ...]) -> list[tuple[ChunkKind, range]]:
    """Narrower rows mostly divide wider ones, so the widest go first."""
    groups: list[list[NegotiatedFormat]] = []
    for state in sorted(states, key=lambda state: -state.token_bytes):
        group = next((group for group in groups if Bundle((*group, state)).is_valid), None)
        if group:
            group.append(state)
        else:
            groups.append([state])
    return [
        (Bundle((first, *others)), range(1)) if others else (first, rows_of(first))
        for first, *others in groups
    ]


def members_of(chunk_format: ChunkKind, tokens: range) -> list[tuple[NegotiatedFormat, range]]:
    """Return what a chunk holds: the tokens of one format, or each member of a bundle."""
    if isinstance(chunk_format, Bundle):
        return [(member, rows_of(member)) for member in chunk_format.members]
    return [(chunk_format, tokens)]


def rows_of(state: NegotiatedFormat) -> range:
    """Return all the rows of a section of state."""
    return range(state.overlap.match.src.spec.block_size)


def _state_bytes(state: NegotiatedFormat) -> int:
    return state.overlap.match.src.spec.block_size * state.token_bytes
