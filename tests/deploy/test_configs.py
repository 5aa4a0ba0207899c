"""Configs: what is accepted is what vLLM allocates, and the rest is refused by a key's name."""

import copy
import json

import pytest
from family_configs import ALTERNATING, CHANGES, MODEL_TYPES, MODELOPT, SIZES, config_of
from hypothesis import given
from hypothesis import strategies as st

import altkv
from altkv.deploy.configs import Attention, Recurrent, read_config
from altkv.deploy.configs.families import FAMILIES
from altkv.deploy.models import PRESETS, find_model
from altkv.deploy.plan import run_plan
from altkv.deploy.sides import parse_sides
from models import MODELS

CONFIG = {"num_hidden_layers": 3, "num_attention_heads": 12, "hidden_size": 480, "dtype": "float16"}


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
        ({"n_layer": 6, "n_head": 12, "n_embd": 768}, alike(6, 12, "bfloat16", 12, 64)),
        ({"text_config": CONFIG | {"dtype": None}} | BF16, alike(3, 12, "bfloat16", 12, 40)),
        (CONFIG | {"sliding_window": 9}, alike(3, 12, "float16", 12, 40, None, 9)),
        (
            CONFIG | {"sliding_window": 9, "use_sliding_window": False},
            alike(3, 12, "float16", 12, 40),
        ),
        ({"text_config": GEMMA, "model_type": "gemma3"} | BF16, PRESETS["gemma-3-27b"][1:4]),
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
        (DEEPSEEK | BF16, PRESETS["deepseek-v3"][1:4]),
        (NEMOTRON | BF16, PRESETS["nemotron-h-8b"][1:4]),
    ],
)
def test_model_configs(tmp_path, config, geometry):
    (file := tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert find_model(str(file)) == find_model(str(tmp_path))
    assert find_model(str(file))[:4] == (str(tmp_path), *geometry)


LOCAL, GLOBAL = Attention(4, 32, window=32), Attention(1, 96)
MAMBA = Recurrent(((8, 32), (2, 32), (2, 32)), 3, 8, 32 * 32, "float32")
DELTA = Recurrent(((2, 32), (2, 32), (4, 64)), 3, 4, 64 * 32, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("gemma4", (LOCAL, GLOBAL, LOCAL, GLOBAL, None, None)),
        ("mimo", (Attention(1, 48, 32), *[Attention(2, 48, 32, window=31)] * 2)),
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
    assert find_model(str(tmp_path)).needs.gpu_for is None  # the engine tests run it on the CPU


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
        (json.dumps(CONFIG | {"headdim": 2}), "'headdim' .* Did you mean head_dim"),
        ('{"num_atention_heads": 2}', "is 'num_atention_heads' misspelt"),
        (json.dumps(CONFIG | {"num_key_value_heads": 5}), "=5 must divide .* mean 4 or 6"),
        (json.dumps(CONFIG | {"hidden_size": 100}), "do not divide hidden_size=100"),
        (json.dumps(CONFIG | {"layer_types": ["attention"]}), "is 3, but it lists the types of 1"),
        (json.dumps(CONFIG | {"num_hidden_layers": 10**6}), "from 1 to 4096, not 1000000"),
        (json.dumps(CONFIG | {"dtype": "bflaot16"}), "Did you mean bfloat16"),
        (json.dumps(CONFIG | {"index_head_dim": 128}), "the key 'index_head_dim'"),
        (json.dumps(CONFIG | {"layer_types": ["conv"]}), "layers of type 'conv'"),
        (json.dumps(CONFIG | {"is_causal": False}), "is_causal is false"),
        (json.dumps(CONFIG | {"dtype": "fp8"}), "dtype must be one of float32"),
        (json.dumps(CONFIG | {"per_layer_config": {"3": {}}}), "'3', which is no layer's number"),
        (json.dumps(CONFIG | {"per_layer_config": {"0": {"skip": ["attention"]}}}), "'skip'"),
        (json.dumps(CONFIG | {"quantization_config": "awq"}), "must be a JSON object"),
    ],
)
def test_bad_model_configs(tmp_path, text, match):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(altkv.AltKVError, match=match):
        find_model(str(tmp_path))


def family(model_type, layers, heads, hidden, kv_heads, **keys):
    sizes = {"num_hidden_layers": layers, "num_attention_heads": heads, "hidden_size": hidden}
    return {"model_type": model_type, "num_key_value_heads": kv_heads} | sizes | keys


QWEN_397B = family("qwen3_5_moe_text", 60, 32, 4096, 2, mamba_ssm_dtype="float32")
QWEN_397B |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_conv_kernel_dim": 4}
QWEN_397B |= {"linear_num_value_heads": 64, "linear_value_head_dim": 128}
BLOCKS_49B = [{"attention": {"n_heads_in_group": 8}}] * 49 + [{"attention": {"no_op": True}}] * 31
FALCON_H1 = family("falcon_h1", 32, 32, 4096, 8, mamba_n_heads=128)
KIMI_48B = family("kimi_linear", 27, 32, 2304, 32, kv_lora_rank=512, qk_rope_head_dim=64)
KIMI_48B["linear_attn_config"] = {"num_heads": 32, "head_dim": 128, "short_conv_kernel_size": 4}
KIMI_48B["linear_attn_config"]["kda_layers"] = [layer for layer in range(1, 27) if layer % 4]
LFM2 = family("lfm2", 16, 32, 2048, 8, full_attn_idxs=[2, 5, 8, 10, 12, 14])


@pytest.mark.parametrize(
    ("config", "device", "token_bytes", "state_bytes"),
    [
        (family("gpt_oss", 36, 64, 2880, 8), "cuda", 73_728, 0),
        (
            {
                "model_type": "qwen3_5_moe",
                "text_config": QWEN_397B,
                "quantization_config": MODELOPT,
            },
            "cuda",
            15_360,
            192_061_440,
        ),
        (family("nemotron-nas", 80, 64, 8192, None, block_configs=BLOCKS_49B), "cuda", 200_704, 0),
        (family("cohere2", 32, 32, 4096, 8), "cuda", 131_072, 0),
        (FALCON_H1, "cpu", 131_072, 33_849_344),  # with the SSM state in float32
        (FALCON_H1, "cuda", 131_072, 17_072_128),
        (KIMI_48B, "cuda", 8_064, 43_417_600),
        (LFM2, "cuda", 12_288, 81_920),
        (family("llama4_text", 48, 40, 5120, 8), "cuda", 196_608, 0),
        (family("deepseek_v32", 61, 128, 7168, 128), "cuda", 61 * (1152 + 132), 0),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else None,
)
def test_the_bytes_of_real_models(config, device, token_bytes, state_bytes):
    pieces = run_plan(parse_sides(read_config("m", config), [], []), 1, device).pieces
    assert sum(piece.bytes for piece in pieces if not piece.state) == token_bytes
    assert sum(piece.bytes for piece in pieces if piece.state) == state_bytes


def moved(config, tokens):
    """For each piece of the plan: its first layer, its first token or slot, and how many it has."""
    pieces = run_plan(parse_sides(read_config("m", config), [], []), tokens, "cuda").pieces
    return [(piece.layers[0], piece.tokens.first, piece.tokens.count) for piece in pieces]


def test_only_the_live_chunk_moves():
    assert moved(config_of("llama4"), 9000) == [("0", 8192, 808), ("3", 0, 9000)]


def test_what_moves_of_compressed_caches_and_their_compressors():
    assert moved(config_of("deepseek_v4"), 1003) == [
        ("0:latent", 832, 171),  # a window of 128, from the start of a block of 64
        ("2:compressed latent", 0, 250),
        ("2:compressor", 996, 7),
        ("2:indexer", 0, 250),
        ("2:indexer compressor", 996, 7),
        ("3:compressed latent", 0, 7),
        ("3:compressor", 872, 131),
    ]


@pytest.mark.parametrize(
    ("side", "refusal"),
    [("block=64", "block=64 must be a multiple of 128"), ("dtype=opaque", "a running engine")],
)
def test_a_side_that_the_model_cannot_have(side, refusal):
    with pytest.raises(altkv.AltKVError, match=f"--decode: .*{refusal}"):
        parse_sides(read_config("m", config_of("deepseek_v4")), [], [side])


def test_a_window_that_the_models_class_widens():
    model = read_config("m", family("cohere2", 4, 32, 4096, 8, sliding_window=4096))
    assert [layer.window for layer in model.layers] == [4097, 4097, 4097, None]


def test_only_a_choice_of_precision_keeps_float32():
    model = read_config("m", CONFIG | {"dtype": "float32"})
    assert (model.dtype, model.at_full_precision().dtype) == ("bfloat16", "float32")
    quantised = CONFIG | {"dtype": None, "quantization_config": {"quant_method": "mxfp4"}}
    assert read_config("m", quantised).at_full_precision().dtype == "bfloat16"


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (CONFIG | {"model_type": "novel"}, "model_type is 'novel'"),
        (CONFIG | {"model_type": "qwen3moe"}, "Did you mean qwen3_moe"),
        (CONFIG | {"architectures": ["Novel"]}, "architectures is 'Novel'"),
        (config_of("llama") | {"architectures": ["Novel"]}, "architectures is 'Novel'"),
        ({"model_type": "mllama", "text_config": config_of("llama")}, "model_type is 'mllama'"),
        (config_of("llava", {"model_type": "novel"}), "text_config's model_type is 'novel'"),
        (config_of("llama") | {"text_config": CONFIG}, "has a text_config"),
        ({"model_type": "whisper", "is_encoder_decoder": True}, "has is_encoder_decoder"),
        (config_of("deepseek_v3", {"index_topk": 16}), "'index_topk'"),
        (config_of("llama", {"attention_chunk_size": 16}), "'attention_chunk_size'"),
        (config_of("kimi_linear", {"dsa_config": {"index_topk": 16}}), "'dsa_config'"),
        (config_of("kimi_linear", {"linear_attn_config": {}}), "no linear_attn_config"),
        (config_of("deepseek_v32", {"index_head_dim": 64}), "index_head_dim is 64"),
        (config_of("deepseek_v4", {"compress_ratios": [2] * 7}), "compress_ratios has .* type 2"),
        (config_of("deepseek_v4", {"compress_ratios": [4]}), "1 layers in compress_ratios"),
        (config_of("deepseek_v4", {"compress_rate_csa": 8}), "'compress_rate_csa'"),
        (config_of("lfm2", {"full_attn_idxs": [7]}), "each of full_attn_idxs"),
        (config_of("llama4", {"layer_types": ["full_attention"] * 7}), "agree with no_rope_layers"),
        (config_of("llama", {"canvas_length": 256}), "'canvas_length'"),
        (config_of("llama", {"is_causal": 0}), "is_causal is false"),
        (CONFIG | {"frobnicate": 2}, "'frobnicate'"),
        (CONFIG | {"attn_layer_period": 8}, "'attn_layer_period'"),
        (CONFIG | {"mamba_d_state": 16}, "'mamba_d_state'"),
        (config_of("llama", {"kv_share_factor": 2}), "'kv_share_factor'"),
        (config_of("llama", {"num_kv_shared_layers": 2}), "'num_kv_shared_layers'"),
        (config_of("llama", {"slidingwindow": 0}), "Did you mean sliding_window"),
        (
            config_of("gemma3", {"use_bidirectional_attention": True}),
            "'use_bidirectional_attention'",
        ),
        (config_of("hunyuan_v1_dense", {"use_cla": True}), "'use_cla'"),
        (config_of("granitemoe", {"head_dim": 128}), "head_dim is 128, but vLLM takes 64"),
        (config_of("glm4_moe_lite", {"head_dim": 128}), "head_dim is 128"),
        (config_of("gpt2", {"num_key_value_heads": 2}), "num_key_value_heads is 2"),
        (config_of("qwen3", CHANGES["switched-on"]), "use_sliding_window is true"),
        (config_of("qwen3_moe", CHANGES["switched-on"]), "use_sliding_window is true"),
        (config_of("falcon", {"sliding_window": 9}), "'sliding_window'"),
        (config_of("mixtral", {"layer_types": ALTERNATING}), "layer_types mixes"),
        (config_of("gpt_oss", {"layer_types": ["full_attention"] * 7}), "to the even layers"),
        (
            config_of("llama") | {"quantization_config": MODELOPT | {"kv_cache_scheme": "INT8"}},
            "kv_cache_scheme 'INT8'",
        ),
        (config_of("gemma3", {"quantization_config": MODELOPT}), "only its text_config has"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(config, named):
    with pytest.raises(altkv.AltKVError, match=named):
        read_config("m", config)


def test_keys_that_say_nothing_of_a_cache_are_accepted():
    usual = {"vocab_size": 9, "rms_norm_eps": 1e-5, "attention_bias": False, "rope_theta": 1e4}
    usual |= {"intermediate_size": 9, "hidden_act": "silu", "use_cache": True, "eos_token_id": 2}
    usual |= {"is_llama_config": True, "transformers.js_config": {"kv_cache_dtype": {}}}  # SmolLM2
    assert read_config("m", CONFIG | usual) == read_config("m", CONFIG)
    llama = config_of("llama")
    assert read_config("m", llama | usual | {"trained_by": "us"}) == read_config("m", llama)


@pytest.mark.slow
def test_every_family_is_accepted_as_transformers_saves_it():
    """With every key written out, it must mean what it did with the defaults left to altkv."""
    from transformers import CONFIG_MAPPING

    remote = {name for name, row in FAMILIES.items() if row.needs.remote_code}
    for model_type in sorted(set(MODEL_TYPES) & set(CONFIG_MAPPING.keys()) - remote):
        config = config_of(model_type)
        written = CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(config)).to_json_string()
        assert read_config("m", json.loads(written)).layers == read_config("m", config).layers


@pytest.mark.slow
def test_the_default_sizes_are_those_of_transformers():
    from transformers import CONFIG_MAPPING

    sized = {name: row for name, row in FAMILIES.items() if "hidden_size" in row.defaults}
    assert "llama" in sized
    for model_type, row in sized.items():
        default = CONFIG_MAPPING[model_type]()
        assert {key: getattr(default, key) for key in SIZES} == {
            key: row.defaults[key] for key in SIZES
        }


SCALARS = st.sampled_from([None, True, 0, -1, 3, 1 << 40, 0.5, "", "x", "auto", "llama"])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=7) | st.dictionaries(st.just("0"), inner)
)


@given(st.sampled_from(MODEL_TYPES), VALUES)
def test_any_value_of_any_key_is_read_or_refused(model_type, value):
    config = config_of(model_type)
    text = config.get("text_config", config)
    others = ("layer_types", "sliding_window", "per_layer_config", "quantization_config", "dtype")
    for key in {*text, *others}:
        changed = text | {key: value}
        try:
            model = read_config(
                "m", changed if text is config else config | {"text_config": changed}
            )
        except altkv.AltKVError:
            continue
        assert model.groups
