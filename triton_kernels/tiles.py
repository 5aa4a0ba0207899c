"""How much work one program gets. A row is the channels of one head of one token."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from altkv.core.validate import cdiv

MAX_CHANNELS = 512
WARPS = 4
WARP_THREADS = 32

# What a program of a write takes of all parts together, tuned on an H100.
WRITE_VALUES = 2048
QUANTISED_VALUES = 1024
MIN_WRITE_CHANNELS = 64

# Loads that a thread makes of each part in a reshard, however wide they can be. Each needs
# registers for its own address. With 64 loads of a byte they spill, and the ptxas of CUDA 12.8
# has compiled such a kernel into one that reads the wrong token.
RESHARD_LOADS = 4
RESHARD_VALUES = 32  # of each part for a thread, which may have to hold them as float32

# Where tokens lie innermost, a tile has a token for each thread of a warp, and this many channels.
ONE_HEAD_CHANNELS = 64

# The interpreter spends milliseconds on each program, whatever its size.
INTERPRETER_VALUES = 1 << 17


class ProgramTile(NamedTuple):
    """The rows and channels of one program, both powers of two, and the warps that run it.

    In a `flat` tile, the cache's rows are cut into pieces of `channels`, and each of `rows` is the
    next piece. No thread is then idle, whatever the width, but each finds its own piece's address.
    """

    rows: int
    channels: int
    warps: int
    flat: bool = False

    def grid(self, rows: int, width: int) -> tuple[int, int]:
        """Return the tiles down and across that cover `rows` rows of `width` channels."""
        return cdiv(rows, self.rows), cdiv(width, self.channels)


def write_tile(
    rows: int, widths: Sequence[int], quantising: bool, device: torch.device
) -> ProgramTile:
    """Choose the tile of a write of `rows` rows, whose parts have these widths.

    On a GPU it is the same for any number of rows, so that none causes a compile.
    """
    width = max(widths)
    # The largest power of two that divides the width, as 64 does a latent's 576. Tiles this wide
    # have no idle threads.
    divisor = width & -width
    channels = _channels(divisor if divisor >= MIN_WRITE_CHANNELS else width)
    if device.type == "cpu":
        return _interpreter_tile(rows, channels)
    values = QUANTISED_VALUES if quantising else WRITE_VALUES
    row_values = sum(min(width, channels) for width in widths)
    return ProgramTile(_next_power_of_two(cdiv(values, row_values)), channels, WARPS)


def reshard_tile(
    rows: int, width: int, vector: int, one_head: bool, joined: bool, device: torch.device
) -> ProgramTile:
    """Choose the tile of a reshard of `rows` rows of `width` channels.

    Args:
        vector: The number of channels that one load can take.
        one_head: Whether a tile is tokens of one head.
        joined: Whether a row is two narrow parts side by side, and so has the loads of both.
    """
    if device.type == "cpu":
        return _interpreter_tile(rows, _channels(width))
    if one_head:
        channels = ONE_HEAD_CHANNELS if vector == 1 else RESHARD_LOADS * vector * WARPS
        return ProgramTile(WARP_THREADS, min(_next_power_of_two(width), channels), WARPS)
    values = min(RESHARD_LOADS * vector, RESHARD_VALUES) * WARPS * WARP_THREADS
    if joined:
        return ProgramTile(2 * values // vector, vector, WARPS, flat=True)
    channels = _channels(width)
    return ProgramTile(max(1, values // channels), channels, WARPS)


@functools.cache
def casts_fp8(device: torch.device) -> bool:
    """Return whether the device has an instruction from float32 to both fp8 formats."""
    nvidia = device.type == "cuda" and torch.version.hip is None
    return nvidia and torch.cuda.get_device_capability(device) >= (9, 0)


def _interpreter_tile(rows: int, channels: int) -> ProgramTile:
    return ProgramTile(min(_next_power_of_two(rows), INTERPRETER_VALUES // channels), channels, 1)


def _channels(width: int) -> int:
    return min(_next_power_of_two(width), MAX_CHANNELS)


def _next_power_of_two(number: int) -> int:
    """Triton's own goes through a wrapper for constants, which every launch would pay for."""
    return 1 << (number - 1).bit_length()
