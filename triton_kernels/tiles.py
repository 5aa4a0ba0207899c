"""How much work one program gets. A row is the channels of one head of one token."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

MAX_CHANNELS = 512

# What a program of a write takes of all parts together, tuned on an H100.
WRITE_VALUES = 2048
QUANTISED_VALUES = 1024
MIN_WRITE_CHANNELS = 64
WARPS = 4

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
    rows: int
    channels: int
    warps: int

    def grid(self, rows: int, width: int) -> tuple[int, int]:
        return -(-rows // self.rows), -(-width // self.channels)


def write_tile(
    rows: int, widths: Sequence[int], quantising: bool, device: torch.device
) -> ProgramTile:
    """On a GPU it is the same for any number of rows, so that none causes a compile."""
    width = max(widths)
    even = width & -width  # as 64 is of a latent's 576: tiles this wide have no idle threads
    tile = _tile(rows, even if even >= MIN_WRITE_CHANNELS else width, device, 0)
    if device.type == "cpu":
        return tile
    values = QUANTISED_VALUES if quantising else WRITE_VALUES
    in_a_row = sum(min(width, tile.channels) for width in widths)
    return tile._replace(rows=_power_of_two(-(-values // in_a_row)))


def reshard_tile(
    rows: int, width: int, vector: int, one_head: bool, device: torch.device
) -> ProgramTile:
    """`vector` is the number of channels that one load can take."""
    if one_head and device.type != "cpu":
        channels = ONE_HEAD_CHANNELS if vector == 1 else RESHARD_LOADS * vector * WARPS
        return ProgramTile(32, min(_power_of_two(width), channels), WARPS)
    return _tile(rows, width, device, min(RESHARD_LOADS * vector, RESHARD_VALUES) * WARPS * 32)


def _tile(rows: int, width: int, device: torch.device, values: int) -> ProgramTile:
    channels = min(_power_of_two(width), MAX_CHANNELS)
    if device.type == "cpu":
        return ProgramTile(min(_power_of_two(rows), INTERPRETER_VALUES // channels), channels, 1)
    return ProgramTile(max(1, values // channels), channels, WARPS)


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


@functools.cache
def casts_fp8(device: torch.device) -> bool:
    """Whether the device has an instruction from float32 to both fp8 formats."""
    nvidia = device.type == "cuda" and torch.version.hip is None
    return nvidia and torch.cuda.get_device_capability(device) >= (9, 0)
