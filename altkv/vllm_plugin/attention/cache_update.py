"""The cache update that altkv's attention backends share."""

from functools import partial
from typing import Any

import torch

from altkv.backends.watch import watch_pallas
from altkv.cache.paged import TORCH_DTYPES
from altkv.errors import AltKVError
from altkv.ops.api import write_regions
from altkv.ops.launch_cache import PreparedWrite, WriteLaunchCache, tensor_key
from altkv.vllm_plugin.attention.options import kernel_backend
from altkv.vllm_plugin.compat.attention import CACHELESS_TYPES, may_capture_graphs, scale_tensors
from altkv.vllm_plugin.compat.log import get_logger
from altkv.vllm_plugin.pages import cache_dtype, layer_regions

logger = get_logger(__name__)

Pair = tuple[torch.Tensor, torch.Tensor]


class PageWriter:
    """Writes one layer's new tokens into vLLM's pages, on the thread that runs the model.

    List a subclass before a vLLM attention implementation among a class's bases, and it replaces
    that one's writer. It keeps no scale: the kernel reads the layer's own tensors at each write, so
    it follows a weight reload.

    Raises:
        AltKVError: If `ALTKV_BACKEND` is bad, or names kernels that a CUDA graph cannot capture.
    """

    kv_cache_dtype: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.backend = kernel_backend()
        if self.backend == "pallas" and may_capture_graphs():
            raise AltKVError(
                "a CUDA graph cannot capture ALTKV_BACKEND=pallas: pass --enforce-eager"
            )
        self.fp8: torch.dtype | None = None
        if self.kv_cache_dtype.startswith("fp8"):
            self.fp8 = TORCH_DTYPES[cache_dtype(self.kv_cache_dtype, torch.float32)]
        self._launch_cache = WriteLaunchCache()

    def _write(
        self, pages: torch.Tensor, rows: Pair, slot_mapping: torch.Tensor, scales: Pair | None
    ) -> PreparedWrite | None:
        """Put two tensors of `[tokens, heads, channels]` side by side in the pages' rows."""
        memory = pages.view(self.fp8) if self.fp8 else pages
        write = partial(
            write_regions,
            layer_regions(memory, (rows[0].shape[-1], rows[1].shape[-1])),
            rows,
            slot_mapping,
            layer=0,
            num_slots=memory.shape[0] * memory.shape[2],
            scales=scales,
            backend=self.backend,
        )
        if self.backend != "pallas":
            return write()
        with watch_pallas() as runs:
            write()
        for run in runs:
            how = "by copying pages" if run.copied_bytes else "in place"
            logger.info_once("altkv's Pallas kernel (%s) writes the cache %s", run.lowering, how)
        return None


class CacheUpdate(PageWriter):
    """For attention with a K and a V."""

    attn_type: str

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        """Write `key` and `value`, each `[tokens, heads, channels]`. Slot -1 is skipped."""
        if self.attn_type in CACHELESS_TYPES:
            return
        scales = None
        cache_key = tensor_key(kv_cache)
        if self.fp8:
            scales = scale_tensors(layer)
            cache_key = cache_key, tensor_key(scales[0]), tensor_key(scales[1])

        def checked() -> PreparedWrite | None:
            return self._write(kv_cache, (key, value), slot_mapping, scales)

        self._launch_cache.write(cache_key, key, value, slot_mapping, checked)


class LatentUpdate(PageWriter):
    """MLA's latent arrives in two pieces. Written as if they were K and V, they need no joining."""

    def do_kv_cache_update(
        self,
        compressed: torch.Tensor,  # [tokens, channels]
        rope: torch.Tensor,  # [tokens, 1, channels]
        kv_cache: torch.Tensor,  # [blocks, block size, channels]
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,  # only a hint that the scale is 1
    ) -> None:
        """Write each token's two pieces as one row. Slot -1 is skipped."""
        if not kv_cache.numel():  # a profiling run has none
            return
        scales = None
        cache_key = tensor_key(kv_cache)
        if self.fp8:
            scales = k_scale, k_scale
            cache_key = cache_key, tensor_key(k_scale)

        def checked() -> PreparedWrite | None:
            rows = compressed[:, None], rope
            return self._write(kv_cache[:, None], rows, slot_mapping.flatten(), scales)

        self._launch_cache.write(cache_key, compressed, rope, slot_mapping, checked)
