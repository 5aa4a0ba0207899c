"""The Triton backend: compiled for CUDA tensors, interpreted for CPU tensors."""

from altkv.triton_kernels.completion import Courier
from altkv.triton_kernels.reshard_launch import reshard, tracked_reshard
from altkv.triton_kernels.write_kernel import write

__all__ = ["Courier", "reshard", "tracked_reshard", "write"]
