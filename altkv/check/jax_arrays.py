"""A write for a JAX kernel: copies of the case as arrays, and the caches that it returns."""

from typing import Any

import numpy as np
import torch

from altkv.backends import require_jax
from altkv.bridge.pages import BITS
from altkv.check.exceptions import WrongResult
from altkv.check.oracle import DeviceInputs, Oracle


def prepare(device: torch.device) -> None:
    """Raise `AltKVError` unless JAX is installed and sees the device."""
    require_jax()
    from altkv.bridge.dlpack import jax_device

    jax_device(device)


def arguments(oracle: Oracle, inputs: DeviceInputs) -> tuple[object, ...]:
    """Return a value for each parameter of the signature `jax`. The kernel may donate any."""
    key_cache, value_cache = _caches(oracle, inputs.target)
    rows = inputs.key, inputs.value
    given = (*rows, key_cache, value_cache, inputs.slots.int(), inputs.k_scale, inputs.v_scale)
    return tuple(None if tensor is None else _to_jax(tensor) for tensor in given)


def store(oracle: Oracle, inputs: DeviceInputs, result: Any) -> None:
    """Put the caches that a kernel returned where the oracle looks for them.

    Raises:
        WrongResult: If they are not like those that it was given.
    """
    import jax

    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise WrongResult(f"it returned {type(result).__name__}, not (key_cache, value_cache)")
    image = inputs.target.clone()
    for name, view, array in zip(
        ("key_cache", "value_cache"), _caches(oracle, image), result, strict=True
    ):
        if view is None:
            continue
        wanted = f"{_dtype_name(view)}{list(view.shape)}"
        is_array = isinstance(array, jax.Array)
        found = f"{array.dtype}{list(array.shape)}" if is_array else type(array).__name__
        if found != wanted:
            raise WrongResult(f"it returned {found} for {name}, which is {wanted}")
        bits = torch.from_numpy(np.array(array, order="C").view(np.uint8))
        view.view(image.dtype).copy_(bits.view(image.dtype))
    # Only the values are taken, as a TPU kernel fills the padding of the rows that it writes.
    oracle.target.arrange(inputs.target).copy_(oracle.target.arrange(image))
    # XLA moves bf16 through float32 on the CPU, so no kernel there can promise a NaN's own bits.
    expected = oracle.expected.view_as(image).to(image.device)
    nans = [bits.view(oracle.target.dtype).float().isnan() for bits in (inputs.target, expected)]
    inputs.target.copy_(torch.where(nans[0] & nans[1], expected, inputs.target))


def _caches(oracle: Oracle, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """View the written layer with its axes in the order of memory. `tpu` has K and V as one."""
    memory, case = oracle.target, oracle.case
    if case.cache.layout == "tpu":
        layers, _ = memory.engine_tensors(image)
        return layers[case.layer], None
    axes = ["BNHD".index(axis) for axis in case.cache.order.removeprefix("LK")]
    key, value = (part[case.layer].permute(axes) for part in memory.parts(image.view(memory.dtype)))
    return key, value


def _dtype_name(tensor: torch.Tensor) -> str:
    """torch and JAX have the same names."""
    return str(tensor.dtype).removeprefix("torch.")


def _to_jax(tensor: torch.Tensor) -> Any:
    import jax

    from altkv.bridge.dlpack import jax_device

    bits = tensor.view(BITS[tensor.element_size()]).cpu().numpy().copy()
    return jax.device_put(
        bits.view(jax.numpy.dtype(_dtype_name(tensor))), jax_device(tensor.device)
    )
