"""The multimodal models whose language model altkv knows, by `model_type`."""

from dataclasses import dataclass

from altkv.deploy.configs.families.family import (
    GEMMA_PARTS,
    QWEN_WINDOW,
    Family,
    heads,
)
from altkv.deploy.configs.rules import attention


@dataclass(frozen=True)
class Wrapper:
    """A multimodal model, whose encoders keep no cache and whose `text_config` is a `Family`.

    Attributes:
        architecture: The class that vLLM builds for it.
        text: The language model's family.
        any_text: Whether `text_config` may name another family.
        flat: Whether the language model's keys may be at the top, with no `text_config`.
        aliases: Other names that `architectures` may give.
        within: The key of the only part that vLLM serves, if `text_config` is inside that.
        remote_code: Whether its config class is in the checkpoint.
    """

    architecture: str
    text: str
    any_text: bool = False
    flat: bool = False
    aliases: tuple[str, ...] = ()
    within: str = ""
    remote_code: bool = False


# Language models that are found only within a multimodal one.
FAMILIES = {
    "glm4v_text": Family("", defaults=heads(2)),
    "glm4v_moe_text": Family("", defaults=heads(8)),
    "gemma4_unified_text": Family(
        "", attention.gemma4, heads(4, 256, sliding_window=1024), GEMMA_PARTS
    ),
    "glm_ocr_text": Family("", defaults=heads(8)),
    "muse_glimmer_text": Family("", attention.muse_glimmer, heads(2, 128, sliding_window=2048)),
    "paddleocr_vl_text": Family("", defaults=heads(2, 128)),
    "qwen2_5_omni_text": Family("", attention.qwen3, heads(4, **QWEN_WINDOW)),
    "qwen3_omni_moe_text": Family("", defaults=heads(4)),
    "qwen2_vl_text": Family("", attention.qwen3, heads(8, **QWEN_WINDOW)),
    "qwen2_5_vl_text": Family("", attention.qwen3, heads(8, **QWEN_WINDOW)),
    "qwen3_vl_text": Family("", defaults=heads(32, 128)),
    "qwen3_vl_moe_text": Family("", defaults=heads(16)),
}

WRAPPERS = {
    "audioflamingo3": Wrapper("AudioFlamingo3ForConditionalGeneration", "qwen2", any_text=True),
    "cohere2_vision": Wrapper("Cohere2VisionForConditionalGeneration", "cohere2"),
    "exaone4_5": Wrapper("Exaone4_5_ForConditionalGeneration", "exaone4"),
    "gemma3": Wrapper("Gemma3ForConditionalGeneration", "gemma3_text"),
    "gemma3n": Wrapper("Gemma3nForConditionalGeneration", "gemma3n_text"),
    "gemma4": Wrapper("Gemma4ForConditionalGeneration", "gemma4_text"),
    "gemma4_unified": Wrapper("Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text"),
    "glm4v": Wrapper("Glm4vForConditionalGeneration", "glm4v_text", flat=True),
    "glm4v_moe": Wrapper("Glm4vMoeForConditionalGeneration", "glm4v_moe_text"),
    "glm_ocr": Wrapper("GlmOcrForConditionalGeneration", "glm_ocr_text"),
    "granite_speech": Wrapper("GraniteSpeechForConditionalGeneration", "granite", any_text=True),
    "idefics3": Wrapper("Idefics3ForConditionalGeneration", "llama"),
    "internvl": Wrapper("InternVLForConditionalGeneration", "qwen2", any_text=True),
    "internvl_chat": Wrapper("InternVLChatModel", "qwen2", any_text=True, remote_code=True),
    "kimi_k25": Wrapper("KimiK25ForConditionalGeneration", "deepseek_v3", any_text=True),
    "kimi_k3": Wrapper("KimiK3ForConditionalGeneration", "kimi_linear"),
    "kimi_vl": Wrapper("KimiVLForConditionalGeneration", "deepseek_v2", any_text=True),
    "lfm2_vl": Wrapper("Lfm2VlForConditionalGeneration", "lfm2"),
    "lfm3_vl": Wrapper("Lfm3VlForConditionalGeneration", "lfm3"),
    "llama4": Wrapper("Llama4ForConditionalGeneration", "llama4_text"),
    "llava": Wrapper("LlavaForConditionalGeneration", "llama", any_text=True),
    "llava_next": Wrapper("LlavaNextForConditionalGeneration", "llama", any_text=True),
    "llava_next_video": Wrapper("LlavaNextVideoForConditionalGeneration", "llama", any_text=True),
    "llava_onevision": Wrapper("LlavaOnevisionForConditionalGeneration", "qwen2", any_text=True),
    "minimax_m3_vl": Wrapper("MiniMaxM3SparseForConditionalGeneration", "minimax_m3_vl_text"),
    "mistral3": Wrapper("Mistral3ForConditionalGeneration", "mistral", any_text=True),
    "muse_glimmer": Wrapper("MuseGlimmerForConditionalGeneration", "muse_glimmer_text"),
    "paddleocr_vl": Wrapper("PaddleOCRVLForConditionalGeneration", "paddleocr_vl_text", flat=True),
    "qwen2_5_omni": Wrapper(
        "Qwen2_5OmniModel",
        "qwen2_5_omni_text",
        aliases=("Qwen2_5OmniForConditionalGeneration",),
        within="thinker_config",
    ),
    "qwen2_audio": Wrapper("Qwen2AudioForConditionalGeneration", "qwen2", any_text=True),
    "qwen2_vl": Wrapper("Qwen2VLForConditionalGeneration", "qwen2_vl_text", flat=True),
    "qwen2_5_vl": Wrapper("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl_text", flat=True),
    "qwen3_omni_moe": Wrapper(
        "Qwen3OmniMoeForConditionalGeneration", "qwen3_omni_moe_text", within="thinker_config"
    ),
    "qwen3_vl": Wrapper("Qwen3VLForConditionalGeneration", "qwen3_vl_text"),
    "qwen3_vl_moe": Wrapper("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe_text"),
    "qwen3_5": Wrapper("Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    "qwen3_5_moe": Wrapper("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"),
    "smolvlm": Wrapper("SmolVLMForConditionalGeneration", "llama"),
    "step3_vl": Wrapper("Step3VLForConditionalGeneration", "step3_text"),
}
