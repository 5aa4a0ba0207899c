"""The moves between staging, which is torch's memory, and a cache that JAX holds.

On a GPU that torch can see, staging lies beside the cache and the kernels reach both. NIXL reaches
no other kind of device, so for a TPU, staging is in host memory, and JAX carries each chunk between
there and the device. A cache on the CPU goes the same way.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from altkv import pallas_kernels
from altkv.backends import Move, pallas_backend
from altkv.backends.slots import CPU, AnySlots, HostIndices, expand_on_host
from altkv.backends.watch import record
from altkv.bridge.dlpack import same_gpu
from altkv.bridge.pages import BITS
from altkv.core.layout import Conversion, Region
from altkv.pallas_kernels import Buffer

FEWEST_TOKENS = 16


def staging_device(device: Any) -> torch.device:
    """Return where the staging of a cache on this JAX device lies."""
    return same_gpu(device) or CPU


def reshard(
    src: Sequence[Region[Any]], dst: Sequence[Region[Any]], conversion: Conversion | None
) -> Move:
    """`Kernels.reshard`, where one side is JAX's buffers and the other is in one torch tensor.

    In that tensor a block is one token, and the slots that a move is given are in a row.
    """
    packing = isinstance(src[0].memories[0], Buffer)
    held, staged = (src, dst) if packing else (dst, src)
    buffer, memory = held[0].memories[0], staged[0].memories[0]
    in_place = pallas_backend.reshard(src, dst, conversion)

    def move(src_slots: AnySlots, dst_slots: AnySlots) -> None:
        (device,) = buffer.array.devices()  # which differs between the replicas of a rank
        if same_gpu(device) == memory.device:
            in_place(src_slots, dst_slots)
            return
        sources, targets = expand_on_host(src_slots), expand_on_host(dst_slots)
        chunk = _CarriedChunk(staged, targets if packing else sources)
        if packing:
            copy = chunk.regions(Buffer(chunk.blank_on(device), buffer.chip, donated=True))
            lowerings = pallas_kernels.reshard(src, sources, copy, chunk.slots, conversion)
            chunk.carry_back(copy[0].memories[0].array)
        else:
            copy = chunk.regions(Buffer(chunk.carry_to(device), buffer.chip))
            lowerings = pallas_kernels.reshard(copy, chunk.slots, dst, targets, conversion)
            # So that a kernel's failure is this request's, and not the engine's next step's.
            jax.block_until_ready([each.array for region in dst for each in region.memories])
        record("reshard", lowerings, chunk.nbytes)

    return move


class _CarriedChunk:
    """Some slots of staging, and their copy on a JAX device.

    The copy has room for a power of two of tokens, so that few sizes are ever compiled for.

    Attributes:
        slots: Where the tokens are in the copy.
    """

    def __init__(self, staged: Sequence[Region[torch.Tensor]], slots: HostIndices) -> None:
        memory, token_size = staged[0].memories[0], staged[0].strides.block
        first = int(slots[0])
        self._staged = staged
        self._bits = memory.view(BITS[memory.element_size()])
        self._size = len(memory)
        if token_size:  # else it is one row of zeros, which stands for every token
            self._bits = self._bits[first * token_size : (first + len(slots)) * token_size]
            self._size = max(FEWEST_TOKENS, 1 << (len(slots) - 1).bit_length()) * token_size
        self.slots = slots - first
        self.nbytes = self._bits.nbytes

    def regions(self, copy: Buffer) -> list[Region[Buffer]]:
        return [Region((copy,) * len(starts), starts, steps) for _, starts, steps in self._staged]

    def blank_on(self, device: Any) -> jax.Array:
        return jnp.zeros(self._size, pallas_kernels.BITS[self._bits.element_size()], device=device)

    def carry_to(self, device: Any) -> Any:
        values = self._bits.cpu().numpy()
        # np.pad copies, which matters: JAX may use host memory where it lies.
        return jax.device_put(np.pad(values, (0, self._size - len(values))), device)

    def carry_back(self, copy: jax.Array) -> None:
        self._bits.numpy()[:] = np.asarray(copy)[: len(self._bits)]
