"""The kernel for the interpreter and older GPUs: a program moves a tile of a few tokens' parts."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from altkv.core.validate import cdiv
from altkv.errors import AltKVError
from altkv.pallas_kernels.addressing import FoldedMemory, largest_tile
from altkv.pallas_kernels.floats import convert
from altkv.pallas_kernels.operands import (
    INDEX_LIMIT,
    Chip,
    LaunchSpec,
    MemoryView,
    Operands,
    Ref,
    split,
)

# What a program takes of each part, tuned on an H100.
PROGRAM_BYTES = 4096
MAX_PROGRAM_TOKENS = 4

SOURCE, TARGET = 0, 1  # the halves of a table of starts


def plan(
    spec: LaunchSpec, src: MemoryView, dst: MemoryView, chip: Chip
) -> tuple["TiledKernel", list[int]]:
    """Choose a kernel, and return it with its table of starts.

    The table is flat from `[src/dst, part, layer, row/column]`.

    Raises:
        AltKVError: If this chip's lowering cannot address the memories.
    """
    tile = largest_tile(src, dst)
    tile_bytes = tile.size * max(src.itemsize, dst.itemsize)
    tokens = max(1, min(MAX_PROGRAM_TOKENS, PROGRAM_BYTES // tile_bytes))
    lowering: Literal["interpreter", "triton"]
    if chip == "cpu":
        lowering, tokens = "interpreter", 1  # more would only take longer to compile
    elif not any(map(_overflows_triton, (src, dst))):
        lowering = "triton"
    else:
        raise AltKVError(
            "on this GPU, Pallas cannot address an fp8 cache of 2 to 4 GiB: use the triton backend"
        )
    source, target = FoldedMemory.fold(src, tile), FoldedMemory.fold(dst, tile)
    starts = [
        coordinate
        for folded, view in ((source, src), (target, dst))
        for part in view.starts
        for start in part
        for coordinate in folded.row_and_column(start)
    ]
    return TiledKernel(spec, source, target, tokens, lowering), starts


def _overflows_triton(view: MemoryView) -> bool:
    """That lowering keeps signed 32-bit offsets for any array of up to 4 GiB."""
    return view.size > INDEX_LIMIT and view.size * view.itemsize <= 1 << 32


@dataclass(frozen=True)
class TiledKernel:
    """A `PallasKernel` whose grid is layers by tiles of groups of tokens."""

    spec: LaunchSpec
    src: FoldedMemory
    dst: FoldedMemory
    tokens: int  # in a program
    lowering: str

    @property
    def cells(self) -> int:
        """In the channels of one head."""
        return self.dst.strides.channel.size // self.dst.tile.channels

    @property
    def tiles(self) -> int:
        """In one part of one token."""
        return self.dst.strides.head.size // self.dst.tile.heads * self.cells

    def __call__(self, operands: Operands, memory: jax.Array) -> Any:
        grid: tuple[int, Any] = (self.spec.layers, cdiv(self.spec.count, self.tokens) * self.tiles)
        if grid[1] >= INDEX_LIMIT:
            raise AltKVError(f"Pallas cannot move {self.spec.count:,} tokens at once: use fewer")
        if operands.used is not None:
            grid = grid[0], operands.used * self.tiles
        width = self.dst.tile.channels  # so that a tile's scales are shaped as it is
        scales = tuple(jnp.broadcast_to(s[..., None], (*s.shape, width)) for s in operands.scales)
        sources = tuple(source.reshape(self.src.shape) for source in operands.sources)
        operands = operands._replace(scales=scales, sources=sources, used=None)
        return self._run(grid, operands, memory.reshape(self.dst.shape))

    def _program(self, layer: jax.Array, program: jax.Array, refs: Operands, memory: Ref) -> None:
        spec, tile = self.spec, self.dst.tile
        group, position = split(program, self.tiles)
        head, cell = split(position, self.cells)
        head *= tile.heads

        def start(side: int, part: int) -> tuple[jax.Array, jax.Array]:
            entry = 2 * ((side * spec.parts + part) * spec.layers + layer)
            return refs.starts[entry], refs.starts[entry + 1]

        def load(part: int) -> list[Any]:
            indices = [
                self.src.index(start(SOURCE, part), slot, head, cell) for slot, _, _ in moves
            ]
            tiles = [refs.sources[part][index] for index in indices]
            if spec.cast is None:
                return tiles
            rows = (head, 0) if tile.size == 1 else (pl.ds(head, tile.heads),)
            scales = [table[part, layer, *rows] for table in refs.scales]
            return [convert(values, scales, spec.cast) for values in tiles]

        def store(stores: list[tuple[Any, jax.Array]]) -> None:
            for index, values in stores:
                memory[index] = values

        # The last program repeats the last token, which stores the same bytes again.
        first, last = group * self.tokens, spec.count - 1
        moves = [spec.slots(refs, lax.min(first + t, np.int32(last))) for t in range(self.tokens)]

        def move_all() -> None:
            # Every load is issued before the first store, so that they wait for memory together.
            loaded = zip(*map(load, range(spec.parts)), strict=True)
            for (_, slot, real), parts in zip(moves, loaded, strict=True):
                indices = [
                    self.dst.index(start(TARGET, p), slot, head, cell) for p in range(spec.parts)
                ]
                self._when(real, functools.partial(store, list(zip(indices, parts, strict=True))))

        if self.tokens == 1:
            move_all()
        else:
            self._when(functools.reduce(operator.or_, [real for _, _, real in moves]), move_all)

    def _when(self, condition: jax.Array, body: Callable[[], None]) -> None:
        if self.lowering == "interpreter":
            # XLA copies the whole memory into a conditional, but updates it in index in a loop.
            lax.fori_loop(np.int32(0), condition.astype(jnp.int32), lambda *_: body(), None)
        else:
            pl.when(condition)(body)

    def _run(self, grid: tuple[int, Any], operands: Operands, memory: jax.Array) -> Any:
        options: dict[str, Any] = {"interpret": True}
        if self.lowering == "triton":
            from jax.experimental.pallas import triton as pltriton

            options = {"compiler_params": pltriton.CompilerParams(num_warps=1)}

        def body(_: Ref, refs: Operands, memory: Ref) -> None:
            self._program(pl.program_id(0), pl.program_id(1), refs, memory)

        return pl.pallas_call(
            body,
            out_shape=jax.ShapeDtypeStruct(memory.shape, memory.dtype),
            grid=grid,
            input_output_aliases={0: 0},
            name=f"altkv_{self.spec.name}",
            **options,
        )(memory, operands)
