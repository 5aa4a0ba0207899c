"""The `vllm serve` commands that `altkv plan` prints."""

import contextlib
import shlex

import pytest
from family_configs import config_of

from altkv.core.chunks import STAGING_BYTES
from altkv.deploy.configs import Attention, Model, read_config
from altkv.deploy.models import PRESETS, find_model
from altkv.deploy.plan import run_plan
from altkv.deploy.sides import parse_sides
from altkv.harness.engine import Engine, stop_all, wait_until_ready
from altkv.harness.model import save_seeded
from altkv.harness.router import hand_over
from models import MODELS


def words_of(command):
    return shlex.split(command.replace("\\\n", ""))


def decode_of(model, side="", device="cuda", tokens=1):
    return run_plan(parse_sides(model, [side], [side]), tokens, device).serve["decode"]


def test_the_commands_give_each_side_its_flags_and_gpus():
    sides = parse_sides(
        PRESETS["deepseek-v3"], ["tp=2,pp=2,layout=LHBNC"], ["dcp=2,block=64,dtype=fp8"]
    )
    prefill, decode = (
        " ".join(words_of(serve.command)) for serve in run_plan(sides, 1, "cuda").serve.values()
    )
    assert prefill == (
        "VLLM_KV_CACHE_LAYOUT=LHBNC CUDA_VISIBLE_DEVICES=0,1,2,3 "
        "vllm serve deepseek-ai/DeepSeek-V3 --host 127.0.0.1 --port 8100 "
        "--tensor-parallel-size 2 --pipeline-parallel-size 2 --block-size 16 --dtype bfloat16 "
        "--attention-backend CUSTOM "
        '--kv-transfer-config {"kv_connector": "AltKVConnector", "kv_role": "kv_producer", '
        '"kv_connector_extra_config": {"transfer_mode": "push"}} '
        "--no-enable-extensible-kv-cache"
    )
    for part in ("DEVICES=4,5 ", "context-parallel-size 2", "dtype fp8_e4m3", "kv_consumer"):
        assert part in decode


def test_tokens_too_large_for_the_default_staging():
    wide = Model("m", 12, "float32", (Attention(12, 65536),) * 2)
    plan = run_plan(parse_sides(wide, [""], [""]), 9, "cpu")
    assert plan.staging_bytes > STAGING_BYTES["cpu"]
    assert all(f'"staging_bytes": {plan.staging_bytes}' in s.command for s in plan.serve.values())


LLAMA = PRESETS["llama-3-8b"]
FP8_CHECKPOINT = LLAMA._replace(quantised_cache="fp8_e4m3")


@pytest.mark.parametrize(
    ("model", "side", "device", "tokens", "flags"),
    [
        (FP8_CHECKPOINT, "", "cuda", 1, "--dtype bfloat16 --kv-cache-dtype fp8_e4m3"),
        (FP8_CHECKPOINT, "dtype=bf16", "cuda", 1, "--dtype bfloat16 --kv-cache-dtype bfloat16"),
        (read_config("m", config_of("nemotron-nas")), "", "cuda", 1, "--trust-remote-code"),
        (read_config("m", config_of("nemotron-nas")), "tp=2,pp=7", "cuda", 1, "parallel-size 7"),
        (LLAMA, "", "cpu", 1000, "--max-model-len 2024"),
        (LLAMA, "", "cpu", 8000, "--max-model-len auto"),  # a longer one would be refused
        (PRESETS["nemotron-h-8b"], "", "cpu", 1, "--mamba-ssm-cache-dtype float32"),
        (PRESETS["gemma-3-27b"], "", "cpu", 1, "--language-model-only"),
    ],
)
def test_the_flags_that_a_model_needs(model, side, device, tokens, flags):
    assert flags in " ".join(words_of(decode_of(model, side, device, tokens).command))


@pytest.mark.parametrize(
    ("model_type", "side"),
    [("gpt_oss", ""), ("llama4", ""), ("kimi_linear", ""), ("deepseek_v32", "dtype=fp8")],
)
def test_what_the_engine_tests_run_on_the_cpu_has_a_command_for_it(model_type, side):
    assert decode_of(read_config("m", config_of(model_type)), side, "cpu").problems == []


def test_a_cache_on_the_cpu_holds_the_longest_request():
    words = words_of(decode_of(LLAMA, device="cpu", tokens=7000).command)
    length = int(words[words.index("--max-model-len") + 1])
    assert int(words[words.index("--kv-cache-memory-bytes") + 1]) > length * 131_072


@pytest.mark.parametrize(
    ("model_type", "side", "device", "problem"),
    [
        ("deepseek_v4", "", "cpu", "has compressed attention"),
        ("deepseek_v32", "dtype=fp8_e4m3", "cpu", "MLA latent in fp8_e4m3"),
        ("gemma2", "", "cpu", "has a soft cap"),
        ("olmo_hybrid", "", "cpu", "negative eigenvalues"),
        ("bloom", "", "cpu", "has ALiBi"),
        ("deepseek_v3", "dtype=fp8", "cpu", "MLA latent in fp8_e4m3"),
        ("gemma3", "dtype=fp16", "cuda", "does not run this model in float16"),
        ("deepseek_v32", "block=16", "cuda", "use block=64"),
        ("deepseek_v32", "layout=LHBNC", "cuda", "cannot read LHBNC"),
        ("deepseek_v4", "dtype=bf16", "cuda", "use fp8_ds_mla_v4"),
        ("deepseek_v4", "layout=HND", "cuda", "use BLHNC, BLNHC"),
        ("deepseek_v3", "dtype=fp8_ds_mla", "cuda", "only for sparse attention"),
        ("deepseek_v3", "dtype=nvfp4", "cuda", "cannot keep an MLA latent in nvfp4"),
        ("llama4", "tp=16,dcp=2", "cuda", "no DCP for sliding windows or chunks"),
    ],
)
def test_a_side_that_would_not_start_has_no_command(model_type, side, device, problem):
    serve = decode_of(read_config("m", config_of(model_type)), side, device)
    assert serve.command is None
    assert any(problem in given for given in serve.problems)


@pytest.mark.slow
def test_the_commands_for_the_cpu_start_a_model_with_a_long_context(tmp_path):
    kind, settings = MODELS["llama"]  # 4 KiB a token, so that its context is 1 GiB
    folder = save_seeded(kind, settings | {"max_position_embeddings": 1 << 18}, tmp_path / "model")
    plan = run_plan(parse_sides(find_model(folder), [], ["layout=NHD,block=32"]), 40, "cpu")
    engines = []
    with contextlib.ExitStack() as stack:
        stack.callback(stop_all, engines)
        for role, serve in plan.serve.items():
            words = words_of(serve.command)
            start = words.index("vllm")
            env = dict(word.split("=") for word in words[:start])
            _, _, name, *arguments = words[start:]  # a free port follows, and overrides its own
            engines.append(Engine(role, name, arguments, env, tmp_path / f"{role}.log"))
        wait_until_ready(engines, lambda message: None)
        response = hand_over(*engines, prompt=list(range(40)), max_tokens=2)
    assert response["kv_transfer_params"]["bytes_transferred"] == plan.bytes_transferred
