"""The connector against vLLM's real cache groups and tensors."""

from dataclasses import replace

import pytest
import torch
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import (
    HiddenStateCacheSpec,
    get_kv_quant_mode,
)

import altkv
from altkv.vllm_plugin.compat.support import check_supported
from cache_plans import FULL, PAGE, RECURRENT, STATE, WINDOW, adopted, engine, group, rows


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
        (engine(group(RECURRENT, STATE)), "the state of a, a Layer"),
    ]:
        with pytest.raises(altkv.AltKVError, match=match):
            adopted(*configs)


def test_elastic_ep_is_refused_unless_it_captures_no_graphs():
    config, plan = engine(group(FULL, PAGE))
    config.parallel_config.enable_elastic_ep = True
    with pytest.raises(altkv.AltKVError, match=r"--enable-elastic-ep.*pass --enforce-eager"):
        check_supported(config, plan)
    config.model_config.enforce_eager = True
    check_supported(config, plan)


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
    sent, source = adopted(*engine(group(FULL, page, "a", "b"), layout="BLNHC", dtype=dtype))
    half = replace(page, num_kv_heads=1, block_size=6, page_size_padded=192)
    for rank in range(2):
        got, target = adopted(*engine(group(FULL, half, "b", "a"), tp=2, dtype=dtype), rank, 2)
        storage = torch.empty(0, dtype=torch.int8).set_(got["a"].untyped_storage())
        before = storage.clone()
        move(source, target, [5, 2, 7], [9, 3], 12)
        for name in "ab":
            assert torch.equal(rows(got[name], [9, 3], 6)[0], rows(sent[name], [5, 2, 7], 4)[rank])
        changed = (storage != before).nonzero().flatten()
        assert set((changed // 192 % 16).tolist()) == {9, 3}
        assert (changed % 64).max() < 2 * half.state_content_size_bytes


def test_layers_scales_apply_and_a_draft_layer_is_left_alone():
    sent, source = adopted(*engine(group(FULL, PAGE)))
    narrow = group(FULL, replace(PAGE, dtype=torch.uint8), "a", "d")
    got, target = adopted(*engine(narrow, dtype="fp8", drafts="d"))
    draft = got["d"].clone()
    move(source, target, [5], [9], 4)
    scales = torch.tensor([0.5, 4.0]).repeat_interleave(8)
    expected = (sent["a"][5] / scales).to(torch.float8_e4m3fn)
    assert torch.equal(got["a"][9], expected.view(torch.uint8))
    assert torch.equal(got["d"], draft)
