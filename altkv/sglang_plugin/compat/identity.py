"""What an SGLang engine computes its cache from, in the fields that vLLM's connector gives."""

import os
from typing import Any

import huggingface_hub
import torch
from sglang.srt.runtime_context import get_model

from altkv.core.identity import Identity
from altkv.sglang_plugin.compat.adapters import Adapters, hub_folder
from altkv.sglang_plugin.compat.config import read_config
from altkv.transfer.engine.identity import (
    NONE,
    Media,
    config_facts,
    fact_text,
    hash_tensors,
    prompt_identity,
    unknown,
)


def model_identity(model_config: Any, name: str | None) -> Identity:
    """Return the identity of a server's model.

    Args:
        name: The `model` setting. It stands for the weights, so that their path, commit and
            quantisation are left out.
    """
    path, commit = _checkpoint()
    whole_name = name or (f"{path}@{commit}" if commit else path)
    facts: dict[str, object] = {"model": whole_name.partition("@")[0]}
    if name:
        facts["model setting"] = name
    else:
        facts |= {"path": path, "commit": commit, "quantisation": [model_config.quantization, None]}
    facts["dummy weights"] = get_model().load_format == "dummy"
    facts["non-causal attention"] = False
    facts |= config_facts(read_config(get_model()), model_config.context_len)
    return Identity(whole_name, {fact_text(key): fact_text(value) for key, value in facts.items()})


def _checkpoint() -> tuple[str, str | None]:
    """Return the weights' path and commit. Offline, vLLM knows a hub's model by its folder."""
    model = get_model()
    if os.path.exists(model.model_path):
        return model.model_path, model.revision
    try:
        folder = hub_folder(model.model_path, model.revision, "config.json")
    except (OSError, ValueError):  # it is in an object store
        return model.model_path, model.revision
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        return folder, model.revision
    return model.model_path, os.path.basename(folder)


class Prompts:
    """Identifies a rank's requests.

    Args:
        is_named: Whether the `model` setting stands for the weights, wherever they are.
    """

    def __init__(self, runner: Any, *, is_named: bool) -> None:
        self.adapters = Adapters(runner)
        self._config = runner.model_config
        self._first_path = self._config.model_path
        self._is_named = is_named

    def identify(self, req: Any) -> Identity:
        """Return what a request's cache is computed from, besides the model as it was started."""
        path = self._config.model_path
        moved = path != self._first_path and not self._is_named
        overrides = req.positional_embed_overrides
        settings = {
            "embedding overrides": overrides
            and hash_tensors([overrides.embeds, overrides.positions]),
            "token types": req.token_type_ids,
            "bidirectional prefix": req.bidir_prefix_len,
        }
        adapter, adapter_facts = self.adapters.describe(req.lora_id)
        prompt = prompt_identity(
            req.origin_input_ids,
            adapter=adapter,
            media=[_media(item) for item in _media_items(req)],
            salt=req._user_cache_salt,
            embeddings=None if req.input_embeds is None else torch.as_tensor(req.input_embeds),
            settings=settings,
        )
        weights = {"weights reloaded from": fact_text(path) if moved else NONE}
        return Identity(prompt.name, {**prompt.facts, **adapter_facts, **weights})


def is_only_tokens(req: Any) -> bool:
    """Return whether a prompt is plain causal text, so that its last token can be run alone."""
    others = req.input_embeds, req.positional_embed_overrides, req.token_type_ids
    has_others = any(other is not None for other in others)
    return not (has_others or _media_items(req) or req.bidir_prefix_len >= 0)


def _media_items(req: Any) -> list[Any]:
    return list(req.multimodal_inputs.mm_items) if req.multimodal_inputs else []


def _media(item: Any) -> Media:
    contents = unknown("SGLang has no hash of it") if item.hash is None else f"sglang:{item.hash}"
    (first, _), *_ = spans = item.offsets or [(0, -1)]
    return Media(contents, contents, first, spans[-1][1] + 1 - first)
