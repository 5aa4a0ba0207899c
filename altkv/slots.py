"""From block tables and token positions to slots, the only addresses that kernels are given."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from altkv.errors import AltKVError, check_tokens

Indices: TypeAlias = Sequence[int] | npt.NDArray[np.integer[Any]] | torch.Tensor
Slots: TypeAlias = npt.NDArray[np.int64]


def host_indices(name: str, values: Indices) -> Slots:
    """Read a list of whole numbers. One that is on a GPU is waited for."""
    try:
        array = np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values)
    except (TypeError, ValueError, RuntimeError):
        raise AltKVError(f"{name} must be a flat list of whole numbers") from None
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise AltKVError(
            f"{name} must be a flat list of whole numbers, "
            f"not {array.dtype} values of shape {array.shape}"
        )
    return array.astype(np.int64)


def token_slots(
    name: str, blocks: Indices, tokens: range, *, block_size: int, num_blocks: int, distinct: bool
) -> Slots:
    """The slot of each of `tokens`, under a block table that starts at token 0.

    Only the blocks that hold those tokens are looked at, so the others may be placeholders.
    With `distinct`, for a table that will be written, none of them may be in the table twice.
    """
    check_tokens(tokens)
    table = host_indices(name, blocks)
    if not tokens:
        return table[:0]
    first, stop = tokens.start // block_size, -(-tokens.stop // block_size)
    if stop > len(table):
        raise AltKVError(
            f"{name} has {len(table)} blocks of {block_size} tokens, but token {tokens.stop - 1} "
            f"needs {stop}: a block table starts at token 0"
        )
    used = table[first:stop]
    if (outside := used[(used < 0) | (used >= num_blocks)]).size:
        raise AltKVError(
            f"{name} names block {outside[0]}, but the cache has blocks 0 to {num_blocks - 1}"
        )
    if distinct:
        ordered = np.sort(used)
        earlier = np.intersect1d(used, table[:first]) if first else used[:0]
        if (twice := np.append(ordered[1:][ordered[1:] == ordered[:-1]], earlier)).size:
            raise AltKVError(
                f"{name} names block {twice[0]} twice, so tokens would overwrite each other"
            )
    slots = (used[:, None] * block_size + np.arange(block_size)).ravel()
    skipped = tokens.start - first * block_size
    return slots[skipped : skipped + len(tokens)]


def upload(slots: Slots, device: torch.device) -> torch.Tensor:
    """Put slots on a device, in order on its current stream, without waiting for it."""
    tensor = torch.from_numpy(slots)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
