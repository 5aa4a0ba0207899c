"""What a vLLM engine computes its cache from."""

from typing import Any

from vllm.transformers_utils.config import get_config, get_hf_text_config

from altkv.core.identity import Identity
from altkv.transfer.engine.identity import config_facts, fact_text

FIT_TO_MEMORY = -1  # `--max-model-len auto`


def model_identity(vllm_config: Any, name: str | None) -> Identity:
    """Return the identity of a worker's model. Call it once the model is loaded.

    Loading settles some of the config, such as Llama 4's temperature tuning.

    Args:
        name: The `model` setting. It stands for the weights, so that their paths, commits and
            quantisation are left out.
    """
    model = vllm_config.model_config
    whole_name = name or _path_and_revision(model)
    facts: dict[str, object] = {"model": whole_name.partition("@")[0]}
    if name:
        facts["model setting"] = name
    else:
        facts |= _checkpoint_facts(model)
    facts["dummy weights"] = vllm_config.load_config.load_format == "dummy"
    facts["non-causal attention"] = vllm_config.attention_config.use_non_causal
    max_tokens = _length_at_load(model)
    facts |= config_facts(model.hf_config, max_tokens, _disabled_window(model))

    # Only ranks that both hold draft layers trade them, so only those compare their drafters.
    layers = vllm_config.compilation_config.static_forward_context.values()
    if any(getattr(layer, "is_draft_layer", False) for layer in layers):
        speculation = vllm_config.speculative_config
        drafter = speculation.draft_model_config
        draft_facts = {
            "method": speculation.method,
            "parallel drafting": speculation.parallel_drafting,
            **({} if name else _checkpoint_facts(drafter)),
            **config_facts(drafter.hf_config, max_tokens),
        }
        facts |= {f"drafter's {field}": value for field, value in draft_facts.items()}
    return Identity(whole_name, {fact_text(key): fact_text(value) for key, value in facts.items()})


def _path_and_revision(model: Any) -> str:
    revision = getattr(model.hf_config, "_commit_hash", None) or model.revision
    return f"{model.model}@{revision}" if revision else str(model.model)


def _checkpoint_facts(model: Any) -> dict[str, object]:
    return {
        "path": model.model,
        # A hub's revision reads as it was typed, and carries the commit that it led to.
        "commit": getattr(model.revision, "resolved", model.revision),
        "quantisation": [model.quantization, model.quantization_config],
    }


def _length_at_load(model: Any) -> int:
    """vLLM fits the length to its memory only after it has built the model for the longest."""
    fitted = model.original_max_model_len == FIT_TO_MEMORY
    return int(model.get_and_verify_max_len(FIT_TO_MEMORY) if fitted else model.max_model_len)


def _disabled_window(model: Any) -> dict[str, object]:
    """`--disable-sliding-window` erases the window, but changes no value if requests fit in it."""
    if not model.disable_sliding_window:
        return {}
    overrides = model.hf_overrides
    config = get_config(
        model.hf_config_path or model.model,
        model.trust_remote_code,
        model._hf_config_revision or model.revision,
        model.code_revision,
        model.config_format,
        hf_overrides_fn=overrides if callable(overrides) else None,
        token=model.hf_token,
    )
    if not callable(overrides):
        model._apply_dict_overrides(config, overrides)
    window = getattr(get_hf_text_config(config), "sliding_window", None)
    return {"sliding_window": window} if window and model.max_model_len <= window else {}
