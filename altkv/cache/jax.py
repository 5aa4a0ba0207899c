"""One rank's paged KV cache in JAX arrays."""

import copy
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import torch

from altkv.bridge import dlpack, view_regions
from altkv.cache.base import MAX_CACHE_BLOCKS, Cache, dense_regions
from altkv.cache.paged import TORCH_DTYPES, PagedCache, torch_dtype
from altkv.cache.scales import Scale, Scales, scale_table
from altkv.core.formats import FORMATS
from altkv.core.layout import Layout, Region
from altkv.core.spec import CacheSpec
from altkv.core.validate import check_int, check_type
from altkv.errors import AltKVError
from altkv.pallas_kernels import BITS, Buffer, Chip, chip_of

EngineArrays: TypeAlias = jax.Array | Sequence[jax.Array] | Sequence[tuple[jax.Array, jax.Array]]


def jax_dtype(name: str) -> Any:
    """Return the dtype that holds the format `name`. One with inline scales is plain bytes."""
    return jnp.dtype(FORMATS[name].element)


@dataclass(frozen=True)
class _Static:
    """All of a cache but its arrays. `jit` compiles once for each value of this."""

    spec: CacheSpec
    rank: int
    num_blocks: int
    regions: tuple[Region[int], ...]  # a memory is a position among the arrays
    scales: bytes
    kinds: tuple[tuple[tuple[int, ...], str], ...]  # each array's shape and dtype
    chip: Chip


class _TorchOwner(NamedTuple):
    """The torch cache whose memory some arrays are. They keep its address even if it moves."""

    check_memory: Callable[[], int]
    moves: int
    arrays: tuple[jax.Array, ...]


@jax.tree_util.register_pytree_node_class
class JaxCache(Cache[int]):
    """A cache that JAX holds. Make one with `allocate`, `adopt` or `from_torch`.

    It is a pytree whose leaves are its arrays, so `jit` can take it, return it and donate it.
    It never changes: `write` and `reshard` return a new one, and its scales are those it was made
    with. So any thread may use it, until it is donated.

    Attributes:
        spec, rank, num_blocks: As for a `PagedCache`.
        arrays: What it was adopted from, in the same structure. Otherwise a tuple of flat integer
            arrays that hold the values' bits; `allocate` makes one, dense in the layout's order.
    """

    framework = "jax"

    def __init__(self, static: _Static, arrays: Any) -> None:
        count = static.spec.scale_count
        layers = len(static.regions[0].offsets)
        scales = np.frombuffer(static.scales, np.float32).reshape(count, layers, -1)
        super().__init__(static.spec, static.rank, static.num_blocks, static.regions, scales)
        self.arrays = arrays
        self._static = static
        self._owner: _TorchOwner | None = None

    @classmethod
    def allocate(
        cls,
        spec: CacheSpec,
        rank: int = 0,
        *,
        num_blocks: int,
        device: Any = None,
        k_scale: Scale = 1.0,
        v_scale: Scale = 1.0,
    ) -> "JaxCache":
        """Allocate a zeroed cache, as `PagedCache.allocate` does.

        Args:
            device: A `jax.Device`. Left out, it is JAX's default one.
            k_scale, v_scale: Their values are copied.

        Raises:
            AltKVError: An argument is invalid, or the device has too little memory.
        """
        check_type("spec", spec, CacheSpec, "a CacheSpec")
        if device is not None:
            check_type("device", device, jax.Device, "a jax.Device, such as jax.devices()[0]")
        scales = scale_table(spec, rank, k_scale, v_scale)
        num_blocks = check_int("num_blocks", num_blocks, 1, MAX_CACHE_BLOCKS)
        shape = spec.shape(num_blocks, rank)
        size = Layout.parse(spec.layout).extent(shape)
        try:
            array = jnp.zeros(size, BITS[spec.itemsize], device=device)
            jax.block_until_ready(array)
        except (RuntimeError, ValueError, OverflowError) as error:
            raise AltKVError(
                f"could not allocate {size * shape.itemsize / 2**20:,.0f} MiB: use fewer blocks"
            ) from error
        regions = dense_regions(0, spec.layout, shape)
        return cls._make(spec, rank, num_blocks, regions, scales, (array,))

    @classmethod
    def adopt(
        cls,
        spec: CacheSpec,
        arrays: EngineArrays,
        *,
        axes: str | None = None,
        rank: int = 0,
        k_scale: Scale = 1.0,
        v_scale: Scale = 1.0,
    ) -> "JaxCache":
        """Use an engine's own arrays, as `PagedCache.adopt` does tensors. This works under `jit`.

        A JAX array lies in the order of its dimensions, so `axes` must agree with `spec.layout`.

        Raises:
            AltKVError: The arrays do not fit the spec, or one is given twice.
        """
        check_type("spec", spec, CacheSpec, "a CacheSpec")
        scales = scale_table(spec, rank, k_scale, v_scale)
        leaves, structure = jax.tree.flatten(arrays)
        for leaf in leaves:
            check_array("each entry of arrays", leaf)
        if len(set(map(id, leaves))) < len(leaves):
            raise AltKVError("two layers or parts are the same array: pass each one once")

        # Tensors with no memory stand in for the arrays, so that one reader describes both.
        stand_ins = [torch.empty(a.shape, dtype=_torch_dtype(a), device="meta") for a in leaves]
        regions, num_blocks = view_regions(
            jax.tree.unflatten(structure, stand_ins),
            axes,
            layout=Layout.parse(spec.layout),
            shape=spec.shape(1, rank),
            dtype=torch_dtype(spec.dtype),
        )
        return cls._make(spec, rank, num_blocks, _numbered(regions, stand_ins), scales, arrays)

    @classmethod
    def from_torch(cls, cache: PagedCache) -> "JaxCache":
        """Return the memory of a torch cache, through DLPack and with no copy.

        JAX takes an array to be constant, so do not write to `cache` while this is in use. The
        result has the scales that `cache` has now, and is refused once `cache`'s memory has moved.

        Raises:
            AltKVError: JAX cannot see the device, or the allocation is not aligned for it.
        """
        check_type("cache", cache, PagedCache, "a PagedCache")
        moves = cache.check_memory()
        tensors = [memory for region in cache.regions for memory in region.memories]
        distinct = list({id(tensor.untyped_storage()): tensor for tensor in tensors}.values())
        arrays = tuple(map(dlpack.to_jax, distinct))
        regions = _numbered(cache.regions, distinct)
        shared = cls._make(cache.spec, cache.rank, cache.num_blocks, regions, cache.scales, arrays)
        shared._owner = _TorchOwner(cache.check_memory, moves, arrays)
        return shared

    def to_torch(self) -> PagedCache:
        """Return this cache's memory for torch to read, through DLPack and with no copy.

        JAX cannot reuse the arrays by donation while the result is alive.
        """
        dtype = torch_dtype(self.spec.dtype)
        tensors = [dlpack.to_torch(leaf).view(dtype) for leaf in self.leaves]
        regions = tuple(region.bound_to(tensors) for region in self.regions)
        return PagedCache(self.spec, self.rank, self.num_blocks, regions, self.scales)

    @property
    def leaves(self) -> list[Any]:
        """The arrays in a flat list, checked to be alive and of the shapes that they had."""
        self.check_memory()
        leaves: list[Any] = jax.tree.leaves(self.arrays)
        for leaf in leaves:
            check_array("each of a cache's arrays", leaf)
        kinds = _kinds(leaves)
        if kinds != self._static.kinds:
            raise AltKVError(
                f"this cache's arrays were {self._static.kinds} and are now {kinds}: "
                "keep a cache out of any tree map that casts or reshapes"
            )
        return leaves

    def check_memory(self) -> int:
        if self._owner and self._owner.check_memory() != self._owner.moves:
            raise AltKVError(
                "the torch cache that this JaxCache was made from has moved its memory, as by "
                "share_memory_(): call JaxCache.from_torch again"
            )
        return 0

    def bound_to(self, buffers: Sequence[Buffer]) -> Cache[Buffer]:
        """Return this cache as kernels see it: in whatever arrays `buffers` hold at the time."""
        regions = tuple(region.bound_to(buffers) for region in self.regions)
        return Cache(self.spec, self.rank, self.num_blocks, regions, self.scales)

    def buffers(self, *, donated: bool = False) -> list[Buffer]:
        """Return a holder of each array, for kernels to replace. They may reuse one `donated`."""
        return [Buffer(leaf, self._static.chip, donated) for leaf in self.leaves]

    def holding_buffers(self, buffers: Sequence[Buffer]) -> "JaxCache":
        """Return a cache like this one, with the arrays that `buffers` now hold."""
        return self._holding_leaves([buffer.array for buffer in buffers])

    def _holding_leaves(self, arrays: Sequence[Any]) -> "JaxCache":
        new = copy.copy(self)
        new.arrays = jax.tree.unflatten(jax.tree.structure(self.arrays), arrays)
        if self._owner and not any(map(operator.is_, arrays, self._owner.arrays)):
            new._owner = None
        return new

    def tree_flatten(self) -> tuple[tuple[Any], _Static]:
        """For JAX: return the pytree's children, and all else."""
        self.check_memory()
        return (self.arrays,), self._static

    @classmethod
    def tree_unflatten(cls, static: _Static, children: Sequence[Any]) -> "JaxCache":
        """For JAX: undo `tree_flatten`."""
        return cls(static, children[0])

    @classmethod
    def _make(
        cls,
        spec: CacheSpec,
        rank: int,
        num_blocks: int,
        regions: tuple[Region[int], ...],
        scales: Scales,
        arrays: Any,
    ) -> "JaxCache":
        leaves = jax.tree.leaves(arrays)
        static = _Static(
            spec=spec,
            rank=spec.check_rank(rank),
            num_blocks=num_blocks,
            regions=regions,
            scales=scales.tobytes(),
            kinds=_kinds(leaves),
            chip=chip_of(device_of(leaves)),
        )
        return cls(static, arrays)

    def __repr__(self) -> str:
        return f"JaxCache({self.spec}, rank={self.rank}, num_blocks={self.num_blocks})"


def check_array(name: str, array: Any) -> None:
    """Refuse an argument called `name` unless it is a JAX array that has not been donated."""
    check_type(name, array, jax.Array, "a JAX array")
    if not isinstance(array, jax.core.Tracer) and array.is_deleted():
        raise AltKVError(f"{name} was donated, and is gone: use what the operation returned")


def _kinds(arrays: Sequence[Any]) -> tuple[tuple[tuple[int, ...], str], ...]:
    return tuple([(array.shape, array.dtype.name) for array in arrays])


def device_of(arrays: Sequence[Any]) -> Any:
    """Return the one device that the arrays are on, or under `jit` the default. Refuse several."""
    concrete = [array for array in arrays if not isinstance(array, jax.core.Tracer)]
    devices = {device for array in concrete for device in array.devices()}
    if len(devices) > 1:
        raise AltKVError(
            f"the arrays are on {sorted(map(str, devices))}: a cache is one rank's, on one device"
        )
    if devices:
        return devices.pop()
    default = jax.config.values["jax_default_device"]  # a device, a platform's name or None
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]


def _torch_dtype(array: jax.Array) -> torch.dtype:
    dtype = getattr(torch, array.dtype.name, None)
    if not isinstance(dtype, torch.dtype):
        raise AltKVError(f"a cache cannot be {array.dtype}: use one of {', '.join(TORCH_DTYPES)}")
    return dtype


def _numbered(
    regions: Sequence[Region[torch.Tensor]], allocations: Sequence[torch.Tensor]
) -> tuple[Region[int], ...]:
    """The same regions, counted from the starts of the allocations that they lie in."""
    storages = [tensor.untyped_storage() for tensor in allocations]
    position = {id(storage): index for index, storage in enumerate(storages)}
    return tuple(
        Region(
            tuple(position[id(memory.untyped_storage())] for memory in memories),
            tuple(int(m.storage_offset()) + o for m, o in zip(memories, offsets, strict=True)),
            strides,
        )
        for memories, offsets, strides in regions
    )
