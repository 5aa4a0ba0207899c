"""The families of model whose caches altkv can work out, by `model_type`.

To add one, give it a row here. The tests build vLLM's class for every row, and compare.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from altkv.deploy.configs import layers
from altkv.deploy.configs.layers import even_heads, interleaved, periodic, switched_off, uniform
from altkv.deploy.configs.shapes import Needs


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
    """

    architecture: str
    rule: layers.Rule = uniform
    defaults: Mapping[str, Any] = field(default_factory=dict)
    inert: tuple[str, ...] = ()
    needs: Needs = field(default_factory=Needs)


@dataclass(frozen=True)
class Wrapper:
    """A multimodal model, whose encoders keep no cache and whose `text_config` is a `Family`.

    Attributes:
        architecture: The class that vLLM builds for it.
        text: The language model's family.
        any_text: Whether `text_config` may name another family.
        flat: Whether the language model's keys may be at the top, with no `text_config`.
    """

    architecture: str
    text: str
    any_text: bool = False
    flat: bool = False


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
_DELTA_PERIOD = {"full_attention_interval": 4}

# Keys that are inert in several families.
_OFF = ("max_window_layers", "use_sliding_window")
_EXPANDED_HEADS = (
    *("num_key_value_heads", "head_dim", "q_lora_rank"),
    *("qk_head_dim", "qk_nope_head_dim", "v_head_dim"),
)
_PATTERN = ("sliding_window_pattern", "_sliding_window_pattern")
_GEMMA_INPUTS = ("hidden_size_per_layer_input", "vocab_size_per_layer_input")
_MAMBA_KERNELS = ("mamba_chunk_size", "mamba_norm_before_gate", "mamba_rms_norm", "mamba_use_mlp")
_HUNYUAN = ("attention_head_dim", "cla_share_factor")
_GATES = ("attn_output_gate", "use_sliding_window")

_REMOTE = Needs(remote_code=True)
_ALIBI = Needs(gpu_for="ALiBi")
_SINKS = Needs(gpu_for="attention sinks")
_WIDE = Needs(wide_range=True)

_MULTI_QUERY = even_heads(layers.multi_query(layers.full))
_MULTI_HEAD = even_heads(uniform, grouped=False)

# A config with neither `model_type` nor `architectures`. vLLM cannot serve one.
UNNAMED = Family("", layers.as_described, inert=("q_lora_rank", "new_decoder_architecture"))

FAMILIES = {
    # Layers that are all alike
    "arcee": Family("ArceeForCausalLM"),
    "bailing_moe": Family("BailingMoeV2ForCausalLM", inert=_OFF, needs=_REMOTE),
    "bloom": Family("BloomForCausalLM", _MULTI_HEAD, inert=("offset_alibi",), needs=_ALIBI),
    "cohere": Family("CohereForCausalLM"),
    "ernie4_5": Family("Ernie4_5ForCausalLM", defaults=_heads(2, 128)),
    "ernie4_5_moe": Family("Ernie4_5_MoeForCausalLM", defaults=_heads(4)),
    "falcon": Family(
        "FalconForCausalLM",
        _MULTI_QUERY,
        {"multi_query": True},
        ("parallel_attn", "num_ln_in_parallel_attn"),
    ),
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
    "internlm2": Family("InternLM2ForCausalLM", even_heads(uniform), needs=_REMOTE),
    "mimo": Family("MiMoForCausalLM", layers.qwen3, _heads(32, **_QWEN_WINDOW), needs=_REMOTE),
    "minicpm": Family("MiniCPMForCausalLM", even_heads(uniform), needs=_REMOTE),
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
    "qwen3": Family("Qwen3ForCausalLM", layers.qwen3, _7B | _heads(32, 128, **_QWEN_WINDOW)),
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
    # Windows in some layers
    "afmoe": Family(
        "AfmoeForCausalLM",
        periodic("global_attn_every_n_layers"),
        _heads(None, 128, sliding_window=1024, global_attn_every_n_layers=4),
        ("num_dense_layers",),
    ),
    "apertus": Family("ApertusForCausalLM", interleaved),
    "cohere2": Family(
        "Cohere2ForCausalLM",
        even_heads(periodic("sliding_window_pattern", wider=1)),
        {"sliding_window": 4096, "sliding_window_pattern": 4},
        (*_PATTERN, "layer_switch", "order_of_interleaved_layers", "use_parallel_block"),
    ),
    "exaone4": Family(
        "Exaone4ForCausalLM",
        periodic("sliding_window_pattern"),
        _heads(32, sliding_window=4096, sliding_window_pattern=4),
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
        periodic("sliding_window_pattern"),
        _GEMMA | {"sliding_window_pattern": 6},
        _PATTERN,
        _WIDE,
    ),
    "gemma3n_text": Family(
        "Gemma3nForCausalLM",
        layers.gemma3n,
        _size(35, 8, 2048) | _heads(2, 256, sliding_window=512, num_kv_shared_layers=15),
        (*_GEMMA_INPUTS, "activation_sparsity_pattern"),
    ),
    "gemma4_text": Family(
        "Gemma4ForCausalLM",
        layers.gemma4,
        _size(30, 8, 2304) | _heads(4, 256, sliding_window=512, global_head_dim=512),
        (*_GEMMA_INPUTS, "enable_moe_block"),
    ),
    "gpt_oss": Family(
        "GptOssForCausalLM", layers.gpt_oss, _heads(8, 64, sliding_window=128), needs=_SINKS
    ),
    "llama": Family("LlamaForCausalLM", interleaved, _7B),
    "mimo_v2_flash": Family(
        "MiMoV2FlashForCausalLM",
        layers.mimo_v2,
        _heads(4, 192, v_head_dim=128),
        ("attention_chunk_size", "layer_types", "sliding_window", "swa_num_attention_heads"),
    ),
    "mistral": Family("MistralForCausalLM", interleaved, _7B | _heads(8, sliding_window=4096)),
    "ministral": Family("MistralForCausalLM", interleaved, _heads(8, sliding_window=4096)),
    "ministral3": Family("Ministral3ForCausalLM", interleaved, _heads(8, 128)),
    "olmo3": Family("Olmo3ForCausalLM", periodic(4), {"sliding_window": 4096}),
    "qwen2": Family("Qwen2ForCausalLM", layers.qwen2, _7B | _heads(32, **_QWEN_WINDOW)),
    # Layers with their own head counts, or with no attention
    "nemotron-nas": Family("DeciLMForCausalLM", layers.nemotron_nas, needs=_REMOTE),
    # MLA
    "deepseek_v2": Family("DeepseekV2ForCausalLM", layers.latent, _MLA, _EXPANDED_HEADS),
    "deepseek_v3": Family("DeepseekV3ForCausalLM", layers.latent, _MLA, _EXPANDED_HEADS),
    "glm4_moe_lite": Family("Glm4MoeLiteForCausalLM", layers.glm_latent, _MLA, _EXPANDED_HEADS),
    "kimi_k2": Family("DeepseekV3ForCausalLM", layers.latent, _MLA, _EXPANDED_HEADS),
    # Recurrent layers
    "falcon_h1": Family(
        "FalconH1ForCausalLM",
        layers.falcon_h1,
        _heads(8, mamba_d_ssm=1024, **_MAMBA),
        _MAMBA_KERNELS,
    ),
    "granitemoehybrid": Family(
        "GraniteMoeHybridForCausalLM", even_heads(layers.granite_hybrid), _MAMBA, _MAMBA_KERNELS
    ),
    "nemotron_h": Family(
        "NemotronHForCausalLM",
        layers.nemotron_h,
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
    ),
    "qwen3_next": Family(
        "Qwen3NextForCausalLM", layers.gated_delta, _heads(2, 256, **_DELTA_PERIOD), _GATES
    ),
    "qwen3_5_text": Family(
        "Qwen3_5ForCausalLM", layers.qwen3_5, _heads(4, 256, **_DELTA_PERIOD), _GATES
    ),
    "qwen3_5_moe_text": Family(
        "Qwen3_5MoeForCausalLM", layers.qwen3_5, _heads(2, 256, **_DELTA_PERIOD), _GATES
    ),
    # The language models of multimodal ones
    "glm4v_text": Family("", defaults=_heads(2)),
    "glm4v_moe_text": Family("", defaults=_heads(8)),
    "llama4_text": Family(
        "Llama4ForCausalLM",
        layers.full,
        _heads(8, 128, attention_chunk_size=8192),
        inert=("no_rope_layers", "no_rope_layer_interval", "attn_temperature_tuning"),
    ),
    "qwen2_vl_text": Family("", layers.qwen3, _heads(8, **_QWEN_WINDOW)),
    "qwen2_5_vl_text": Family("", layers.qwen3, _heads(8, **_QWEN_WINDOW)),
    "qwen3_vl_text": Family("", defaults=_heads(32, 128)),
    "qwen3_vl_moe_text": Family("", defaults=_heads(16)),
}

WRAPPERS = {
    "cohere2_vision": Wrapper("Cohere2VisionForConditionalGeneration", "cohere2"),
    "gemma3": Wrapper("Gemma3ForConditionalGeneration", "gemma3_text"),
    "gemma3n": Wrapper("Gemma3nForConditionalGeneration", "gemma3n_text"),
    "gemma4": Wrapper("Gemma4ForConditionalGeneration", "gemma4_text"),
    "glm4v": Wrapper("Glm4vForConditionalGeneration", "glm4v_text", flat=True),
    "glm4v_moe": Wrapper("Glm4vMoeForConditionalGeneration", "glm4v_moe_text"),
    "idefics3": Wrapper("Idefics3ForConditionalGeneration", "llama"),
    "internvl": Wrapper("InternVLForConditionalGeneration", "qwen2", any_text=True),
    "kimi_k25": Wrapper("KimiK25ForConditionalGeneration", "deepseek_v3", any_text=True),
    "kimi_vl": Wrapper("KimiVLForConditionalGeneration", "deepseek_v2", any_text=True),
    "llama4": Wrapper("Llama4ForConditionalGeneration", "llama4_text"),
    "llava": Wrapper("LlavaForConditionalGeneration", "llama", any_text=True),
    "llava_next": Wrapper("LlavaNextForConditionalGeneration", "llama", any_text=True),
    "llava_onevision": Wrapper("LlavaOnevisionForConditionalGeneration", "qwen2", any_text=True),
    "mistral3": Wrapper("Mistral3ForConditionalGeneration", "mistral", any_text=True),
    "qwen2_vl": Wrapper("Qwen2VLForConditionalGeneration", "qwen2_vl_text", flat=True),
    "qwen2_5_vl": Wrapper("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl_text", flat=True),
    "qwen3_vl": Wrapper("Qwen3VLForConditionalGeneration", "qwen3_vl_text"),
    "qwen3_vl_moe": Wrapper("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe_text"),
    "qwen3_5": Wrapper("Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    "qwen3_5_moe": Wrapper("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"),
}
