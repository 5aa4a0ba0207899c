"""`write` beside vLLM's writers, torch indexing, XLA's scatter and a copy."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch

from altkv.bench import timing
from altkv.bench.report import ALTKV, BenchReport, BenchRow
from altkv.bench.timing import Call, Progress
from altkv.bench.workload import BLOCK
from altkv.bridge.pages import BITS
from altkv.cache.paged import PagedCache
from altkv.core.spec import CacheSpec
from altkv.ops.api import write

LayerWriter: TypeAlias = Callable[[int], None]  # writes that layer's new tokens

LATENT = 576  # channels of DeepSeek-V3's MLA cache
ROPE = 64  # the last of them, which hold the position
MAX_ROTATED_LAYERS = {"cuda": 256, "cpu": 32}
PALLAS = f"{ALTKV} Pallas"
VLLM_WRITERS = {
    "vLLM Triton": "vllm.v1.attention.ops.triton_reshape_and_cache_flash"
    ":triton_reshape_and_cache_flash",
    "vLLM CUDA": "vllm._custom_ops:reshape_and_cache_flash",
}
VLLM_MLA_WRITER = "vllm._custom_ops:concat_and_cache_mla"
UPDATES = "altkv.vllm_plugin.attention.cache_update"


class WriteCase(NamedTuple):
    """One layer's write of bf16 keys and values."""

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


def cases(device: torch.device, quick: bool) -> Iterator[WriteCase]:
    """Yield the cases for that device."""
    if quick:
        yield WriteCase(16)
        yield WriteCase(2048)
        yield WriteCase(2048, layout="NHD")
        yield WriteCase(2048, dtype="fp8")
        return
    caches = [("bf16", "HND"), ("bf16", "NHD"), ("bf16", "BLHNC"), ("fp8", "HND")]
    token_counts = 1, 16, 256, 2048, 16384
    for heads, tokens, (dtype, layout) in itertools.product((8, 1), token_counts, caches):
        yield WriteCase(tokens, heads, 128, dtype, layout)
    shapes = [(8, 64), (8, 256), (1, LATENT)]
    for shape, tokens, dtype in itertools.product(shapes, (1, 2048, 16384), ("bf16", "fp8")):
        yield WriteCase(tokens, *shape, dtype)
    if device.type == "cuda":
        yield from (WriteCase(16, dtype=dtype, clock="host") for dtype in ("bf16", "fp8"))
        yield WriteCase(16, 1, LATENT, clock="host")
        for shape, dtype in itertools.product([(8, 128), (1, LATENT)], ("bf16", "fp8")):
            yield WriteCase(8192, *shape, dtype, clock="device")


def measure(report: BenchReport, chosen: Sequence[WriteCase], progress: Progress) -> None:
    """Add a row for each case."""
    timing.measure_each(measure_case, report, chosen, progress)


def measure_case(case: WriteCase, device: torch.device, missing: dict[str, str]) -> BenchRow:
    """Check each contender against the torch backend and time it. Absent ones go in `missing`.

    Raises:
        TransferError: A contender gave the wrong bytes.
    """
    work = _WriteWorkload(case, device)
    writers: dict[str, LayerWriter] = {ALTKV: work.with_altkv, "torch indexing": work.with_indexing}
    writers |= _vllm_writers(work, missing)
    if case.clock == "device" and timing.load_peer("XLA's scatter", "jax:jit", missing):
        writers[PALLAS] = partial(work.with_altkv, backend="pallas")
    if case.clock == "host":
        update = _altkv_in_vllm(work, missing)
        if update:
            writers |= {ALTKV: update, f"{ALTKV}.write": work.with_altkv}
    expected = work.result_of(partial(work.with_altkv, backend="torch"))
    for name, writer in writers.items():
        timing.check_same(name, work.result_of(writer), expected)

    contenders: dict[str, list[Call]] = {
        name: [partial(writer, layer) for layer in range(work.layers)]
        for name, writer in writers.items()
    }
    if PALLAS in contenders:
        from altkv.bench.xla import scatters

        contenders["XLA's scatter"] = scatters(work.pages, work.rows, work.slots, expected)
    values = case.tokens * work.pages.shape[3:].numel()
    nbytes = values * (2 + work.cache.spec.itemsize) // 2  # half of what is read and written
    if case.clock == "host":
        return BenchRow(str(case), nbytes, timing.host_times(contenders))
    contenders |= timing.copies(nbytes, work.layers, device)
    if case.clock == "device":
        return BenchRow(str(case), nbytes, timing.device_times(contenders))
    clock = timing.in_graphs if device.type == "cuda" else timing.in_turns
    return BenchRow(str(case), nbytes, clock(contenders, device))


class _WriteWorkload:
    """A cache with enough layers to rotate through, new tokens for each, and shuffled slots.

    Attributes:
        pages: The cache's memory as `[layer, block, token, head, K and V]`.
        rows: For each layer, its keys and values, or its latents, as `[token, head, channel]`.
        slots: `[token]`, where each goes.
    """

    def __init__(self, case: WriteCase, device: torch.device) -> None:
        tokens, heads, width = case.tokens, case.heads, case.head_dim
        self.latent = width == LATENT
        layer_bytes = tokens * heads * width * 4  # K and V in bf16
        wanted = timing.ROTATION_BYTES[device.type] // layer_bytes
        self.layers = min(MAX_ROTATED_LAYERS[device.type], max(4, wanted))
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
        fused_heads = [heads] if self.latent else [4 * heads, heads, heads]
        size = (self.layers, tokens, sum(fused_heads), width)
        fused = torch.empty(size, dtype=torch.bfloat16, device=device)
        fused.copy_(torch.randn(size[1:], dtype=torch.bfloat16, device=device))
        self.rows = [fused[layer].split(fused_heads, 1)[-2:] for layer in range(self.layers)]
        self._parts = [page.split(spec.widths, -1) for page in self.pages]

    def with_altkv(self, layer: int, backend: str | None = None) -> None:
        """Write a layer with `altkv.write`."""
        key = self.rows[layer][0]
        value = None if self.latent else self.rows[layer][1]
        write(self.cache, layer, key, value, self.slots, backend=backend)

    def with_indexing(self, layer: int) -> None:
        """Write a layer with torch's indexing."""
        for part, rows in zip(self._parts[layer], self.rows[layer], strict=True):
            bits = BITS[part.element_size()]
            part.view(bits)[self._index] = rows.to(part.dtype).view(bits)

    def result_of(self, writer: LayerWriter) -> torch.Tensor:
        """Return layer 1's bits after a second call, as a first takes another path."""
        writer(1)
        page = self.pages[1].view(BITS[self.pages.element_size()]).zero_()
        writer(1)
        return page.clone()


def _vllm_writers(work: _WriteWorkload, missing: dict[str, str]) -> dict[str, LayerWriter]:
    """Return those of vLLM's writers that suit the cache, with their views made in advance."""
    if not work.pages.is_cuda:
        missing["vLLM's writers"] = "they need a GPU"
        return {}
    fp8 = work.cache.spec.scaled
    one = torch.ones((), device=work.pages.device)
    pages = work.pages.view(torch.uint8) if fp8 else work.pages
    last_arguments: list[Any] = [work.slots, "fp8" if fp8 else "auto", one]
    if work.latent:
        paths = {"vLLM CUDA": VLLM_MLA_WRITER}
        inputs = [rows[0][:, 0].split([LATENT - ROPE, ROPE], 1) for rows in work.rows]
        arguments = [
            (*rows, page[:, :, 0], *last_arguments)
            for rows, page in zip(inputs, pages, strict=True)
        ]
    else:
        paths = VLLM_WRITERS
        pairs = zip(work.rows, pages, strict=True)
        arguments = [(*rows, *page.chunk(2, -1), *last_arguments, one) for rows, page in pairs]

    def call(writer: Callable[..., None], layer: int) -> None:
        writer(*arguments[layer])

    loaded = {name: timing.load_peer(name, path, missing) for name, path in paths.items()}
    return {name: partial(call, writer) for name, writer in loaded.items() if writer}


def _altkv_in_vllm(work: _WriteWorkload, missing: dict[str, str]) -> LayerWriter | None:
    """Return the method of altkv's attention backend that vLLM calls, with vLLM's arguments."""
    name = "LatentUpdate" if work.latent else "CacheUpdate"
    update = timing.load_peer(f"{ALTKV} in vLLM", f"{UPDATES}:{name}", missing)
    if update is None:
        return None
    fp8 = work.cache.spec.scaled
    one = torch.ones((), device=work.pages.device)
    dtype = "fp8" if fp8 else "auto"
    pages = work.pages.view(torch.uint8) if fp8 else work.pages
    attention = type("Attention", (update,), {"attn_type": "decoder", "kv_cache_dtype": dtype})
    module = torch.nn.Module()
    module.register_buffer("_k_scale", one)
    module.register_buffer("_v_scale", one)
    calls = []
    for rows, page in zip(work.rows, pages, strict=True):
        arguments: tuple[Any, ...] = module, *rows, page.transpose(1, 2), work.slots
        if work.latent:
            compressed, rope = rows[0].split([LATENT - ROPE, ROPE], -1)
            arguments = compressed[:, 0], rope, page[:, :, 0], work.slots, dtype, one
        calls.append(partial(attention().do_kv_cache_update, *arguments))
    return lambda layer: calls[layer]()
