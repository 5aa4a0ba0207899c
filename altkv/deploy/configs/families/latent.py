"""The families with MLA, and those with sparse attention."""

from altkv.deploy.configs.families.family import Family, heads
from altkv.deploy.configs.rules import attention, latent
from altkv.deploy.configs.shapes import Needs, OwnKernels

_MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
_DEEPSEEK = _MLA | {"qk_nope_head_dim": 128}
_INDEXER = (
    "index_topk",
    "index_n_heads",
    "indexer_rope_interleave",
    "index_share_for_mtp_iteration",
)


_PLAIN = ("bfloat16", "float16", "fp8_e4m3")
_DSA = Needs(
    kernels=OwnKernels(64, (*_PLAIN, "fp8_ds_mla", "nvfp4_ds_mla"), spellings={"fp8": "fp8_ds_mla"})
)
_M3 = Needs(gpu_for="MiniMax's sparse attention", kernels=OwnKernels(latent.M3_BLOCK, _PLAIN))
_V4 = Needs(
    gpu_for="compressed attention",
    kernels=OwnKernels(
        256,
        ("fp8_ds_mla_v4",),
        layouts=("BLHNC", "BLNHC"),
        spellings=dict.fromkeys(("fp8_e4m3", "fp8_ds_mla"), "fp8_ds_mla_v4"),
        default_dtype="fp8_ds_mla_v4",
    ),
)

FAMILIES = {
    # MLA
    "axk1": Family("AXK1ForCausalLM", latent.latent, _MLA),
    "deepseek_v2": Family("DeepseekV2ForCausalLM", attention.deepseek, _DEEPSEEK),
    "deepseek_v3": Family("DeepseekV3ForCausalLM", attention.deepseek, _DEEPSEEK),
    "glm4_moe_lite": Family("Glm4MoeLiteForCausalLM", latent.glm_latent, _MLA),
    "kimi_k2": Family("DeepseekV3ForCausalLM", attention.deepseek, _DEEPSEEK),
    "longcat_flash": Family(
        "LongcatFlashForCausalLM",
        latent.longcat,
        _MLA,
        ("mla_scale_kv_lora", "mla_scale_q_lora", "attention_method"),
    ),
    "youtu": Family("YoutuForCausalLM", latent.latent, _MLA),
    # Sparse attention, with an indexer
    "deepseek_v32": Family("DeepseekV32ForCausalLM", latent.indexed_latent, _MLA, _INDEXER, _DSA),
    "deepseek_v4": Family(
        "DeepseekV4ForCausalLM",
        latent.deepseek_v4,
        {"sliding_window": 128},
        (*_INDEXER, *latent.EXPANDED_HEADS, "qk_rope_head_dim", "o_lora_rank", "num_hash_layers"),
        _V4,
    ),
    "glm_moe_dsa": Family("GlmMoeDsaForCausalLM", latent.indexed_latent, _MLA, _INDEXER, _DSA),
    "minimax_m3_vl_text": Family(
        "MiniMaxM3SparseForCausalLM",
        latent.minimax_m3,
        heads(4, 128, index_head_dim=128),
        ("index_n_heads", "index_topk_blocks", "index_local_blocks", "attention_output_gate"),
        _M3,
    ),
}
