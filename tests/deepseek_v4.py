"""A small DeepSeek V4 with seeded weights, under the names of DeepSeek's own checkpoints."""

import json

import torch
from safetensors.torch import save_file

# Sizes that vLLM's kernels are written for are the real model's. Weights are bf16, so that no fp8
# GEMM is compiled. Experts are chosen by token, so that no rounding can change the choice.
CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "torch_dtype": "bfloat16",
    "vocab_size": 512,
    "num_hidden_layers": 2,
    # The indexer is last: the order in which it lists tokens varies, and so would a later cache.
    "compress_ratios": [128, 4],
    "num_hash_layers": 2,
    "num_nextn_predict_layers": 0,
    "hidden_size": 4096,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 128,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "n_routed_experts": 16,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 256,
    "topk_method": "noaux_tc",
    "hc_mult": 4,
    "max_position_embeddings": 65536,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 4096}
    | {"beta_fast": 32, "beta_slow": 1},
}
# Attention is sharp, and the second layer's outweighs all else, so that one wrong slot shows.
LATENT_GAIN = 2.0
ATTENTION_GAINS = 0.5, 4.0
EXPERT_GAIN = 0.2


def seeded_weights(config=CONFIG):
    """Each matrix keeps the size of its input, but for the gains above."""
    hidden, streams, vocabulary = config["hidden_size"], config["hc_mult"], config["vocab_size"]
    heads, channels, rank = config["num_attention_heads"], config["head_dim"], config["q_lora_rank"]
    groups, experts = config["o_groups"], config["n_routed_experts"]
    index_heads, index_channels = config["index_n_heads"], config["index_head_dim"]
    outputs, inner = groups * config["o_lora_rank"], config["moe_intermediate_size"]
    generator, weights = torch.Generator().manual_seed(0), {}

    def matrix(name, rows, columns, gain=1.0, dtype=torch.bfloat16):
        values = torch.randn(rows, columns, generator=generator)
        weights[name] = values.mul_(gain * columns**-0.5).to(dtype)

    def norm(name, size, gain=1.0):
        weights[f"{name}.weight"] = torch.full((size,), gain, dtype=torch.bfloat16)

    def mixer(name, mixes, scales):
        matrix(f"{name}_fn", mixes, streams * hidden, dtype=torch.float32)
        weights[f"{name}_base"] = torch.zeros(mixes)
        weights[f"{name}_scale"] = torch.full((scales,), 0.1)

    def compressor(name, ratio, size):
        width = 2 * size if ratio == 4 else size  # at that ratio, groups overlap
        matrix(f"{name}.wkv.weight", width, hidden)
        matrix(f"{name}.wgate.weight", width, hidden)
        matrix(f"{name}.ape", ratio, width, dtype=torch.float32)
        norm(f"{name}.norm", size, LATENT_GAIN)

    matrix("embed.weight", vocabulary, hidden, gain=hidden**0.5)
    for layer, ratio in enumerate(config["compress_ratios"]):
        attn, ffn = f"layers.{layer}.attn", f"layers.{layer}.ffn"
        for half in ("attn", "ffn"):
            mixer(f"layers.{layer}.hc_{half}", (2 + streams) * streams, scales=3)
            norm(f"layers.{layer}.{half}_norm", hidden)
        weights[f"{attn}.attn_sink"] = torch.zeros(heads)
        matrix(f"{attn}.wq_a.weight", rank, hidden)
        norm(f"{attn}.q_norm", rank)
        matrix(f"{attn}.wq_b.weight", heads * channels, rank)
        matrix(f"{attn}.wkv.weight", channels, hidden)
        norm(f"{attn}.kv_norm", channels, LATENT_GAIN)
        matrix(f"{attn}.wo_a.weight", outputs, heads * channels // groups)
        matrix(f"{attn}.wo_b.weight", hidden, outputs, ATTENTION_GAINS[layer])
        compressor(f"{attn}.compressor", ratio, channels)
        if ratio == 4:
            matrix(f"{attn}.indexer.wq_b.weight", index_heads * index_channels, rank)
            matrix(f"{attn}.indexer.weights_proj.weight", index_heads, hidden)
            compressor(f"{attn}.indexer.compressor", ratio, index_channels)

        matrix(f"{ffn}.gate.weight", experts, hidden)
        order = torch.rand(vocabulary, experts, generator=generator).argsort()
        weights[f"{ffn}.gate.tid2eid"] = order[:, : config["num_experts_per_tok"]].contiguous()
        for expert in ("shared_experts", *(f"experts.{n}" for n in range(experts))):
            matrix(f"{ffn}.{expert}.w1.weight", inner, hidden)
            matrix(f"{ffn}.{expert}.w3.weight", inner, hidden)
            matrix(f"{ffn}.{expert}.w2.weight", hidden, inner, EXPERT_GAIN)
    mixer("hc_head", streams, scales=1)
    norm("norm", hidden)
    matrix("head.weight", vocabulary, hidden)
    return weights


def save_deepseek_v4(folder, config=CONFIG):
    """It has no tokenizer, so vLLM needs `--skip-tokenizer-init`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(seeded_weights(config), folder / "model.safetensors")
    return str(folder)
