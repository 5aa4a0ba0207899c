"""Run every check in turn, and carry on past any that fails."""

from collections.abc import Callable, Iterator
from functools import partial

from altkv.backends import MODULES
from altkv.core.extras import install_advice, installed
from altkv.doctor import plugin, sglang
from altkv.doctor.finding import Diagnosis, Finding, describe_error, run_isolated
from altkv.doctor.transfer import check_transfer
from altkv.doctor.versions import check_versions

KERNEL_REMEDIES = {
    "torch": "reinstall torch",
    "triton": "install the triton that torch requires, and for a GPU, gcc and Python's headers",
    "pallas": "install a tested jax, and for a GPU: pip install 'jax[cuda13]'",
}


def examine(progress: Callable[[str], None]) -> Diagnosis:
    """Check this installation, and call `progress` with a line about each stage.

    A check that raises becomes a problem among the findings.
    """
    return Diagnosis.of(_findings(progress))


def _findings(progress: Callable[[str], None]) -> Iterator[Finding]:
    def attempt(name: str, remedy: str, check: Callable[[], Finding]) -> Finding:
        progress(f"Checking: {name}")
        try:
            return check()
        except Exception as error:  # a broken installation can raise anything
            return Finding(name, "problem", describe_error(error), remedy)

    yield from check_versions()
    yield attempt(plugin.SHADOWED, "check PYTHONPATH", plugin.check_shadow)

    progress("Loading torch")
    try:
        from altkv.doctor.device import check_gpu, check_kernels
    except Exception as error:
        detail = f"torch does not load, so nothing more was checked: {describe_error(error)}"
        yield Finding("torch kernels", "problem", detail, KERNEL_REMEDIES["torch"])
        return
    gpu = attempt("GPU", "check the driver with nvidia-smi", check_gpu)
    yield gpu
    device = "cuda" if gpu.status == "ok" else "cpu"

    # It runs before the kernels, so that the process that children fork from has torch loaded.
    transfer = attempt(
        "NIXL",
        "check the UCX_* variables and free memory, and reinstall nixl if it does not load",
        partial(check_transfer, device),
    )
    for backend in MODULES:
        name = f"{backend} kernels"
        if backend == "pallas" and not installed("jax"):
            yield Finding(name, "absent", "needs JAX", install_advice("jax"))
        else:
            remedy = KERNEL_REMEDIES.get(backend, f"run altkv check --backend {backend}")
            yield attempt(name, remedy, partial(run_isolated, check_kernels, backend, device))
    yield transfer

    yield plugin.find_obstacle() or attempt(
        plugin.CHECK,
        f"see that vLLM starts without altkv, then {plugin.REINSTALL}",
        partial(run_isolated, plugin.check_plugin),
    )
    yield attempt(sglang.CHECK, sglang.REMEDY, partial(sglang.check_sglang, device))
