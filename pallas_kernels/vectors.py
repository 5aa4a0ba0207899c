"""How the Mosaic GPU kernel shares out its work: each thread moves a few vectors of channels."""

import math
from dataclasses import replace
from typing import NamedTuple

from altkv.core.layout import Axis
from altkv.core.validate import cdiv
from altkv.pallas_kernels.operands import MemoryView

THREADS = 128  # in a program, which is one warpgroup
VECTOR_BYTES = 16  # the widest load or store

# All that follows was tuned on an H100.
STEPS = 2
NARROW_STEPS = 4  # for vectors of fewer bytes
CONVERTED_VALUES = 32  # a thread that converts more at once runs short of registers
# A grid is fixed when its kernel is compiled, so its programs loop. One with nothing to do still
# costs 0.6 ns, so there are no more than this, and no more than a prefill step has tiles.
PROGRAMS = 32768
TRANSPOSING_PROGRAMS = 65536
STEP_TOKENS = 8192
# Where tokens lie closer than channels. The longer run is for storing one channel at a time.
TOKEN_RUN = 16
LONG_TOKEN_RUN = 32


class Sharing(NamedTuple):
    """Which values a thread moves. A *tile* is what a program's threads move at once."""

    width: int  # the channels in a vector
    src_piece: int  # of those, how many one load takes
    dst_piece: int
    token_vectors: int  # in one part of one token
    token_run: int  # neighbouring threads take this many tokens, then the next channels and heads
    steps: int  # a thread's vectors of each part, a program's threads apart
    programs: int  # for each layer

    @property
    def tile(self) -> int:
        """The vectors of each part in a tile."""
        return self.steps * THREADS

    def tiles(self, count: int) -> int:
        """Return how many tiles `count` tokens fill in each layer. A kernel may call it too."""
        runs = (count + (self.token_run - 1)) // self.token_run
        return (runs * (self.token_run * self.token_vectors) + (self.tile - 1)) // self.tile


def share(src: MemoryView, dst: MemoryView, converting: bool) -> Sharing:
    """Choose for two sides. Nothing here depends on the number of tokens."""
    parts, layers = len(dst.starts), len(dst.starts[0])
    src_piece, dst_piece = _pieces(src, dst)
    width = max(src_piece, dst_piece)
    steps = STEPS if width * max(src.itemsize, dst.itemsize) == VECTOR_BYTES else NARROW_STEPS
    if converting:
        steps = max(1, min(steps, CONVERTED_VALUES // (width * parts)))

    token_run, programs = 1, PROGRAMS
    if _tokens_lie_closer(src) or _tokens_lie_closer(dst):
        singly = dst.strides.channel.stride > 1 and not dst.strides.token.run
        token_run, programs = LONG_TOKEN_RUN if singly else TOKEN_RUN, TRANSPOSING_PROGRAMS
    vectors = dst.strides.head.size * dst.strides.channel.size // width
    sharing = Sharing(width, src_piece, dst_piece, vectors, token_run, steps, 0)
    return sharing._replace(programs=min(cdiv(programs, layers), sharing.tiles(STEP_TOKENS)))


def joined(src: MemoryView, dst: MemoryView) -> tuple[MemoryView, MemoryView] | None:
    """Describe the parts of one memory as a single part, if that allows wider vectors.

    With inline scales a key may have 68 bytes, and with the value that follows it, 136.
    """
    width, views = dst.strides.channel.size, []
    for view in src, dst:
        first = view.starts[0]
        adjacent = tuple(
            tuple(start + n * width for start in first) for n in range(len(dst.starts))
        )
        if view.strides.channel != Axis(width, 1) or view.starts != adjacent:
            return None
        strides = replace(view.strides, channel=Axis(width * len(adjacent), 1))
        views.append(view._replace(strides=strides, starts=(first,)))
    return (views[0], views[1]) if min(_pieces(*views)) > min(_pieces(src, dst)) else None


def _pieces(src: MemoryView, dst: MemoryView) -> tuple[int, int]:
    most = VECTOR_BYTES // max(src.itemsize, dst.itemsize)
    return math.gcd(most, src.aligned_run), math.gcd(most, dst.aligned_run)


def _tokens_lie_closer(view: MemoryView) -> bool:
    """Whether the next token lies nearer than the next channel, or the next run of them."""
    token, channel = view.strides.token, view.strides.channel
    return token.size > 1 and token.stride < max(channel.stride, channel.run_stride)
