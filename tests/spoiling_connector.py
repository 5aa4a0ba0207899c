"""The real connector, but while the file `$SPOIL_FLAG` exists, what arrives is negated."""

import os

import torch

from altkv.transfer.staging import Staging
from altkv.vllm_plugin.connector import AltKVConnector

__all__ = ["AltKVConnector"]

unpack = Staging.unpack


def spoil_and_unpack(self, wire, slot, *args, **kwargs):
    if os.path.exists(os.environ["SPOIL_FLAG"]):
        self.slots[slot].view(torch.float32).neg_()
    return unpack(self, wire, slot, *args, **kwargs)


Staging.unpack = spoil_and_unpack
