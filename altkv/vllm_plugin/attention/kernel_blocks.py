"""`ALTKV_KERNEL_BLOCK`: have vLLM split each of its blocks into smaller ones for the kernels."""

import os
from typing import Any

from altkv.errors import AltKVError


class KernelBlocks:
    """Goes before a vLLM attention backend."""

    @classmethod
    def get_supported_kernel_block_sizes(cls, kv_cache_spec: Any = None) -> Any:
        sizes = super().get_supported_kernel_block_sizes(kv_cache_spec)  # type: ignore[misc]
        if not (text := os.environ.get("ALTKV_KERNEL_BLOCK")):
            return sizes
        asked = int(text) if text.isdecimal() else 0
        fits = (asked == s if isinstance(s, int) else asked % s.base == 0 for s in sizes)
        if not asked or not any(fits):
            names = [str(s) if isinstance(s, int) else f"a multiple of {s.base}" for s in sizes]
            raise AltKVError(
                f"ALTKV_KERNEL_BLOCK is {text!r}: use {' or '.join(names)}, or unset it"
            )
        return [asked]
