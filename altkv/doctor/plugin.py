"""Whether vLLM finds altkv's connector and attention backend."""

import os
from importlib import metadata

from altkv.core.extras import install_advice
from altkv.doctor.finding import Finding
from altkv.vllm_plugin.compat import version

CHECK = "vLLM plugin"
REINSTALL = "install altkv with pip into the environment that vLLM runs in"


def obstacle() -> Finding | None:
    """What can be told without importing vLLM, which is slow."""
    if not version.is_supported():
        return Finding(CHECK, "absent", f"needs vLLM {version.SUPPORTED}", install_advice("vllm"))
    if not metadata.entry_points(group="vllm.general_plugins", name="altkv"):
        return Finding(CHECK, "problem", "altkv's entry point is not installed", REINSTALL)
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and "altkv" not in allowed.split(","):
        detail = f"VLLM_PLUGINS={allowed!r} keeps vLLM from loading it"
        return Finding(CHECK, "problem", detail, "add altkv to that list, or unset it")
    return None


def check_plugin() -> Finding:
    """Load it as an engine does."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.plugins import load_general_plugins
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    load_general_plugins()
    KVConnectorFactory.get_connector_class_by_name("AltKVConnector")
    if not (path := AttentionBackendEnum.CUSTOM.get_path()).startswith("altkv."):
        return Finding(
            CHECK,
            "warning",
            f"vLLM finds AltKVConnector, but attention backend CUSTOM is {path}",
            "leave out --attention-backend CUSTOM, or keep that plugin out with VLLM_PLUGINS",
        )
    return Finding(CHECK, "ok", "vLLM finds AltKVConnector and attention backend CUSTOM")
