"""The families of model whose caches altkv can work out, by `model_type`.

To add one, give it a row here. The tests build vLLM's class for every row, and compare.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from altkv.deploy.configs.rules import attention, latent, recurrent
from altkv.deploy.configs.rules.attention import (
    WINDOW_PERIOD,
    as_listed,
    interleaved,
    periodic,
    switched_off,
    uniform,
)
from altkv.deploy.configs.rules.common import Rule, even_heads
from altkv.deploy.configs.shapes import Needs, OwnKernels


@dataclass(frozen=True)
class Family:
    """A language model.

    Attributes:
        architecture: The class that vLLM builds for it, or "" if it is only part of a `Wrapper`.
        rule: What that class caches.
        defaults: What transformers takes for a key that is left out. A key that has no default
            here must be given, or else means what it does in a config that names no family.
        inert: Keys that look as if they changed the cache, and that the class does not use so.
        needs: What else serving it takes.
        aliases: Other names that `architectures` may give.
    """

    architecture: str
    rule: Rule = uniform
    defaults: Mapping[str, Any] = field(default_factory=dict)
    inert: tuple[str, ...] = ()
    needs: Needs = field(default_factory=Needs)
    aliases: tuple[str, ...] = ()


def _heads(kv_heads: int | None, head_dim: int | None = None, **others: Any) -> dict[str, Any]:
    return {"num_key_value_heads": kv_heads, "head_dim": head_dim, **others}


def _size(depth: int, heads: int, hidden: int) -> dict[str, Any]:
    """Only for families that are found as a `text_config`, which may omit even these."""
    return {"num_hidden_layers": depth, "num_attention_heads": heads, "hidden_size": hidden}


# Defaults that several families share.
_7B = _size(32, 32, 4096)
_QWEN_WINDOW = {"sliding_window": 4096, "max_window_layers": 28}
_GEMMA = _size(26, 8, 2304) | _heads(4, 256, sliding_window=4096)
_MAMBA = {"mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2}
_MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
_DEEPSEEK = _MLA | {"qk_nope_head_dim": 128}
_LFM = _heads(8, conv_l_cache=3)

# Keys that are inert in several families.
_OLMO_DELTA = (
    *("linear_a_log_min", "linear_a_log_max", "linear_allow_neg_eigval", "linear_use_gate"),
    *("linear_dt_min", "linear_dt_max", "linear_dt_init_floor"),
)
_DELTA_GATES = ("no_kda_lora", "use_kda_lora", "kda_safe_gate", "kda_lower_bound")
_OFF = ("max_window_layers", "use_sliding_window")
_PATTERN = ("sliding_window_pattern", "_sliding_window_pattern")
_GEMMA_PARTS = ("hidden_size_per_layer_input", "vocab_size_per_layer_input", "enable_moe_block")
_MAMBA_KERNELS = ("mamba_chunk_size", "mamba_norm_before_gate", "mamba_rms_norm", "mamba_use_mlp")
_STEP = ("use_head_wise_attn_gate", "use_rope_layers", "num_sliding_attention_heads")
_HUNYUAN = ("attention_head_dim", "cla_share_factor")
_INDEXER = (
    "index_topk",
    "index_n_heads",
    "indexer_rope_interleave",
    "index_share_for_mtp_iteration",
)
_LFM_BLOCKS = (
    *("block_dim", "block_ff_dim", "block_auto_adjust_ff_dim", "block_multiple_of", "num_heads"),
    *("block_use_swiglu", "block_use_xavier_init", "conv_use_xavier_init", "conv_dim_out"),
    "num_dense_layers",
)
_GATES = ("attn_output_gate", "use_sliding_window")

_REMOTE = Needs(remote_code=True)
_ALIBI = Needs(gpu_for="ALiBi")
_SINKS = Needs(gpu_for="attention sinks")
_WIDE = Needs(wide_range=True)


def _sparse(block: int, *dtypes: str, **others: Any) -> Needs:
    return Needs(gpu_for="sparse attention", kernels=OwnKernels(block, dtypes, **others))


_PLAIN = ("bfloat16", "float16", "fp8_e4m3")
_DSA = _sparse(64, *_PLAIN, "fp8_ds_mla", "nvfp4_ds_mla", spellings={"fp8": "fp8_ds_mla"})
_M3 = _sparse(latent.M3_BLOCK, *_PLAIN)
_V4 = _sparse(
    256,
    "fp8_ds_mla_v4",
    layouts=("BLHNC", "BLNHC"),
    spellings=dict.fromkeys(("fp8_e4m3", "fp8_ds_mla"), "fp8_ds_mla_v4"),
    default_dtype="fp8_ds_mla_v4",
)

_MULTI_QUERY = even_heads(attention.multi_query(attention.full))
_MULTI_HEAD = even_heads(uniform, grouped=False)

# A config with neither `model_type` nor `architectures`. vLLM cannot serve one.
UNNAMED = Family("", attention.as_described, inert=("q_lora_rank", "new_decoder_architecture"))

FAMILIES = {
    # Layers that are all alike
    "arcee": Family("ArceeForCausalLM"),
    "bailing_moe": Family(
        "BailingMoeV2ForCausalLM", inert=_OFF, needs=_REMOTE, aliases=("BailingMoeForCausalLM",)
    ),
    "bloom": Family("BloomForCausalLM", _MULTI_HEAD, inert=("offset_alibi",), needs=_ALIBI),
    "chatglm": Family(
        "ChatGLMModel",
        even_heads(attention.chatglm),
        {"multi_query_group_num": 1},
        ("kv_channels", "apply_query_key_layer_scaling"),
        aliases=("ChatGLMForConditionalGeneration",),
    ),
    "cohere": Family("CohereForCausalLM"),
    "ernie4_5": Family("Ernie4_5ForCausalLM", defaults=_heads(2, 128)),
    "ernie4_5_moe": Family("Ernie4_5_MoeForCausalLM", defaults=_heads(4)),
    "falcon": Family(
        "FalconForCausalLM",
        _MULTI_QUERY,
        {"multi_query": True},
        ("parallel_attn", "num_ln_in_parallel_attn"),
    ),
    "flex_olmo": Family("FlexOlmoForCausalLM"),
    "gemma": Family("GemmaForCausalLM", defaults=_size(28, 16, 3072) | _heads(16, 256)),
    "glm": Family("GlmForCausalLM", defaults=_heads(2, 128)),
    "glm4": Family("Glm4ForCausalLM", defaults=_heads(2, 128), needs=_WIDE),
    "glm4_moe": Family("Glm4MoeForCausalLM", defaults=_heads(8)),
    "gpt2": Family("GPT2LMHeadModel", _MULTI_HEAD),
    "gpt_bigcode": Family(
        "GPTBigCodeForCausalLM",
        _MULTI_QUERY,
        {"multi_query": True},
        ("pre_allocate_kv_cache", "pad_key_length"),
    ),
    "gpt_neox": Family("GPTNeoXForCausalLM", _MULTI_HEAD),
    "gptj": Family("GPTJForCausalLM", _MULTI_HEAD),
    "granite": Family("GraniteForCausalLM"),
    "granitemoe": Family("GraniteMoeForCausalLM", even_heads(uniform)),
    "granitemoeshared": Family("GraniteMoeSharedForCausalLM", even_heads(uniform)),
    "hunyuan_v1_dense": Family("HunYuanDenseV1ForCausalLM", inert=_HUNYUAN),
    "hunyuan_v1_moe": Family("HunYuanMoEV1ForCausalLM", inert=_HUNYUAN),
    "hy_v3": Family("HYV3ForCausalLM", defaults=_heads(8, 128)),
    "hyperclovax": Family("HyperCLOVAXForCausalLM"),
    "internlm2": Family("InternLM2ForCausalLM", even_heads(uniform), needs=_REMOTE),
    "jais2": Family("Jais2ForCausalLM"),
    "mimo": Family("MiMoForCausalLM", attention.qwen3, _heads(32, **_QWEN_WINDOW), needs=_REMOTE),
    "minicpm": Family("MiniCPMForCausalLM", even_heads(uniform), needs=_REMOTE),
    "minicpm3": Family(
        "MiniCPM3ForCausalLM",
        attention.minicpm3,
        {"qk_nope_head_dim": 64, "qk_rope_head_dim": 32},
        (*latent.EXPANDED_HEADS, "kv_lora_rank"),
    ),
    "minimax_m2": Family(
        "MiniMaxM2ForCausalLM", defaults=_heads(8, 128), inert=("attn_type_list",)
    ),
    "mixtral": Family("MixtralForCausalLM", defaults=_heads(8)),
    "nemotron": Family("NemotronForCausalLM", inert=("kv_channels",)),
    "olmo": Family("OlmoForCausalLM"),
    "olmo2": Family("Olmo2ForCausalLM"),
    "olmoe": Family("OlmoeForCausalLM"),
    "opt": Family("OPTForCausalLM", _MULTI_HEAD, inert=("do_layer_norm_before",)),
    "phi": Family("PhiForCausalLM"),
    "phi3": Family("Phi3ForCausalLM", inert=("full_attn_mod", "interpolate_factor")),
    "phimoe": Family("PhiMoEForCausalLM", defaults=_heads(8)),
    "qwen2_moe": Family("Qwen2MoeForCausalLM", switched_off(uniform), _heads(16), _OFF),
    "qwen3": Family("Qwen3ForCausalLM", attention.qwen3, _7B | _heads(32, 128, **_QWEN_WINDOW)),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", switched_off(uniform), _heads(4), _OFF),
    "seed_oss": Family("SeedOssForCausalLM", defaults=_heads(8, 128)),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        switched_off(uniform),
        _heads(4),
        (*_OFF, "no_rope_layers", "no_rope_layer_interval"),
    ),
    "stablelm": Family("StableLmForCausalLM", defaults=_heads(32)),
    "starcoder2": Family("Starcoder2ForCausalLM", defaults=_heads(2)),
    "step3_text": Family("Step3TextForCausalLM", attention.step3, {"head_dim": 256}),
    # Windows in some layers
    "afmoe": Family(
        "AfmoeForCausalLM",
        periodic(4, key="global_attn_every_n_layers"),
        _heads(None, 128, sliding_window=1024),
        ("num_dense_layers",),
    ),
    "apertus": Family("ApertusForCausalLM", interleaved),
    "cohere2": Family(
        "Cohere2ForCausalLM",
        even_heads(periodic(4, key=WINDOW_PERIOD, wider=1)),
        {"sliding_window": 4096},
        (*_PATTERN, "layer_switch", "order_of_interleaved_layers", "use_parallel_block"),
    ),
    "cohere2_moe": Family(
        "Cohere2MoeForCausalLM",
        attention.cohere2_moe,
        _heads(None, 128, sliding_window=4096, sliding_window_pattern=4)
        | {"prefix_dense_sliding_window_pattern": 1},
        ("use_parallel_block",),
    ),
    "cwm": Family("CwmForCausalLM", periodic(4, place=0), _heads(8, 128, sliding_window=8192)),
    "exaone4": Family(
        "Exaone4ForCausalLM",
        periodic(4, key=WINDOW_PERIOD),
        _heads(32, sliding_window=4096),
    ),
    "exaone_moe": Family(
        "ExaoneMoeForCausalLM",
        attention.exaone_moe,
        _heads(32, sliding_window=4096),
        ("is_moe_layer",),
        aliases=("ExaoneMoEForCausalLM",),
    ),
    "gemma2": Family(
        "Gemma2ForCausalLM",
        periodic(2),
        _GEMMA | {"attn_logit_softcapping": 50.0},
        ("sliding_window_size",),
        _WIDE,
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        periodic(6, key=WINDOW_PERIOD),
        _GEMMA,
        _PATTERN,
        _WIDE,
    ),
    "gemma3n_text": Family(
        "Gemma3nForCausalLM",
        attention.gemma3n,
        _size(35, 8, 2048) | _heads(2, 256, sliding_window=512, num_kv_shared_layers=15),
        _GEMMA_PARTS,
    ),
    "gemma4_text": Family(
        "Gemma4ForCausalLM",
        attention.gemma4,
        _size(30, 8, 2304) | _heads(4, 256, sliding_window=512),
        _GEMMA_PARTS,
    ),
    "gpt_oss": Family(
        "GptOssForCausalLM", attention.gpt_oss, _heads(8, 64, sliding_window=128), needs=_SINKS
    ),
    "granite_swa": Family(
        "GraniteSWAForCausalLM", periodic(4, place=0), _heads(4, sliding_window=128), needs=_SINKS
    ),
    "granitemoe_swa": Family(
        "GraniteMoeSWAForCausalLM",
        even_heads(periodic(4, place=0)),
        {"sliding_window": 128},
        needs=_SINKS,
    ),
    "laguna": Family(
        "LagunaForCausalLM",
        as_listed,
        _heads(8, 128, sliding_window=512),
        ("num_attention_heads_per_layer", "swa_rope_parameters"),
    ),
    "llama": Family("LlamaForCausalLM", interleaved, _7B),
    "mellum": Family("MellumForCausalLM", as_listed, _heads(4, 128, sliding_window=1024), _OFF),
    "mimo_v2_flash": Family(
        "MiMoV2FlashForCausalLM",
        attention.mimo_v2,
        _heads(4, 192, v_head_dim=128),
        ("attention_chunk_size", "layer_types", "sliding_window", "swa_num_attention_heads"),
    ),
    "mistral": Family("MistralForCausalLM", interleaved, _7B | _heads(8, sliding_window=4096)),
    "ministral": Family("MistralForCausalLM", interleaved, _heads(8, sliding_window=4096)),
    "ministral3": Family("Ministral3ForCausalLM", interleaved, _heads(8, 128)),
    "olmo3": Family("Olmo3ForCausalLM", periodic(4), {"sliding_window": 4096}),
    "qwen2": Family("Qwen2ForCausalLM", attention.qwen2, _7B | _heads(32, **_QWEN_WINDOW)),
    "step3p5": Family("Step3p5ForCausalLM", attention.step3p5, _heads(8, 128), _STEP),
    "vaultgemma": Family(
        "VaultGemmaForCausalLM", periodic(2), _GEMMA | {"attn_logit_softcapping": 50.0}
    ),
    # Chunks in some layers
    "llama4_text": Family(
        "Llama4ForCausalLM",
        attention.llama4,
        _heads(8, 128, attention_chunk_size=8192, no_rope_layer_interval=4),
        ("attn_temperature_tuning",),
    ),
    # Layers with their own head counts, or with no attention
    "nemotron-nas": Family("DeciLMForCausalLM", attention.nemotron_nas, needs=_REMOTE),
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
        _heads(4, 128, index_head_dim=128),
        ("index_n_heads", "index_topk_blocks", "index_local_blocks", "attention_output_gate"),
        _M3,
    ),
    # Recurrent layers
    "bailing_hybrid": Family(
        "BailingMoeV2_5ForCausalLM",
        recurrent.bailing_hybrid,
        inert=(*_OFF, *_DELTA_GATES, "linear_silu", "num_kv_heads_for_linear_attn"),
        needs=_REMOTE,
        aliases=("BailingMoeV3ForCausalLM",),
    ),
    "falcon_h1": Family(
        "FalconH1ForCausalLM",
        recurrent.falcon_h1,
        _heads(8, mamba_d_ssm=1024, **_MAMBA),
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
    "mamba2": Family(
        "Mamba2ForCausalLM", recurrent.mamba2, inert=("chunk_size", "num_attention_heads")
    ),
    "nemotron_h": Family(
        "NemotronHForCausalLM",
        recurrent.nemotron_h,
        _heads(8, 128, mamba_ssm_cache_dtype="float32"),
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
        "OlmoHybridForCausalLM", even_heads(recurrent.olmo_hybrid), inert=_OLMO_DELTA
    ),
    "qwen3_next": Family("Qwen3NextForCausalLM", recurrent.gated_delta, _heads(2, 256), _GATES),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", recurrent.qwen3_5, _heads(4, 256), _GATES),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", recurrent.qwen3_5, _heads(2, 256), _GATES),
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
    # The language models of multimodal ones
    "glm4v_text": Family("", defaults=_heads(2)),
    "glm4v_moe_text": Family("", defaults=_heads(8)),
    "gemma4_unified_text": Family(
        "", attention.gemma4, _heads(4, 256, sliding_window=1024), _GEMMA_PARTS
    ),
    "glm_ocr_text": Family("", defaults=_heads(8)),
    "muse_glimmer_text": Family("", attention.muse_glimmer, _heads(2, 128, sliding_window=2048)),
    "qwen2_vl_text": Family("", attention.qwen3, _heads(8, **_QWEN_WINDOW)),
    "qwen2_5_vl_text": Family("", attention.qwen3, _heads(8, **_QWEN_WINDOW)),
    "qwen3_vl_text": Family("", defaults=_heads(32, 128)),
    "qwen3_vl_moe_text": Family("", defaults=_heads(16)),
}
