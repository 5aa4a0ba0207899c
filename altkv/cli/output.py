"""What the commands print, and their exit statuses."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from altkv.deploy.configs import Model
from altkv.deploy.serve import is_unprintable
from altkv.deploy.sides import Side

FAILED = 1  # the exit status for a mismatch, a failed transfer or a problem found
REFUSED = 2  # for bad input
PLAIN_PROGRESS_SECONDS = 10
KINDS_IN_A_LINE = 2  # of cache. A model with more gets a line for each
TABLE_WIDTH = 250  # a narrow terminal must not cut figures

# Names from users are printed as they are, never as markup.
_console = partial(Console, markup=False, highlight=False, emoji=False)
stdout = _console()
stderr = _console(stderr=True)


def plain(text: str) -> str:
    """Write as escapes the characters that a terminal would obey, or could not print."""
    return "".join(
        repr(char)[1:-1] if is_unprintable(char) and char not in "\n\t" else char for char in text
    )


@contextlib.contextmanager
def show_progress() -> Iterator[Callable[[str], None]]:
    """Yield a function that shows a message on standard error.

    On a terminal it goes beside a spinner. Elsewhere, only one is printed now and then.
    """
    started = time.monotonic()
    printed = -float("inf")

    def update(message: str) -> None:
        nonlocal printed
        elapsed = time.monotonic() - started
        line = Text(f"{elapsed:3.0f} s  {plain(message)}", no_wrap=True, overflow="ellipsis")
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
    """Print `result` as JSON, or else the heading and `rows`."""
    if as_json:
        show_json(result)
    else:
        show_rows(heading(model, sides) | rows)


def heading(model: Model, sides: tuple[Side, Side]) -> dict[str, str]:
    """Return the rows that describe the model and each side."""
    kinds = [f"{len(layers)} layers, {kind}" for kind, layers in model.groups.items()]
    text = f"{model.name} ({'; '.join(kinds)})"
    if len(kinds) > KINDS_IN_A_LINE:
        text = "\n- ".join([model.name, *kinds])
    return {"model": text} | {side.role: str(side) for side in sides}


def show_rows(rows: Mapping[str, str]) -> None:
    """Print labels and values. The terminal wraps a long one, so a path can be copied whole."""
    indent = max(map(len, rows)) + 2
    for label, value in rows.items():
        text = plain(value).replace("\n", "\n" + " " * indent)
        stdout.print(Text.assemble((label.ljust(indent), "bold"), text), soft_wrap=True)


def show_table(table: Table, narrow: Table | None = None) -> None:
    """Print `table`, or `narrow` in its place on a terminal that it does not fit."""
    wide = _console(width=TABLE_WIDTH)
    cramped = stdout.is_terminal and wide.measure(table).maximum > stdout.width
    wide.print(narrow if narrow and cramped else table)


def show_json(result: Any) -> None:
    """Print a dataclass as one JSON object."""
    print(json.dumps(dataclasses.asdict(result)))
