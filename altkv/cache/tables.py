"""A request's block tables, checked, and the slots in them of any overlap's tokens."""

from collections.abc import Mapping, Sequence, Sized
from typing import NamedTuple, TypeAlias

import numpy as np

from altkv.cache.indices import HostIndices, HostSlots, Indices, check_blocks, host_indices
from altkv.core.groups import Section
from altkv.core.layout import Slots
from altkv.core.spec import Shard
from altkv.core.tokens import Stripes, local_range
from altkv.core.validate import cdiv
from altkv.errors import AltKVError

Blocks: TypeAlias = Indices | Sequence[Indices]  # one table, or one for each group


class Table(NamedTuple):
    """One rank's block table for one section. Only the entries that are used have been checked.

    Attributes:
        section: The section.
        held: The slots of those of the request's live tokens that the rank holds.
        tail: The slots that follow them in the request's last block, if that was asked for.
    """

    section: Section
    held: HostSlots
    tail: HostSlots

    @classmethod
    def empty(cls, section: Section) -> "Table":
        """Return the table of a request with no tokens."""
        no_slots = Slots(np.zeros(0, np.int64), section.spec.block_size, range(0))
        return cls(section, no_slots, no_slots)

    def slots(self, stripes: Stripes, ordinals: range) -> HostSlots:
        """Return the slots of tokens that this rank holds, given as ordinals among `stripes`."""
        blocks = self.held.blocks
        size = self.held.block_size
        if stripes.period == len(stripes.offsets) * self.section.spec.dcp:  # all that it holds
            return Slots(blocks, size, ordinals)
        local = local_positions(self.section, stripes, ordinals)
        return Slots(blocks[local // size] * size + local % size, 1, range(len(local)))

    def used_blocks(self) -> set[int]:
        """Return the blocks that `held` and `tail` lie in."""
        blocks: set[int] = set()
        for slots in (self.held, self.tail):
            if slots.tokens:
                blocks.update(slots.blocks[slots.used].tolist())
        return blocks


Tables: TypeAlias = Mapping[int, Table]  # by section


class Place(NamedTuple):
    """Some slots of some layers and heads, in the section with that index."""

    section: int
    slots: HostSlots
    shard: Shard


def local_positions(section: Section, stripes: Stripes, ordinals: range) -> HostIndices:
    """Return where along its block table a rank keeps tokens, given as ordinals among `stripes`."""
    periods, within = np.divmod(np.arange(ordinals.start, ordinals.stop), len(stripes.offsets))
    positions = periods * stripes.period + np.array(stripes.offsets)[within]
    # Each round of dealing gives every rank `interleave` tokens in a row.
    interleave = section.spec.interleave
    rounds = positions // (interleave * section.spec.dcp)
    local: HostIndices = rounds * interleave + positions % interleave
    return local


def check_one_state(name: str, table: Sized, tokens: range, section: Section) -> None:
    """Refuse a table of several blocks, or of none, for a section that keeps a request in one."""
    if tokens and not section.retention.counts_tokens and len(table) != 1:
        raise AltKVError(f"{name} has {len(table)} blocks, but a request's state is in just one")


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
    """Check and copy one section's block table. The rest is as for a cache's `tables`."""
    spec = section.spec
    retention = section.retention
    size = spec.block_size
    table = host_indices(name, blocks)
    check_one_state(name, table, tokens, section)
    if retention.drops_tokens:  # a block that was dropped may be listed again, as a later one
        kept = local_range(spec, rank, retention.live(range(tokens.stop)))
        table[: kept.start // size] = -1

    live = retention.live(tokens)
    held = local_range(spec, rank, live)
    stop = held.stop
    if with_tail and tokens:
        # Under DCP, a block that only the first ranks have begun is the request's on all of them.
        # So is one whose first compressed slot has only some of its tokens yet.
        slots_begun = local_range(spec, 0, live).stop + bool(tokens.stop % spec.tokens_per_slot)
        blocks_begun = cdiv(slots_begun, size)
        stop = max(stop, min(blocks_begun, len(table)) * size)
    used = Slots(table, size, range(held.start, stop))
    check_blocks(name, used, num_blocks=num_blocks, distinct=written)
    return Table(
        section,
        held=used if stop == held.stop else Slots(table, size, held),
        tail=Slots(table, size, range(held.stop, stop)),
    )
