"""The connector against vLLM's real cache groups and tensors."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import NixlConnector
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
from vllm.v1.kv_cache_interface import KVCacheGroup, MLAAttentionSpec, get_kv_quant_mode

import altkv
from altkv.vllm_plugin.compat import ranks
from altkv.vllm_plugin.compat.support import check_supported
from cache_plans import FULL, PAGE, adopted, engine, group, move, rows
from engines import connected
from engines import move as transfer
from pairs import WAIT


def test_a_model_with_no_cache_is_refused():
    with pytest.raises(altkv.AltKVError, match="this model has no cache"):
        adopted(*engine())


@pytest.mark.parametrize(
    ("settings", "ours", "theirs"),
    [
        ({"role": "kv_consumer"}, "make it a kv_producer", "kv_producer only"),
        ({"role": "kv_both"}, "make it a kv_producer", "kv_producer only"),
        ({"role": "kv_producer", "tp": 2, "dcp": 2}, "parallel-size 1, not 2", "requires TP1"),
    ],
)
def test_prefill_context_parallelism_is_refused_where_nixl_connector_refuses_it(
    settings, ours, theirs
):
    config, plan = engine(group(FULL, PAGE), pcp=2, **settings)
    with pytest.raises(altkv.AltKVError, match=ours):
        check_supported(config, plan)
    with pytest.raises(NotImplementedError, match=theirs):
        NixlConnector(config, KVConnectorRole.SCHEDULER, plan)


def test_prefill_context_ranks_that_share_the_tokens_each_send_their_own(monkeypatch):
    """vLLM lists their addresses by PCP rank, and its DCP group is then the PCP group."""
    page = MLAAttentionSpec(4, num_kv_heads=1, head_size=8, dtype=torch.float16)
    latents = group(FULL, page, dcp_sharded=page.dcp_sharded)
    sides = []
    for rank in range(2):
        for name, place in {"pp": 0, "tp": 0, "pcp": rank}.items():
            found = SimpleNamespace(rank_in_group=place)
            monkeypatch.setattr(ranks, f"get_{name}_group", lambda found=found: found)
        config, plan = engine(latents, pcp=2, dcp=2, role="kv_producer")
        check_supported(config, plan)
        stage, tp_rank = ranks.worker_place(config.parallel_config)
        sides.append(adopted(config, plan, rank=tp_rank, stage=stage))
    got, target = adopted(*engine(latents, layout="BLNHC"))
    caches = [source.cache for _, source in sides]
    transfer(caches, [[5, 2]], [target.cache], [[9, 3, 4, 1]], range(16))
    dealt = torch.stack([rows(sent["a"], [5, 2], 4) for sent, _ in sides], dim=2)
    assert torch.equal(rows(got["a"], [9, 3, 4, 1], 4), dealt.flatten(1, 2))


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
        ("int4_per_token_head", torch.uint8, 8),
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


def nemotron_nas(tp, rank):
    """Layer 0 has 2 KV heads, layer 1 has no attention, and layer 2 has 4."""
    counts = {"layers.0.attn": 2, "layers.2.attn": 4}
    pages = {name: replace(PAGE, num_kv_heads=max(1, n // tp)) for name, n in counts.items()}
    config, plan = engine(KVCacheGroup(pages, FULL, PAGE.block_size), tp=tp, layout="BLHNC")
    blocks = [SimpleNamespace(attention=SimpleNamespace(n_heads_in_group=n)) for n in (4, None, 2)]
    config.model_config.hf_text_config = SimpleNamespace(
        model_type="nemotron-nas", num_attention_heads=8, block_configs=blocks
    )
    return adopted(config, plan, rank)


def test_layers_with_their_own_head_counts_cross_tp():
    sent, source = nemotron_nas(1, 0)
    for rank in range(4):
        got, target = nemotron_nas(4, rank)
        move(source, target, [5], [9], 4)
        assert torch.equal(got["layers.0.attn"][9, 0], sent["layers.0.attn"][5, rank // 2])
        assert torch.equal(got["layers.2.attn"][9, 0], sent["layers.2.attn"][5, rank])


def test_heads_that_the_config_does_not_explain_count_as_each_ranks_own():
    sent, source = adopted(*engine(group(FULL, PAGE), tp=2), rank=1)
    got, target = adopted(*engine(group(FULL, PAGE), tp=2), rank=1)
    move(source, target, [5], [9], 4)
    assert torch.equal(got["a"][9], sent["a"][5])
    _, whole = adopted(*engine(group(FULL, PAGE)))  # so the two ranks held replicas
    with pytest.raises(altkv.AltKVError, match="kv_heads is 4 at the source and 2"):
        move(source, whole, [5], [9], 4)


@pytest.mark.slow
@pytest.mark.parametrize("empty", [(0, 1), (1, 1)])
def test_a_pipeline_stage_with_no_cache_answers_for_its_requests(empty):
    def stages(empty_stage):
        groups = [[] if stage == empty_stage else [group(FULL, PAGE)] for stage in range(2)]
        return zip(*(adopted(*engine(*groups[n], pp=2), stage=n) for n in range(2)), strict=True)

    (sent, sources), (got, targets) = map(stages, empty)
    caches = ([one.cache for one in side] for side in (sources, targets))
    with connected(*caches) as (senders, receivers):
        leases = [s.offer("t", c.tables([[5]]), 4) for s, c in zip(senders, sources, strict=True)]
        addresses = [sender.address for sender in senders]
        futures = [
            receiver.receive("t", addresses, target.tables([[9]]), range(4))
            for receiver, target in zip(receivers, targets, strict=True)
        ]
        assert [future.result(WAIT) for future in futures] == [PAGE.page_size_bytes, 0]
        assert [lease.result(WAIT) for lease in leases] == [None, None]
    assert torch.equal(got[0]["a"][9], sent[1 - empty[0]]["a"][5])
