"""`python -m faulty_sglang MODULE ARGUMENTS...` runs SGLang with the faults of `spoiling`.

With "stall", prefill also stops before it launches a prompt's last step. With "reject", its HTTP
server rejects every request, as it would one that is too long for it alone. Decode always
retracts a request every few steps, if it is running several.

`$SCALE` gives each layer that fp8 scale, as a checkpoint would. `$OTHER_POOL` makes the pool one of
an unknown class.
"""

import os
import runpy
import sys
import time

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.managers import scheduler
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from spoiling import fault

from altkv.sglang_plugin.compat.sender import KVSender

begin = KVSender.begin
validate = TokenizerManager._validate_one_request
make_layer, make_pool = RadixAttention.__init__, MHATokenToKVPool.__init__


def begin_and_stall(sender):
    begin(sender)
    while sender._req.extend_end == len(sender._req.origin_input_ids) and fault() == "stall":
        time.sleep(0.05)


def validate_and_reject(manager, request, input_ids, **options):
    if (
        manager.disaggregation_mode.value == "prefill"
        and len(input_ids) > 1
        and fault() == "reject"
    ):
        raise ValueError("the prompt is too long for this test")
    validate(manager, request, input_ids, **options)


def make_scaled_layer(layer, *arguments, **options):
    make_layer(layer, *arguments, **options)
    layer.k_scale_float = layer.v_scale_float = float(os.environ["SCALE"])
    layer.k_scale = layer.v_scale = torch.tensor(layer.k_scale_float)


def make_other_pool(pool, *arguments, **options):
    make_pool(pool, *arguments, **options)
    pool.__class__ = type("OtherPool", (MHATokenToKVPool,), {})


if "SCALE" in os.environ:
    RadixAttention.__init__ = make_scaled_layer
if "OTHER_POOL" in os.environ:
    MHATokenToKVPool.__init__ = make_other_pool
scheduler.TEST_RETRACT, scheduler.TEST_RETRACT_INTERVAL = True, 7
KVSender.begin = begin_and_stall
TokenizerManager._validate_one_request = validate_and_reject
del sys.argv[0]
sys.modules.pop(sys.argv[0], None)
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
