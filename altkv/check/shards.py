"""What a rank holds, found by dealing the model out, where the plan has formulas."""

import math

import torch

from altkv.check.cases import CacheCase, Case


def held_layers(case: Case, cache: CacheCase) -> list[int]:
    """Return the model's number for each layer of the rank's stage."""
    dealt = torch.arange(case.layers).split_with_sizes(cache.stages or [case.layers])
    return dealt[cache.stage].tolist()


def held_heads(case: Case, cache: CacheCase) -> list[int]:
    """Return the model's number for each of the rank's heads.

    Each head is repeated if there are more shards than heads. The ranks of a DCP group have the
    same shard.
    """
    shards = cache.tp // cache.dcp
    dealt = torch.arange(case.heads).repeat_interleave(max(1, shards // case.heads))
    return dealt.view(shards, -1).repeat_interleave(cache.dcp, dim=0)[cache.rank].tolist()


def held_tokens(cache: CacheCase) -> torch.Tensor:
    """Return the position in the request of each slot along the rank's block table."""
    rounds = math.ceil(cache.num_slots / cache.interleave)
    dealt = torch.arange(rounds * cache.dcp * cache.interleave).view(rounds, cache.dcp, -1)
    return dealt[:, cache.rank % cache.dcp].flatten()[: cache.num_slots].contiguous()


def first_live_token(case: Case, cache: CacheCase) -> int:
    """Return the start of the block that has the oldest token which the next one attends to."""
    if case.window is None and case.attention_chunk is None:
        return 0
    span = cache.block_size
    if cache.dcp > 1:  # a block is dropped only where it ends on all ranks
        span = math.lcm(cache.block_size, cache.interleave) * cache.dcp
    if case.window:
        oldest = max(0, case.tokens[1] + 1 - case.window)
    else:
        oldest = max(range(0, case.tokens[1] + 1, case.attention_chunk or 1))
    return max(range(0, oldest + 1, span))
