"""Real engines as an operator sees them: `altkv doctor --peer`, metrics, secrets, a stuck peer."""

import json
import re
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import altkv
from altkv.harness.engine import wait_until_ready
from altkv.harness.router import hand_over
from altkv.transfer.control.secret import REREAD_SECONDS
from models import save_model
from serving import (
    counting,
    failing,
    frozen,
    get,
    greedy,
    metric,
    running,
    start_tiny,
    tokens_of,
    wait_for,
)

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]
OLD, NEW = "the old secret, 16+", "the new secret, 16+"
PROMPT = [3 + 7 * number % 400 for number in range(70)]
TIMEOUT_SECONDS = 12
# The config of an engine that has just moved from NixlConnector, under a framework that knows only
# that name.
AS_NIXL = {"kv_connector": "NixlConnector", "kv_connector_module_path": "altkv.vllm_plugin.as_nixl"}
NIXL_SETTINGS = {
    "backends": ["UCX"],
    "ucx_backend_params": {"num_workers": 1},
    "num_threads": 2,
    "kv_lease_duration": 100,
    "engine_ttl": 60,
}
SIDES = {
    "prefill": (AS_NIXL, "kv_producer", NIXL_SETTINGS | {"transfer_mode": "push"}),
    "decode": (AS_NIXL, "kv_consumer", NIXL_SETTINGS | {"timeout_seconds": TIMEOUT_SECONDS}),
    "misfit": ({"kv_connector": "AltKVConnector"}, "kv_producer", {"model": "another"}),
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operating")
    model = save_model("two-heads", folder / "model")
    with running() as engines:
        for name, (connector, role, settings) in SIDES.items():
            (secret := folder / f"{name}.secret").write_text(OLD)
            config = connector | {"kv_role": role, "kv_connector_extra_config": settings}
            env = {"ALTKV_SECRET_FILE": str(secret), "UCX_TLS": "all"}
            engines.append(start_tiny(folder, name, model, config, env=env))
        wait_until_ready(engines, lambda message: None)
        site = SimpleNamespace(**dict(zip(SIDES, engines, strict=True)))
        site.expected = tokens_of(site.decode.complete(**request()))
        yield site


@pytest.fixture
def doctor(run_here):
    def doctor(prefill, decode):
        status, output, _ = run_here("doctor", "--peer", prefill.url, decode.url, "--json")
        return status, {finding["check"]: finding for finding in json.loads(output)["findings"]}

    return doctor


def request():
    return greedy(PROMPT, max_tokens=4, ignore_eos=True)


def offer(prefill):
    """The request for decode, once prefill has answered."""
    body = request()
    first = prefill.complete(
        **body | {"max_tokens": 1}, kv_transfer_params={"do_remote_decode": True}
    )
    return body | {"kv_transfer_params": first["kv_transfer_params"]}


def set_secrets(engine, *secrets):
    new = engine.log.with_suffix(".new")
    new.write_text("\n".join(secrets))
    new.replace(engine.log.with_suffix(".secret"))
    time.sleep(REREAD_SECONDS)


def wait_for_gauge(engine, name, value, **labels):
    wait_for(lambda: metric(engine, name, default=None, **labels) == value, f"{name} of {value}")


def test_doctor_passes_a_sound_pair(site, doctor):
    status, findings = doctor(site.prefill, site.decode)
    checks = ["prefill", "decode", "fit", "prefill rank 0", "speed", "push mode"]
    assert {name: each["status"] for name, each in findings.items()} == dict.fromkeys(checks, "ok")
    assert status == 0
    assert findings["prefill rank 0"]["detail"].endswith("over shm")
    assert findings["speed"]["detail"].startswith("327.7 kB in")  # 128 tokens of 2,560 bytes
    wait_for_gauge(site.prefill, "altkv_pinned_blocks", 0)


@pytest.mark.parametrize(
    ("engines", "check", "detail", "remedy"),
    [
        (("decode", "prefill"), "prefill", "no ticket", "give prefill's URL first"),
        (("misfit", "decode"), "fit", "'another'", "change what is named"),
    ],
)
def test_doctor_names_what_does_not_fit(site, doctor, engines, check, detail, remedy):
    status, findings = doctor(*(getattr(site, name) for name in engines))
    assert (status, findings[check]["status"]) == (1, "problem")
    assert detail in findings[check]["detail"]
    assert remedy in findings[check]["remedy"]


def test_doctor_finds_another_secret(site, doctor):
    set_secrets(site.misfit, NEW)
    status, findings = doctor(site.misfit, site.decode)
    assert status == 1
    assert "does not prove this side's secret" in findings["fit"]["detail"]
    assert "the same secret" in findings["fit"]["remedy"]


def test_a_setting_with_no_meaning_is_logged(site):
    assert "altkv ignores NixlConnector's setting engine_ttl" in site.decode.log.read_text()


def test_metrics_follow_a_request(site):
    prefill, decode = site.prefill, site.decode
    before = metric(prefill, "altkv_after_prefill_seconds_sum")
    with (
        counting(prefill, "altkv_after_prefill_seconds_count", 1),
        counting(decode, "prompt_tokens_cached_by_source_total", len(PROMPT), source="p2p"),
    ):
        body = offer(prefill)
        wait_for_gauge(prefill, "altkv_pinned_blocks", 5)
        time.sleep(0.5)
        decode.complete(**body)
    assert metric(prefill, "altkv_after_prefill_seconds_sum") - before >= 0.5
    wait_for_gauge(prefill, "altkv_pinned_blocks", 0)
    wait_for_gauge(decode, "altkv_peers", 1, state="connected", transport="shm")


def test_the_secret_is_rotated_with_no_failed_request(site):
    """Each change comes between a request's two halves, and before a whole one."""
    for secrets in [(OLD, NEW), (NEW, OLD), (NEW,)]:
        for engine in (site.decode, site.prefill):
            body = offer(site.prefill)
            set_secrets(engine, *secrets)
            assert tokens_of(site.decode.complete(**body)) == site.expected
            assert tokens_of(hand_over(site.prefill, site.decode, **request())) == site.expected

    set_secrets(site.misfit, OLD)
    with failing(site.decode, "denied"), pytest.raises(altkv.TransferError):
        site.decode.complete(**offer(site.misfit))


def test_requests_to_a_frozen_prefill_do_not_each_wait(site):
    prefill, decode = site.prefill, site.decode
    bodies = [offer(prefill) for _ in range(3)]
    with failing(decode, "timeout", 3), frozen(prefill):
        for body in bodies:
            with pytest.raises(altkv.TransferError, match="Error 500"):
                decode.complete(**body)
        wait_for_gauge(decode, "altkv_peers", 1, state="stuck")
    assert decode.log.read_text().count("it is stuck, so this request did not wait") == 2

    wait_for_gauge(prefill, "altkv_pinned_blocks", 0)
    assert tokens_of(hand_over(prefill, decode, **request())) == site.expected
    wait_for_gauge(decode, "altkv_peers", 0, state="stuck")


def test_the_dashboard_the_alerts_and_the_manual_name_real_series(site):
    from prometheus_client.parser import text_string_to_metric_families

    samples = [
        sample
        for engine in (site.prefill, site.decode)
        for family in text_string_to_metric_families(get(engine, "/metrics"))
        for sample in family.samples
    ]
    for name in ("examples/monitoring/dashboard.json", "examples/monitoring/alerts.yaml"):
        text = (ROOT / name).read_text().replace('\\"', '"')
        series = re.findall(r"(vllm:\w+)(\{.*?\})?", text)
        assert series
        for metric_name, selector in series:
            labels = dict(re.findall(r'(\w+)!?="(\w+)"', selector))
            assert any(
                each.name == metric_name and labels.items() <= each.labels.items()
                for each in samples
            ), (name, metric_name, selector)

    real = {re.sub("_(bucket|count|sum)$", "", each.name) for each in samples}
    real = {name for name in real if "altkv" in name and not name.endswith("_created")}
    assert set(re.findall(r"\| `(vllm:altkv_\w+)`", (ROOT / "docs/vllm.md").read_text())) == real
