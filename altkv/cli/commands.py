"""The options and output of the commands that take a model and two sides.

Their work is in the modules named after them, which load only when they run.
"""

from typing import Annotated

import typer
from rich.filesize import decimal

from altkv.cli.options import (
    MAX_TOKENS,
    MODEL_HELP,
    AnyGpu,
    Decode,
    Device,
    Json,
    Prefill,
    choose_device,
    read_sides,
)
from altkv.cli.output import FAILED, show_progress, show_result
from altkv.errors import check_int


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
    found, sides = read_sides(model, prefill, decode)
    check_int("--tokens", tokens, 1, MAX_TOKENS)
    from altkv.cli.transfer import run_transfer

    with show_progress() as progress:
        result = run_transfer(*sides, tokens, choose_device(device, gpus_wanted=1), progress)
    speed = result.bytes_transferred / result.seconds / 1e9
    moved = f"{decimal(result.bytes_transferred)} in {result.seconds * 1e3:,.1f} ms"
    wrong = f"WRONG: {result.wrong_bytes:,} bytes differ"
    show_result(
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
    found, sides = read_sides(model, prefill, decode)
    check_int("--max-tokens", max_tokens, 1, MAX_TOKENS)
    from altkv.cli.generate import run_generate

    chosen = choose_device(device, gpus_wanted=sum(side.spec.ranks for side in sides))
    with show_progress() as progress:
        progress(f"Starting two vLLM engines on the {'CPU' if chosen == 'cpu' else 'GPU'}")
        result = run_generate(
            found, sides, prompt=prompt, max_tokens=max_tokens, device=chosen, progress=progress
        )
    moved = f"{result.prompt_tokens:,} tokens, {decimal(result.bytes_transferred)}"
    show_result(result, as_json, found, sides, moved=moved, text=prompt + result.text)
