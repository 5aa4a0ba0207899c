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
    firsts: tuple[int, ...]  # where in its row each part begins

    @staticmethod
    def cut(end: MemoryView) -> "TokenRows":
        strides, head, channel = end.strides, end.strides.head, end.strides.channel
        layer_steps = [start - part[0] for part in end.starts for start in part]
        token_step = strides.token.stride if strides.token.size > 1 else 0
        length = math.gcd(end.size, strides.block, token_step, *layer_steps)
        firsts = tuple(part[0] % length for part in end.starts)
        extent = max(firsts) + head.offset(head.size - 1) + channel.size
        plain = not (strides.token.run or channel.run) and channel.offset(1) <= 1
        if not plain or extent > length:
            raise AltKVError(
                "on a TPU, a token's heads and channels must lie together in memory: "
                "use a token-major layout such as NHD or LKBNHD"
            )
        return TokenRows(end.size // length, length, strides, firsts)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.count, 1, self.length

    def row(self, start: jax.Array, slot: jax.Array) -> jax.Array:
        block, token = split(slot, self.strides.token.size)
        steps = self.strides.block // self.length, self.strides.token.stride // self.length
        return start + block * steps[0] + token * steps[1]

    def head(self, part: int, head: int) -> Any:
        first = self.firsts[part] + self.strides.head.offset(head)
        return slice(None), pl.ds(first, self.strides.channel.size)


def plan(
    job: LaunchSpec, src: MemoryView, dst: MemoryView, chip: Chip
) -> tuple["RowKernel", list[int]]:
    source, target = TokenRows.cut(src), TokenRows.cut(dst)
    starts = [
        start // rows.length
        for rows, end in ((source, src), (target, dst))
        for part in end.starts
        for start in part
    ]
    return RowKernel(job, source, target, chip), starts


@dataclass(frozen=True)
class RowKernel:
    job: LaunchSpec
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
            grid=(self.job.layers, self.job.count),
            in_specs=[in_place, tables._replace(sources=(in_place,) * len(sources))],
            out_specs=in_place,
            scratch_shapes=[
                pltpu.VMEM(self.src.shape[1:], sources[0].dtype),
                pltpu.VMEM(self.dst.shape[1:], memory.dtype),
            ],
            input_output_aliases={0: 0},
            interpret=pltpu.InterpretParams() if self.lowering == "tpu_interpreter" else False,
            name=f"altkv_{self.job.name}",
        )(memory.reshape(self.dst.shape), operands._replace(sources=sources))

    def _program(self, _: Ref, refs: Operands, memory: Ref, incoming: Ref, outgoing: Ref) -> None:
        job, layer = self.job, pl.program_id(0)
        source, target, real = job.slots(refs, pl.program_id(1))

        @pl.when(real)
        def move() -> None:
            for part in range(job.parts):
                src_row = self.src.row(refs.starts[part * job.layers + layer], source)
                dst_row = self.dst.row(refs.starts[(job.parts + part) * job.layers + layer], target)
                pltpu.sync_copy(refs.sources[part].at[src_row], incoming)
                pltpu.sync_copy(memory.at[dst_row], outgoing)
                for head in range(self.dst.strides.head.size):
                    values = incoming[self.src.head(part, head)]
                    if job.cast is not None:
                        scales = [jnp.full(values.shape, s[part, layer, head]) for s in refs.scales]
                        values = convert(values, scales, job.cast)
                    outgoing[self.dst.head(part, head)] = values
                pltpu.sync_copy(outgoing, memory.at[dst_row])
