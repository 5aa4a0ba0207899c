"""A request that is published a part at a time: what is final, and what may be pulled of it.

A *watermark* says how far one layer of one chunk format is final, as that format counts tokens. A
*band* is a run of a format's layers, which travels in chunks of its own.
"""

import itertools
from collections.abc import Mapping, Sequence

from altkv.transfer.protocol.bundles import ChunkKind, members_of
from altkv.transfer.protocol.handshake import NegotiatedFormat
from altkv.transfer.protocol.messages import Watermarks


def watermarks(
    chunk_format: NegotiatedFormat, published: Mapping[str, int], num_tokens: int
) -> list[int]:
    """Return the watermark of each of a format's layers, given how far each is `published`."""
    overlap = chunk_format.overlap
    retention = overlap.match.src.retention
    stops = [published.get(name, 0) for name in overlap.shard.layers]
    marks = {
        stop: overlap.stripes.ordinals(retention.final(stop, num_tokens)).stop
        for stop in set(stops)
    }
    return [marks[stop] for stop in stops]


def is_final(chunk_format: ChunkKind, tokens: range, watermarks: Watermarks) -> bool:
    """Return whether all of a chunk lies below the watermarks."""
    if watermarks is None:
        return True
    for member, rows in members_of(chunk_format, tokens):
        marks = watermarks[member.number]
        if min(marks[layer] for layer in member.band_of or range(len(marks))) < rows.stop:
            return False
    return True


class Remainder:
    """What a request has yet to take of one chunk format."""

    def __init__(self, chunk_format: NegotiatedFormat, span: range) -> None:
        self.chunk_format = chunk_format
        self._stop = span.stop
        self._starts = [span.start] * len(chunk_format.overlap.shard.layers)  # by layer

    def __bool__(self) -> bool:
        return min(self._starts) < self._stop

    @property
    def nbytes(self) -> int:
        layer_bytes = self.chunk_format.token_bytes // len(self._starts)
        return layer_bytes * sum(max(0, self._stop - start) for start in self._starts)

    def take(self, marks: Sequence[int] | None) -> list[tuple[NegotiatedFormat, range]]:
        """Remove what is below the watermarks, or with None everything, and return it in bands.

        Neighbouring layers that have the same tokens to give make one band.
        """
        stops = [self._stop] * len(self._starts)
        if marks is not None:
            pairs = zip(self._starts, marks, strict=True)
            stops = [max(start, min(mark, self._stop)) for start, mark in pairs]
        pieces = []
        first = 0
        for (start, stop), alike in itertools.groupby(zip(self._starts, stops, strict=True)):
            layers = range(first, first + len(list(alike)))
            if start < stop:
                pieces.append((self.chunk_format.band(layers), range(start, stop)))
            first = layers.stop
        self._starts = stops
        return pieces
