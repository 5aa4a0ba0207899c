"""The connector's reading of every family's layers, held to `plan`'s reading of its config.

A layer tells the connector only of its rank's share, and one that it misreads would go as opaque
pages or be refused between unequal TP sizes. The layers are vLLM's own, on the meta device.
"""

import json
from pathlib import Path

import pytest
from against_vllm import ask_vllm, save_flags
from family_configs import MODEL_TYPES, config_of, saved
from layer_shapes import shapes_of

import altkv
from altkv.deploy.models import find_model
from altkv.deploy.sides import parse_side

FLAGS = [
    *("--kv-transfer-config", '{"kv_connector": "AltKVConnector", "kv_role": "kv_both"}'),
    *("--attention-config", '{"sparse_mla_shard_q": false}'),  # which would allocate on the GPU
]
# Gemma 3n needs timm, and ZAYA shards no heads.
SIDES = [(name, "tp=2") for name in MODEL_TYPES if name not in ("gemma3n", "zaya")]
SIDES += [("zaya", "tp=1"), ("ling3", "tp=2"), ("qwen3", "tp=2,dtype=int4_per_token_head")]
SIDES += [(name, "tp=2,dtype=fp8") for name in ("deepseek_v32", "minimax_m3_vl_text")]
# With more ranks than some layers have heads.
SIDES += [(name, "tp=16") for name in ("gemma4_text", "mimo_v2_flash", "nemotron-nas", "step3p5")]

LING = config_of("bailing_hybrid", {"group_norm_size": 2})  # which must be at least its TP
LING3 = LING | {"short_conv_kernel_size": 4, "no_kda_lora": True}
CONFIGS = {"bailing_hybrid": LING, "ling3": LING3 | {"architectures": ["BailingMoeV3ForCausalLM"]}}

# Recurrent layers of families that `plan` does not know, and whose sparse attention is opaque.
GLM5_NEXT = {"model_type": "glm5_next_text", "architectures": ["Glm5NextForCausalLM"]}
GLM5_NEXT |= {"mhc": True, "mla_use_nope": True, "indexer_rope_interleave": True}
GLM5_NEXT |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "num_nextn_predict_layers": 0}
QWEN4 = {"model_type": "qwen4_exp_text", "architectures": ["Qwen4ExpForCausalLM"], "head_dim": 128}
QWEN4 |= {"output_gate_type": "sigmoid", "ple_layer_ids": [2], "ple_embed_dim": 2048}
QWEN4 |= {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
QWEN4 |= {"indexer_budget": 2048, "indexer_compress_ratio": 4, "eos_token_id": 1}


def state(layers, conv_sections, conv_rows, **ssm):
    conv = {"conv_sections": conv_sections, "conv_rows": conv_rows, "conv_dtype": "bf16"}
    return shapes_of(altkv.StateSpec(layers=layers, tp=2, conv_order="ND", **conv, **ssm))


UNPLANNED = [
    (GLM5_NEXT, state(3, [(64, 128)] * 3, 3, ssm_heads=64, ssm_width=128**2, ssm_dtype="fp32")),
    (
        QWEN4,
        state(3, [(16, 128)] * 2 + [(32, 128)], 3, ssm_heads=32, ssm_width=128**2, ssm_dtype="bf16")
        + state(1, [(1, 4 * 2048)], 9),
    ),
]


@pytest.mark.long
def test_the_connector_finds_the_caches_that_plan_does(tmp_path):
    planned, others = {}, {}
    for number, (name, text) in enumerate(SIDES):
        folder = saved(tmp_path / f"{name}-{number}", CONFIGS.get(name) or config_of(name))
        side = parse_side("decode", text, find_model(folder))
        save_flags(side, *FLAGS)
        planned[folder] = {"folder": folder, "shapes": shapes_of(side.spec)}
    for config, states in UNPLANNED:
        folder = saved(tmp_path / config["model_type"], config | {"num_hidden_layers": 4})
        Path(folder, "flags.json").write_text(json.dumps([*FLAGS, "--tensor-parallel-size=2"]))
        others[folder] = states

    answers = ask_vllm("paper_connector", [*planned, *others])
    assert answers[: len(planned)] == list(planned.values())
    for answer, states in zip(answers[len(planned) :], others.values(), strict=True):
        assert [shape for shape in answer["shapes"] if shape in states] == sorted(states)
        assert any("opaque" in shape for shape in answer["shapes"])


def test_plan_refuses_tp_where_vllm_does_not_shard_the_heads(tmp_path):
    with pytest.raises(altkv.AltKVError, match=r"KV heads on every rank.*use tp=1"):
        parse_side("decode", "tp=2", find_model(saved(tmp_path, config_of("zaya"))))
