"""On a vLLM that is newer than any tested, the connector checks that it will be called."""

import logging
import shutil

import pytest
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.v1.core.sched.scheduler import Scheduler

import altkv
from altkv.vllm_plugin.compat import hooks, version
from altkv.vllm_plugin.connector import AltKVConnector
from altkv.vllm_plugin.metadata import Begin, StepCommands
from stepped import SteppedEngine, model_config


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Today's vLLM, under a later number."""
    for module in (version, hooks):
        monkeypatch.setattr(module, "installed", lambda package: "0.36.0rc1")
    engines = []

    def start():
        engines.append(SteppedEngine(model_config(tmp_path), "kv_both", {}))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


def test_with_every_hook_it_starts_and_warns(start, monkeypatch):
    warnings = []
    logger = logging.getLogger("vllm.altkv.vllm_plugin.compat.hooks")
    monkeypatch.setattr(logger, "warning", lambda text, *values: warnings.append(text % values))
    start()
    assert "tested up to vLLM 0.35, and this is 0.36.0rc1" in warnings[0]


def test_each_hook_that_is_gone_changed_or_never_called_is_named(start, monkeypatch, tmp_path):
    source = shutil.copytree(
        hooks.ENGINE_SOURCE, tmp_path / "v1", ignore=shutil.ignore_patterns("__pycache__")
    )
    scheduler = source / "core" / "sched" / "scheduler.py"
    call = "self.connector.on_new_request(request)"
    scheduler.write_text(scheduler.read_text().replace(call, f"pass  # {call}"))
    monkeypatch.setattr(hooks, "ENGINE_SOURCE", source)
    monkeypatch.delattr(KVConnectorBase_V1, "has_pending_push_work")
    monkeypatch.setattr(KVConnectorBase_V1, "wait_for_save", lambda self, step: None)
    monkeypatch.delattr(Scheduler, "_unreserve_parked")
    with pytest.raises(altkv.AltKVError, match=r"cannot work in vLLM 0\.36\.0rc1") as refusal:
        start()
    faults = list(hooks.find_faults(AltKVConnector))
    assert faults == [
        "it never calls on_new_request",
        "its connectors have no has_pending_push_work",
        "its wait_for_save takes (step)",
        "its scheduler has no _unreserve_parked",
    ]
    assert all(fault in str(refusal.value) for fault in faults)


def test_a_start_up_call_that_did_not_come_stops_the_engine_at_its_first_request(start):
    engine = start()
    engine.scheduler.connector._scheduler.senders = []
    with pytest.raises(altkv.AltKVError, match="has not asked the workers for their addresses"):
        engine.add("a", [1, 2, 3], {"do_remote_decode": True})
    with pytest.raises(altkv.AltKVError, match="has not told the workers"):
        engine.scheduler.connector.bind_connector_metadata(
            StepCommands(begins=[Begin("a", "ticket", altkv.Identity("a", {}), 3)])
        )
