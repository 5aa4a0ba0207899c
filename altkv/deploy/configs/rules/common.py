"""What the rules share: a model's depth, its heads, and the types of its layers."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from altkv.core.formats import UNQUANTISED, dtype_name
from altkv.core.spec import LIMITS
from altkv.core.validate import check_int, divisors, suggest, suggest_number
from altkv.deploy.configs.keys import MISSPELT, Config
from altkv.deploy.configs.shapes import Attention, Layer
from altkv.errors import AltKVError

Rule: TypeAlias = Callable[[Config], Sequence[Layer]]

FULL = "full_attention"
SLIDING = "sliding_attention"
RECURRENT = "linear_attention"
OLDER_TYPES = {"attention": FULL, "mamba": RECURRENT}


def depth_of(config: Config, key: str = "num_hidden_layers") -> int:
    """Return the number of layers."""
    return check_int(key, config.number(key), 1, LIMITS["layers"])


def attention_of(config: Config, window: int | None = None) -> Attention:
    """Return the keys and values that the usual keys describe."""
    heads = check_int(
        "num_attention_heads", config.number("num_attention_heads"), 1, LIMITS["kv_heads"]
    )
    config.get("hidden_size")  # it matters only without head_dim
    head_dim = config.optional("head_dim") or hidden_per_head(config)
    kv_heads = config.optional("num_key_value_heads") or heads
    if heads % kv_heads:
        raise AltKVError(
            f"num_key_value_heads={kv_heads} must divide the {heads} attention heads"
            + suggest_number(kv_heads, divisors(heads))
        )
    return Attention(kv_heads, head_dim, window=window)


def hidden_per_head(config: Config) -> int:
    """Return each query head's share of `hidden_size`."""
    heads, hidden = config.number("num_attention_heads"), config.number("hidden_size")
    if hidden % heads:
        raise AltKVError(f"{heads} heads do not divide hidden_size={hidden}: give head_dim")
    return hidden // heads


def window_of(config: Config) -> int | None:
    """Return `sliding_window`. For vLLM, a window of 0 is none."""
    return config.count("sliding_window") or None


def even_heads(rule: Rule, *, grouped: bool = True) -> Rule:
    """Return `rule` for a class that splits `hidden_size` among its heads, whatever `head_dim` is.

    Without `grouped`, the class also gives every query head a KV head.
    """

    def checked(config: Config) -> Sequence[Layer]:
        heads = config.number("num_attention_heads")
        fixed = {"head_dim": hidden_per_head(config)}
        if not grouped:
            fixed["num_key_value_heads"] = heads
        return rule(config.overridden({key: config.expect(key, fixed[key]) for key in fixed}))

    return checked


def periodic_types(
    config: Config, every: int, others: str, *, key: str | None = None, place: int = -1
) -> list[str]:
    """Return `layer_types`, or else full attention in one of every so many layers.

    Args:
        every: The period, unless `key` gives another.
        others: The type of the other layers.
        key: The key that may give the period. Beside `layer_types` it changes nothing.
        place: Which layer of a period has full attention.
    """
    if key:
        config.get(key)
    if listed := listed_types(config, (FULL, others)):
        return listed
    period = (key and config.optional(key)) or every
    return [others if (layer - place) % period else FULL for layer in range(depth_of(config))]


def listed_types(config: Config, known: Sequence[str]) -> list[str] | None:
    """Return `layer_types` if it is given. Each must be among `known`."""
    listed = config.items("layer_types")
    if listed is None:
        return None
    types = checked_types("layer_types", listed, known)
    check_depth("layer_types", types, depth_of(config))
    return types


def checked_types(key: str, listed: Sequence[Any], known: Sequence[str]) -> list[str]:
    """Return the types that `key` lists, under today's names. Each must be among `known`."""
    types = [OLDER_TYPES.get(str(kind), str(kind)) for kind in listed]
    for kind, given in zip(types, listed, strict=True):
        if kind not in known:
            raise AltKVError(
                f"{key} has layers of type {given!r:.80}, which altkv does not know in this family"
                + suggest(kind, known, alike=MISSPELT)
            )
    return types


def per_layer_list(config: Config, key: str) -> list[Any]:
    """Return a list that must have an item for each layer."""
    listed = config.items(key) or []
    check_depth(key, listed, depth_of(config))
    return listed


def per_layer_flags(config: Config, key: str, depth: int) -> list[bool]:
    """Return a list that must have a 0 or a 1 for each of `depth` layers."""
    listed = config.items(key) or []
    check_depth(key, listed, depth)
    return [bool(check_int(f"each of {key}", flag, 0, 1)) for flag in listed]


def layer_numbers(config: Config, key: str, depth: int, *, first: int = 0) -> set[int]:
    """Return the layers that `key` lists, counting from 0. The config counts from `first`."""
    last = depth - 1 + first
    return {check_int(f"each of {key}", n, first, last) - first for n in config.items(key) or ()}


def without_drafts(config: Config, key: str) -> Config:
    """Return a view in which the list `key` lacks the entries of any MTP layers at its end."""
    listed = config.items(key) or []
    depth = depth_of(config)
    has_drafts = len(listed) == depth + config.count("num_nextn_predict_layers")
    return config.overridden({key: listed[:depth]}) if has_drafts else config


def check_depth(key: str, listed: Sequence[Any], depth: int) -> None:
    """Refuse a list that has not one item for each of `depth` layers."""
    check_int("the number of layers", depth, 1, LIMITS["layers"])
    if len(listed) != depth:
        raise AltKVError(
            f"num_hidden_layers is {depth}, but it lists the types of {len(listed)} layers "
            f"in {key}: make them agree"
        )


def unquantised_dtype(key: str, named: object) -> str:
    """Return altkv's name for the value of `key`, which must be a dtype of 16 or 32 bits."""
    try:
        dtype = dtype_name(named)
    except AltKVError as error:
        raise error.blaming(key) from None
    if dtype not in UNQUANTISED:
        raise AltKVError(f"{key} must be one of {', '.join(UNQUANTISED)}, not {dtype}")
    return dtype
