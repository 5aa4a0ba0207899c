"""Which token positions a rank holds under decode context parallelism (DCP). Pure Python."""

import bisect
import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, overload

from altkv.core.spec import CacheSpec
from altkv.errors import AltKVError

MAX_PERIOD = 1 << 20


@dataclass(frozen=True)
class Stripes:
    """A periodic set of token positions: those that leave one of `offsets` modulo `period`.

    A position's ordinal is the number of the set's positions that come before it.
    """

    period: int = 1
    offsets: tuple[int, ...] = (0,)

    def ordinals(self, tokens: range) -> range:
        """Return the ordinals of those of `tokens` that are in the set."""
        return range(self._before(tokens.start), self._before(tokens.stop))

    def positions(self, ordinals: range) -> Sequence[int]:
        """Return the positions that have these ordinals, without listing them."""
        return ordinals if self.period == 1 else _Positions(self, ordinals)

    def _before(self, position: int) -> int:
        periods, rest = divmod(position, self.period)
        return periods * len(self.offsets) + bisect.bisect_left(self.offsets, rest)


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
        periods, rest = divmod(self.ordinals[index], len(self.stripes.offsets))
        return periods * self.stripes.period + self.stripes.offsets[rest]


def common_stripes(src: CacheSpec, sender: int, dst: CacheSpec, receiver: int) -> Stripes | None:
    """Return the positions that both ranks hold, or None if there are none.

    Raises:
        AltKVError: The two sides' patterns repeat only after more than `MAX_PERIOD` tokens.
    """
    deals = [(spec.dcp, spec.interleave if spec.dcp > 1 else 1) for spec in (src, dst)]
    return _stripes_by_owners(*deals).get((sender % src.dcp, receiver % dst.dcp))


@functools.lru_cache(maxsize=16)
def _stripes_by_owners(*deals: tuple[int, int]) -> dict[tuple[int, ...], Stripes]:
    """Given each side's `(dcp, interleave)`, sort the positions by their DCP rank on each side."""
    period = math.lcm(*(dcp * interleave for dcp, interleave in deals))
    if period > MAX_PERIOD:
        raise AltKVError(
            f"with (dcp, interleave) of {deals[0]} and {deals[1]}, the pattern repeats only after "
            f"{period} tokens, and the limit is {MAX_PERIOD}: use interleaves with common factors"
        )
    offsets = defaultdict(list)
    for position in range(period):
        owners = tuple([position // interleave % dcp for dcp, interleave in deals])
        offsets[owners].append(position)
    return {owners: Stripes(period, tuple(held)) for owners, held in offsets.items()}


def local_range(spec: CacheSpec, rank: int, tokens: range) -> range:
    """Return where a rank keeps those of `tokens` that it holds, along its block table."""
    if spec.dcp == 1:
        return tokens
    interleave = spec.interleave
    turn_starts = rank % spec.dcp * interleave  # within a round of dealing

    def held_before(position: int) -> int:
        rounds, into_round = divmod(position, interleave * spec.dcp)
        into_turn = min(max(into_round - turn_starts, 0), interleave)
        return rounds * interleave + into_turn

    return range(held_before(tokens.start), held_before(tokens.stop))
