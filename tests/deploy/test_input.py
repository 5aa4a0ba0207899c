"""Sides, model names and files as people give them."""

import json
import re
import subprocess
import sys

import pytest

import altkv
from altkv.deploy import models
from altkv.deploy.configs import Attention, Model
from altkv.deploy.models import PRESETS, find_model
from altkv.deploy.sides import parse_side

CONFIG = {"num_hidden_layers": 3, "num_attention_heads": 12, "hidden_size": 480, "dtype": "float16"}
LLAMA = PRESETS["llama-3-8b"]


def plain_model(folder):
    return Model(str(folder), 12, "float16", (Attention(12, 40),) * 3)


def test_side_defaults_and_spellings():
    model = find_model("Llama-3-8B")
    assert str(parse_side("decode", "", model)) == "tp=1,layout=LBHNC,block=16,dtype=bfloat16"
    assert parse_side(
        "decode", " TP=2, layout=nhd ,block_size=64,dtype=FP16,", model
    ) == parse_side("decode", "tp=2,layout=LBNHC,block=64,dtype=float16", model)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["lf", "crlf"])
def test_a_config_as_any_editor_saves_it(tmp_path, encoding, newline):
    text = json.dumps(CONFIG | {"_name_or_path": "modèle"}, indent=2, ensure_ascii=False)
    (tmp_path / "config.json").write_text(text, encoding=encoding, newline=newline)
    assert find_model(str(tmp_path)) == plain_model(tmp_path)


def test_weights_given_for_a_config_are_not_read(tmp_path):
    with (file := tmp_path / "model.safetensors").open("wb") as stream:
        stream.truncate(models.MAX_CONFIG_BYTES + 1)
    with pytest.raises(altkv.AltKVError, match=r"over 16 MiB: give the model's config\.json"):
        find_model(str(file))


@pytest.mark.parametrize(
    "text",
    [
        "TP=2,Layout=nhd,BLOCK=64,dtype=FP8",
        " tp = 2 , layout = NHD , block = 64 , dtype = fp8 , ",
        "tp=2 layout=NHD block=64 dtype=fp8",
        "tp: 2; layout: LBNHKD; block size: 64; dtype: torch.float8_e4m3fn",
        "tp=2,\u00a0layout=NHD\uff0cblock_size=64,dtype='e4m3'\r\n",
        "--tensor-parallel-size=2 --block-size=64 --kv-cache-dtype=fp8_e4m3 layout=LBNHC",
        "tp=2,layout=NHD,block=64,dtype=fp8-e4m3,TP=02,conv=SD",
    ],
)
def test_every_spelling_of_a_side_is_the_clean_one(text):
    clean = "tp=2,layout=LBNHC,block=64,dtype=fp8_e4m3"
    assert str(parse_side("decode", text, LLAMA)) == clean


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("dtype=auto", "dtype=bf16"),
        ("dtype=BFloat16", "dtype=bf16"),
        ("layout=ROCm_Shuffle", "layout=rocm-shuffle"),
        ("backend=Triton", "backend=triton"),
        ("conv=ds", "conv=DN"),
    ],
)
def test_spellings_of_values(text, clean):
    assert parse_side("decode", text, LLAMA) == parse_side("decode", clean, LLAMA)


@pytest.mark.parametrize(
    ("text", "named", "offered"),
    [
        ("layuot=NHD", "'layuot=NHD'", "layout"),
        ("pt=2", "'pt=2'", "tp"),
        ("tp2", "'tp2'", "tp=2"),
        ("blok_size=4", "'blok_size=4'", "block_size"),
        ("layout=HDN", "'HDN'", "HND or NHD"),
        ("layout=rcom", "'rcom'", "rocm"),
        ("dtype=bf61", "'bf61'", "bf16"),
        ("dtype=fp8_e5m3", "'fp8_e5m3'", "fp8_e4m3 or fp8_e5m2"),
        ("backend=trition", "'trition'", "triton"),
        ("tp=3", "tp=3", "2 or 4"),
        ("tp=12", "tp=12", "8 or 16"),
        ("tp=4,dcp=3", "dcp=3", "2 or 4"),
        ("kernel_block=5", "kernel_block=5", "4 or 8"),
        ("block=1k", "'1k'", "1000 or 1024"),
        ("dtype=int4", "'int4'", None),
        ("tp=2 4", "'4'", None),
        ("tp=", "'tp='", None),
        ("block=16,block_size=32", "16 and 32", None),
        ("block=2000000", "from 1 to 1048576, not 2000000", None),
    ],
)
def test_a_mistake_is_named_and_the_nearest_value_offered(text, named, offered):
    with pytest.raises(altkv.AltKVError, match=f"^--decode: .*{re.escape(named)}") as caught:
        parse_side("decode", text, LLAMA)
    assert re.findall(r"Did you mean (.*)\?$", str(caught.value)) == ([offered] if offered else [])


@pytest.mark.parametrize("name", ["Llama3-8B", " llama_3_8b ", "llama 3 8b", LLAMA.name.lower()])
def test_spellings_of_a_preset(name):
    assert find_model(name) is LLAMA


def test_a_misspelt_preset_is_not_looked_for_on_the_hub(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(altkv.AltKVError, match=r"'lama-3-8b' is not .* mean llama-3-8b\?"):
        find_model("lama-3-8b")


def test_a_folder_wins_over_a_loose_spelling_of_a_preset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "Llama3-8B").mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    assert find_model("Llama3-8B") == plain_model(folder)


def test_spellings_of_options(run_here):
    clean = run_here("plan", "--tokens", "8192", "--device", "cuda")
    assert clean[0] == 0
    assert run_here("Plan", "--Tokens", "8,192", "--device", "GPU") == clean


@pytest.mark.parametrize(
    "name",
    ["[red]a :smile: it's $(echo b) `c`; *", "a\x1b[31m\nb'\udcff"],
    ids=["markup", "control"],
)
def test_a_name_is_printed_as_text_and_quoted_in_commands(run_here, tmp_path, name):
    (folder := tmp_path / name).mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    status, out, _ = run_here("plan", "--model", str(folder))
    assert status == 0
    assert str(folder) in out if name.isprintable() else "\x1b" not in out and r"a\x1b[31m" in out
    pasted = out[out.index("# decode") : out.index("# a router")]
    heard = subprocess.check_output(["bash", "-c", 'vllm() { printf %s "$2"; }\n' + pasted])
    assert heard == bytes(folder)


@pytest.mark.parametrize(
    ("module", "arguments", "extra"),
    [
        ("matplotlib", ["plan", "--plot", "a.png"], "plots"),
        ("jax", ["transfer", "--decode", "backend=pallas"], "jax"),
    ],
)
def test_a_missing_extra_says_what_to_install(run_here, monkeypatch, module, arguments, extra):
    monkeypatch.setitem(sys.modules, module, None)
    status, _, err = run_here(*arguments)
    assert (status, f"pip install 'altkv[{extra}]'" in err) == (2, True)
