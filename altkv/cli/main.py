"""Options, output and exit status. The commands' work is in the modules named after them."""

import contextlib
import dataclasses
import enum
import json
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from altkv.cli.configs import Model
from altkv.cli.models import PRESETS, find_model
from altkv.cli.sides import KEYS, Side, parse_side
from altkv.errors import AltKVError, TransferError, check_int

FAILED, REFUSED = 1, 2
MAX_TOKENS = 1 << 24
PLAIN_PROGRESS_SECONDS = 10
TABLE_WIDTH = 250  # a narrow terminal must not cut figures

app = typer.Typer(
    help="Move a paged KV cache between any layouts, parallel shapes, block sizes and dtypes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
# Names from users are printed as they are, never as markup.
stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True)


class Device(enum.StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


class Benchmark(enum.StrEnum):
    WRITE = "write"
    RESHARD = "reshard"
    TRANSFER = "transfer"


MODEL_HELP = f"A Hugging Face name, a folder, a config.json, or one of {', '.join(PRESETS)}."
SIDE_HELP = (
    f"Any of {', '.join(KEYS)}, as in tp=2,layout=NHD,block=32. "
    "Left out, they mean one rank, HND, block 16, the model's dtype and the device's backend."
)
Prefill = Annotated[str, typer.Option(metavar="SIDE", help=f"The sending engine. {SIDE_HELP}")]
Decode = Annotated[str, typer.Option(metavar="SIDE", help="The receiving engine, likewise.")]
AnyGpu = Annotated[Device, typer.Option(help="auto means the GPU if there is one.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


@app.command()
def transfer(
    model: Annotated[str, typer.Option(help=MODEL_HELP)] = "qwen3-0.6b",
    tokens: Annotated[int, typer.Option(help="Tokens in the request.")] = 1000,
    prefill: Prefill = "",
    decode: Decode = "",
    device: AnyGpu = Device.AUTO,
    as_json: Json = False,
) -> None:
    """Move a cache over NIXL, with a process for each rank, and check every byte.

    Example: altkv transfer --model llama-3-8b --decode tp=2,layout=NHD,block=64
    """
    found, sides = _read_sides(model, prefill, decode)
    check_int("--tokens", tokens, 1, MAX_TOKENS)
    from altkv.cli.transfer import run_transfer

    with _progress() as progress:
        result = run_transfer(*sides, tokens, _choose_device(device, gpus_wanted=1), progress)
    speed = result.bytes_transferred / result.seconds / 1e9
    moved = f"{decimal(result.bytes_transferred)} in {result.seconds * 1e3:,.1f} ms"
    wrong = f"WRONG: {result.wrong_bytes:,} bytes differ"
    _report(
        result,
        as_json,
        found,
        sides,
        moved=f"{tokens:,} tokens, {moved} ({speed:,.1f} GB/s, {result.hardware})",
        staging=f"{result.staging_bytes >> 20} MiB a rank",
        check="every byte is exact" if result.exact else wrong,
    )
    if not result.exact:
        raise typer.Exit(FAILED)


@app.command()
def generate(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)] = "distilbert/distilgpt2",
    prompt: Annotated[str, typer.Option(help="The text to complete.")] = "The capital of France is",
    max_tokens: Annotated[int, typer.Option(help="Tokens to generate, greedily.")] = 16,
    prefill: Prefill = "",
    decode: Decode = "",
    device: Annotated[
        Device, typer.Option(help="auto means GPUs if each rank can have one; cuda shares them.")
    ] = Device.AUTO,
    as_json: Json = False,
) -> None:
    """Complete a prompt on real vLLM prefill and decode engines joined by altkv.

    Example: altkv generate --prefill tp=2,layout=NHD,block=32 --decode tp=3
    """
    found, sides = _read_sides(model, prefill, decode)
    check_int("--max-tokens", max_tokens, 1, MAX_TOKENS)
    from altkv.cli.generate import run_generate

    chosen = _choose_device(device, gpus_wanted=sum(side.spec.ranks for side in sides))
    with _progress() as progress:
        progress(f"Starting two vLLM engines on the {'CPU' if chosen == 'cpu' else 'GPU'}")
        result = run_generate(
            found, sides, prompt=prompt, max_tokens=max_tokens, device=chosen, progress=progress
        )
    moved = f"{result.prompt_tokens:,} tokens, {decimal(result.bytes_transferred)}"
    _report(result, as_json, found, sides, moved=moved, text=prompt + result.text)


@app.command()
def check(
    backend: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Only this one of torch, triton and pallas. Repeatable."),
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
    """Test kernels against an oracle, bit for bit, and explain the smallest case that fails.

    Example: altkv check --kernel my_kernels:write_cache --dtype bf16
    """
    from altkv.backends import MODULES, check_backend
    from altkv.check.run import BACKEND_CASES, KERNEL_CASES, run_check
    from altkv.check.trial import Target

    if sum(choice is not None for choice in (backend or None, kernel, vllm_backend)) > 1:
        raise AltKVError("give only one of --backend, --kernel and --vllm-backend")
    if kernel is not None:
        targets = [Target("kernel", kernel)]
    elif vllm_backend is not None:
        targets = [Target("vllm-backend", vllm_backend)]
    else:
        names = dict.fromkeys(check_backend(name.lower()) for name in backend or MODULES)
        targets = [Target("backend", name) for name in names]
    usual = BACKEND_CASES if targets[0].option == "backend" else KERNEL_CASES

    with _progress() as progress:
        report = run_check(
            targets,
            _choose_device(device, gpus_wanted=1),
            cases=usual if cases is None else cases,
            seed=seed,
            dtypes=dtype or (),
            layouts=layout or (),
            replay=case,
            progress=progress,
        )
    print(json.dumps(dataclasses.asdict(report)) if as_json else report)
    if not report.ok:
        raise typer.Exit(FAILED)


@app.command()
def bench(
    what: Annotated[Benchmark, typer.Argument(help="What to time.")] = Benchmark.RESHARD,
    quick: Annotated[bool, typer.Option("--quick", help="A few cases, within a minute.")] = False,
    case: Annotated[
        str, typer.Option(metavar="TEXT", help="Only the cases with this in their names.")
    ] = "",
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Also save a picture.")] = None,
    device: AnyGpu = Device.AUTO,
    as_json: Json = False,
) -> None:
    """Time altkv beside its peers and a plain copy, after checking that all give the same bytes.

    Example: altkv bench transfer --quick
    """
    from altkv.bench.plot import check_plot, save_plot
    from altkv.bench.run import run_bench

    if plot:
        check_plot(plot)
    chosen = _choose_device(device, gpus_wanted=1)
    # vLLM logs to standard output.
    with _progress() as progress, contextlib.redirect_stdout(sys.stderr):
        report = run_bench(what.value, chosen, quick=quick, only=case, progress=progress)
    if as_json:
        print(json.dumps(report.as_json()))
    else:
        Console(width=TABLE_WIDTH, highlight=False).print(report.table())
        stdout.print(*report.notes(), sep="\n", soft_wrap=True)
    if plot:
        save_plot(report, plot)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        app(prog_name="altkv")
    except AltKVError as error:
        stderr.print(f"error: {error}", soft_wrap=True)
        sys.exit(FAILED if isinstance(error, TransferError) else REFUSED)


def _read_sides(name: str, prefill: str, decode: str) -> tuple[Model, tuple[Side, Side]]:
    model = find_model(name)
    return model, (parse_side("prefill", prefill, model), parse_side("decode", decode, model))


def _choose_device(device: Device, *, gpus_wanted: int) -> str:
    import torch

    from altkv.cache import check_device

    if device is Device.AUTO:
        return "cuda" if torch.cuda.device_count() >= gpus_wanted else "cpu"
    return check_device(device.value).type


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal, and elsewhere a line now and then. Both go to standard error."""
    started, printed = time.monotonic(), -float("inf")

    def update(message: str) -> None:
        nonlocal printed
        elapsed = time.monotonic() - started
        line = Text(f"{elapsed:3.0f} s  {message}", no_wrap=True, overflow="ellipsis")
        if stderr.is_terminal:
            status.update(line)
        elif elapsed - printed >= PLAIN_PROGRESS_SECONDS:
            printed = elapsed
            stderr.print(line, soft_wrap=True)

    with stderr.status("") as status:
        yield update


def _report(
    result: Any, as_json: bool, model: Model, sides: tuple[Side, Side], **rows: str
) -> None:
    if as_json:
        print(json.dumps(dataclasses.asdict(result)))
        return
    geometry = "; ".join(f"{len(layers)} layers, {kind}" for kind, layers in model.groups.items())
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    heading = {"model": f"{model.name} ({geometry})"} | {side.role: str(side) for side in sides}
    for label, value in (heading | rows).items():
        table.add_row(label, Text(value))
    stdout.print(table)
