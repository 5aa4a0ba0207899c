"""Move a paged KV cache between engines that differ in layout, tensor parallelism or block size."""

import importlib
from typing import TYPE_CHECKING, Any

from altkv.errors import AltKVError, TransferError
from altkv.layout import layout_from_stride_order, stride_order_of
from altkv.plan import Piece, Plan, plan_transfer
from altkv.spec import CacheSpec

if TYPE_CHECKING:
    from altkv.cache import PagedCache
    from altkv.ops import read, reshard, write
    from altkv.transfer.receiver import Receiver
    from altkv.transfer.sender import Sender

# These need torch or NIXL, so they load on first use.
_LAZY = {
    "PagedCache": "altkv.cache",
    "read": "altkv.ops",
    "reshard": "altkv.ops",
    "write": "altkv.ops",
    "Receiver": "altkv.transfer.receiver",
    "Sender": "altkv.transfer.sender",
}

__all__ = [
    "AltKVError",
    "CacheSpec",
    "PagedCache",
    "Piece",
    "Plan",
    "Receiver",
    "Sender",
    "TransferError",
    "layout_from_stride_order",
    "plan_transfer",
    "read",
    "reshard",
    "stride_order_of",
    "write",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'altkv' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
