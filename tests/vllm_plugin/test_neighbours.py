"""The connector's scheduler under vLLM's real `MultiConnector`."""

import pytest
from vllm import config as configs
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.outputs import KVConnectorOutput

import altkv
from altkv.vllm_plugin.connector import AltKVConnector
from cache_plans import FULL, PAGE, engine, group
from stepped import BLOCK, model_config

ALTKV = {"kv_connector": "AltKVConnector", "kv_connector_module_path": AltKVConnector.__module__}
NIXL = {"kv_connector": "NixlConnector"}
STORE = {"kv_connector": "ExampleConnector"}  # it keeps caches in files


@pytest.fixture
def bind(tmp_path):
    def bind(*connectors):
        listed = {"connectors": [one | {"kv_role": "kv_both"} for one in connectors]}
        config = configs.VllmConfig(
            model_config=model_config(tmp_path),
            device_config=configs.DeviceConfig("cpu"),
            cache_config=configs.CacheConfig(block_size=BLOCK),
            kv_transfer_config=configs.KVTransferConfig(
                "MultiConnector", kv_role="kv_both", kv_connector_extra_config=listed
            ),
        )
        _, plan = engine(group(FULL, PAGE, "a"), num_blocks=8)
        multi = MultiConnector(config, KVConnectorRole.SCHEDULER, plan)
        multi.bind_kv_cache_manager(KVCacheManager(plan, 64, BLOCK, BLOCK))
        return multi

    return bind


def test_altkv_must_come_before_another_connector_that_hands_over(bind):
    with pytest.raises(altkv.AltKVError, match=r"Nixl\w+ would take .* list AltKVConnector first"):
        bind(NIXL, ALTKV)
    assert bind(ALTKV, NIXL).sub_connectors[0]._scheduler.shares_requests


def test_a_store_may_come_first_and_its_transfers_are_not_counted(bind):
    multi = bind(STORE, ALTKV)
    ours = multi.sub_connectors[1]
    assert not ours._scheduler.shares_requests
    multi.update_connector_output(KVConnectorOutput(finished_sending={"a"}, finished_recving={"b"}))
    assert ours.get_kv_connector_stats() is None
