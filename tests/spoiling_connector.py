"""The real connector, with a fault for as long as the file `$SPOIL_FLAG` names one.

- "long step": prefill's step after a request does not end.
- "stall": a streaming prefill stops before a prompt's last layer, and decode logs what it unpacks.
- "preempt": prefill stops after a prompt's first step, and preempts it when the fault ends.
- Those of `spoiling`.

It also logs each step that vLLM schedules asynchronously.
"""

import time
import weakref

from spoiling import fault
from vllm.v1.core.sched.scheduler import Scheduler

from altkv.vllm_plugin import connector

LAST_LAYER = "transformer.h.5.attn.attn"  # of distilgpt2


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


schedule = Scheduler.schedule


def preempt_and_schedule(scheduler, *arguments, **options):
    if scheduler.running and fault() == "preempt":
        while fault():
            time.sleep(0.05)
        scheduler._preempt_request(scheduler.running.pop(), time.monotonic())
    return schedule(scheduler, *arguments, **options)


Scheduler.schedule = preempt_and_schedule
