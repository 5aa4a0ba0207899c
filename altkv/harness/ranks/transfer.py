"""`altkv transfer`: start a process for each rank, move a cache between them, and check it."""

import math
import os
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch

from altkv.backends import require_jax
from altkv.cache.paged import hardware_name
from altkv.core.groups import StateSpec, groups_of
from altkv.core.plan import plan_transfer
from altkv.core.spec import CacheSpec
from altkv.core.tokens import local_range
from altkv.deploy.sides import Side, staging_bytes
from altkv.errors import AltKVError
from altkv.harness.ranks.group import RankGroup
from altkv.harness.ranks.memory import check_memory
from altkv.harness.ranks.rank import Arrival, RankConfig

MAX_LOCAL_RANKS = 64
PATIENCE_SECONDS = 600.0  # the group watches for ranks that die; an interpreted kernel is slow
SPARE_BLOCKS = {"prefill": 3, "decode": 8}  # left out of the request, and so never to change
MIN_BYTES_TO_TELL_TCP = 1 << 20  # a smaller payload could be confused with the messages about it


@dataclass(frozen=True)
class TransferResult:
    """What `altkv transfer` reports. The fields are its JSON keys."""

    exact: bool
    wrong_bytes: int
    seconds: float  # of the transfer alone, after a warm-up
    bytes_transferred: int
    staging_bytes: int  # of one rank
    hardware: str
    over_tcp: bool | None = None  # whether the payload went that way, if Linux can tell


def run_transfer(
    prefill: Side, decode: Side, num_tokens: int, device: str, progress: Callable[[str], None]
) -> TransferResult:
    """Move one request from prefill's ranks to decode's, and check every byte of decode's pools.

    Args:
        prefill: The sending side.
        decode: The receiving side.
        num_tokens: The request's length.
        device: "cpu" or "cuda". The ranks are dealt to the GPUs in turn.
        progress: Called with a line about each stage.

    Raises:
        AltKVError: The sides do not fit each other, or the ranks do not fit this host.
        TransferError: A rank died, or the transfer failed.
    """
    sides = prefill, decode
    if _uses_pallas(sides):
        require_jax()
    configs = _rank_configs(sides, num_tokens, device)
    staging = staging_bytes(sides, device)
    check_memory(configs, num_tokens, staging)
    plan = plan_transfer(prefill.spec, decode.spec, range(num_tokens))
    tokens = range(num_tokens)

    progress(f"Starting {len(configs)} ranks and writing the cache")
    with RankGroup(configs) as group:
        senders, receivers = group.senders, group.receivers
        group.begin_call(senders, "set_request", _block_tables(prefill, num_tokens), num_tokens)
        group.begin_call(receivers, "set_request", _block_tables(decode, num_tokens), num_tokens)
        group.collect(configs)
        addresses = _open_endpoints(group, staging)
        for ticket in ("warm-up", "timed"):
            group.call(senders, "offer", ticket)
        group.begin_call(senders, "serve_offers")

        progress("Connecting and warming up")
        group.call(receivers, "receive", "warm-up", addresses, _warm_up_tokens(sides, tokens))
        group.call(receivers, "wipe")

        progress("Transferring")
        tcp_before = sum(group.call(receivers, "tcp_bytes_received"))
        arrivals: list[Arrival] = group.call(receivers, "receive", "timed", addresses, tokens)
        tcp_bytes = sum(group.call(receivers, "tcp_bytes_received")) - tcp_before

        progress("Checking every byte")
        wrong_bytes = sum(group.call(receivers, "wrong_bytes"))

    nbytes = sum(arrival.nbytes for arrival in arrivals)
    started = min(arrival.started for arrival in arrivals)
    # The handshake has come over TCP, so a count of 0 means that Linux keeps none.
    can_tell_tcp = tcp_before > 0 and nbytes >= MIN_BYTES_TO_TELL_TCP
    return TransferResult(
        exact=wrong_bytes == 0 and nbytes == plan.nbytes,
        wrong_bytes=wrong_bytes,
        seconds=max(arrival.ended for arrival in arrivals) - started,
        bytes_transferred=nbytes,
        staging_bytes=arrivals[0].staging_bytes,
        hardware=hardware_name(torch.device(device)),
        over_tcp=tcp_bytes >= nbytes if can_tell_tcp else None,
    )


def _uses_pallas(sides: tuple[Side, Side]) -> bool:
    return any(side.backend == "pallas" for side in sides)


def _rank_configs(sides: tuple[Side, Side], num_tokens: int, device: str) -> list[RankConfig]:
    ranks = [(side, rank) for side in sides for rank in range(side.spec.ranks)]
    if len(ranks) > MAX_LOCAL_RANKS:
        raise AltKVError(
            f"that is {len(ranks)} processes, and the limit is {MAX_LOCAL_RANKS}: lower tp or pp"
        )
    return [
        RankConfig(
            side.role,
            rank,
            specs=(sides[0].spec, sides[1].spec),
            pool_blocks=tuple(
                _block_counts(side, group, num_tokens)[1] for group in groups_of(side.spec)
            ),
            device="cpu" if device == "cpu" else f"cuda:{index % torch.cuda.device_count()}",
            backend=side.backend,
            threads=max(1, len(os.sched_getaffinity(0)) // len(ranks)),
        )
        for index, (side, rank) in enumerate(ranks)
    ]


def _block_counts(side: Side, group: CacheSpec | StateSpec, num_tokens: int) -> tuple[int, int]:
    """Return how many blocks the request takes in a group, and how many the group's pool has."""
    if isinstance(group, StateSpec):
        return 1, 2
    slots = range(num_tokens // group.tokens_per_slot)
    needed = math.ceil(len(local_range(group, 0, slots)) / group.block_size)
    return needed, needed + SPARE_BLOCKS[side.role]


def _block_tables(side: Side, num_tokens: int) -> list[list[int]]:
    """Draw the request's blocks from each group's pool, in an order that differs by side."""
    tables = []
    for number, group in enumerate(groups_of(side.spec)):
        needed, pool = _block_counts(side, group, num_tokens)
        tables.append(random.Random(f"{side.role} {number}").sample(range(pool), needed))
    return tables


def _open_endpoints(group: RankGroup, staging: int) -> list[str]:
    """Open one on every rank, and return the senders' addresses."""
    settings = {
        "model": "altkv transfer",
        "timeout_seconds": PATIENCE_SECONDS,
        "staging_bytes": staging,
    }
    group.begin_call(group.receivers, "open_endpoint", settings)
    group.begin_call(group.senders, "open_endpoint", settings | {"lease_seconds": PATIENCE_SECONDS})
    group.collect(group.receivers)
    return group.collect(group.senders)


def _warm_up_tokens(sides: tuple[Side, Side], tokens: range) -> range:
    """Return the fewest tokens that make every pair of ranks connect, and compile its kernels."""
    if _uses_pallas(sides):  # it compiles for each length of chunk, and Triton once for all
        return tokens
    ratios = [cache.tokens_per_slot for cache in sides[0].model.attention]
    period = math.lcm(*(side.dcp * side.interleave for side in sides), *ratios)
    return tokens[-period:]
