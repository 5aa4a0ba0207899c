"""`altkv bench`: its options and output. The measuring is in `altkv.bench`."""

import contextlib
import json
import sys
from typing import Annotated

import typer

from altkv.bench import BENCHMARKS
from altkv.cli.options import AnyGpu, Device, Json, Plot, choose_device
from altkv.cli.output import show_progress, show_table, stdout
from altkv.core.validate import choose
from altkv.deploy.sides import ENGINES


def bench(
    what: Annotated[
        str,
        typer.Argument(
            help="What to time.",
            metavar="|".join(BENCHMARKS),
            parser=lambda text: choose("benchmark", text, BENCHMARKS),
        ),
    ] = "reshard",
    quick: Annotated[
        bool, typer.Option("--quick", help="A few cases: a minute, besides starting any engines.")
    ] = False,
    case: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="Only the cases with this in their names. Repeatable."),
    ] = None,
    plot: Plot = None,
    device: AnyGpu = Device.AUTO,
    as_json: Json = False,
    engine: Annotated[
        str,
        typer.Option(
            help="Whose servers first-token starts, with altkv and with their own backends.",
            metavar="|".join(ENGINES),
            parser=lambda text: choose("--engine", text, tuple(ENGINES)),
        ),
    ] = "vllm",
) -> None:
    """Time altkv beside its peers, after checking the results.

    write and reshard are the two kernels. transfer moves a cache between two processes. handover
    and first-token start real engines with each connector. One times decode's first token from
    prefill's answer, and the other from the client's request.

    Example: altkv bench transfer --quick
    """
    from altkv.bench.run import run_bench

    chosen = choose_device(device, gpus_wanted=1)
    # vLLM logs to standard output.
    with show_progress() as progress, contextlib.redirect_stdout(sys.stderr):
        report = run_bench(
            what, chosen, quick=quick, only=case or (), progress=progress, engine=engine
        )
    if as_json:
        print(json.dumps(report.as_json()))
    else:
        show_table(report.table(), narrow=report.narrow_table())
        stdout.print(*report.notes(), sep="\n", soft_wrap=True)
    if plot:
        report.save_plot(plot)
