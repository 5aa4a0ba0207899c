"""The identities of a model and of a prompt, in fields that any engine's plugin can fill.

An identity's name is all that altkv 0.1.0 compares, so the names made here must never change. Newer
peers compare the facts in its place, so the facts cover all that a name does.
"""

import dataclasses
import hashlib
import json
import numbers
import operator
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import torch

from altkv.core.identity import MAX_FACT_LENGTH, Identity
from altkv.errors import AltKVError

NONE = "none"
MAX_CONFIG_FACTS = 120  # a model and its drafter both fit in one identity

# Every field of a config is compared unless it is here, so one that altkv has never seen is safe.
_CHANGES_NO_CACHED_VALUE = re.compile(
    r"""
    # Where it came from, and what wrote it.
    _.* | name_or_path | auto_map | .*_version | unsloth.*
    # Precision. A cache is converted, and the weights' quantisation is a fact of its own.
    | .*dtype | .*quantization_config | compression_config
    # Training.
    | .*dropout.* | .*_pdrop | initializer_.* | pretraining_tp | gradient_checkpointing
    | .*_loss_coef | chunk_size_feed_forward
    # What comes after the last layer.
    | tie_word_embeddings | final_logit_softcapping | logit_scale | (bos|eos|pad)_token_id
    | id2label | label2id | num_labels | problem_type | summary_.* | task_specific_params
    | use_cache | return_dict | output_(attentions|hidden_states|router_logits)
    # Limits.
    | max_model_len | model_max_length | num_lookahead_tokens
    """,
    re.VERBOSE,
)
# With these kinds of RoPE, `max_position_embeddings` only says how many positions there may be.
_UNSCALED_BY_LENGTH = {"default", "linear", "llama3", "proportional", "yarn", "deepseek_yarn"}
_DEFAULT_ROPE: dict[str, Any] = {
    "rope_type": "default",
    "rope_theta": 10000,
    "partial_rotary_factor": 1,
}


class Media(NamedTuple):
    """An image, a video or a sound in a prompt.

    Attributes:
        name: What the engine calls it.
        contents: Text that is equal in two engines only for equal inputs.
        offset: Its first token.
        length: Its number of tokens.
    """

    name: str
    contents: str
    offset: int
    length: int


def fact_text(value: object) -> str:
    """Return a value as a fact: the same text for 5 and 5.0, and a hash in place of a long end."""
    if value is None:
        return NONE
    if isinstance(value, str) and value.isprintable() and value != NONE:
        text = str(value)
    else:
        text = json.dumps(_plain(value), sort_keys=True)
    if len(text) <= MAX_FACT_LENGTH:
        return text
    return f"{text[:80]}... (hash {_short_hash(text.encode())})"


def unknown(reason: str) -> str:
    """Return a fact that equals no other, for what could not be identified."""
    return fact_text(f"unknown, as {reason} ({secrets.token_hex(8)})")


def hash_tensors(value: object) -> str:
    """Return a hash of tensors, with their shapes, in any nesting of lists and mappings."""
    digest = hashlib.sha256()

    def add(item: object) -> None:
        if isinstance(item, torch.Tensor):
            digest.update(f"tensor {item.dtype} {list(item.shape)}".encode())
            digest.update(_tensor_bytes(item))
        elif isinstance(item, Mapping):
            add([(key, item[key]) for key in sorted(item)])
        elif isinstance(item, list | tuple):
            digest.update(f"list of {len(item)}".encode())
            for element in item:
                add(element)
        else:
            digest.update(msgspec.msgpack.encode(item, enc_hook=lambda array: array.tolist()))

    add(value)
    return digest.hexdigest()[:32]


def prompt_identity(
    tokens: Sequence[int],
    *,
    adapter: str | None = None,
    media: Sequence[Media] = (),
    salt: str | None = None,
    embeddings: torch.Tensor | None = None,
    settings: Mapping[str, object] | None = None,
) -> Identity:
    """Return what a prompt's cache is computed from, besides the model and an adapter's contents.

    It is the `digest` that an engine's plugin gives its offer of that prompt.

    Args:
        tokens: Their ids, in a list or an array.
        adapter: The adapter's name.
        salt: What keeps the prompt apart from others in a prefix cache.
        embeddings: Those that were given in the place of tokens.
        settings: Anything else that decides this prompt's values, by field.

    Raises:
        AltKVError: `tokens` is text, or a batch of prompts.
    """
    tokens = tokens.tolist() if hasattr(tokens, "tolist") else list(tokens)
    if tokens and not isinstance(tokens[0], numbers.Integral):
        raise AltKVError(f"tokens must be one prompt's token ids, not {tokens[:3]!r:.80}")
    packed_tokens = msgspec.msgpack.encode(tokens, enc_hook=operator.index)
    named_media = [(item.name, item.offset, item.length) for item in media]
    parts = msgspec.Raw(packed_tokens), adapter, named_media, salt
    name = hashlib.sha256(msgspec.msgpack.encode(parts))
    if embeddings is not None:
        name.update(_tensor_bytes(embeddings))

    facts = {
        "tokens": f"{len(tokens)} with hash {_short_hash(packed_tokens)}",
        "adapter": adapter,
        "cache salt": salt and f"hash {_short_hash(salt.encode())}",  # a salt is a secret
        "embeddings": None if embeddings is None else f"hash {hash_tensors(embeddings)}",
        "media": [(item.contents, item.offset, item.length) for item in media] or None,
        **(settings or {}),
    }
    return Identity(name.hexdigest(), {field: fact_text(value) for field, value in facts.items()})


def config_facts(
    config: Any, max_tokens: int, changes: Mapping[str, object] | None = None
) -> dict[str, str]:
    """Return the fields of a model's config that may decide its cache's values.

    A nested field is named as in `text_config.rope_parameters.rope_theta`. Only facts that both
    sides give are compared, so each level also lists the fields that the other side might lack.

    Args:
        config: A transformers config, as the engine runs it.
        max_tokens: The longest request that the model was built for.
        changes: Fields of the text config whose effective values are not those in `config`.
    """
    text_config = config.get_text_config()

    def walk(fields: dict[str, Any], owner: Any, path: str) -> Iterator[tuple[str, object]]:
        if owner is text_config:
            fields = fields | dict(changes or {})
        fields = _with_effective_rope(fields, max_tokens)
        fields = {
            str(name): value
            for name, value in fields.items()
            if not _CHANGES_NO_CACHED_VALUE.fullmatch(str(name))
        }
        for name, value in sorted(fields.items()):
            if isinstance(value, dict):
                yield from walk(value, getattr(owner, name, None), f"{path}{name}.")
            else:
                yield f"{path}{name}", value
        # Both sides have the fields that the class declares, unless their libraries differ in age.
        declared = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
        optional = {name for name, value in fields.items() if value is not None}
        optional -= {field.name for field in declared}
        yield path.removesuffix(".") or "config", f"fields {', '.join(sorted(optional)) or NONE}"

    facts = list(walk(config.to_dict(), config, ""))
    facts[MAX_CONFIG_FACTS:] = [("the rest of the config", facts[MAX_CONFIG_FACTS:] or None)]
    return {fact_text(field): fact_text(value) for field, value in facts}


def _with_effective_rope(fields: dict[str, Any], max_tokens: int) -> dict[str, Any]:
    """Return a config's fields with one spelling for each position encoding."""
    fields = dict(fields)
    rope = fields.get("rope_parameters")
    ropes = []
    if isinstance(rope, dict) and any(isinstance(value, dict) for value in rope.values()):
        by_layer_type = {
            layer_type: _effective_rope(value, fields, max_tokens)
            for layer_type, value in rope.items()
            if isinstance(value, dict)
        }
        fields["rope_parameters"] = rope | by_layer_type
        ropes = list(by_layer_type.values())
    elif isinstance(rope, dict):
        ropes = [_effective_rope(rope, fields, max_tokens)]
        fields["rope_parameters"] = ropes[0]

    # Some models still read the older fields, so those count unless they repeat the newer ones.
    for name in ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings"):
        if ropes and all(one.get(name) == fields.get(name) for one in ropes):
            fields.pop(name, None)
    if all(one["rope_type"] in _UNSCALED_BY_LENGTH and one.get("factor", 1) for one in ropes):
        fields.pop("max_position_embeddings", None)
    return fields


def _effective_rope(
    rope: dict[str, Any], fields: dict[str, Any], max_tokens: int
) -> dict[str, Any]:
    if "rope_type" in rope:  # which the older `type` then only repeats
        rope = {name: value for name, value in rope.items() if name != "type"}
    rope = _DEFAULT_ROPE | rope
    if "long_factor" in rope:  # LongRoPE takes one set of factors for every request
        field = "original_max_position_embeddings"
        original = rope.get(field) or fields.get(field) or fields["max_position_embeddings"]
        rope["factors_in_use"] = "long" if max_tokens > original else "short"
    return rope


def _plain(value: object) -> object:
    """Return a value in JSON's types."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return value if isinstance(value, str | int | float | None) else str(value)


def _short_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _tensor_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
