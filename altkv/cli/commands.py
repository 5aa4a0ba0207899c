"""The options and output of the commands that take a model and two sides.

`deploy` and `harness` do their work. What needs torch is loaded only when it runs.
"""

from typing import Annotated

import typer
from rich.filesize import decimal

from altkv.cli.options import (
    MODEL_HELP,
    AnyGpu,
    Decode,
    Device,
    Json,
    ModelName,
    Plot,
    Prefill,
    Tokens,
    choose_device,
    device_option,
    number_option,
)
from altkv.cli.output import FAILED, show_json, show_progress, show_result
from altkv.cli.plan_text import show_plan
from altkv.core.validate import counted
from altkv.deploy.models import find_model
from altkv.deploy.plan import run_plan
from altkv.deploy.sides import ENGINES, parse_sides

DEFAULT_MODEL = "qwen3-0.6b"
DEFAULT_TOKENS = 1000


def plan(
    model: ModelName = DEFAULT_MODEL,
    tokens: Tokens = DEFAULT_TOKENS,
    prefill: Prefill = None,
    decode: Decode = None,
    device: Annotated[
        Device, device_option("Where the engines would run.", (Device.CUDA, Device.CPU))
    ] = Device.CUDA,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Show what would move, and the commands that start the engines.

    Example: altkv plan --model llama-3-70b --prefill tp=2 --decode tp=8,block=64
    """
    sides = parse_sides(find_model(model), prefill, decode)
    result = run_plan(sides, tokens, device.value)
    if plot:
        from altkv.cli.plan_plot import save_plan

        save_plan(result.pieces, sides, plot)
    if as_json:
        show_json(result)
    else:
        show_plan(result, sides, tokens, device.value)


def transfer(
    model: ModelName = DEFAULT_MODEL,
    tokens: Tokens = DEFAULT_TOKENS,
    prefill: Prefill = None,
    decode: Decode = None,
    device: AnyGpu = Device.AUTO,
    as_json: Json = False,
) -> None:
    """Move a cache between processes, and check every byte.

    Example: altkv transfer --model llama-3-8b --decode tp=2,layout=NHD,block=64
    """
    sides = parse_sides(find_model(model), prefill, decode)
    from altkv.harness.ranks.transfer import run_transfer

    with show_progress() as progress:
        result = run_transfer(*sides, tokens, choose_device(device, gpus_wanted=1), progress)
    speed = decimal(round(result.bytes_transferred / result.seconds))
    moved = f"{decimal(result.bytes_transferred)} in {result.seconds * 1e3:,.1f} ms"
    route = result.hardware + (", over TCP: see altkv doctor" if result.over_tcp else "")
    wrong = f"WRONG: {result.wrong_bytes:,} bytes differ"
    show_result(
        result,
        as_json,
        sides[0].model,
        sides,
        moved=f"{counted(tokens, 'token')}, {moved} ({speed}/s, {route})",
        staging=f"{result.staging_bytes >> 20} MiB a rank",
        check="every byte is exact" if result.exact else wrong,
    )
    if not result.exact:
        raise typer.Exit(FAILED)


def generate(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)] = "distilbert/distilgpt2",
    prompt: Annotated[str, typer.Option(help="The text to complete.")] = "The capital of France is",
    max_tokens: Annotated[int, number_option("--max-tokens", "Tokens to generate, greedily.")] = 16,
    prefill: Prefill = None,
    decode: Decode = None,
    device: Annotated[
        Device, device_option("auto means GPUs if each rank can have one; cuda shares them.")
    ] = Device.AUTO,
    as_json: Json = False,
    sglang_python: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Runs engine=sglang. By default, that of .venv-sglang."),
    ] = None,
) -> None:
    """Complete a prompt on two real engines, vLLM or SGLang, joined by altkv.

    Example: altkv generate --prefill tp=2,layout=NHD,block=32 --decode tp=3
    """
    sides = parse_sides(find_model(model).at_full_precision(), prefill, decode)
    from altkv.harness.generate import run_generate

    chosen = choose_device(device, gpus_wanted=sum(side.spec.ranks for side in sides))
    with show_progress() as progress:
        engines = " and ".join(dict.fromkeys(ENGINES[side.engine] for side in sides))
        progress(f"Starting two {engines} engines on the {'CPU' if chosen == 'cpu' else 'GPU'}")
        result = run_generate(
            sides[0].model,
            sides,
            prompt=prompt,
            max_tokens=max_tokens,
            device=chosen,
            progress=progress,
            python=sglang_python,
        )
    moved = f"{counted(result.prompt_tokens, 'token')}, {decimal(result.bytes_transferred)}"
    show_result(result, as_json, sides[0].model, sides, moved=moved, text=prompt + result.text)
