"""The `altkv` command, run as users run it."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
import typer

import altkv
from altkv.cli import main
from altkv.harness.ranks import transfer
from models import greedy_tokens

ALTKV = [sys.executable, "-m", "altkv"]
CONFIG = {"num_hidden_layers": 3, "num_attention_heads": 12, "hidden_size": 480, "dtype": "float16"}


def run_json(*arguments):
    return json.loads(subprocess.check_output([*ALTKV, *arguments, "--json"]))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return tmp_path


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
    plan = run_json("plan", "--model", folder, "--tokens", "301", *sides)
    for key in ("bytes_transferred", "staging_bytes"):
        assert plan[key] == result[key]


@pytest.mark.gpu
def test_transfer_of_llama_3_8b():
    sides = ["--prefill", "tp=1,layout=HND", "--decode", "tp=2,layout=NHD,block=64"]
    result = run_json("transfer", "--model", "llama-3-8b", "--tokens", "8192", *sides)
    assert (result["exact"], result["bytes_transferred"]) == (True, 1 << 30)
    assert result["hardware"] == torch.cuda.get_device_name()


def test_a_mismatch_exits_with_1(run_here, monkeypatch):
    result = transfer.TransferResult(False, 3, 1.0, 10, 1 << 20, "CPU")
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
        ("transfer --tokens 8k", "not '8k'. Did you mean 8000 or 8192?"),
        ("transfer --tokens 1e9", "--tokens must be a whole number, not '1e9'"),
        ("transfer --device cdua", "unknown --device 'cdua': use one of auto, cpu, cuda. Did you"),
        ("plan --tokens 16777217", "from 1 to 16777216, not 16777217"),
        ("plan --prefill tp=256 --decode tp=128", "32,768 pairs of ranks, and the limit is 16,384"),
        ("plan --decode dtype=int8_per_token_head", "moves only to its like"),
        ("plan --plot plan.bmp", "--plot needs a .png, .svg, .pdf file"),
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


@pytest.mark.slow
def test_generate_matches_transformers():
    model, prompt = "HuggingFaceTB/SmolLM2-135M-Instruct", "The capital of France is"
    sides = ["--prefill", "layout=BLHNC,block=4,dtype=fp32,backend=triton"]
    sides += ["--decode", "layout=LHBNC,block=3,dtype=fp32,backend=pallas"]
    result = run_json("generate", model, "--prompt", prompt, *sides, "--device", "cpu")
    prompt_ids, expected = greedy_tokens(model, prompt, 16)
    assert result["token_ids"] == expected
    assert result["bytes_transferred"] == len(prompt_ids) * 30 * 2 * 3 * 64 * 4


def test_the_version(run_here):
    assert run_here("--version")[:2] == (0, f"altkv {altkv.__version__}\n")


@pytest.mark.parametrize("name", typer.main.get_command(main.app).commands)
def test_each_command_has_an_example_that_parses(run_here, name):
    status, out, _ = run_here(name.upper(), "-h")
    example = shlex.split(re.search(r"Example: (.*?)\n\n", out, re.S)[1])
    assert (status, example[:2]) == (0, ["altkv", name])
    context = typer.main.get_command(main.app).commands[name].make_context(name, example[2:])
    assert any(context.params.values())


def descendants(process, count):
    """Wait until `process` has started `count` others."""
    while len(started := psutil.Process(process.pid).children(recursive=True)) < count:
        assert process.poll() is None
        time.sleep(0.02)
    return started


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


@pytest.fixture
def interruptible():
    """A shell's background job ignores SIGINT, and would hand that down to what a test starts."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def vllm_that_never_starts(tmp_path, monkeypatch):
    """In place of `vllm serve`: it starts a worker that it would leave behind, and waits."""
    folder = tmp_path / "vllm" / "entrypoints" / "cli"
    folder.mkdir(parents=True)
    (tmp_path / "vllm" / "__init__.py").touch()
    (folder / "main.py").write_text("import subprocess; subprocess.run(['sleep', '600'])")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


@pytest.mark.slow
@pytest.mark.usefixtures("interruptible", "vllm_that_never_starts")
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "crash"])
@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        (["transfer", "--tokens", "8000"], 4),  # the fork server, its tracker and two ranks
        (["generate", "qwen3-0.6b"], 6),  # two watchdogs, two servers and a worker of each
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
