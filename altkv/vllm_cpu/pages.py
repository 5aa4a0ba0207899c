"""How the CPU platform reads a cache: through vLLM's own view, not altkv's addressing."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.config import get_current_vllm_config_or_none
from vllm.distributed import get_dcp_group


def attend(
    queries: torch.Tensor,  # [tokens, heads, channels], like the result
    keys: torch.Tensor,  # [KV heads, tokens, channels], like `values`
    values: torch.Tensor,
    mask: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    batch = queries.transpose(0, 1)[None], keys[None], values[None]
    output = scaled_dot_product_attention(*batch, attn_mask=mask, scale=scale, enable_gqa=True)
    return output[0].transpose(0, 1)


class PageReader:
    """Under DCP each rank gathers the others' tokens, so no partial results need merging."""

    def __init__(self, dcp: int) -> None:
        self._dcp = dcp
        # vLLM settles the interleave after it has built the model.
        self._parallel: Any = getattr(get_current_vllm_config_or_none(), "parallel_config", None)

    def requests(
        self, cache: torch.Tensor, metadata: Any, window: int | None = None
    ) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
        """Each request's rows of the batch, its `[heads, tokens, channels]`, and their mask."""
        spans = pairwise(metadata.query_start_loc.tolist())
        lengths, tables = metadata.seq_lens.tolist(), metadata.block_table_tensor
        for (start, stop), length, table in zip(spans, lengths, tables, strict=False):
            if start == stop:
                continue
            queries = torch.arange(length - (stop - start), length)[:, None]
            reach = window or length
            tokens = torch.arange(max(0, int(queries[0]) - reach + 1), length)
            mask = (tokens <= queries) & (tokens > queries - reach)
            yield slice(start, stop), self._read(cache, table, tokens).transpose(0, 1), mask

    def _read(self, cache: torch.Tensor, table: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        def local(places: torch.Tensor) -> torch.Tensor:
            return cache[table[places // cache.shape[2]].long(), :, places % cache.shape[2]]

        if self._dcp == 1:
            return local(tokens)
        interleave = self._parallel.cp_kv_cache_interleave_size
        runs = tokens // interleave
        mine = local(runs // self._dcp * interleave + tokens % interleave)
        gathered: torch.Tensor = get_dcp_group().all_gather(mine[None].contiguous(), dim=0)
        return gathered[runs % self._dcp, torch.arange(len(tokens))]
