"""What vLLM's own model classes ask for as their caches on an H100, built on the meta device.

`python -m vllm_caches FOLDER...` prints a line of JSON for each folder with a `config.json`. A
folder's `flags.json`, if it has one, lists more words for vLLM's command line.
"""

import contextlib
import functools
import json
import math
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import paper_h100  # noqa: F401  # before vLLM

# isort: split
import torch
from transformers import (
    AutoConfig,
    LlamaConfig,
    PreTrainedConfig,
    Qwen2Config,
)
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.model_executor.models.internvl import InternVLProcessingInfo
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.flashinfer import FlashInferImpl
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.workspace import init_workspace_manager

SMALL = (
    *("--skip-tokenizer-init", "--language-model-only", "--enforce-eager", "--load-format=dummy"),
    *("--max-model-len=128", "--max-num-batched-tokens=128", "--max-num-seqs=1"),
)


def build_without_a_gpu(stack):
    def patch(owner, name, value):
        stack.enter_context(mock.patch.object(owner, name, value))

    patch(registry, "_run_in_subprocess", lambda function: function())
    for name in ("Stream", "Event", "current_stream"):
        patch(torch.cuda, name, mock.MagicMock())
    patch(FlashInferImpl, "__init__", lambda *arguments, **options: None)  # it allocates on a GPU
    patch(InternVLProcessingInfo, "ctx_video_token", None)  # it would ask a tokenizer
    patch(torch.accelerator, "current_device_index", lambda: 0)
    init_workspace_manager(torch.device("meta"))
    # A few classes read constants back as they are built, and the meta device keeps none.
    item, tolist, to_cpu = torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.cpu
    patch(torch.Tensor, "cpu", lambda tensor: tensor if tensor.is_meta else to_cpu(tensor))
    patch(torch.Tensor, "item", lambda tensor: 0.0 if tensor.is_meta else item(tensor))
    patch(torch.Tensor, "__int__", lambda tensor: int(tensor.item()))
    patch(torch.Tensor, "tolist", lambda tensor: [] if tensor.is_meta else tolist(tensor))


def register_remote_configs():
    """These families' config classes are in their checkpoints, and add nothing to the keys."""

    class DeciLMConfig(LlamaConfig):
        model_type = "nemotron-nas"

        def __init__(self, block_configs=(), **keys):
            text = json.dumps(block_configs)
            self.block_configs = json.loads(text, object_hook=Block)
            super().__init__(**{key: value for key, value in keys.items() if value is not None})

    class InternVLChatConfig(PreTrainedConfig):
        model_type = "internvl_chat"

        def __init__(self, llm_config=(), vision_config=(), **keys):
            self.llm_config = Qwen2Config(**dict(llm_config))
            self.vision_config = PreTrainedConfig(**dict(vision_config))
            super().__init__(**keys)

    for stand_in in (DeciLMConfig, InternVLChatConfig):
        AutoConfig.register(stand_in.model_type, stand_in)
    bases = {"mimo": Qwen2Config} | dict.fromkeys(
        ("bailing_hybrid", "bailing_moe", "internlm2", "mimo_v2", "minicpm"), LlamaConfig
    )
    for model_type, base in bases.items():
        stand_in = type(model_type, (base,), {"model_type": model_type})
        AutoConfig.register(model_type, stand_in, exist_ok=True)


class Block(dict):
    def __getattr__(self, key):
        if key not in self:
            raise AttributeError(key)
        return self[key]


def unquantise_weights(quantisation):
    """There are no kernels for quantised weights. What the checkpoint says of caches stays."""

    def method(layer, prefix):
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    quantisation.get_quant_method = method


@functools.cache
def parser():
    return EngineArgs.add_cli_args(FlexibleArgumentParser())


@contextlib.contextmanager
def built(folder, rendezvous):
    """Build the first TP rank's share of a model, and give vLLM's config, which has its layers."""
    flags = Path(folder, "flags.json")
    words = ["--model", folder, *SMALL, *(json.loads(flags.read_text()) if flags.exists() else ())]
    config = EngineArgs.from_cli_args(parser().parse_args(words)).create_engine_config()
    if config.quant_config:
        unquantise_weights(config.quant_config)
    with set_current_vllm_config(config):
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(1, 0, rendezvous, 0, "gloo")
            with mock.patch.object(type(config.model_config), "is_moe", True):  # for later models
                distributed.initialize_model_parallel(1, 1)
        distributed.get_tp_group().world_size = config.parallel_config.tensor_parallel_size
        with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
            initialize_model(config)
        yield config


def caches_of(config):
    """Each cache that the model's layers ask for, as `describe` has it, and the model's dtype."""
    caches, backends = [], set()
    for name, layer in config.compilation_config.static_forward_context.items():
        if not isinstance(layer, AttentionLayerBase):
            continue
        if getattr(layer, "kv_sharing_target_layer_name", None):
            continue
        if cache := layer.get_kv_cache_config(config):
            backends.add(layer.get_attn_backend())
            number = next(int(part) for part in name.split(".") if part.isdigit())
            depth = config.model_config.get_total_num_hidden_layers()
            caches.append([number % depth, *describe(layer, cache)])  # Falcon-H1 counts on
    answer = {"dtype": name_of(config.model_config.dtype), "caches": sorted(caches, key=str)}
    return answer | what_all_read(backends)


def what_all_read(backends):
    """The least of the usual block sizes, and the layouts, that suit every one of these."""
    sizes = [n for n in (16, 32, 64, 128, 256) if all(b.supports_block_size(n) for b in backends)]
    layouts = set(KVCacheLayout)
    for backend in backends:
        layouts &= set(backend.supported_kv_cache_layouts() or layouts)
    compact = sorted(layout.name for layout in layouts if layout.is_block_compact)
    return {"least_block": sizes[0], "compact_layouts": compact}


def describe(layer, cache):
    """A state's bytes. Or heads, a row's bytes, and the tokens of a window, a slot and a block."""
    page, manager = cache.spec, cache.manager_cls.__name__
    if manager == "MambaManager":
        states = zip(page.shapes, page.dtypes, strict=True)
        return [manager, *(math.prod(shape) * dtype.itemsize for shape, dtype in states)]
    page = layer.get_attn_backend().customize_spec(page)
    rule = cache.manager_config.params
    reach = getattr(rule, "sliding_window", None) or getattr(rule, "attention_chunk_size", None)
    row_bytes = page.num_heads * page.state_content_size_bytes // page.num_kv_heads
    return [manager, page.num_kv_heads, row_bytes, reach, page.tokens_per_state, page.block_size]


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def main(folders, examine=caches_of):
    with contextlib.ExitStack() as stack:
        build_without_a_gpu(stack)
        register_remote_configs()
        rendezvous = Path(stack.enter_context(tempfile.TemporaryDirectory()), "store").as_uri()
        for folder in folders:
            try:
                with contextlib.redirect_stdout(sys.stderr), built(folder, rendezvous) as config:
                    answer = examine(config)
            except Exception:
                answer = {"error": traceback.format_exc(limit=-3)}
            print(json.dumps({"folder": folder} | answer), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
