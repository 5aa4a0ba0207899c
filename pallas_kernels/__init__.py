"""The Pallas kernels: interpreted on the CPU, compiled on a GPU, and a form for TPUs.

They read the same layout values as the Triton kernels, and share none of their arithmetic. `launch`
is the host's side, `tiled` the kernel for GPUs and the interpreter, and `tpu` the one for TPUs.
"""

from altkv.pallas_kernels.floats import Cast
from altkv.pallas_kernels.launch import Buffer, check_slot, reshard, write
from altkv.pallas_kernels.operands import BITS, Chip, chip_of

__all__ = ["BITS", "Buffer", "Cast", "Chip", "check_slot", "chip_of", "reshard", "write"]
