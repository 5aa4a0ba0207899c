"""A config's keys: reading them as people write them, and refusing those that were not read."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from altkv.core.validate import check_int, check_type, nearest, suggest
from altkv.errors import AltKVError

MAX_NUMBER = 1 << 30
MISSPELT = 0.92  # a letter or two
# The names of GPT-2 and its descendants, and of InternVL.
SYNONYMS = {
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_embd": "hidden_size",
    "n_embed": "hidden_size",
    "llm_config": "text_config",
}

# A key with one of these words may change a cache, in whichever family it is found...
CACHE_WORDS = re.compile(
    r"kv|key|value|head|layer|block|att(en|n)|cache|window|sliding|swa|local|global|chunk|sparse"
    r"|index|mamba|ssm|conv|state|recurr|linear|hybrid|pattern|shar(e|ing)|lora|latent|mla"
    r"|compress|quant|dtype|causal|bidirect|cross|encoder|query|loop|canvas|._config$"
    r"|(^|_)(cla|cca|dsa|kda)(_|$)"
)
# ...unless it is about weights or arithmetic, or about a part of the model that keeps no cache.
INERT = re.compile(
    r".*(dropout_prob|dropout_rate)"
    r"|.*(bias|dropout|drop|eps|epsilon|multipliers?|softcapping|theta|_scale|_scalar|_act|_token_id"
    r"|_token_index|_experts?|intermediate_size|intermediate_size_mlp|layer_?norm|_base_freq)"
    r"|(moe|mlp|mtp|vision|visual|image|video|audio|mm|summary|output|num_mtp|time_step)_.*"
    r"|use_cache|enable_moe_block|cache_implementation|generation_config|_?attn_implementation.*|_flash_attn_2_enabled"
    r"|num_nextn_predict_layers|interleave_moe_layer_step|decoder_sparse_step|clip_qkv"
    r"|chunk_size_feed_forward|encoder_no_repeat_ngram_size|tie_encoder_decoder|ignore_index"
    r"|attention_softmax_in_fp32|scale_attention_softmax_in_fp32|scale_attn_weights"
    r"|scale_attn_by_inverse_layer_idx|reorder_and_upcast_attn|use_flash_att(n|ention)"
    r"|(use_)?layer_?norm.*|use_gated_activation|use_embedding_sharing"
    r"|(expert|router|activation|swiglu|shared?_expert)_.*"
    r"|is_\w+_config|transformers\.js_config"  # notes by the tools that trained or exported it
)
# Other keys that any decoder may have, and that say nothing of its cache.
ORDINARY = re.compile(
    r"_.*|rope_.*|rotary_.*|.*(_factor|_version|_loss_coef|_penalty|_norm|_labels?|_tokens?)"
    r"|.*(expert|router|topk|vocab|activation|embeddings?|_length|_len).*"
    r"|auto_map|initializer_range|pretraining_tp|n_(ctx|positions|inner|group)|id2label|label2id"
    r"|task_specific_params|tokenizer_class|do_sample|temperature|top_[kp]|return_dict|is_decoder"
    r"|first_k_dense_replace|scoring_func|ep_size|gradient_checkpointing|use_parallel_residual"
)
# Each has a default, so a misspelling of it would go unnoticed.
DEFAULTED = (
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "hidden_size",
    "head_dim",
    "sliding_window",
    "layer_types",
    "kv_lora_rank",
    "torch_dtype",
    "model_type",
    "text_config",
    "quantization_config",
)


class Config:
    """One JSON object of a config, which remembers the keys that it was asked for.

    Keys are in lower case and under their usual names. A key that is null stays, since for
    transformers that differs from one left out, which takes the family's default.
    """

    def __init__(self, what: str, given: Any) -> None:
        """Read `given`, which messages call `what`. Two spellings of a key must agree."""
        check_type(what, given, dict, "a JSON object")
        self.values: dict[str, Any] = {}
        self._defaults: Mapping[str, Any] = {}
        self._spellings: dict[str, str] = {}
        self._asked: set[str] = set()
        for spelling, raw in given.items():
            key = spelling.strip().lower()
            key = SYNONYMS.get(key, key)
            value = _as_saved(raw)
            earlier = self.values.get(key)
            if earlier is None:
                self.values[key] = value
                self._spellings[key] = spelling
            elif value is not None and value != earlier:
                raise AltKVError(
                    f"{self._spellings[key]} is {earlier!r:.80} but {spelling} is {value!r:.80}, "
                    "and they mean the same: keep one"
                )

    def set_defaults(self, defaults: Mapping[str, Any]) -> None:
        """Take these values for keys that are left out."""
        self._defaults = defaults

    def overridden(self, values: Mapping[str, Any]) -> "Config":
        """Return a view with other values for some keys. What it is asked for counts here too."""
        view = Config("a model config", self.values | dict(values))
        view._defaults = self._defaults
        view._asked = self._asked
        return view

    def get(self, key: str) -> Any:
        """Return a key's value, its default, or None."""
        self._asked.add(key)
        return self.values.get(key, self._defaults.get(key))

    def optional(self, key: str) -> int | None:
        """Return a positive whole number, or None if the key has no value."""
        value = self.get(key)
        return None if value is None else check_int(key, value, 1, MAX_NUMBER)

    def number(self, key: str) -> int:
        """Return a positive whole number that the config must have."""
        number = self.optional(key)
        if number is None:
            names = [key, *(synonym for synonym, usual in SYNONYMS.items() if usual == key)]
            near = nearest(key, self.values.keys() - {key}, alike=MISSPELT)
            remedy = f"is {near[0]!r:.80} misspelt?" if near else "give the model's whole config"
            raise AltKVError(f"it has no {' or '.join(names[:2])}: {remedy}")
        return number

    def count(self, key: str, most: int = MAX_NUMBER) -> int:
        """Return a whole number up to `most`, which is 0 if the key has no value."""
        return check_int(key, self.get(key) or 0, 0, most)

    def flag(self, key: str) -> bool:
        """Return whether a key is true."""
        value = self.get(key)
        if value not in (None, True, False):
            raise AltKVError(f"{key} must be true or false, not {value!r:.80}")
        return bool(value)

    def items(self, key: str) -> list[Any] | None:
        """Return a list, or None if the key has no value or an empty one."""
        value = self.get(key)
        if not value:
            return None
        check_type(key, value, list, "a list")
        return [_as_saved(item) for item in value]

    def part(self, key: str) -> "Config":
        """Return a JSON object within this one, which is empty if the key has no value."""
        return Config(key, self.get(key) or {})

    def expect(self, key: str, actual: int) -> int:
        """Return `actual`, which vLLM uses whatever `key` says. Refuse a key that disagrees."""
        stated = self.optional(key)
        if key in self.values and stated not in (None, actual):
            raise AltKVError(
                f"{key} is {stated}, but vLLM takes {actual} for this family: make them agree"
            )
        return actual

    def refuse_unread(self, inert: Iterable[str], *, known_family: bool) -> None:
        """Refuse a key that nothing asked for, unless it cannot change the cache.

        Args:
            inert: Keys that are known to change nothing in this family.
            known_family: Whether it is known which keys vLLM reads. If so, a key is suspect only
                if it is named like those that describe caches, and is not switched off.
        """
        understood = self._asked.union(inert)
        for key, value in self.values.items():
            if key in understood or value is None or INERT.fullmatch(key[:200]):
                continue
            absent = [usual for usual in DEFAULTED if usual not in self.values]
            guess = suggest(key, absent, alike=MISSPELT)
            if CACHE_WORDS.search(key):
                suspect = bool(value) or not known_family
            else:
                suspect = not known_family and not ORDINARY.fullmatch(key[:200])
            if suspect or guess:
                raise AltKVError(
                    f"altkv does not know what the key {self._spellings[key]!r:.80} does to the "
                    "cache" + (guess or ": if it does nothing, plan with a copy that lacks it")
                )


def _as_saved(value: Any) -> Any:
    """A value as transformers would have saved it: 32 for "32" or 32.0, and None for ""."""
    if isinstance(value, str):
        text = value.strip()
        if re.fullmatch(r"[0-9]{1,18}", text):
            return int(text)
        return {"": None, "null": None, "true": True, "false": False}.get(text.lower(), text)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value
