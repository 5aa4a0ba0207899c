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
from altkv.cli.models import Model, find_model
from altkv.cli.sides import parse_side
from models import greedy_tokens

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


def test_the_check_sees_one_wrong_byte_anywhere():
    cache, blocks = oracle.blank(oracle.spec(layout="BKHLND", tp=2), rank=1, num_blocks=3), [2, 0]
    slots, zeros = oracle.slots_of(cache.spec, blocks, range(8)), torch.zeros(2, 2, 8)
    values = torch.stack([pattern.layer_values(cache, layer, 6) for layer in range(2)])
    assert len(oracle.bits(values).unique()) == values.numel()
    for layer in range(2):
        altkv.write(cache, layer, *values[layer], slots[:6])
        altkv.write(cache, layer, zeros, zeros, slots[6:])
    assert pattern.wrong_bytes(cache, blocks, 6) == 0
    for position in range(0, len(cache.buffer), 31):
        cache.buffer[position] ^= 1
        assert pattern.wrong_bytes(cache, blocks, 6) == 1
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
        ("transfer --decode dtype=fp8", "dtype is bfloat16 at the source and fp8_e4m3"),
        ("transfer --tokens 0", "--tokens must be a whole number from 1"),
        ("transfer --tokens 16000000 --device cpu", "use fewer --tokens"),
        ("transfer --decode tp=128", "129 processes"),
        ("transfer --model /no/such/model", "is not a preset"),
        ("generate qwen3-0.6b --decode layout=LKBNHD", "vLLM has no layout LKBNHD"),
        ("generate qwen3-0.6b --decode tp=24", "does not divide the model's 16 attention heads"),
        ("generate qwen3-0.6b --prefill dtype=fp32", "dtype is float32 at the source"),
        ("generate qwen3-0.6b --prompt=", "--prompt is empty"),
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


@pytest.mark.parametrize(
    ("config", "geometry"),
    [
        (CONFIG, (3, 12, 12, 40, "float16")),
        (CONFIG | {"num_key_value_heads": 2, "head_dim": 128}, (3, 12, 2, 128, "float16")),
        (CONFIG | {"num_key_value_heads": None, "head_dim": None}, (3, 12, 12, 40, "float16")),
        ({"n_layer": 6, "n_head": 12, "n_embd": 768}, (6, 12, 12, 64, "float32")),
        (
            {"text_config": CONFIG | {"dtype": None}, "dtype": "bfloat16"},
            (3, 12, 12, 40, "bfloat16"),
        ),
    ],
)
def test_model_configs(tmp_path, config, geometry):
    (file := tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert find_model(str(file)) == find_model(str(tmp_path)) == Model(str(tmp_path), *geometry)


@pytest.mark.parametrize(
    ("text", "match"),
    [
        (None, "cannot read .*config.json"),
        ("{", "not a JSON model config"),
        ("[]", "a JSON object"),
        ("{}", "no num_attention_heads or n_head"),
        (json.dumps(CONFIG | {"hidden_size": "big"}), "hidden_size must be a whole number"),
        (json.dumps(CONFIG | {"kv_lora_rank": 512}), "has kv_lora_rank"),
        (json.dumps(CONFIG | {"layer_types": ["sliding_attention"]}), "has sliding_attention"),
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
