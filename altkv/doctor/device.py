"""The GPU, and the kernel backends on it."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch

from altkv.backends.watch import watch_pallas
from altkv.cache.paged import PagedCache
from altkv.core.spec import CacheSpec
from altkv.doctor.finding import Finding
from altkv.errors import AltKVError
from altkv.ops.api import read, reshard, write

DEVICES = Path("/dev")


def check_gpu() -> Finding:
    """Name the GPUs that torch can use, or say why it can use none."""
    if torch.cuda.is_available():
        gpus = Counter(
            f"{gpu.name} ({gpu.total_memory >> 30} GiB, sm_{gpu.major}{gpu.minor})"
            for gpu in map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        )
        return Finding("GPU", "ok", ", ".join(f"{count} x {name}" for name, count in gpus.items()))
    if not any(DEVICES.glob("nvidia[0-9]*")):
        remedy = "none is needed; to give a container one, start it with --gpus all"
        return Finding("GPU", "absent", "none, so altkv runs on the CPU", remedy)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1"):
        detail = f"hidden by CUDA_VISIBLE_DEVICES={visible!r}"
        return Finding("GPU", "warning", detail, "unset that variable")
    if torch.version.cuda is None:
        detail = f"there is one, but torch {torch.__version__} was built without CUDA"
        return Finding("GPU", "problem", detail, "install a CUDA build of torch")
    return Finding(
        "GPU",
        "problem",
        f"there is one, but torch, built for CUDA {torch.version.cuda}, cannot use it",
        "update the driver or install torch for the CUDA version that nvidia-smi shows, "
        "and check CUDA_VISIBLE_DEVICES",
    )


def check_kernels(backend: str, device: str) -> Finding:
    """Write some tokens, move them to another layout and block size, and read them back.

    Raises:
        AltKVError: They came back changed. A broken backend may raise anything else.
    """
    spec = CacheSpec(layers=1, kv_heads=2, head_dim=64, dtype="bfloat16", layout="HND")
    src, dst = (
        PagedCache.allocate(each, num_blocks=2, device=device)
        for each in (spec, replace(spec, layout="NHD", block_size=32))
    )
    rows = torch.randn(2, 16, 2, 64, device=device).bfloat16()
    with watch_pallas() as runs:
        write(src, 0, rows[0], rows[1], range(16, 32), backend=backend)
        reshard(src, [1], dst, [1], range(16), backend=backend)
    if not all(map(torch.equal, read(dst, 0, range(32, 48)), rows)):
        raise AltKVError("it moved the wrong bytes")
    detail = f"exact on {'the CPU' if device == 'cpu' else 'the GPU'}"
    lowerings = sorted({run.lowering for run in runs})
    if lowerings:
        detail += f" (lowering: {', '.join(lowerings)})"
    return Finding(f"{backend} kernels", "ok", detail)
