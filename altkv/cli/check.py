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
        typer.Option(metavar="MODULE:FUNCTION", help="Test your own kernel instead."),
    ] = None,
    signature: Annotated[
        str | None,
        typer.Option(
            metavar="flash|mla|gather|jax",
            help="How the kernel is called: as vLLM's reshape_and_cache_flash (the default), "
            "concat_and_cache_mla or gather_and_maybe_dequant_cache, or with JAX arrays.",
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
    head_size: Annotated[
        list[int] | None, typer.Option(metavar="N", help="Only this head size. Repeatable.")
    ] = None,
    v_head_size: Annotated[
        list[int] | None, typer.Option(metavar="N", help="Give V a size of its own. Repeatable.")
    ] = None,
    block_size: Annotated[
        list[int] | None, typer.Option(metavar="N", help="Only this block size. Repeatable.")
    ] = None,
    without: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Leave out padded-pages, padded-entries, padded-slots or spare-rows (padding is "
            "all four), strided-rows, far-blocks, unaligned-starts or special-values. Repeatable.",
        ),
    ] = None,
    tolerance: Annotated[
        int, typer.Option(metavar="0|1", help="Steps by which an fp8 conversion may be off.")
    ] = 0,
    jobs: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Processes that share the cases. The default is one for each core, up to 16, "
            "or 1 for other code.",
        ),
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
    from altkv.check.limits import Limits
    from altkv.check.run import BACKEND_CASES, KERNEL_CASES, kernel_target, run_check
    from altkv.check.signatures import DEFAULT_SIGNATURE
    from altkv.check.trial import Target

    if sum(choice is not None for choice in (backend or None, kernel, vllm_backend)) > 1:
        raise AltKVError("give only one of --backend, --kernel and --vllm-backend")
    if signature is not None and kernel is None:
        raise AltKVError("--signature says how to call a kernel: give --kernel too")
    if kernel is not None:
        targets = [kernel_target(kernel, DEFAULT_SIGNATURE if signature is None else signature)]
    elif vllm_backend is not None:
        targets = [Target("vllm-backend", vllm_backend)]
    else:
        names = dict.fromkeys(check_backend(name) for name in backend or MODULES)
        targets = [Target("backend", name) for name in names]
    default_cases = BACKEND_CASES if targets[0].option == "backend" else KERNEL_CASES
    limits = Limits.parse(
        dtypes=dtype or (),
        layouts=layout or (),
        head_sizes=head_size or (),
        v_head_sizes=v_head_size or (),
        block_sizes=block_size or (),
        without=without or (),
    )

    with show_progress() as progress:
        report = run_check(
            targets,
            choose_device(device, gpus_wanted=1),
            cases=default_cases if cases is None else cases,
            seed=seed,
            limits=limits,
            tolerance=tolerance,
            jobs=jobs,
            replay=case,
            progress=progress,
        )
    if as_json:
        show_json(report)
    else:
        print(plain(str(report)))
    if not report.ok:
        raise typer.Exit(FAILED)
