"""`reshard` beside torch indexing, vLLM's post-processing on receive, and a copy."""

import random
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from altkv.backends.slots import expand
from altkv.bench import sglang, timing
from altkv.bench.report import ALTKV, BenchReport, BenchRow
from altkv.bench.timing import Call, Progress
from altkv.bench.workload import LLAMA
from altkv.bridge.pages import page_index, page_view
from altkv.cache.paged import PagedCache
from altkv.core.formats import FORMATS
from altkv.core.layout import Slots
from altkv.core.spec import CacheSpec
from altkv.ops.api import reshard

TOKENS = {"cuda": 8192, "cpu": 256}
FORMAT_TOKENS = {"cuda": 65536, "cpu": 256}  # these formats take few bytes a token
BLOCK_SIZES = 16, 64  # of the source and the destination
INDEXER_BLOCK_SIZES = 64, 128  # vLLM runs indexers with no smaller ones
SCALES = 0.7, 1.3  # likewise, of K in fp8. V's are twice these
POSTPROCESSING = "vLLM's post-processing"
POSTPROCESS = (
    "vllm.distributed.kv_transfer.kv_connector.utils:kv_postprocess_blksize_and_layout_on_receive"
)

MLA = {"layers": 61, "kv_heads": 1, "head_dim": 576, "v_head_dim": 0}
FP8_MLA = MLA | {"dtype": "fp8_ds_mla"}
NHD = {"layout": "NHD"}
# How the source and the destination differ from Llama-3-8B's cache.
SIDES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "HND to NHD": ({}, NHD),
    "HND to NHD, 4 of 8 heads": ({}, NHD | {"tp": 2}),
    "bf16 to e4m3": ({}, NHD | {"dtype": "e4m3"}),
    "NHD to HND": (NHD, {}),
    "NHD to HND, 4 of 8 heads": (NHD, {"tp": 2}),
    "BLHNC to LKBNHD": ({"layout": "BLHNC"}, {"layout": "LKBNHD"}),
    "e4m3 to bf16": ({"dtype": "e4m3"}, NHD),
    "e4m3 to e5m2": ({"dtype": "e4m3"}, NHD | {"dtype": "e5m2"}),
    "fp16 to bf16": ({"dtype": "fp16"}, NHD),
    "HND to rocm": ({}, {"layout": "rocm"}),
    "rocm to HND": ({"layout": "rocm"}, {}),
    "HND to rocm-shuffle": ({}, {"layout": "rocm-shuffle"}),
    "HND to tpu": ({}, {"layout": "tpu"}),
    "HND to LBKHDN": ({}, {"layout": "LBKHDN"}),
    "DeepSeek-V3 latents": (MLA, MLA),
    "DeepSeek-V3 latents, fp8_ds_mla": (FP8_MLA, FP8_MLA),
}
# Formats that move only to their like, with the fields of a model that has each.
INDEXER = MLA | {"head_dim": 128}
FORMAT_MODELS: dict[str, dict[str, Any]] = {
    "int4_per_token_head": {},
    "nvfp4": {},
    "nvfp4_ds_mla": MLA,
    "fp8_ds_mla_v4": MLA | {"head_dim": 512},
    "fp8_indexer": INDEXER,
    "mxfp8_indexer": INDEXER,
    "mxfp4_indexer": INDEXER,
}
FORMAT_SIDES = {
    f"format {dtype}": (
        fields | {"dtype": dtype, "layout": "LBKHND" if FORMATS[dtype].planar else "HND"},
        fields | {"dtype": dtype, "layout": "BLKNHD" if FORMATS[dtype].planar else "NHD"},
    )
    for dtype, fields in FORMAT_MODELS.items()
}
SIDES |= FORMAT_SIDES
PAGES: dict[str, Any] = {"layout": sglang.PAGES_LAYOUT}
STAGING: dict[str, Any] = {"layout": sglang.STAGING_LAYOUT}
# SGLang's gather waits for the GPU, so these are compared by device time alone.
STAGED = {
    "NHD to staging": (PAGES, STAGING),
    "NHD to staging, 4 of 8 heads": (PAGES, STAGING | {"tp": 2}),
    "staging to NHD": (STAGING, PAGES),
}


class ReshardCase(NamedTuple):
    """One move of a request between two caches on a device."""

    sides: str  # a key of `SIDES` or `STAGED`
    profiled: bool = False  # whether only the GPU's work counts

    def __str__(self) -> str:
        return f"{self.sides}, device time" if self.profiled else self.sides


class _CacheAndBlocks(NamedTuple):
    cache: PagedCache
    blocks: list[int]

    def page_indices(self, part: int, tokens: int) -> tuple[torch.Tensor | int, ...]:
        """Return each token's index into that part's `page_view`."""
        slots = Slots(np.array(self.blocks), self.cache.spec.block_size, range(tokens))
        return page_index(self.cache.regions[part], expand(slots, self.cache.device))


def cases(device: torch.device, quick: bool) -> Iterator[ReshardCase]:
    """Yield the cases for that device."""
    yield from map(ReshardCase, list(SIDES)[:3] if quick else SIDES)
    if device.type == "cuda" and not quick:
        yield from (ReshardCase(sides, profiled=True) for sides in SIDES | STAGED)


def measure(report: BenchReport, chosen: Sequence[ReshardCase], progress: Progress) -> None:
    """Add a row for each case."""
    timing.measure_each(measure_case, report, chosen, progress)


def measure_case(case: ReshardCase, device: torch.device, missing: dict[str, str]) -> BenchRow:
    """Check each contender against the torch backend and time it. Absent ones go in `missing`.

    Raises:
        TransferError: A contender gave the wrong bytes.
    """
    tokens = (FORMAT_TOKENS if case.sides in FORMAT_SIDES else TOKENS)[device.type]
    src_fields, dst_fields = (SIDES | STAGED)[case.sides]
    blocks = INDEXER_BLOCK_SIZES if case.sides.endswith("_indexer") else BLOCK_SIZES
    src = _allocate(src_fields, blocks[0], SCALES[0], tokens, device)
    dst = _allocate(dst_fields, blocks[1], SCALES[1], tokens, device)
    src.cache.buffer.random_(0x47)  # no NaN, and nothing too large for fp16

    with_altkv = partial(reshard, *src, *dst, range(tokens))
    if case.sides in FORMAT_SIDES:  # the host takes longer to read such lists than the GPU to move
        src_blocks, dst_blocks = np.array(src.blocks), np.array(dst.blocks)
        with_altkv = partial(reshard, src.cache, src_blocks, dst.cache, dst_blocks, range(tokens))
    moves: dict[str, Call] = {ALTKV: with_altkv, "torch indexing": _indexing(src, dst, tokens)}
    if case.sides in STAGED:
        with_sglang = sglang.staging_move(*src, *dst, missing)
        if with_sglang:
            moves[sglang.NAME] = with_sglang
    if case.profiled and timing.load_peer("Pallas", "jax:jit", missing):
        moves[f"{ALTKV} Pallas"] = partial(with_altkv, backend="pallas")

    with_altkv(backend="torch")
    expected = dst.cache.buffer.clone()
    for name, move in moves.items():
        move()  # a first call takes another path than those that are timed
        dst.cache.buffer.zero_()
        move()
        timing.check_same(name, dst.cache.buffer, expected)
    if case == ReshardCase("HND to NHD"):
        postprocess = timing.load_peer(POSTPROCESSING, POSTPROCESS, missing)
        if postprocess:
            moves[POSTPROCESSING] = _postprocessing(postprocess, src, dst)
            moves[POSTPROCESSING]()
            timing.check_same(POSTPROCESSING, dst.cache.buffer, expected)

    # Half of what is read and written. It is far more than the L2 holds, so nothing rotates.
    token_bytes = sum(side.cache.spec.token_bytes(dst.cache.holding) for side in (src, dst))
    nbytes = token_bytes * tokens // 2
    contenders = {name: [move] for name, move in moves.items()} | timing.copies(nbytes, 1, device)
    if case.profiled:
        return BenchRow(str(case), nbytes, timing.device_times(contenders))
    repeats = 3 if device.type == "cuda" else 1
    repeated = {name: calls * repeats for name, calls in contenders.items()}
    return BenchRow(str(case), nbytes, timing.in_turns(repeated, device))


def _allocate(
    fields: dict[str, Any], block_size: int, scale: float, tokens: int, device: torch.device
) -> _CacheAndBlocks:
    """Make a side's last rank. The request is a shuffled half of its pool, or all of staging."""
    spec = CacheSpec(**LLAMA | fields, block_size=block_size)
    used = tokens // block_size
    if spec.layout == sglang.STAGING_LAYOUT:
        pool = used
        blocks = list(range(used))
    else:
        pool = 2 * used
        blocks = random.Random(block_size).sample(range(pool), used)
    converts = spec.scaled and not spec.number_format.opaque
    scales: dict[str, Any] = {"k_scale": scale, "v_scale": 2 * scale} if converts else {}
    cache = PagedCache.allocate(spec, spec.tp - 1, num_blocks=pool, device=device, **scales)
    return _CacheAndBlocks(cache, blocks)


def _indexing(src: _CacheAndBlocks, dst: _CacheAndBlocks, tokens: int) -> Call:
    """Return a gather and a scatter for each layer and part, with views and indices made now."""
    steps = []
    region_pairs = zip(src.cache.select(dst.cache.holding), dst.cache.regions, strict=True)
    for part, regions in enumerate(region_pairs):
        indices = [side.page_indices(part, tokens) for side in (src, dst)]
        k_or_v = part * len(src.cache.scales) // len(src.cache.regions)  # planes share a scale
        scales = [
            torch.tensor(side.cache.scales[k_or_v, 0, :1], device=side.cache.device)
            for side in (src, dst)
        ]
        for layer in range(dst.cache.spec.layers):
            steps.append(([page_view(region, layer) for region in regions], indices, scales))

    limit = torch.finfo(dst.cache.dtype).max if dst.cache.dtype.is_floating_point else 0

    def move() -> None:
        for (source, target), (src_index, dst_index), (src_scale, dst_scale) in steps:
            rows = source[src_index]
            if src.cache.dtype != dst.cache.dtype:
                real = rows.view(src.cache.dtype).float() * src_scale / dst_scale
                rows = real.clamp(-limit, limit).to(dst.cache.dtype)
            target[dst_index] = rows.view(target.dtype).reshape(tokens, *target.shape[3:])

    return move


def _postprocessing(postprocess: Any, src: _CacheAndBlocks, dst: _CacheAndBlocks) -> Call:
    """Return vLLM's step. It works in place, so the source's blocks land first, as from NIXL."""
    block_ratio = BLOCK_SIZES[1] // BLOCK_SIZES[0]
    layers = dst.cache.spec.layers
    source, target = (
        side.cache.buffer.view(side.cache.dtype).view(layers, side.cache.num_blocks, -1)
        for side in (src, dst)
    )
    target[:, dst.blocks] = source[:, src.blocks].view(layers, len(dst.blocks), -1)
    shape = BLOCK_SIZES[1], dst.cache.spec.kv_heads, -1
    views: Sequence[torch.Tensor] = target.unflatten(2, shape).transpose(2, 3).unbind()
    indices = torch.tensor(dst.blocks, device=dst.cache.device)
    return lambda: [postprocess(view, indices, block_ratio) for view in views]
