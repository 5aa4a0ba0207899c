"""The cache that the benchmarks move, unless a case says otherwise: Llama-3-8B's."""

from typing import Any

BLOCK = 16
LLAMA: dict[str, Any] = {
    "layers": 32,
    "kv_heads": 8,
    "head_dim": 128,
    "dtype": "bf16",
    "layout": "HND",
}
