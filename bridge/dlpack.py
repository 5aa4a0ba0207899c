"""The same memory as a torch tensor and as a JAX array.

An engine's tensor never crosses as it is. JAX refuses a view with gaps, and writes a permuted one
in the wrong order without saying so. Instead the whole allocation crosses, flat, and the strides
travel beside it. It crosses as integers of at most 32 bits, which JAX never narrows.
"""

import contextlib
import functools
from typing import Any

import jax
import torch
from torch.utils.dlpack import from_dlpack

from altkv.bridge.pages import BITS
from altkv.errors import AltKVError

# On the CPU, JAX silently copies what is not aligned. On a GPU, its kernels assume that it is.
ALIGNMENT = {"cpu": 64, "cuda": 256}


def can_share(tensor: torch.Tensor) -> bool:
    """Return whether the allocation that `tensor` lies in is aligned as JAX needs."""
    return tensor.untyped_storage().data_ptr() % ALIGNMENT[tensor.device.type] == 0


def to_jax(tensor: torch.Tensor) -> jax.Array:
    """Return the whole allocation that `tensor` lies in, flat and with no copy.

    `tensor` starts at its `storage_offset()` in the result. JAX's work on it comes after what the
    current torch stream has queued.

    Raises:
        AltKVError: The allocation is not aligned, or JAX cannot see its device.
    """
    storage = tensor.untyped_storage()
    device = tensor.device
    if not can_share(tensor):
        raise AltKVError(
            f"JAX cannot share an allocation at address {storage.data_ptr():#x}: "
            f"it must be a multiple of {ALIGNMENT[device.type]}, as torch's own are"
        )
    jax_device(device)  # refuses a device that JAX cannot see
    size = tensor.element_size()
    flat = torch.empty(0, dtype=BITS[size], device=device)
    return _import(flat.set_(storage, 0, (storage.nbytes() // size,), (1,)))


def array_of(tensor: torch.Tensor) -> jax.Array:
    """Return a small tensor for JAX to read, in its own shape. It is copied if it must be."""
    if tensor.element_size() > 4:
        raise AltKVError(f"JAX would cut {tensor.dtype} to 32 bits: view it as pairs of int32")
    tensor = tensor.detach().contiguous()
    if tensor.data_ptr() % ALIGNMENT[tensor.device.type]:
        tensor = tensor.clone()
    return _import(tensor)


def to_torch(array: jax.Array) -> torch.Tensor:
    """Return the array's memory, with no copy. The current torch stream waits for it."""
    if array.is_deleted():
        raise AltKVError("this JAX array was donated: use the cache that the operation returned")
    with _current(torch_device(array)):
        return from_dlpack(array)


def take_back(array: jax.Array, tensor: torch.Tensor) -> None:
    """End a donation of `to_jax(tensor)`, and confirm that `array` was written where it lay."""
    if to_torch(array).data_ptr() != tensor.untyped_storage().data_ptr():
        raise AltKVError(
            "JAX wrote to a copy of the cache, which torch will not see: use the triton backend"
        )


@functools.cache
def jax_device(device: torch.device) -> Any:
    """Return JAX's name for a torch device, or refuse one that JAX cannot see.

    torch and NIXL number a GPU as CUDA does. JAX calls that number its hardware id, and it is not
    the GPU's position among JAX's devices once JAX has been given only some of them.
    """
    try:
        visible = jax.local_devices(backend=device.type)
    except RuntimeError:
        remedy = "install 'jax[cuda13]'" if device.type == "cuda" else "add cpu to JAX_PLATFORMS"
        raise AltKVError(f"JAX cannot see device {device}: {remedy}") from None
    if device.type == "cpu":
        return visible[0]
    by_hardware_id = {gpu.local_hardware_id: gpu for gpu in visible}
    if (device.index or 0) not in by_hardware_id:
        raise AltKVError(
            f"JAX cannot see device {device}, only GPUs {list(by_hardware_id)}: add it to "
            "JAX_CUDA_VISIBLE_DEVICES, or to the local_device_ids of jax.distributed.initialize"
        )
    return by_hardware_id[device.index or 0]


def same_gpu(device: Any) -> torch.device | None:
    """Return torch's name for a JAX device, or None unless that is a GPU which torch can see."""
    if device.platform != "gpu" or device.local_hardware_id >= torch.cuda.device_count():
        return None
    return torch.device("cuda", device.local_hardware_id)


def torch_device(array: jax.Array) -> torch.device:
    """Return torch's name for the device of `array`, or refuse one that torch cannot reach."""
    (device,) = array.devices()
    named = torch.device("cpu") if device.platform == "cpu" else same_gpu(device)
    if named is None:
        raise AltKVError(f"torch cannot reach an array on {device}: move it to the CPU")
    return named


def _import(tensor: torch.Tensor) -> jax.Array:
    with _current(tensor.device):
        array: jax.Array = jax.dlpack.from_dlpack(tensor)
    return array


def _current(device: torch.device) -> Any:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
