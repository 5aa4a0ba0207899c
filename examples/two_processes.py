"""Move a request from one process to two others that share its heads, in another layout.

python examples/two_processes.py
"""

import multiprocessing
import secrets

import torch

import altkv

MODEL = {"layers": 2, "kv_heads": 4, "head_dim": 64, "dtype": "bfloat16"}
PREFILL = altkv.CacheSpec(**MODEL, layout="HND", block_size=16)
DECODE = altkv.CacheSpec(**MODEL, layout="NHD", block_size=64, tp=2)
TOKENS = 20


def keys_and_values() -> torch.Tensor:
    seeded = torch.Generator().manual_seed(0)
    return torch.randn(2, TOKENS, 4, 64, generator=seeded).bfloat16()


def decode(rank: int, ticket: str, sender: str) -> int:
    cache = altkv.PagedCache.allocate(DECODE, rank, num_blocks=8)
    with altkv.Receiver(cache, model="demo") as receiver:
        nbytes = receiver.receive(ticket, [sender], blocks=[5], tokens=range(TOKENS)).result()
    key, _ = altkv.read(cache, 0, slots=range(5 * 64, 5 * 64 + TOKENS))
    assert torch.equal(key, keys_and_values()[0, :, 2 * rank : 2 * rank + 2])
    return nbytes


def prefill() -> None:
    cache = altkv.PagedCache.allocate(PREFILL, num_blocks=8)
    altkv.write(cache, 0, *keys_and_values(), slots=range(2 * 16, 2 * 16 + TOKENS))
    ticket = secrets.token_hex(16)
    with altkv.Sender(cache, model="demo") as sender:
        lease = sender.offer(ticket, blocks=[2, 3], num_tokens=TOKENS)
        with multiprocessing.get_context("spawn").Pool(2) as ranks:
            sizes = ranks.starmap(decode, [(rank, ticket, sender.address) for rank in range(2)])
        lease.result()  # now blocks 2 and 3 may be reused
    print(f"the two ranks received {sizes} bytes")


if __name__ == "__main__":
    prefill()
