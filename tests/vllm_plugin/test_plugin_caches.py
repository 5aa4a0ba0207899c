"""The connector against vLLM's real cache groups, tensors, allocators and requests."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_planning import get_kv_cache_config_from_groups
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    HiddenStateCacheSpec,
    KVCacheGroup,
    MambaSpec,
    get_kv_quant_mode,
)
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.utils import allocate_kv_cache

import altkv
from altkv.vllm_plugin.caches import adopt_cache
from altkv.vllm_plugin.compat.support import check_supported

FULL = managers.FullAttentionManager.config()
WINDOW = managers.SlidingWindowManager.config(sliding_window=8)
RECURRENT = managers.MambaManager.config(enable_prefix_caching=True)
PAGE = AttentionSpec(block_size=4, num_kv_heads=2, head_size=8, dtype=torch.float16)
STATE = MambaSpec(4, shapes=((3, 8), (2, 4, 2)), dtypes=(torch.float16, torch.float32))


def group(policy, page, *names, **options):
    return KVCacheGroup(dict.fromkeys(names or "a", page), policy, page.block_size, **options)


def engine(*groups, tp=1, heads=2, layout="LBHNC", dtype="auto", drafts="", pcp=1):
    """The part of a `VllmConfig` that the connector reads, and vLLM's plan for these groups."""
    layers = {
        name: SimpleNamespace(
            get_attn_backend=lambda: TritonAttentionBackend,
            kv_cache_dtype=dtype,
            is_draft_layer=name in drafts,
            sliding_window=None,
            _k_scale=torch.tensor(0.5),
            _v_scale=torch.tensor(4.0),
        )
        for one in groups
        for name in one.layer_names
    }
    sizes = {"tensor": tp, "pipeline": 1, "decode_context": 1, "prefill_context": pcp}
    config = SimpleNamespace(
        parallel_config=SimpleNamespace(
            **{f"{k}_parallel_size": n for k, n in sizes.items()}, enable_elastic_ep=False
        ),
        model_config=SimpleNamespace(
            model_arch_config=SimpleNamespace(total_num_kv_heads=heads, per_layer_overrides=None),
            get_sliding_window=lambda: None,
        ),
        cache_config=SimpleNamespace(
            get_resolved_kv_cache_layout=lambda: KVCacheLayout[layout],
            prefix_cache_retention_interval=None,
        ),
        attention_config=SimpleNamespace(hisparse_config=None),
        compilation_config=SimpleNamespace(static_forward_context=layers),
        speculative_config=None,
        num_reprefillable_tokens=0,
        num_hash_lookahead_tokens=0,
    )
    plan = get_kv_cache_config_from_groups(config, list(groups), 16)
    plan.kv_cache_layout, plan.hash_block_size = layout, groups[0].block_size
    return config, plan


def worker(config, plan, rank=0, kernel_block=None):
    """vLLM's tensors, full of random bytes, and the connector's view of them."""

    def noise(size):
        return torch.randint(0, 64, (size,), dtype=torch.int8)  # finite in every format

    layout, sizes = KVCacheLayout[plan.kv_cache_layout], kernel_block and [kernel_block]
    tensors = allocate_kv_cache(plan, torch.device("cpu"), layout, sizes, allocate=noise)
    return tensors, adopt_cache(config, plan, tensors, stage=0, tp_rank=rank)


def rows(tensor, blocks, block_size):
    """`[heads, tokens, channels]`, of whole blocks of a table."""
    pages = tensor.unflatten(0, (-1, block_size // tensor.shape[2]))[blocks]
    return pages.flatten(0, 1).transpose(0, 1).flatten(1, 2)


def move(source, target, src_blocks, dst_blocks, tokens):
    tables = source.tables([src_blocks]), target.tables([dst_blocks])
    altkv.reshard(source.cache, tables[0], target.cache, tables[1], range(tokens))


@pytest.mark.parametrize(
    ("one", "match"),
    [
        (group(managers.CrossAttentionManager.config(), PAGE), "under CrossAttentionManager"),
        (group(FULL, HiddenStateCacheSpec(**vars(PAGE))), "know HiddenStateCacheSpec"),
        (group(FULL, replace(PAGE, num_head_slots=4)), "one row for each token and head"),
        (group(FULL, replace(PAGE, tokens_per_state=2)), "one row for each token and head"),
        (group(FULL, PAGE, enable_kv_transfer=False), "vLLM rebuilds that group"),
        (group(WINDOW.replace_params(bounded_replay=True), PAGE), "vLLM rebuilds that group"),
        (group(RECURRENT, replace(STATE, shapes=((3, 8),))), "one conv state and one SSM state"),
    ],
)
def test_groups_that_cannot_be_moved_are_refused(one, match):
    config, plan = engine(group(FULL, PAGE), group(WINDOW, PAGE, "b"))
    check_supported(config, plan)
    plan.kv_cache_groups.append(one)
    with pytest.raises(altkv.AltKVError, match=f"cache group 2, as .*{match}"):
        check_supported(config, plan)


def test_engines_that_cannot_be_described_are_refused():
    with pytest.raises(altkv.AltKVError, match="prefill_context_parallel_size=1, not 2"):
        check_supported(*engine(group(FULL, PAGE), pcp=2))
    for configs, match in [
        (engine(group(FULL, PAGE), dtype="nvfp4"), "format of --kv-cache-dtype nvfp4"),
        (engine(group(FULL, PAGE), dtype="fp8_e5m2"), "TRITON_ATTN stores e4m3"),
        (engine(group(FULL, PAGE), tp=2), "2 KV heads on each of 2 ranks but 2 in the model"),
        (engine(group(RECURRENT, STATE)), "state of Mamba 2.* but a is a SimpleNamespace"),
    ]:
        with pytest.raises(altkv.AltKVError, match=match):
            worker(*configs)


@pytest.mark.parametrize(
    ("dtype", "stored", "v_size"),
    [
        ("int8_per_token_head", torch.int8, 8),
        ("fp8_per_token_head", torch.uint8, 8),
        ("auto", torch.float16, 4),
    ],
)
def test_rows_cross_tp_layout_kernel_blocks_and_padding(dtype, stored, v_size):
    page = replace(PAGE, dtype=stored, head_size_v=v_size, kv_quant_mode=get_kv_quant_mode(dtype))
    page = TritonAttentionBackend.customize_spec(page)
    sent, source = worker(*engine(group(FULL, page, "a", "b"), layout="BLNHC", dtype=dtype))
    half = replace(page, num_kv_heads=1, block_size=6, page_size_padded=192)
    for rank in range(2):
        got, target = worker(*engine(group(FULL, half, "b", "a"), tp=2, dtype=dtype), rank, 2)
        storage = torch.empty(0, dtype=torch.int8).set_(got["a"].untyped_storage())
        before = storage.clone()
        move(source, target, [5, 2, 7], [9, 3], 12)
        for name in "ab":
            assert torch.equal(rows(got[name], [9, 3], 6)[0], rows(sent[name], [5, 2, 7], 4)[rank])
        changed = (storage != before).nonzero().flatten()
        assert set((changed // 192 % 16).tolist()) == {9, 3}
        assert (changed % 64).max() < 2 * half.state_content_size_bytes


def test_layers_scales_apply_and_a_draft_layer_is_left_alone():
    sent, source = worker(*engine(group(FULL, PAGE)))
    narrow = group(FULL, replace(PAGE, dtype=torch.uint8), "a", "d")
    got, target = worker(*engine(narrow, dtype="fp8", drafts="d"))
    draft = got["d"].clone()
    move(source, target, [5], [9], 4)
    scales = torch.tensor([0.5, 4.0]).repeat_interleave(8)
    expected = (sent["a"][5] / scales).to(torch.float8_e4m3fn)
    assert torch.equal(got["a"][9], expected.view(torch.uint8))
    assert torch.equal(got["d"], draft)
