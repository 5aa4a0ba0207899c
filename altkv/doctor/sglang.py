"""Whether there is an SGLang, and whether it finds altkv's transfer backend."""

from altkv.doctor.finding import Finding
from altkv.harness.sglang_engine import (
    PYTHON_VARIABLE,
    ask_python,
    find_sglang_python,
    sglang_version,
)
from altkv.sglang_plugin import BACKEND, SERIES

CHECK = "SGLang plugin"
REMEDY = (
    f"install sglang=={SERIES}.* and altkv into one environment, and name its Python in "
    f"{PYTHON_VARIABLE}; with no GPU, run `make sglang` in altkv's checkout"
)
_PRINT_BACKENDS = """
import argparse
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
load_plugins()
ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
print(*parser._option_string_actions["--disaggregation-transfer-backend"].choices)
"""


def check_sglang(device: str) -> Finding:
    """Have SGLang's Python load its plugins, as a server on that device does.

    Raises:
        AltKVError: That Python does not run, or its SGLang is missing, broken or unsupported.
    """
    python = find_sglang_python()
    if python is None:
        return Finding(CHECK, "absent", f"needs SGLang {SERIES}", REMEDY)
    version = sglang_version(python)
    env = {"ALTKV_CPU": "1"} if device == "cpu" else {}
    if BACKEND in ask_python(python, _PRINT_BACKENDS, env).split():
        return Finding(CHECK, "ok", f"SGLang {version} finds transfer backend {BACKEND} ({python})")
    detail = f"SGLang {version} has no transfer backend {BACKEND} ({python})"
    remedy = (
        "install altkv into that environment, and let SGLANG_PLUGINS and SGLANG_PLATFORM allow it"
    )
    return Finding(CHECK, "problem", detail, remedy)
