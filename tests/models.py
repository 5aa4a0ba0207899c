"""Models for the engine tests, and what transformers makes of them."""

import json

import torch

from altkv.harness.model import save_seeded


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
MAMBA = SMALL | {
    "hybrid_override_pattern": "M*M-M*",
    "num_key_value_heads": 2,
    "head_dim": 64,
    "mamba_num_heads": 8,
    "mamba_head_dim": 32,
    "ssm_state_size": 32,
    "chunk_size": 32,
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
}


def save_model(name, folder):
    return save_seeded(*MODELS[name], folder)


def logprobs_of(folder, prompt, tokens):
    """transformers' log-probability, in float32, of each of `tokens` after `prompt`."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(tokens)), tokens]


def save_adapter(model, folder, seed=0):
    """Write a LoRA adapter for a Llama as PEFT does, large enough to change keys and values."""
    from safetensors.torch import save_file
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(model)
    rank = 8
    kv_width = config.num_key_value_heads * config.head_dim
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for layer in range(config.num_hidden_layers):
        for module in ("k_proj", "v_proj"):
            name = f"base_model.model.model.layers.{layer}.self_attn.{module}"
            down = torch.randn(rank, config.hidden_size, generator=generator)
            up = torch.randn(kv_width, rank, generator=generator)
            weights[f"{name}.lora_A.weight"] = down * config.hidden_size**-0.5
            weights[f"{name}.lora_B.weight"] = up * 0.1
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    settings["target_modules"] = ["k_proj", "v_proj"]
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return str(folder)
