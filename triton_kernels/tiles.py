"""How much work one program gets. A row is the channels of one head of one token."""

import functools
from typing import NamedTuple

import torch

MAX_CHANNELS = 512

# Bytes of one part that a program reads, tuned on an H100.
SMALL_WRITE_BYTES = 1024
WRITE_BYTES = 4096
RESHARD_BYTES = 8192
# Writes of fewer bytes than this are bound by latency, and want many small programs.
SMALL_WRITE = 1 << 19

# The interpreter spends milliseconds on each program, whatever its size.
INTERPRETER_BYTES = 1 << 18


class Tile(NamedTuple):
    rows: int
    channels: int
    warps: int

    def grid(self, rows: int, width: int) -> tuple[int, int]:
        return -(-rows // self.rows), -(-width // self.channels)


def write_tile(rows: int, width: int, itemsize: int, device: torch.device) -> Tile:
    small = rows * width * itemsize < SMALL_WRITE
    return _tile(rows, width, itemsize, device, SMALL_WRITE_BYTES if small else WRITE_BYTES)


def reshard_tile(rows: int, width: int, itemsize: int, device: torch.device) -> Tile:
    return _tile(rows, width, itemsize, device, RESHARD_BYTES)


def _tile(rows: int, width: int, itemsize: int, device: torch.device, size: int) -> Tile:
    channels = min(_power_of_two(width), MAX_CHANNELS)
    if device.type == "cpu":
        return Tile(
            min(_power_of_two(rows), INTERPRETER_BYTES // channels // itemsize), channels, 1
        )
    # The token count plays no further part here, so it never causes a compile.
    return Tile(max(1, size // channels // itemsize), channels, min(4, size // 512))


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


@functools.cache
def casts_fp8(device: torch.device) -> bool:
    """Whether the device has an instruction from float32 to both fp8 formats."""
    nvidia = device.type == "cuda" and torch.version.hip is None
    return nvidia and torch.cuda.get_device_capability(device) >= (9, 0)
