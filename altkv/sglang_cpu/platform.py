"""A platform on which SGLang uses plain torch for every operation."""

import os
from typing import Any

from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform

# SGLang finds its platform while it is being imported, before it has loaded Triton or the compiler.
os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1", TORCH_COMPILE_DISABLE="1")


class TorchCpuPlatform(CpuDeviceMixin, SRTPlatform):
    """The CPU, as a platform from outside SGLang: its own needs a build that has no wheel."""

    _enum = PlatformEnum.OOT

    def apply_server_args_defaults(self, server_args: Any) -> None:
        """Choose for a decode server a backup that is not sized from the host's whole memory."""
        if server_args.disaggregation_decode_retraction_backup is None:
            server_args.disaggregation_decode_retraction_backup = "cpu_tensor"

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def get_compile_backend(self, mode: str | None = None) -> str:
        return "eager"

    def support_mamba_cache_extra_buffer(self) -> bool:
        return True

    def is_pin_memory_available(self, device: object = None) -> bool:
        return False
