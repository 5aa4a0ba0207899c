"""Whether vLLM finds altkv's connector and attention backend, and its own `triton_kernels`."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from altkv.core.extras import install_advice
from altkv.doctor.finding import Finding
from altkv.vllm_plugin.compat import version

CHECK = "vLLM plugin"
REINSTALL = "install altkv with pip into the environment that vLLM runs in"
# vLLM takes any top-level package of this name for OpenAI's, in place of the copy that it ships.
SHADOWED = "triton_kernels"
_PRINT_LOCATION = f"""
import importlib.util
spec = importlib.util.find_spec("{SHADOWED}")
if spec:
    print(next(iter(spec.submodule_search_locations or [spec.origin])))
"""


def find_obstacle() -> Finding | None:
    """Return a reason why vLLM cannot load the plugin, if one shows without importing vLLM."""
    if not (version.is_supported() or version.is_newer()):
        detail = f"needs vLLM {version.SUPPORTED} or {version.OLDEST}"
        return Finding(CHECK, "absent", detail, install_advice("vllm"))
    if not metadata.entry_points(group="vllm.general_plugins", name="altkv"):
        return Finding(CHECK, "problem", "altkv's entry point is not installed", REINSTALL)
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and "altkv" not in allowed.split(","):
        detail = f"VLLM_PLUGINS={allowed!r} keeps vLLM from loading it"
        return Finding(CHECK, "problem", detail, "add altkv to that list, or unset it")
    return None


def check_plugin() -> Finding:
    """Load the plugin as an engine does. It raises whatever vLLM does."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.plugins import load_general_plugins
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    load_general_plugins()
    KVConnectorFactory.get_connector_class_by_name("AltKVConnector")
    path = AttentionBackendEnum.CUSTOM.get_path()
    if not path.startswith("altkv."):
        return Finding(
            CHECK,
            "warning",
            f"vLLM finds AltKVConnector, but attention backend CUSTOM is {path}",
            "leave out --attention-backend CUSTOM, or keep that plugin out with VLLM_PLUGINS",
        )
    return Finding(CHECK, "ok", "vLLM finds AltKVConnector and attention backend CUSTOM")


def check_shadow() -> Finding:
    """Look for another `triton_kernels` on Python's path, and then in the current folder."""
    on_path = _locate_shadow("-P")
    if on_path:
        detail = f"{on_path} shadows the copy that vLLM's MoE kernels are written for"
        if on_path.resolve() == (Path(__file__).parents[1] / SHADOWED).resolve():
            return Finding(SHADOWED, "problem", detail, f"take {on_path.parent} out of PYTHONPATH")
        remedy = f"unless it is OpenAI's, at the version that vLLM wants, remove {on_path}"
        return Finding(SHADOWED, "warning", detail, remedy)
    in_folder = _locate_shadow()
    if in_folder:
        detail = f"{in_folder} would shadow vLLM's if vLLM were started here with python -m"
        remedy = "start it with the vllm command, or from another folder, or set PYTHONSAFEPATH=1"
        return Finding(SHADOWED, "warning", detail, remedy)
    return Finding(SHADOWED, "ok", "nothing shadows vLLM's")


def _locate_shadow(*python_flags: str) -> Path | None:
    """Ask a fresh interpreter, as the `vllm` command is one. Nothing that it finds is run."""
    output = subprocess.check_output([sys.executable, *python_flags, "-c", _PRINT_LOCATION])
    return Path(os.fsdecode(output).rstrip("\n")).absolute() if output else None
