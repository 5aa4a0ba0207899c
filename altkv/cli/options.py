"""The options that several commands share, and what they mean."""

import enum
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from altkv.core.validate import check_int, choose, whole_number
from altkv.deploy.models import PRESETS
from altkv.deploy.sides import KEYS
from altkv.harness.plots import plot_path

MAX_OPTION_TOKENS = 1 << 24


class Device(enum.StrEnum):
    """The values of `--device`."""

    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


def device_option(help: str, choices: Sequence[str] = tuple(Device)) -> Any:
    """Declare a `--device` option that takes one of `choices`."""
    return typer.Option(
        help=help,
        metavar="|".join(choices),
        parser=lambda text: Device(choose("--device", text, choices, {"gpu": Device.CUDA})),
    )


def number_option(name: str, help: str, *, low: int = 1, high: int = MAX_OPTION_TOKENS) -> Any:
    """Declare an option that takes a whole number from `low` to `high`."""
    return typer.Option(
        name,
        help=help,
        metavar="N",
        parser=lambda text: check_int(name, whole_number(name, str(text)), low, high),
    )


MODEL_HELP = f"A Hugging Face name, a folder, a config.json, or one of {', '.join(PRESETS)}."
SIDE_HELP = (
    f"Any of {', '.join(KEYS)}, as in tp=2,layout=NHD,block=32. "
    "Left out, they mean vLLM with one rank, HND, block 16, the model's dtype and the device's "
    "backend. engine=sglang has its own layout, and block 1."
)
SideText = list[str] | None  # an option that is repeated adds to the side
Prefill = Annotated[SideText, typer.Option(metavar="SIDE", help=f"The sending engine. {SIDE_HELP}")]
Decode = Annotated[SideText, typer.Option(metavar="SIDE", help="The receiving engine, likewise.")]
AnyGpu = Annotated[Device, device_option("auto means the GPU if there is one.")]
ModelName = Annotated[str, typer.Option(metavar="NAME", help=MODEL_HELP)]
Tokens = Annotated[
    int, number_option("--tokens", f"Tokens in the request, at most {MAX_OPTION_TOKENS:,}.")
]
Plot = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Also save a picture: .png, .svg or .pdf.", parser=plot_path),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def choose_device(device: Device, *, gpus_wanted: int) -> str:
    """Return "cpu" or "cuda". `auto` takes the GPUs if there are at least `gpus_wanted`.

    Raises:
        AltKVError: "cuda" was asked for, and torch has no GPU.
    """
    import torch

    from altkv.cache.paged import check_device

    if device is Device.AUTO:
        return "cuda" if torch.cuda.device_count() >= gpus_wanted else "cpu"
    return check_device(device.value).type
