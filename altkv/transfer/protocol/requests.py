"""A receiver's request, and the slots of the cache that it writes."""

import threading
from collections import deque
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from altkv.cache.indices import HostSlots
from altkv.cache.tables import Place, Tables
from altkv.core.identity import Identity
from altkv.core.spec import Shard
from altkv.errors import AltKVError
from altkv.transfer.protocol.bands import Remainder
from altkv.transfer.protocol.bundles import ChunkKind
from altkv.transfer.protocol.claims import Claim
from altkv.transfer.protocol.handshake import NegotiatedFormat
from altkv.transfer.protocol.messages import Watermarks
from altkv.transfer.protocol.peers import RemoteSender

if TYPE_CHECKING:
    from altkv.transfer.protocol.grants import Grant


@dataclass(eq=False)
class Request:
    """One call of `receive`, until its future ends.

    Attributes:
        peers: Every rank of the sending engine.
        number: Its name in messages, once every peer has welcomed this rank.
        sources: The peers that it takes something from, each with the formats that it takes.
        unready: The sources that have not answered the `Open`.
        watermarks: The latest from each source that has.
        ending: The sources whose rest is about to be final.
        unpublished: What each of those sources has yet to make final.
        unasked: What may be pulled from each source and has not been, as the formats count tokens.
        padded: The sections whose last block is zeroed by the kernels that unpack into it.
        unfilled: What else is still to be zeroed.
        reserved: The slots, by section, that it holds in a `WriteGuard`.
        early_grant: The chunk that was pulled along with the `Open`, until the `Ready`.
        bytes_ahead: What it may pull from each source before that is final.
        granted: How many of its chunks hold staging.
        unpacking: How many kernels are to write its blocks.
    """

    claim: Claim
    digest: Identity
    tokens: range
    tables: Tables
    future: Future[int]
    peers: Sequence[RemoteSender] = ()
    number: int | None = None
    sources: dict[RemoteSender, list[NegotiatedFormat]] = field(default_factory=dict)
    unready: set[RemoteSender] = field(default_factory=set)
    watermarks: dict[RemoteSender, Watermarks] = field(default_factory=dict)
    ending: set[RemoteSender] = field(default_factory=set)
    unpublished: dict[RemoteSender, list[Remainder]] = field(default_factory=dict)
    unasked: dict[RemoteSender, deque[tuple[ChunkKind, range]]] = field(default_factory=dict)
    padded: Collection[int] = ()
    unfilled: Sequence[Place] = ()
    reserved: list[tuple[int, HostSlots]] = field(default_factory=list)
    early_grant: "Grant | None" = None
    bytes_ahead: dict[RemoteSender, int] = field(default_factory=dict)
    granted: int = 0
    unpacking: int = 0
    nbytes: int = 0
    error: AltKVError | None = None

    def needs_more_from(self, peer: RemoteSender) -> bool:
        """Return whether the peer has more to give than the chunks that it has been asked for."""
        return peer in self.unready or peer in self.unpublished or peer in self.unasked

    def is_waiting(self) -> bool:
        """Return whether any answer or chunk is still to come."""
        outstanding = self.unready or self.unpublished or self.unasked or self.granted
        return self.number is None or bool(outstanding)


def padded_sections(request: Request) -> set[int]:
    """Return the sections with a partial last block, all of which the last token's chunks reach."""
    padded = {number for number, table in request.tables.items() if table.tail}
    reached = set()
    for formats in request.sources.values():
        for chunk_format in formats:
            overlap = chunk_format.overlap
            number = overlap.match.target
            span = overlap.span(request.tokens)
            adjoins = bool(span) and span.stop == request.tables[number].tail.tokens.start
            reached.add(number)
            if overlap.stripes.period > 1 or not adjoins:
                padded.discard(number)
    return {n for n in padded & reached if not request.tables[n].section.spec.draft_layers}


def unfilled_places(request: Request, rank: int, *, with_tails: bool) -> list[Place]:
    """Return the parts of a request's blocks that no chunk fills.

    They would keep an earlier request's bytes, so they are zeroed: a draft layer that no sender
    has, a window's first tokens if the sender has dropped them, and `with_tails`, the rest of the
    last block where that is not `padded`.
    """
    overlaps = [each.overlap for formats in request.sources.values() for each in formats]
    places = []
    for number, table in request.tables.items():
        spec = table.section.spec
        if with_tails and table.tail and number not in request.padded:
            places.append(Place(number, table.tail, spec.holding(rank)))
        if spec.draft_layers:
            held = spec.holding(rank)
            arriving = {name for overlap in overlaps for name in overlap.shard.layers}
            missing = tuple(name for name in held.layers if name not in arriving)
            if missing:
                places.append(Place(number, table.held, Shard(missing, held.heads)))
    for overlap in overlaps:
        if overlap.match.src.retention.drops_tokens:
            table = request.tables[overlap.match.target]
            needed = overlap.stripes.ordinals(table.section.retention.live(request.tokens))
            dropped = range(needed.start, overlap.span(request.tokens).start)
            slots = table.slots(overlap.stripes, dropped)
            places.append(Place(overlap.match.target, slots, overlap.shard))
    return [place for place in places if place.slots]


class WriteGuard:
    """Keeps two unfinished requests from writing the same slot. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._taken: dict[int, npt.NDArray[np.bool_]] = {}  # by section: [block, token]
        self._holders: set[Request] = set()
        self._unmarked: Request | None = None  # a lone holder, which has no other to collide with

    def reserve(self, request: Request, wanted: Sequence[tuple[int, HostSlots]]) -> None:
        """Add slots, each with its section's number, to those that `request` holds.

        Raises:
            AltKVError: Another request holds one of them. `release` must still be called.
        """
        with self._lock:
            if not self._holders:
                self._unmarked = request
            self._holders.add(request)
            if self._unmarked is request:
                request.reserved += wanted
                return
            if self._unmarked:
                for section, slots in self._unmarked.reserved:
                    self._mark(section, slots, taken=True)
                self._unmarked = None
            for section, slots in wanted:
                self._mark(section, slots, taken=True)
                request.reserved.append((section, slots))

    def release(self, request: Request) -> None:
        """Give up all that `request` holds."""
        with self._lock:
            self._holders.discard(request)
            if self._unmarked is request:
                self._unmarked = None
            else:
                for section, slots in request.reserved:
                    self._mark(section, slots, taken=False)
            request.reserved.clear()

    def _mark(self, section: int, slots: HostSlots, *, taken: bool) -> None:
        if not slots:
            return
        blocks = slots.blocks[slots.used]
        try:
            rows = self._taken[section][blocks]
        except (KeyError, IndexError):
            rows = self._grow(section, 2 * int(blocks.max()) + 1, slots.block_size)[blocks]
        marks = rows.reshape(-1)[slots.skipped : slots.skipped + len(slots)]
        if taken and np.count_nonzero(marks):
            block = blocks[(slots.skipped + marks.argmax()) // slots.block_size]
            raise AltKVError(
                f"another receive is still writing the same slots of block {block}: "
                "wait for its future before using its blocks again"
            )
        marks[:] = taken
        self._taken[section][blocks] = rows

    def _grow(self, section: int, num_blocks: int, block_size: int) -> npt.NDArray[np.bool_]:
        grown = np.zeros((num_blocks, block_size), np.bool_)
        if section in self._taken:
            grown[: len(self._taken[section])] = self._taken[section]
        self._taken[section] = grown
        return grown
