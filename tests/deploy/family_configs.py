"""A small config of each family that `plan` knows, and changes that each may read its own way."""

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
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
    "bailing_moe": {"num_experts": 4, "num_experts_per_tok": 2, "num_shared_experts": 1}
    | {
        "moe_intermediate_size": 64,
        "use_bias": False,
        "use_qkv_bias": False,
        "embedding_dropout": 0,
    }
    | {"norm_topk_prob": True, "first_k_dense_replace": 1, "num_key_value_heads": 4},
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
    "llama4_text": {"attention_chunk_size": None},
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
ENCODERS = {"gemma4": {"vision_config": {}}}
CHANGES = {
    "defaults": {},
    "nulls": {"num_key_value_heads": None, "head_dim": None, "sliding_window": None},
    "heads": {"num_key_value_heads": 2, "head_dim": 128, "torch_dtype": "float16"},
    "kv-heads": {"num_key_value_heads": 2, "dtype": "float32"},
    "window": {"sliding_window": 100},
    "switched-on": {"sliding_window": 100, "use_sliding_window": True, "max_window_layers": 3},
    "alternating": {"sliding_window": 100, "layer_types": ALTERNATING},
    "all-full": {"sliding_window": 100, "layer_types": ["full_attention"] * DEPTH},
    "pattern": {"sliding_window": 100, "sliding_window_pattern": 3},
}
MODEL_TYPES = [*(name for name, row in FAMILIES.items() if row.architecture), *WRAPPERS]


def config_of(model_type, change=()):
    """A config that leaves all it can to the family's defaults, with `change` to its layers."""
    wrapper = WRAPPERS.get(model_type)
    text_type = wrapper.text if wrapper else model_type
    text = {"model_type": text_type} | SIZES | REQUIRED.get(text_type, {}) | dict(change)
    architectures = [(wrapper or FAMILIES[model_type]).architecture]
    if wrapper:
        parts = {"text_config": text} | ENCODERS.get(model_type, {})
        return {"model_type": model_type, "architectures": architectures} | parts
    return text | {"architectures": architectures}
