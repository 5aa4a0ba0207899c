"""The entry points that vLLM finds. Every vLLM process runs them, so they only register names.

Nothing else of the plugin is imported until an engine asks for it by one of those names.
"""

import os

_GPU_BACKEND = "altkv.vllm_plugin.attention.gpu.Backend"
_CPU_BACKEND = "altkv.vllm_cpu.attention.TorchBackend"


def register() -> None:
    """Offer `AltKVConnector`, and the `CUSTOM` attention backend unless another plugin has it."""
    try:
        from altkv.vllm_plugin.compat import registry

        registry.add_connector("AltKVConnector", "altkv.vllm_plugin.connector")
        registry.add_custom_backend(_CPU_BACKEND if _on_cpu() else _GPU_BACKEND)
    except (ImportError, AttributeError):
        # A vLLM too far from the supported one must still start for those who do not use altkv.
        from altkv.vllm_plugin.compat.version import is_supported

        if is_supported():
            raise


def cpu_platform() -> str | None:
    """With `ALTKV_CPU=1`, return the platform that runs the official vLLM wheel on the CPU."""
    if not _on_cpu():
        return None
    # vLLM's model runner is written in Triton, which has to be told before it is imported.
    os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1", TORCH_COMPILE_DISABLE="1")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    return "altkv.vllm_cpu.platform.AltKVCpuPlatform"


def _on_cpu() -> bool:
    return os.environ.get("ALTKV_CPU", "0").lower() not in ("", "0", "false")
