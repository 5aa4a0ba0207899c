"""The real connector, with faults for as long as the file `$SPOIL_FLAG` exists.

If that says "long step", prefill's step after a request does not end. Otherwise what arrives is
negated.
"""

import os
import time
from pathlib import Path

import torch

from altkv.transfer.data.staging import Staging
from altkv.vllm_plugin.connector import AltKVConnector
from altkv.vllm_plugin.worker import Worker

__all__ = ["AltKVConnector"]

unpack, start = Staging.unpack, Worker.start


def fault():
    try:
        return Path(os.environ["SPOIL_FLAG"]).read_text()
    except FileNotFoundError:
        return None


def start_slowly(self, work):
    while work.sends and fault() == "long step":
        time.sleep(0.05)
    start(self, work)


def spoil_and_unpack(self, wire, slot, *args, **kwargs):
    honest, how = unpack(self, wire, slot, *args, **kwargs), fault()
    if how in (None, "long step"):
        return honest
    self.memory[slot.start : slot.stop].view(torch.float32).neg_()
    spoiled = unpack(self, wire, slot, *args, **kwargs)
    return spoiled if how == "in flight" else honest


Staging.unpack, Worker.start = spoil_and_unpack, start_slowly
