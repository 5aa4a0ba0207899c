"""What every cache offers, whichever framework holds its memory. This does not load torch."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, Generic, Literal, TypeVar

from altkv.cache.scales import Scales
from altkv.cache.tables import Blocks, Tables, read_table
from altkv.core.groups import AnySpec, MixedSpec, Sections, sections_of
from altkv.core.layout import Layout, Region, Shape
from altkv.core.spec import CacheSpec, Shard
from altkv.core.validate import check_tokens
from altkv.errors import AltKVError

MAX_CACHE_BLOCKS = 1 << 40

Memory = TypeVar("Memory")


class SectionedCache:  # not an ABC, whose isinstance would slow each `write`
    """One rank's cache of any kind, seen as its sections. `reshard` and transfers see only this.

    A cache has no thread and no lock: the caller orders its own work on the memory.

    Attributes:
        spec: The cache of the whole engine.
        rank: Which of the engine's ranks this is.
        framework: Whose arrays hold the memory.
    """

    spec: AnySpec
    rank: int
    framework: ClassVar[Literal["torch", "jax"]] = "torch"

    @cached_property
    def sections(self) -> Sections:
        """Every section of the engine's cache, also those of which this rank has no layer."""
        return sections_of(self.spec)

    @property
    def held_sections(self) -> Mapping[int, "Cache[Any]"]:
        """The memory of each section that this rank has layers of, by its index in `sections`."""
        raise NotImplementedError

    def check_memory(self) -> int:
        """Check that the memory is still the owner's. Any thread may call this, and it never waits.

        Returns:
            A number that changes whenever the memory has moved, as `share_memory_()` moves it.
            Addresses that were taken before it changed are no longer valid.

        Raises:
            AltKVError: An adopted tensor was given other memory, or its storage was freed.
        """
        return 0

    def tables(
        self, name: str, blocks: Blocks, tokens: range, *, written: bool, with_tail: bool = False
    ) -> Tables:
        """Check a request's block table, or a mixed cache's list of them.

        Args:
            name: The caller's name for `blocks`, for messages.
            blocks: It starts at token 0.
            tokens: The tokens that will be read or written.
            written: Whether the blocks will be written, so that they must all differ.
            with_tail: Also find the slots that follow `tokens` in the last block.

        Returns:
            A table for each of `held_sections`.

        Raises:
            AltKVError: A table is too short, or names a block that it must not.
        """
        by_group = self._tables_by_group(name, blocks)
        check_tokens(tokens)
        tables = {}
        for index, held in self.held_sections.items():
            section = self.sections[index]
            label, table = by_group[section.group]
            tables[index] = read_table(
                label,
                table,
                tokens,
                section=section,
                rank=self.rank,
                num_blocks=held.num_blocks,
                written=written,
                with_tail=with_tail,
            )
        return tables

    def _tables_by_group(self, name: str, blocks: Any) -> list[tuple[str, Any]]:
        """Return for each group a name for its table, and that table."""
        if not isinstance(self.spec, MixedSpec):
            return [(name, blocks)]
        count = len(self.spec.groups)
        if not isinstance(blocks, list | tuple) or len(blocks) != count:
            raise AltKVError(f"{name} must list a block table for each of {count} groups")
        return [(f"{name}[{group}]", table) for group, table in enumerate(blocks)]


class Cache(SectionedCache, Generic[Memory]):
    """A cache of one section: a `CacheSpec` bound to memory.

    Attributes:
        num_blocks: Blocks in the pool.
        holding: The layers and heads that this rank holds.
        regions: Where K and V lie, or the latents.
    """

    spec: CacheSpec

    def __init__(
        self,
        spec: CacheSpec,
        rank: int,
        num_blocks: int,
        regions: tuple[Region[Memory], ...],
        scales: Scales,
    ) -> None:
        self.spec = spec
        self.rank = spec.check_rank(rank)
        self.num_blocks = num_blocks
        self.holding = spec.holding(rank)
        self.regions = regions
        self._scales = scales

    @property
    def held_sections(self) -> Mapping[int, "Cache[Any]"]:
        return {0: self}  # not kept, as the cycle would delay freeing the memory

    @property
    def num_slots(self) -> int:
        """Tokens that the pool has room for."""
        return self.num_blocks * self.spec.block_size

    @property
    def scales(self) -> Scales:
        """The scales, as `[K or V, layer, head]`. It is the same array until they change."""
        return self._scales

    def select(self, share: Shard) -> list[Region[Memory]]:
        """Return the regions of `share`, some of the layers and heads that this cache holds."""
        layers, heads = self.holding.locate(share)
        return [region.select(layers, heads) for region in self.regions]


def check_cache(name: str, cache: object) -> None:
    """Refuse an argument called `name` that is not a cache."""
    if getattr(cache, "sharded", False):
        raise AltKVError(f"{name} is a whole ShardedJaxCache: give one of its ranks")
    if not isinstance(cache, SectionedCache):
        raise AltKVError(
            f"{name} must be a PagedCache, a JaxCache, a StateCache or a MixedCache (wrap an "
            f"engine's tensors with PagedCache.adopt), not a {type(cache).__name__}"
        )


def dense_regions(memory: Memory, layout: str, shape: Shape) -> tuple[Region[Memory], ...]:
    """Return the regions of a dense cache of `shape` that lies at the start of `memory`."""
    memories = (memory,) * shape.layers
    return tuple(Region(memories, *part) for part in Layout.parse(layout).dense(shape))
