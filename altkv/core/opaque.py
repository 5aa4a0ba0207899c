"""Pages whose bytes altkv does not understand, and so moves only between sides that are alike."""

from collections.abc import Mapping
from dataclasses import dataclass

from altkv.core.identity import Identity
from altkv.core.validate import MAX_REQUEST_TOKENS, check_int, check_type


@dataclass(frozen=True, kw_only=True)
class OpaquePages:
    """Makes a `CacheSpec` of `dtype="opaque"` describe whole pages.

    The spec's `block_size`, heads and `head_dim` then only cut a page's bytes into rows. A page
    moves whole and uncleared, once all of the request is final, to the same rank of an engine with
    the same spec, facts and scales.

    Attributes:
        tokens: The tokens that a block of the table stands for. With None a request has one block.
        facts: Whatever else could affect the bytes, such as the engine's version, as text by field.
            The limits are those of an `Identity`. A peer whose layer is not opaque is told the
            first two.
        prefix_cached: Whether a receiver that asks only for a request's later tokens has the pages
            of the earlier ones. If not, all live pages move.

    Raises:
        AltKVError: A field is out of range.
    """

    tokens: int | None
    facts: Mapping[str, str]
    prefix_cached: bool = True

    def __post_init__(self) -> None:
        if self.tokens is not None:
            tokens = check_int("a page's tokens", self.tokens, 1, MAX_REQUEST_TOKENS)
            object.__setattr__(self, "tokens", tokens)
        check_type("prefix_cached", self.prefix_cached, bool, "True or False")
        object.__setattr__(self, "facts", Identity("", self.facts).facts)

    def __hash__(self) -> int:
        return hash((self.tokens, frozenset(self.facts.items()), self.prefix_cached))
