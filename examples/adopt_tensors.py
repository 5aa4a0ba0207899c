"""Convert a request between two engines' own tensors: bf16 as SGLang keeps it, to vLLM's fp8.

python examples/adopt_tensors.py
"""

import torch

import altkv

model = {"layers": 2, "kv_heads": 4, "head_dim": 64}

# A key tensor and a value tensor for each layer, in blocks of one token.
sglang_tensors = [tuple(torch.randn(2, 100, 1, 4, 64, dtype=torch.bfloat16)) for _ in range(2)]
spec = altkv.CacheSpec(**model, dtype="bf16", layout="LKBNHD", block_size=1)
src = altkv.PagedCache.adopt(spec, sglang_tensors, axes="BNHD")

# One tensor of bytes for each layer, with K and V side by side in each row.
vllm_tensors = [torch.zeros(8, 4, 16, 128, dtype=torch.uint8) for _ in range(2)]
spec = altkv.CacheSpec(**model, dtype="fp8_e4m3", layout="HND", block_size=16)
dst = altkv.PagedCache.adopt(spec, vllm_tensors, axes="BHNC", k_scale=0.02, v_scale=0.02)

altkv.reshard(src, [70, 3, 41], dst, [6], tokens=range(3))

key, _ = altkv.read(dst, 0, [6 * 16, 6 * 16 + 1, 6 * 16 + 2], dtype=torch.float32)
original = sglang_tensors[0][0][[70, 3, 41], 0].float()
torch.testing.assert_close(key, original, rtol=1 / 16, atol=1e-4)  # e4m3 keeps four bits
print(f"rounding changed the keys by at most {(key - original).abs().max():.3f}")
