"""One rank's paged KV cache in torch tensors."""

import itertools
from collections.abc import Sequence

import torch

from altkv.bridge.views import EngineTensors, layer_tensors, region_footprints, view_regions
from altkv.cache.base import MAX_CACHE_BLOCKS, Cache, dense_regions
from altkv.cache.live_scales import LiveScales
from altkv.cache.scales import Scale, Scales, scale_table
from altkv.cache.storage import StorageWatch
from altkv.core.formats import FLOAT_FORMATS, FORMATS
from altkv.core.layout import Layout, Region
from altkv.core.layout.footprint import Footprint
from altkv.core.spec import CacheSpec, Shard
from altkv.core.validate import check_int, check_type
from altkv.errors import AltKVError


def torch_dtype(name: str) -> torch.dtype:
    """Return the dtype that holds the format `name`. One with inline scales is plain bytes."""
    dtype: torch.dtype = getattr(torch, FORMATS[name].element)
    return dtype


TORCH_DTYPES = {name: torch_dtype(name) for name in FLOAT_FORMATS}


class PagedCache(Cache[torch.Tensor]):
    """One rank's cache in torch tensors. Make one with `allocate` or `adopt`.

    It says where each value lies and what it means; `write`, `read`, `reshard` and transfers do
    the moving. It has no thread of its own. Change its scales on the thread that makes those calls.

    Attributes:
        spec: The cache of the whole engine.
        rank: Which of the engine's ranks this is.
        num_blocks: Blocks in the pool.
        device: Where the memory is.
        dtype: The torch dtype of a stored value.
    """

    def __init__(
        self,
        spec: CacheSpec,
        rank: int,
        num_blocks: int,
        regions: tuple[Region[torch.Tensor], ...],
        scales: Scales,
    ) -> None:
        super().__init__(spec, rank, num_blocks, regions, scales)
        self.device = check_device(regions[0].memories[0].device)
        self.dtype = torch_dtype(spec.dtype)
        self.live_scales = LiveScales(spec, self.rank, scales, self.device)
        self.device_scales = self.live_scales.on_device
        self._watch_tensors(list(zip(*(region.memories for region in regions), strict=True)))

    @classmethod
    def allocate(
        cls,
        spec: CacheSpec,
        rank: int = 0,
        *,
        num_blocks: int,
        device: str | torch.device = "cpu",
        k_scale: Scale = 1.0,
        v_scale: Scale = 1.0,
    ) -> "PagedCache":
        """Allocate a zeroed cache, dense in the order of `spec.layout`.

        Args:
            spec: The cache of the whole engine.
            rank: The rank whose layers and heads to hold.
            num_blocks: Blocks in the pool.
            device: The CPU or a CUDA device.
            k_scale, v_scale: As for `set_scales`.

        Raises:
            AltKVError: An argument is invalid, or the device has too little memory.
        """
        check_type("spec", spec, CacheSpec, "a CacheSpec")
        scales = scale_table(spec, rank, k_scale, v_scale)
        num_blocks = check_int("num_blocks", num_blocks, 1, MAX_CACHE_BLOCKS)
        shape = spec.shape(num_blocks, rank)
        size = Layout.parse(spec.layout).extent(shape) * shape.itemsize
        buffer = allocate_bytes(size, check_device(device), remedy="use fewer blocks")
        memory = buffer.view(torch_dtype(spec.dtype))
        cache = cls(spec, rank, num_blocks, dense_regions(memory, spec.layout, shape), scales)
        cache.set_scales(k_scale, v_scale)
        return cache

    @classmethod
    def adopt(
        cls,
        spec: CacheSpec,
        tensors: EngineTensors,
        *,
        axes: str | None = None,
        rank: int = 0,
        k_scale: Scale = 1.0,
        v_scale: Scale = 1.0,
    ) -> "PagedCache":
        """Use an engine's own tensors as the cache, in place.

        The cache follows their storage if it moves, as by `share_memory_()`. Once one of them is
        given other memory, as by `set_()`, every use of the cache is refused.

        Args:
            spec: The cache of the whole engine.
            tensors: A tensor for each layer, a `(key, value)` pair for each layer, or one tensor
                with an L axis. They may be permuted views with gaps. With `kernel_block`, axis B
                counts those. In a planar format, give a tensor for each plane in place of a pair.
            axes: What each dimension of a tensor means, such as `"BHNC"` for vLLM 0.35. It is
                required, as a layout is never guessed from a shape, unless the layout is packed:
                that fixes the dimensions itself.
            rank: The rank whose layers and heads the tensors hold.
            k_scale, v_scale: As for `set_scales`.

        Raises:
            AltKVError: The tensors do not fit the spec, or two layers or parts overlap in memory.
        """
        check_type("spec", spec, CacheSpec, "a CacheSpec")
        scales = scale_table(spec, rank, k_scale, v_scale)
        regions, num_blocks = view_regions(
            tensors,
            axes,
            layout=Layout.parse(spec.layout),
            shape=spec.shape(1, rank),
            dtype=torch_dtype(spec.dtype),
        )
        cache = cls(spec, rank, num_blocks, regions, scales)
        cache._watch_tensors(layer_tensors(tensors, axes))
        cache.set_scales(k_scale, v_scale)
        return cache

    @property
    def buffer(self) -> torch.Tensor:
        """The cache's bytes as a 1-D uint8 tensor; for an adopted cache, its whole allocation."""
        self.check_memory()
        first, *others = (m.untyped_storage() for part in self.regions for m in part.memories)
        if any(other.data_ptr() != first.data_ptr() for other in others):
            raise AltKVError(
                "this cache lies in several allocations, so it has no one buffer: "
                "use the tensors that it was adopted from"
            )
        return torch.empty(0, dtype=torch.uint8, device=self.device).set_(first)

    @property
    def scales(self) -> Scales:
        """The scales, as `[K or V, layer, head]`. It is the same array until they change."""
        return self.live_scales.current()

    def set_scales(self, k_scale: Scale, v_scale: Scale | None = None) -> None:
        """Replace an fp8 cache's scales, as after a reload of the weights. No stored byte changes.

        Later calls use the new scales, and so do CUDA graphs that captured a `write`. A scale given
        as a tensor is followed when it changes in place: always on the CPU, and on a GPU whenever
        torch counts the change. It does not for tensors made under `torch.inference_mode()`, nor
        for a change through `.data`, a graph's replay or another library: call this after those.

        Args:
            k_scale, v_scale: One number, one for each layer, or a `[layers, heads]` table, over
                this rank's layers and heads or the model's. Leave `v_scale` out for latents.

        Raises:
            AltKVError: A scale is invalid, or a CUDA graph is being captured. Nothing has changed.
        """
        if v_scale is None and len(self.spec.channels) > 1:
            raise AltKVError("this cache has keys and values: give v_scale too")
        self.live_scales.set(k_scale, 1.0 if v_scale is None else v_scale)

    def check_memory(self) -> int:
        return self._storage_watch.check()

    def _watch_tensors(self, by_layer: Sequence[Sequence[torch.Tensor]]) -> None:
        """Note the tensors that each layer lies in, as their owner knows them."""
        self.layer_tensors = [(tensors[0], tensors[-1]) for tensors in by_layer]
        self._storage_watch = StorageWatch(itertools.chain(*by_layer))

    def __repr__(self) -> str:
        return (
            f"PagedCache({self.spec}, rank={self.rank}, num_blocks={self.num_blocks}, "
            f"device='{self.device}')"
        )


def cache_footprints(cache: Cache[torch.Tensor], shard: Shard) -> list[Footprint]:
    """Return the bytes that some of a cache's layers and heads take up now."""
    return region_footprints(cache.select(shard), cache.num_blocks, cache.spec.block_size)


def allocate_bytes(size: int, device: torch.device, *, remedy: str) -> torch.Tensor:
    """Return `size` zeroed bytes, or raise an `AltKVError` whose message ends in `remedy`."""
    try:
        return torch.zeros(size, dtype=torch.uint8, device=device)
    except (RuntimeError, TypeError) as error:  # out of memory, or a size beyond int64
        raise AltKVError(
            f"could not allocate {size / 2**20:,.0f} MiB on {device}: {remedy}"
        ) from error


def check_device(device: str | torch.device) -> torch.device:
    """Return `device` parsed, or refuse it unless it is the CPU or a GPU that torch can see."""
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise AltKVError(f"a cache cannot be on device {device!r}: use 'cpu' or 'cuda'")
    if parsed.type == "cuda" and (parsed.index or 0) >= torch.cuda.device_count():
        raise AltKVError(
            f"there is no device '{parsed}', as torch sees {torch.cuda.device_count()} GPUs: "
            "use 'cpu' or a GPU that is visible"
        )
    return parsed


def hardware_name(device: torch.device) -> str:
    """Return `"CPU"`, or the GPU's model."""
    return "CPU" if device.type == "cpu" else str(torch.cuda.get_device_name(device))
