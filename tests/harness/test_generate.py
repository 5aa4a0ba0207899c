"""What `altkv generate` tells vLLM, and what it refuses before starting an engine."""

import pytest

import altkv
from altkv.deploy.models import find_model
from altkv.deploy.sides import parse_side
from altkv.harness.generate import run_generate
from altkv.harness.small_engines import small_arguments, small_environment


def test_every_field_of_a_side_reaches_vllm():
    model = find_model("deepseek-v3")
    text = "tp=8,pp=3,dcp=2,interleave=4,block=64,kernel_block=16,layout=NHD,dtype=e4m3,conv=DN"
    side = parse_side("decode", text, model)
    arguments = " ".join(small_arguments(side, 100))
    assert arguments.startswith(
        "--tensor-parallel-size 8 --pipeline-parallel-size 3 --decode-context-parallel-size 2 "
        "--cp-kv-cache-interleave-size 4 --block-size 64 --dtype bfloat16 --kv-cache-dtype fp8_e4m3"
    )
    env = small_environment(side, None)
    names = "VLLM_KV_CACHE_LAYOUT", "ALTKV_KERNEL_BLOCK", "VLLM_SSM_CONV_STATE_LAYOUT"
    assert [env[name] for name in names] == ["LBNHC", "16", "DS"]


@pytest.mark.parametrize(
    ("name", "text", "match"),
    [
        ("qwen3-0.6b", "dcp=2", "needs tp=16 for dcp=2 on 8 KV heads"),
        ("gemma-3", "tp=32,dcp=2", "no DCP for sliding windows"),
        ("deepseek-v3", "dcp=2,interleave=3", "interleave=3 to divide block=16"),
        ("deepseek-v3", "dtype=fp8_ds_mla", "only for sparse attention"),
        ("qwen3-0.6b", "kernel_block=8,layout=BLHNC", "cannot split the blocks of layout BLHNC"),
        ("qwen3-0.6b", "dtype=int8_per_token_head", "only vLLM's TRITON_ATTN writes"),
    ],
)
def test_what_vllm_cannot_be_told_is_refused(name, text, match):
    model = find_model(name)
    sides = parse_side("prefill", text, model), parse_side("decode", text, model)
    with pytest.raises(altkv.AltKVError, match=f"--prefill: .*{match}"):
        run_generate(model, sides, prompt="a", max_tokens=1, device="cpu", progress=print)
