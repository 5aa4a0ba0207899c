"""How much of a request a section keeps: every token, the recent ones, a snapshot, and so on.

Everything that differs between those kinds is here. Other code asks a section's `retention`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from altkv.core.validate import cdiv

SAME_MODEL = "both must serve the same model"
DROPPED = "the source has dropped tokens that the destination needs, so give both the same"


class PairingFact(NamedTuple):
    """Something that must be equal at both ends of a move, and what to do if it is not."""

    field: str
    source: object
    target: object
    remedy: str


class Retention(ABC):
    """What a section still holds of a request, once it has seen the request's tokens.

    It answers in positions along the block table. Those are tokens, unless a subclass says what
    stands in their place.

    Attributes:
        kind: The kind of layer, for messages. Only sections of one kind trade contents.
        must_end_at_offer: Whether the contents are right only at the last token that was computed,
            so that a receiver cannot ask for a shorter prefix.
    """

    kind: ClassVar[str] = "attention"
    must_end_at_offer: ClassVar[bool] = False

    @property
    def counts_tokens(self) -> bool:
        """Whether the block table has an entry for each run of tokens, and not one in all."""
        return True

    @property
    def drops_tokens(self) -> bool:
        """Whether early tokens leave, so that their blocks may be used again."""
        return False

    @abstractmethod
    def live(self, tokens: range) -> range:
        """Return those of a request's `tokens` that are still needed after the last of them."""

    def final(self, computed: int, num_tokens: int) -> range:
        """Return what no longer changes once `computed` of a request's `num_tokens` are done."""
        return range(computed)

    def pairing_facts(self, target: "Retention") -> list[PairingFact]:
        """Return what must be equal for a section with this retention to fill one with `target`."""
        return [PairingFact("the kind of layer", self.kind, target.kind, SAME_MODEL)]


@dataclass(frozen=True)
class AllTokens(Retention):
    """Full attention, which keeps every token."""

    def live(self, tokens: range) -> range:
        return tokens


@dataclass(frozen=True)
class Compressed(Retention):
    """A slot for each `ratio` tokens, which is written once the last of them has been seen."""

    ratio: int

    kind = "compressed attention"

    def live(self, tokens: range) -> range:
        return range(tokens.start // self.ratio, tokens.stop // self.ratio)

    def final(self, computed: int, num_tokens: int) -> range:
        return range(computed // self.ratio)

    def pairing_facts(self, target: Retention) -> list[PairingFact]:
        facts = super().pairing_facts(target)
        if isinstance(target, Compressed):
            facts.append(PairingFact("tokens_per_slot", self.ratio, target.ratio, SAME_MODEL))
        return facts


@dataclass(frozen=True)
class LocalAttention(Retention):
    """Attention to at most `size` recent tokens. Older ones go `step` at a time."""

    size: int
    step: int

    must_end_at_offer = True

    @property
    def drops_tokens(self) -> bool:
        return True

    @abstractmethod
    def first_needed(self, stop: int) -> int:
        """Return the first token that the one at `stop` attends to."""

    def live(self, tokens: range) -> range:
        first = self.first_needed(tokens.stop) // self.step * self.step
        return range(max(tokens.start, first), tokens.stop)


@dataclass(frozen=True)
class SlidingWindow(LocalAttention):
    """Attention to the last `size` tokens, the new one included."""

    def first_needed(self, stop: int) -> int:
        return max(0, stop - self.size + 1)

    def pairing_facts(self, target: Retention) -> list[PairingFact]:
        facts = super().pairing_facts(target)
        needed = target.size if isinstance(target, SlidingWindow) else None
        if needed is None or needed > self.size:
            facts.append(PairingFact("window", self.size, needed, DROPPED))
        return facts


@dataclass(frozen=True)
class ChunkedAttention(LocalAttention):
    """Attention within a run of `size` tokens. The runs start at multiples of that."""

    def first_needed(self, stop: int) -> int:
        return stop // self.size * self.size

    def pairing_facts(self, target: Retention) -> list[PairingFact]:
        needed = target.size if isinstance(target, ChunkedAttention) else None
        return [
            *super().pairing_facts(target),
            PairingFact("attention_chunk", self.size, needed, DROPPED),
        ]


@dataclass(frozen=True)
class Snapshot(Retention):
    """Recurrent state: one block of `rows` rows, which stands for all the tokens so far."""

    rows: int

    kind = "state"
    must_end_at_offer = True

    @property
    def counts_tokens(self) -> bool:
        return False

    def live(self, tokens: range) -> range:
        return range(self.rows if tokens else 0)

    def final(self, computed: int, num_tokens: int) -> range:
        return range(self.rows if computed == num_tokens else 0)

    def pairing_facts(self, target: Retention) -> list[PairingFact]:
        facts = super().pairing_facts(target)
        if isinstance(target, Snapshot):
            remedy = f"{SAME_MODEL}, with the same number of speculative tokens"
            facts.append(PairingFact("the number of rows of state", self.rows, target.rows, remedy))
        return facts


@dataclass(frozen=True)
class WholePages(Retention):
    """Opaque pages, each cut into `rows` rows. One that has any live token moves whole, and last.

    Attributes:
        tokens: Which tokens are live.
        page_tokens: The tokens of a page, or None if a request has just one page.
        prefix_cached: If not, a receiver has none of the pages before the tokens that it asks for.
    """

    tokens: Retention
    page_tokens: int | None
    rows: int
    prefix_cached: bool

    kind = "opaque pages"
    must_end_at_offer = True

    @property
    def counts_tokens(self) -> bool:
        return self.page_tokens is not None

    @property
    def drops_tokens(self) -> bool:
        return self.tokens.drops_tokens

    def live(self, tokens: range) -> range:
        if self.page_tokens is None or not tokens:
            return range(self.rows if tokens else 0)
        live = self.tokens.live(tokens if self.prefix_cached else range(tokens.stop))
        pages = range(live.start // self.page_tokens, cdiv(live.stop, self.page_tokens))
        return range(pages.start * self.rows, pages.stop * self.rows)

    def final(self, computed: int, num_tokens: int) -> range:
        return range(self.live(range(num_tokens)).stop if computed == num_tokens else 0)
