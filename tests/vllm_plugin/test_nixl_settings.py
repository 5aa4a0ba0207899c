"""`NixlConnector`'s settings, given to altkv."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import vllm

import altkv
from altkv.transfer.engine.settings import Settings
from altkv.vllm_plugin import nixl_settings
from altkv.vllm_plugin.compat.engine import read_settings


def read(**given):
    return read_settings(SimpleNamespace(kv_connector_extra_config=given))


def test_each_setting_in_nixl_connectors_source_is_known_once():
    folder = Path(vllm.__file__).parent / "distributed/kv_transfer/kv_connector/v1/nixl"
    source = "".join(path.read_text() for path in folder.glob("*.py"))
    names = set(re.findall(r'get_from_extra_config\(\s*"(\w+)"', source))
    known = [*Settings.__struct_fields__, *nixl_settings.RENAMED, *nixl_settings.IGNORED]
    assert "backends" in names
    assert {name: known.count(name) for name in names} == dict.fromkeys(names, 1)


def test_those_with_a_meaning_take_effect():
    params = {"ucx_error_handling_mode": "none", "num_workers": 1}
    settings = read(backends=["UCX"], ucx_backend_params=params, num_threads=2, kv_lease_duration=9)
    assert settings.lease_seconds == 9
    assert settings.nixl_options() == altkv.NixlOptions(["UCX"], params | {"num_workers": "1"}, 2)
    assert read(num_threads=0).nixl_options().host_threads == 1
    assert read(num_threads=2, ucx_backend_params={"num_threads": "3"}).num_threads == 3


def test_one_with_no_meaning_gets_a_line(monkeypatch):
    lines = []
    logger = SimpleNamespace(info_once=lambda text, *values: lines.append(text % values))
    monkeypatch.setattr(nixl_settings, "logger", logger)
    assert read(engine_ttl=60) == read()
    (line,) = lines
    assert "ignores NixlConnector's setting engine_ttl, as" in line


@pytest.mark.parametrize(
    ("given", "match"),
    [
        ({"kv_lease_duration": 30, "lease_seconds": 60}, "30 and lease_seconds is 60"),
        ({"kv_lease": 30}, "unknown field `kv_lease`"),
        ({"backends": ["EFA"]}, "'EFA' is not installed"),
        ({"first_port": 0}, "first_port"),
        ({"ucx_backend_params": {"num_threads": "many"}}, "num_threads"),
    ],
)
def test_bad_settings(given, match):
    with pytest.raises(altkv.AltKVError, match=match):
        read(**given)
