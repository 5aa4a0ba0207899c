"""The real connector, with faults for as long as the file `$SPOIL_FLAG` exists.

If that says "long step", prefill's step after a request does not end. Otherwise what arrives is
negated. It also logs each step that vLLM schedules asynchronously.
"""

import os
import time
import weakref
from pathlib import Path

import torch

from altkv.transfer.data.staging import Staging
from altkv.vllm_plugin import connector
from altkv.vllm_plugin.worker import Worker

unpack, start = Staging.unpack, Worker.start


class AltKVConnector(connector.AltKVConnector):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._watched = weakref.WeakValueDictionary()

    def on_new_request(self, request):
        self._watched[request.request_id] = request
        super().on_new_request(request)

    def build_connector_meta(self, scheduler_output):
        for request_id in scheduler_output.num_scheduled_tokens:
            if self._watched[request_id].num_output_placeholders:
                print(f"{request_id} is scheduled ahead of its last token")
        return super().build_connector_meta(scheduler_output)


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
