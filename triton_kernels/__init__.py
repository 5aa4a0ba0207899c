"""The Triton backend: compiled for CUDA tensors, interpreted for CPU tensors."""

from altkv.triton_kernels.completion import PinnedArgsPool
from altkv.triton_kernels.reshard_launch import reshard, tracked_reshard
from altkv.triton_kernels.write_kernel import write

__all__ = ["PinnedArgsPool", "reshard", "tracked_reshard", "write"]
