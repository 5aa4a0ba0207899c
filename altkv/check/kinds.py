"""Cases for the rarer kinds of cache: planes, formats under a byte, chunks, compression, and
recurrent layers that have only one kind of state.

They are a series of their own, so that the cases which `altkv.check.draw` gives a seed stay as they
are. Formats and kinds come in turn, and a short run meets them all. For someone else's kernel, the
second series is of odd head sizes instead.
"""

import itertools
import random
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from altkv.check.cases import Case, ConvOrder, StateCase
from altkv.check.draw import draw_case
from altkv.check.limits import omit
from altkv.check.scope import Scope, is_valid
from altkv.errors import AltKVError

PLAIN_CASES = 40  # with which a run starts. After them the two series alternate
ATTEMPTS = 200  # at a case whose layouts can hold a format, and that a kind can be added to
FEWEST_TOKENS = 4  # in a reshard, so that a fault in which tokens move shows
LATENT_CHANNELS = {"nvfp4_ds_mla": 576, "fp8_ds_mla_v4": 512}


def draw_cases(seed: int, count: int, scope: Scope) -> list[Case]:
    """Return the cases of a run. A longer run starts with those of a shorter one.

    Raises:
        AltKVError: None of the scope's layouts can hold any of its dtypes or sizes.
    """
    plain = (draw_case(seed, index, scope) for index in itertools.count())
    series: Iterator[Case | None] = plain
    if scope.features:
        special = (draw_special_case(seed, index, scope) for index in itertools.count())
        series = _alternating(plain, special) if scope.dtypes else special
    elif scope.odd_head_sizes:
        odd_scope = replace(scope, head_sizes=scope.odd_head_sizes, many_slots=False)
        odd = (draw_case(seed, index, odd_scope, "/odd") for index in itertools.count())
        series = _alternating(plain, odd)
    tries = itertools.islice(series, max(8 * count, PLAIN_CASES))
    drawn = (omit(case, scope.without) for case in tries if case)
    cases = list(itertools.islice((case for case in drawn if is_valid(case, scope)), count))
    if len(cases) == count:
        return cases
    if not scope.dtypes:
        raise AltKVError(
            f"layout {', '.join(scope.layouts)} cannot hold the planes of "
            f"{', '.join(scope.special_dtypes)}: give an order with K before D, such as LBKHND"
        )
    raise AltKVError(
        "too few cases have these sizes in these layouts: ROCm's need a head size that is a "
        "multiple of 16, and rocm-shuffle such a block size too"
    )


def _alternating(plain: Iterator[Case], second: Iterator[Case | None]) -> Iterator[Case | None]:
    yield from itertools.islice(plain, PLAIN_CASES)
    yield from itertools.chain.from_iterable(zip(second, plain, strict=True))


def draw_special_case(seed: int, index: int, scope: Scope) -> Case | None:
    """Return a valid case, or None if the scope's layouts cannot hold the format that is due."""
    draw = random.Random(f"{seed}/{index}/special")
    turns = [*scope.special_dtypes, *([None] if scope.dtypes else [])]  # None: any other format
    dtype = turns[index % len(turns)]
    # Whenever the formats start over, skip a kind, so that each comes to meet each format.
    kind = _KINDS[(index + index // len(turns)) % len(_KINDS)]
    base_scope = replace(scope, dtypes=("int8_per_token_head",)) if dtype else scope
    for _ in range(ATTEMPTS):
        case = draw_case(draw.randrange(1 << 30), draw.randrange(1 << 30), base_scope)
        if dtype:
            case = _in_format(case, dtype, draw)
        special = kind(case, draw)
        if special and is_valid(special, scope) and _moves_enough(special):
            return special
    return None


def _moves_enough(case: Case) -> bool:
    return not case.source or len(range(*case.tokens)) >= FEWEST_TOKENS


def _in_format(case: Case, dtype: str, draw: random.Random) -> Case:
    if dtype in LATENT_CHANNELS:
        return replace(case, dtype=dtype, heads=1, head_size=LATENT_CHANNELS[dtype], v_head_size=0)
    if dtype.endswith("_indexer"):
        return replace(case, dtype=dtype, heads=1, head_size=draw.choice((128, 256)), v_head_size=0)
    v_head_size = draw.choice((None, None, 64))
    return replace(case, dtype=dtype, head_size=draw.choice((16, 80, 128)), v_head_size=v_head_size)


def _write(case: Case, draw: random.Random) -> Case | None:
    return None if case.source else case


def _chunked(case: Case, draw: random.Random) -> Case:
    return replace(case, window=None, attention_chunk=draw.randint(2, 2 + case.tokens[1] // 2))


def _compressed(case: Case, draw: random.Random) -> Case:
    return replace(case, window=None, groups=(), state=None, tokens_per_slot=draw.choice((4, 128)))


def _conv_state_alone(case: Case, draw: random.Random) -> Case:
    choices: tuple[ConvOrder, ...] = ("ND", "DN")
    orders = (draw.choice(choices), draw.choice(choices))
    return replace(case, state=StateCase(conv=((48, 8),), rows=2, heads=0, orders=orders))


def _ssm_state_alone(case: Case, draw: random.Random) -> Case:
    return replace(case, state=StateCase(conv=(), heads=48, width=draw.choice((16, 1024))))


_KINDS: list[Callable[[Case, random.Random], Case | None]] = [
    _chunked,
    _write,
    _conv_state_alone,
    _compressed,
    _ssm_state_alone,
]
