"""Sides, model names and configs as people give them."""

import json
import re
import subprocess
import sys

import pytest

import altkv
from altkv.deploy import models
from altkv.deploy.configs import Attention, Model, Recurrent
from altkv.deploy.models import PRESETS, find_model
from altkv.deploy.sides import parse_side
from models import MODELS

CONFIG = {"num_hidden_layers": 3, "num_attention_heads": 12, "hidden_size": 480, "dtype": "float16"}
LLAMA = PRESETS["llama-3-8b"]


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
        (
            CONFIG
            | {"num_key_value_heads": 1, "sliding_window": 9, "swa_num_key_value_heads": 2}
            | {"hybrid_layer_pattern": [0, 1, 1]},
            (12, "float16", (Attention(1, 40), *[Attention(2, 40, None, 9)] * 2)),
        ),
        (
            CONFIG | {"hidden_size": 480.0, "Num_Key_Value_Heads": " 2"},
            alike(3, 12, "float16", 2, 40),
        ),
        (CONFIG | {"n_head": 12, "head_dim": "", "dtype": "FP16"}, alike(3, 12, "float16", 12, 40)),
        (CONFIG | {"multi_query": "false"}, alike(3, 12, "float16", 12, 40)),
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
        pytest.param("[" * 100_000, "not a JSON model config", id="deep"),
        ('{"n_head": 2, "n_head": 4}', "'n_head' is both 2 and 4"),
        (json.dumps(CONFIG | {"n_head": 6}), "num_attention_heads is 12 but n_head is 6"),
        (json.dumps(CONFIG | {"num_key_value_head": 2}), "Did you mean num_key_value_heads"),
        (json.dumps(CONFIG | {"headdim": 2}), "'headdim'. Did you mean head_dim"),
        ('{"num_atention_heads": 2}', "is 'num_atention_heads' misspelt"),
        (json.dumps(CONFIG | {"num_key_value_heads": 5}), "=5 must divide .* mean 4 or 6"),
        (json.dumps(CONFIG | {"hidden_size": 100}), "do not divide hidden_size=100"),
        (json.dumps(CONFIG | {"layer_types": ["attention"]}), "is 3, but it lists the types of 1"),
        (json.dumps(CONFIG | {"num_hidden_layers": 10**6}), "from 1 to 4096, not 1000000"),
        (json.dumps(CONFIG | {"dtype": "bflaot16"}), "Did you mean bfloat16"),
        (json.dumps(CONFIG | {"index_head_dim": 128}), "has index_head_dim"),
        (json.dumps(CONFIG | {"layer_types": ["conv"]}), "layers of type 'conv'"),
    ],
)
def test_bad_model_configs(tmp_path, text, match):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(altkv.AltKVError, match=match):
        find_model(str(tmp_path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["lf", "crlf"])
def test_a_config_as_any_editor_saves_it(tmp_path, encoding, newline):
    text = json.dumps(CONFIG | {"_name_or_path": "modèle"}, indent=2, ensure_ascii=False)
    (tmp_path / "config.json").write_text(text, encoding=encoding, newline=newline)
    assert find_model(str(tmp_path))[1:] == alike(3, 12, "float16", 12, 40)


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
    assert find_model("Llama3-8B") == Model(str(folder), *alike(3, 12, "float16", 12, 40))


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
