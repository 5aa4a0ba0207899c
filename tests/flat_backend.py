"""A vLLM attention backend that declares HND, and then writes every cache as if it were NHD."""

from vllm.v1.kv_cache_layout import KVCacheLayout

import faulty_kernels
from altkv.vllm_cpu.attention import TorchAttention, TorchBackend


def as_nhd(cache, block, token, head, channel):
    """The address that an element would have in an NHD page."""
    _, _, heads, width = cache.shape
    return block * cache.stride(0) + (token * heads + head) * 2 * width + channel


class FlatImpl(TorchAttention):
    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        caches, scales = kv_cache.transpose(1, 2).chunk(2, dim=-1), (layer._k_scale, layer._v_scale)
        write = faulty_kernels.writer(address=as_nhd)
        write(key, value, *caches, slot_mapping, self.kv_cache_dtype, *scales)


class FlatBackend(TorchBackend):
    @classmethod
    def supported_kv_cache_layouts(cls):
        return KVCacheLayout.LBNHC, KVCacheLayout.LBHNC

    @staticmethod
    def get_impl_cls():
        return FlatImpl
