"""`altkv check`: its options and output. The testing is in `altkv.check`."""

from typing import Annotated

import typer

from altkv.backends import MODULES, check_backend
from altkv.cli.options import AnyGpu, Device, Json, choose_device
from altkv.cli.output import FAILED, plain, show_json, show_progress
from altkv.errors import AltKVError


def check(
    backend: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"Only this one of {', '.join(MODULES)}. Repeatable."),
    ] = None,
    kernel: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:FUNCTION",
            help="Test a function with the signature of vLLM's reshape_and_cache_flash instead.",
        ),
    ] = None,
    vllm_backend: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Test the cache update of a vLLM attention backend instead."
        ),
    ] = None,
    cases: Annotated[
        int | None, typer.Option(help="How many. The default is 40, or 200 for other code.")
    ] = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same cases.")] = 0,
    dtype: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this dtype. Repeatable.")
    ] = None,
    layout: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this layout. Repeatable.")
    ] = None,
    case: Annotated[
        str | None, typer.Option(metavar="JSON", help="Replay one case from a report.")
    ] = None,
    device: AnyGpu = Device.AUTO,
    as_json: Json = False,
) -> None:
    """Test kernels bit for bit, and explain what fails.

    Example: altkv check --kernel my_kernels:write_cache --dtype bf16
    """
    from altkv.check.run import BACKEND_CASES, KERNEL_CASES, run_check
    from altkv.check.trial import Target

    if sum(choice is not None for choice in (backend or None, kernel, vllm_backend)) > 1:
        raise AltKVError("give only one of --backend, --kernel and --vllm-backend")
    if kernel is not None:
        targets = [Target("kernel", kernel)]
    elif vllm_backend is not None:
        targets = [Target("vllm-backend", vllm_backend)]
    else:
        names = dict.fromkeys(check_backend(name) for name in backend or MODULES)
        targets = [Target("backend", name) for name in names]
    default_cases = BACKEND_CASES if targets[0].option == "backend" else KERNEL_CASES

    with show_progress() as progress:
        report = run_check(
            targets,
            choose_device(device, gpus_wanted=1),
            cases=default_cases if cases is None else cases,
            seed=seed,
            dtypes=dtype or (),
            layouts=layout or (),
            replay=case,
            progress=progress,
        )
    if as_json:
        show_json(report)
    else:
        print(plain(str(report)))
    if not report.ok:
        raise typer.Exit(FAILED)
