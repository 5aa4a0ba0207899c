"""The `altkv` command, run as users run it."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

import altkv
import oracle
from altkv.cli import main, pattern, transfer
from altkv.cli.configs import Attention, Model, Recurrent
from altkv.cli.models import PRESETS, find_model
from altkv.cli.sides import parse_side
from altkv.groups import sections_of
from models import MODELS, greedy_tokens

ALTKV = [sys.executable, "-m", "altkv"]
CONFIG = {"num_hidden_layers": 3, "num_attention_heads": 12, "hidden_size": 480, "dtype": "float16"}


def run_json(*arguments):
    return json.loads(subprocess.check_output([*ALTKV, *arguments, "--json"]))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return tmp_path


@pytest.fixture
def run_here(monkeypatch, capsys):
    """Run the command in this process, and give its exit status and output."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["altkv", *arguments])
        monkeypatch.setattr(signal, "signal", lambda *args: None)
        with pytest.raises(SystemExit) as stopped:
            main.main()
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.mark.slow
def test_transfer_with_no_arguments():
    assert "every byte is exact" in subprocess.check_output([*ALTKV, "transfer"], text=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefill", "decode", "token_bytes"),
    [
        ("tp=3,layout=LKBNHD,block=5", "tp=4,layout=NHD,block=64", 5760),
        ("dtype=fp8,backend=triton", "tp=2,layout=BHLNC,dtype=fp8,backend=pallas", 2880),
        ("backend=pallas", "layout=NHD,block=64", 5760),
    ],
)
def test_transfer_between_processes(folder, device, prefill, decode, token_bytes):
    sides = ["--prefill", prefill, "--decode", decode, "--device", device]
    result = run_json("transfer", "--model", folder, "--tokens", "301", *sides)
    assert result["exact"] is True
    assert result["bytes_transferred"] == 301 * token_bytes
    assert result["staging_bytes"] == {"cpu": 32, "cuda": 512}[device] << 20
    assert result["seconds"] > 0


@pytest.mark.gpu
def test_transfer_of_llama_3_8b():
    sides = ["--prefill", "tp=1,layout=HND", "--decode", "tp=2,layout=NHD,block=64"]
    result = run_json("transfer", "--model", "llama-3-8b", "--tokens", "8192", *sides)
    assert (result["exact"], result["bytes_transferred"]) == (True, 1 << 30)
    assert result["hardware"] == torch.cuda.get_device_name()


# Both sides differ in every respect that applies: (prefill, decode, bytes of 8,192 tokens).
DIFFERING = {
    "llama-3-8b": (
        "tp=2,dcp=2,interleave=3,layout=rocm,block=96,kernel_block=16",
        "pp=3,layout=NHD,block=40,kernel_block=8,dtype=fp8",
        1 << 29,
    ),
    "llama-3-70b": (
        "pp=3,layout=tpu,block=32,dtype=e5m2",
        "tp=2,dcp=2,layout=rocm-shuffle,block=64,kernel_block=16,dtype=fp16",
        80 << 24,
    ),
    "qwen3-0.6b": (
        "tp=2,layout=BLNHC,block=5,dtype=e4m3",
        "tp=2,dcp=2,interleave=16,pp=2,layout=LKHBND,block=32,kernel_block=8,dtype=e5m2",
        28 << 24,
    ),
    "gemma-3-27b": (
        "pp=2,layout=NHD,block=64,kernel_block=16",
        "tp=4,dcp=2,interleave=4,layout=LKBHND,block=12,dtype=fp8",
        (10 * 8192 + 52 * 1024) << 12,
    ),
    "deepseek-v3": (
        "tp=2,pp=2,layout=BLND,block=64,kernel_block=32",
        "tp=3,dcp=3,interleave=2,dtype=fp8",
        61 * 576 * 8192,
    ),
    "nemotron-h-8b": (
        "tp=2,conv=DN,layout=NHD,block=528,kernel_block=16,dtype=fp16",
        "tp=2,dcp=2,pp=2,block=1056,kernel_block=32,dtype=fp8",
        (4 << 24) + 24 * (3 * 10240 * 2 + (4 << 20)),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_between_sides_that_differ_in_everything(preset, device):
    prefill, decode, nbytes = DIFFERING[preset]
    sides = [
        parse_side(*side, PRESETS[preset]) for side in [("prefill", prefill), ("decode", decode)]
    ]
    assert altkv.plan_transfer(sides[0].spec, sides[1].spec, range(8192)).nbytes == nbytes
    result = transfer.run_transfer(*sides, 8192 if device == "cuda" else 37, device, print)
    assert (result.exact, result.wrong_bytes) == (True, 0)


@pytest.mark.parametrize("layout", ["BKHLND", "rocm-shuffle", "tpu"])
def test_the_check_sees_one_wrong_byte_anywhere(layout):
    spec = oracle.spec(layout=layout, tp=2, layers=1, window=6)
    cache, blocks = oracle.blank(spec, rank=1, num_blocks=4), [3, 2, 0]
    expected = pattern.Pattern(*sections_of(spec) * 2, 10, cache.device)
    slots, zeros = oracle.slots_of(spec, blocks, range(12)), torch.zeros(2, 2, 8)
    values = torch.stack(expected.sent(1, "0"))
    assert len(oracle.bits(values).unique()) == values.numel()
    altkv.write(cache, 0, *values[:, 4:], slots[4:10])
    altkv.write(cache, 0, zeros, zeros, slots[10:])

    def wrong_bytes():
        return expected.wrong_bytes(1, "0", next(pattern.paged_layers(cache)), blocks)

    assert wrong_bytes() == 0
    for position in range(0, len(cache.buffer), len(cache.buffer) // 97):
        cache.buffer[position] ^= 1
        assert wrong_bytes() == 1
        cache.buffer[position] ^= 1


def test_a_mismatch_exits_with_1(run_here, monkeypatch):
    result = transfer.Result(False, 3, 1.0, 10, 1 << 20, "CPU")
    monkeypatch.setattr(transfer, "run_transfer", lambda *args: result)
    status, out, _ = run_here("transfer")
    assert status == 1
    assert "WRONG: 3 bytes differ" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("transfer --decode tp=3", "--decode: tp=3 does not fit 8 KV heads: use one of 1, 2, 4, 8"),
        ("transfer --prefill layout=[bold]", "--prefill: unknown layout '[bold]'"),
        ("transfer --prefill tp=two", "tp must be a whole number, not 'two'"),
        ("transfer --prefill tp", "cannot read 'tp'"),
        ("transfer --prefill heads=2", "with the keys tp, layout, block, dtype, backend"),
        ("transfer --prefill tp=1,tp=2", "tp is given twice"),
        ("transfer --prefill backend=cuda", "unknown backend 'cuda'"),
        ("transfer --decode dtype=int8_per_token_head", "moves only to its like"),
        ("transfer --decode tp=2,dcp=3", "dcp=3 must divide tp=2"),
        ("transfer --decode pp=29", "pp must be a whole number from 1 to 28"),
        ("transfer --decode kernel_block=5", "kernel_block=5 must divide the block size, 16"),
        ("transfer --decode conv=NN", "conv must be ND or DN"),
        ("transfer --tokens 0", "--tokens must be a whole number from 1"),
        ("transfer --tokens 16000000 --device cpu", "use fewer --tokens"),
        ("transfer --decode tp=128", "129 processes"),
        ("transfer --model ~nobody-at-all/x", "is not a preset"),
        ("transfer --model /no/such/model", "is not a preset"),
        ("generate qwen3-0.6b --decode layout=LKBNHD", "vLLM has no layout LKBNHD"),
        ("generate qwen3-0.6b --decode tp=24", "does not divide the model's 16 attention heads"),
        ("generate qwen3-0.6b --prompt=", "--prompt is empty"),
        ("bench write --case nothing", "no case has 'nothing' in its name"),
        ("bench write --plot /no/such/folder/a.png", "in a folder that exists"),
        ("check --backend cuda", "unknown backend 'cuda'"),
        ("check --backend torch --kernel a:b", "only one of"),
        ("check --cases 0", "cases must be a whole number from 1"),
        ("check --dtype int4", "unknown dtype 'int4'"),
        ("check --layout XYZ", "unknown layout 'XYZ'"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(run_here, arguments, message):
    status, out, err = run_here(*arguments.split(), "--json")
    assert (status, out) == (2, "")
    assert message in err.splitlines()[-1]
    assert "Traceback" not in err


def test_side_defaults_and_spellings():
    model = find_model("Llama-3-8B")
    assert str(parse_side("decode", "", model)) == "tp=1,layout=LBHNC,block=16,dtype=bfloat16"
    assert parse_side(
        "decode", " TP=2, layout=nhd ,block_size=64,dtype=FP16,", model
    ) == parse_side("decode", "tp=2,layout=LBNHC,block=64,dtype=float16", model)


def alike(count, heads, dtype, *geometry):
    return heads, dtype, (Attention(*geometry),) * count


BF16 = {"torch_dtype": "bfloat16"}
GEMMA = {"model_type": "gemma3_text", "num_hidden_layers": 62, "sliding_window": 1024}
GEMMA |= {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128}
DEEPSEEK = {"num_hidden_layers": 61, "num_attention_heads": 128, "num_key_value_heads": 128}
DEEPSEEK |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "v_head_dim": 128, "hidden_size": 7168}
NEMOTRON = {"model_type": "nemotron_h", "num_attention_heads": 32, "num_key_value_heads": 8}
NEMOTRON |= {"hybrid_override_pattern": "M-M-M-M*" + "-M-M-M-M-M*" * 3 + "-M-M-M-M-M-"}
NEMOTRON |= {"attention_head_dim": 128, "mamba_num_heads": 128, "mamba_head_dim": 64}
NEMOTRON |= {"n_groups": 8, "ssm_state_size": 128, "conv_kernel": 4, "sliding_window": None}


@pytest.mark.parametrize(
    ("config", "geometry"),
    [
        (CONFIG, alike(3, 12, "float16", 12, 40)),
        (CONFIG | {"num_key_value_heads": 2, "head_dim": 128}, alike(3, 12, "float16", 2, 128)),
        (CONFIG | {"num_key_value_heads": None, "head_dim": None}, alike(3, 12, "float16", 12, 40)),
        ({"n_layer": 6, "n_head": 12, "n_embd": 768}, alike(6, 12, "float32", 12, 64)),
        ({"text_config": CONFIG | {"dtype": None}} | BF16, alike(3, 12, "bfloat16", 12, 40)),
        (CONFIG | {"sliding_window": 9}, alike(3, 12, "float16", 12, 40, None, 9)),
        (
            CONFIG | {"sliding_window": 9, "use_sliding_window": False},
            alike(3, 12, "float16", 12, 40),
        ),
        ({"text_config": GEMMA, "model_type": "gemma3"} | BF16, PRESETS["gemma-3-27b"][1:]),
        (
            CONFIG | {"per_layer_config": {"00": {"head_dim": 8}}},
            (12, "float16", (Attention(12, 8), Attention(12, 40), Attention(12, 40))),
        ),
        (DEEPSEEK | BF16, PRESETS["deepseek-v3"][1:]),
        (NEMOTRON | BF16, PRESETS["nemotron-h-8b"][1:]),
    ],
)
def test_model_configs(tmp_path, config, geometry):
    (file := tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert find_model(str(file)) == find_model(str(tmp_path)) == Model(str(tmp_path), *geometry)


LOCAL, GLOBAL = Attention(4, 32, window=32), Attention(1, 96)
MAMBA = Recurrent(((8, 32), (2, 32), (2, 32)), 3, 8, 32 * 32, "float32")
DELTA = Recurrent(((2, 32), (2, 32), (4, 64)), 3, 4, 64 * 32, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("gemma4", (LOCAL, GLOBAL, LOCAL, GLOBAL, None, None)),
        ("mla", (Attention(1, 576, 0),) * 3),
        ("mamba", (MAMBA, Attention(2, 64), MAMBA, None, MAMBA, Attention(2, 64))),
        ("delta-net", (DELTA, DELTA, DELTA, Attention(2, 64))),
    ],
)
def test_configs_as_transformers_saves_them(tmp_path, name, layers):
    from transformers import AutoConfig

    kind, settings = MODELS[name]
    AutoConfig.for_model(kind, **settings).save_pretrained(tmp_path)
    assert find_model(str(tmp_path)).layers == layers


@pytest.mark.parametrize(
    ("text", "match"),
    [
        (None, "cannot read .*config.json"),
        ("{", "not a JSON model config"),
        ("[]", "a JSON object"),
        ("{}", "no num_attention_heads or n_head"),
        (json.dumps(CONFIG | {"hidden_size": "big"}), "hidden_size must be a whole number"),
        (json.dumps(CONFIG | {"index_head_dim": 128}), "has index_head_dim"),
        (json.dumps(CONFIG | {"layer_types": ["conv"]}), "layers of type 'conv'"),
    ],
)
def test_bad_model_configs(tmp_path, text, match):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(altkv.AltKVError, match=match):
        find_model(str(tmp_path))


@pytest.mark.slow
def test_generate_matches_transformers():
    model, prompt = "HuggingFaceTB/SmolLM2-135M-Instruct", "The capital of France is"
    sides = ["--prefill", "layout=BLHNC,block=4,dtype=fp32,backend=triton"]
    sides += ["--decode", "layout=LHBNC,block=3,dtype=fp32,backend=pallas"]
    result = run_json("generate", model, "--prompt", prompt, *sides, "--device", "cpu")
    prompt_ids, expected = greedy_tokens(model, prompt, 16)
    assert result["token_ids"] == expected
    assert result["bytes_transferred"] == len(prompt_ids) * 30 * 2 * 3 * 64 * 4


def descendants(process, count):
    """Wait until `process` has started `count` others."""
    while len(found := psutil.Process(process.pid).children(recursive=True)) < count:
        assert process.poll() is None
        time.sleep(0.02)
    return found


def assert_all_end(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    for _ in range(300):
        if not (left := list(filter(running, processes))):
            return
        time.sleep(0.1)
    for process in left:
        process.kill()
    raise AssertionError(f"left behind: {left}")


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "crash"])
@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        (["transfer", "--tokens", "8000"], 4),  # the fork server, its tracker and two ranks
        (["generate"], 5),  # two leashes and two servers, which have begun to start their own
    ],
    ids=["transfer", "generate"],
)
def test_no_process_is_left_behind(arguments, count, how):
    command = [*ALTKV, *arguments, "--device", "cpu"]
    with subprocess.Popen(command, start_new_session=True, stderr=subprocess.PIPE) as process:
        started = descendants(process, count)
        if how == signal.SIGINT:
            os.killpg(process.pid, how)  # as a terminal does
        else:
            process.kill()
        assert_all_end(started)
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode == (130 if how == signal.SIGINT else -how)


@pytest.mark.slow
def test_a_rank_that_dies_fails_the_transfer():
    command = [*ALTKV, "transfer", "--tokens", "8000", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        started = descendants(process, 4)
        next(p for p in started if p.ppid() != process.pid).kill()
        assert "rank 0 died" in process.stderr.read()
    assert process.returncode == 1
    assert_all_end(started)
