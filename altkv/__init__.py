"""Move a paged KV cache between engines that differ in layout, parallelism, blocks or dtype."""

import importlib
from typing import TYPE_CHECKING, Any

from altkv.backends.watch import PallasRun, watch_pallas
from altkv.core.groups import MixedSpec, StateSpec
from altkv.core.identity import Identity
from altkv.core.layout import layout_from_stride_order, stride_order_of
from altkv.core.opaque import OpaquePages
from altkv.core.plan import Piece, Plan, plan_transfer
from altkv.core.spec import CacheSpec
from altkv.errors import AltKVError, TransferError

if TYPE_CHECKING:
    from altkv.cache.jax import JaxCache as JaxCache
    from altkv.cache.jax_mixed import JaxMixedCache as JaxMixedCache
    from altkv.cache.jax_sharded import ShardedJaxCache as ShardedJaxCache
    from altkv.cache.jax_state import JaxStateCache as JaxStateCache
    from altkv.cache.mixed import MixedCache
    from altkv.cache.paged import PagedCache
    from altkv.cache.state import StateCache
    from altkv.check.report import CheckFailed
    from altkv.check.run import check_kernel
    from altkv.ops.api import read, reshard, write
    from altkv.transfer.data.options import NixlOptions
    from altkv.transfer.endpoint import serve
    from altkv.transfer.engine.identity import prompt_identity
    from altkv.transfer.receiver import Receiver
    from altkv.transfer.sender import Sender
    from altkv.transfer.stream import Stream

__version__ = "0.1.0"

# These need torch, JAX, NIXL or the checker, so they load on first use.
_LAZY = {
    "PagedCache": "altkv.cache.paged",
    "JaxCache": "altkv.cache.jax",
    "JaxMixedCache": "altkv.cache.jax_mixed",
    "JaxStateCache": "altkv.cache.jax_state",
    "ShardedJaxCache": "altkv.cache.jax_sharded",
    "MixedCache": "altkv.cache.mixed",
    "StateCache": "altkv.cache.state",
    "CheckFailed": "altkv.check.report",
    "check_kernel": "altkv.check.run",
    "read": "altkv.ops.api",
    "reshard": "altkv.ops.api",
    "write": "altkv.ops.api",
    "NixlOptions": "altkv.transfer.data.options",
    "serve": "altkv.transfer.endpoint",
    "prompt_identity": "altkv.transfer.engine.identity",
    "Receiver": "altkv.transfer.receiver",
    "Stream": "altkv.transfer.stream",
    "Sender": "altkv.transfer.sender",
}

# JAX's caches are public too, but `from altkv import *` must work without JAX.
__all__ = [
    "AltKVError",
    "CacheSpec",
    "CheckFailed",
    "Identity",
    "MixedCache",
    "MixedSpec",
    "NixlOptions",
    "OpaquePages",
    "PagedCache",
    "PallasRun",
    "Piece",
    "Plan",
    "Receiver",
    "Sender",
    "StateCache",
    "StateSpec",
    "Stream",
    "TransferError",
    "check_kernel",
    "layout_from_stride_order",
    "plan_transfer",
    "prompt_identity",
    "read",
    "reshard",
    "serve",
    "stride_order_of",
    "watch_pallas",
    "write",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'altkv' has no attribute {name!r}")
    if "Jax" in name:
        importlib.import_module("altkv.backends").require_jax()
    value = globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
