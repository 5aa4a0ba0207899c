"""Two of vLLM's kernels, adapted to signatures that `altkv check` knows. Both need a GPU:

altkv check --kernel examples/kernel_adapters.py:cp_gather --signature gather --dtype bf16
altkv check --kernel examples/kernel_adapters.py:diffkv --head-size 192 --v-head-size 128
"""

from vllm import _custom_ops as ops
from vllm.v1.attention.ops import triton_reshape_and_cache_flash as triton_ops


def cp_gather(cache, dst, tables, cu_seq_lens, token_to_seq, num_tokens, dtype, scale, starts):
    """It only copies, and counts the tokens by the rows of `dst`."""
    ops.cp_gather_cache(cache, dst[:num_tokens], tables, cu_seq_lens, len(tables), starts)


def diffkv(key, value, key_cache, value_cache, *rest):
    """It takes one tensor, in which each head's V follows its K."""
    shape = (*key_cache.shape[:3], key.shape[2] + value.shape[2])
    kv_cache = key_cache.as_strided(shape, key_cache.stride())
    triton_ops.triton_reshape_and_cache_flash_diffkv(key, value, kv_cache, *rest)
