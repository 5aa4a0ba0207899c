"""A model that needs no download, for engines whose answers are compared."""

from pathlib import Path
from typing import Any

import torch

# Weights large enough for every cached token to matter.
COMMON_SETTINGS = {"vocab_size": 512, "max_position_embeddings": 2048, "initializer_range": 0.08}


def save_seeded(kind: str, settings: dict[str, Any], folder: Path, device: str = "cpu") -> str:
    """Save a bf16 model with seeded weights, and a tokenizer whose words are w0, w1 and so on.

    Args:
        kind: Its `model_type` in transformers.
        settings: Its config, over `COMMON_SETTINGS`.
        folder: Where to save it.
        device: Where the weights are drawn. Each kind of device draws different ones.

    Returns:
        The path to give vLLM.
    """
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
    from transformers.utils import logging

    logging.disable_progress_bar()
    config = AutoConfig.for_model(kind, **COMMON_SETTINGS | settings)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config)
    for key, weight in model.named_parameters():
        if key.endswith("A_log"):  # slow decay, so that the state remembers the whole prompt
            weight.data.uniform_(-5, -2)
    model.bfloat16().save_pretrained(folder)
    vocabulary = {f"w{n}": n for n in range(config.vocab_size)}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return str(folder)
