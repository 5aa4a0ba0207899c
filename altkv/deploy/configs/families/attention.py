"""The families that keep keys and values in every layer that has a cache."""

from typing import Any

from altkv.deploy.configs.families.family import (
    GEMMA_PARTS,
    QWEN_WINDOW,
    REMOTE,
    WINDOW_SWITCHES,
    Family,
    heads,
)
from altkv.deploy.configs.rules import attention, latent
from altkv.deploy.configs.rules.attention import (
    WINDOW_PERIOD,
    as_listed,
    interleaved,
    periodic,
    switched_off,
    uniform,
)
from altkv.deploy.configs.rules.common import even_heads
from altkv.deploy.configs.shapes import Needs


def _size(depth: int, heads: int, hidden: int) -> dict[str, Any]:
    """Only for families that are found as a `text_config`, which may omit even these."""
    return {"num_hidden_layers": depth, "num_attention_heads": heads, "hidden_size": hidden}


_7B = _size(32, 32, 4096)
_GEMMA = _size(26, 8, 2304) | heads(4, 256, sliding_window=4096)

# Keys that are inert in several families.
_PATTERN = ("sliding_window_pattern", "_sliding_window_pattern")
_STEP = ("use_head_wise_attn_gate", "use_rope_layers", "num_sliding_attention_heads")
_MIMO = (
    *("attention_chunk_size", "layer_types", "sliding_window", "swa_num_attention_heads"),
    "attention_projection_layout",
)
_HUNYUAN = ("attention_head_dim", "cla_share_factor")

_ALIBI = Needs(gpu_for="ALiBi")
_WIDE = Needs(wide_range=True)

_MULTI_QUERY = even_heads(attention.multi_query(attention.full))
_MULTI_HEAD = even_heads(uniform, grouped=False)

# A config with neither `model_type` nor `architectures`. vLLM cannot serve one.
UNNAMED = Family("", attention.as_described, inert=("q_lora_rank", "new_decoder_architecture"))

FAMILIES = {
    # Layers that are all alike
    "arcee": Family("ArceeForCausalLM"),
    "bailing_moe": Family(
        "BailingMoeV2ForCausalLM",
        inert=WINDOW_SWITCHES,
        needs=REMOTE,
        aliases=("BailingMoeForCausalLM",),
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
    "ernie4_5": Family("Ernie4_5ForCausalLM", defaults=heads(2, 128)),
    "ernie4_5_moe": Family("Ernie4_5_MoeForCausalLM", defaults=heads(4)),
    "falcon": Family(
        "FalconForCausalLM",
        _MULTI_QUERY,
        {"multi_query": True},
        ("parallel_attn", "num_ln_in_parallel_attn"),
    ),
    "flex_olmo": Family("FlexOlmoForCausalLM"),
    "gemma": Family("GemmaForCausalLM", defaults=_size(28, 16, 3072) | heads(16, 256)),
    "glm": Family("GlmForCausalLM", defaults=heads(2, 128)),
    "glm4": Family("Glm4ForCausalLM", defaults=heads(2, 128), needs=_WIDE),
    "glm4_moe": Family("Glm4MoeForCausalLM", defaults=heads(8)),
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
    "hy_v3": Family("HYV3ForCausalLM", defaults=heads(8, 128)),
    "hyperclovax": Family("HyperCLOVAXForCausalLM"),
    "internlm2": Family("InternLM2ForCausalLM", even_heads(uniform), needs=REMOTE),
    "jais2": Family("Jais2ForCausalLM"),
    "mimo": Family("MiMoForCausalLM", attention.qwen3, heads(32, **QWEN_WINDOW), needs=REMOTE),
    "minicpm": Family("MiniCPMForCausalLM", even_heads(uniform), needs=REMOTE),
    "minicpm3": Family(
        "MiniCPM3ForCausalLM",
        attention.minicpm3,
        {"qk_nope_head_dim": 64, "qk_rope_head_dim": 32},
        (*latent.EXPANDED_HEADS, "kv_lora_rank"),
    ),
    "minimax_m2": Family("MiniMaxM2ForCausalLM", defaults=heads(8, 128), inert=("attn_type_list",)),
    "mixtral": Family("MixtralForCausalLM", defaults=heads(8)),
    "nemotron": Family("NemotronForCausalLM", inert=("kv_channels",)),
    "olmo": Family("OlmoForCausalLM"),
    "olmo2": Family("Olmo2ForCausalLM"),
    "olmoe": Family("OlmoeForCausalLM"),
    "opt": Family("OPTForCausalLM", _MULTI_HEAD, inert=("do_layer_norm_before",)),
    "phi": Family("PhiForCausalLM"),
    "phi3": Family("Phi3ForCausalLM", inert=("full_attn_mod", "interpolate_factor")),
    "phimoe": Family("PhiMoEForCausalLM", defaults=heads(8)),
    "qwen2_moe": Family("Qwen2MoeForCausalLM", switched_off(uniform), heads(16), WINDOW_SWITCHES),
    "qwen3": Family("Qwen3ForCausalLM", attention.qwen3, _7B | heads(32, 128, **QWEN_WINDOW)),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", switched_off(uniform), heads(4), WINDOW_SWITCHES),
    "seed_oss": Family("SeedOssForCausalLM", defaults=heads(8, 128)),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        switched_off(uniform),
        heads(4),
        (*WINDOW_SWITCHES, "no_rope_layers", "no_rope_layer_interval"),
    ),
    "stablelm": Family("StableLmForCausalLM", defaults=heads(32)),
    "starcoder2": Family("Starcoder2ForCausalLM", defaults=heads(2)),
    "step3_text": Family("Step3TextForCausalLM", attention.step3, {"head_dim": 256}),
    # Windows in some layers
    "afmoe": Family(
        "AfmoeForCausalLM",
        periodic(4, key="global_attn_every_n_layers"),
        heads(None, 128, sliding_window=1024),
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
        heads(None, 128, sliding_window=4096, sliding_window_pattern=4)
        | {"prefix_dense_sliding_window_pattern": 1},
        ("use_parallel_block",),
    ),
    "cwm": Family("CwmForCausalLM", periodic(4, place=0), heads(8, 128, sliding_window=8192)),
    "exaone4": Family(
        "Exaone4ForCausalLM",
        periodic(4, key=WINDOW_PERIOD),
        heads(32, sliding_window=4096),
    ),
    "exaone_moe": Family(
        "ExaoneMoeForCausalLM",
        attention.exaone_moe,
        heads(32, sliding_window=4096),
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
        _size(35, 8, 2048) | heads(2, 256, sliding_window=512, num_kv_shared_layers=15),
        GEMMA_PARTS,
    ),
    "gemma4_text": Family(
        "Gemma4ForCausalLM",
        attention.gemma4,
        _size(30, 8, 2304) | heads(4, 256, sliding_window=512),
        GEMMA_PARTS,
    ),
    "gpt_oss": Family("GptOssForCausalLM", attention.gpt_oss, heads(8, 64, sliding_window=128)),
    "granite_swa": Family(
        "GraniteSWAForCausalLM", periodic(4, place=0), heads(4, sliding_window=128)
    ),
    "granitemoe_swa": Family(
        "GraniteMoeSWAForCausalLM", even_heads(periodic(4, place=0)), {"sliding_window": 128}
    ),
    "kolibri1": Family("Kolibri1ForCausalLM", periodic(5), heads(4, 128, sliding_window=513)),
    "laguna": Family(
        "LagunaForCausalLM",
        as_listed,
        heads(8, 128, sliding_window=512),
        ("num_attention_heads_per_layer", "swa_rope_parameters"),
    ),
    "llama": Family("LlamaForCausalLM", interleaved, _7B),
    "mellum": Family(
        "MellumForCausalLM", as_listed, heads(4, 128, sliding_window=1024), WINDOW_SWITCHES
    ),
    "mimo_v2": Family("MiMoV2ForCausalLM", attention.mimo_v2, inert=_MIMO, needs=REMOTE),
    "mimo_v2_flash": Family(
        "MiMoV2FlashForCausalLM",
        attention.mimo_v2,
        heads(4, 192, v_head_dim=128),
        _MIMO,
    ),
    "mistral": Family("MistralForCausalLM", interleaved, _7B | heads(8, sliding_window=4096)),
    "ministral": Family("MistralForCausalLM", interleaved, heads(8, sliding_window=4096)),
    "ministral3": Family("Ministral3ForCausalLM", interleaved, heads(8, 128)),
    "olmo3": Family("Olmo3ForCausalLM", periodic(4), {"sliding_window": 4096}),
    "qwen2": Family("Qwen2ForCausalLM", attention.qwen2, _7B | heads(32, **QWEN_WINDOW)),
    "step3p5": Family("Step3p5ForCausalLM", attention.step3p5, heads(8, 128), _STEP),
    "vaultgemma": Family(
        "VaultGemmaForCausalLM", periodic(2), _GEMMA | {"attn_logit_softcapping": 50.0}
    ),
    # Chunks in some layers
    "llama4_text": Family(
        "Llama4ForCausalLM",
        attention.llama4,
        heads(8, 128, attention_chunk_size=8192, no_rope_layer_interval=4),
        ("attn_temperature_tuning",),
    ),
    # Layers with their own head counts, or with no attention
    "nemotron-nas": Family("DeciLMForCausalLM", attention.nemotron_nas, needs=REMOTE),
}
