"""Caches that altkv does not know, as opaque pages, on vLLM's real groups and tensors."""

from dataclasses import replace
from fractions import Fraction

import pytest
import torch
import vllm
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import HiddenStateCacheSpec

import altkv
from altkv.vllm_plugin.compat import layers
from altkv.vllm_plugin.compat.layers import LayerScales
from altkv.vllm_plugin.compat.scheduling import read_scheduling_config
from altkv.vllm_plugin.prompt_rules import PromptRules
from cache_plans import (
    FULL,
    PAGE,
    RECURRENT,
    STATE,
    WINDOW,
    Layer,
    adopted,
    engine,
    group,
    move,
    storage_of,
)
from engines import move as transfer

RING = managers.CircularBufferManager.config()


class Unknown(TritonAttentionBackend):
    pass


class Other(TritonAttentionBackend):
    pass


def unknown(page=PAGE, kernel_block=None, **settings):
    configs = engine(group(FULL, page, "a", "b"), **{"backend": Unknown} | settings)
    return adopted(*configs, kernel_block=kernel_block)


def expect_pages(sent, got, moved):
    """Copy `{source block: target block}` within tensors, and return the bytes that result."""
    before = storage_of(got).clone()
    for name, tensor in got.items():
        for source, target in moved.items():
            tensor.unflatten(0, (16, -1))[target] = sent[name].unflatten(0, (16, -1))[source]
    expected = storage_of(got).clone()
    storage_of(got).copy_(before)
    return expected


@pytest.mark.parametrize(
    ("layout", "kernel_block"),
    [*((name, None) for name in altkv.core.layout.VLLM_LAYOUTS), ("LBHNC", 2), ("LBNHC", 2)],
)
def test_pages_move_whole_and_uncleared_in_every_layout(layout, kernel_block):
    (sent, source), (got, target) = (
        unknown(layout=layout, kernel_block=kernel_block) for _ in "12"
    )
    assert source.late_layers == ["a", "b"]
    expected = expect_pages(sent, got, {5: 9, 2: 3})
    move(source, target, [5, 2], [9, 3], 5)
    assert torch.equal(storage_of(got), expected)


def test_a_pages_padding_moves_with_it():
    (sent, source), (got, target) = (unknown(replace(PAGE, page_size_padded=320)) for _ in "12")
    move(source, target, [5], [9], 1)
    assert torch.equal(*(storage_of(t).view(2, 16, 320)[:, n] for t, n in ((sent, 5), (got, 9))))


def rules_of(config, plan):
    config.model_config.get_sliding_window = lambda: None
    config.num_prefill_lookahead_tokens = 0
    return PromptRules(read_scheduling_config(config, plan))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("one", "settings", "held_back", "entries"),
    [
        (group(FULL, HiddenStateCacheSpec(**vars(PAGE))), {}, 0, [3]),
        (group(FULL, replace(PAGE, num_head_slots=4)), {}, 0, [3]),
        (group(FULL, replace(PAGE, tokens_per_state=Fraction(1, 2))), {}, 0, [3]),
        (group(FULL, replace(PAGE, dtype=torch.uint8)), {"dtype": "fp8_e5m2"}, 0, [3]),
        (group(FULL, PAGE, dcp_sharded=True), {"backend": Unknown, "tp": 2, "dcp": 2}, 0, [1]),
        (group(WINDOW, PAGE), {"backend": Unknown}, 1, [3]),
        (group(WINDOW.replace_params(bounded_replay=True), PAGE), {}, 1, [2, 3]),
        (group(RECURRENT, STATE), {}, 1, [3]),
        (group(RING, PAGE), {}, 1, [0]),
    ],
    ids=["page", "heads", "pooled", "e5m2", "dcp", "window", "replay", "state", "ring"],
)
def test_which_pages_move_after_a_prefix_hit(one, settings, held_back, entries):
    """Decode has the first 12 of 15 tokens. `entries` are those of the block table that move."""
    configs = engine(one, **settings)
    rules = rules_of(*configs)
    assert rules.held_back == held_back
    ranks = range(settings.get("tp", 1))
    sides = [[adopted(*configs, rank) for rank in ranks] for _ in "12"]
    count = 1 if one.manager_config == RING else 4
    tables = [5, 2, 7, 1][:count], [9, 3, 4, 8][:count]
    moved = {tables[0][entry]: tables[1][entry] for entry in entries}
    expected = [expect_pages(src[0], dst[0], moved) for src, dst in zip(*sides, strict=True)]
    sent, got = ([rank[1].cache for rank in side] for side in sides)
    transfer(sent, rules.tables(tables[:1], 15), got, rules.tables(tables[1:], 15), range(12, 15))
    for (tensors, _), wanted in zip(sides[1], expected, strict=True):
        assert torch.equal(storage_of(tensors), wanted)


def test_a_group_that_vllm_rebuilds_does_not_move():
    groups = group(FULL, PAGE, "a", enable_kv_transfer=False), group(WINDOW, PAGE, "b")
    _, cache = adopted(*engine(*groups))
    assert (cache.layer_names, cache.tables([[1], [2]])) == (["b"], [[2]])


@pytest.mark.parametrize(
    ("other", "match"),
    [
        ({"backend": Other}, r"the attention backend is \S+Unknown at the source and \S+Other"),
        ({"backend": TritonAttentionBackend}, r"opaque side has the attention backend \S+Unknown"),
        ({"dtype": "float16"}, "--kv-cache-dtype is auto at the source and float16"),
        ({"layout": "LBNHC"}, "the layout is LBHNC at the source and LBNHC"),
        ({"tp": 2}, "--tensor-parallel-size is 1 at the source and 2"),
        ({"page": replace(PAGE, block_size=8)}, "the block size is 4 at the source and 8"),
        ({"page": replace(PAGE, dtype=torch.bfloat16)}, "the page's dtype is .*float16.* at the"),
        ({"kernel_block": 2}, "a kernel block's shape is"),
    ],
)
def test_a_refusal_names_the_difference(other, match):
    (_, source), (_, target) = unknown(), unknown(**other)
    with pytest.raises(altkv.AltKVError, match=match):
        move(source, target, [5], [9], 1)


def test_vllms_version_and_its_settings_must_match(monkeypatch):
    _, source = unknown()
    config, plan = engine(group(FULL, PAGE, "a", "b"), backend=Unknown)
    config.attention_config.flash_attn_max_num_splits_for_cuda_graph = 1
    move(source, adopted(config, plan)[1], [5], [9], 1)
    config.attention_config.indexer_kv_dtype = "mxfp4"
    with pytest.raises(altkv.AltKVError, match="indexer_kv_dtype is auto at the source and mxfp4"):
        move(source, adopted(config, plan)[1], [5], [9], 1)
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", "DS")
    with pytest.raises(altkv.AltKVError, match="VLLM_SSM_CONV_STATE_LAYOUT is none at the source"):
        move(source, unknown()[1], [5], [9], 1)
    monkeypatch.setattr(vllm, "__version__", "0.35.9")
    with pytest.raises(altkv.AltKVError, match=r"vLLM's version is 0\.35\.\d+ .* and 0\.35\.9"):
        move(source, unknown()[1], [5], [9], 1)


@pytest.mark.parametrize("layout", ["LBNHC", "LHBNC"])
def test_each_heads_scales_must_match_also_after_a_reload(layout):
    def side():
        layer = Layer("fp8", backend=Unknown)
        layer._k_scale, layer._v_scale = torch.tensor([1.0, 2.0]), torch.tensor([3.0, 4.0])
        return unknown(layers={"a": layer}, layout=layout)

    (sent, source), (got, target) = side(), side()
    expected = expect_pages(sent, got, {5: 9})
    move(source, target, [5], [9], 1)
    assert torch.equal(storage_of(got), expected)
    target.set_layer_scales("a", LayerScales([1.0, 2.0], [3.0, 8.0]))
    with pytest.raises(altkv.AltKVError, match=r"v_scale is 4\.0 at the source and 8\.0"):
        move(source, target, [5], [9], 1)


def test_it_is_logged_with_the_reason(monkeypatch):
    lines = []
    monkeypatch.setattr(layers.logger, "warning", lambda text, *values: lines.append(text % values))
    adopted(*engine(group(FULL, PAGE)))
    assert not lines
    unknown()
    (line,) = lines
    assert "2 layers, such as a, as opaque pages" in line
    assert line.endswith("page format of attention backend test_plugin_opaque.Unknown")
