"""Every family's caches, held to vLLM's own model classes, built from the flags of `plan`."""

import pytest
from against_vllm import as_planned, built_by_vllm
from family_configs import CHANGES, COMPRESSED, MODEL_TYPES, MODELOPT, config_of, saved

import altkv
from altkv.deploy.models import find_model
from altkv.deploy.serve import side_problems
from altkv.deploy.sides import parse_side

SIDE_FILE = {"producer": {"name": "modelopt"}}
SIDE_FILE |= {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
WEIGHTS_ONLY = {"quant_method": "fp8", "activation_scheme": "static", "kv_cache_scheme": "static"}
NVFP4 = MODELOPT | {"kv_cache_scheme": {"type": "float", "num_bits": 4}}
ONE_OF_EACH_KIND = (
    "llama mistral qwen3 gpt2 falcon cohere2 gpt_oss gemma3 gemma4_text mimo_v2_flash llama4 "
    "nemotron-nas deepseek_v3 glm_moe_dsa deepseek_v4 minimax_m3_vl_text nemotron_h falcon_h1 "
    "granitemoehybrid qwen3_5 kimi_linear lfm2 bailing_hybrid"
)
OTHER_SIDES = [
    ("qwen3", "dtype=nvfp4"),
    ("qwen3", "dtype=int4_per_token_head,block=32"),
    ("deepseek_v32", "dtype=fp8"),
    ("deepseek_v32", "dtype=fp8_e4m3,block=128"),
    ("deepseek_v4", "dtype=fp8"),
    ("minimax_m3_vl_text", "dtype=fp8"),
    ("kimi_linear", "dtype=fp16"),
]


def side_of(folder, config, text="", quantisation=None):
    return parse_side("decode", text, find_model(saved(folder, config, quantisation)))


def assert_alike(side, built):
    planned = as_planned(side)
    if "zamba2" in side.model.name:  # vLLM numbers its attention by the weights that it shares
        for answer in (planned, built):
            answer["caches"] = sorted(str(row[1:]) for row in answer["caches"])
    assert planned == built


@pytest.mark.slow
def test_each_kind_of_cache_is_as_vllm_builds_it(tmp_path):
    sides = [side_of(tmp_path / name, config_of(name)) for name in ONE_OF_EACH_KIND.split()]
    for number, (name, text) in enumerate(OTHER_SIDES):
        sides.append(side_of(tmp_path / f"side-{number}", config_of(name), text))
    newer = config_of("bailing_hybrid", {"short_conv_kernel_size": 4, "no_kda_lora": True})
    sides.append(
        side_of(tmp_path / "newer", newer | {"architectures": ["BailingMoeV3ForCausalLM"]})
    )
    assert not [problem for side in sides for problem in side_problems(side, "cuda")]

    # These get no flag for the cache's dtype, which vLLM must take from the checkpoint.
    quantised = [side_of(tmp_path / "side-file", config_of("qwen3"), "", SIDE_FILE)]
    schemes = {name: [MODELOPT, COMPRESSED, WEIGHTS_ONLY] for name in ("qwen3", "deepseek_v3")}
    schemes |= {"glm4": [NVFP4], "deepseek_v32": [MODELOPT], "minimax_m3_vl_text": [COMPRESSED]}
    for name, listed in schemes.items():
        for number, scheme in enumerate(listed):
            config = config_of(name) | {"quantization_config": scheme}
            quantised.append(side_of(tmp_path / f"{name}-{number}", config))

    for side, built in zip(sides + quantised, built_by_vllm(sides, quantised), strict=True):
        assert_alike(side, built)


@pytest.mark.long
def test_every_family_is_refused_or_as_vllm_builds_it(tmp_path):
    """Each is accepted and built with its defaults. Changed, it may be no model that vLLM runs."""
    sides = []
    for change, keys in CHANGES.items():
        for model_type in sorted(set(MODEL_TYPES) - {"gemma3n"}):  # it needs timm
            try:
                side = side_of(tmp_path / f"{model_type}.{change}", config_of(model_type, keys))
            except altkv.AltKVError:
                assert change != "defaults"
            else:
                sides.append(side)
    compared = dict.fromkeys(CHANGES, 0)
    for side, built in zip(sides, built_by_vllm(sides), strict=True):
        change = side.model.name.rpartition(".")[2]
        if "error" not in built or change == "defaults":
            assert_alike(side, built)
            compared[change] += 1
    assert compared["defaults"] == len(MODEL_TYPES) - 1
    assert min(compared.values()) >= 3  # only so many families have use_sliding_window switched on
    assert sum(compared.values()) > 4 * len(MODEL_TYPES)
