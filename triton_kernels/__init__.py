"""The Triton backend: compiled for CUDA tensors, interpreted for CPU tensors."""

from altkv.triton_kernels.moves import reshard, summing_reshard
from altkv.triton_kernels.write import write

__all__ = ["reshard", "summing_reshard", "write"]
