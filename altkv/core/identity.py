"""What a cache was computed from, in a form that two sides can compare field by field."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from altkv.core.validate import check_type, plain_text
from altkv.errors import AltKVError

MAX_FACTS = 256
MAX_FACT_LENGTH = 256  # characters in a field's name, and in its value


class Difference(NamedTuple):
    """A field in which two identities disagree. It is None when only their names were compared."""

    field: str | None
    first: str
    second: str


@dataclass(frozen=True)
class Identity:
    """A model or a prompt, for the `model` and `digest` arguments of `Sender` and `Receiver`.

    Two sides compare the fields that both give, and a refusal names the first that differs. A field
    that only one side gives is not compared, so state an absence as a value, such as "none". Sides
    with no field in common compare their names instead, as does a peer that runs altkv 0.1.0.

    Attributes:
        name: What passing a plain string gives.
        facts: Text by field, such as `{"rope_theta": "500000.0"}`. There may be 256 fields, and
            each field and value may have 256 characters, so hash what is longer.

    Raises:
        AltKVError: If anything is not text, or is past those limits.
    """

    name: str
    facts: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.facts, dict):  # which is much quicker to tell
            check_type("facts", self.facts, Mapping, "a dict of strings")
        if len(self.facts) > MAX_FACTS:
            raise AltKVError(f"there are {len(self.facts)} facts, and the limit is {MAX_FACTS}")
        facts = {
            _short_text("a fact's field", key): _short_text(f"fact {key!r}", value)
            for key, value in self.facts.items()
        }
        object.__setattr__(self, "name", plain_text("name", self.name))
        object.__setattr__(self, "facts", facts)


def as_identity(argument: str, value: "str | Identity") -> Identity:
    """Return a string as an identity with no facts. `argument` names it in a refusal."""
    return value if isinstance(value, Identity) else Identity(plain_text(argument, value))


def first_difference(first: Identity, second: Identity) -> Difference | None:
    """Return where two identities disagree, in the order of `first`, or None if they agree."""
    common = [key for key in first.facts if key in second.facts]
    if not common:
        return None if first.name == second.name else Difference(None, first.name, second.name)
    for key in common:
        if first.facts[key] != second.facts[key]:
            return Difference(key, first.facts[key], second.facts[key])
    return None


def _short_text(what: str, value: object) -> str:
    text = plain_text(what, value)
    if len(text) > MAX_FACT_LENGTH:
        raise AltKVError(f"{what} has {len(text)} characters, and the limit is {MAX_FACT_LENGTH}")
    return text
