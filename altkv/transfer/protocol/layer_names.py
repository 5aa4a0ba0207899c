"""How the layers of two different engines are matched: by their numbers.

Each engine names a model's modules in its own way. One that calls its layers `*.0`, `*.1` and so on
matches any name with that number in it, such as `model.layers.1.self_attn.attn`. Each end reads
the other's layers under its own names, and no name is sent after the greetings.
"""

from collections import defaultdict
from dataclasses import replace

from altkv.core.groups import Sections

_ANY_PATH = "*."


def numbered_name(number: int) -> str:
    """Return the name of a layer that is to be matched by its number."""
    return f"{_ANY_PATH}{number}"


def under_own_names(peer: Sections, own: Sections) -> Sections:
    """Return a peer's sections, renamed if just one of the two sides goes by numbers."""
    if _goes_by_numbers(peer) == _goes_by_numbers(own):
        return peer
    ours = _by_number(own)
    renamed = {name: ours.get(number, name) for number, name in _by_number(peer).items()}
    sections = []
    for section in peer:
        names = [renamed.get(name, name) for name in section.spec.names]
        sections.append(replace(section, spec=replace(section.spec, layer_names=names)))
    return tuple(sections)


def _goes_by_numbers(sections: Sections) -> bool:
    return all(name.startswith(_ANY_PATH) for section in sections for name in section.spec.names)


def _by_number(sections: Sections) -> dict[tuple[str, str], str]:
    """Return each name under its number and its part of a state, if no other name has those."""
    found = defaultdict(list)
    for section in sections:
        for name in set(section.spec.names) - set(section.spec.draft_layers):
            path, _, part = name.partition(":")
            numbers = [word for word in path.split(".") if word.isdigit()]
            if len(numbers) == 1:
                found[numbers[0], part].append(name)
    return {number: names[0] for number, names in found.items() if len(names) == 1}
