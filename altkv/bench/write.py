"""`write` beside vLLM's writers, torch indexing, XLA's scatter and a copy."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from altkv.bench import timing
from altkv.bench.report import OURS, Row
from altkv.bench.shapes import BLOCK
from altkv.bench.timing import Call
from altkv.bridge.pages import BITS
from altkv.cache.paged import PagedCache
from altkv.core.spec import CacheSpec
from altkv.ops.api import write

LATENT, ROPE = 576, 64
MAX_LAYERS = {"cuda": 256, "cpu": 32}
PALLAS = f"{OURS} Pallas"
VLLM_WRITERS = {
    "vLLM Triton": "vllm.v1.attention.ops.triton_reshape_and_cache_flash"
    ":triton_reshape_and_cache_flash",
    "vLLM CUDA": "vllm._custom_ops:reshape_and_cache_flash",
}
VLLM_MLA_WRITER = "vllm._custom_ops:concat_and_cache_mla"
UPDATES = "altkv.vllm_plugin.attention.cache_update"


class Case(NamedTuple):
    tokens: int
    heads: int = 8
    head_dim: int = 128  # LATENT means MLA
    dtype: str = "bf16"
    layout: str = "HND"
    clock: str = ""  # "host" or "device", for a row that is not timed in a graph

    def __str__(self) -> str:
        shape = "MLA" if self.head_dim == LATENT else f"{self.heads} x {self.head_dim}"
        clock = f", {self.clock} time" if self.clock else ""
        return f"{self.tokens} tokens, {shape}, {self.dtype}, {self.layout}{clock}"


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    if quick:
        yield from (Case(16), Case(2048), Case(2048, layout="NHD"), Case(2048, dtype="fp8"))
        return
    forms = [("bf16", "HND"), ("bf16", "NHD"), ("bf16", "BLHNC"), ("fp8", "HND")]
    for heads, tokens, form in itertools.product((8, 1), (1, 16, 256, 2048, 16384), forms):
        yield Case(tokens, heads, 128, *form)
    shapes = [(8, 64), (8, 256), (1, LATENT)]
    for shape, tokens, dtype in itertools.product(shapes, (1, 2048, 16384), ("bf16", "fp8")):
        yield Case(tokens, *shape, dtype)
    if device.type == "cuda":
        yield from (Case(16, dtype=dtype, clock="host") for dtype in ("bf16", "fp8"))
        yield Case(16, 1, LATENT, clock="host")
        yield from (Case(8192, dtype=dtype, clock="device") for dtype in ("bf16", "fp8"))


def run(case: Case, device: torch.device, missing: dict[str, str]) -> Row:
    scene = _Scene(case, device)
    writers = {OURS: scene.ours, "torch indexing": scene.indexing} | _vllm(scene, missing)
    if case.clock == "device" and timing.load_peer("XLA's scatter", "jax:jit", missing):
        writers[PALLAS] = partial(scene.ours, backend="pallas")
    if case.clock == "host" and (update := _in_vllm(scene, missing)):
        writers |= {OURS: update, f"{OURS}.write": scene.ours}
    expected = scene.result_of(partial(scene.ours, backend="torch"))
    for name, writer in writers.items():
        timing.check_same(name, scene.result_of(writer), expected)

    runs: dict[str, list[Call]] = {
        name: [partial(writer, layer) for layer in range(scene.layers)]
        for name, writer in writers.items()
    }
    if PALLAS in runs:
        from altkv.bench.xla import scatters

        runs["XLA's scatter"] = scatters(scene.pages, scene.rows, scene.slots, expected)
    values = case.tokens * scene.pages.shape[3:].numel()
    nbytes = values * (2 + scene.cache.spec.itemsize) // 2  # half of what is read and written
    if case.clock == "host":
        return Row(str(case), nbytes, timing.host_times(runs))
    runs |= timing.copies(nbytes, scene.layers, device)
    if case.clock == "device":
        return Row(str(case), nbytes, timing.device_times(runs))
    clock = timing.in_graphs if device.type == "cuda" else timing.in_turns
    return Row(str(case), nbytes, clock(runs, device))


class _Scene:
    """A cache with enough layers to rotate through, new tokens for each, and shuffled slots."""

    def __init__(self, case: Case, device: torch.device) -> None:
        tokens, heads, width = case[:3]
        self.latent = width == LATENT
        wanted = timing.ROTATION_BYTES[device.type] // (tokens * heads * width * 4)
        self.layers = min(MAX_LAYERS[device.type], max(4, wanted))
        spec = CacheSpec(
            layers=self.layers,
            kv_heads=heads,
            head_dim=width,
            v_head_dim=0 if self.latent else None,
            dtype=case.dtype,
            layout=case.layout,
        )
        blocks = max(64, 2 * tokens // BLOCK)
        self.cache = PagedCache.allocate(spec, num_blocks=blocks, device=device)
        sizes = {"L": self.layers, "B": blocks, "N": BLOCK, "H": heads, "C": sum(spec.widths)}
        memory = self.cache.buffer.view(self.cache.dtype).view([sizes[a] for a in spec.layout])
        self.pages = memory.permute([spec.layout.index(axis) for axis in sizes])
        table = torch.randperm(blocks, device=device)[:, None]
        self.slots = (table * BLOCK + torch.arange(BLOCK, device=device)).flatten()[:tokens]
        self._index = self.slots // BLOCK, self.slots % BLOCK

        # K and V are slices of a fused QKV tensor with four query heads to each, as in Llama 3.
        shares = [heads] if self.latent else [4 * heads, heads, heads]
        size = (self.layers, tokens, sum(shares), width)
        fused = torch.empty(size, dtype=torch.bfloat16, device=device)
        fused.copy_(torch.randn(size[1:], dtype=torch.bfloat16, device=device))
        self.rows = [fused[layer].split(shares, 1)[-2:] for layer in range(self.layers)]
        self._parts = [page.split(spec.widths, -1) for page in self.pages]

    def ours(self, layer: int, backend: str | None = None) -> None:
        key, value = self.rows[layer][0], None if self.latent else self.rows[layer][1]
        write(self.cache, layer, key, value, self.slots, backend=backend)

    def indexing(self, layer: int) -> None:
        for part, rows in zip(self._parts[layer], self.rows[layer], strict=True):
            bits = BITS[part.element_size()]
            part.view(bits)[self._index] = rows.to(part.dtype).view(bits)

    def result_of(self, writer: Callable[[int], None]) -> torch.Tensor:
        """Of a second call, like those that are timed. A first one takes another path."""
        writer(1)
        page = self.pages[1].view(BITS[self.pages.element_size()]).zero_()
        writer(1)
        return page.clone()


def _vllm(scene: _Scene, missing: dict[str, str]) -> dict[str, Callable[[int], None]]:
    if not scene.pages.is_cuda:
        missing["vLLM's writers"] = "they need a GPU"
        return {}
    fp8, one = scene.cache.spec.scaled, torch.ones((), device=scene.pages.device)
    pages = scene.pages.view(torch.uint8) if fp8 else scene.pages
    rest: list[Any] = [scene.slots, "fp8" if fp8 else "auto", one]
    if scene.latent:
        paths = {"vLLM CUDA": VLLM_MLA_WRITER}
        inputs = [rows[0][:, 0].split([LATENT - ROPE, ROPE], 1) for rows in scene.rows]
        arguments = [
            (*rows, page[:, :, 0], *rest) for rows, page in zip(inputs, pages, strict=True)
        ]
    else:
        paths = VLLM_WRITERS
        pairs = zip(scene.rows, pages, strict=True)
        arguments = [(*rows, *page.chunk(2, -1), *rest, one) for rows, page in pairs]

    def call(writer: Callable[..., None], layer: int) -> None:
        writer(*arguments[layer])

    found = {name: timing.load_peer(name, path, missing) for name, path in paths.items()}
    return {name: partial(call, writer) for name, writer in found.items() if writer}


def _in_vllm(scene: _Scene, missing: dict[str, str]) -> Callable[[int], None] | None:
    """The method of altkv's attention backend that vLLM calls, with arguments as vLLM has them."""
    name = "LatentUpdate" if scene.latent else "CacheUpdate"
    if not (update := timing.load_peer(f"{OURS} in vLLM", f"{UPDATES}:{name}", missing)):
        return None
    fp8, one = scene.cache.spec.scaled, torch.ones((), device=scene.pages.device)
    dtype, pages = ("fp8", scene.pages.view(torch.uint8)) if fp8 else ("auto", scene.pages)
    attention = type("Attention", (update,), {"attn_type": "decoder", "kv_cache_dtype": dtype})
    module = torch.nn.Module()
    module.register_buffer("_k_scale", one)
    module.register_buffer("_v_scale", one)
    calls = []
    for rows, page in zip(scene.rows, pages, strict=True):
        arguments: tuple[Any, ...] = module, *rows, page.transpose(1, 2), scene.slots
        if scene.latent:
            compressed, rope = rows[0].split([LATENT - ROPE, ROPE], -1)
            arguments = compressed[:, 0], rope, page[:, :, 0], scene.slots, dtype, one
        calls.append(partial(attention().do_kv_cache_update, *arguments))
    return lambda layer: calls[layer]()
