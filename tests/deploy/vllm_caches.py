"""What vLLM's own model classes ask for as their caches, built on the meta device.

`python vllm_caches.py FOLDER...` prints a line of JSON for each folder with a `config.json`.
It needs a process of its own, as it chooses vLLM's platform and replaces some kernels.
"""

import contextlib
import json
import math
import os
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

os.environ.update(ALTKV_CPU="1", VLLM_NO_USAGE_STATS="1", VLLM_LOGGING_LEVEL="ERROR")
os.environ.update(HF_HUB_OFFLINE="1", TRITON_INTERPRET="1", GLOO_SOCKET_IFNAME="lo")


def accept_every_layer(stack):
    """Nothing runs here, so the limits of the CPU's kernels must not stop a model being built."""
    import torch
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    from altkv.vllm_cpu.attention import TorchBackend
    from altkv.vllm_cpu.mla import TorchMLABackend

    def backend(selected, attn_selector_config, num_heads=None):
        chosen = TorchMLABackend if attn_selector_config.use_mla else TorchBackend
        return ".".join(chosen.full_cls_name())

    def patch(owner, name, value):
        stack.enter_context(mock.patch.object(owner, name, value))

    patch(type(current_platform), "get_attn_backend_cls", staticmethod(backend))
    patch(TorchBackend.get_impl_cls(), "__init__", lambda *arguments, **options: None)
    patch(registry, "_run_in_subprocess", lambda function: function())
    patch(torch.cpu, "_is_avx512_bf16_supported", lambda: False)  # it would widen SSM states
    # A few classes read constants back as they are built, and the meta device keeps none.
    item, tolist = torch.Tensor.item, torch.Tensor.tolist
    to_cpu = torch.Tensor.cpu
    patch(torch.Tensor, "cpu", lambda tensor: tensor if tensor.is_meta else to_cpu(tensor))
    patch(torch.Tensor, "item", lambda tensor: 0.0 if tensor.is_meta else item(tensor))
    patch(torch.Tensor, "tolist", lambda tensor: [] if tensor.is_meta else tolist(tensor))


def register_remote_configs():
    """These families' config classes are in their checkpoints, and add nothing to the keys."""
    from transformers import AutoConfig, LlamaConfig, Qwen2Config

    class DeciLMConfig(LlamaConfig):
        model_type = "nemotron-nas"

        def __init__(self, block_configs=(), **keys):
            text = json.dumps(block_configs)
            self.block_configs = json.loads(text, object_hook=Block)
            super().__init__(**{key: value for key, value in keys.items() if value is not None})

    AutoConfig.register("nemotron-nas", DeciLMConfig)
    bases = {"mimo": Qwen2Config} | dict.fromkeys(
        ("bailing_moe", "internlm2", "minicpm"), LlamaConfig
    )
    for model_type, base in bases.items():
        AutoConfig.register(model_type, type(model_type, (base,), {"model_type": model_type}))


class Block(dict):
    def __getattr__(self, key):
        if key not in self:
            raise AttributeError(key)
        return self[key]


def unquantise_weights(quantisation):
    """The CPU has no kernels for quantised weights. What the checkpoint says of caches stays."""
    from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

    def method(layer, prefix):
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    quantisation.get_quant_method = method


def caches_of(folder, rendezvous):
    """Each layer's caches, as `[layer, kind, sizes..., dtypes...]`, and the model's dtype."""
    import torch
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    config = EngineArgs(
        model=folder,
        skip_tokenizer_init=True,
        language_model_only=True,
        enforce_eager=True,
        max_model_len=128,
        load_format="dummy",
    ).create_engine_config()
    if config.quant_config:
        unquantise_weights(config.quant_config)
    with set_current_vllm_config(config):
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(1, 0, rendezvous, 0, "gloo")
            with mock.patch.object(type(config.model_config), "is_moe", True):  # for later models
                distributed.initialize_model_parallel(1, 1)
        with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
            initialize_model(config)
        caches = []
        for name, layer in config.compilation_config.static_forward_context.items():
            if not isinstance(layer, AttentionLayerBase):
                continue
            if getattr(layer, "kv_sharing_target_layer_name", None):
                continue
            if cache := layer.get_kv_cache_config(config):
                number = next(int(part) for part in name.split(".") if part.isdigit())
                number %= (
                    config.model_config.get_total_num_hidden_layers()
                )  # as Falcon-H1 counts on
                caches.append([number, *describe(layer, cache, config.model_config.dtype)])
    return {"dtype": name_of(config.model_config.dtype), "caches": sorted(caches)}


def describe(layer, cache, model_dtype):
    page, manager = cache.spec, cache.manager_cls.__name__
    kind = f"{manager} {type(page).__name__}"
    if manager == "MambaManager":
        sizes = [math.prod(shape) for shape in page.shapes]
        return [kind, *sizes, *map(name_of, page.dtypes)]
    named = getattr(layer, "kv_cache_dtype", "auto")
    dtype = {"auto": name_of(model_dtype), "fp8": "fp8_e4m3"}.get(named, named)
    window = getattr(cache.manager_config.params, "sliding_window", None)
    return [kind, page.num_kv_heads, page.head_size, page.head_size_v, window, dtype]


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def main(folders):
    with contextlib.ExitStack() as stack:
        accept_every_layer(stack)
        register_remote_configs()
        rendezvous = Path(stack.enter_context(tempfile.TemporaryDirectory()), "store").as_uri()
        for folder in folders:
            try:
                with contextlib.redirect_stdout(sys.stderr):
                    answer = caches_of(folder, rendezvous)
            except Exception:
                answer = {"error": traceback.format_exc(limit=-3)}
            print(json.dumps({"folder": folder} | answer), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
