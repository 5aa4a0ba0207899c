"""The address model. Every layout reduces to these values, and kernels see nothing else.

A page has parts: K then V, or a latent alone, or each plane of those. Each is a
`[block, token, head, channel]` array with strides of its own. Strides and offsets count elements.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from altkv.core.validate import cdiv

Memory = TypeVar("Memory")
Other = TypeVar("Other")
Table = TypeVar("Table", covariant=True)


@dataclass(frozen=True)
class Axis:
    """An axis of `size` indices. One that is split lies in runs of `run`, `run_stride` apart."""

    size: int
    stride: int
    run: int = 0
    run_stride: int = 0

    @property
    def dimensions(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The number and stride of its runs, then of the indices in a run. Unsplit, it is one."""
        run = self.run or self.size
        return (self.size // run, self.run_stride), (run, self.stride)

    def offset(self, index: int) -> int:
        """Return how many elements after index 0 `index` lies."""
        if not self.run:
            return index * self.stride
        return index // self.run * self.run_stride + index % self.run * self.stride


@dataclass(frozen=True)
class Strides:
    """One part of one layer, for any number of blocks. Kernels are compiled for this value.

    The token and channel axes may be split.
    """

    block: int
    token: Axis
    head: Axis
    channel: Axis

    def offset(self, slot: int, head: int, channel: int) -> int:
        """Return how many elements after the layer's first one a value lies."""
        block, token = divmod(slot, self.token.size)
        return (
            block * self.block
            + self.token.offset(token)
            + self.head.offset(head)
            + self.channel.offset(channel)
        )


class Part(NamedTuple):
    """One part of a dense cache: where each layer starts, and the strides from there."""

    offsets: tuple[int, ...]
    strides: Strides


class Region(NamedTuple, Generic[Memory]):
    """A part bound to memory: layer `i` starts `offsets[i]` after `memories[i]`'s first element.

    Only the address, dtype and device of a memory matter. Layers may lie in separate allocations.
    """

    memories: tuple[Memory, ...]
    offsets: tuple[int, ...]
    strides: Strides

    def select(self, layers: Sequence[int], heads: range) -> "Region[Memory]":
        """Narrow to some layers and a run of heads, both counted within this region."""
        head = self.strides.head
        shift = head.offset(heads.start)
        return Region(
            tuple([self.memories[layer] for layer in layers]),
            tuple([self.offsets[layer] + shift for layer in layers]),
            replace(self.strides, head=Axis(len(heads), head.stride)),
        )

    def layer(self, layer: int) -> "Region[Memory]":
        """Narrow to one layer."""
        return Region((self.memories[layer],), (self.offsets[layer],), self.strides)

    def bound_to(self: "Region[int]", memories: Sequence[Other]) -> "Region[Other]":
        """Where the memories are only numbers so far, put the real ones in their place."""
        return Region(
            tuple([memories[index] for index in self.memories]), self.offsets, self.strides
        )


@dataclass(frozen=True)
class Slots(Generic[Table]):
    """A list of slots: token `t` of `tokens` is in `blocks[t // block_size]`, at `t % block_size`.

    The block size need not be the cache's. With 1, `blocks` lists any slots at all.
    """

    blocks: Table
    block_size: int
    tokens: range

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, part: slice) -> "Slots[Table]":
        return Slots(self.blocks, self.block_size, self.tokens[part])

    @property
    def used(self) -> slice:
        """The entries of `blocks` that the tokens fall in."""
        return slice(self.tokens.start // self.block_size, cdiv(self.tokens.stop, self.block_size))

    @property
    def skipped(self) -> int:
        """The tokens of the first used block that come before `tokens`."""
        return self.tokens.start % self.block_size
