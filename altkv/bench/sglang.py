"""SGLang's staging kernels, which gather NHD pages into a dense buffer and scatter them back."""

from functools import partial
from typing import Any

import numpy as np
import torch

from altkv.bench.timing import Call, load_peer
from altkv.cache.paged import PagedCache

NAME = "SGLang's staging"
MODULE = "sglang.srt.disaggregation.common.staging_buffer"
PAGES_LAYOUT = "LKBNHD"
STAGING_LAYOUT = "KLBNHD"  # with all of its blocks in use, in order


def staging_move(
    src: PagedCache,
    src_blocks: list[int],
    dst: PagedCache,
    dst_blocks: list[int],
    missing: dict[str, str],
) -> Call | None:
    """Return SGLang's gather if `dst` has `STAGING_LAYOUT`, and its scatter if `src` has.

    Without SGLang, return None and say why in `missing`.
    """
    spec = dst.spec
    gathering = spec.layout == STAGING_LAYOUT
    name = "gather_all_layers_to_staging" if gathering else "scatter_staging_to_kv"
    function = load_peer(NAME, f"{MODULE}:{name}", missing)
    if function is None:
        return None
    move = partial(function, buffers_aligned_16=True)
    if gathering:
        buffer_class: Any = load_peer(NAME, f"{MODULE}:StagingBuffer", missing)
        staging = buffer_class(len(dst.buffer), dst.device, dst.device.index)
        staging.buffer = dst.buffer
        heads = dst.holding.heads.start, len(dst.holding.heads)
        return partial(
            move, *_pools(src), np.array(src_blocks), staging, *heads, src.spec.block_size
        )
    table = torch.tensor(dst_blocks, device=dst.device)
    ranks = spec.tp, spec.tp, dst.rank, spec.kv_heads
    return partial(move, src.buffer, *_pools(dst), table, spec.block_size, *ranks)


def _pools(cache: PagedCache) -> list[list[torch.Tensor]]:
    """Return for K and for V each layer as `[slot, head, channel]`."""
    shape = cache.spec.layers, 2, cache.num_slots, len(cache.holding.heads), -1
    return [list(part) for part in cache.buffer.view(cache.dtype).view(shape).unbind(1)]
