"""A row of the tables of families, and the values that rows of several tables share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from altkv.deploy.configs.rules.attention import uniform
from altkv.deploy.configs.rules.common import Rule
from altkv.deploy.configs.shapes import Needs

REMOTE = Needs(remote_code=True)
QWEN_WINDOW = {"sliding_window": 4096, "max_window_layers": 28}
WINDOW_SWITCHES = ("max_window_layers", "use_sliding_window")
GEMMA_PARTS = ("hidden_size_per_layer_input", "vocab_size_per_layer_input")


@dataclass(frozen=True)
class Family:
    """A language model.

    Attributes:
        architecture: The class that vLLM builds for it, or "" if it is only part of a `Wrapper`.
        rule: What that class caches.
        defaults: What transformers takes for a key that is left out. A key that has no default
            here must be given, or else means what it does in a config that names no family.
        inert: Keys that look as if they changed the cache, and that the class does not use so.
        needs: What else serving it takes.
        aliases: Other names that `architectures` may give.
    """

    architecture: str
    rule: Rule = uniform
    defaults: Mapping[str, Any] = field(default_factory=dict)
    inert: tuple[str, ...] = ()
    needs: Needs = field(default_factory=Needs)
    aliases: tuple[str, ...] = ()


def heads(kv_heads: int | None, head_dim: int | None = None, **others: Any) -> dict[str, Any]:
    """Return the defaults for a family's KV heads and their channels, and any `others`."""
    return {"num_key_value_heads": kv_heads, "head_dim": head_dim, **others}
