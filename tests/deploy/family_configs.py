"""A small config of each family that `plan` knows, and changes that each may read its own way."""

import json

from altkv.deploy.configs.families import FAMILIES, WRAPPERS

DEPTH = 7  # no period of windows divides it
SIZES = {"num_hidden_layers": DEPTH, "num_attention_heads": 32, "hidden_size": 2048}
ALTERNATING = ["sliding_attention", "full_attention"] * 3 + ["sliding_attention"]

MLA = {"num_key_value_heads": 32, "first_k_dense_replace": DEPTH, "n_routed_experts": 8}
DELTA = {
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 32,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 64,
    "linear_conv_kernel_dim": 3,
    "mamba_ssm_dtype": "float32",
}
NAS_BLOCKS = [
    {
        "attention": {"n_heads_in_group": group, "no_op": group is None, "window_length": None},
        "ffn": {"ffn_mult": 2, "no_op": False},
    }
    for group in (8, 8, None, 4, None, 8, 8)
]
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
LATENT |= {"q_lora_rank": 256}
BAILING = {"num_experts": 4, "num_experts_per_tok": 2, "num_shared_experts": 1, "use_bias": False}
BAILING |= {"moe_intermediate_size": 64, "use_qkv_bias": False, "embedding_dropout": 0}
BAILING |= {"norm_topk_prob": True, "first_k_dense_replace": 1}
BAILING |= {"moe_shared_expert_intermediate_size": 64, "n_group": 1, "topk_group": 1}
BAILING |= {"routed_scaling_factor": 1.0}
KIMI_DELTA = {"num_heads": 4, "head_dim": 128, "short_conv_kernel_size": 4}
KIMI_DELTA |= {"kda_layers": [1, 2, 4, 5, 6], "full_attn_layers": [3, 7]}
SPARSE_M3 = {"sparse_attention_freq": [0, 0, 1, 1, 1, 1, 1], "sparse_index_dim": 128}
# The keys that a family cannot do without, in altkv or in vLLM.
REQUIRED = {
    "afmoe": {
        "score_func": "sigmoid",
        "route_norm": True,
        "n_group": 1,
        "topk_group": 1,
        "mup_enabled": False,
    },
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 64, "route_norm": True},
    "minimax_m2": {"rotary_dim": 64, "use_routing_bias": True, "scoring_func": "sigmoid"},
    "qwen3_omni_moe_text": {"shared_expert_intermediate_size": 0},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
    "bailing_moe": BAILING | {"num_key_value_heads": 4},
    "bailing_hybrid": BAILING | LATENT | {"layer_group_size": 3, "head_dim": 128},
    "deepseek_v32": MLA,
    "deepseek_v4": {"compress_ratios": [0, 0, 4, 128, 4, 128, 4, 0], "n_routed_experts": 8},
    "glm_moe_dsa": MLA | {"index_topk_freq": 3},
    "kimi_linear": LATENT | {"linear_attn_config": KIMI_DELTA, "mla_use_nope": True},
    "lfm2": {"full_attn_idxs": [2, 5], "block_dim": 2048, "conv_dim": 2048},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3 + ["conv"]},
    "lfm3": {"layer_types": ["conv", "full_attention", "sliding_attention"] * 2 + ["conv"]},
    "zaya": {"layer_types": ["hybrid", "hybrid_sliding"] * 3 + ["hybrid"], "sliding_window": 64},
    "longcat_flash": {"num_layers": DEPTH, "mla_scale_q_lora": True, "mla_scale_kv_lora": True}
    | {"zero_expert_type": "identity", "num_hidden_layers": 2 * DEPTH},
    "chatglm": {"original_rope": True, "multi_query_attention": True, "multi_query_group_num": 2}
    | {"tie_word_embeddings": False},
    "step3_text": {"moe_layers_enum": "5,6", "architectures": ["Step3TextForCausalLM"]},
    "step3p5": {"layer_types": ALTERNATING, "sliding_window": 64, "moe_layers_enum": "6"}
    | {"use_moe_router_bias": True, "moe_router_activation": "sigmoid", "need_fp32_gate": True}
    | {"norm_expert_weight": True, "use_head_wise_attn_gate": True, "num_attention_groups": 4}
    | {"architectures": ["Step3p5ForCausalLM"]},
    "mamba2": {"num_heads": 64, "head_dim": 64, "expand": 2, "state_size": 16, "n_groups": 2}
    | {"conv_kernel": 4},
    "minimax_m3_vl_text": {"sparse_attention_config": SPARSE_M3},
    "olmo_hybrid": DELTA | {"mamba_ssm_dtype": None},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 3 + ["mamba"], "n_mamba_heads": 8},
    "deepseek_v2": MLA,
    "deepseek_v3": MLA,
    "kimi_k2": MLA,
    "glm4_moe": {"head_dim": 128},
    "glm4v_moe_text": {"head_dim": 128, "use_qk_norm": False},
    "falcon_h1": {"mamba_n_heads": 16},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "granitemoehybrid": {"mamba_n_heads": 16}
    | {"layer_types": ["mamba", "attention"] * 3 + ["mamba"]},
    "internlm2": {"bias": False, "num_key_value_heads": 4},
    "mimo": {"num_key_value_heads": 4},
    "minicpm": {"scale_emb": 1, "scale_depth": 1, "dim_model_base": 256, "num_key_value_heads": 4},
    "mimo_v2_flash": {"hybrid_layer_pattern": [0, 1, 1, 0, 1, 1, 1], "sliding_window_size": 128}
    | {"swa_num_attention_heads": 32, "swa_num_key_value_heads": 8, "swa_head_dim": 96}
    | {"swa_v_head_dim": 64, "layernorm_epsilon": 1e-5, "moe_layer_freq": [0] * DEPTH},
    "nemotron": {"num_key_value_heads": 4},
    "nemotron-nas": {"block_configs": NAS_BLOCKS},
    "nemotron_h": {"hybrid_override_pattern": "M*M-M*-", "mamba_num_heads": 8, "n_groups": 2}
    | {"mamba_head_dim": 32, "ssm_state_size": 16, "conv_kernel": 4},
    "qwen3_next": DELTA | {"mamba_ssm_dtype": None},
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA,
}
REQUIRED["mimo_v2"] = REQUIRED["mimo_v2_flash"] | {"head_dim": 192, "num_key_value_heads": 4}
REQUIRED["qwen2"] = {"architectures": ["Qwen2ForCausalLM"]}
ENCODERS = {name: {"vision_config": {}} for name in ("gemma4", "gemma4_unified")}
ENCODERS["internvl_chat"] = {"force_image_size": 448, "downsample_ratio": 0.5, "select_layer": -1}
INTERN_VIT = {"image_size": 448, "patch_size": 14, "hidden_size": 64, "intermediate_size": 64}
INTERN_VIT |= {"num_hidden_layers": 1, "num_attention_heads": 1, "hidden_act": "gelu"}
INTERN_VIT |= {"qkv_bias": True, "qk_normalization": False, "norm_type": "layer_norm"}
INTERN_VIT |= {"layer_norm_eps": 1e-6, "initializer_factor": 1.0}
ENCODERS["internvl_chat"] |= {"ps_version": "v2", "vision_config": INTERN_VIT}
ENCODERS["qwen3_omni_moe"] = {"vision_config": {"image_size": 768, "apply_vit_abs_pos_embed": True}}
STATIC_FP8 = {"type": "float", "num_bits": 8, "dynamic": False}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_scheme": STATIC_FP8}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}}
COMPRESSED |= {"kv_cache_scheme": STATIC_FP8 | {"strategy": "tensor", "symmetric": True}}
CHANGES = {
    "defaults": {},
    "nulls": {"num_key_value_heads": None, "head_dim": None, "sliding_window": None},
    "heads": {"num_key_value_heads": 2, "head_dim": 128, "torch_dtype": "float16"},
    "kv-heads": {"num_key_value_heads": 2, "dtype": "float32"},
    "window": {"sliding_window": 100},
    "switched-on": {"sliding_window": 100, "use_sliding_window": True, "max_window_layers": 3},
    "switched-off": {"sliding_window": 100, "use_sliding_window": False},
    "alternating": {"sliding_window": 100, "layer_types": ALTERNATING},
    "all-full": {"sliding_window": 100, "layer_types": ["full_attention"] * DEPTH},
    "pattern": {"sliding_window": 100, "sliding_window_pattern": 3},
}
MODEL_TYPES = [*(name for name, row in FAMILIES.items() if row.architecture), *WRAPPERS]


def saved(folder, config, quantisation=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if quantisation:
        (folder / "hf_quant_config.json").write_text(json.dumps(quantisation))
    return str(folder)


def config_of(model_type, change=()):
    """A config that leaves all it can to the family's defaults, with `change` to its layers."""
    wrapper = WRAPPERS.get(model_type)
    text_type = wrapper.text if wrapper else model_type
    text = {"model_type": text_type} | SIZES | REQUIRED.get(text_type, {}) | dict(change)
    architectures = [(wrapper or FAMILIES[model_type]).architecture]
    if wrapper:
        text_key = "llm_config" if model_type == "internvl_chat" else "text_config"
        parts = {text_key: text} | ENCODERS.get(model_type, {})
        if wrapper.within:
            parts = {wrapper.within: parts | {"model_type": f"{model_type}_thinker"}}
        return {"model_type": model_type, "architectures": architectures} | parts
    return text | {"architectures": architectures}
