"""The kernel for TPUs, which reach their memory only by DMA of whole rows.

In a token-major page one token's heads are such a row. A program fetches the source's row and the
destination's, moves the heads between them, and sends the destination's back.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from altkv.core.layout import Strides
from altkv.errors import AltKVError
from altkv.pallas_kernels.floats import convert
from altkv.pallas_kernels.operands import Chip, LaunchSpec, MemoryView, Operands, Ref, split


@dataclass(frozen=True)
class TokenRows:
    """A flat memory cut into rows, each with one token of one layer."""

    count: int
    length: int
    strides: Strides
    part_offsets: tuple[int, ...]  # where in its row each part begins

    @staticmethod
    def cut(view: MemoryView) -> "TokenRows":
        """Cut a memory into the longest rows that no token, block or layer begins within.

        Raises:
            AltKVError: If a token's heads and channels do not lie within one such row.
        """
        strides, head, channel = view.strides, view.strides.head, view.strides.channel
        layer_steps = [start - part[0] for part in view.starts for start in part]
        token_step = strides.token.stride if strides.token.size > 1 else 0
        length = math.gcd(view.size, strides.block, token_step, *layer_steps)
        part_offsets = tuple(part[0] % length for part in view.starts)
        extent = max(part_offsets) + head.offset(head.size - 1) + channel.size
        plain = not (strides.token.run or channel.run) and channel.offset(1) <= 1
        if not plain or extent > length:
            raise AltKVError(
                "on a TPU, a token's heads and channels must lie together in memory: "
                "use a token-major layout such as NHD or LKBNHD"
            )
        return TokenRows(view.size // length, length, strides, part_offsets)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.count, 1, self.length

    def row(self, start: jax.Array, slot: jax.Array) -> jax.Array:
        """Return the row of `slot`, in a layer that begins at the row `start`."""
        block, token = split(slot, self.strides.token.size)
        steps = self.strides.block // self.length, self.strides.token.stride // self.length
        return start + block * steps[0] + token * steps[1]

    def head(self, part: int, head: int) -> Any:
        """Index one head's channels within a row."""
        first = self.part_offsets[part] + self.strides.head.offset(head)
        return slice(None), pl.ds(first, self.strides.channel.size)


def plan(
    spec: LaunchSpec, src: MemoryView, dst: MemoryView, chip: Chip
) -> tuple["RowKernel", list[int]]:
    """Return a kernel and its table of first rows, flat from `[src/dst, part, layer]`."""
    source, target = TokenRows.cut(src), TokenRows.cut(dst)
    starts = [
        start // rows.length
        for rows, view in ((source, src), (target, dst))
        for part in view.starts
        for start in part
    ]
    return RowKernel(spec, source, target, chip), starts


@dataclass(frozen=True)
class RowKernel:
    """A `PallasKernel` whose grid is layers by tokens."""

    spec: LaunchSpec
    src: TokenRows
    dst: TokenRows
    lowering: str

    def __call__(self, operands: Operands, memory: jax.Array) -> Any:
        sources = tuple(source.reshape(self.src.shape) for source in operands.sources)
        scalars, in_place = pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec(memory_space=pl.ANY)
        tables = jax.tree.map(lambda _: scalars, operands)
        return pl.pallas_call(
            self._program,
            out_shape=jax.ShapeDtypeStruct(self.dst.shape, memory.dtype),
            grid=(self.spec.layers, self.spec.count),
            in_specs=[in_place, tables._replace(sources=(in_place,) * len(sources))],
            out_specs=in_place,
            scratch_shapes=[
                pltpu.VMEM(self.src.shape[1:], sources[0].dtype),
                pltpu.VMEM(self.dst.shape[1:], memory.dtype),
            ],
            input_output_aliases={0: 0},
            interpret=pltpu.InterpretParams() if self.lowering == "tpu_interpreter" else False,
            name=f"altkv_{self.spec.name}",
        )(memory.reshape(self.dst.shape), operands._replace(sources=sources))

    def _program(self, _: Ref, refs: Operands, memory: Ref, incoming: Ref, outgoing: Ref) -> None:
        spec, layer = self.spec, pl.program_id(0)
        source, target, real = spec.slots(refs, pl.program_id(1))

        @pl.when(real)
        def move() -> None:
            for part in range(spec.parts):
                src_row = self.src.row(refs.starts[part * spec.layers + layer], source)
                dst_row = self.dst.row(
                    refs.starts[(spec.parts + part) * spec.layers + layer], target
                )
                pltpu.sync_copy(refs.sources[part].at[src_row], incoming)
                pltpu.sync_copy(memory.at[dst_row], outgoing)
                for head in range(self.dst.strides.head.size):
                    values = incoming[self.src.head(part, head)]
                    if spec.cast is not None:
                        scales = [jnp.full(values.shape, s[part, layer, head]) for s in refs.scales]
                        values = convert(values, scales, spec.cast)
                    outgoing[self.dst.head(part, head)] = values
                pltpu.sync_copy(outgoing, memory.at[dst_row])
