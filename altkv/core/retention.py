"""How much of a request a section keeps: every token, a sliding window, or a snapshot of state.

Everything that differs between those kinds is here. Other code asks a section's `retention`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

SAME_MODEL = "both must serve the same model"


class PairingFact(NamedTuple):
    """Something that must be equal at both ends of a move, and what to do if it is not."""

    field: str
    source: object
    target: object
    remedy: str


class Retention(ABC):
    """What a section still holds of a request, once it has seen the request's tokens.

    Attributes:
        kind: The kind of layer, for messages. Only sections of one kind trade contents.
        counts_tokens: Whether the block table has an entry for each run of tokens. If not, a
            request has one block, whose rows stand in the place of tokens.
        drops_tokens: Whether early tokens leave, so that their blocks may be used again.
        must_end_at_offer: Whether the contents are right only at the last token that was computed,
            so that a receiver cannot ask for a shorter prefix.
    """

    kind: ClassVar[str] = "attention"
    counts_tokens: ClassVar[bool] = True
    drops_tokens: ClassVar[bool] = False
    must_end_at_offer: ClassVar[bool] = False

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
class SlidingWindow(Retention):
    """Attention to the last `size` tokens, the new one included. Older ones go `step` at a time."""

    size: int
    step: int

    drops_tokens = True
    must_end_at_offer = True

    def live(self, tokens: range) -> range:
        first = window_start(tokens.stop, self.size, self.step)
        return range(max(tokens.start, first), tokens.stop)

    def pairing_facts(self, target: Retention) -> list[PairingFact]:
        facts = super().pairing_facts(target)
        needed = target.size if isinstance(target, SlidingWindow) else None
        if needed is None or needed > self.size:
            remedy = (
                "the source has dropped tokens that the destination needs, so give both the same"
            )
            facts.append(PairingFact("window", self.size, needed, remedy))
        return facts


@dataclass(frozen=True)
class Snapshot(Retention):
    """Recurrent state: one block of `rows` rows, which stands for all the tokens so far."""

    rows: int

    kind = "state"
    counts_tokens = False
    must_end_at_offer = True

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


def window_start(stop: int, window: int, block: int = 1) -> int:
    """Return the first token that the one at `stop` attends to, rounded down to a whole `block`."""
    return max(0, stop - window + 1) // block * block
