"""`reshard` beside torch indexing, vLLM's post-processing on receive, and a copy."""

import random
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from altkv.backends.slots import expand
from altkv.bench import sglang, timing
from altkv.bench.report import OURS, Row
from altkv.bench.shapes import LLAMA
from altkv.bench.timing import Call
from altkv.bridge.pages import page_index, page_view
from altkv.cache.paged import PagedCache
from altkv.core.layout import Slots
from altkv.core.spec import CacheSpec
from altkv.ops.api import reshard

TOKENS = {"cuda": 8192, "cpu": 256}
BLOCKS, SCALES = (16, 64), (0.7, 1.3)  # of the source and the destination
POSTPROCESSING = "vLLM's post-processing"
POSTPROCESS = (
    "vllm.distributed.kv_transfer.kv_connector.utils:kv_postprocess_blksize_and_layout_on_receive"
)

MLA = {"layers": 61, "kv_heads": 1, "head_dim": 576, "v_head_dim": 0}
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
    "DeepSeek-V3 latents, fp8_ds_mla": (MLA | {"dtype": "fp8_ds_mla"},) * 2,
}
PAGES: dict[str, Any] = {"layout": sglang.PAGES}
STAGING: dict[str, Any] = {"layout": sglang.STAGING}
# SGLang's gather waits for the GPU, so these are compared by device time alone.
STAGED = {
    "NHD to staging": (PAGES, STAGING),
    "NHD to staging, 4 of 8 heads": (PAGES, STAGING | {"tp": 2}),
    "staging to NHD": (STAGING, PAGES),
}
WITH_PALLAS = ("HND to NHD", "HND to NHD, 4 of 8 heads", "bf16 to e4m3", "DeepSeek-V3 latents")


class Case(NamedTuple):
    sides: str
    profiled: bool = False

    def __str__(self) -> str:
        return self.sides + ", device time" * self.profiled


class _Side(NamedTuple):
    cache: PagedCache
    blocks: list[int]

    def places(self, part: int, tokens: int) -> tuple[torch.Tensor, ...]:
        """Of each token, into a part's `page_view`."""
        slots = Slots(np.array(self.blocks), self.cache.spec.block_size, range(tokens))
        return page_index(self.cache.regions[part], expand(slots, self.cache.device))


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    yield from map(Case, list(SIDES)[: 3 if quick else None])
    if device.type == "cuda" and not quick:
        yield from (Case(sides, profiled=True) for sides in (*WITH_PALLAS, *STAGED))


def run(case: Case, device: torch.device, missing: dict[str, str]) -> Row:
    tokens = TOKENS[device.type]
    src, dst = map(partial(_side, tokens, device), (SIDES | STAGED)[case.sides], BLOCKS, SCALES)
    src.cache.buffer.random_(0x47)  # no NaN, and nothing too large for fp16
    ours = partial(reshard, *src, *dst, range(tokens))
    moves: dict[str, Call] = {OURS: ours, "torch indexing": _indexing(src, dst, tokens)}
    if case.sides in STAGED:
        if staged := sglang.staging_move(*src, *dst, missing):
            moves[sglang.NAME] = staged
    elif case.profiled and timing.load_peer("Pallas", "jax:jit", missing):
        moves[f"{OURS} Pallas"] = partial(ours, backend="pallas")
    ours(backend="torch")
    expected = dst.cache.buffer.clone()
    for name, move in moves.items():
        move()  # the next is like those that are timed, while a first takes another path
        dst.cache.buffer.zero_()
        move()
        timing.check_same(name, dst.cache.buffer, expected)
    if case == Case("HND to NHD") and (
        theirs := timing.load_peer(POSTPROCESSING, POSTPROCESS, missing)
    ):
        moves[POSTPROCESSING] = _postprocessing(theirs, src, dst)
        moves[POSTPROCESSING]()
        timing.check_same(POSTPROCESSING, dst.cache.buffer, expected)

    # Half of what is read and written. It is far more than the L2 holds, so nothing rotates.
    nbytes = (
        sum(side.cache.spec.token_bytes(dst.cache.holding) for side in (src, dst)) * tokens // 2
    )
    runs = {name: [move] for name, move in moves.items()} | timing.copies(nbytes, 1, device)
    if case.profiled:
        return Row(str(case), nbytes, timing.device_times(runs))
    repeats = 3 if device.type == "cuda" else 1
    return Row(
        str(case), nbytes, timing.in_turns({n: r * repeats for n, r in runs.items()}, device)
    )


def _side(tokens: int, device: torch.device, fields: Any, block: int, scale: float) -> _Side:
    spec, used = CacheSpec(**LLAMA | fields, block_size=block), tokens // block
    dense = spec.layout == sglang.STAGING
    pool = used if dense else 2 * used
    scales: dict[str, Any] = {"k_scale": scale, "v_scale": 2 * scale} if spec.scaled else {}
    cache = PagedCache.allocate(spec, spec.tp - 1, num_blocks=pool, device=device, **scales)
    return _Side(cache, [*range(used)] if dense else random.Random(block).sample(range(pool), used))


def _indexing(src: _Side, dst: _Side, tokens: int) -> Call:
    """A gather and a scatter for each layer and part, over views and indices made in advance."""
    steps = []
    for part, regions in enumerate(
        zip(src.cache.select(dst.cache.holding), dst.cache.regions, strict=True)
    ):
        indices = [side.places(part, tokens) for side in (src, dst)]
        scales = [
            torch.tensor(s.cache.scales[part, 0, :1], device=s.cache.device) for s in (src, dst)
        ]
        for layer in range(dst.cache.spec.layers):
            steps.append(([page_view(region, layer) for region in regions], indices, scales))

    limit = torch.finfo(dst.cache.dtype).max if dst.cache.dtype.is_floating_point else 0

    def move() -> None:
        for (source, target), (sources, targets), (old, new) in steps:
            rows = source[sources]
            if src.cache.dtype != dst.cache.dtype:
                real = rows.view(src.cache.dtype).float() * old / new
                rows = real.clamp(-limit, limit).to(dst.cache.dtype)
            target[targets] = rows.view(target.dtype).reshape(tokens, *target.shape[3:])

    return move


def _postprocessing(postprocess: Any, src: _Side, dst: _Side) -> Call:
    """It works in place, so the source's blocks first land as they are, as they would from NIXL."""
    ratio, layers = BLOCKS[1] // BLOCKS[0], dst.cache.spec.layers
    source, target = (
        side.cache.buffer.view(side.cache.dtype).view(layers, side.cache.num_blocks, -1)
        for side in (src, dst)
    )
    target[:, dst.blocks] = source[:, src.blocks].view(layers, len(dst.blocks), -1)
    shape = BLOCKS[1], dst.cache.spec.kv_heads, -1
    views: Sequence[torch.Tensor] = target.unflatten(2, shape).transpose(2, 3).unbind()
    indices = torch.tensor(dst.blocks, device=dst.cache.device)
    return lambda: [postprocess(view, indices, ratio) for view in views]
