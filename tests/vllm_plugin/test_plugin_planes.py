"""Indexers, DeepSeek V4's caches and nvfp4, on vLLM's own layers, specs and tensors.

What a row is comes from vLLM's view functions where it has them, and otherwise from the addresses
that its kernels compute.
"""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from vllm.config import CacheConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.models.deepseek_v4.attention import DeepseekV4Attention, DeepseekV4IndexerCache
from vllm.models.deepseek_v4.compressor import CompressorStateCache
from vllm.models.deepseek_v4.sparse_mla import DeepseekV4FlashMLABackend
from vllm.models.minimax_m3.common.indexer import MiniMaxM3IndexerCache
from vllm.models.minimax_m3.nvidia.sparse_attention_msa import (
    MiniMaxM3SparseMSABackend,
    MiniMaxM3SparseMSANvfp4Backend,
)
from vllm.third_party.fmha_sm100.decode_q8kv4.interface import interleave_v_scales
from vllm.third_party.fmha_sm100.nvfp4_kv import nvfp4_head_slot_views
from vllm.utils import deep_gemm
from vllm.v1.attention.backends.flashinfer import FlashInferBackend, _nvfp4_kv_views
from vllm.v1.attention.backends.mla.flashmla_sparse import FlashMLASparseBackend
from vllm.v1.attention.backends.mla.sparse_swa import DeepseekV4SWACache
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheGroup,
    KVQuantMode,
    MLAAttentionSpec,
)
from vllm.v1.worker.utils import AttentionGroup, customize_layer_config

import altkv
from altkv.vllm_plugin.caches import adopt_cache
from cache_plans import FULL, Layer, adopted, engine, group, move, storage_of
from engines import connected
from pairs import WAIT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def build():
    """Calls the constructor of one of vLLM's cache layers, which needs a current config."""
    config = VllmConfig(device_config={"device": "cpu"})

    def call(cls, **arguments):
        with set_current_vllm_config(config):
            config.compilation_config.static_forward_context.clear()
            return cls(prefix="layer", **arguments)

    return call


def cache_config(block_size, dtype="auto"):
    config = CacheConfig(block_size=block_size)
    config.cache_dtype = dtype
    return SimpleNamespace(cache_config=config)


def planar_rows(tensor, blocks, values):
    """`[tokens, bytes]` of one head's pages, which hold all their values and then their scales."""
    pages = tensor.view(torch.uint8)[blocks].flatten(1)
    count = tensor.shape[-2]
    planes = pages[:, : count * values], pages[:, count * values :]
    return torch.cat([plane.reshape(len(blocks) * count, -1) for plane in planes], 1)


def dtypes_of(engine_cache):
    return {one.names[0]: one.dtype for one in engine_cache.cache.spec.groups}


def deepseek_v32(build, block_size, layout, tp=1):
    settings = cache_config(block_size)
    indexer = build(DeepseekV32IndexerCache, head_dim=132, dtype=torch.uint8, **vars(settings))
    latent = MLAAttentionSpec(
        block_size, num_kv_heads=1, head_size=576, dtype=torch.uint8, state_content_bytes=656
    )
    pages = {"latent": latent, "indexer": indexer.get_kv_cache_config(settings).spec}
    layers = {"latent": Layer("fp8_ds_mla", backend=FlashMLASparseBackend), "indexer": indexer}
    configs = engine(KVCacheGroup(pages, FULL, block_size), layers=layers, layout=layout, tp=tp)
    return adopted(*configs, rank=tp - 1, kernel_block=64)


def test_deepseek_v32_crosses_tp_layout_and_block_size(build):
    sent, source = deepseek_v32(build, 64, "BLHNC")
    got, target = deepseek_v32(build, 128, "LBNHC", tp=2)
    assert dtypes_of(target) == {"latent": "fp8_ds_mla", "indexer": "fp8_indexer"}
    move(source, target, [5, 2, 7], [3, 1], 150)
    kernel_blocks = [6, 7, 2]
    assert torch.equal(
        planar_rows(got["indexer"], kernel_blocks, 128)[:150],
        planar_rows(sent["indexer"], [5, 2, 7], 128)[:150],
    )
    assert torch.equal(
        got["latent"][kernel_blocks].view(-1, 656)[:150],
        sent["latent"][[5, 2, 7]].view(-1, 656)[:150],
    )


def test_an_indexer_with_blackwells_scales_is_not_mixed_with_one_without(build, monkeypatch):
    _, hopper = deepseek_v32(build, 64, "LBHNC")
    monkeypatch.setattr(deep_gemm, "mqa_logits_use_mx_scales", lambda: True)
    _, blackwell = deepseek_v32(build, 64, "LBHNC")
    with pytest.raises(altkv.AltKVError, match="fp8_indexer at the source and mxfp8_indexer"):
        move(hopper, blackwell, [1], [1], 1)


@pytest.mark.parametrize(
    ("setting", "dtype", "values"),
    [("bf16", "bfloat16", 256), ("fp8", "fp8_e4m3", 128), ("nvfp4", "nvfp4", 64)],
)
def test_minimax_m3_crosses_tp_and_block_size(build, setting, dtype, values):
    def side(block_size, tp):
        indexer = build(MiniMaxM3IndexerCache, head_dim=128, indexer_kv_dtype=setting)
        main = AttentionSpec(block_size, num_kv_heads=2 // tp, head_size=128, dtype=torch.bfloat16)
        pages = {"a": main, "i": indexer.get_kv_cache_config(cache_config(block_size)).spec}
        layers = {"a": Layer("auto", backend=MiniMaxM3SparseMSABackend), "i": indexer}
        configs = engine(KVCacheGroup(pages, FULL, block_size), layers=layers, tp=tp)
        return adopted(*configs, rank=tp - 1, kernel_block=128)

    (sent, source), (got, target) = side(128, 1), side(256, 2)
    assert dtypes_of(target) == {"a": "bfloat16", "i": dtype}
    move(source, target, [5, 2], [3], 200)
    assert torch.equal(
        planar_rows(got["i"], [6, 7], values)[:200], planar_rows(sent["i"], [5, 2], values)[:200]
    )
    assert torch.equal(
        got["a"][[6, 7], 0].flatten(0, 1)[:200], sent["a"][[5, 2], 1].flatten(0, 1)[:200]
    )


class CompressedLayer(Layer):
    """`DeepseekV4Attention` without its weights."""

    get_kv_cache_config = DeepseekV4Attention.get_kv_cache_config
    bind_kv_cache = DeepseekV4Attention.bind_kv_cache
    head_dim = 512

    def __init__(self, ratio, dtype, stored):
        super().__init__(dtype, backend=DeepseekV4FlashMLABackend)
        self.compress_ratio, self.kv_cache_torch_dtype = ratio, stored


class DeepseekV4:
    """One rank with a layer of each of its kinds of cache, and a request's tables."""

    TOKENS = 643

    def __init__(self, build, block_size, dtype, index_bytes, layout, tp=1):
        settings = cache_config(block_size, dtype)
        stored = torch.uint8 if dtype == "fp8_ds_mla" else torch.bfloat16
        indexer = {"head_dim": index_bytes, "dtype": torch.uint8, "compress_ratio": 4}
        window = {"head_dim": 512, "window_size": 128, "dtype": stored}
        state = {"dtype": torch.float32}
        self.layers = {
            "c4": CompressedLayer(4, dtype, stored),
            "c128": CompressedLayer(128, dtype, stored),
            "indexer": build(DeepseekV4IndexerCache, **indexer, **vars(settings)),
            "window": build(DeepseekV4SWACache, **window, **vars(settings)),
            "state4": build(CompressorStateCache, state_dim=2048, compress_ratio=4, **state),
            "state128": build(CompressorStateCache, state_dim=1024, compress_ratio=128, **state),
        }
        asked = {
            name: customize_layer_config(
                one.get_attn_backend(), one.get_kv_cache_config(settings), name
            )
            for name, one in self.layers.items()
        }
        self.pages = {name: one.spec for name, one in asked.items()}
        names = [("c4", "c128", "indexer"), ("window",), ("state4",), ("state128",)]
        groups = [KVCacheGroup.from_layers({n: asked[n] for n in some}) for some in names]
        config, plan = engine(*groups, layers=self.layers, layout=layout, tp=tp, num_blocks=40)
        self.tensors, _ = adopted(config, plan)
        for name in names[0]:  # whose kernels take blocks of 256 tokens
            runner = AttentionGroup(
                self.layers[name].get_attn_backend(), [name], self.pages[name], 0
            )
            runner.kernel_block_size = 256
            self.layers[name].bind_kv_cache(
                runner.map_kv_cache_to_kernel_blocks(self.tensors[name])
            )
        self.adopted = adopt_cache(config, plan, self.tensors, stage=0, tp_rank=tp - 1)

        free = (torch.randperm(39) + 1).tolist()
        self.blocks = [self._table(one, free) for one in groups]
        self.table_of = {
            n: table for some, table in zip(names, self.blocks, strict=True) for n in some
        }

    def _table(self, group, free):
        """vLLM puts block 0 in the place of those that have left a window."""
        reach = group.sliding_window_reach or self.TOKENS
        starts = range(0, self.TOKENS, group.block_size)
        return [free.pop() if at + group.block_size > self.TOKENS - reach else 0 for at in starts]

    def row(self, name, slot):
        """The bytes of one slot, found as the layer's kernels find them."""
        view, page = self.layers[name].kv_cache, self.pages[name]
        block, within = divmod(slot, page.num_states)
        part, within = divmod(within, view.shape[1])
        kernel_blocks_apart = self.tensors[name].stride(0) // view.stride(0)
        kernel_block = self.table_of[name][block] * kernel_blocks_apart + part
        values = {584: 576, 132: 128, 68: 64}.get(view.shape[2], page.state_content_size_bytes)
        return planar_rows(view, [kernel_block], values)[within]


@pytest.mark.parametrize(
    ("dtype", "index_bytes", "block_size", "formats"),
    [
        ("fp8_ds_mla", 132, 512, {"fp8_ds_mla_v4", "fp8_indexer", "float32"}),
        ("auto", 68, 256, {"bfloat16", "mxfp4_indexer", "float32"}),
    ],
)
def test_deepseek_v4_streams_across_tp_layout_and_block_size(
    build, dtype, index_bytes, block_size, formats
):
    torch.manual_seed(0)
    src = DeepseekV4(build, 256, dtype, index_bytes, "BLHNC")
    dst = DeepseekV4(build, block_size, dtype, index_bytes, "BLNHC", tp=2)
    assert set(dtypes_of(dst.adopted).values()) == formats
    count = DeepseekV4.TOKENS
    with connected([src.adopted.cache], [dst.adopted.cache]) as ([sender], [receiver]):
        stream = sender.begin("t", count)
        tables = dst.adopted.tables(dst.blocks)
        received = receiver.receive("t", [sender.address], tables, range(count))
        for stop in (300, count):
            stream.publish(src.adopted.tables(src.blocks), stop)
        received.result(WAIT)
    needed = {
        "c4": range(count // 4),
        "indexer": range(count // 4),
        "c128": range(count // 128),
        "window": range(count - 127, count),
        "state4": range(count - 7, count),
        "state128": range(count - 127, count),
    }
    for name, slots in needed.items():
        for slot in slots:
            assert torch.equal(dst.row(name, slot), src.row(name, slot)), (name, slot)
    assert not dst.row("c4", count // 4).any()


class Nvfp4:
    """One layer of 2 heads of 128 channels, as one of vLLM's three nvfp4 writers lays it out."""

    def __init__(self, writer, layout, block_size, tp):
        self.writer, self.heads = writer, 2 // tp
        backend = MiniMaxM3SparseMSANvfp4Backend if writer == "minimax" else FlashInferBackend
        page = AttentionSpec(block_size, num_kv_heads=self.heads, head_size=128, dtype=torch.uint8)
        page = backend.customize_spec(replace(page, kv_quant_mode=KVQuantMode.NVFP4))
        layer = Layer("nvfp4", backend=backend)
        layer.impl = SimpleNamespace(nvfp4_trtllm=writer == "blackwell")
        configs = engine(group(FULL, page), layers={"a": layer}, layout=layout, tp=tp)
        self.tensors, self.adopted = adopted(*configs, rank=tp - 1)

    def rows(self, blocks):
        """`[heads, tokens, bytes]`: K's values and scales, then V's."""
        tensor = self.tensors["a"]
        if self.writer == "minimax":
            planes = list(nvfp4_head_slot_views(tensor[:, 0::2], tensor[:, 1::2]))
        else:
            (keys, values), (k_scales, v_scales), order = _nvfp4_kv_views(tensor, self.heads)
            planes = [one.view(torch.uint8) for one in (keys, k_scales, values, v_scales)]
            planes = [one if order == "HND" else one.transpose(1, 2) for one in planes]
        if self.writer != "hopper":
            places = torch.arange(planes[3][0, 0].numel()).view(1, 1, -1, 8)
            in_order = interleave_v_scales(places).flatten().argsort()
            planes[3] = planes[3].flatten(2)[..., in_order].view(planes[3].shape)
        return torch.cat(planes, 3)[blocks].transpose(0, 1).flatten(1, 2)


@pytest.mark.parametrize(
    ("src", "dst"),
    [
        (("hopper", "LBNHC", 16), ("blackwell", "BLHNC", 32)),
        (("blackwell", "LBHNC", 16), ("hopper", "LBHNC", 64)),
        (("minimax", "LBHNC", 128), ("hopper", "BLNHC", 16)),
        (("blackwell", "LBHNC", 64), ("minimax", "BLHNC", 128)),
    ],
)
@pytest.mark.parametrize("backend", ["torch", "triton", "pallas"])
def test_nvfp4_crosses_tp_layout_block_size_and_the_swizzle(src, dst, backend):
    source, sink = Nvfp4(*src, tp=1), Nvfp4(*dst, tp=2)
    before, untouched = sink.rows([9, 3, 4]), storage_of(sink.tensors).view(16, -1)[:3].clone()
    tables = source.adopted.tables([[5, 2, 7]]), sink.adopted.tables([[9, 3, 4]])
    caches = source.adopted.cache, sink.adopted.cache
    altkv.reshard(caches[0], tables[0], caches[1], tables[1], range(2, 37), backend=backend)
    before[0, 2:37] = source.rows([5, 2, 7])[1, 2:37]
    assert torch.equal(sink.rows([9, 3, 4]), before)
    assert torch.equal(storage_of(sink.tensors).view(16, -1)[:3], untouched)
