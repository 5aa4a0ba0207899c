"""Whether a vLLM that altkv has not been tested with still calls the connector as it expects.

A method that vLLM has renamed or stopped calling raises nothing. The connector would just do
nothing, and every request would be computed twice.
"""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import vllm
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA
from vllm.v1.core.sched.scheduler import Scheduler as VllmScheduler

from altkv.core.extras import installed
from altkv.errors import AltKVError
from altkv.vllm_plugin.compat import version
from altkv.vllm_plugin.compat.log import get_logger

logger = get_logger(__name__)

# The methods without which no cache moves, or blocks are never freed.
REQUIRED_HOOKS = (
    "bind_kv_cache_manager",
    "set_xfer_handshake_metadata_pp_aware",
    "on_new_request",
    "get_num_new_matched_tokens",
    "update_state_after_alloc",
    "build_connector_meta",
    "update_connector_output",
    "request_finished_all_groups",
    "has_pending_push_work",
    "register_kv_caches",
    "get_handshake_metadata",
    "bind_connector_metadata",
    "wait_for_save",
    "get_transfer_results",
    "build_connector_worker_meta",
)
SCHEDULER_METHODS = ("_handle_failed_recving", "_unreserve_parked")  # which `waiting.py` calls
ENGINE_SOURCE = Path(vllm.__file__).parent / "v1"  # the scheduler, engine core and workers
_NAMES_A_CONNECTOR = re.compile(r"(?<!ec_)connector|kv_transfer")  # an encoder's has like methods


def check_hooks(connector: type) -> None:
    """On a newer vLLM than those tested, check each of `REQUIRED_HOOKS`, and log a warning.

    A hook must be in vLLM's interface, with the parameters that `connector` takes, and the engine's
    source must call it.

    Raises:
        AltKVError: Naming each hook for which that does not hold.
    """
    if not version.is_newer():
        return
    if faults := list(find_faults(connector)):
        raise unsupported("; ".join(faults))
    logger.warning(
        "altkv has been tested up to vLLM %s, and this is %s. It has the hooks that altkv needs, "
        "but compare some answers with those of a single engine before you rely on it",
        version.SUPPORTED,
        installed("vllm"),
    )


def find_faults(connector: type) -> Iterator[str]:
    """Yield, in words, what is wrong with each hook."""
    calls = re.compile(r"\.(\w+)\(")
    called = {
        name
        for path in ENGINE_SOURCE.rglob("*.py")
        for line in path.read_text(encoding="utf-8").splitlines()
        if _NAMES_A_CONNECTOR.search(line)
        for name in calls.findall(line.partition("#")[0])
    }
    for name in REQUIRED_HOOKS:
        hook = getattr(KVConnectorBase_V1, name, None) or getattr(SupportsHMA, name, None)
        if hook is None:
            yield f"its connectors have no {name}"
        elif _parameters(hook) != _parameters(getattr(connector, name)):
            yield f"its {name} takes ({', '.join(_parameters(hook))})"
        elif name not in called:
            yield f"it never calls {name}"
    for name in SCHEDULER_METHODS:
        if not hasattr(VllmScheduler, name):
            yield f"its scheduler has no {name}"


def unsupported(fault: str) -> AltKVError:
    """Return the error for a vLLM that does not call the connector as it expects."""
    return AltKVError(
        f"AltKVConnector cannot work in vLLM {installed('vllm')}, as {fault}: "
        f"install vLLM {version.SUPPORTED}, or a later altkv"
    )


def _parameters(method: object) -> list[str]:
    assert callable(method)
    return list(inspect.signature(method).parameters)[1:]
