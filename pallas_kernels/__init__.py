"""The Pallas kernels: interpreted on the CPU, compiled on a GPU, and a form for TPUs.

They read the same layout values as the Triton kernels. `launch` is the host's side, `mosaic` the
kernel for Hopper and later, `tiled` the one for the interpreter and older GPUs, and `tpu` the one
for TPUs.
"""

from altkv.pallas_kernels.floats import Cast
from altkv.pallas_kernels.groups import ArrayAddress, Buffer
from altkv.pallas_kernels.launch import check_slot, reshard, write
from altkv.pallas_kernels.operands import BITS, Chip, chip_of

__all__ = [
    "BITS",
    "ArrayAddress",
    "Buffer",
    "Cast",
    "Chip",
    "check_slot",
    "chip_of",
    "reshard",
    "write",
]
