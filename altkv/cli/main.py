"""The entry point: the list of commands, and how an error ends one."""

import signal
import sys

import typer

from altkv.cli.bench import bench
from altkv.cli.check import check
from altkv.cli.commands import generate, transfer
from altkv.cli.output import FAILED, REFUSED, stderr
from altkv.errors import AltKVError, TransferError

app = typer.Typer(
    help="Move a paged KV cache between any layouts, parallel shapes, block sizes and dtypes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (transfer, generate, check, bench):
    app.command()(command)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        app(prog_name="altkv")
    except AltKVError as error:
        stderr.print(f"error: {error}", soft_wrap=True)
        sys.exit(FAILED if isinstance(error, TransferError) else REFUSED)
