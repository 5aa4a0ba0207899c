"""Hooks that let SGLang's Triton kernels for recurrent layers run in Triton's interpreter."""

import contextlib
import sys
from functools import partial
from typing import Any

import torch
import triton.language as tl

_DELTA_NET_KERNELS = "sglang.kernels.ops.attention.fla."


def run_triton(op: Any, *arguments: Any, **options: Any) -> Any:
    """Stand in for the plain torch version that an op lacks."""
    return op.forward_triton(*arguments, **options)


def skip_tuning(autotuner: Any, *_: object, **__: object) -> None:
    """Leave a kernel one configuration, as only a GPU can time several."""
    del autotuner.configs[1:]


def prepare_kernels(*_: object, **__: object) -> None:
    """Mend what the kernels take for granted, once the model has imported them."""
    from sglang.kernels.ops.mamba import causal_conv1d_triton
    from sglang.srt.layers.attention.mamba import causal_conv1d, mamba

    # Mamba 2 imports its convolutions only on an accelerator.
    for name in ("causal_conv1d_fn", "causal_conv1d_update"):
        setattr(mamba, name, getattr(causal_conv1d, name))
        setattr(mamba, f"{name}_triton", getattr(causal_conv1d_triton, name))

    # Launchers select their tensors' device.
    vars(torch.cpu).setdefault("device", contextlib.nullcontext)

    # The interpreter replaces Triton's builtins during a launch, and so misses copies of them.
    for path, module in list(sys.modules.items()):
        for name in ("exp", "exp2", "log", "log2") if path.startswith(_DELTA_NET_KERNELS) else ():
            if vars(module).get(name) is getattr(tl, name):
                setattr(module, name, partial(_call_builtin, name))
    # It also runs loops in Python, whose counters one kernel casts.
    if kernels := sys.modules.get(f"{_DELTA_NET_KERNELS}chunk_delta_h"):
        vars(kernels)["range"] = lambda *bounds: map(_Counter, range(*bounds))


class _Counter(int):
    def to(self, dtype: object) -> int:
        return int(self)


def _call_builtin(name: str, value: Any) -> Any:
    return getattr(tl, name)(value)
