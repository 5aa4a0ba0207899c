"""Lists of slots and blocks from callers, checked on the host before any kernel sees them."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, Union

import numpy as np
import numpy.typing as npt

from altkv.core.layout import Slots
from altkv.errors import AltKVError

if TYPE_CHECKING:
    import torch

Indices: TypeAlias = Union[Sequence[int], npt.NDArray[np.integer[Any]], "torch.Tensor"]
HostIndices: TypeAlias = npt.NDArray[np.int64]
HostSlots: TypeAlias = Slots[HostIndices]


def is_tensor(value: object) -> TypeGuard["torch.Tensor"]:
    """Whether `value` is a torch tensor. This does not load torch."""
    module = sys.modules.get("torch")
    return module is not None and isinstance(value, module.Tensor)


def host_indices(name: str, values: Indices) -> HostIndices:
    """Return a copy of a list of whole numbers, or refuse it. One on a GPU is waited for."""
    try:
        array = np.asarray(values.cpu() if is_tensor(values) else values)
    except (TypeError, ValueError, RuntimeError):
        raise AltKVError(f"{name} must be a flat list of whole numbers") from None
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise AltKVError(
            f"{name} must be a flat list of whole numbers, "
            f"not {array.dtype} values of shape {array.shape}"
        )
    if array.dtype == np.uint64:  # the largest would come out negative
        array = array.clip(max=np.iinfo(np.int64).max)
    return array.astype(np.int64)


def check_blocks(name: str, slots: HostSlots, *, num_blocks: int, distinct: bool) -> None:
    """Refuse a block table that is too short for its tokens, or names a block that it must not.

    Only the blocks that hold those tokens must be among the cache's `num_blocks`. With `distinct`,
    for a table that will be written, none of them may also be earlier in the table.
    """
    if not slots.tokens:
        return
    check_table_length(name, slots)
    span = slots.used
    used = slots.blocks[span]
    outside = used[used.view(np.uint64) >= num_blocks]  # unsigned, negative ids are large
    if outside.size:
        raise AltKVError(
            f"{name} names block {outside[0]}, but the cache has blocks 0 to {num_blocks - 1}"
        )
    if distinct and len(set(slots.blocks[: span.stop].tolist())) < span.stop:
        seen = set(slots.blocks[: span.start].tolist())
        for block in used.tolist():
            if block in seen:
                raise AltKVError(
                    f"{name} names block {block} twice, so tokens would overwrite each other"
                )
            seen.add(block)


def check_table_length(name: str, slots: Slots[Any]) -> None:
    """Refuse a block table that ends before its tokens do."""
    if slots.tokens and slots.used.stop > len(slots.blocks):
        raise AltKVError(
            f"{name} has {len(slots.blocks)} blocks of {slots.block_size} tokens, but token "
            f"{slots.tokens[-1]} needs {slots.used.stop}: a block table starts at token 0"
        )
