"""What every cache that JAX holds has in common: it is a pytree, and it never changes."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import torch

from altkv.bridge import dlpack
from altkv.cache.base import Cache, SectionedCache
from altkv.cache.paged import TORCH_DTYPES
from altkv.core.layout import Region
from altkv.core.validate import check_type
from altkv.errors import AltKVError
from altkv.pallas_kernels import Buffer

Kinds: TypeAlias = tuple[tuple[tuple[int, ...], str], ...]  # each array's shape and dtype


class TorchOwner(NamedTuple):
    """The torch cache whose memory some arrays are. They keep its address even if it moves."""

    check_memory: Callable[[], int]
    moves: int
    arrays: tuple[jax.Array, ...]


class JaxArrays:
    """A pytree whose leaves are a cache's arrays, so `jit` can take it, return it and donate it.

    All else is in `_static`, which has the arrays' `kinds`. `jit` compiles once for each value of
    that. The cache never changes, so any thread may use it, until it is donated.
    """

    framework: ClassVar[Literal["torch", "jax"]] = "jax"
    arrays: Any
    _static: Any
    _owners: tuple[TorchOwner, ...] = ()

    @property
    def leaves(self) -> list[Any]:
        """The arrays in a flat list, checked to be alive and of the shapes that they had."""
        self.check_memory()
        leaves: list[Any] = jax.tree.leaves(self.arrays)
        for leaf in leaves:
            check_array("each of a cache's arrays", leaf)
        kinds = kinds_of(leaves)
        if kinds != self._static.kinds:
            raise AltKVError(
                f"this cache's arrays were {self._static.kinds} and are now {kinds}: "
                "keep a cache out of any tree map that casts or reshapes"
            )
        return leaves

    def with_arrays(self, arrays: Any) -> Self:
        """Return a cache like this one in other arrays, such as those that a model's step gave.

        Raises:
            AltKVError: They differ from `self.arrays` in structure, shape or dtype.
        """
        leaves, structure = jax.tree.flatten(arrays)
        for leaf in leaves:
            check_array("each entry of arrays", leaf)
        wanted = jax.tree.structure(self.arrays)
        if (structure, kinds_of(leaves)) != (wanted, self._static.kinds):
            raise AltKVError(
                f"arrays is {structure} of {kinds_of(leaves)}, "
                f"but this cache needs {wanted} of {self._static.kinds}"
            )
        check_distinct(leaves)
        return self._holding_leaves(leaves)

    def check_memory(self) -> int:
        if any(owner.check_memory() != owner.moves for owner in self._owners):
            raise AltKVError(
                "the torch cache that this JaxCache was made from has moved its memory, as by "
                "share_memory_(): call JaxCache.from_torch again"
            )
        return 0

    def tree_flatten(self) -> tuple[tuple[Any], Any]:
        """For JAX: return the pytree's children, and all else."""
        self.check_memory()
        return (self.arrays,), self._static

    @classmethod
    def tree_unflatten(cls, static: Any, children: Sequence[Any]) -> Self:
        """For JAX: undo `tree_flatten`."""
        cache = cls.__new__(cls)
        cache._hold(static, children[0])
        return cache

    def _hold(self, static: Any, arrays: Any) -> None:
        """Set every attribute. JAX may give anything at all in place of the arrays."""
        self._static = static
        self.arrays = arrays

    def _holding_leaves(self, leaves: Sequence[Any]) -> Self:
        new = copy.copy(self)
        new.arrays = jax.tree.unflatten(jax.tree.structure(self.arrays), leaves)
        return new._owned_by(self._owners)

    def _owned_by(self, owners: Iterable[TorchOwner]) -> Self:
        """Keep those of `owners` that any of the arrays still belongs to."""
        own = set(map(id, jax.tree.leaves(self.arrays)))
        self._owners = tuple(owner for owner in owners if not own.isdisjoint(map(id, owner.arrays)))
        return self


class JaxRankCache(JaxArrays, SectionedCache):
    """One rank's cache, on one device. In its regions, a memory is a position among `leaves`."""

    _held: Mapping[int, Cache[Any]]

    def buffers(self, *, donated: bool = False) -> list[Buffer]:
        """Return a holder of each array, for kernels to replace. They may reuse one `donated`."""
        return [Buffer(leaf, self._static.chip, donated) for leaf in self.leaves]

    def bound_to(self, buffers: Sequence[Buffer]) -> SectionedCache:
        """Return this cache as kernels see it: in whatever arrays `buffers` hold at the time."""
        bound = self.tree_unflatten(self._static, [None])
        bound._held = {index: rebound(held, buffers) for index, held in self.held_sections.items()}
        return bound

    def holding_buffers(self, buffers: Sequence[Buffer]) -> Self:
        """Return a cache like this one, with the arrays that `buffers` now hold."""
        return self._holding_leaves([buffer.array for buffer in buffers])


class Allocations:
    """The allocations that some tensors lie in, numbered in the order of their first tensors.

    JAX is lent an allocation as integers of one size, so one with values of two sizes counts twice.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._tensors = {self._key(tensor): tensor for tensor in tensors}
        self._numbers = {key: number for number, key in enumerate(self._tensors)}

    def number(self, tensor: torch.Tensor) -> int:
        """Return the number of the one that `tensor` lies in."""
        return self._numbers[self._key(tensor)]

    def numbered(self, regions: Sequence[Region[torch.Tensor]]) -> tuple[Region[int], ...]:
        """Return the same regions, counted from the starts of the allocations that they lie in."""
        return tuple(
            Region(
                tuple(map(self.number, memories)),
                tuple(int(m.storage_offset()) + o for m, o in zip(memories, offsets, strict=True)),
                strides,
            )
            for memories, offsets, strides in regions
        )

    def lent_by(self, cache: SectionedCache) -> TorchOwner:
        """Lend JAX each of these, which are those of `cache`, as a flat array."""
        moves = cache.check_memory()
        arrays = tuple(map(dlpack.to_jax, self._tensors.values()))
        return TorchOwner(cache.check_memory, moves, arrays)

    @staticmethod
    def _key(tensor: torch.Tensor) -> tuple[int, int]:
        return id(tensor.untyped_storage()), tensor.element_size()


def stand_ins(arrays: Any) -> tuple[Any, Allocations]:
    """Return tensors with no memory in place of an engine's arrays, so that one reader serves both.

    Raises:
        AltKVError: One is not a JAX array, or is given twice.
    """
    leaves, structure = jax.tree.flatten(arrays)
    for leaf in leaves:
        check_array("each entry of arrays", leaf)
    check_distinct(leaves)
    device_of(leaves)  # before a sharded array's shape is found not to fit
    tensors = [torch.empty(leaf.shape, dtype=_torch_dtype(leaf), device="meta") for leaf in leaves]
    return jax.tree.unflatten(structure, tensors), Allocations(tensors)


def rebound(section: Cache[int], memories: Sequence[Any]) -> Cache[Any]:
    """Return a section with `memories[i]` in place of each memory `i`."""
    regions = tuple(region.bound_to(memories) for region in section.regions)
    return Cache(section.spec, section.rank, section.num_blocks, regions, section.scales)


def zeros(shape: tuple[int, ...], dtype: Any, device: Any) -> jax.Array:
    """Allocate an array of a cache on a `jax.Device`, or with None on JAX's default one."""
    if device is not None:
        check_type("device", device, jax.Device, "a jax.Device, such as jax.devices()[0]")
    try:
        array: jax.Array = jax.block_until_ready(jnp.zeros(shape, dtype, device=device))
    except (RuntimeError, ValueError, OverflowError) as error:
        size = math.prod(shape) * jnp.dtype(dtype).itemsize
        raise AltKVError(f"could not allocate {size / 2**20:,.0f} MiB: use fewer blocks") from error
    return array


def check_array(name: str, array: Any) -> None:
    """Refuse an argument called `name` unless it is a JAX array that has not been donated."""
    check_type(name, array, jax.Array, "a JAX array")
    if not isinstance(array, jax.core.Tracer) and array.is_deleted():
        raise AltKVError(f"{name} was donated, and is gone: use what the operation returned")


def check_distinct(arrays: Sequence[Any]) -> None:
    """Refuse a list in which an array appears twice."""
    if len(set(map(id, arrays))) < len(arrays):
        raise AltKVError("two layers or parts are the same array: pass each one once")


def is_traced(tree: Any) -> bool:
    """Return whether `jit` or the like is tracing any leaf of a pytree."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def kinds_of(arrays: Sequence[Any]) -> Kinds:
    return tuple([(array.shape, array.dtype.name) for array in arrays])


def device_of(arrays: Sequence[Any]) -> Any:
    """Return the one device that the arrays are on, or under `jit` the default. Refuse several."""
    concrete = [array for array in arrays if not isinstance(array, jax.core.Tracer)]
    devices = {device for array in concrete for device in array.devices()}
    if len(devices) > 1:
        raise AltKVError(
            f"the arrays are on {sorted(map(str, devices))}, but one rank's cache is on one "
            "device: adopt arrays that are sharded over a mesh with ShardedJaxCache.adopt"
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
