"""`engine=sglang` in a side: its cache, its commands, and what is refused. No SGLang is needed."""

import json
import shlex
import sys

import pytest

from altkv import AltKVError
from altkv.deploy.models import find_model
from altkv.deploy.plan import find_problems
from altkv.deploy.sides import parse_side
from altkv.doctor.sglang import check_sglang
from altkv.harness.sglang_engine import PYTHON_VARIABLE, find_sglang_python


def side(text, model="llama-3-8b"):
    return parse_side("decode", text, find_model(model))


@pytest.mark.parametrize("text", ["engine=sglang", "Engine=SGLang layout=NHD page_size=1"])
def test_its_defaults_are_sglangs(text):
    assert str(side(text)) == "tp=1,layout=LKBNHD,block=1,dtype=bfloat16,engine=sglang"
    assert side(str(side(text))) == side(text)


def test_vllm_is_the_default():
    assert side("engine=vllm") == side("")
    with pytest.raises(AltKVError, match=r"unknown engine 'sglnag'.*Did you mean sglang"):
        side("engine=sglnag")


def test_plan_prints_each_engines_command(run_here):
    decode = "engine=sglang,tp=4,block=64,dtype=fp8,backend=triton"
    arguments = ["plan", "--model", "llama-3-8b", "--prefill", "tp=2", "--decode", decode]
    result = json.loads(run_here(*arguments, "--json")[1])
    assert "vllm serve" in result["serve"]["prefill"]["command"]
    assert " ".join(shlex.split(result["serve"]["decode"]["command"].replace("\\\n", ""))) == (
        "ALTKV_BACKEND=triton SGLANG_HOST_IP=127.0.0.1 CUDA_VISIBLE_DEVICES=2,3,4,5 sglang serve "
        "--model-path meta-llama/Meta-Llama-3-8B --host 127.0.0.1 --port 8200 --tp-size 4 "
        "--page-size 64 --dtype bfloat16 --kv-cache-dtype fp8_e4m3 --disaggregation-mode decode "
        "--disaggregation-transfer-backend altkv"
    )
    assert result["nixl_connector"]["accepted"] is False
    assert "\nvllm-router " in run_here(*arguments)[1]
    assert "sglang_router" in run_here(*arguments, "--prefill", "engine=sglang")[1]


@pytest.mark.parametrize(
    ("model", "text", "problem"),
    [
        ("llama-3-8b", "layout=HND", "layout is LKBNHD, not LBHNC"),
        ("llama-3-8b", "pp=2", "pp=2 in SGLang"),
        ("llama-3-8b", "tp=16,dcp=2", "dcp=2 in SGLang"),
        ("llama-3-8b", "tp=64", "does not divide"),
        ("llama-3-8b", "block=8,kernel_block=4", "does not split its pages"),
        ("llama-3-8b", "dtype=int8_per_token_head", "no SGLang pool of int8_per_token_head"),
        ("llama-3-8b", "dtype=fp32", "do not run a model in float32"),
        ("nemotron-h-8b", "conv=ND", "conv state is DN"),
    ],
)
def test_what_sglang_cannot_be_told_gets_no_command(model, text, problem):
    (found,) = find_problems(side(f"engine=sglang,{text}", model), "cuda")
    assert problem in found


@pytest.mark.parametrize("model", ["llama-3-8b", "gemma-3-27b", "deepseek-v3", "nemotron-h-8b"])
def test_heads_windows_latents_and_states_can_start(model):
    assert not find_problems(side("engine=sglang,tp=2,block=3", model), "cuda")


def test_recurrent_state_is_given_the_dtypes_that_plan_counts(run_here):
    sides = ["--model", "nemotron-h-8b", "--decode", "engine=sglang,dtype=fp16"]
    serve = json.loads(run_here("plan", *sides, "--device", "cpu", "--json")[1])["serve"]
    words = serve["decode"]["command"].split()
    assert {"SGLANG_MAMBA_CONV_DTYPE=float16", "SGLANG_MAMBA_SSM_DTYPE=float32"} <= set(words)
    assert "--max-mamba-cache-size" in words


@pytest.mark.slow
def test_transfer_fills_sglangs_pool(run_here):
    sides = ["--decode", "engine=sglang,block=3", "--tokens", "20", "--device", "cpu"]
    assert json.loads(run_here("transfer", *sides, "--json")[1])["exact"]


def test_a_missing_sglang_is_reported_before_any_engine_starts(run_here, monkeypatch, tmp_path):
    monkeypatch.delenv(PYTHON_VARIABLE, raising=False)
    monkeypatch.setattr(sys, "prefix", str(tmp_path / ".venv"))
    assert check_sglang("cpu").status == "absent"
    generate = ["generate", "qwen3-0.6b", "--device", "cpu", "--decode", "engine=sglang"]
    for arguments, message in [
        (generate, "run `make sglang`"),
        ([*generate, "--sglang-python", str(tmp_path)], "which is no program"),
        ([*generate, "--sglang-python", sys.executable], "does not load SGLang"),
        (["bench", "first-token", "--engine", "sglang"], "run `make sglang`"),
        (["bench", "handover", "--engine", "sglang"], "leave --engine out"),
    ]:
        status, _, errors = run_here(*arguments)
        assert (status, message in " ".join(errors.split())) == (2, True), errors

    (python := tmp_path / ".venv-sglang/bin/python").parent.mkdir(parents=True)
    python.touch()
    assert find_sglang_python() == str(python)


def test_doctor_reports_a_python_without_sglang_and_another_series(monkeypatch, tmp_path):
    monkeypatch.setenv(PYTHON_VARIABLE, sys.executable)
    with pytest.raises(AltKVError, match=r"does not load SGLang: .*No package metadata"):
        check_sglang("cpu")
    (info := tmp_path / "sglang-0.5.23.dist-info").mkdir()
    (info / "METADATA").write_text("Name: sglang\nVersion: 0.5.23\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(AltKVError, match=r"this is 0\.5\.23"):
        check_sglang("cpu")
