"""What SGLang does on a CPU whatever its platform, and cannot do without its CPU build."""

import multiprocessing
import os
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from altkv.sglang_cpu import recurrent

_TORCH_ATTENTION = "srt.layers.attention.torch_native_backend.TorchNativeAttnBackend"
_STATE_BACKEND = "srt.layers.attention.hybrid_linear_attn_backend.MambaAttnBackendBase"
_CONV = "kernels.ops.mamba.causal_conv1d_triton.CausalConv1dOp"
_MLA_PATHS = "srt.models.deepseek_common.attention_backend_handler"


def register() -> None:
    """Register the hooks. SGLang applies them once every plugin has loaded."""
    for target, hook, kind in [
        # These pin threads and set up an all-reduce in shared memory. Gloo needs neither.
        ("srt.distributed.bootstrap._bind_threads_if_cpu", _skip, HookType.REPLACE),
        ("srt.distributed.bootstrap._init_cpu_threads_env", _skip, HookType.REPLACE),
        ("srt.layers.rotary_embedding.factory.get_rope_wrapper", _general_rope, HookType.AROUND),
        (f"{_MLA_PATHS}.AttentionBackendRegistry.get_handler", _latents_only, HookType.REPLACE),
        (f"{_TORCH_ATTENTION}._run_sdpa_forward_extend", _read_own_pool, HookType.AROUND),
        (f"{_TORCH_ATTENTION}._run_sdpa_forward_decode", _read_own_pool, HookType.AROUND),
        (f"{_CONV}.forward_native", recurrent.run_triton, HookType.REPLACE),
        (f"{_STATE_BACKEND}.__init__", recurrent.prepare_kernels, HookType.BEFORE),
        ("srt.disaggregation.nixl.transport._mem_kind", _host_memory, HookType.REPLACE),
        ("srt.entrypoints.engine._set_envs_and_config", _choose_start_method, HookType.AFTER),
    ]:
        HookRegistry.register(f"sglang.{target}", hook, kind)
    HookRegistry.register("triton.runtime.Autotuner.run", recurrent.skip_tuning, HookType.BEFORE)


def _skip(**_: object) -> None:
    pass


def _general_rope(get_rope_wrapper: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Ask for the rotary embedding of no device, as the CPU's takes only DeepSeek's YaRN."""
    return get_rope_wrapper(*arguments, **options | {"device": None})


def _latents_only(*_: object) -> Any:
    """Have MLA always attend over its latents, as torch's backend reads keys only from the pool."""
    return pkgutil.resolve_name(f"sglang.{_MLA_PATHS}._dispatch_mla_subtype")


def _read_own_pool(attend: Callable[..., Any], self: Any, *arguments: Any, **options: Any) -> Any:
    """Give a windowed layer its own pool's slots. Torch's backend would use the full pool's."""
    if self.use_sliding_window_kv_pool and options["sliding_window_size"]:
        from sglang.srt.layers.attention.torch_native_backend import IdSpaceKind

        query, output, keys, values, table, rows, *rest = arguments
        slots = self.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, table[rows].flatten())
        table, rows = slots.view(len(rows), -1), torch.arange(len(rows))
        arguments = (query, output, keys, values, table, rows, *rest)
    return attend(self, *arguments, **options)


def _host_memory(device: int) -> str:
    """Tell SGLang's own NIXL backend that the cache is not on a GPU."""
    return "DRAM"


def _choose_start_method(*_: object, **__: object) -> None:
    """Fork the scheduler and the detokenizer, or each would import SGLang all over again."""
    multiprocessing.set_start_method(os.environ.get("ALTKV_CPU_START_METHOD", "fork"), force=True)
