"""One rank's paged KV cache: a spec bound to memory."""

from typing import Generic, TypeVar

import torch

from altkv.bridge import EngineTensors, view_regions
from altkv.cache.scales import Scale, Scales, scale_table
from altkv.core.layout import Layout, Region, Shape
from altkv.core.spec import CacheSpec, Shard
from altkv.core.validate import check_int, check_type
from altkv.errors import AltKVError

TORCH_DTYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
MAX_BLOCKS = 1 << 40

Memory = TypeVar("Memory")


def torch_dtype(name: str) -> torch.dtype:
    """A format with inline scales is kept as plain bytes."""
    return TORCH_DTYPES.get(name, torch.uint8)


class Cache(Generic[Memory]):
    """What a cache is, whichever framework holds its memory."""

    def __init__(
        self,
        spec: CacheSpec,
        rank: int,
        num_blocks: int,
        regions: tuple[Region[Memory], ...],
        scales: Scales,
    ) -> None:
        self.spec = spec
        self.rank = rank
        self.num_blocks = num_blocks
        self.holding = spec.holding(rank)
        self.regions = regions
        self.scales = scales

    @property
    def num_slots(self) -> int:
        return self.num_blocks * self.spec.block_size

    def select(self, share: Shard) -> list[Region[Memory]]:
        """The regions of some of the layers and heads that this cache holds."""
        layers, heads = self.holding.locate(share)
        return [region.select(layers, heads) for region in self.regions]


class PlacedCache(Cache[Memory]):
    """A cache on a device that torch can reach, so that tensors can be made beside it."""

    def __init__(
        self,
        spec: CacheSpec,
        rank: int,
        num_blocks: int,
        regions: tuple[Region[Memory], ...],
        scales: Scales,
        device: torch.device,
    ) -> None:
        super().__init__(spec, rank, num_blocks, regions, scales)
        self.device = check_device(device)
        self.dtype = torch_dtype(spec.dtype)


class PagedCache(PlacedCache[torch.Tensor]):
    """One rank's cache in torch tensors. Make one with `allocate` or `adopt`.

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
        super().__init__(spec, rank, num_blocks, regions, scales, regions[0].memories[0].device)
        # K's and V's scales for each layer, on the device, so that a write never uploads them.
        self.device_scales: list[tuple[torch.Tensor, ...]] | None = None
        if spec.scaled:
            table = torch.tensor(scales, device=self.device)
            self.device_scales = [layer.unbind() for layer in table.unbind(1)]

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

        A scale is one number, one for each layer, or a `[layers, heads]` table, over this rank's
        layers and heads or the model's. Only fp8 caches have scales.
        """
        check_type("spec", spec, CacheSpec, "a CacheSpec")
        scales = scale_table(spec, rank, k_scale, v_scale)
        num_blocks = check_int("num_blocks", num_blocks, 1, MAX_BLOCKS)
        shape = spec.shape(num_blocks, rank)
        size = Layout.parse(spec.layout).extent(shape) * shape.itemsize
        buffer = allocate_bytes(size, check_device(device), remedy="use fewer blocks")
        memory = buffer.view(torch_dtype(spec.dtype))
        return cls(spec, rank, num_blocks, dense_regions(memory, spec.layout, shape), scales)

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

        Args:
            tensors: A tensor for each layer, a `(key, value)` pair for each layer, or one tensor
                with an L axis. They may be permuted views with gaps. With `kernel_block`, axis B
                counts those.
            axes: What each dimension of a tensor means, such as `"BHNC"` for vLLM 0.35. It is
                required, as a layout is never guessed from a shape, unless the layout is packed:
                that fixes the dimensions itself.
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
        return cls(spec, rank, num_blocks, regions, scales)

    @property
    def buffer(self) -> torch.Tensor:
        """The cache's bytes as a 1-D uint8 tensor; for an adopted cache, its whole allocation."""
        first, *others = (m.untyped_storage() for part in self.regions for m in part.memories)
        if any(other.data_ptr() != first.data_ptr() for other in others):
            raise AltKVError(
                "this cache lies in several allocations, so it has no one buffer: "
                "use the tensors that it was adopted from"
            )
        return torch.empty(0, dtype=torch.uint8, device=self.device).set_(first)

    def __repr__(self) -> str:
        return (
            f"PagedCache({self.spec}, rank={self.rank}, num_blocks={self.num_blocks}, "
            f"device='{self.device}')"
        )


def dense_regions(memory: Memory, layout: str, shape: Shape) -> tuple[Region[Memory], ...]:
    """Lay a dense cache over the start of `memory`."""
    memories = (memory,) * shape.layers
    return tuple(Region(memories, *part) for part in Layout.parse(layout).dense(shape))


def allocate_bytes(size: int, device: torch.device, *, remedy: str) -> torch.Tensor:
    try:
        return torch.zeros(size, dtype=torch.uint8, device=device)
    except (RuntimeError, TypeError) as error:  # out of memory, or a size beyond int64
        raise AltKVError(
            f"could not allocate {size / 2**20:,.0f} MiB on {device}: {remedy}"
        ) from error


def check_device(device: str | torch.device) -> torch.device:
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
    return "CPU" if device.type == "cpu" else str(torch.cuda.get_device_name(device))
