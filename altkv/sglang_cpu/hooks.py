"""What SGLang does on a CPU whatever its platform, and cannot do without its CPU build."""

import multiprocessing
import os
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType


def register() -> None:
    """Register the hooks. SGLang applies them once every plugin has loaded."""
    for target, hook, kind in [
        # These pin threads and set up an all-reduce in shared memory. Gloo needs neither.
        ("distributed.bootstrap._bind_threads_if_cpu", _skip, HookType.REPLACE),
        ("distributed.bootstrap._init_cpu_threads_env", _skip, HookType.REPLACE),
        ("layers.rotary_embedding.factory.get_rope_wrapper", _general_rope, HookType.AROUND),
        ("disaggregation.nixl.transport._mem_kind", _host_memory, HookType.REPLACE),
        ("entrypoints.engine._set_envs_and_config", _choose_start_method, HookType.AFTER),
    ]:
        HookRegistry.register(f"sglang.srt.{target}", hook, kind)


def _skip(**_: object) -> None:
    pass


def _general_rope(get_rope_wrapper: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Ask for the rotary embedding of no device, as the CPU's takes only DeepSeek's YaRN."""
    return get_rope_wrapper(*arguments, **options | {"device": None})


def _host_memory(device: int) -> str:
    """Tell SGLang's own NIXL backend that the cache is not on a GPU."""
    return "DRAM"


def _choose_start_method(*_: object, **__: object) -> None:
    """Fork the scheduler and the detokenizer, or each would import SGLang all over again."""
    multiprocessing.set_start_method(os.environ.get("ALTKV_CPU_START_METHOD", "fork"), force=True)
