"""From a whole config to a `Model`: its family, its dtypes, and what serving it takes."""

from collections.abc import Callable, Sequence
from typing import Any

from altkv.core.validate import suggest
from altkv.deploy.configs.families import FAMILIES, UNNAMED, WRAPPERS, Family, Wrapper
from altkv.deploy.configs.keys import MISSPELT, Config
from altkv.deploy.configs.rules.common import unquantised_dtype
from altkv.deploy.configs.rules.recurrent import mamba2
from altkv.deploy.configs.shapes import Model, Needs
from altkv.errors import AltKVError

PREFERRED_DTYPE = "bfloat16"  # what vLLM runs float32 weights in
# vLLM takes the least of these as a model's context.
CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "seq_length", "model_max_length")
# A text config repeats some of what the whole config says.
TOP_KEYS = (
    *("model_type", "architectures", "dtype", "torch_dtype", "hidden_size"),
    *("text_config", "quantization_config", "compression_config"),
)


def read_config(name: str, given: Any, quantisation: Callable[[], Any] = lambda: None) -> Model:
    """Work out what vLLM would cache for a model.

    Args:
        name: What `vllm serve` would be given.
        given: The parsed `config.json`.
        quantisation: Returns the parsed `hf_quant_config.json`, or None. As in vLLM, it is asked
            only if the config has no `quantization_config`.

    Raises:
        AltKVError: The config contradicts itself, or has a family, a key or a kind of cache that
            altkv does not know. The message names the key.
    """
    top = _served_part(Config("a model config", given))
    if top.get("is_encoder_decoder"):
        raise AltKVError(
            "it has is_encoder_decoder, which means cross-attention to an encoder. altkv can "
            "neither plan nor move that"
        )
    family, text, wrapper = _language_model(top)
    text.set_defaults(family.defaults)
    if text.get("is_causal") is not None and not text.flag("is_causal"):
        raise AltKVError("is_causal is false, which makes it an encoder that keeps no cache")
    attends = family.rule is not mamba2
    heads = text.number("num_attention_heads" if attends else "num_heads")
    layers = tuple(family.rule(text))
    if not any(layers):
        raise AltKVError("none of its layers has a cache")
    lengths = [text.get(key) for key in CONTEXT_KEYS]
    text.refuse_unread((*TOP_KEYS, *family.inert), known_family=family is not UNNAMED)

    scheme = top.get("quantization_config") or quantisation()
    inner_scheme = text.get("quantization_config") or top.get("compression_config")
    quantised = bool(scheme or inner_scheme)
    saved = _saved_dtype(top, text)
    unusable = ("float32", "float16") if family.needs.wide_range else ("float32",)
    model = Model(
        name=name,
        heads=heads,
        dtype=PREFERRED_DTYPE if saved in unusable else saved,
        layers=layers,
        saved_in_float32=saved == "float32" and not quantised,
        context=min((n for n in lengths if type(n) is int and n > 0), default=None),
    )
    cache_dtype = _quantised_cache(model, scheme, inner_scheme)
    kernels = family.needs.kernels
    return model._replace(
        quantised_cache=(kernels and kernels.default_dtype) or cache_dtype,
        needs=_needs(family, text, wrapper, quantised=quantised),
    )


def _served_part(top: Config) -> Config:
    """Of an omni model, vLLM runs only the thinker. The top's dtypes still come first."""
    wrapper = WRAPPERS.get(str(top.get("model_type")))
    if wrapper is None or not wrapper.within:
        return top
    stated = {key: top.get(key) for key in TOP_KEYS if top.get(key) is not None}
    return top.part(wrapper.within).overridden({"architectures": None} | stated)


def _language_model(top: Config) -> tuple[Family, Config, Wrapper | None]:
    """The family and the config of the part that keeps caches, and any model around that."""
    nested = top.get("text_config")
    text = top if nested is None else Config("text_config", nested)
    model_type = _model_type(top)
    wrapper = WRAPPERS.get(model_type or "")
    if wrapper is None:
        if model_type is None and nested is not None:
            text = top.overridden({k: v for k, v in text.values.items() if v is not None})
            model_type = _model_type(text)
        elif nested is not None:
            raise AltKVError(f"it has a text_config, which a {model_type} model does not use")
        if model_type in WRAPPERS:
            raise AltKVError(f"text_config's model_type is {model_type}, which is multimodal")
        return FAMILIES[model_type] if model_type else UNNAMED, text, None

    if nested is None and not wrapper.flat:
        raise AltKVError(f"it has no text_config, where a {model_type} model's layers are given")
    text_type = text.get("model_type")
    if text_type in (None, model_type):
        text_type = wrapper.text
    if text_type != wrapper.text and not (wrapper.any_text and str(text_type) in FAMILIES):
        raise _unknown("text_config's model_type", text_type, [wrapper.text])
    family = FAMILIES[text_type]
    if wrapper.any_text and _architecture(text) not in (None, family.architecture, *family.aliases):
        raise _unknown("text_config's architectures", _architecture(text), [family.architecture])
    return family, text, wrapper


def _architecture(config: Config) -> Any:
    return next(iter(config.items("architectures") or ()), None)


def _model_type(config: Config) -> str | None:
    """A key of `FAMILIES` or `WRAPPERS`, or None if the config names no family."""
    model_type = config.get("model_type")
    architecture = _architecture(config)
    if model_type is None and architecture is None:
        return None
    if model_type is None:
        rows: dict[str, Family | Wrapper] = {**FAMILIES, **WRAPPERS}
        model_type = next((name for name in rows if rows[name].architecture == architecture), None)
        if model_type is None:
            raise _unknown("architectures", architecture, [])
    row = FAMILIES.get(str(model_type)) or WRAPPERS.get(str(model_type))
    if row is None:
        raise _unknown("model_type", model_type, [*FAMILIES, *WRAPPERS])
    if architecture not in (None, row.architecture, *row.aliases):
        raise _unknown("architectures", architecture, [row.architecture])
    return str(model_type)


def _unknown(key: str, value: object, known: Sequence[str]) -> AltKVError:
    return AltKVError(
        f"{key} is {value!r:.80}, and altkv does not know what vLLM caches for that. If it is a "
        "plain decoder, plan with a copy that has no model_type or architectures"
        + suggest(value, known, alike=MISSPELT)
    )


def _saved_dtype(top: Config, text: Config) -> str:
    """The first dtype that is named, in the order in which vLLM looks."""
    vision = top.get("vision_config")
    configs = [top, text, Config("vision_config", vision if isinstance(vision, dict) else {})]
    for config in configs:
        for key in ("dtype", "torch_dtype"):
            if config.get(key) not in (None, "auto"):
                return unquantised_dtype(key, config.get(key))
    return "float32"


def _quantised_cache(model: Model, scheme: Any, inner_scheme: Any) -> str | None:
    """The dtype that `--kv-cache-dtype auto` takes from a checkpoint's quantisation, if any.

    vLLM follows ModelOpt's `scheme`, at the top of the config. It follows that of
    compressed-tensors in a text config too, but not in MLA layers. It follows no other.
    """
    config = Config("quantization_config", scheme or inner_scheme or {})
    details = Config("quantization", config.get("quantization") or {})
    method = str(config.get("quant_method") or "").lower().replace("_", "-")
    producer = Config("producer", config.get("producer") or {}).get("name")
    by_modelopt = producer == "modelopt" or "modelopt_quant_config" in details.values
    modelopt = method.startswith("modelopt") or (by_modelopt and details.get("quant_algo"))
    if not modelopt and method != "compressed-tensors":
        return None

    keys = ("kv_cache_scheme", "kv_cache_quant_algo") if modelopt else ("kv_cache_scheme",)
    stated = [(key, part.get(key)) for key in keys for part in (details, config) if part.get(key)]
    if not stated:
        return None
    key, value = stated[0]
    if isinstance(value, dict):
        bits = value.get("num_bits") if value.get("type") == "float" else None
        fp8 = bits == 8 and (value.get("dynamic") is False or not modelopt)
        nvfp4 = bits == 4
    else:
        fp8, nvfp4 = (str(value).lower() == name for name in ("fp8", "nvfp4"))
    latent = any(cache.latent and not cache.dtype for cache in model.attention)
    if not fp8 and not (nvfp4 and modelopt and not latent):
        raise AltKVError(
            f"its quantisation has {key} {value!r:.120}, and altkv knows only static fp8, and "
            "ModelOpt's NVFP4 without MLA"
        )
    if modelopt and not scheme:
        raise AltKVError(
            f"only its text_config has {key}, which vLLM follows in some families and not in "
            "others: give quantization_config at the top"
        )
    if not modelopt and latent:
        return None
    return "fp8_e4m3" if fp8 else "nvfp4"


def _needs(family: Family, text: Config, wrapper: Wrapper | None, *, quantised: bool) -> Needs:
    features = {
        "quantised weights": quantised,
        "a soft cap on attention": text.get("attn_logit_softcapping"),
        "ALiBi": text.get("alibi"),
        "delta nets with negative eigenvalues": text.get("linear_allow_neg_eigval"),
    }
    needing_gpu = [feature for feature, present in features.items() if present]
    return family.needs._replace(
        gpu_for=family.needs.gpu_for or next(iter(needing_gpu), None),
        remote_code=family.needs.remote_code or bool(wrapper and wrapper.remote_code),
        multimodal=wrapper is not None,
    )
