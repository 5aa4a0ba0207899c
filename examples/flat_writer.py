"""A Triton cache writer with a bug that only shows in some layouts. To find it, with no GPU:

altkv check --kernel examples/flat_writer.py:write --dtype bf16
"""

import torch
import triton
import triton.language as tl


@triton.jit
def write_token(
    rows, cache, slots, row_stride, block_stride, token_stride, size, count, TILE: tl.constexpr
):
    token = tl.program_id(0)
    slot = tl.load(slots + token)
    if slot >= 0:
        # The bug: one token's heads are taken to lie side by side in the cache.
        position = tl.arange(0, TILE)
        values = tl.load(rows + token * row_stride + position, mask=position < count)
        start = slot // size * block_stride + slot % size * token_stride
        tl.store(cache + start + position, values, mask=position < count)


def write(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    kv_cache_dtype: str,
    k_scale: torch.Tensor,
    v_scale: torch.Tensor,
) -> None:
    for rows, cache in ((key, key_cache), (value, value_cache)):
        count = rows[0].numel()
        sizes = (rows.stride(0), cache.stride(0), cache.stride(1), cache.shape[1], count)
        tile = triton.next_power_of_2(count)
        write_token[(len(slot_mapping),)](rows, cache, slot_mapping, *sizes, TILE=tile)
