"""The Triton kernels: compiled for CUDA tensors, and interpreted for CPU tensors.

Each `*_kernel` module is device code, and the `*_launch` beside it is the host's side. `tiles`
holds what was tuned.
"""

from altkv.triton_kernels.completion import PinnedArgsPool
from altkv.triton_kernels.reshard_launch import reshard, tracked_reshard
from altkv.triton_kernels.write_launch import write

__all__ = ["PinnedArgsPool", "reshard", "tracked_reshard", "write"]
