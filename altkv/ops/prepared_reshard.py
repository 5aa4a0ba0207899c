"""What `reshard` works out once for two torch caches. Doing so at each call would idle a GPU."""

import operator
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from altkv.backends import Kernels, Move
from altkv.cache.aliasing import find_shared_memory
from altkv.cache.base import SectionedCache
from altkv.cache.paged import cache_footprints
from altkv.cache.scales import Scales
from altkv.cache.tables import Tables
from altkv.core.plan import Overlap
from altkv.errors import AltKVError
from altkv.ops.checks import common_overlaps


class PreparedReshard:
    """The moves from one cache to another, for as long as their memory and scales stay the same.

    It does not keep either cache alive. It runs on the thread that calls `reshard`.
    """

    def __init__(self, src: Any, dst: Any, backend: Kernels) -> None:
        if src.device != dst.device:
            raise AltKVError(
                f"src is on {src.device} and dst on {dst.device}: reshard works on one device, "
                "so use a Sender and a Receiver"
            )
        self._memory_moves = (src.check_memory(), dst.check_memory())
        self._scales = _scales_of(src, dst)
        self._moves: list[tuple[Overlap, Move]] = []
        read, written = [], []
        for overlap, conversion in common_overlaps(src, dst):
            source = src.held_sections[overlap.match.source]
            target = dst.held_sections[overlap.match.target]
            shard = overlap.shard
            move = backend.reshard(source.select(shard), target.select(shard), conversion)
            self._moves.append((overlap, move))
            read.append(cache_footprints(source, shard))
            written.append(cache_footprints(target, shard))

        # For each section that is read and each that is written, the memory that is in both.
        matches = [overlap.match for overlap, _ in self._moves]
        in_both = find_shared_memory(read + written, split=len(read))
        self._shared = [
            (matches[reader].source, matches[writer - len(read)].target, shared)
            for (reader, writer), shared in in_both.items()
        ]

    def is_current(self, src: SectionedCache, dst: SectionedCache) -> bool:
        """Return whether the caches have the memory and the scales that this was prepared for."""
        if (src.check_memory(), dst.check_memory()) != self._memory_moves:
            return False
        return all(map(operator.is_, _scales_of(src, dst), self._scales))

    def run(self, sources: Tables, targets: Tables, tokens: range) -> None:
        """Copy `tokens`, unless a block that would be written lies on one that is to be read."""
        for source, target, shared in self._shared:
            if shared.collides(sources[source].used_blocks(), targets[target].used_blocks()):
                raise AltKVError(
                    "src and dst are the same memory and their block tables overlap: "
                    "copy into other blocks"
                )
        for overlap, move in self._moves:
            ordinals = overlap.span(tokens)
            if ordinals:
                move(
                    sources[overlap.match.source].slots(overlap.stripes, ordinals),
                    targets[overlap.match.target].slots(overlap.stripes, ordinals),
                )


_ByTarget: TypeAlias = WeakKeyDictionary[SectionedCache, dict[Kernels, PreparedReshard]]
_PREPARED: WeakKeyDictionary[SectionedCache, _ByTarget] = WeakKeyDictionary()  # by source


def prepared_reshard(src: SectionedCache, dst: SectionedCache, backend: Kernels) -> PreparedReshard:
    """Return the moves from `src` to `dst`, preparing them if they are new or out of date."""
    by_target = _PREPARED.get(src)
    if by_target is None:
        by_target = _PREPARED[src] = WeakKeyDictionary()
    by_backend = by_target.get(dst)
    if by_backend is None:
        by_backend = by_target[dst] = {}
    prepared = by_backend.get(backend)
    if prepared is None or not prepared.is_current(src, dst):
        prepared = by_backend[backend] = PreparedReshard(src, dst, backend)
    return prepared


def _scales_of(src: SectionedCache, dst: SectionedCache) -> list[Scales]:
    return [held.scales for cache in (src, dst) for held in cache.held_sections.values()]
