"""The real connector, with a fault for as long as the file `$SPOIL_FLAG` names one.

- "long step": prefill's step after a request does not end.
- "in flight": each chunk that arrives is negated.
- "behind the checksum's back": likewise, but after the checksum has been taken.
- "stall": a streaming prefill stops before a prompt's last layer, and decode logs what it unpacks.

It also logs each step that vLLM schedules asynchronously.
"""

import os
import time
import weakref
from pathlib import Path

import torch

import altkv
from altkv.transfer.engine import rank
from altkv.vllm_plugin import connector

LAST_LAYER = "transformer.h.5.attn.attn"  # of distilgpt2


def fault():
    try:
        return Path(os.environ["SPOIL_FLAG"]).read_text()
    except FileNotFoundError:
        return None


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

    def wait_for_layer_load(self, layer_name):
        is_last_step = any(one.is_last for one in self._get_connector_metadata().publications)
        while is_last_step and layer_name == LAST_LAYER and fault() == "stall":
            time.sleep(0.05)

    def bind_connector_metadata(self, connector_metadata):
        while connector_metadata.sends and fault() == "long step":
            time.sleep(0.05)
        super().bind_connector_metadata(connector_metadata)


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
        if how == "stall":
            print(f"unpacked {grant.extent.nbytes} bytes during the stall\n", end="")
        if how not in ("in flight", "behind the checksum's back"):
            return honest
        self._staging_memory[grant.extent.start : grant.extent.stop].view(torch.float32).neg_()
        spoiled = self._path.unpack(grant)
        return spoiled if how == "in flight" else honest


class SpoilingReceiver(altkv.Receiver):
    def _open_data_path(self):
        return SpoilingPath(super()._open_data_path(), self._staging.memory)


rank.Receiver = SpoilingReceiver
