"""Whether there is an SGLang, and whether it finds altkv's transfer backend."""

import json
import os
import subprocess

from altkv.doctor.finding import MAX_DETAIL_CHARACTERS, PATIENCE_SECONDS, Finding
from altkv.errors import AltKVError
from altkv.harness.sglang_engine import PYTHON_VARIABLE, SGLANG_ENVIRONMENT, find_sglang_python
from altkv.sglang_plugin import BACKEND, SERIES, check_version

CHECK = "SGLang plugin"
REMEDY = (
    f"install sglang=={SERIES}.* and altkv into one environment, and name its Python in "
    f"{PYTHON_VARIABLE}; with no GPU, run `make sglang` in altkv's checkout"
)
_PRINT_VERSION = """
import importlib.metadata, json
print(json.dumps(importlib.metadata.version("sglang")))
"""
_PRINT_BACKENDS = """
import argparse, json
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
load_plugins()
ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
print(json.dumps(list(parser._option_string_actions["--disaggregation-transfer-backend"].choices)))
"""


def check_sglang(device: str) -> Finding:
    """Have SGLang's Python load its plugins, as a server on that device does.

    Raises:
        AltKVError: That Python does not run, or its SGLang is missing, broken or unsupported.
    """
    python = find_sglang_python()
    if python is None:
        return Finding(CHECK, "absent", f"needs SGLang {SERIES}", REMEDY)
    env = os.environ | SGLANG_ENVIRONMENT | ({"ALTKV_CPU": "1"} if device == "cpu" else {})
    version = json.loads(_last_line(python, _PRINT_VERSION, env))
    check_version(version)
    if BACKEND in json.loads(_last_line(python, _PRINT_BACKENDS, env)):
        return Finding(CHECK, "ok", f"SGLang {version} finds transfer backend {BACKEND} ({python})")
    detail = f"SGLang {version} has no transfer backend {BACKEND} ({python})"
    remedy = (
        "install altkv into that environment, and let SGLANG_PLUGINS and SGLANG_PLATFORM allow it"
    )
    return Finding(CHECK, "problem", detail, remedy)


def _last_line(python: str, code: str, env: dict[str, str]) -> str:
    done = subprocess.run(
        [python, "-P", "-c", code],
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        timeout=PATIENCE_SECONDS,
    )
    if done.returncode or not done.stdout.strip():
        why = done.stderr.strip().rpartition("\n")[2][:MAX_DETAIL_CHARACTERS]
        raise AltKVError(f"{python} does not load SGLang: {why or 'it prints nothing'}")
    return done.stdout.strip().rpartition("\n")[2]
