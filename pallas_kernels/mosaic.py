"""The kernel for Hopper and later, through Mosaic GPU. It takes any layout, size and count."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from altkv.core.layout import Axis, Strides
from altkv.pallas_kernels import threads
from altkv.pallas_kernels.floats import Cast
from altkv.pallas_kernels.operands import Ref
from altkv.pallas_kernels.threads import Wide, Word
from altkv.pallas_kernels.vectors import THREADS, Sharing

# A header has the number of tokens, each side's first position, a gap, and where each table starts.
HEADER_WORDS = 8
# For each layer and part: where the source, the target, and each of two lists of scales start.
START_BYTES = 32


class MosaicOperands(NamedTuple):
    """What the kernel reads: arrays outside it, and references inside.

    Every start is 64 bits, and counts bytes from its array. With no array, it is an address.
    """

    header: Ref
    starts: Ref
    src_table: Ref | None
    dst_table: Ref | None
    sources: tuple[Ref, ...]  # one for each part
    scales: tuple[tuple[Ref | None, ...], ...]  # for each part, those that the cast reads


class LaunchSide(NamedTuple):
    """The source or the target, and how its tokens are found."""

    strides: Strides
    itemsize: int
    by_address: bool  # whether its starts are addresses, and its arrays only anchors
    block_size: int  # the tokens of one entry in its table. With 0 it has none: they lie in a row
    entry_bytes: int  # 4 or 8
    entry_limit: int  # the tokens of an entry that is negative, or this or more, are skipped

    def place(self, ref: Ref, start: list[Word], *, written: bool) -> Wide:
        """Return the address of a start."""
        # Even an anchor's is taken, so that JAX orders the launch by it.
        origin = threads.address(ref, written=written)
        return Wide(*start) if self.by_address else threads.add(origin, Wide(*start))

    def find(self, table: Wide, position: Word, mask: Word) -> tuple[Word, Word]:
        """Return the slot at a position, and `mask` without the tokens that are skipped."""
        if not self.block_size:
            return position, mask
        entry, token = _split(position, self.block_size)
        at = threads.add(table, threads.offset([(entry, self.entry_bytes)]))
        block, *high = threads.load(at, [0], self.entry_bytes, mask)
        mask = mask & (block < np.uint32(self.entry_limit))
        for word in high:
            mask = mask & (word == np.uint32(0))
        return block * np.uint32(self.block_size) + token, mask

    def offset(self, slot: Word, head: Word, channel: Word) -> Wide:
        """Return how many bytes after a layer's start a value lies."""
        strides = self.strides
        block, token = _split(slot, strides.token.size)
        steps = [(block, strides.block), (head, strides.head.stride)]
        steps += _steps(token, strides.token) + _steps(channel, strides.channel)
        return threads.offset([(count, stride * self.itemsize) for count, stride in steps])

    def pieces(self, width: int, piece: int) -> tuple[list[int], int]:
        """Return where in a vector each load or store begins, and their size, all in bytes."""
        offsets = map(self.strides.channel.offset, range(0, width, piece))
        return [offset * self.itemsize for offset in offsets], piece * self.itemsize


class _PartStarts(NamedTuple):
    """The addresses of one part of one layer, and its scales."""

    source: Wide
    target: Wide
    scales: list[Wide | Word]  # where those of the heads begin, or the one that they all have


class _Vector(NamedTuple):
    """Where a thread finds one vector of any part, and where it belongs."""

    source: Wide
    readable: Word
    dst_slot: Word
    writable: Word
    head: Word
    channel: Word


@dataclass(frozen=True)
class MosaicKernel:
    """A planned launch, whose grid is layers by programs that loop over tiles."""

    name: str
    src: LaunchSide
    dst: LaunchSide
    sharing: Sharing
    layers: int
    cast: Cast | None
    per_head: tuple[tuple[bool, ...], ...]  # whether each head has its own, nested as `scales` is

    @property
    def grid(self) -> tuple[int, int]:
        return self.layers, self.sharing.programs

    def __call__(self, operands: MosaicOperands, memory: jax.Array) -> Any:
        """Return the target's `memory` with the tokens stored in it."""

        def body(refs: MosaicOperands, memory: Ref) -> None:
            layer, program = (lax.axis_index(axis).astype(np.uint32) for axis in mesh.grid_names)
            self.program(layer, program, refs, memory)

        mesh = plgpu.Mesh(grid=self.grid, grid_names=("layer", "program"))
        ref = jax.new_ref(memory)
        pl.kernel(
            body,
            out_type=(),
            mesh=mesh,
            # No thread reads what another has written, so none needs to wait.
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
            ),
            name=f"altkv_{self.name}",
        )(operands, ref)
        return jax.freeze(ref)

    def program(self, layer: Word, program: Word, refs: MosaicOperands, memory: Ref) -> None:
        """The body of one program, which moves every so many tiles of a layer."""
        count, src_first, dst_first, _, *words = threads.load_table(
            threads.address(refs.header), [0, 16]
        )
        src_table = _place(refs.src_table, words[:2])
        dst_table = _place(refs.dst_table, words[2:])
        parts = [self._part(layer, part, refs, memory) for part in range(len(refs.sources))]
        sharing, thread = self.sharing, threads.index()
        loads = self.src.pieces(sharing.width, sharing.src_piece)
        stores = self.dst.pieces(sharing.width, sharing.dst_piece)

        def find(number: Word) -> _Vector:
            token, head, channel = self._locate(number)
            present = token < count
            src_slot, readable = self.src.find(src_table, src_first + token, present)
            dst_slot, writable = self.dst.find(dst_table, dst_first + token, present)
            source = self.src.offset(src_slot, head, channel)
            return _Vector(source, readable, dst_slot, readable & writable, head, channel)

        def load(part: _PartStarts, vector: _Vector) -> tuple[list[Word], list[Word]]:
            source = threads.add(part.source, vector.source)
            # In a transposition a warp reads a little of many rows, and other warps the rest.
            words = threads.load(source, *loads, vector.readable, prefetch=sharing.token_run > 1)
            return words, [_scale(scale, vector) for scale in part.scales]

        def move(trip: Word) -> None:
            first = (trip * np.uint32(sharing.programs) + program) * np.uint32(
                sharing.tile
            ) + thread
            vectors = [find(first + np.uint32(step * THREADS)) for step in range(sharing.steps)]
            # Every load is issued before the first store, so that they wait for memory together.
            loaded = [[load(part, vector) for part in parts] for vector in vectors]
            for vector, held in zip(vectors, loaded, strict=True):
                offset = self.dst.offset(vector.dst_slot, vector.head, vector.channel)
                for part, (words, scales) in zip(parts, held, strict=True):
                    if self.cast:
                        words = threads.convert(words, sharing.width, scales, self.cast)
                    threads.store(threads.add(part.target, offset), *stores, vector.writable, words)

        # Pallas needs to see that every thread loops equally often, so it loads the count itself.
        tiles = sharing.tiles(refs.header[0]) + (np.uint32(sharing.programs - 1) - program)
        threads.loop(tiles // np.uint32(sharing.programs), move)

    def _part(self, layer: Word, part: int, refs: MosaicOperands, memory: Ref) -> _PartStarts:
        row = threads.offset([(layer, len(refs.sources) * START_BYTES)])
        halves = [part * START_BYTES, part * START_BYTES + 16][: 1 + bool(refs.scales[part])]
        words = threads.load_table(threads.add(threads.address(refs.starts), row), halves)
        scales = []
        for number, ref in enumerate(refs.scales[part]):
            start = _place(ref, words[4 + 2 * number :][:2])
            per_head = self.per_head[part][number]
            scales.append(start if per_head else threads.load(start, [0], 4, True)[0])
        return _PartStarts(
            self.src.place(refs.sources[part], words[:2], written=False),
            self.dst.place(memory, words[2:4], written=True),
            scales,
        )

    def _locate(self, vector: Word) -> tuple[Word, Word, Word]:
        """Return the token, head and first channel of a layer's `vector`th."""
        strides, width, run = self.dst.strides, self.sharing.width, self.sharing.token_run
        rest, token = _split(vector, run)
        rest, cell = _split(rest, strides.channel.size // width)
        rest, head = _split(rest, strides.head.size)
        return rest * np.uint32(run) + token, head, cell * np.uint32(width)


def _place(ref: Ref | None, start: list[Word]) -> Wide:
    return Wide(*start) if ref is None else threads.add(threads.address(ref), Wide(*start))


def _scale(scale: Wide | Word, vector: _Vector) -> Word:
    if not isinstance(scale, Wide):
        return scale
    at = threads.add(scale, threads.offset([(vector.head, 4)]))
    return threads.load(at, [0], 4, vector.readable)[0]


def _split(index: Word, size: int) -> tuple[Word, Word]:
    quotient = index // np.uint32(size)
    return quotient, index - quotient * np.uint32(size)


def _steps(index: Word, axis: Axis) -> list[tuple[Word, int]]:
    """Return an index along an axis as counts and their strides: two, if the axis is split."""
    if not axis.run:
        return [(index, axis.stride)]
    return list(zip(_split(index, axis.run), (axis.run_stride, axis.stride), strict=True))
