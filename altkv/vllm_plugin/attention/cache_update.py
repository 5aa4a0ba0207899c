"""The cache update that altkv's attention backends share."""

import os
from functools import partial
from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm.v1.attention.backend import AttentionType

from altkv.backends import Relaunch, check_backend, require_jax
from altkv.backends.watch import watch_pallas
from altkv.cache.paged import TORCH_DTYPES
from altkv.errors import AltKVError
from altkv.ops.api import write_regions
from altkv.ops.launch_cache import Rewrites, whereabouts
from altkv.vllm_plugin.pages import cache_dtype, layer_regions

logger = init_logger(f"vllm.{__name__}")

Pair = tuple[torch.Tensor, torch.Tensor]

WITHOUT_CACHE = AttentionType.ENCODER, AttentionType.ENCODER_ONLY


def kernel_backend() -> str | None:
    """The kernels that `ALTKV_BACKEND` names, for the cache update and the connector."""
    if not (name := os.environ.get("ALTKV_BACKEND")):
        return None
    if (name := check_backend(name)) == "pallas":
        require_jax()
    return name


class Writer:
    """Goes before a vLLM attention implementation, whose writer its subclasses replace."""

    kv_cache_dtype: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.backend = kernel_backend()
        model = getattr(get_current_vllm_config_or_none(), "model_config", None)
        if self.backend == "pallas" and model and not model.enforce_eager:
            raise AltKVError(
                "a CUDA graph cannot capture ALTKV_BACKEND=pallas: pass --enforce-eager"
            )
        self.fp8: torch.dtype | None = None
        if self.kv_cache_dtype.startswith("fp8"):
            self.fp8 = TORCH_DTYPES[cache_dtype(self.kv_cache_dtype, torch.float32)]
        self._rewrites = Rewrites()

    def _write(
        self, pages: torch.Tensor, rows: Pair, slot_mapping: torch.Tensor, scales: Pair | None
    ) -> Relaunch | None:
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


class CacheUpdate(Writer):
    attn_type: str

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if self.attn_type in WITHOUT_CACHE:
            return
        place, scales = whereabouts(kv_cache), None
        if self.fp8:
            scales = layer._k_scale, layer._v_scale
            place = place, whereabouts(scales[0]), whereabouts(scales[1])

        def checked() -> Relaunch | None:
            return self._write(kv_cache, (key, value), slot_mapping, scales)

        self._rewrites.write(place, key, value, slot_mapping, checked)


class LatentUpdate(Writer):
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
        if not kv_cache.numel():  # a profiling run has none
            return
        place, scales = whereabouts(kv_cache), None
        if self.fp8:
            place, scales = (place, whereabouts(k_scale)), (k_scale, k_scale)

        def checked() -> Relaunch | None:
            rows = compressed[:, None], rope
            return self._write(kv_cache[:, None], rows, slot_mapping.flatten(), scales)

        self._rewrites.write(place, compressed, rope, slot_mapping, checked)
