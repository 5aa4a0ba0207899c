"""A request's block tables, checked, and the slots in them of any lane's tokens."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from altkv.cache.indices import HostSlots, Indices, host_indices, token_slots
from altkv.core.groups import Section
from altkv.core.layout import Slots
from altkv.core.spec import Shard
from altkv.core.tokens import Stripes, live_tokens, local_range
from altkv.core.validate import check_tokens
from altkv.errors import AltKVError

Blocks: TypeAlias = Indices | Sequence[Indices]  # one table, or one for each group


class Table(NamedTuple):
    """One rank's table for one section. Only the entries that `held` falls in are checked."""

    section: Section
    held: HostSlots  # the rank's share of the request's live tokens
    tail: HostSlots  # what follows them in the request's last block, if that was asked for

    @classmethod
    def empty(cls, section: Section) -> "Table":
        none = Slots(np.zeros(0, np.int64), section.spec.block_size, range(0))
        return cls(section, none, none)

    def slots(self, stripes: Stripes, ordinals: range) -> HostSlots:
        """Of tokens that this rank holds, given as ordinals among `stripes`."""
        spec, blocks, size = self.section.spec, self.held.blocks, self.held.block_size
        if stripes.period == len(stripes.offsets) * spec.dcp:  # they are all that it holds
            return Slots(blocks, size, ordinals)
        local = local_positions(self.section, stripes, ordinals)
        return Slots(blocks[local // size] * size + local % size, 1, range(len(local)))


Tables: TypeAlias = Mapping[int, Table]  # by section


class Place(NamedTuple):
    section: int
    slots: HostSlots
    shard: Shard


def local_positions(section: Section, stripes: Stripes, ordinals: range) -> Any:
    """Where along a block table some tokens lie, for the rank that holds them."""
    whole, rest = np.divmod(np.arange(ordinals.start, ordinals.stop), len(stripes.offsets))
    positions, run = (
        whole * stripes.period + np.array(stripes.offsets)[rest],
        section.spec.interleave,
    )
    return positions // (run * section.spec.dcp) * run + positions % run


def read_table(
    name: str,
    blocks: Indices,
    tokens: range,
    *,
    section: Section,
    rank: int,
    num_blocks: int,
    written: bool,
    with_tail: bool = False,
) -> Table:
    check_tokens(tokens)
    spec, table = section.spec, host_indices(name, blocks)
    if section.state and tokens and len(table) != 1:
        raise AltKVError(f"{name} has {len(table)} blocks, but a request's state is in just one")
    live = live_tokens(section, tokens)
    local, size = local_range(spec, rank, live), spec.block_size
    if spec.window:  # a block that has left the window may be listed again, as a later one
        table[
            : local_range(spec, rank, live_tokens(section, range(tokens.stop))).start // size
        ] = -1
    stop = local.stop
    if with_tail and tokens:
        # Under DCP, a block that only the first ranks have begun is the request's on all of them.
        longest = -(-local_range(spec, 0, live).stop // size)
        stop = max(stop, min(longest, len(table)) * size)
    span = range(local.start, stop)
    slots = token_slots(name, table, span, block_size=size, num_blocks=num_blocks, distinct=written)
    return Table(section, slots[: len(local)], slots[len(local) :])
