"""`altkv plan`: what would move, from the code that a transfer runs. It imports no torch."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from altkv.core.chunks import chunk_formats
from altkv.core.groups import sections_of
from altkv.core.plan import match_sections, plan_transfer
from altkv.core.validate import cdiv
from altkv.deploy import serve, sglang_serve
from altkv.deploy.descriptors import count_descriptors
from altkv.deploy.nixl_connector import NixlVerdict, judge
from altkv.deploy.sides import Side, staging_bytes
from altkv.errors import AltKVError

MAX_PAIRS = 1 << 14  # of a prefill rank and a decode rank


@dataclass(frozen=True)
class TokenSpan:
    """A piece's tokens. Under DCP it has only some of those between its first and its last."""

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
    tokens: TokenSpan
    tokens_per_slot: int  # above 1, the cache is compressed, and its tokens are slots
    bytes: int
    wire_dtype: str
    wire_layout: str
    chunk_tokens: int
    chunks: int  # the fewest: ranks that compete for a pool get shorter ones
    descriptors: int | None  # of a direct transfer; None if the dtypes differ


@dataclass(frozen=True)
class ServeCommand:
    """The command that starts a side, or why there is none."""

    command: str | None
    problems: list[str]


@dataclass(frozen=True)
class DeploymentPlan:
    """What `altkv plan` shows. Its fields, and those of its parts, are the keys of `--json`."""

    bytes_transferred: int
    chunks: int
    staging_bytes: int
    descriptors: int | None
    nixl_connector: NixlVerdict
    serve: dict[str, ServeCommand]
    pieces: list[PieceRow]


def run_plan(sides: tuple[Side, Side], num_tokens: int, device: str) -> DeploymentPlan:
    """Plan a request of `num_tokens` from prefill's side to decode's, on "cuda" or "cpu".

    Raises:
        AltKVError: No cache can move between these sides, or they have too many ranks.
    """
    sides = serve.on_device(sides[0], device), serve.on_device(sides[1], device)
    prefill, decode = sides
    pairs = prefill.spec.ranks * decode.spec.ranks
    if pairs > MAX_PAIRS:
        raise AltKVError(
            f"that is {pairs:,} pairs of ranks, and the limit is {MAX_PAIRS:,}: lower tp or pp"
        )
    staging = staging_bytes(sides, device)
    pieces = list(_pieces(sides, range(num_tokens), staging))
    descriptors = [piece.descriptors for piece in pieces if piece.descriptors is not None]

    commands = {}
    for side in sides:
        problems = find_problems(side, device)
        write = sglang_serve.serve_command if side.engine == "sglang" else serve.serve_command
        command = None if problems else write(side, sides, device, num_tokens)
        commands[side.role] = ServeCommand(command, problems)
    verdict = judge(prefill, decode)
    stopped = [f"{role} cannot start, as below" for role in commands if commands[role].problems]
    if stopped and verdict.accepted:
        verdict = NixlVerdict(None, stopped)

    return DeploymentPlan(
        bytes_transferred=sum(piece.bytes for piece in pieces),
        chunks=sum(piece.chunks for piece in pieces),
        staging_bytes=staging,
        descriptors=sum(descriptors) if len(descriptors) == len(pieces) else None,
        nixl_connector=verdict,
        serve=commands,
        pieces=pieces,
    )


def find_problems(side: Side, device: str) -> list[str]:
    """Return the reasons why a side's engine could not start on that device."""
    find = sglang_serve.side_problems if side.engine == "sglang" else serve.side_problems
    return list(dict.fromkeys(find(side, device)))


def router_command(sides: tuple[Side, Side]) -> tuple[str, str]:
    """Return the package of the router that joins the two sides' commands, and its own command."""
    if all(side.engine == "sglang" for side in sides):
        return "sglang-router", sglang_serve.ROUTER_COMMAND
    return "vllm-router", serve.ROUTER_COMMAND


def _pieces(sides: tuple[Side, Side], tokens: range, staging: int) -> Iterator[PieceRow]:
    src, dst = (side.spec for side in sides)
    plan = plan_transfer(src, dst, tokens)
    matches = match_sections(sections_of(src), sections_of(dst))
    by_ranks = itertools.groupby(plan.pieces, lambda piece: (piece.sender, piece.receiver))
    for (sender, receiver), pieces in by_ranks:
        formats = chunk_formats(matches, sender, receiver, (staging, staging))
        used = [chunk_format for chunk_format in formats if chunk_format.overlap.span(tokens)]
        for piece, chunk_format in zip(pieces, used, strict=True):
            match = chunk_format.overlap.match
            yield PieceRow(
                sender=sender,
                receiver=receiver,
                layers=piece.layers,
                heads=tuple(piece.heads),
                model_heads=match.src.spec.kv_heads,
                state=match.src.state,
                tokens=TokenSpan(piece.tokens[0], piece.tokens[-1], len(piece.tokens)),
                tokens_per_slot=match.src.spec.tokens_per_slot,
                bytes=piece.nbytes,
                wire_dtype=match.wire_spec.dtype,
                wire_layout=chunk_format.layout,
                chunk_tokens=chunk_format.chunk_tokens,
                chunks=cdiv(len(piece.tokens), chunk_format.chunk_tokens),
                descriptors=count_descriptors(chunk_format.overlap, sender, receiver, tokens),
            )
