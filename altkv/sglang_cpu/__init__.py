"""Run SGLang's CUDA wheel with no GPU, for trying and testing.

Every SGLang process runs these two entry points. They do nothing unless `ALTKV_CPU=1`, and then
SGLang loads `platform` and applies `hooks`.
"""

import os


def cpu_platform() -> str | None:
    """Return the name of the platform's class, or None to leave the choice to SGLang."""
    return "altkv.sglang_cpu.platform.TorchCpuPlatform" if _on_cpu() else None


def register() -> None:
    """Replace the parts of SGLang that need a GPU or its CPU build."""
    if _on_cpu():
        from altkv.sglang_cpu import hooks

        hooks.register()


def _on_cpu() -> bool:
    return os.environ.get("ALTKV_CPU", "0").lower() not in ("", "0", "false")
