"""`altkv doctor`: run the checks in `altkv.doctor` and a short transfer, and print the findings."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import typer
from rich.filesize import decimal

from altkv.backends import MODULES
from altkv.cli.options import Json, read_sides
from altkv.cli.output import FAILED, show_json, show_progress, show_rows, stdout
from altkv.core.extras import install_advice
from altkv.doctor.finding import Finding, described

TRIAL_TOKENS = {"cpu": 256, "cuda": 2048}  # 32 and 256 MiB
SLOW_GPU = 2e9  # bytes a second. On an H100, TCP carries 0.5e9 and CUDA IPC over 20 times that
KERNEL_REMEDIES = {
    "torch": "reinstall torch",
    "triton": "install the triton that torch requires, and for a GPU, gcc and Python's headers",
    "pallas": "install a tested jax, and for a GPU: pip install 'jax[cuda13]'",
}


@dataclass(frozen=True)
class Result:
    ok: bool
    findings: list[Finding]


def doctor(as_json: Json = False) -> None:
    """Check this installation, and say how to mend what is wrong.

    Example: altkv doctor --json
    """
    with show_progress() as progress:
        findings = list(examine(progress))
    problems = sum(finding.status == "problem" for finding in findings)
    if as_json:
        show_json(Result(not problems, findings))
    else:
        show_rows({finding.check: _line(finding) for finding in findings})
        stdout.print(f"\nProblems: {problems or 'none'}.")
    if problems:
        raise typer.Exit(FAILED)


def examine(progress: Callable[[str], None]) -> Iterator[Finding]:
    from altkv.doctor import plugin, shadow, versions
    from altkv.doctor.isolate import isolated

    def attempt(name: str, remedy: str, check: Callable[[], Finding]) -> Finding:
        progress(f"Checking: {name}")
        try:
            return check()
        except Exception as error:  # a broken installation can raise anything
            return Finding(name, "problem", described(error), remedy)

    yield from versions.check_versions()
    yield attempt(shadow.CHECK, "check PYTHONPATH", shadow.check_shadow)
    progress("Loading torch")
    try:
        from altkv.doctor.device import check_gpu, check_kernels
    except Exception as error:
        detail = f"torch does not load, so nothing more was checked: {described(error)}"
        yield Finding("torch kernels", "problem", detail, KERNEL_REMEDIES["torch"])
        return
    yield (gpu := attempt("GPU", "check the driver with nvidia-smi", check_gpu))
    device = "cuda" if gpu.status == "ok" else "cpu"
    # First, so that the process that children fork from has torch loaded.
    transfer = attempt(
        "NIXL",
        "check the UCX_* variables and free memory, and reinstall nixl if it does not load",
        partial(check_transfer, device),
    )
    for backend in MODULES:
        name, check = f"{backend} kernels", partial(isolated, check_kernels, backend, device)
        if backend == "pallas" and not versions.installed("jax"):
            yield Finding(name, "absent", "needs JAX", install_advice("jax"))
        else:
            remedy = KERNEL_REMEDIES.get(backend, f"run altkv check --backend {backend}")
            yield attempt(name, remedy, check)
    yield transfer
    yield plugin.obstacle() or attempt(
        plugin.CHECK,
        f"see that vLLM starts without altkv, then {plugin.REINSTALL}",
        partial(isolated, plugin.check_plugin),
    )


def check_transfer(device: str) -> Finding:
    """Between two processes of this host, UCX should find a better way than TCP."""
    from altkv.harness.ranks.transfer import run_transfer

    _, sides = read_sides("llama-3-8b", None, ["layout=NHD"])
    result = run_transfer(*sides, TRIAL_TOKENS[device], device, lambda message: None)
    if not result.exact:
        detail = f"{result.wrong_bytes:,} bytes arrived wrong"
        return Finding("NIXL", "problem", detail, "run altkv check to see if a kernel is the cause")
    speed = result.bytes_transferred / result.seconds
    moved = (
        f"{result.bytes_transferred >> 20} MiB between two processes at {decimal(round(speed))}/s"
    )
    if result.over_tcp:
        return Finding("NIXL", "warning", f"{moved}, over TCP", _tcp_remedy(device))
    if device == "cuda" and speed < SLOW_GPU:
        remedy = f"if nothing else is using the GPU, {_tcp_remedy(device)}"
        return Finding("NIXL", "warning", f"{moved}, which is the speed of TCP", remedy)
    return Finding("NIXL", "ok", moved + ("" if result.over_tcp is None else ", not over TCP"))


def _tcp_remedy(device: str) -> str:
    wanted = "cuda_ipc" if device == "cuda" else "sm"
    if chosen := os.environ.get("UCX_TLS"):
        return f"unset UCX_TLS, which is {chosen!r}, or let it include {wanted}"
    return (
        f"run with UCX_PROTO_INFO=y to see why UCX does not use {wanted}; "
        "in a container, try --ipc=host"
    )


def _line(finding: Finding) -> str:
    status = finding.status.upper() if finding.status == "problem" else finding.status
    remedy = f"\n{'':9}{finding.remedy}" if finding.remedy else ""
    return f"{status:9}{finding.detail}{remedy}"
