"""What SGLang and vLLM compare before they trade, and what stops an SGLang server's start."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from two_engines import (
    ADMIN_KEY,
    HERE,
    PROMPT,
    TOLERANCE,
    all_engines,
    ask,
    assert_every_page_is_free,
    assert_same,
    body_for,
    fault,
    gap,
    hand_over,
    post,
    save_with_text,
    start_side,
    start_vllm,
)

import altkv
from altkv.harness.engine import wait_until_ready
from altkv.harness.sglang_engine import SGLANG_CPU_ENVIRONMENT, sglang_python
from forked_engines import FORK_SERVER, fork_server, sglang_fork_server
from models import save_adapter
from serving import counting, python_path, running

pytestmark = pytest.mark.sglang

OTHER_ROPE = '{"rope_parameters":{"rope_type":"default","rope_theta":50000.0}}'
FAMILIES = "falcon_h1 gemma3 granitemoehybrid llama4 nemotron_h olmo3 qwen3_5 qwen3_next qwen3_vl"
SHORT = PROMPT[:20]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """vLLM, an SGLang decode with one adapter like vLLM's, and a prefill with another RoPE."""
    folder = tmp_path_factory.mktemp("identity")
    model = save_with_text("two-layers", folder / "model")

    def adapters(owner, other_seed):
        qkv = ("q_proj", "k_proj", "v_proj")
        kinds = {"same": (0, qkv), "other": (other_seed, qkv), "no-query": (0, qkv[1:])}
        return " ".join(
            f"{name}={save_adapter(model, folder / f'{owner}-{name}', *kind)}"
            for name, kind in kinds.items()
        )

    in_vllm = f"--enable-lora --max-cpu-loras 3 --lora-modules {adapters('vllm', 0)}"
    in_sglang = f"--lora-backend=torch_native --lora-paths {adapters('sglang', 1)}"
    with running() as engines:
        engines.append(start_vllm(folder, model, in_vllm))
        engines.append(
            start_side(folder, "decode", model, f"{in_sglang} --admin-api-key={ADMIN_KEY}")
        )
        flags = f"--json-model-override-args={OTHER_ROPE} --admin-api-key={ADMIN_KEY}"
        engines.append(start_side(folder, "prefill", model, flags))
        wait_until_ready(engines, lambda message: None)
        by_name = {engine.name: engine for engine in engines}
        yield SimpleNamespace(**by_name, folder=folder, model=model, servers=engines)


def test_an_adapter_is_known_by_its_contents(site):
    body = body_for(site, SHORT, max_tokens=2)
    expected = ask(site.vllm, body | {"model": "same"})
    assert gap(expected, ask(site.vllm, body)) > 10 * TOLERANCE

    def trade(in_vllm, in_sglang):
        return hand_over(site.vllm, site.decode, body | {"model": in_vllm}, lora_path=in_sglang)

    status, text = trade("same", "same")
    assert status == 200, text
    assert_same(json.loads(text), expected)
    for names, field in [
        (("other", "other"), "adapter weights"),
        (("same", None), "adapter"),
        (("no-query", "no-query"), "lora_target_modules"),  # whose weights SGLang skips
    ]:
        status, text = trade(*names)
        assert status == 500
        assert f"another prompt ({field} is" in text


def test_another_position_encoding_is_refused(site):
    """A one-token prompt holds no page on SGLang's decode, which SGLang does not expect."""
    for decode, prompt in [(site.vllm, SHORT), (site.decode, SHORT), (site.decode, SHORT[:1])]:
        status, _ = hand_over(site.prefill, decode, body_for(site, prompt))
        assert status == 500
        assert "rope_theta is '50000' on the sender and '10000' on" in decode.log.read_text()


def test_a_pause_that_retracts_a_request_fails_it_with_a_reason(site):
    body = body_for(site, SHORT, max_tokens=230, ignore_eos=True)
    with ThreadPoolExecutor(1) as pool:
        with counting(site.decode, "altkv_transfer_seconds_count", 1):
            response = pool.submit(hand_over, site.vllm, site.decode, body)
        ask(site.decode, {"mode": "retract"}, "/pause_generation")
        ask(site.decode, {}, "/continue_generation")
    status, text = response.result()
    assert (status, "retracted by a pause" in text) == (500, True), text
    assert_every_page_is_free(site.decode)


def test_new_weights_end_what_is_on_offer(site):
    body = body_for(site, SHORT, max_tokens=1)
    offer = ask(site.prefill, body | {"kv_transfer_params": {"do_remote_decode": True}})
    update = {"model_path": site.model, "flush_cache": False}
    ask(site.prefill, update, "/update_weights_from_disk")
    status, text = post(site.decode, body | {"kv_transfer_params": offer["kv_transfer_params"]})
    assert (status, "has loaded new weights" in text) == (500, True), text
    assert_every_page_is_free(site.prefill)


@all_engines
def test_a_cache_is_converted_to_sglangs_fp8_scales(site):
    """SGLang's kernel rounds queries to fp8 too, so the measure is that kernel at another scale.

    Twice the scale changes the rounding only of subnormal values, which a small scale makes rare.
    """
    flags = "--kv-cache-dtype=fp8_e4m3 --attention-backend=triton"
    fp8 = start_side(site.folder, "decode", site.model, flags, name="fp8", env={"SCALE": "0.03125"})
    site.servers.append(fp8)
    wait_until_ready([fp8], lambda message: None)
    responses = []
    for how in ("scale twice", "", "scale overlooked"):
        with fault(site, how):
            status, text = hand_over(site.vllm, fp8, body_for(site, SHORT, max_tokens=3))
        assert status == 200, text
        responses.append(json.loads(text))
    expected, scaled, control = responses
    assert_same(scaled, expected, tolerance=10 * TOLERANCE)
    assert gap(control, expected) > 100 * TOLERANCE


@pytest.mark.parametrize(
    ("flags", "env", "reason"),
    [
        ("--kv-cache-dtype=fp8_e4m3", {"SCALE": "0.25"}, "whether torch_native attention applies"),
        ("", {"OTHER_POOL": "1"}, "does not know SGLang's OtherPool"),
        ("--disaggregation-enable-kv-checksum", {}, "does not support SGLang's --disaggregation"),
    ],
)
def test_a_server_that_altkv_cannot_serve_does_not_start(site, flags, env, reason):
    with running() as engines:
        engines.append(start_side(site.folder, "decode", site.model, flags, name="bad", env=env))
        with pytest.raises(altkv.AltKVError):
            wait_until_ready(engines, lambda message: None)
    assert reason in engines[0].log.read_text()


def run_module(python, server, *command):
    """Return the last line that a module of this folder prints, in a fork of a warm engine."""
    env = os.environ | SGLANG_CPU_ENVIRONMENT | {"PYTHONPATH": python_path(HERE)}
    printed = subprocess.check_output([python, FORK_SERVER[1], "run", server, *command], env=env)
    return printed.splitlines()[-1:]


def test_hooks_are_checked_and_only_set_for_altkv():
    run_module(sglang_python(), sglang_fork_server(), "checked_hooks")


def test_both_engines_read_a_config_alike(tmp_path):
    """SGLang has a class of its own for most of these, or adds fields to them."""
    from transformers import AutoConfig

    for family in FAMILIES.split():
        AutoConfig.for_model(family, architectures=[family]).save_pretrained(tmp_path / family)
    engines = [(sys.executable, fork_server()), (sglang_python(), sglang_fork_server())]
    in_vllm, in_sglang = (
        json.loads(*run_module(*engine, "print_config_facts", tmp_path)) for engine in engines
    )
    for family in FAMILIES.split():
        assert in_sglang[family] == in_vllm[family]
