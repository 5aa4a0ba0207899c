"""Move a paged KV cache between engines that differ in layout, parallelism, blocks or dtype."""

import importlib
from typing import TYPE_CHECKING, Any

from altkv.check.report import CheckFailed
from altkv.errors import AltKVError, TransferError
from altkv.groups import MixedSpec, StateSpec
from altkv.layout import layout_from_stride_order, stride_order_of
from altkv.pallas_runs import PallasRun, watch_pallas
from altkv.plan import Piece, Plan, plan_transfer
from altkv.spec import CacheSpec

if TYPE_CHECKING:
    from altkv.cache import PagedCache
    from altkv.check.run import check_kernel
    from altkv.jax_cache import JaxCache as JaxCache
    from altkv.mixed import MixedCache, StateCache
    from altkv.ops import read, reshard, write
    from altkv.transfer.receiver import Receiver
    from altkv.transfer.sender import Sender

__version__ = "0.1.0"

# These need torch, JAX or NIXL, so they load on first use.
_LAZY = {
    "PagedCache": "altkv.cache",
    "JaxCache": "altkv.jax_cache",
    "MixedCache": "altkv.mixed",
    "StateCache": "altkv.mixed",
    "check_kernel": "altkv.check.run",
    "read": "altkv.ops",
    "reshard": "altkv.ops",
    "write": "altkv.ops",
    "Receiver": "altkv.transfer.receiver",
    "Sender": "altkv.transfer.sender",
}

# JaxCache is public too, but `from altkv import *` must work without JAX.
__all__ = [
    "AltKVError",
    "CacheSpec",
    "CheckFailed",
    "MixedCache",
    "MixedSpec",
    "PagedCache",
    "PallasRun",
    "Piece",
    "Plan",
    "Receiver",
    "Sender",
    "StateCache",
    "StateSpec",
    "TransferError",
    "check_kernel",
    "layout_from_stride_order",
    "plan_transfer",
    "read",
    "reshard",
    "stride_order_of",
    "watch_pallas",
    "write",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'altkv' has no attribute {name!r}")
    if name == "JaxCache":
        importlib.import_module("altkv.backends").require_jax()
    value = globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
