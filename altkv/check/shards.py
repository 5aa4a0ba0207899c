"""What a rank holds, found by dealing the model out, where the plan has formulas."""

import math

import torch

from altkv.check.cases import CacheCase, Case


def held_layers(case: Case, pool: CacheCase) -> list[int]:
    dealt = torch.arange(case.layers).split_with_sizes(pool.stages or [case.layers])
    return dealt[pool.stage].tolist()


def held_heads(case: Case, pool: CacheCase) -> list[int]:
    """Each head is repeated if there are more shards than heads."""
    shards = pool.tp // pool.dcp
    dealt = torch.arange(case.heads).repeat_interleave(max(1, shards // case.heads))
    return dealt.view(shards, -1).repeat_interleave(pool.dcp, dim=0)[pool.rank].tolist()


def held_tokens(pool: CacheCase) -> torch.Tensor:
    """The position in the request of each slot along the rank's block table."""
    rounds = -(-pool.num_slots // pool.interleave)
    dealt = torch.arange(rounds * pool.dcp * pool.interleave).view(rounds, pool.dcp, -1)
    return dealt[:, pool.rank % pool.dcp].flatten()[: pool.num_slots].contiguous()


def first_live_token(case: Case, pool: CacheCase) -> int:
    """The start of the block that has the oldest token which the next one attends to."""
    if case.window is None:
        return 0
    span = (
        math.lcm(pool.block_size, pool.interleave) * pool.dcp if pool.dcp > 1 else pool.block_size
    )
    return max(range(0, max(0, case.tokens[1] + 1 - case.window) + 1, span))
