"""DeepSeek's sparse attention on the CPU platform: an indexer picks the tokens that MLA may see.

Both caches have the bytes that vLLM's CUDA kernels give them. They are written here in torch, with
none of altkv's addressing.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.model_executor.models import deepseek_v2
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend

from altkv.vllm_cpu.attention import TorchMetadataBuilder
from altkv.vllm_cpu.mla import TorchMLABackend, TorchMLAImpl
from altkv.vllm_cpu.pages import PageReader

FP8 = torch.float8_e4m3fn
GROUP = 128  # the channels that share a float32 scale
SCALE_BYTES = 4


def install() -> None:
    """Put these functions in the place of vLLM's GPU kernels, in this process."""
    SparseAttnIndexer.forward_cpu = _pick_tokens
    DeepseekV32IndexerBackend.get_builder_cls = staticmethod(lambda: TorchMetadataBuilder)
    # The indexer's queries are not cached, and torch has no use for them in fp8.
    deepseek_v2.per_token_group_quant_fp8 = lambda queries, *group, **options: (
        queries,
        queries.new_ones(len(queries)),
    )


def _encode(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the bytes of `[tokens, channels]` in fp8, and of its scales, each a power of two."""
    groups = rows.float().unflatten(-1, (-1, GROUP))
    scales = (groups.abs().amax(-1).clamp(min=1e-4) / torch.finfo(FP8).max).log2().ceil().exp2()
    values = (groups / scales[..., None]).to(FP8).flatten(-2)
    return values.view(torch.uint8), scales.view(torch.uint8)


def _decode(values: Tensor, scales: Tensor) -> Tensor:
    """The inverse of `_encode`, in float32."""
    factors = scales.contiguous().view(torch.float32).repeat_interleave(GROUP, dim=-1)
    return values.view(FP8).float() * factors


def _store(pages: Tensor, slots: Tensor, rows: Tensor) -> None:
    """Put rows into `[blocks, block size, bytes]`. Slot -1 is skipped."""
    slots = slots[: len(rows)]
    used = slots >= 0
    pages[slots[used] // pages.shape[1], slots[used] % pages.shape[1]] = rows[: len(slots)][used]


def _pick_tokens(
    indexer: Any,
    hidden_states: Tensor,
    queries: Tensor,  # [tokens, heads, channels]
    keys: Tensor,  # [tokens, channels]
    weights: Tensor,  # [tokens, heads]
) -> Tensor:
    """Cache the new keys. Then list each query's best tokens, and -1 where there are too few."""
    picks: Tensor = indexer.topk_indices_buffer
    batch = (get_forward_context().attn_metadata or {}).get(indexer.k_cache.prefix)
    if batch is None:  # a profiling run
        return picks
    # Whatever its shape says, a page has all of its tokens' values, and then all of their scales.
    cache = indexer.k_cache.kv_cache
    block_size = cache.shape[1]
    halves = cache.flatten(1).tensor_split([block_size * indexer.head_dim], dim=1)
    planes = [half.unflatten(1, (block_size, -1)) for half in halves]
    for plane, encoded in zip(planes, _encode(keys), strict=True):
        _store(plane, batch.slot_mapping, encoded)

    picks[: len(queries)] = -1
    readers = [PageReader(dcp=1).requests(plane[:, None], batch) for plane in planes]
    for (rows, values, mask), (_, scales, _) in zip(*readers, strict=True):
        products = queries[rows].float() @ _decode(values[0], scales[0]).T
        scores = (products.relu() * weights[rows, :, None]).sum(1).masked_fill(~mask, -torch.inf)
        # Scores of zero are common. A stable sort breaks such ties alike in every engine.
        best = scores.argsort(dim=-1, descending=True, stable=True)[:, : indexer.topk_tokens]
        picks[rows, : best.shape[1]] = best.where(mask.gather(1, best), -1).int()
    return picks


class TorchSparseMLAImpl(TorchMLAImpl):
    """An MLA layer that attends to the tokens that an indexer picked.

    A row of `fp8_ds_mla` has the compressed channels in fp8, their scales, and the rotary channels
    in bfloat16.
    """

    is_sparse = True
    supports_dcp = False
    supports_dense_mha_prefill = False

    def __init__(self, *, topk_indices_buffer: Tensor, kv_cache_dtype: str, **others: Any) -> None:
        super().__init__(kv_cache_dtype="auto", **others)
        self._picks = topk_indices_buffer
        self._packed = kv_cache_dtype == "fp8_ds_mla"

    def record_logical_topk_ready(self) -> None:
        """On a GPU this orders two streams."""

    def do_kv_cache_update(
        self, compressed: Tensor, rope: Tensor, kv_cache: Tensor, slot_mapping: Tensor, *others: Any
    ) -> None:
        if not self._packed:
            super().do_kv_cache_update(compressed, rope, kv_cache, slot_mapping, *others)
        elif kv_cache.numel():  # a profiling run has none
            rope_bytes = rope[:, 0].bfloat16().contiguous().view(torch.uint8)
            rows = torch.cat([*_encode(compressed), rope_bytes], dim=-1)
            _store(kv_cache, slot_mapping.flatten(), rows)

    def _latents(self, pages: Tensor) -> Tensor:
        if not self._packed:
            return pages
        ends = [self.kv_lora_rank, self.kv_lora_rank + self.kv_lora_rank // GROUP * SCALE_BYTES]
        values, scales, rope = pages.tensor_split(ends, dim=-1)
        return torch.cat([_decode(values, scales), rope.contiguous().view(torch.bfloat16)], dim=-1)

    def _visible(self, rows: slice, mask: Tensor) -> Tensor:
        picked = mask.new_zeros(len(mask), mask.shape[1] + 1)  # the last column takes each -1
        picked[torch.arange(len(mask))[:, None], self._picks[rows].long()] = True
        return picked[:, :-1]


class TorchSparseMLABackend(TorchMLABackend):
    """What `CUSTOM` names on the CPU platform for an MLA layer that has an indexer."""

    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "fp8_ds_mla"]

    @staticmethod
    def get_impl_cls() -> type[TorchSparseMLAImpl]:
        return TorchSparseMLAImpl

    @classmethod
    def is_sparse(cls) -> bool:
        return True
