"""Whether NIXL moves a cache between two processes of this host, and by a faster way than TCP."""

import os

from rich.filesize import decimal

from altkv.deploy.models import PRESETS
from altkv.deploy.sides import parse_side
from altkv.doctor.finding import Finding

TRIAL_TOKENS = {"cpu": 256, "cuda": 2048}  # 32 and 256 MiB
# Bytes a second. On an H100, TCP from GPU memory carries 0.5e9, and CUDA IPC over 20 times that.
SLOW_GPU = 2e9


def check_transfer(device: str) -> Finding:
    """Run a short transfer on "cpu" or "cuda". It raises whatever loading or running it does."""
    from altkv.harness.ranks.transfer import run_transfer

    model = PRESETS["llama-3-8b"]
    prefill = parse_side("prefill", "layout=HND", model)
    decode = parse_side("decode", "layout=NHD", model)
    result = run_transfer(prefill, decode, TRIAL_TOKENS[device], device, lambda message: None)
    if not result.exact:
        detail = f"{result.wrong_bytes:,} bytes arrived wrong"
        return Finding("NIXL", "problem", detail, "run altkv check to see if a kernel is the cause")
    speed = result.bytes_transferred / result.seconds
    moved = (
        f"{result.bytes_transferred >> 20} MiB between two processes at {decimal(round(speed))}/s"
    )
    routes = describe_routes(device)
    if result.over_tcp:
        return Finding("NIXL", "warning", f"{moved}, over TCP{routes}", _tcp_remedy(device))
    if device == "cuda" and speed < SLOW_GPU:
        remedy = f"if nothing else is using the GPU, {_tcp_remedy(device)}"
        return Finding("NIXL", "warning", f"{moved}, which is the speed of TCP{routes}", remedy)
    not_tcp = "" if result.over_tcp is None else ", not over TCP"
    return Finding("NIXL", "ok", f"{moved}{not_tcp}{routes}")


def describe_routes(device: str) -> str:
    """Return, as the end of a sentence, which peers a rank would reach through host staging."""
    from altkv.transfer.data.routes import HostRoutes, has_rdma
    from altkv.transfer.protocol.links import Address

    if device != "cuda":
        return ""
    if HostRoutes(on_gpu=True, forced=False).offers_to(Address("127.0.0.1", 0)):
        return "; every peer goes through pinned host memory"
    return f"; other hosts go {'by RDMA' if has_rdma() else 'by TCP, through pinned host memory'}"


def _tcp_remedy(device: str) -> str:
    wanted = "cuda_ipc" if device == "cuda" else "sm"
    chosen = os.environ.get("UCX_TLS")
    if chosen:
        return f"unset UCX_TLS, which is {chosen!r}, or let it include {wanted}"
    return (
        f"run with UCX_PROTO_INFO=y to see why UCX does not use {wanted}; "
        "in a container, try --ipc=host"
    )
