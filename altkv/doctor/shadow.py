"""vLLM takes any top-level `triton_kernels` for OpenAI's, in place of the copy that it ships."""

import os
import subprocess
import sys
from pathlib import Path

from altkv.doctor.finding import Finding

CHECK = "triton_kernels"
# What a fresh interpreter would import, as the `vllm` command is one. Nothing found is run.
FIND = f"""
import importlib.util
if spec := importlib.util.find_spec("{CHECK}"):
    print(next(iter(spec.submodule_search_locations or [spec.origin])))
"""


def check_shadow() -> Finding:
    if found := _find("-P"):
        detail = f"{found} shadows the copy that vLLM's MoE kernels are written for"
        if found.resolve() == (Path(__file__).parents[1] / CHECK).resolve():
            return Finding(CHECK, "problem", detail, f"take {found.parent} out of PYTHONPATH")
        remedy = f"unless it is OpenAI's, at the version that vLLM wants, remove {found}"
        return Finding(CHECK, "warning", detail, remedy)
    if found := _find():
        detail = f"{found} would shadow vLLM's if vLLM were started here with python -m"
        remedy = "start it with the vllm command, or from another folder, or set PYTHONSAFEPATH=1"
        return Finding(CHECK, "warning", detail, remedy)
    return Finding(CHECK, "ok", "nothing shadows vLLM's")


def _find(*flags: str) -> Path | None:
    output = subprocess.check_output([sys.executable, *flags, "-c", FIND])
    return Path(os.fsdecode(output).rstrip("\n")).absolute() if output else None
