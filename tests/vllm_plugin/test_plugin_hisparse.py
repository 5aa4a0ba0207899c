"""HiSparse, on vLLM's own plan of its cache, its host pool and its allocator."""

from types import SimpleNamespace

import pytest
import torch
from vllm import SamplingParams
from vllm.config import AttentionConfig, CacheConfig, KVTransferConfig, VllmConfig
from vllm.config import set_current_vllm_config as current_config
from vllm.config.attention import HiSparseConfig
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.v1.attention.backends.mla.flashmla_sparse import FlashMLASparseBackend
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.hisparse import binding, layout, runtime
from vllm.v1.hisparse.coordinator import get_hisparse_coordinator
from vllm.v1.kv_cache_interface import KVCacheGroup, MLAAttentionSpec, SparseCacheRole
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.request import Request
from vllm.v1.worker.utils import allocate_kv_cache

import altkv
from altkv.vllm_plugin.caches import adopt_cache
from altkv.vllm_plugin.compat import scheduling
from altkv.vllm_plugin.compat.hisparse import seen_from
from altkv.vllm_plugin.compat.support import check_supported
from altkv.vllm_plugin.prompt_rules import PromptRules
from cache_plans import Layer, engine
from engines import move

pytestmark = pytest.mark.slow

TOKENS, BLOCK, LONGEST = 150, 64, 512
LATENTS, INDEXERS = ("latent.0", "latent.1"), ("indexer.0", "indexer.1")
LATENT = MLAAttentionSpec(
    BLOCK,
    num_kv_heads=1,
    head_size=576,
    dtype=torch.uint8,
    state_content_bytes=656,
    cache_role=SparseCacheRole.SPARSE,
    topk_buffer_width=64,
    is_index_group_leader=True,
)


class DeepseekV32:
    """Two of its layers in a plain engine, full of noise."""

    def __init__(self, device, backend=FlashMLASparseBackend):
        settings = SimpleNamespace(cache_config=CacheConfig(block_size=BLOCK))
        self.layers = {name: Layer("fp8_ds_mla", backend=backend) for name in LATENTS}
        self.asked = dict.fromkeys(LATENTS, FullAttentionManager.layer_config(LATENT))
        with current_config(VllmConfig(device_config={"device": "cpu"})):
            for name in INDEXERS:
                self.layers[name] = DeepseekV32IndexerCache(
                    132, torch.uint8, name, **vars(settings)
                )
                self.asked[name] = self.layers[name].get_kv_cache_config(settings)
        one_group = KVCacheGroup.from_layers(self.asked)
        self.config, self.plan = engine(one_group, layers=self.layers, layout="BLHNC")
        self.tensors = self._allocate(torch.device(device))
        for name in self.layers:
            self.tensors[name].random_(256)
        self.adopted = adopt_cache(self.config, self.plan, self.tensors, stage=0, tp_rank=0)
        self.blocks = self._blocks()
        self.tables = self.adopted.tables(self.blocks)

    def _allocate(self, device):
        return allocate_kv_cache(self.plan, device, KVCacheLayout.BLHNC)

    def _blocks(self):
        return [[5, 2, 7]]

    def rows(self, name):
        """The request's `[tokens, bytes]`. An indexer's page has all of its scales at the end."""
        groups = zip(self.plan.kv_cache_groups, self.blocks, strict=True)
        (table,) = (table for group, table in groups if name in group.layer_names)
        pages = self.tensors[name][table].flatten(1).cpu()
        planes = pages.tensor_split([BLOCK * 128] if name in INDEXERS else [], dim=1)
        return torch.cat([plane.reshape(len(table) * BLOCK, -1) for plane in planes], 1)[:TOKENS]


class WithHiSparse(DeepseekV32):
    """Its blocks are those that vLLM's allocator gives to a request that is to be loaded."""

    def _allocate(self, device):
        config = self.config
        config.attention_config = AttentionConfig(hisparse_config=HiSparseConfig())
        config.model_config.max_model_len = LONGEST
        config.cache_config.kv_cache_layout = "BLHNC"
        config.num_speculative_tokens = 0
        groups = layout.get_hisparse_kv_cache_groups(config, self.asked)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(layout, "use_shared_hisparse_host_pool", lambda config: False)
            self.plan = layout.get_hisparse_kv_cache_config(config, groups, 32, 1 << 21)
        self.plan.kv_cache_layout, self.plan.hash_block_size = "BLHNC", BLOCK
        self.pool = runtime.HiSparseHostPool(config, self.plan)
        if device.type == "cpu":  # where nothing can be pinned
            self.pool = SimpleNamespace(allocate=lambda size: torch.empty(size, dtype=torch.int8))
        sizes = [group.block_size for group in self.plan.kv_cache_groups]
        return binding.allocate_hisparse_kv_caches(
            self.plan, device, KVCacheLayout.BLHNC, sizes, self.pool
        )

    def _blocks(self):
        manager = KVCacheManager(self.plan, LONGEST, BLOCK, BLOCK, enable_caching=False)
        get_hisparse_coordinator(manager)
        request = Request("r", list(range(TOKENS)), SamplingParams(), None)
        manager.allocate_slots(
            request, 0, num_external_computed_tokens=TOKENS, delay_cache_blocks=True
        )
        self.config.model_config.get_sliding_window = lambda: None
        self.config.num_prefill_lookahead_tokens = 0
        rules = PromptRules(scheduling.read_scheduling_config(self.config, self.plan))
        assert not rules.may_preview
        return rules.tables(scheduling.read_block_tables(manager.get_blocks("r")), TOKENS)


@pytest.fixture
def hisparse(device):
    """Makes such engines, and afterwards unpins their memory."""
    made = []
    yield lambda *backend: made.append(WithHiSparse(device, *backend)) or made[-1]
    for one in made:
        for pinned in getattr(one.pool, "pinned", ()):
            torch.cuda.cudart().cudaHostUnregister(pinned.data_ptr())


class UnknownBackend(FlashMLASparseBackend):
    pass


@pytest.mark.parametrize("backend", [FlashMLASparseBackend, UnknownBackend])
@pytest.mark.parametrize("receives", [True, False], ids=["into", "out of"])
def test_a_request_moves_between_a_plain_engine_and_host_pages(device, hisparse, backend, receives):
    plain, hosted = DeepseekV32(device, backend), hisparse(backend)
    assert hosted.tensors[LATENTS[0]].device.type == "cpu"
    assert hosted.tensors[INDEXERS[0]].device.type == device
    opaque = [group.layer_names for group in hosted.adopted.cache.spec.groups if group.opaque]
    assert opaque == ([LATENTS] if backend is UnknownBackend else [])

    src, dst = (plain, hosted) if receives else (hosted, plain)
    expected = {name: src.rows(name) for name in src.layers}
    assert not any(torch.equal(dst.rows(name), rows) for name, rows in expected.items())
    move([src.adopted.cache], src.tables, [dst.adopted.cache], dst.tables, range(TOKENS))
    for name, rows in expected.items():
        assert torch.equal(dst.rows(name), rows), name


def test_only_the_groups_that_vllm_rebuilds_stay_behind():
    groups = WithHiSparse("cpu").plan.kv_cache_groups
    left = {group.manager_cls.__name__ for group in groups if not group.enable_kv_transfer}
    assert left == {"HiSparseHotManager", "HiSparseResidentManager"}


def test_host_pages_that_lack_the_newest_rows_are_not_sent():
    hosted = WithHiSparse("cpu")
    config = hosted.config
    check_supported(config, hosted.plan)
    config.attention_config.hisparse_config = HiSparseConfig(eager_host_mirror=False)
    with pytest.raises(altkv.AltKVError, match=r"without eager_host_mirror.*a kv_consumer"):
        check_supported(config, hosted.plan)
    config.kv_transfer_config = KVTransferConfig("AltKVConnector", kv_role="kv_consumer")
    check_supported(config, hosted.plan)


def test_host_pages_that_are_not_pinned_are_refused():
    """vLLM's view of those would be of a copy, and a load would change nothing."""
    with pytest.raises(altkv.AltKVError, match="cuda:0 cannot reach HiSparse's host pool"):
        seen_from(torch.device("cuda:0"), torch.zeros(8))
