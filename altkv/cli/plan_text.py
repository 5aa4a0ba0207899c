"""A plan as the terminal shows it."""

import itertools
from collections.abc import Iterable, Sequence

from rich.filesize import decimal
from rich.table import Table

from altkv.cli.output import heading, plain, show_rows, show_table, stdout
from altkv.core.validate import counted
from altkv.deploy.nixl_connector import VLLM_SERIES, NixlVerdict
from altkv.deploy.plan import DeploymentPlan, PieceRow, router_command
from altkv.deploy.sides import Side

MAX_PIECES = 40  # rows of the table
BAR_WIDTH = 16
MAX_RANGES = 2  # more are summed up, as in "12 of 0-24"


def show_plan(
    result: DeploymentPlan, sides: tuple[Side, Side], num_tokens: int, device: str
) -> None:
    """Print the pieces of a plan, its totals, and the commands that start its engines."""
    show_rows(heading(sides[0].model, sides))
    stdout.print()
    show_table(_table(result.pieces[:MAX_PIECES]))
    if len(result.pieces) > MAX_PIECES:
        stdout.print(f"and {len(result.pieces) - MAX_PIECES:,} more pieces, which --json lists")
    stdout.print()
    where = "the CPU" if device == "cpu" else "a GPU"
    show_rows(
        {
            "moves": f"{counted(num_tokens, 'token')}, {decimal(result.bytes_transferred)}",
            "wire": _chunks(result),
            "staging": f"{result.staging_bytes >> 20} MiB a rank, on {where}",
            "direct": _direct(result),
            "vLLM": _verdict(result.nixl_connector),
        }
    )
    for role, serve in result.serve.items():
        text = f"# {role}\n{serve.command}"
        if serve.problems:
            text = "\n".join(f"# {role} cannot start: {problem}" for problem in serve.problems)
        stdout.print(f"\n{plain(text)}", soft_wrap=True)
    if all(serve.command for serve in result.serve.values()):
        package, command = router_command(sides)
        stdout.print(f"\n# a router, from pip install {package}\n{command}", soft_wrap=True)


def _table(pieces: Sequence[PieceRow]) -> Table:
    table = Table(box=None, pad_edge=False)
    for name in ("prefill", "decode", "heads", "layers", "tokens", "bytes", "chunks"):
        table.add_column(name, justify="left" if name in ("heads", "layers", "tokens") else "right")
    for piece in pieces:
        table.add_row(
            f"rank {piece.sender}",
            f"rank {piece.receiver}",
            f"{_bar(piece)} {_spans(piece.heads)}",
            layer_spans(piece.layers),
            _tokens(piece),
            decimal(piece.bytes),
            f"{piece.chunks:,}",
        )
    return table


def _bar(piece: PieceRow) -> str:
    """Where the piece's heads lie among the model's."""
    full, empty = "#." if stdout.options.ascii_only else "█·"
    total = piece.model_heads
    width = BAR_WIDTH // total * total or BAR_WIDTH
    start = piece.heads[0] * width // total
    stop = max(start + 1, (piece.heads[-1] + 1) * width // total)
    return (empty * start + full * (stop - start)).ljust(width, empty).ljust(BAR_WIDTH)


def _spans(numbers: Iterable[int]) -> str:
    """Rising numbers, as in "0-4, 6"."""
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in group] for _, group in groups]
    if len(runs) > MAX_RANGES:
        return f"{sum(map(len, runs)):,} of {runs[0][0]}-{runs[-1][-1]}"
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def layer_spans(names: Iterable[str]) -> str:
    """Return layers' numbers as ranges. A name may be as in "7:conv0" or "7:indexer"."""
    return _spans(int(name.partition(":")[0]) for name in names)


def _tokens(piece: PieceRow) -> str:
    part = piece.layers[0].partition(":")[2]
    if piece.state:
        return f"{part} state"
    tokens = piece.tokens
    text = f"{tokens.first}-{tokens.last}" if tokens.count > 1 else str(tokens.first)
    if tokens.count <= tokens.last - tokens.first:
        text = f"{tokens.count:,} of {text}"
    if piece.tokens_per_slot > 1:
        text = f"slots {text}"
    return f"{text}, {part}" if part else text


def _chunks(result: DeploymentPlan) -> str:
    if not result.pieces:
        return "nothing"
    formats = dict.fromkeys(f"{piece.wire_dtype} in {piece.wire_layout}" for piece in result.pieces)
    longest = max(
        piece.bytes // piece.tokens.count * min(piece.chunk_tokens, piece.tokens.count)
        for piece in result.pieces
    )
    return f"{', '.join(formats)}: {counted(result.chunks, 'chunk')} of up to {decimal(longest)}"


def _direct(result: DeploymentPlan) -> str:
    if result.descriptors is None:
        return "impossible: descriptors between live caches cannot change the dtype"
    each = decimal(result.bytes_transferred // max(1, result.descriptors))
    descriptors = counted(result.descriptors, "descriptor")
    return f"would take {descriptors} of about {each}, in a shuffled pool"


def _verdict(verdict: NixlVerdict) -> str:
    word = {True: "accepts", False: "refuses", None: "may refuse"}[verdict.accepted]
    opening = f"{VLLM_SERIES}'s NixlConnector {word} this pair{':' if verdict.reasons else ''}"
    return "\n".join([opening, *(f"- {reason}" for reason in verdict.reasons)])
