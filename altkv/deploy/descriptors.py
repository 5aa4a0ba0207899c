"""Count the descriptors that a transfer straight between two live caches would take.

It would need one for each run of bytes that is contiguous on both sides.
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
    """Return the descriptors for a request's `tokens` in the overlap of two ranks.

    If the dtypes differ it is None, as a descriptor cannot convert.
    """
    src, dst = overlap.match.src.spec, overlap.match.dst.spec
    if src.dtype != dst.dtype:
        return None
    holders = ((src, sender % src.dcp), (dst, receiver % dst.dcp))
    total = 0
    parts = list(_parts(_dense(src, sender), _dense(dst, receiver)))
    for src_part, dst_part, key_and_value in parts:
        src_axes, dst_axes = src_part.strides, dst_part.strides
        within_token = [
            *key_and_value,
            _Dimension(_layer_stride(src_part), _layer_stride(dst_part), len(overlap.shard.layers)),
            *_dimensions(src_axes.head, dst_axes.head, len(overlap.shard.heads)),
            *_dimensions(src_axes.channel, dst_axes.channel, src_axes.channel.size),
        ]
        # Where only one side splits its tokens into runs, no stretch is longer than one of those.
        token_axes = src_axes.token, dst_axes.token
        alike = src_axes.token.run == dst_axes.token.run
        units = tuple(axis.size if alike else axis.run or axis.size for axis in token_axes)
        stretches = _stretches(holders, units, overlap.stripes, overlap.span(tokens))
        for length, count in stretches.items():
            total += count * _runs([*within_token, *_dimensions(*token_axes, length)])
    if len(parts) > 1 and src.heads(sender) == dst.heads(receiver) and len(set(units)) == 1:
        total -= stretches[units[0]] * _joins(src, dst, len(parts), len(overlap.shard.layers))
    return total


def _joins(src: CacheSpec, dst: CacheSpec, parts: int, layers: int) -> int:
    """How often a run passes from one part to the next, in a block that both sides hold whole."""
    outer_axes = {spec.layout[:3] for spec in (src, dst)}
    if outer_axes == {"BLK"}:
        return parts * layers - 1
    return (parts - 1) * layers if outer_axes <= {"LBK", "BLK"} else 0


def _layer_stride(part: Part) -> int:
    return part.offsets[1] - part.offsets[0] if len(part.offsets) > 1 else 0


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
        src_rows = Part(src[0].offsets, replace(src[0].strides, channel=row))
        dst_rows = Part(dst[0].offsets, replace(dst[0].strides, channel=row))
        yield src_rows, dst_rows, []
    else:
        for src_part, dst_part in zip(src, dst, strict=True):
            yield src_part, dst_part, []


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
        src_end += (size - 1) * src
        dst_end += (size - 1) * dst
    return runs


@functools.lru_cache(maxsize=256)  # many overlaps differ only in their heads and layers
def _stretches(
    holders: tuple[tuple[CacheSpec, int], ...],
    units: tuple[int, ...],
    stripes: Stripes,
    span: range,
) -> Counter[int]:
    """Count by length the stretches of tokens that are consecutive within a unit on both sides.

    The pattern repeats, so only one period of it is walked.

    Args:
        holders: Each side's spec, and its rank's place among those that deal out the tokens.
        units: The slots of each side's block, or of a run within it.
        stripes: The tokens that both ranks hold.
        span: Which of those move, by their ordinals.
    """
    runs = [spec.interleave for spec, _ in holders if spec.dcp > 1]
    period = math.lcm(*units, *runs) * math.lcm(*(spec.dcp for spec, _ in holders))
    each = len(stripes.ordinals(range(period)))
    periods, rest = divmod(len(span), each)
    positions = stripes.positions(range(span.start, span.start + each))

    starts: list[int] = []
    ordinal = 0
    expected = [-1, -1]  # the slots that would continue the stretch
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
        ordinal += step
        expected = [slot + step for slot in slots]
    lengths: Counter[int] = Counter()
    for start, stop in itertools.pairwise([*starts, min(ordinal, each)]):
        lengths[stop - start] += periods + 1 if start < rest else periods
    return lengths
