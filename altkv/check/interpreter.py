"""Triton's interpreter, set up so that someone else's kernel gives what it would on a GPU."""

import functools
import inspect
import os
from typing import Any, NoReturn

import numpy as np
import torch

DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
}


def interpret_like_a_gpu() -> None:
    """Turn the interpreter on, and correct its casts. This lasts, so call it only in a worker.

    Its own casts misround, do not saturate, and lose infinities and subnormals, which would fail
    a kernel that is right.
    """
    os.environ.setdefault("TRITON_INTERPRET", "1")
    from triton.language.extra import cuda, libdevice
    from triton.runtime import interpreter

    # The interpreter has no libdevice. A call would give None, and fail later as if it were wrong.
    for module in (libdevice, cuda.libdevice):
        for name, _ in inspect.getmembers(module, inspect.isfunction):
            setattr(module, name, functools.partial(_unsupported, name))

    original = interpreter._convert_float

    def convert(data: Any, source: Any, target: Any, rounding: Any) -> Any:
        truncates = rounding is not None and rounding.name == "RTZ"
        if truncates or source.name not in DTYPES or target.name not in DTYPES:
            return original(data, source, target, rounding)
        raw = torch.from_numpy(np.frombuffer(data.tobytes(), np.uint8).copy())
        values, dtype = raw.view(DTYPES[source.name]).float(), DTYPES[target.name]
        if dtype.itemsize == 1:
            values = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
        bits = values.to(dtype).view(torch.uint8).numpy()
        return bits.view(f"u{dtype.itemsize}").reshape(data.shape)

    interpreter._convert_float = convert


def _unsupported(name: str, *arguments: object, **options: object) -> NoReturn:
    raise NotImplementedError(f"libdevice.{name} not supported in interpreter mode")
