"""Run one kernel source compiled on CUDA tensors and interpreted on CPU tensors, in one process."""

import functools
import threading
from types import FunctionType
from typing import Any

import numpy as np
import torch
import triton
from triton.runtime.interpreter import InterpretedFunction

from altkv.errors import AltKVError

# The interpreter patches `triton.language` while it runs, and keeps its state in globals.
_INTERPRETER = threading.Lock()


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, **arguments: Any) -> Any:
    """Run a kernel on the device's current stream, compiling it if need be, or interpret it.

    Returns:
        On a GPU, the compiled kernel, for `relaunch`. On the CPU, None.

    Raises:
        AltKVError: If `TRITON_INTERPRET` keeps Triton from compiling for a GPU.
    """
    if device.type == "cpu":
        with _INTERPRETER, np.errstate(all="ignore"):
            _interpreted(kernel)[grid](**arguments)
        return None
    if isinstance(kernel, InterpretedFunction):
        raise AltKVError(
            "TRITON_INTERPRET is set, so Triton cannot compile kernels for the GPU: unset it. "
            "altkv interprets its kernels on CPU tensors without it"
        )
    with torch.cuda.device(device):
        return kernel[grid](**arguments)


def relaunch(compiled: Any, grid: tuple[int, int, int], device: torch.device, *values: Any) -> None:
    """Launch a compiled kernel on the current stream, with no search, checks or profiler hooks.

    `values` are all its arguments in order, and must fit what it was specialised on. Constants
    are not read, so anything can hold their places. A pointer is a tensor or, faster, an address.
    """
    index = torch._C._cuda_getDevice()
    if device.index in (index, None):
        run = compiled.run  # first, as this loads the kernel and so sets its `function`
        stream = torch._C._cuda_getCurrentRawStream(index)
        # The three Nones are the profiler's launch metadata, enter hook and exit hook.
        run(*grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *values)
    else:
        with torch.cuda.device(device):
            relaunch(compiled, grid, device, *values)


@functools.cache
def _interpreted(kernel: Any) -> Any:
    """A twin of `kernel` for the interpreter, which calls twins of its helpers.

    Triton chooses between compiling and interpreting when a function is decorated. Twins make
    that choice per launch, whenever Triton was imported. They cannot reach Triton's own jitted
    helpers (`tl.sum`, `tl.max`, `tl.zeros`, `tl.cdiv`), so the kernels must use builtins only.
    """
    source = kernel.fn
    scope = dict(source.__globals__)
    for name in source.__code__.co_names:
        if isinstance(scope.get(name), triton.JITFunction | InterpretedFunction):
            scope[name] = _interpreted(scope[name])
    twin = FunctionType(source.__code__, scope, source.__name__, source.__defaults__)
    twin.__annotations__ = source.__annotations__
    return InterpretedFunction(twin)


def pointer(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor as a kernel argument. fp8 goes as bytes, since older chips have no such type."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def addresses(argument: Any) -> Any:
    """An argument for `relaunch`, with each tensor's address in its place. It keeps none alive."""
    if isinstance(argument, tuple):
        return tuple(map(addresses, argument))
    return argument.data_ptr() if isinstance(argument, torch.Tensor) else argument
