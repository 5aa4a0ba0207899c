"""vLLM's real cache groups and tensors, for a stand-in model with no weights."""

from types import SimpleNamespace

import torch
from vllm.config import AttentionConfig, KVTransferConfig
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_planning import get_kv_cache_config_from_groups
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup, MambaSpec
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.utils import allocate_kv_cache

import altkv
from altkv.vllm_plugin.caches import adopt_cache

FULL = managers.FullAttentionManager.config()
WINDOW = managers.SlidingWindowManager.config(sliding_window=8)
RECURRENT = managers.MambaManager.config(enable_prefix_caching=True)
PAGE = AttentionSpec(block_size=4, num_kv_heads=2, head_size=8, dtype=torch.float16)
STATE = MambaSpec(4, shapes=((3, 8), (2, 4, 2)), dtypes=(torch.float16, torch.float32))

# The ways in which vLLM's loaders give a layer a new scale of K.
CHANGES = {
    "in place": lambda layer, scale: layer._k_scale.copy_(scale),
    "through .data": lambda layer, scale: layer._k_scale.data.copy_(scale),
    "replaced": lambda layer, scale: layer.register_buffer("_k_scale", scale),
}


def group(policy, page, *names, **options):
    return KVCacheGroup(dict.fromkeys(names or "a", page), policy, page.block_size, **options)


class Layer(torch.nn.Module):
    """The part of vLLM's `Attention` that the connector reads."""

    def __init__(self, kv_cache_dtype, is_draft_layer=False, backend=TritonAttentionBackend):
        super().__init__()
        self.backend = backend
        self.kv_cache_dtype = kv_cache_dtype
        self.is_draft_layer = is_draft_layer
        self.sliding_window = None
        self.register_buffer("_k_scale", torch.tensor(0.5))
        self.register_buffer("_v_scale", torch.tensor(4.0))

    def get_attn_backend(self):
        return self.backend

    def process_weights_after_loading(self):
        pass


def engine(
    *groups,
    tp=1,
    heads=2,
    layout="LBHNC",
    dtype="auto",
    drafts="",
    backend=TritonAttentionBackend,
    layers=None,
    num_blocks=16,
    role="kv_both",
    **sizes,
):
    """The part of a `VllmConfig` that the connector reads, and vLLM's plan for these groups."""
    names = [name for one in groups for name in one.layer_names]
    layers = {name: Layer(dtype, name in drafts, backend) for name in names} | (layers or {})
    sizes = {
        "tensor": tp,
        "pipeline": sizes.get("pp", 1),
        "decode_context": sizes.get("dcp", 1),
        "prefill_context": sizes.get("pcp", 1),
        "data": 1,
    }
    config = SimpleNamespace(
        parallel_config=SimpleNamespace(
            **{f"{k}_parallel_size": n for k, n in sizes.items()},
            enable_elastic_ep=False,
            data_parallel_index=0,
            cp_kv_cache_interleave_size=1,
            use_ubatching=False,
            enable_fault_tolerance=False,
            all2all_backend="",
        ),
        model_config=SimpleNamespace(
            model_arch_config=SimpleNamespace(total_num_kv_heads=heads, per_layer_overrides=None),
            hf_text_config=SimpleNamespace(model_type="llama"),
            model="first/path",
            dtype=torch.float16,
            enforce_eager=False,
        ),
        cache_config=SimpleNamespace(
            get_resolved_kv_cache_layout=lambda: KVCacheLayout[layout],
            prefix_cache_retention_interval=None,
            cache_dtype=dtype,
        ),
        attention_config=AttentionConfig(),
        compilation_config=SimpleNamespace(static_forward_context=layers),
        speculative_config=None,
        kv_transfer_config=KVTransferConfig("AltKVConnector", kv_role=role),
    )
    plan = get_kv_cache_config_from_groups(config, list(groups), num_blocks)
    plan.kv_cache_layout, plan.hash_block_size = layout, groups[0].block_size if groups else None
    return config, plan


def adopted(config, plan, rank=0, kernel_block=None, stage=0):
    """vLLM's tensors, full of random bytes, and the connector's view of them."""

    def noise(size):
        return torch.randint(0, 64, (size,), dtype=torch.int8)  # finite in every format

    layout, sizes = KVCacheLayout[plan.kv_cache_layout], kernel_block and [kernel_block]
    tensors = allocate_kv_cache(plan, torch.device("cpu"), layout, sizes, allocate=noise)
    for name, tensor in tensors.items():
        bind = getattr(
            config.compilation_config.static_forward_context[name], "bind_kv_cache", None
        )
        if bind:
            bind(tensor)
    return tensors, adopt_cache(config, plan, tensors, stage=stage, tp_rank=rank)


def rows(tensor, blocks, block_size):
    """`[heads, tokens, channels]`, of whole blocks of a table."""
    pages = tensor.unflatten(0, (-1, block_size // tensor.shape[2]))[blocks]
    return pages.flatten(0, 1).transpose(0, 1).flatten(1, 2)


def move(source, target, src_blocks, dst_blocks, tokens):
    """Reshard between two `EngineCache`s of one of vLLM's groups."""
    tables = source.tables([src_blocks]), target.tables([dst_blocks])
    altkv.reshard(source.cache, tables[0], target.cache, tables[1], range(tokens))


def storage_of(tensors):
    """The one allocation that all of an engine's layers lie in."""
    storage = next(iter(tensors.values())).untyped_storage()
    return torch.empty(0, dtype=torch.uint8).set_(storage)
