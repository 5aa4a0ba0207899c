"""How the CPU platform reads a cache: through vLLM's own view, not altkv's addressing."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch.nn.functional import pad, scaled_dot_product_attention
from vllm.config import get_current_vllm_config_or_none
from vllm.distributed import get_dcp_group


def attend(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor,
    scale: float,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Compute one request's attention.

    Args:
        queries: `[new tokens, heads, channels]`.
        keys: `[KV heads, tokens, channels]`.
        values: `[KV heads, tokens, V channels]`.
        mask: `[new tokens, tokens]`, true where a query sees a key.
        scale: The factor of the scores.
        sinks: For each head, the score of a further token whose value is zero.

    Returns:
        `[new tokens, heads, V channels]`.
    """
    if sinks is not None:
        keys, values = (pad(part, (0, 0, 0, 1)) for part in (keys, values))
        biases = pad(torch.where(mask, 0.0, -torch.inf), (0, 1)).repeat(len(sinks), 1, 1)
        biases[..., -1] = sinks[:, None]
        mask = biases[None].to(queries.dtype)
    batch = queries.transpose(0, 1)[None], keys[None], values[None]
    output = scaled_dot_product_attention(*batch, attn_mask=mask, scale=scale, enable_gqa=True)
    return output[0].transpose(0, 1)


class PageReader:
    """Gathers each request's tokens from one layer's pages.

    Under DCP each rank gathers the others' tokens too, so no partial results need merging.

    Args:
        dcp: The number of ranks that share a request's tokens.
    """

    def __init__(self, dcp: int) -> None:
        self._dcp = dcp
        # Its interleave is read later, as vLLM decides that after it has built the model.
        self._parallel: Any = getattr(get_current_vllm_config_or_none(), "parallel_config", None)

    def requests(
        self, cache: torch.Tensor, metadata: Any, window: int | None = None
    ) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
        """Go through the requests that have new tokens in this step.

        Args:
            cache: `[blocks, heads, block size, channels]`.
            metadata: vLLM's `CommonAttentionMetadata`.
            window: How many tokens a query sees, itself included. None means all.

        Yields:
            A request's rows of the batch, the `[heads, tokens, channels]` that they can see, and
            the mask for `attend`.
        """
        row_ranges = pairwise(metadata.query_start_loc.tolist())
        lengths = metadata.seq_lens.tolist()
        tables = metadata.block_table_tensor
        for (start, stop), length, table in zip(row_ranges, lengths, tables, strict=False):
            if start == stop:
                continue
            first_new = length - (stop - start)
            visible = window or length
            new_tokens = torch.arange(first_new, length)[:, None]
            tokens = torch.arange(max(0, first_new - visible + 1), length)
            mask = (tokens <= new_tokens) & (tokens > new_tokens - visible)
            yield slice(start, stop), self._read(cache, table, tokens).transpose(0, 1), mask

    def _read(self, cache: torch.Tensor, table: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """Return `[tokens, heads, channels]`."""
        block_size = cache.shape[2]

        def read_local(positions: torch.Tensor) -> torch.Tensor:
            return cache[table[positions // block_size].long(), :, positions % block_size]

        if self._dcp == 1:
            return read_local(tokens)
        # Stripes of `interleave` tokens go to the ranks in turn. Every rank reads the position that
        # a token has on its owner, and only the owner's row is kept.
        interleave = self._parallel.cp_kv_cache_interleave_size
        stripes = tokens // interleave
        owners = stripes % self._dcp
        local = read_local(stripes // self._dcp * interleave + tokens % interleave)
        gathered: torch.Tensor = get_dcp_group().all_gather(local[None].contiguous(), dim=0)
        return gathered[owners, torch.arange(len(tokens))]
