"""The Kubernetes manifests fit their schema, the programs that they run, and each other."""

import argparse
import json
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from altkv.transfer.engine.listening import PortRun
from altkv.transfer.engine.settings import parse_settings

FOLDER = Path(__file__).parents[1] / "examples/kubernetes"
OLDEST_KUBERNETES = "1.30"
RESOURCES = {
    (resource["kind"], resource["metadata"]["name"]): resource
    for path in sorted(FOLDER.glob("*.yaml"))
    for resource in yaml.safe_load_all(path.read_text())
}


def pod(name):
    return RESOURCES["Deployment", name]["spec"]["template"]


def container(name):
    return pod(name)["spec"]["containers"][0]


def flag(name, option):
    return next(int(arg.split("=")[1]) for arg in container(name)["args"] if option in arg)


@pytest.mark.parametrize("key", RESOURCES, ids=" ".join)
def test_schema(key):
    kubernetes_validate.validate(RESOURCES[key], OLDEST_KUBERNETES, strict=True)


def test_the_schema_catches_a_misspelt_field():
    misspelt = RESOURCES["Service", "router"] | {"spec": {"selectors": {}}}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt, OLDEST_KUBERNETES, strict=True)


def test_the_router_takes_its_flags_and_selects_the_engines():
    from vllm_router.router_args import RouterArgs

    parser = argparse.ArgumentParser()
    RouterArgs.add_cli_args(parser)
    router = RouterArgs.from_cli_args(parser.parse_args(container("router")["args"]))
    assert router.prefill_selector == pod("prefill")["metadata"]["labels"]
    assert router.decode_selector == pod("decode")["metadata"]["labels"]


def test_the_policy_opens_exactly_the_engines_ports():
    used = set()
    for name in ("prefill", "decode"):
        config = json.loads(container(name)["args"][-1])
        settings = parse_settings(config.get("kv_connector_extra_config"), name)
        if settings.first_port:
            run = PortRun(settings.first_port, flag(name, "--tensor-parallel-size"), True)
            used.add((run.rank_port(0, 0), run.directory_port(0)))
        env = {entry["name"]: entry.get("value") for entry in container(name)["env"]}
        used.add(tuple(map(int, env["UCX_TCP_PORT_RANGE"].split("-"))))
        used.add((flag(name, "--port"),) * 2)
        grace = pod(name)["spec"]["terminationGracePeriodSeconds"]
        assert settings.lease_seconds < flag(name, "--shutdown-timeout") < grace

    rules = RESOURCES["NetworkPolicy", "engines"]["spec"]["ingress"]
    ports = [port for rule in rules for port in rule["ports"]]
    assert {(port["port"], port.get("endPort", port["port"])) for port in ports} == used
