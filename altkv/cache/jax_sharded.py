"""A whole engine's cache in JAX arrays that are sharded over a mesh: each shard is a rank's."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from altkv.cache.jax import JaxCache
from altkv.cache.jax_arrays import JaxArrays, JaxRankCache, Kinds, check_array, is_traced, kinds_of
from altkv.cache.jax_mixed import JaxMixedCache
from altkv.cache.jax_state import JaxStateCache
from altkv.cache.scales import Scale
from altkv.core.groups import AnySpec, MixedSpec, StateSpec, groups_of
from altkv.core.layout import PACKED, Layout
from altkv.core.spec import CacheSpec
from altkv.core.validate import as_tuple, check_int, check_type
from altkv.errors import AltKVError

MeshAxes: TypeAlias = tuple[str, ...]
Shards: TypeAlias = dict[Any, list[Any]]  # by device: its part of each of a cache's leaves


@dataclass(frozen=True)
class _StaticSharded:
    """All of a `ShardedJaxCache` but its arrays."""

    spec: AnySpec
    tp_axes: MeshAxes
    structures: tuple[Any, ...]  # each rank's cache, as a pytree
    shardings: tuple[NamedSharding, ...]  # for each leaf
    kinds: Kinds


@jax.tree_util.register_pytree_node_class
class ShardedJaxCache(JaxArrays):
    """Every rank's cache, in arrays whose heads are sharded over a mesh. Make one with `adopt`.

    It is a pytree, as a `JaxCache` is. `write`, `read` and `reshard` take it whole, and run each
    rank's kernels on that rank's device. Senders and receivers take its `ranks`.

    Attributes:
        spec: The spec that it was adopted with, with the `tp` of its sharding.
        mesh: The arrays' mesh.
        tp_axes: The mesh axes that count the ranks, outermost first. Along any other, devices are
            replicas of one rank.
        arrays: As in a rank's cache of that kind, but whole.
    """

    sharded = True
    _static: _StaticSharded

    def __init__(self, static: _StaticSharded, arrays: Any) -> None:
        self._hold(static, arrays)

    @classmethod
    def adopt(
        cls,
        spec: AnySpec,
        arrays: Any,
        *,
        axes: str | Mapping[int, str] | None = None,
        k_scale: Scale | Mapping[int, Scale] = 1.0,
        v_scale: Scale | Mapping[int, Scale] = 1.0,
    ) -> "ShardedJaxCache":
        """Use an engine's own arrays. Each device's shard must be what a rank would adopt.

        So an array has a head once for each rank that holds it, unless it is replicated; and a conv
        state has rank 0's channels of every section, then rank 1's, and so on.

        Args:
            spec: Of any kind, with no `pp` or `dcp`. Its `tp` is 1 or the number of shards. A
                larger one also counts further axes of the mesh, which suits replicated heads.
            arrays: As for `JaxCache.adopt` or `JaxStateCache.adopt`; for a `MixedSpec`, a list of
                those. Each has a `NamedSharding` that splits only its heads, or a conv state's
                channels.
            axes, k_scale, v_scale: As for `JaxCache.adopt`, with scales over the model's heads. For
                a `MixedSpec`, each is for every paged group, or is a dict by the group's index.

        Raises:
            AltKVError: The arrays or their sharding do not fit the spec, or `jit` is tracing them.
        """
        specs = groups_of(spec)
        is_mixed = isinstance(spec, MixedSpec)
        by_group = as_tuple("arrays", arrays) if is_mixed else (arrays,)
        if len(by_group) != len(specs):
            raise AltKVError(f"arrays must have an entry for each of {len(specs)} groups")
        options = _by_group(specs, axes=axes, k_scale=k_scale, v_scale=v_scale)
        leaves = jax.tree.leaves(by_group)
        mesh = _mesh_of(leaves)
        split_over: dict[int, MeshAxes] = {}
        for group, given, chosen in zip(specs, by_group, options, strict=True):
            split_over |= _head_axes(group, given, chosen.get("axes"))
        tp_axes = _tp_axes(mesh, list(split_over.values()), specs[0].tp)
        tp = axes_size(mesh, tp_axes)
        specs = [replace(group, tp=tp) for group in specs]

        # Only shapes matter here, so one device's shards stand for those of every rank.
        shard_of = {id(leaf): _shards_of(leaf)[mesh.local_devices[0]] for leaf in leaves}
        shards = jax.tree.map(lambda leaf: shard_of[id(leaf)], by_group)
        ranks: list[Any] = []
        for rank in range(tp):
            groups = [_adopt_rank(*each, rank) for each in zip(specs, shards, options, strict=True)]
            ranks.append(JaxMixedCache(groups) if is_mixed else groups[0])
        whole_of = {id(shard_of[id(leaf)]): leaf for leaf in leaves}
        whole = jax.tree.map(lambda shard: whole_of[id(shard)], ranks[0].arrays)
        leaves = jax.tree.leaves(whole)
        _check_replicas(ranks[0], [tp // axes_size(mesh, split_over[id(a)]) for a in leaves])
        static = _StaticSharded(
            spec=ranks[0].spec,
            tp_axes=tp_axes,
            structures=tuple(map(jax.tree.structure, ranks)),
            shardings=tuple(leaf.sharding for leaf in leaves),
            kinds=kinds_of(leaves),
        )
        return cls(static, whole)

    @property
    def ranks(self) -> list[Any]:
        """The cache of each rank that has a device in this process, in order and with no copy.

        Make a sender or a receiver for each, and pass this whole cache to `altkv.serve`.
        """
        self._check_placement()
        shards = self._split()
        return [
            self._rank_in(rank, shards[devices[0]])
            for rank, devices in self._local_devices().items()
        ]

    @property
    def groups(self) -> tuple["ShardedJaxCache", ...]:
        """For a `MixedSpec`, a sharded cache for each group."""
        return tuple(map(self._group, range(len(self._as_mixed().spec.groups))))

    def with_group(self, index: int, group: "ShardedJaxCache") -> "ShardedJaxCache":
        """Return this cache with a later state of `groups[index]`, such as `write` returned.

        Raises:
            AltKVError: `group` is not a later state of that group.
        """
        mixed = self._as_mixed()
        index = check_int("index", index, 0, len(mixed.spec.groups) - 1)
        check_type("group", group, ShardedJaxCache, f"a later state of groups[{index}]")
        if group._static != self._group(index)._static:
            raise AltKVError(f"group must be a later state of groups[{index}], not {group!r:.200}")
        return self._holding_leaves(mixed.with_group(index, group._rank_in(0, group.leaves)).arrays)

    def _hold(self, static: _StaticSharded, arrays: Any) -> None:
        super()._hold(static, arrays)
        self.spec, self.tp_axes = static.spec, static.tp_axes
        self.mesh: Any = static.shardings[0].mesh

    def _rank_in(self, rank: int, leaves: Sequence[Any] | None = None) -> Any:
        """Return a rank's cache in these leaves. With none, it only describes that cache."""
        leaves = [None] * len(self._static.kinds) if leaves is None else leaves
        return jax.tree.unflatten(self._static.structures[rank], leaves)

    def _as_mixed(self) -> Any:
        if not isinstance(self.spec, MixedSpec):
            raise AltKVError("only the cache of a MixedSpec has groups")
        return self._rank_in(0, self.arrays)

    def _group(self, index: int) -> "ShardedJaxCache":
        ranks = [self._rank_in(rank)._static for rank in range(self.spec.ranks)]
        positions = ranks[0].positions[index]
        static = _StaticSharded(
            spec=groups_of(self.spec)[index],
            tp_axes=self.tp_axes,
            structures=tuple(rank.structures[index] for rank in ranks),
            shardings=tuple(self._static.shardings[at] for at in positions),
            kinds=tuple(self._static.kinds[at] for at in positions),
        )
        leaves = [self.arrays[at] for at in positions]
        return ShardedJaxCache(static, jax.tree.unflatten(static.structures[0], leaves).arrays)

    def _device_ranks(self) -> list[int]:
        """Return the rank of each device, in the order of `mesh.devices.flat`."""
        shape = self.mesh.shape
        coordinates = dict(zip(shape, np.indices(tuple(shape.values())), strict=True))
        ranks = np.zeros(self.mesh.devices.shape, int)
        for axis in self.tp_axes:
            ranks = ranks * shape[axis] + coordinates[axis]
        return [int(rank) for rank in ranks.flat]

    def _local_devices(self) -> dict[int, list[Any]]:
        """Return, by rank, the devices of this process."""
        devices: dict[int, list[Any]] = {}
        for rank, device in zip(self._device_ranks(), self.mesh.devices.flat, strict=True):
            if device in self.mesh.local_devices:
                devices.setdefault(rank, []).append(device)
        return dict(sorted(devices.items()))

    def _check_placement(self) -> None:
        """Refuse arrays whose shards are not the ranks' own."""
        leaves = self.leaves
        if is_traced(leaves):
            raise AltKVError("a traced cache has no shards: use its ranks outside jit")
        for leaf, adopted in zip(leaves, self._static.shardings, strict=True):
            if leaf.sharding != adopted and not leaf.sharding.is_equivalent_to(adopted, leaf.ndim):
                raise AltKVError(
                    f"an array was adopted with {adopted} and now has {leaf.sharding}: "
                    "keep its sharding, as with out_shardings"
                )

    def _split(self) -> Shards:
        by_leaf = list(map(_shards_of, self.leaves))
        return {device: [leaf[device] for leaf in by_leaf] for device in self.mesh.local_devices}

    def _joined(self, before: Shards, after: Shards) -> "ShardedJaxCache":
        """Return this cache with other shards in place of those that `_split` gave."""
        leaves = jax.tree.leaves(self.arrays)
        old, new = (zip(*shards.values(), strict=True) for shards in (before, after))
        for at, (was, now) in enumerate(zip(old, new, strict=True)):
            if not all(map(operator.is_, was, now)):
                shape, sharding = self._static.kinds[at][0], self._static.shardings[at]
                leaves[at] = jax.make_array_from_single_device_arrays(shape, sharding, list(now))
        return self._holding_leaves(leaves)

    def __repr__(self) -> str:
        return f"ShardedJaxCache({self.spec}, tp_axes={self.tp_axes})"


def axes_size(mesh: Mesh, axes: MeshAxes) -> int:
    """Return how many parts these axes of a mesh cut an array into."""
    return math.prod(mesh.shape[axis] for axis in axes)


def _shards_of(array: Any) -> dict[Any, Any]:
    return {shard.device: shard.data for shard in array.addressable_shards}


def _by_group(specs: Sequence[CacheSpec | StateSpec], **given: Any) -> list[dict[str, Any]]:
    """Return the options for each group's `adopt`. Recurrent state takes none."""
    options: list[dict[str, Any]] = [{} for _ in specs]
    paged = [index for index, spec in enumerate(specs) if isinstance(spec, CacheSpec)]
    for name, value in given.items():
        for index, own in (
            value if isinstance(value, Mapping) else dict.fromkeys(paged, value)
        ).items():
            if index not in paged:
                raise AltKVError(f"{name} names group {index!r}, but the paged groups are {paged}")
            options[index][name] = own
    return options


def _mesh_of(leaves: Sequence[Any]) -> Any:
    for leaf in leaves:
        check_array("each entry of arrays", leaf)
    if is_traced(leaves):
        raise AltKVError(
            "under jit an array's sharding is not known: adopt outside it, pass the cache in, and "
            "give it new arrays with with_arrays"
        )
    for leaf in leaves:
        if not isinstance(leaf.sharding, NamedSharding):
            raise AltKVError(
                f"an array has {leaf.sharding}: give each a NamedSharding, or for one device's "
                "arrays use JaxCache.adopt"
            )
    meshes = {leaf.sharding.mesh for leaf in leaves}
    if len(meshes) != 1:
        raise AltKVError(f"the arrays must be on one mesh, not on {len(meshes)}")
    return meshes.pop()


def _head_axes(spec: CacheSpec | StateSpec, arrays: Any, axes: object) -> dict[int, MeshAxes]:
    """Return, by each array's id, the mesh axes that split its heads. Refuse any other split."""
    dcp = spec.dcp if isinstance(spec, CacheSpec) else 1
    if spec.pp > 1 or dcp > 1:
        raise AltKVError(
            f"a sharded cache is split only by heads, so it cannot have pp={spec.pp} and "
            f"dcp={dcp}: adopt each rank's own arrays"
        )
    leaves = jax.tree.leaves(arrays)
    if isinstance(spec, StateSpec):
        conv = [2 if spec.conv_order == "ND" else 1] if spec.conv_sections else []
        dimensions = conv + [1] * bool(spec.ssm_heads)
    elif spec.layout in PACKED:
        dimensions = [1 + Layout.parse(spec.layout).orders[0].partition("B")[2].index("H")]
    else:
        check_type("axes", axes, str, "the meaning of each dimension, such as 'BNHD'")
        dimensions = [str(axes).upper().find("H")]

    found: dict[int, MeshAxes] = {}
    for number, leaf in enumerate(leaves):
        heads = dimensions[number % len(dimensions)]
        found[id(leaf)] = ()
        for dimension, entry in enumerate(leaf.sharding.spec):
            names = entry if isinstance(entry, tuple) else (entry,)
            split = tuple(name for name in names if name and leaf.sharding.mesh.shape[name] > 1)
            if split and dimension != heads:
                allowed = (
                    f"only dimension {heads}, its heads, may be" if heads >= 0 else "it has no H"
                )
                raise AltKVError(
                    f"dimension {dimension} of an array of shape {leaf.shape} is sharded over "
                    f"{split}, but {allowed}: a block table names the same blocks on every rank"
                )
            found[id(leaf)] += split
    return found


def _tp_axes(mesh: Mesh, split_over: Sequence[MeshAxes], declared_tp: int) -> MeshAxes:
    axes = max(split_over, key=len)
    for other in split_over:
        if other != axes[: len(other)]:
            raise AltKVError(
                f"one array's heads are sharded over {axes} and another's over {other}, so a "
                "device would be two different ranks: use the same axes, or the first of them"
            )
    shards = axes_size(mesh, axes)
    for axis, size in mesh.shape.items():
        if axis not in axes and size > 1 and axes_size(mesh, axes) < declared_tp:
            axes += (axis,)
    if declared_tp not in (1, axes_size(mesh, axes)):
        raise AltKVError(
            f"the spec has tp={declared_tp}, but the heads are in {shards} shards on a mesh of "
            f"{dict(mesh.shape)}: leave tp out"
        )
    return axes


def _adopt_rank(spec: Any, shards: Any, options: Mapping[str, Any], rank: int) -> Any:
    try:
        if isinstance(spec, StateSpec):
            return JaxStateCache.adopt(spec, shards, rank=rank)
        return JaxCache.adopt(spec, shards, rank=rank, **options)
    except AltKVError as error:
        raise error.blaming(f"in one device's shard, with tp={spec.tp}") from None


def _check_replicas(first_rank: JaxRankCache, ranks_in_shard: Sequence[int]) -> None:
    """Neighbouring ranks that have one shard of an array between them must hold the same heads."""
    for held in first_rank.held_sections.values():
        spec = held.spec
        for count in {ranks_in_shard[at] for region in held.regions for at in region.memories}:
            if any(spec.heads(rank) != spec.heads(rank - rank % count) for rank in range(spec.tp)):
                raise AltKVError(
                    f"layer {spec.names[0]!r} has {spec.kv_heads} heads for {spec.tp} ranks, but "
                    f"its array is the same on each {count} of them: shard it over every TP axis"
                )
