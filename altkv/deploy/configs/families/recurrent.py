"""The families with recurrent layers."""

from altkv.deploy.configs.families.family import REMOTE, WINDOW_SWITCHES, Family, heads
from altkv.deploy.configs.rules import recurrent
from altkv.deploy.configs.rules.common import even_heads
from altkv.deploy.configs.shapes import Needs

_MAMBA = {"mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2}
_LFM = heads(8, conv_l_cache=3)

# Keys that are inert.
_OLMO_DELTA = (
    *("linear_a_log_min", "linear_a_log_max", "linear_allow_neg_eigval", "linear_use_gate"),
    *("linear_dt_min", "linear_dt_max", "linear_dt_init_floor"),
)
_DELTA_GATES = ("no_kda_lora", "use_kda_lora", "kda_safe_gate", "kda_lower_bound")
_BAILING = ("linear_silu", "num_kv_heads_for_linear_attn", "gated_attention_proj_granularity_type")
_MAMBA_KERNELS = ("mamba_chunk_size", "mamba_norm_before_gate", "mamba_rms_norm", "mamba_use_mlp")
_LFM_BLOCKS = (
    *("block_dim", "block_ff_dim", "block_auto_adjust_ff_dim", "block_multiple_of", "num_heads"),
    *("block_use_swiglu", "block_use_xavier_init", "conv_use_xavier_init", "conv_dim_out"),
    "num_dense_layers",
)
_GATES = ("attn_output_gate", "use_sliding_window")

FAMILIES = {
    "bailing_hybrid": Family(
        "BailingMoeV2_5ForCausalLM",
        recurrent.bailing_hybrid,
        inert=(*WINDOW_SWITCHES, *_DELTA_GATES, *_BAILING),
        needs=REMOTE._replace(gpu_for="Ling's linear attention"),
        aliases=("BailingMoeV3ForCausalLM",),
    ),
    "falcon_h1": Family(
        "FalconH1ForCausalLM",
        recurrent.falcon_h1,
        heads(8, mamba_d_ssm=1024, **_MAMBA),
        _MAMBA_KERNELS,
    ),
    "granitemoehybrid": Family(
        "GraniteMoeHybridForCausalLM", even_heads(recurrent.granite_hybrid), _MAMBA, _MAMBA_KERNELS
    ),
    "kimi_linear": Family(
        "KimiLinearForCausalLM",
        recurrent.kimi_linear,
        inert=("mla_use_nope", "mla_use_output_gate", "attn_res_block_size", "latent_moe_use_norm"),
    ),
    "lfm2": Family("Lfm2ForCausalLM", even_heads(recurrent.lfm2), _LFM, _LFM_BLOCKS),
    "lfm2_moe": Family("Lfm2MoeForCausalLM", even_heads(recurrent.lfm2), _LFM, _LFM_BLOCKS),
    "lfm3": Family(
        "Lfm3ForCausalLM",
        recurrent.lfm3,
        heads(4, 128, conv_l_cache=7, sliding_window=256),
        ("use_attention_gate",),
    ),
    "mamba2": Family(
        "Mamba2ForCausalLM", recurrent.mamba2, inert=("chunk_size", "num_attention_heads")
    ),
    "nemotron_h": Family(
        "NemotronHForCausalLM",
        recurrent.nemotron_h,
        heads(8, 128, mamba_ssm_cache_dtype="float32"),
        (
            "chunk_size",
            "use_mamba_kernels",
            "mamba_expand",
            "mamba_ssm_dtype",
            "mamba_num_groups",
            "mamba_state_dim",
            "num_query_groups",
        ),
        aliases=("NemotronHPuzzleForCausalLM",),
    ),
    "olmo_hybrid": Family(
        "OlmoHybridForCausalLM",
        even_heads(recurrent.olmo_hybrid),
        {"linear_allow_neg_eigval": True},
        _OLMO_DELTA,
    ),
    "qwen3_next": Family("Qwen3NextForCausalLM", recurrent.gated_delta, heads(2, 256), _GATES),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", recurrent.qwen3_5, heads(4, 256), _GATES),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", recurrent.qwen3_5, heads(2, 256), _GATES),
    "zamba2": Family(
        "Zamba2ForCausalLM",
        recurrent.zamba2,
        {"mamba_ngroups": 1, "mamba_d_state": 64, "mamba_d_conv": 4, "mamba_expand": 2},
        (
            *("chunk_size", "use_mamba_kernels", "num_mem_blocks", "use_shared_attention_adapter"),
            *("use_shared_mlp_adapter", "add_bias_linear", "attention_hidden_size", "kv_channels"),
            *("num_query_groups", "hybrid_layer_ids"),
        ),
    ),
    "zaya": Family(
        "ZayaForCausalLM",
        recurrent.zaya,
        heads(2, 128, cca_time0=2, cca_time1=2),
        needs=Needs(gpu_for="convolutional attention", unsharded=True),
    ),
}
