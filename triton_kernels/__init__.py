"""The Triton backend: compiled for CUDA tensors, interpreted for CPU tensors."""

from altkv.triton_kernels.moves import reshard, tracked_reshard
from altkv.triton_kernels.parcels import Courier
from altkv.triton_kernels.write import write

__all__ = ["Courier", "reshard", "tracked_reshard", "write"]
