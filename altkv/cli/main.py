"""The entry point: the list of commands, and how an error ends one."""

import io
import signal
import sys
from typing import Annotated

import typer

from altkv import __version__
from altkv.cli.bench import bench
from altkv.cli.check import check
from altkv.cli.commands import generate, plan, transfer
from altkv.cli.doctor import doctor
from altkv.cli.output import FAILED, REFUSED, plain, stderr
from altkv.errors import AltKVError, TransferError

app = typer.Typer(
    help="Move a paged KV cache between any layouts, parallel shapes, block sizes and dtypes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "token_normalize_func": lambda word: word.lower().replace("_", "-"),
    },
)
for command in (plan, transfer, generate, check, bench, doctor):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"altkv {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Print the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command in `sys.argv` and exit. An `AltKVError` is printed as one message."""
    # Exit by an exception, so that the processes that a command started are stopped.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name need not fit the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="altkv")
    except AltKVError as error:
        stderr.print(plain(f"error: {error}"), soft_wrap=True)
        sys.exit(FAILED if isinstance(error, TransferError) else REFUSED)
