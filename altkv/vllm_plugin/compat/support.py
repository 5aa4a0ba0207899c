"""Which engines the connector serves, and what each of vLLM's cache managers keeps."""

from typing import Any

from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    CircularBufferManager,
    FullAttentionManager,
    MambaManager,
    RSWAManager,
    SlidingWindowManager,
)

from altkv.errors import AltKVError
from altkv.vllm_plugin.compat.engine import read_roles
from altkv.vllm_plugin.compat.hisparse import check_hisparse
from altkv.vllm_plugin.compat.ranks import check_prefill_context

# Those whose layers are resharded. A subclass may keep other tokens, so types must match exactly.
KNOWN_MANAGERS = (
    FullAttentionManager,
    RSWAManager,  # it drops only tokens that follow the prompt
    SlidingWindowManager,
    getattr(managers, "DFlashSlidingWindowManager", None),  # from vLLM 0.35
    ChunkedLocalAttentionManager,
    MambaManager,
)


def check_supported(vllm_config: Any, kv_cache_config: Any) -> None:
    """Refuse what the scheduler can tell as well as a worker, from the two configs.

    Raises:
        AltKVError: Naming the feature and the remedy.
    """
    parallel = vllm_config.parallel_config
    roles = read_roles(vllm_config.kv_transfer_config)
    check_prefill_context(parallel, receives=roles.receives)
    check_hisparse(vllm_config, kv_cache_config, sends=roles.sends)
    if parallel.enable_elastic_ep and not vllm_config.model_config.enforce_eager:
        raise AltKVError(
            "--enable-elastic-ep captures CUDA graphs while the engine serves, and a CUDA call by "
            "AltKVConnector's threads would break that capture: pass --enforce-eager, or leave "
            "out --enable-elastic-ep"
        )


def manager_of(group: Any) -> type:
    """Return the manager that says which tokens a group keeps. HiSparse's host pages keep all."""
    is_on_host = group.manager_cls is getattr(managers, "HiSparseSourceManager", None)
    return FullAttentionManager if is_on_host else group.manager_cls  # type: ignore[no-any-return]


def check_manager(group: Any) -> None:
    """Raise `AltKVError`, saying why, unless altkv knows which tokens a group keeps, and where."""
    if manager_of(group) not in KNOWN_MANAGERS:
        raise AltKVError(f"altkv does not know {group.manager_cls.__name__}")
    if not group.prefix_cacheable and group.manager_cls is not MambaManager:
        raise AltKVError("vLLM keeps its window out of the prefix cache")


def has_one_block(group: Any) -> bool:
    """Return whether one block stands for all of a request's tokens so far."""
    return issubclass(group.manager_cls, MambaManager | CircularBufferManager)


def local_attention(group: Any) -> dict[str, int]:
    """Return a group's `window` or `attention_chunk`, as a `CacheSpec` has it, if it has one."""
    if issubclass(group.manager_cls, SlidingWindowManager):
        # vLLM counts the tokens before the current one, and altkv that one too.
        return {"window": group.sliding_window_reach + 1}
    if issubclass(group.manager_cls, ChunkedLocalAttentionManager):
        return {"attention_chunk": group.manager_config.params.attention_chunk_size}
    return {}
