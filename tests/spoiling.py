"""Importing this gives an engine's receiver the faults that the file `$SPOIL_FLAG` can name.

- "in flight": each chunk that arrives is negated.
- "behind the checksum's back": likewise, but after the checksum has been taken.
- "stall" and "preempt": it logs what it unpacks.
- "long unpack": an unpack does not end.
"""

import os
import time
from pathlib import Path

import torch

import altkv
from altkv.transfer.engine import rank


def fault():
    try:
        return Path(os.environ["SPOIL_FLAG"]).read_text()
    except FileNotFoundError:
        return None


class SpoilingPath:
    """Wraps a receiver's data path on the CPU, where an unpack is over when it returns."""

    def __init__(self, path, staging_memory):
        self._path = path
        self._staging_memory = staging_memory

    def __getattr__(self, name):
        return getattr(self._path, name)

    def unpack(self, grant):
        honest = self._path.unpack(grant)
        how = fault()
        if how in ("stall", "preempt"):
            print(f"unpacked {grant.extent.nbytes} bytes during the stall\n", end="")
        if how == "long unpack":
            print("an unpack has begun\n", end="")
            while fault() == how:
                time.sleep(0.05)
        if how not in ("in flight", "behind the checksum's back"):
            return honest
        self._staging_memory[grant.extent.start : grant.extent.stop].view(torch.float32).neg_()
        spoiled = self._path.unpack(grant)
        return spoiled if how == "in flight" else honest


class SpoilingReceiver(altkv.Receiver):
    def _open_data_path(self):
        return SpoilingPath(super()._open_data_path(), self._staging.memory)


rank.Receiver = SpoilingReceiver
