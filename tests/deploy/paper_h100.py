"""vLLM's CUDA platform for an H100 that is not there: enough to build models, and to run nothing.

Importing this chooses the platform, so it must come before vLLM, in a process of its own. vLLM
then picks its GPU classes and attention backends by its own rules.
"""

# ruff: noqa: E402

import os
import sys
from types import ModuleType
from unittest import mock

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_LOGGING_LEVEL="ERROR", ALTKV_CPU="0")
os.environ.update(HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")

import torch

# These link to the CUDA driver.
EXTENSIONS = (
    *("_C_stable_libtorch", "_moe_C_stable_libtorch", "_flashmla_C", "_flashmla_extension_C"),
    *("vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C", "_flashkda_C"),
)
sys.modules.update({f"vllm.{name}": ModuleType(name) for name in EXTENSIONS})

import vllm.platforms
from vllm.platforms.cuda import NonNvmlCudaPlatform
from vllm.platforms.interface import DeviceCapability


class PaperH100(NonNvmlCudaPlatform):
    device_type = "meta"
    get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(9, 0))
    get_device_name = classmethod(lambda cls, device_id=0: "NVIDIA H100 80GB HBM3")
    get_device_total_memory = classmethod(lambda cls, device_id=0: 80 << 30)
    num_compute_units = classmethod(lambda cls, device_id=0: 132)
    current_device = classmethod(lambda cls: torch.device("meta"))
    device_count = classmethod(lambda cls: 16)


vllm.platforms._current_platform = PaperH100()

# These must not find the kernels below, as they would register shapes for them.
import vllm._cpu_ops
import vllm._custom_ops


class NoKernels:
    """A namespace of `torch.ops` in which each kernel exists, and says no to any question."""

    def __getattr__(self, name):
        return mock.Mock(return_value=False)


torch.ops._C = torch.ops._flashkda_C = NoKernels()
