"""The environment variables that choose altkv's kernels, and the size of their blocks."""

import os
from typing import Any

from altkv.backends import check_backend, require_jax
from altkv.errors import AltKVError
from altkv.vllm_plugin.compat.attention import allows_block_size, describe_block_size


def kernel_backend() -> str | None:
    """Return the kernels that `ALTKV_BACKEND` names, for the cache update and the connector.

    Raises:
        AltKVError: If there are none of that name, or they need JAX and it is missing.
    """
    name = os.environ.get("ALTKV_BACKEND")
    if not name:
        return None
    name = check_backend(name)
    if name == "pallas":
        require_jax()
    return name


class KernelBlocks:
    """With `ALTKV_KERNEL_BLOCK`, has vLLM split its blocks into smaller ones for the kernels.

    List it before a vLLM attention backend among a class's bases.
    """

    @classmethod
    def get_supported_kernel_block_sizes(cls, kv_cache_spec: Any = None) -> Any:
        """Return the size that was asked for, or raise `AltKVError` if the backend lacks it."""
        rules = super().get_supported_kernel_block_sizes(kv_cache_spec)  # type: ignore[misc]
        text = os.environ.get("ALTKV_KERNEL_BLOCK")
        if not text:
            return rules
        size = int(text) if text.isdecimal() else 0
        if not size or not any(allows_block_size(rule, size) for rule in rules):
            choices = " or ".join(map(describe_block_size, rules))
            raise AltKVError(f"ALTKV_KERNEL_BLOCK is {text!r}: use {choices}, or unset it")
        return [size]
