"""A server's model config, read as vLLM would read it.

SGLang has config classes of its own for many models, and adds fields to others. The two engines
would then seem to differ. So wherever transformers has a class for the model, that one is used.
"""

import contextlib
import json
from typing import Any

import transformers
from sglang.srt.configs.model_config_parser_registry import (
    ModelConfigParserBase,
    register_model_config_parser,
)
from sglang.srt.hf_transformers import check_gguf_file, get_config
from transformers.models.auto import configuration_auto

from altkv.sglang_plugin import BACKEND


class _NoClassError(Exception):
    """The model has no `config.json` for a class of transformers' own."""


@register_model_config_parser(BACKEND)
class _PlainParser(ModelConfigParserBase):
    def parse(self, model: Any, trust_remote_code: bool, **options: Any) -> Any:
        fields: dict[str, Any] = {}
        with contextlib.suppress(OSError):
            fields, _ = transformers.PreTrainedConfig.get_config_dict(model, **options)
        classes = configuration_auto.CONFIG_MAPPING_NAMES  # type: ignore[attr-defined]
        name = classes.get(fields.get("model_type", ""))
        if name is None or (trust_remote_code and "AutoConfig" in fields.get("auto_map", ())):
            raise _NoClassError
        return getattr(transformers, name).from_dict(fields)


def read_config(model: Any) -> Any:
    """Return the config with the user's overrides, given the server's arguments for its model."""
    options = {
        "trust_remote_code": model.trust_remote_code,
        "revision": model.revision,
        "model_override_args": json.loads(model.json_model_override_args),
    }
    if model.decrypted_config_file:
        options["_configuration_file"] = model.decrypted_config_file
    if model.model_config_parser in ("auto", "hf") and not check_gguf_file(model.model_path):
        with contextlib.suppress(_NoClassError):
            return get_config(model.model_path, model_config_parser=BACKEND, **options)
    return get_config(model.model_path, model_config_parser=model.model_config_parser, **options)
