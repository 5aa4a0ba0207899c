"""`python -m faulty_sglang MODULE ARGUMENTS...` runs SGLang with the faults of `spoiling`.

With "stall", prefill also stops before it launches a prompt's last step. With "reject", its HTTP
server rejects every request, as it would one that is too long for it alone. Decode always
retracts a request every few steps, if it is running several, and logs each abort.

`$SCALE` gives each layer that fp8 scale, as a checkpoint would, but for two faults: "scale twice"
and "scale overlooked". `$OTHER_POOL` makes the pool one of an unknown class.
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

from altkv.sglang_plugin.compat import pools
from altkv.sglang_plugin.compat.receiver import KVReceiver
from altkv.sglang_plugin.compat.sender import KVSender

begin, abort = KVSender.begin, KVReceiver.abort
validate = TokenizerManager._validate_one_request
make_pool = MHATokenToKVPool.__init__


def begin_and_stall(sender):
    begin(sender)
    while sender._req.extend_end == len(sender._req.origin_input_ids) and fault() == "stall":
        time.sleep(0.05)


def abort_and_log(receiver):
    print("an abort has begun\n", end="")
    abort(receiver)
    print("an abort has returned\n", end="")


def validate_and_reject(manager, request, input_ids, **options):
    if (
        manager.disaggregation_mode.value == "prefill"
        and len(input_ids) > 1
        and fault() == "reject"
    ):
        raise ValueError("the prompt is too long for this test")
    validate(manager, request, input_ids, **options)


def scale(kind):
    """An attribute of a layer, whatever SGLang sets it to."""

    def read(layer):
        return kind(float(os.environ["SCALE"]) * (2 if fault() == "scale twice" else 1))

    return property(read, lambda layer, value: None)


def make_other_pool(pool, *arguments, **options):
    make_pool(pool, *arguments, **options)
    pool.__class__ = type("OtherPool", (MHATokenToKVPool,), {})


def unpinned(make):
    return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)


if "--lora-paths" in sys.argv:  # SGLang's adapters pin memory, which needs a GPU
    torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)
    torch.Tensor.pin_memory = lambda tensor: tensor
if "SCALE" in os.environ:
    RadixAttention.k_scale = RadixAttention.v_scale = scale(torch.tensor)
    RadixAttention.k_scale_float = RadixAttention.v_scale_float = scale(float)
    read_scale = pools._read_scale
    pools._read_scale = lambda *given: 1.0 if fault() == "scale overlooked" else read_scale(*given)
if "OTHER_POOL" in os.environ:
    MHATokenToKVPool.__init__ = make_other_pool
scheduler.TEST_RETRACT, scheduler.TEST_RETRACT_INTERVAL = True, 7
KVSender.begin, KVReceiver.abort = begin_and_stall, abort_and_log
TokenizerManager._validate_one_request = validate_and_reject
del sys.argv[0]
sys.modules.pop(sys.argv[0], None)
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
