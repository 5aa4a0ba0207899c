"""The Pallas backend: interpreted on the CPU, compiled on a GPU, and a form for TPUs.

It reads the same layout values as the Triton backend, and shares none of its arithmetic.
"""

from altkv.pallas_kernels.floats import Cast
from altkv.pallas_kernels.launch import Buffer, check_slot, reshard, write
from altkv.pallas_kernels.operands import BITS, Chip, chip_of

__all__ = ["BITS", "Buffer", "Cast", "Chip", "check_slot", "chip_of", "reshard", "write"]
