"""What a kernel's author says that it takes, and the narrower scope that follows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from msgspec.structs import replace

from altkv.check.cases import Case
from altkv.check.scope import Scope
from altkv.core.formats import dtype_name
from altkv.core.layout import VLLM_LAYOUTS, Layout
from altkv.core.validate import check_int, choose
from altkv.errors import AltKVError

MAX_HEAD_SIZE = 2048
MAX_BLOCK_SIZE = 1024

Parsed = TypeVar("Parsed")


def _in_each_cache(**fields: Any) -> Callable[[Case], Case]:
    def change(case: Case) -> Case:
        source = replace(case.source, **fields) if case.source else None
        return replace(case, cache=replace(case.cache, **fields), source=source)

    return change


def _aligned_starts(case: Case) -> Case:
    size = case.caches[-1].block_size
    return replace(case, requests=tuple((at - at % size, count) for at, count in case.requests))


# What `--without` can leave out, and how to take each out of a case.
OMISSIONS: dict[str, Callable[[Case], Case]] = {
    "padded-pages": _in_each_cache(padding=0, offset=0, far=False),
    "padded-entries": _in_each_cache(entry_padding=0),
    "padded-slots": lambda case: replace(case, slots=case.real_slots or (0,)),
    "spare-rows": lambda case: replace(case, spare_rows=0),
    "strided-rows": lambda case: replace(case, rows="dense"),
    "far-blocks": _in_each_cache(far=False),
    "unaligned-starts": _aligned_starts,
    "special-values": lambda case: replace(case, extreme=False),
}
PADDING = ("padded-pages", "padded-entries", "padded-slots", "spare-rows")


def omit(case: Case, names: Sequence[str]) -> Case:
    """Return the case without these `OMISSIONS`."""
    for name in names:
        case = OMISSIONS[name](case)
    return case


class Limits(NamedTuple):
    """The arguments of `check_kernel` that choose among the cases. An empty one limits nothing."""

    dtypes: tuple[str, ...] = ()
    layouts: tuple[str, ...] = ()
    head_sizes: tuple[int, ...] = ()
    v_head_sizes: tuple[int, ...] = ()
    block_sizes: tuple[int, ...] = ()
    without: tuple[str, ...] = ()

    @classmethod
    def parse(
        cls,
        *,
        dtypes: object = (),
        layouts: object = (),
        head_sizes: object = (),
        v_head_sizes: object = (),
        block_sizes: object = (),
        without: object = (),
    ) -> Self:
        """Read each from several values, or a lone one. Raise `AltKVError` for a wrong value."""
        names = _listed(without, lambda name: choose("omission", name, ["padding", *OMISSIONS]))
        return cls(
            _listed(dtypes, dtype_name),
            _listed(layouts, lambda name: Layout.parse(name).name),
            _listed(head_sizes, lambda n: check_int("a head size", n, 1, MAX_HEAD_SIZE)),
            _listed(v_head_sizes, lambda n: check_int("V's head size", n, 1, MAX_HEAD_SIZE)),
            _listed(block_sizes, lambda n: check_int("a block size", n, 1, MAX_BLOCK_SIZE)),
            tuple(
                name
                for name in OMISSIONS
                if name in names or ("padding" in names and name in PADDING)
            ),
        )

    def narrow(self, scope: Scope) -> Scope:
        """Return the part of `scope` within these limits, with anything optional that they name.

        Raises:
            AltKVError: If they name something that the scope cannot try.
        """
        special = scope.special_dtypes if scope.features else ()
        _require_among("dtype", self.dtypes, scope.dtypes + special)
        if self.v_head_sizes:
            if not scope.optional_v_head_sizes:
                raise AltKVError("V's head size can be chosen only with the signature flash")
            scope = replace(scope, layouts=VLLM_LAYOUTS, optional_layouts=())
        _require_among("layout", self.layouts, scope.layouts + scope.optional_layouts)
        if self.dtypes:
            scope = replace(
                scope,
                dtypes=tuple(name for name in self.dtypes if name not in special),
                special_dtypes=tuple(name for name in self.dtypes if name in special),
            )
        if self.head_sizes:
            scope = replace(scope, head_sizes=self.head_sizes, odd_head_sizes=())
        allows = scope.allows
        return replace(
            scope,
            layouts=self.layouts or scope.layouts,
            v_head_sizes=self.v_head_sizes,
            block_sizes=self.block_sizes or scope.block_sizes,
            without=scope.without + self.without,
            allows=lambda case: self._has_sizes(case) and (allows is None or allows(case)),
        )

    def _has_sizes(self, case: Case) -> bool:
        """A layout or a format may have changed a size that was drawn, and shrinking may too."""
        paged = case.caches[1:] if case.requests else case.caches
        sizes = [
            (case.head_size, self.head_sizes),
            (case.v_head_size or case.head_size, self.v_head_sizes),
            *((cache.block_size, self.block_sizes) for cache in paged),
        ]
        return all(size in allowed for size, allowed in sizes if allowed)


NO_LIMITS = Limits()


def _listed(values: object, parse: Callable[[Any], Parsed]) -> tuple[Parsed, ...]:
    """Parse each of several values, or a lone one, and drop repeats."""
    several = values if isinstance(values, list | tuple | set | range) else [values]
    return tuple(dict.fromkeys(map(parse, several)))


def _require_among(kind: str, names: tuple[str, ...], allowed: tuple[str, ...]) -> None:
    for name in names:
        if name not in allowed:
            raise AltKVError(f"{kind} {name} cannot be tried here: use {', '.join(allowed)}")
