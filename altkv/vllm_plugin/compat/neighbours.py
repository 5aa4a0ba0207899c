"""The other connectors of an engine that runs altkv under vLLM's `MultiConnector`.

vLLM gives each of them a config that names it alone. So a worker asks for its outermost connector,
and in the scheduler `MultiConnector` is made to leave itself on the allocator that it passes down.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from altkv.errors import AltKVError
from altkv.vllm_plugin.compat import version
from altkv.vllm_plugin.compat.engine import read_roles


class Neighbours(NamedTuple):
    """What the connector must know of the engine's whole `--kv-transfer-config`.

    Attributes:
        hand_over: Whether another connector also moves caches from prefill to decode, as
            `NixlConnector` does and an offloading connector does not.
        recompute_failed_loads: Whether `kv_load_failure_policy` is `recompute`.
    """

    hand_over: bool
    recompute_failed_loads: bool


def in_worker(connector: Any) -> Neighbours:
    """Return the neighbours of a worker's connector.

    Raises:
        AltKVError: If it cannot work beside them.
    """
    outermost = get_kv_transfer_group() if has_kv_transfer_group() else connector
    return _read(connector, outermost)


def in_scheduler(connector: Any, kv_cache_manager: Any) -> Neighbours:
    """Do as `in_worker`, given what vLLM passes to `bind_kv_cache_manager`."""
    return _read(connector, getattr(kv_cache_manager, "_altkv_outermost", connector))


def _read(connector: Any, outermost: Any) -> Neighbours:
    connectors = list(_leaves(outermost))
    others = [
        other
        for other in connectors
        if other is not connector and other._cache_hit_source is CacheHitSource.P2P
    ]
    if others and connectors.index(others[0]) < connectors.index(connector):
        raise AltKVError(
            f"{type(others[0]).__name__} would take AltKVConnector's requests before that has seen "
            "them: list AltKVConnector first among MultiConnector's connectors"
        )
    if others and version.is_oldest() and read_roles(connector._kv_transfer_config).sends:
        raise AltKVError(
            f"vLLM {version.OLDEST}'s MultiConnector passes on only one connector's addresses, so "
            f"beside {type(others[0]).__name__}, AltKVConnector can only receive: make it a "
            f"kv_consumer without bidirectional_kv_xfer, or use vLLM {version.SUPPORTED}"
        )
    policy = outermost._kv_transfer_config.kv_load_failure_policy
    return Neighbours(hand_over=bool(others), recompute_failed_loads=policy == "recompute")


def _leaves(connector: Any) -> Iterator[Any]:
    if isinstance(connector, MultiConnector):
        for child in connector.sub_connectors:
            yield from _leaves(child)
    else:
        yield connector


_bind_kv_cache_manager = MultiConnector.bind_kv_cache_manager


def watch_multi_connector() -> None:
    """Call this before vLLM binds its allocator, so that `in_scheduler` can find the others."""

    def bind_kv_cache_manager(connector: Any, kv_cache_manager: Any) -> None:
        vars(kv_cache_manager).setdefault("_altkv_outermost", connector)
        _bind_kv_cache_manager(connector, kv_cache_manager)

    MultiConnector.bind_kv_cache_manager = bind_kv_cache_manager
