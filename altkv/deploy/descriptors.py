"""What a transfer straight between two live caches would take: a descriptor for each run of bytes
that is contiguous on both sides. Pure Python.

Runs are counted, never listed. They are those of a shuffled pool, in which no two of a request's
blocks are neighbours, and the last block goes whole.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from altkv.core.layout import Axis, Layout, Part
from altkv.core.plan import Overlap
from altkv.core.spec import CacheSpec
from altkv.core.tokens import Stripes, local_range

POOL = 3  # blocks. With more than one, axes on either side of B never look contiguous


class _Dimension(NamedTuple):
    """An axis of what is copied, with its stride on each side."""

    src: int
    dst: int
    size: int


def count_descriptors(overlap: Overlap, sender: int, receiver: int, tokens: range) -> int | None:
    """For one lane of a request. None if the dtypes differ, as a descriptor cannot convert."""
    src, dst = overlap.match.src.spec, overlap.match.dst.spec
    if src.dtype != dst.dtype:
        return None
    total, holders = 0, ((src, sender % src.dcp), (dst, receiver % dst.dcp))
    for ours, theirs, kv in _parts(_dense(src, sender), _dense(dst, receiver)):
        a, b = ours.strides, theirs.strides
        steps = [p.offsets[1] - p.offsets[0] if p.offsets[1:] else 0 for p in (ours, theirs)]
        fixed = [
            *kv,
            _Dimension(steps[0], steps[1], len(overlap.shard.layers)),
            *_dimensions(a.head, b.head, len(overlap.shard.heads)),
            *_dimensions(a.channel, b.channel, a.channel.size),
        ]
        # Where only one side splits its tokens into runs, no stretch is longer than one of those.
        alike = a.token.run == b.token.run
        units = tuple(t.size if alike else t.run or t.size for t in (a.token, b.token))
        for length, count in _stretches(
            holders, units, overlap.stripes, overlap.span(tokens)
        ).items():
            total += count * _runs([*fixed, *_dimensions(a.token, b.token, length)])
    return total


@functools.lru_cache(maxsize=1024)
def _dense(spec: CacheSpec, rank: int) -> tuple[Part, ...]:
    return Layout.parse(spec.layout).dense(spec.shape(POOL, rank))


def _parts(
    src: Sequence[Part], dst: Sequence[Part]
) -> Iterator[tuple[Part, Part, list[_Dimension]]]:
    """K and V as one part wherever they can be, so that a run may pass from one to the other."""
    gaps = [parts[-1].offsets[0] - parts[0].offsets[0] for parts in (src, dst)]
    channels = [parts[0].strides.channel for parts in (src, dst)]
    if len(src) == 2 and all(key.strides == value.strides for key, value in (src, dst)):
        yield src[0], dst[0], [_Dimension(gaps[0], gaps[1], 2)]
    elif all(axis == Axis(gap, 1) for axis, gap in zip(channels, gaps, strict=True)):
        row = Axis(sum(part.strides.channel.size for part in src), 1)  # K's channels and then V's
        ours, theirs = (Part(p.offsets, replace(p.strides, channel=row)) for p in (src[0], dst[0]))
        yield ours, theirs, []
    else:
        yield from ((ours, theirs, []) for ours, theirs in zip(src, dst, strict=True))


def _dimensions(src: Axis, dst: Axis, size: int) -> list[_Dimension]:
    """An axis that either side splits is two dimensions."""
    run = math.gcd(size, src.run, dst.run)
    inner = _Dimension(src.stride, dst.stride, run)
    return [inner, _Dimension(src.offset(run), dst.offset(run), size // run)]


def _runs(dimensions: Sequence[_Dimension]) -> int:
    """Each element starts a run, unless it follows the one before it on both sides."""
    ordered = sorted(dimension for dimension in dimensions if dimension.size > 1)
    runs = outer = math.prod(dimension.size for dimension in ordered)
    src_end = dst_end = 1  # of the dimensions inside this one
    for src, dst, size in ordered:
        outer //= size
        if (src, dst) == (src_end, dst_end):
            runs -= (size - 1) * outer
        src_end, dst_end = src_end + (size - 1) * src, dst_end + (size - 1) * dst
    return runs


@functools.lru_cache(maxsize=256)  # many lanes differ only in their heads and layers
def _stretches(
    holders: tuple[tuple[CacheSpec, int], ...],
    units: tuple[int, ...],
    stripes: Stripes,
    span: range,
) -> Counter[int]:
    """By length, the stretches of tokens that are consecutive within a unit on both sides."""
    runs = [spec.interleave for spec, _ in holders if spec.dcp > 1]
    period = math.lcm(*units, *runs) * math.lcm(*(spec.dcp for spec, _ in holders))
    each = len(stripes.ordinals(range(period)))
    periods, rest = divmod(len(span), each)
    positions = stripes.positions(range(span.start, span.start + each))

    starts: list[int] = []
    ordinal, expected = 0, [-1, -1]  # the slots that would continue the stretch
    while ordinal < each:
        position = positions[ordinal]
        slots = [local_range(spec, rank, range(position)).stop for spec, rank in holders]
        places = list(zip(slots, units, strict=True))
        if slots != expected or any(slot % unit == 0 for slot, unit in places):
            if ordinal >= len(span):
                break
            starts.append(ordinal)
        places += [(position, run) for run in runs]
        step = min(size - index % size for index, size in places)
        ordinal, expected = ordinal + step, [slot + step for slot in slots]
    lengths: Counter[int] = Counter()
    for start, stop in itertools.pairwise([*starts, min(ordinal, each)]):
        lengths[stop - start] += periods + (start < rest)
    return lengths
