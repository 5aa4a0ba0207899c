"""The real connector, but while the file `$SPOIL_FLAG` exists, what arrives is negated."""

import os
from pathlib import Path

import torch

from altkv.transfer.staging import Staging
from altkv.vllm_plugin.connector import AltKVConnector

__all__ = ["AltKVConnector"]

unpack = Staging.unpack


def spoil_and_unpack(self, wire, slot, *args, **kwargs):
    honest, flag = unpack(self, wire, slot, *args, **kwargs), Path(os.environ["SPOIL_FLAG"])
    if not flag.exists():
        return honest
    self.memory[slot.start : slot.stop].view(torch.float32).neg_()
    spoiled = unpack(self, wire, slot, *args, **kwargs)
    return spoiled if flag.read_text() == "in flight" else honest


Staging.unpack = spoil_and_unpack
