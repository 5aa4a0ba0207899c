"""Time `write` beside vLLM's writers, `reshard` beside a plain copy, and Pallas beside Triton.

It needs a GPU, vLLM, and JAX with CUDA:

    python -P benchmarks/kernels.py

Every result is checked before it is timed. See docs/performance.md for the method.
"""

import random
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import triton
import vllm
from vllm._custom_ops import reshape_and_cache_flash
from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash

import altkv

HEAD_DIM, BLOCK = 128, 16
ROTATION_BYTES = 1 << 28  # several times an H100's L2
ROUNDS = 15
PROFILED_ROUNDS = 5

LLAMA = {"layers": 32, "kv_heads": 8, "head_dim": HEAD_DIM, "dtype": "bf16", "layout": "HND"}
MLA = {"layers": 61, "kv_heads": 1, "head_dim": 576, "v_head_dim": 0}
NHD = {"layout": "NHD"}
# How the source and the destination differ from Llama-3-8B's cache.
RESHARDS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "HND to NHD": ({}, NHD),
    "HND to NHD, 4 of 8 heads": ({}, NHD | {"tp": 2}),
    "NHD to HND": (NHD, {}),
    "NHD to HND, 4 of 8 heads": (NHD, {"tp": 2}),
    "bf16 to e4m3": ({}, NHD | {"dtype": "e4m3"}),
    "e4m3 to bf16": ({"dtype": "e4m3"}, NHD),
    "e4m3 to e5m2": ({"dtype": "e4m3"}, NHD | {"dtype": "e5m2"}),
    "fp16 to bf16": ({"dtype": "fp16"}, NHD),
    "HND to rocm": ({}, {"layout": "rocm"}),
    "rocm to HND": ({"layout": "rocm"}, {}),
    "HND to rocm-shuffle": ({}, {"layout": "rocm-shuffle"}),
    "HND to tpu": ({}, {"layout": "tpu"}),
    "DeepSeek-V3 latents": (MLA, MLA),
    "DeepSeek-V3 latents, fp8_ds_mla": (MLA | {"dtype": "fp8_ds_mla"},) * 2,
}
PALLAS_RESHARDS = (
    "HND to NHD",
    "NHD to HND",
    "HND to NHD, 4 of 8 heads",
    "bf16 to e4m3",
    "e4m3 to bf16",
    "DeepSeek-V3 latents",
)

Call = Callable[[], object]


def time_in_turns(runs: dict[str, Call], calls: int) -> dict[str, float]:
    """The median microseconds for one of the `calls` that each run makes."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            run()  # keeps the GPU busy while the timed run is queued
            start.record()
            run()
            end.record()
            end.synchronize()
            samples[name].append(start.elapsed_time(end) * 1e3 / calls)
    return {name: statistics.median(times) for name, times in samples.items()}


def captured(calls: Sequence[Call]) -> Call:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph.replay


def write_inputs(heads: int, tokens: int, dtype: str, layout: str) -> Any:
    """A cache with enough layers to rotate through, their keys and values, and the slots."""
    layers = min(256, max(4, ROTATION_BYTES // (tokens * heads * HEAD_DIM * 4)))
    spec = altkv.CacheSpec(
        layers=layers, kv_heads=heads, head_dim=HEAD_DIM, dtype=dtype, layout=layout
    )
    blocks = max(64, 2 * tokens // BLOCK)
    cache = altkv.PagedCache.allocate(spec, num_blocks=blocks, device="cuda")
    table = torch.randperm(blocks, device="cuda")
    slots = (table[:, None] * BLOCK + torch.arange(BLOCK, device="cuda")).flatten()[:tokens]

    # K and V are slices of a fused QKV tensor with four query heads to each, as in Llama 3.
    qkv = torch.randn(layers, tokens, 6 * heads, HEAD_DIM, dtype=torch.bfloat16, device="cuda")
    _, keys, values = qkv.split([4 * heads, heads, heads], dim=2)
    return cache, keys, values, slots


def time_write(heads: int, tokens: int, dtype: str, layout: str) -> dict[str, float]:
    cache, keys, values, slots = write_inputs(heads, tokens, dtype, layout)
    layers, blocks = cache.spec.layers, cache.num_blocks
    pages = cache.buffer.view(torch.uint8 if dtype == "fp8" else cache.dtype)
    if layout == "HND":
        pages = pages.view(layers, blocks, heads, BLOCK, -1).transpose(2, 3)
    else:
        pages = pages.view(layers, blocks, BLOCK, heads, -1)
    one = torch.ones((), device="cuda")

    def theirs(writer: Callable[..., None], layer: int) -> None:
        name = "fp8" if dtype == "fp8" else "auto"
        writer(keys[layer], values[layer], *pages[layer].chunk(2, dim=-1), slots, name, one, one)

    def ours(layer: int, backend: str = "triton") -> None:
        altkv.write(cache, layer, keys[layer], values[layer], slots, backend=backend)

    writers = {
        "altkv": ours,
        "vLLM Triton": partial(theirs, triton_reshape_and_cache_flash),
        "vLLM CUDA": partial(theirs, reshape_and_cache_flash),
    }
    ours(1, backend="torch")
    expected = pages[1].clone()
    for name, writer in writers.items():
        pages[1].zero_()
        writer(1)
        if not torch.equal(pages[1], expected):
            raise SystemExit(f"{name} wrote the wrong bytes")
    graphs = {
        name: captured([partial(writer, layer) for layer in range(layers)])
        for name, writer in writers.items()
    }
    return time_in_turns(graphs, layers)


def checked_reshard(case: str, backend: str) -> Any:
    """A reshard of 8,192 tokens from block 16 to block 64, and a copy of as many bytes."""
    tokens, sides = 8192, []
    for fields, size, scale in zip(RESHARDS[case], (BLOCK, 64), (0.7, 1.3), strict=True):
        spec, pool = altkv.CacheSpec(**LLAMA | fields, block_size=size), 2 * tokens // size
        scales = {"k_scale": scale, "v_scale": 2 * scale} if spec.scaled else {}
        cache = altkv.PagedCache.allocate(
            spec, spec.tp - 1, num_blocks=pool, device="cuda", **scales
        )
        sides.append((cache, random.sample(range(pool), tokens // size)))
    (src, src_blocks), (dst, dst_blocks) = sides
    src.buffer.random_(0x78)  # no NaN in any format, as a converted one's bits are not defined
    reshard = partial(altkv.reshard, src, src_blocks, dst, dst_blocks, range(tokens))

    reshard(backend="torch")
    expected = dst.buffer.clone()
    dst.buffer.zero_()
    reshard(backend=backend)
    if not torch.equal(dst.buffer, expected):
        raise SystemExit("reshard moved the wrong bytes")

    size = sum(cache.spec.token_bytes(dst.holding) for cache in (src, dst)) * tokens // 2
    original = torch.randint(256, (size,), dtype=torch.uint8, device="cuda")
    copy = partial(torch.empty_like(original).copy_, original)
    return partial(reshard, backend=backend), copy, size


def time_reshard(case: str) -> dict[str, float]:
    """TB/s, read plus written."""
    calls = 10
    reshard, copy, size = checked_reshard(case, "triton")
    moves: dict[str, Call] = {"altkv": reshard, "plain copy": copy}
    runs = {name: lambda move=move: [move() for _ in range(calls)] for name, move in moves.items()}
    return {name: 2 * size / micros / 1e6 for name, micros in time_in_turns(runs, calls).items()}


def device_time(calls: Sequence[Call]) -> float:
    """The median microseconds that the GPU works for one call, its copies from the host included.

    A CUDA graph cannot capture JAX, and events would time the host, so this asks the profiler.
    """
    samples = []
    for _ in range(PROFILED_ROUNDS):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for call in calls:
                call()
            torch.cuda.synchronize()
        on_gpu = [e for e in profile.events() if e.device_type == torch.profiler.DeviceType.CUDA]
        if len(on_gpu) < len(calls):
            raise SystemExit("the profiler missed some kernels")
        samples.append(sum(event.device_time for event in on_gpu) / len(calls))
    return statistics.median(samples)


def write_device_time(dtype: str, layout: str, backend: str) -> float:
    """For 8,192 tokens of one layer of Llama-3-8B."""
    cache, keys, values, slots = write_inputs(8, 8192, dtype, layout)
    writes = [
        partial(altkv.write, cache, layer, keys[layer], values[layer], slots, backend=backend)
        for layer in range(cache.spec.layers)
    ]
    results = []
    for name in ("torch", backend):
        cache.buffer.zero_()
        for write in writes:
            write(backend=name)
        results.append(cache.buffer.clone())
    if not torch.equal(*results):
        raise SystemExit(f"{backend} wrote the wrong bytes")
    return device_time(writes)


def compare_pallas() -> None:
    print("\nPallas beside Triton, µs on the device for 8,192 tokens")
    row("operation", "Triton", "Pallas", "ratio")
    with altkv.watch_pallas(allow_copies=False):
        for dtype, layout in (("bf16", "HND"), ("bf16", "NHD"), ("fp8", "HND")):
            times = [write_device_time(dtype, layout, name) for name in ("triton", "pallas")]
            row(f"write one layer, {dtype}, {layout}", *times, times[1] / times[0])
        for case in PALLAS_RESHARDS:
            moves = (checked_reshard(case, name)[0] for name in ("triton", "pallas"))
            times = [device_time([move] * 4) for move in moves]
            row(f"reshard {case}", *times, times[1] / times[0])


def row(*cells: object) -> None:
    text = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(text)} |")


def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    versions = f"torch {torch.__version__}, triton {triton.__version__}, vLLM {vllm.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}\n\nwrite, µs a call")
    row("heads", "tokens", "cache", "layout", "altkv", "vLLM Triton", "vLLM CUDA", "speed-up")
    for heads in (8, 1):
        for tokens in (1, 16, 256, 2048, 16384):
            for dtype, layout in (("bf16", "HND"), ("bf16", "NHD"), ("fp8", "HND")):
                ours, *peers = time_write(heads, tokens, dtype, layout).values()
                row(heads, tokens, dtype, layout, ours, *peers, min(peers) / ours)

    print("\nreshard, TB/s read plus written")
    row("case", "altkv", "plain copy")
    for case in RESHARDS:
        row(case, *time_reshard(case).values())
    compare_pallas()


if __name__ == "__main__":
    main()
