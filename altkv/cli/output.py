"""What the commands print, and their exit statuses."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from altkv.cli.configs import Model
from altkv.cli.sides import Side

FAILED, REFUSED = 1, 2
PLAIN_PROGRESS_SECONDS = 10

# Names from users are printed as they are, never as markup.
stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True)


@contextlib.contextmanager
def show_progress() -> Iterator[Callable[[str], None]]:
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


def show_result(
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
