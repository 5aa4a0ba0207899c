"""`altkv plan`: what would move, from the code that a transfer runs. It imports no torch."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from altkv.core.chunks import chunk_formats
from altkv.core.groups import sections_of
from altkv.core.plan import match_sections, plan_transfer
from altkv.deploy.descriptors import count_descriptors
from altkv.deploy.nixl_connector import Verdict, judge
from altkv.deploy.serve import serve_command, side_problems
from altkv.deploy.sides import Side, staging_bytes
from altkv.errors import AltKVError

MAX_PAIRS = 1 << 14  # of a prefill rank and a decode rank


@dataclass(frozen=True)
class Tokens:
    """Under DCP, a piece has only some of those between its first and its last."""

    first: int
    last: int
    count: int


@dataclass(frozen=True)
class PieceRow:
    """A piece of the plan, and how it travels."""

    sender: int
    receiver: int
    layers: tuple[str, ...]
    heads: tuple[int, ...]
    model_heads: int
    state: bool  # if so, its tokens are the rows of a recurrent state
    tokens: Tokens
    bytes: int
    wire_dtype: str
    wire_layout: str
    chunk_tokens: int
    chunks: int  # the fewest: ranks that compete for a pool get shorter ones
    descriptors: int | None


@dataclass(frozen=True)
class Serve:
    """The command that starts a side, or why there is none."""

    command: str | None
    problems: list[str]


@dataclass(frozen=True)
class Result:
    bytes_transferred: int
    chunks: int
    staging_bytes: int
    descriptors: int | None
    nixl_connector: Verdict
    serve: dict[str, Serve]
    pieces: list[PieceRow]


def run_plan(sides: tuple[Side, Side], num_tokens: int, device: str) -> Result:
    prefill, decode = sides
    if (pairs := prefill.spec.ranks * decode.spec.ranks) > MAX_PAIRS:
        raise AltKVError(
            f"that is {pairs:,} pairs of ranks, and the limit is {MAX_PAIRS:,}: lower tp or pp"
        )
    staging = staging_bytes(sides, device)
    pieces = list(_pieces(sides, range(num_tokens), staging))
    counts = [piece.descriptors for piece in pieces if piece.descriptors is not None]
    serve = {side.role: _serve(side, sides, device) for side in sides}
    verdict = judge(prefill, decode)
    stopped = [f"{role} cannot start, as below" for role, one in serve.items() if one.problems]
    return Result(
        bytes_transferred=sum(piece.bytes for piece in pieces),
        chunks=sum(piece.chunks for piece in pieces),
        staging_bytes=staging,
        descriptors=sum(counts) if len(counts) == len(pieces) else None,
        nixl_connector=Verdict(None, stopped) if stopped and verdict.accepted else verdict,
        serve=serve,
        pieces=pieces,
    )


def _pieces(sides: tuple[Side, Side], tokens: range, staging: int) -> Iterator[PieceRow]:
    src, dst = (side.spec for side in sides)
    plan = plan_transfer(src, dst, tokens)
    matches = match_sections(sections_of(src), sections_of(dst))
    for ranks, pieces in itertools.groupby(plan.pieces, lambda p: (p.sender, p.receiver)):
        formats = chunk_formats(matches, *ranks, (staging, staging))
        used = [wire for wire in formats if wire.overlap.span(tokens)]
        for piece, wire in zip(pieces, used, strict=True):
            match = wire.overlap.match
            yield PieceRow(
                *ranks,
                layers=piece.layers,
                heads=tuple(piece.heads),
                model_heads=match.src.spec.kv_heads,
                state=match.src.state,
                tokens=Tokens(piece.tokens[0], piece.tokens[-1], len(piece.tokens)),
                bytes=piece.nbytes,
                wire_dtype=match.wire_spec.dtype,
                wire_layout=wire.layout,
                chunk_tokens=wire.chunk_tokens,
                chunks=-(-len(piece.tokens) // wire.chunk_tokens),
                descriptors=count_descriptors(wire.overlap, *ranks, tokens),
            )


def _serve(side: Side, sides: tuple[Side, Side], device: str) -> Serve:
    problems = list(side_problems(side, device))
    return Serve(None if problems else serve_command(side, sides, device), problems)
