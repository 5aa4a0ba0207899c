"""Models for the engine tests, and what transformers makes of them."""

import json

import torch
from safetensors.torch import load_file, save_file

from altkv.harness.model import save_seeded
from deepseek_v4 import save_deepseek_v4


def greedy_tokens(name, prompt, count):
    """The prompt's token ids, and the ids that follow it by argmax in float32."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = prompt_ids = AutoTokenizer.from_pretrained(name)(prompt).input_ids
    with torch.no_grad():
        for _ in range(count):
            ids = [*ids, int(model(torch.tensor([ids])).logits[0, -1].argmax())]
    return prompt_ids, ids[len(prompt_ids) :]


SMALL = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}
WINDOW = 32
CHUNK = 96
MAMBA = SMALL | {
    "hybrid_override_pattern": "M*M-M*",
    "num_key_value_heads": 2,
    "head_dim": 64,
    "mamba_num_heads": 8,
    "mamba_head_dim": 32,
    "ssm_state_size": 32,
    "chunk_size": 32,
}
# With one layer, no value that is rounded to fp8 depends on the order of a sum over ranks.
SPARSE = SMALL | {
    "num_hidden_layers": 1,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 8,
    "q_lora_rank": 64,
    "index_n_heads": 8,
    "index_topk": 64,
}

# name: transformers' model type and its settings
MODELS = {
    "llama": (
        "llama",
        SMALL
        | {"hidden_size": 512, "intermediate_size": 1024}
        | {"num_hidden_layers": 4, "num_key_value_heads": 4},
    ),
    "two-heads": ("llama", SMALL | {"num_hidden_layers": 5, "num_key_value_heads": 2}),
    "two-layers": ("llama", SMALL | {"num_hidden_layers": 2, "num_key_value_heads": 4}),
    "one-layer": ("llama", SMALL | {"hidden_size": 512, "num_hidden_layers": 1}),
    "gemma3": (
        "gemma3_text",
        SMALL
        | {"num_hidden_layers": 5, "num_key_value_heads": 4, "head_dim": 64}
        | {"layer_types": ["sliding_attention", "full_attention"] * 2 + ["sliding_attention"]}
        | {"sliding_window": WINDOW, "query_pre_attn_scalar": 64, "tie_word_embeddings": False},
    ),
    # Its full layers have one large head, in a padded page, and its last two layers share caches.
    "gemma4": (
        "gemma4_text",
        SMALL
        | {"num_hidden_layers": 6, "num_kv_shared_layers": 2, "sliding_window": WINDOW}
        | {"layer_types": ["sliding_attention", "full_attention"] * 3}
        | {"num_key_value_heads": 4, "head_dim": 32, "attention_k_eq_v": True}
        | {"num_global_key_value_heads": 1, "global_head_dim": 96}
        | {"hidden_size_per_layer_input": 0, "tie_word_embeddings": False},
    ),
    # V is narrower than K, and the window layers have twice the heads. The later fields are vLLM's.
    "mimo": (
        "mimo_v2_flash",
        SMALL
        | {"num_hidden_layers": 3, "num_key_value_heads": 1, "head_dim": 48, "v_head_dim": 32}
        | {"layer_types": ["full_attention"] + ["sliding_attention"] * 2}
        | {"mlp_layer_types": ["dense"] * 3, "hybrid_layer_pattern": [0, 1, 1]}
        | {"swa_num_attention_heads": 8, "swa_num_key_value_heads": 2, "swa_head_dim": 48}
        | {"swa_v_head_dim": 32, "sliding_window_size": WINDOW - 1, "layernorm_epsilon": 1e-5},
    ),
    "mla": (
        "deepseek_v3",
        SMALL
        | {"num_hidden_layers": 3, "first_k_dense_replace": 3, "num_key_value_heads": 8}
        | {"q_lora_rank": 64},
    ),
    "mamba": ("nemotron_h", MAMBA | {"n_groups": 2}),
    "mamba-one-group": ("nemotron_h", MAMBA | {"n_groups": 1}),
    "delta-net": (
        "qwen3_5_text",
        SMALL
        | {"num_hidden_layers": 4, "num_key_value_heads": 2, "head_dim": 64}
        | {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        | {"linear_key_head_dim": 32, "linear_value_head_dim": 64},
    ),
    # Its first and third layers attend within a chunk. Every second layer has experts.
    "llama4": (
        "llama4_text",
        SMALL
        | {"num_hidden_layers": 4, "num_key_value_heads": 2, "head_dim": 32}
        | {"attention_chunk_size": CHUNK, "no_rope_layers": [1, 0, 1, 0]}
        | {"intermediate_size_mlp": 256, "num_local_experts": 2, "interleave_moe_layer_step": 2},
    ),
    "gpt-oss": (
        "gpt_oss",
        SMALL
        | {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 64}
        | {"sliding_window": WINDOW, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "lfm2": (
        "lfm2",
        SMALL
        | {"num_hidden_layers": 3, "num_key_value_heads": 2, "full_attn_idxs": [1]}
        | {"block_auto_adjust_ff_dim": False}
        | {"conv_dim": 256, "block_dim": 256},  # vLLM's names for the hidden size
    ),
    # Each layer has both attention and Mamba 2.
    "falcon-h1": (
        "falcon_h1",
        SMALL
        | {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 64}
        | {"mamba_d_ssm": 256, "mamba_n_heads": 8, "mamba_d_head": 32, "mamba_n_groups": 2}
        | {"mamba_d_state": 32, "mamba_chunk_size": 32},
    ),
    # `linear_attn_config` counts layers from 1.
    "kimi-linear": (
        "kimi_linear",
        SMALL
        | {"num_hidden_layers": 3, "first_k_dense_replace": 3, "num_key_value_heads": 8}
        | {"mla_use_nope": True, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        | {
            "linear_attn_config": {"kda_layers": [1, 3], "full_attn_layers": [2]}
            | {"num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 4}
        },
    ),
    "granite4": (
        "granitemoehybrid",
        SMALL
        | {"num_hidden_layers": 2, "num_key_value_heads": 2, "layer_types": ["mamba", "attention"]}
        | {"mamba_n_heads": 8, "mamba_d_state": 32, "mamba_expand": 1, "mamba_chunk_size": 32}
        | {"num_local_experts": 4, "shared_intermediate_size": 256, "attention_multiplier": 0.2},
    ),
    "deepseek-v3.2": ("deepseek_v32", SPARSE),
    "glm-5": ("glm_moe_dsa", SPARSE | {"indexer_rope_interleave": True}),
}


def save_model(name, folder):
    if name == "llava":
        return save_llava(folder)
    if name == "mla-mtp":
        return save_with_mtp(folder)
    if name == "deepseek-v4":
        return save_deepseek_v4(folder)
    path = save_seeded(*MODELS[name], folder)
    if name == "kimi-linear":  # transformers saves dense layers under the experts' name
        rename_weights(folder, "block_sparse_moe", "mlp")
    return path


def rename_weights(folder, saved, loaded):
    """For a weight that transformers saves under another name than vLLM loads."""
    file = folder / "model.safetensors"
    weights = load_file(file).items()
    save_file({name.replace(saved, loaded): weight.clone() for name, weight in weights}, file)


def save_llava(folder):
    """The "two-heads" model behind a vision tower, which makes 64 tokens of an image."""
    import transformers

    language = transformers.AutoConfig.from_pretrained(save_model("two-heads", folder))
    vision = transformers.CLIPVisionConfig(
        hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
    )
    vision.update({"image_size": 32, "patch_size": 4})
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=language, image_token_index=511, image_seq_length=64
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).bfloat16().save_pretrained(folder)
    rename_weights(folder, "vision_tower.", "vision_tower.vision_model.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, extra_special_tokens={"image_token": "w511"}
    )
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    template = (
        "{% for message in messages %}{% for part in message['content'] %}"
        "{{ 'w511' if part['type'] == 'image' else part['text'] }} {% endfor %}{% endfor %}"
    )
    processor = transformers.LlavaProcessor(
        images,
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template,
    )
    processor.save_pretrained(folder)
    return str(folder)


def save_drafter(model, folder):
    """Write an EAGLE drafter of one layer for the Llama that has this name in `MODELS`."""
    kind, settings = MODELS[model]
    save_seeded(kind, settings | {"num_hidden_layers": 1}, folder)
    file = folder / "model.safetensors"
    weights = {
        name.removeprefix("model."): weight.clone()
        for name, weight in load_file(file).items()
        if name.startswith("model.layers.") and "input_layernorm" not in name
    }
    size = settings["hidden_size"]
    joiner = torch.randn(size, 2 * size, generator=torch.Generator().manual_seed(0))
    save_file(weights | {"fc.weight": joiner * (2 * size) ** -0.5}, file)
    return str(folder)


def save_with_mtp(folder):
    """A DeepSeek V3 of two layers and a third that predicts a further token, as MTP has it."""
    kind, settings = MODELS["mla"]
    save_seeded(kind, settings, folder)
    size, last = settings["hidden_size"], settings["num_hidden_layers"] - 1
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_hidden_layers": last, "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))

    file = folder / "model.safetensors"
    weights = load_file(file)
    joiner = torch.randn(size, 2 * size, generator=torch.Generator().manual_seed(0))
    own = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), weights["model.norm.weight"])
    own |= {"eh_proj": joiner * (2 * size) ** -0.5, "shared_head.head": weights["lm_head.weight"]}
    own |= {"embed_tokens": weights["model.embed_tokens.weight"]}
    weights |= {f"model.layers.{last}.{name}.weight": weight for name, weight in own.items()}
    save_file({name: weight.clone() for name, weight in weights.items()}, file)
    return str(folder)


def rounding_cache(config):
    """A cache for transformers that rounds as DeepSeek V3.2's does in vLLM, with `fp8_ds_mla`."""
    from transformers import DynamicCache

    def rounded(values):
        groups = values.unflatten(-1, (-1, 128))
        scales = 2 ** (groups.abs().amax(-1, keepdim=True) / 448).log2().ceil()
        return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)

    class RoundingCache(DynamicCache):
        def update(self, latents, rotary, *args, **kwargs):
            return super().update(rounded(latents), rotary.bfloat16().float(), *args, **kwargs)

        def update_indexer(self, keys, layer):
            return super().update_indexer(rounded(keys), layer)

    return RoundingCache(config=config)


def logprobs_of(folder, prompt, tokens):
    """transformers' log-probability, in float32, of each of `tokens` after `prompt`."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    is_sparse = hasattr(model.config, "index_topk")
    options = {"cache": rounding_cache(model.config)} if is_sparse else {}
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens]), **options).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(tokens)), tokens]


def save_adapter(model, folder, seed=0, modules=("k_proj", "v_proj")):
    """Write a LoRA adapter for a Llama as PEFT does, large enough to change keys and values."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(model)
    rank = 8
    kv_width = config.num_key_value_heads * config.head_dim
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for layer in range(config.num_hidden_layers):
        for module in modules:
            width = config.num_attention_heads * config.head_dim if module == "q_proj" else kv_width
            name = f"base_model.model.model.layers.{layer}.self_attn.{module}"
            down = torch.randn(rank, config.hidden_size, generator=generator)
            up = torch.randn(width, rank, generator=generator)
            weights[f"{name}.lora_A.weight"] = down * config.hidden_size**-0.5
            weights[f"{name}.lora_B.weight"] = up * 0.1
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    settings["target_modules"] = list(modules)
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return str(folder)
