"""Which token positions a rank holds: under DCP, and within a sliding window. Pure Python."""

import bisect
import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, overload

from altkv.core.groups import Section
from altkv.core.spec import CacheSpec
from altkv.errors import AltKVError

MAX_PERIOD = 1 << 20


@dataclass(frozen=True)
class Stripes:
    """The positions that leave one of `offsets` modulo `period`. Each has an ordinal among them."""

    period: int = 1
    offsets: tuple[int, ...] = (0,)

    def ordinals(self, tokens: range) -> range:
        return range(self._before(tokens.start), self._before(tokens.stop))

    def positions(self, ordinals: range) -> Sequence[int]:
        return ordinals if self.period == 1 else _Positions(self, ordinals)

    def _before(self, position: int) -> int:
        whole, rest = divmod(position, self.period)
        return whole * len(self.offsets) + bisect.bisect_left(self.offsets, rest)


@dataclass(frozen=True)
class _Positions(Sequence[int]):
    stripes: Stripes
    ordinals: range

    def __len__(self) -> int:
        return len(self.ordinals)

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[int]: ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _Positions(self.stripes, self.ordinals[index])
        whole, rest = divmod(self.ordinals[index], len(self.stripes.offsets))
        return whole * self.stripes.period + self.stripes.offsets[rest]


def common_stripes(src: CacheSpec, sender: int, dst: CacheSpec, receiver: int) -> Stripes | None:
    """The positions that both ranks hold, if there are any."""
    deals = [(spec.dcp, spec.interleave if spec.dcp > 1 else 1) for spec in (src, dst)]
    return _deal(*deals).get((sender % src.dcp, receiver % dst.dcp))


@functools.lru_cache(maxsize=16)
def _deal(*deals: tuple[int, int]) -> dict[tuple[int, ...], Stripes]:
    period = math.lcm(*(ranks * run for ranks, run in deals))
    if period > MAX_PERIOD:
        raise AltKVError(
            f"with (dcp, interleave) of {deals[0]} and {deals[1]}, the pattern repeats only after "
            f"{period} tokens, and the limit is {MAX_PERIOD}: use interleaves with common factors"
        )
    offsets = defaultdict(list)
    for position in range(period):
        offsets[tuple([position // run % ranks for ranks, run in deals])].append(position)
    return {owners: Stripes(period, tuple(found)) for owners, found in offsets.items()}


def local_range(spec: CacheSpec, rank: int, tokens: range) -> range:
    """Where a rank keeps its share of `tokens`, as positions along its block table."""
    if spec.dcp == 1:
        return tokens
    run = spec.interleave

    def before(position: int) -> int:
        rounds, rest = divmod(position, run * spec.dcp)
        return rounds * run + min(run, max(0, rest - rank % spec.dcp * run))

    return range(before(tokens.start), before(tokens.stop))


def live_tokens(section: Section, tokens: range) -> range:
    """Of a request's `tokens`, those that a section still needs once it has the last of them."""
    return section.retention.live(tokens)
